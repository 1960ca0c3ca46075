/* Gives NVLS its multicast window of scratch rows, and probes the switch with one sum. */
#ifndef TUTTI_INIT_NVLS_SETUP_H
#define TUTTI_INIT_NVLS_SETUP_H

#include "init/comm.h"

/* Collective, before the selector starts. It does nothing unless NVLS is asked for. Where that cannot be had, it says
 * why and succeeds. */
tutti_status nvls_setup(tutti_comm *comm, struct deadline deadline);

#endif
