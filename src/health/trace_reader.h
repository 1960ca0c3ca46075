/* A GPU's kernels keep their tracks in its own memory, where a record costs them least. A courier is the thread that
 * copies what is new into the trace file, ten times a second, and compares the GPU's clock with the host's. */
#ifndef TUTTI_HEALTH_TRACE_READER_H
#define TUTTI_HEALTH_TRACE_READER_H

#include "base/trace.h"
#include "device/device.h"

struct courier;

/* Gives the bank for the kernels, which lasts until courier_stop(). */
tutti_status courier_start(struct device *device, struct trace *trace, struct courier **courier,
                           struct trace_bank *bank);

/* Copies the rest first. NULL is allowed. */
void courier_stop(struct courier *courier);

#endif
