/* Turns ranks that share an id into a communicator: they form domains, agree on their shape, and open the network
 * between them. */
#ifndef TUTTI_INIT_CONNECT_H
#define TUTTI_INIT_CONNECT_H

#include "init/comm.h"

/* Collective. What it leaves in the communicator after a failure, comm_release() frees. */
tutti_status connect_ranks(tutti_comm *comm, const tutti_id *id, struct deadline deadline);

#endif
