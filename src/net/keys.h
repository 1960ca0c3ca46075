/* For transports whose sender must know the receiver's regions. It asks, the first time that it needs one. */
#ifndef TUTTI_NET_KEYS_H
#define TUTTI_NET_KEYS_H

#include "net/link.h"

/* Sends the question for a region. False if it could not yet. */
typedef bool keys_ask(struct net_link *link, uint32_t region);

/* At the sender: checks the piece's places, since an adapter would write the data before the receiver could. `*to` is
 * the region of its data, or NULL, and lasts until keys_learn(). False if an answer is awaited, or if the link has
 * failed. */
bool keys_find(struct net_link *link, const struct net_piece *piece, keys_ask *ask, const struct remote_key **to);
void keys_learn(struct net_link *link, struct remote_key answer);

/* The question may have been lost. */
void keys_ask_again(struct net_link *link);

/* At the receiver. */
struct remote_key keys_answer(const struct transport *transport, uint32_t region);

#endif
