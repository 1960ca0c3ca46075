/* A thread and a TCP listener that keep a registry. One serves all the ids that this process makes, and one each fixed
 * venue at which it is rank 0. They last only while a rank can come: until each id has been used, and every rank of a
 * failed init has heard why. */
#ifndef TUTTI_BOOTSTRAP_PORTER_H
#define TUTTI_BOOTSTRAP_PORTER_H

#include "bootstrap/id.h"

/* Fills in a new key, its ticket and the endpoint, and listens until that id has been used. */
tutti_status porter_invite(struct invitation *invitation);

/* Makes a fixed venue with a new key. Its port stays reserved for the life of the process. */
tutti_status porter_fix_venue(struct invitation *invitation);

/* Listens at the invitation's fixed venue, until porter_release(). */
tutti_status porter_serve(const struct invitation *invitation);

/* A rank of this process is done with the invitation. Does nothing unless this process listens for it. */
void porter_release(const struct invitation *invitation, bool has_failed);

#endif
