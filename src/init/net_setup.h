/* Gives a communicator of several domains its network endpoint and its port (proxy/remote_port.h). */
#ifndef TUTTI_INIT_NET_SETUP_H
#define TUTTI_INIT_NET_SETUP_H

#include "init/comm.h"

/* A net plugin may describe the machine, so across hosts it is held from before the topology is read until the endpoint
 * is open. NULL, which may be released too, if there is none. */
struct net_plugin *net_setup_hold_plugin(tutti_comm *comm);
void net_setup_release_plugin(tutti_comm *comm, struct net_plugin *plugin);

/* Collective, once the domains are proven and shaped. Fills in the resources' `remote` and `domain_barrier`, and the
 * machine's network. It probes the network, and falls back to host memory and then to TCP. A failure may be this rank's
 * alone, and then the others have yet to learn of it. */
tutti_status net_setup_open(tutti_comm *comm, struct deadline deadline);

#endif
