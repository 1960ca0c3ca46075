/* The one thing that Tutti asks of PMI, the interface of MPICH's and Intel MPI's mpiexec and of srun --mpi=pmi2: to
 * bring rank 0's id to the others. It speaks version 1 of the wire protocol, on the socket that PMI_FD names.
 */
#ifndef TUTTI_BOOTSTRAP_PMI_H
#define TUTTI_BOOTSTRAP_PMI_H

#include "base/clock.h"
#include "bootstrap/id.h"

/* Whether this process has that socket, or had it when it called pmi_broadcast(). */
bool pmi_is_connected(void);

/* The pid of this host's server, or 0 if unknown. Nothing is sent. */
int pmi_server_process(void);

/* Collective. One thread at a time, and never again after it has succeeded. */
tutti_status pmi_broadcast(int rank, struct id_info *info, struct deadline deadline);

#endif
