/* Gives a communicator of several domains its network endpoint and its port (proxy/remote_port.h). */
#ifndef TUTTI_INIT_NET_SETUP_H
#define TUTTI_INIT_NET_SETUP_H

#include "init/comm.h"

/* Collective, once the domains are proven and shaped. Fills in the resources' `remote` and `domain_barrier`, and the
 * machine's network. No connection is made yet. A failure may be this rank's alone, and then the others have
 * yet to learn of it. */
tutti_status net_setup_open(tutti_comm *comm, struct deadline deadline);

#endif
