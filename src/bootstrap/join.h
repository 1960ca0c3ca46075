/* One rank's part in the rendezvous: it opens its listeners, and then leads its host or follows the leader. */
#ifndef TUTTI_BOOTSTRAP_JOIN_H
#define TUTTI_BOOTSTRAP_JOIN_H

#include "bootstrap/session.h"

/* Returns once all ranks have joined, and fills in the session, which is to be destroyed after a failure. With a
 * `cause`, this rank only comes to tell the others why it cannot take part. */
tutti_status join(const tutti_id *id, struct session *session, const char *cause, struct deadline deadline);

#endif
