/* Notices: small messages that any rank brings to all, once for each key. It keeps the latest for new neighbours. */
#ifndef TUTTI_BOOTSTRAP_NOTICES_H
#define TUTTI_BOOTSTRAP_NOTICES_H

#include "bootstrap/links.h"
#include "bootstrap/local_peers.h"

struct notices;

/* NULL if there is no memory. */
struct notices *notices_create(struct session *session, struct local_peers *local, struct tcp_links *links);
void notices_destroy(struct notices *notices);

/* As bootstrap_spread(). This and the next drop the lock for a while. */
void notices_spread(struct notices *notices, uint64_t key, const void *notice);
void notices_receive(struct notices *notices, const struct sock_message *message);

void notices_replay(const struct notices *notices, struct tcp_link *link);

#endif
