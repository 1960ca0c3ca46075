/* A GPU's kernels keep their tracks in its own memory, where a record costs them least. A trace reader is the thread
 * that copies what is new into the trace file, ten times a second, and compares the GPU's clock with the host's. */
#ifndef TUTTI_HEALTH_TRACE_READER_H
#define TUTTI_HEALTH_TRACE_READER_H

#include "base/trace.h"
#include "device/device.h"

struct trace_reader;

/* Gives the bank for the kernels, which lasts until trace_reader_stop(). */
tutti_status trace_reader_start(struct device *device, struct trace *trace, struct trace_reader **reader,
                                struct trace_bank *bank);

/* Copies the rest first. NULL is allowed. */
void trace_reader_stop(struct trace_reader *reader);

#endif
