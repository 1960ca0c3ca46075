/* The part in the rendezvous of the host leader: the first rank to come on its host. */
#ifndef TUTTI_BOOTSTRAP_LEADER_H
#define TUTTI_BOOTSTRAP_LEADER_H

#include "bootstrap/rendezvous.h"
#include "sock/listener.h"

/* Closes both listeners; the second, which may be NULL, before the next leader can come. The caller owns `*roster`,
 * after a failure too. */
tutti_status leader_run(const struct joiner *joiner, struct listener *listener, struct listener *job_listener,
                        struct roster **roster);

#endif
