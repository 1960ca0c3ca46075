/* The transport for NCCL's net plugins. */
#ifndef TUTTI_NET_PLUGIN_PLUGIN_H
#define TUTTI_NET_PLUGIN_PLUGIN_H

#include "net/transport.h"

extern const struct transport_ops plugin_transport;

#endif
