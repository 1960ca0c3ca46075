/* What a sender knows of the receiver's regions. It asks over the link's socket, the first time that it needs one. */
#ifndef TUTTI_NET_ATLAS_H
#define TUTTI_NET_ATLAS_H

#include "net/state.h"

enum { ATLAS_ENTRIES = 32 };

/* As it crosses the wire. */
struct atlas_entry {
    struct extent extent;
    uint32_t region, unused;
    uint32_t keys[MAX_ADAPTERS];
};

/* It starts as zeros. */
struct atlas {
    struct atlas_entry entries[ATLAS_ENTRIES];
    uint64_t learned;
    bool asking;
};

/* At the sender: checks the piece's places, since an adapter would write the data before the receiver could. `*to` is
 * the region of its data, or NULL, and lasts until the next call. False if an answer is awaited, or if the link has
 * failed. */
bool atlas_locate(struct link *link, struct atlas *atlas, const struct piece *piece, const struct atlas_entry **to);

/* At the receiver. Returns whether there was a question. */
bool atlas_answer(struct link *link);

#endif
