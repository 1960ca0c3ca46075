/* The transport for TCP. */
#ifndef TUTTI_NET_TCP_TCP_H
#define TUTTI_NET_TCP_TCP_H

#include "net/transport.h"

extern const struct transport_ops tcp_transport;

#endif
