/* The transport for InfiniBand and RoCE. */
#ifndef TUTTI_NET_VERBS_VERBS_H
#define TUTTI_NET_VERBS_VERBS_H

#include "net/transport.h"

extern const struct transport_ops verbs_transport;

#endif
