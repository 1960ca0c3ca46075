/* A lineage is one rank's bootstraps that descend from each other by shrinks. The rank can carry on in any of them, and
 * peers that know only one must not take its exit from that one for the end of its part in the job. Each bootstrap owns
 * its node, and the last to go frees the lineage. All of this is called without any session's lock. */
#ifndef TUTTI_BOOTSTRAP_LINEAGE_H
#define TUTTI_BOOTSTRAP_LINEAGE_H

#include "bootstrap/membership.h"

struct lineage_node;

/* NULL if there is no memory. It begins in no lineage. */
struct lineage_node *lineage_node_create(struct session *session, struct membership *membership);

/* As bootstrap_note_shrink(). */
tutti_status lineage_note_shrink(struct lineage_node *parent, struct lineage_node *child, tutti_status status);

/* Whether the rank, as it leaves this bootstrap, may carry on in another. */
bool lineage_continues(struct lineage_node *node);

/* Takes over `listener`, and keeps it open for as long as the lineage lasts. Either may be NULL. */
void lineage_node_destroy(struct lineage_node *node, struct listener *listener);

#endif
