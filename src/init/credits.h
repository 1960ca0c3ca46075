/* A small send waits for nothing, so it would never find out that its peer is gone. The host checks the peer of each
 * call, but it does not see a graph's replays. For those, it takes back the credits that a departed peer has given: the
 * next send then waits, and a wait looks at the status page. */
#ifndef TUTTI_INIT_CREDITS_H
#define TUTTI_INIT_CREDITS_H

#include "init/comm.h"

/* At each tick, on the bootstrap's thread. */
void credits_revoke_departed(tutti_comm *comm);

#endif
