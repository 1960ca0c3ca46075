/* The ids of a communicator's children, which each member derives by itself from the parent's secret. The caller owns
 * the count of calls for each list of members, which starts as NULL. */
#ifndef TUTTI_BOOTSTRAP_CHILD_ID_H
#define TUTTI_BOOTSTRAP_CHILD_ID_H

#include "bootstrap/session.h"

struct child_count;

/* As bootstrap_derive_id(). */
tutti_status child_id_derive(const struct session *parent, struct child_count **counts, const int *members, int count,
                             tutti_id *id);
void child_id_free(struct child_count *counts);

#endif
