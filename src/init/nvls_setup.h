/* Sets up multicast for a communicator, and sends a checked sum through it. */
#ifndef TUTTI_INIT_NVLS_SETUP_H
#define TUTTI_INIT_NVLS_SETUP_H

#include "mem/symmetric.h"

struct nvls {
    bool proven;
    char reason[STATUS_TEXT_BYTES]; /* why not */
    tutti_symmetric *rows;          /* the multicast window */
    tutti_multicast multicast;
};

/* Collective, at init, before the selector starts. Unless it is asked for, it does nothing and comm->nvls stays NULL.
 * Where it cannot be had, it says why and succeeds. */
tutti_status nvls_start(tutti_comm *comm, struct deadline deadline);
void nvls_stop(tutti_comm *comm);

/* Collective. Gives the buffer its address in the switch, unless it has one or that is emulated. Without NVLS it gives
 * TUTTI_ERROR_UNSUPPORTED on every rank. */
tutti_status nvls_bind(tutti_comm *comm, tutti_symmetric *buffer, struct deadline deadline);

#endif
