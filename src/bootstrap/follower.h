/* The part in the rendezvous of a rank that is not its host's leader. */
#ifndef TUTTI_BOOTSTRAP_FOLLOWER_H
#define TUTTI_BOOTSTRAP_FOLLOWER_H

#include "bootstrap/rendezvous.h"

/* The caller owns the connection to the leader, and `*roster`, after a failure too. TUTTI_IN_PROGRESS: the leader
 * closed before it had heard this rank, which should look for another. */
tutti_status follower_run(const struct joiner *joiner, int connection, struct roster **roster);

#endif
