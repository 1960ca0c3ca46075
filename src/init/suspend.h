/* Suspending a communicator frees the device's memory behind its heap, its scratch and its network slots. Their
 * addresses stay reserved, since graphs hold them, and resuming puts new memory there.
 *
 * The little that outlasts a call waits in host memory: counters, programs, and messages that have yet to be received.
 */
#ifndef TUTTI_INIT_SUSPEND_H
#define TUTTI_INIT_SUSPEND_H

#include "init/comm.h"

/* Collective. `status` is how this rank's work has ended, and a failure there fails the others too. After any failure
 * that leaves the communicator usable, it is as it was before. */
tutti_status suspend_begin(tutti_comm *comm, tutti_status status);
tutti_status suspend_end(tutti_comm *comm, tutti_status status);

/* Bytes of the device's memory. */
struct footprint {
    uint64_t fixed, suspendable;
};
struct footprint suspend_measure(const tutti_comm *comm);

#endif
