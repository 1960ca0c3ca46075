/* What NCCL_IB_HCA and the settings for GIDs pick. Nothing here touches an adapter. */
#ifndef TUTTI_NET_PORT_CHOICE_H
#define TUTTI_NET_PORT_CHOICE_H

#include <stdbool.h>
#include <stdint.h>

#include "tutti.h"

bool port_is_allowed(const char *adapter, int port);

struct gid_wishes {
    int version;
    bool ipv4;
    uint8_t subnet[16]; /* IPv4 as mapped into IPv6 */
    int subnet_bits;
};

tutti_status gid_read_wishes(struct gid_wishes *wishes);

/* More is better, and 0 rules the entry out. `version` is that of RoCE, or 0 if unknown. */
int gid_merit(const struct gid_wishes *wishes, const uint8_t gid[16], int version);

#endif
