/* Gives a communicator of several domains its dock (proxy/dock.h). */
#ifndef TUTTI_INIT_NET_SETUP_H
#define TUTTI_INIT_NET_SETUP_H

#include "init/comm.h"

/* Collective, once the domains are proven and shaped. Fills in comm->far and comm->meeting, and tells the machine what
 * the network is. No connection is made yet. A failure may be this rank's alone, and then the others have yet to learn
 * of it. */
tutti_status docking_open(tutti_comm *comm, struct deadline deadline);

#endif
