/* A sender's cache of the receiver's regions: their extents and remote keys. It asks over the link's socket, the first
 * time that it needs one. */
#ifndef TUTTI_NET_REMOTE_KEYS_H
#define TUTTI_NET_REMOTE_KEYS_H

#include "net/link.h"

enum { REMOTE_KEYS = 32 };

/* As it crosses the wire. */
struct remote_key {
    struct region_extent extent;
    uint32_t region, unused;
    uint32_t keys[MAX_ADAPTERS];
};

/* It starts as zeros. */
struct remote_keys {
    struct remote_key entries[REMOTE_KEYS];
    uint64_t learned;
    bool asking;
};

/* At the sender: checks the piece's places, since an adapter would write the data before the receiver could. `*to` is
 * the region of its data, or NULL, and lasts until the next call. False if an answer is awaited, or if the link has
 * failed. */
bool remote_keys_find(struct net_link *link, struct remote_keys *keys, const struct net_piece *piece,
                      const struct remote_key **to);

/* At the receiver. Returns whether there was a request. */
bool remote_keys_answer(struct net_link *link);

#endif
