/* A thread and a TCP listener that keep a registry. One serves all the ids that this process makes, and one each fixed
 * venue at which it is rank 0. Nobody knows when an id will be used, so they last as long as the process; they sleep
 * while no rank is joining. */
#ifndef TUTTI_CONTROL_PORTER_H
#define TUTTI_CONTROL_PORTER_H

#include "control/id.h"

/* Fills in a new key, its ticket and the endpoint. */
tutti_status porter_invite(struct invitation *invitation);

/* Makes a fixed venue at a new porter, with a new key. */
tutti_status porter_fix_venue(struct invitation *invitation);

/* Listens at the invitation's fixed venue, unless this process does already. */
tutti_status porter_serve(const struct invitation *invitation);

#endif
