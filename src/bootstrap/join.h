/* One rank's way through the rendezvous: it opens its listeners, and then leads its host or follows the leader. */
#ifndef TUTTI_BOOTSTRAP_JOIN_H
#define TUTTI_BOOTSTRAP_JOIN_H

#include "bootstrap/rendezvous.h"
#include "sock/listener.h"

/* The caller owns all of it. */
struct joined {
    struct roster *roster;
    struct listener *local_listener;
    struct listener *tcp_listener; /* NULL if there are no other hosts */
};

/* Returns once all ranks have joined; after a failure there is nothing to free. With a `cause`, this rank only comes to
 * tell the others why it cannot take part. */
tutti_status join(struct joiner *joiner, const char *cause, struct joined *joined);

#endif
