/* Makes the links' TCP connections: it accepts at the endpoint's listener, and dials peers. A connection that has
 * proved the secret goes to link_attach(), or to the transport if it is a further stream of the link. */
#ifndef TUTTI_NET_CONNECTOR_H
#define TUTTI_NET_CONNECTOR_H

#include "net/link.h"
#include "sock/endpoint.h"

struct connector;

/* Takes over the socket. */
typedef void connector_add_stream(struct net_link *link, int stream, int socket);

/* Its entries in the epoll set point to the connector. `options` and `links` must outlast it, and `add_stream` may be
 * NULL.
 * `*opened` is to be closed in any case. */
tutti_status connector_open(const struct net_options *options, struct link_set *links, int poller,
                            connector_add_stream *add_stream, struct endpoint *address, struct connector **opened);

/* Every dial is cancelled first. NULL is allowed. */
void connector_close(struct connector *connector);

void connector_add_peer(struct connector *connector, int peer, const struct endpoint *address);
bool connector_knows(const struct connector *connector, int peer);

/* Stream 0 is the link's own socket. A failure fails the link. */
void connector_dial(struct connector *connector, struct net_link *link, int stream);
void connector_cancel(struct connector *connector, const struct net_link *link);

/* Call connector_step() when one of its entries is ready, and at that time in any case. */
uint64_t connector_due(const struct connector *connector);
void connector_step(struct connector *connector);

#endif
