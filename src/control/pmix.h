/* The one thing that Tutti asks of PMIx, the interface of mpirun and srun: to bring rank 0's invitation to the others.
 */
#ifndef TUTTI_CONTROL_PMIX_H
#define TUTTI_CONTROL_PMIX_H

#include "control/id.h"

/* A fixed venue at the porter of rank 0. The first call in a process asks PMIx, and later ones give the same. */
tutti_status pmix_invitation(int rank, struct invitation *invitation);

#endif
