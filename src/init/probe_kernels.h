/* The second half of a probe, for paths that Tutti has never run on real hardware: an all-reduce as packets and one
 * staged, with the results checked. Copy engines may get through where a kernel's stores do not. */
#ifndef TUTTI_INIT_PROBE_KERNELS_H
#define TUTTI_INIT_PROBE_KERNELS_H

#include "init/comm.h"

/* The same on all ranks. */
bool probe_needs_kernels(const tutti_comm *comm);

/* Collective, on heaps of zeros, which it leaves dirty. A failure has been agreed on. If the domain's sums were wrong
 * or did not end, `*sound` is false, and the thread's last error says so. */
tutti_status probe_run_kernels(tutti_comm *comm, const struct domain *shape, struct deadline deadline, bool *sound);

#endif
