/* The one thing that Tutti asks of PMIx, the interface of mpirun and srun: to bring rank 0's id to the others.
 */
#ifndef TUTTI_BOOTSTRAP_PMIX_H
#define TUTTI_BOOTSTRAP_PMIX_H

#include "base/clock.h"
#include "bootstrap/id.h"

/* One thread at a time, and never again after it has succeeded. */
tutti_status pmix_broadcast(int rank, struct id_info *info, struct deadline deadline);

#endif
