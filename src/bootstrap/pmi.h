/* The one thing that Tutti asks of a launcher's server: to bring rank 0's id to the others. mpirun and srun serve PMIx.
 * MPICH's and Intel MPI's mpiexec and srun --mpi=pmi2 serve PMI: version 1 of its protocol, on the socket PMI_FD. */
#ifndef TUTTI_BOOTSTRAP_PMI_H
#define TUTTI_BOOTSTRAP_PMI_H

#include "base/clock.h"
#include "bootstrap/id.h"

/* Whether this process has that socket, or had it when it called pmi_broadcast(). */
bool pmi_is_connected(void);

/* The pid of this host's server, or 0 if unknown. Nothing is sent. */
int pmi_server_process(void);

/* One thread at a time, and never again after a success. The first is collective. */
tutti_status pmi_broadcast(int rank, struct id_info *info, struct deadline deadline);
tutti_status pmix_broadcast(int rank, struct id_info *info, struct deadline deadline);

#endif
