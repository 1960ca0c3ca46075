/* The connector makes the links' TCP connections: it accepts at the endpoint's listener, and dials peers. */
#ifndef TUTTI_NET_CONNECTOR_H
#define TUTTI_NET_CONNECTOR_H

#include "net/link.h"

tutti_status connector_open(struct transport *transport, struct endpoint *address);

/* Stream 0 is the link's own socket. A link's first dial is tried once. Later ones are tried until the timeout, or
 * until the peer is known to be gone: a refusal may be a firewall's. A failure fails the link. */
void connector_dial(struct net_link *link, int stream);

/* Ends the link's dials. */
void connector_cancel(struct net_link *link);

/* Call it when one of the connector's entries is ready, and when it is due in any case. */
void connector_step(struct transport *transport);

#endif
