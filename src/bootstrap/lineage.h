/* A lineage is one rank's bootstraps that descend from each other by shrinks and grows. The rank can carry on in any of
 * them, and peers that know only one must not take its exit from that one for the end of its part in the job. Each
 * bootstrap owns its node. Only lineage_derive_id() is called with a session's lock. */
#ifndef TUTTI_BOOTSTRAP_LINEAGE_H
#define TUTTI_BOOTSTRAP_LINEAGE_H

#include "bootstrap/membership.h"

struct lineage_node;

/* NULL if there is no memory. It begins as a lineage of its own. */
struct lineage_node *lineage_node_create(struct session *session, struct membership *membership);

/* As bootstrap_derive_id() and bootstrap_note_shrink(). */
tutti_status lineage_derive_id(struct lineage_node *node, const int *members, int count, tutti_id *id);
void lineage_note_shrink(struct lineage_node *parent, struct lineage_node *child, bool has_succeeded);

/* Whether the rank, as it leaves this bootstrap, may carry on in another. */
bool lineage_continues(const struct lineage_node *node);

/* It may be NULL. */
void lineage_node_destroy(struct lineage_node *node);

#endif
