/* What NCCL_IB_HCA and the settings for GIDs pick. Nothing here touches an adapter. */
#ifndef TUTTI_NET_VERBS_IB_SETTINGS_H
#define TUTTI_NET_VERBS_IB_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

#include "tutti.h"

bool ib_port_is_allowed(const char *adapter, int port);

struct gid_preferences {
    int version;
    bool ipv4;
    uint8_t subnet[16]; /* IPv4 as mapped into IPv6 */
    int subnet_bits;
};

tutti_status gid_read_preferences(struct gid_preferences *preferences);

/* More is better, and 0 rules the entry out. `version` is that of RoCE, or 0 if unknown. */
int gid_score(const struct gid_preferences *preferences, const uint8_t gid[16], int version);

#endif
