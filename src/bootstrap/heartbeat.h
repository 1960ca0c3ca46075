/* Across hosts: chooses this rank's neighbours, the ranks 1, 2, 4, ... places after it, and finds who is silent. One
 * that has departed or is silent is replaced by the next rank.
 *
 * Each rank pings its first neighbour. If that one falls silent, its kernel tells the cases apart: that of a stopped
 * process still acknowledges. Silence is counted in ticks, which stand still while this process does. */
#ifndef TUTTI_BOOTSTRAP_HEARTBEAT_H
#define TUTTI_BOOTSTRAP_HEARTBEAT_H

#include "bootstrap/membership.h"

struct heartbeat;

/* NULL if there is no memory. `voted_out` is by rank, and must last: those ranks' silence is no sign of an outage. */
struct heartbeat *heartbeat_create(struct session *session, struct tcp_links *links, struct membership *membership,
                                   const bool *voted_out);
void heartbeat_destroy(struct heartbeat *heartbeat);

/* The tick does this too. */
void heartbeat_find_neighbours(struct heartbeat *heartbeat);

/* Some message has come over a link. */
void heartbeat_note(struct heartbeat *heartbeat, int sender);
void heartbeat_tick(struct heartbeat *heartbeat);

#endif
