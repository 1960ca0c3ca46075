/* The proof of a proposal: real data crosses every pair of every domain before a communicator trusts it. */
#ifndef TUTTI_INIT_PROBE_H
#define TUTTI_INIT_PROBE_H

#include "init/comm.h"

/* Collective. Shares comm->heaps, of `bytes` each and laid out as the machine's domain says, and tries them. If all is
 * `proven`, they are ready for the first call. Otherwise the heaps are gone, the log says why, and comm->paths holds
 * the next proposal: shape it and call again. */
tutti_status probe_run(tutti_comm *comm, size_t bytes, struct deadline deadline, bool *proven);

#endif
