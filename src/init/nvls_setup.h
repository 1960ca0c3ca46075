/* Sets up multicast for a communicator, and sends a checked sum through it. */
#ifndef TUTTI_INIT_NVLS_SETUP_H
#define TUTTI_INIT_NVLS_SETUP_H

#include "init/comm.h"

struct nvls {
    bool proven;
    char reason[STATUS_TEXT_BYTES]; /* why not */
    struct window window;           /* the multicast window */
    tutti_multicast multicast;
};

/* Collective, at init, before the selector starts. Unless it is asked for, it does nothing and comm->nvls stays NULL.
 * Where it cannot be had, it says why and succeeds. */
tutti_status nvls_start(tutti_comm *comm, struct deadline deadline);
void nvls_stop(tutti_comm *comm);

#endif
