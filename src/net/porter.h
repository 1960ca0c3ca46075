/* Makes the links' connections: it answers the endpoint's door, and dials peers. A connection that has proved the
 * secret goes to link_attach(), or to the transport's add_lane(). */
#ifndef TUTTI_NET_PORTER_H
#define TUTTI_NET_PORTER_H

#include "net/state.h"

/* The entries that it keeps in the epoll set point to the porter. */
tutti_status porter_open(struct net *net, struct endpoint *address);
void porter_close(struct net *net);

/* Lane 0 is the link's own socket. A failure fails the link. */
void porter_dial(struct link *link, int lane);
void porter_forget(struct link *link);

/* Call porter_step() when one of its entries is ready, and at that time in any case. */
uint64_t porter_due(const struct net *net);
void porter_step(struct net *net);

#endif
