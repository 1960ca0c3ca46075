/* Bytes between hosts: one-sided puts into numbered regions, over TCP, verbs or an NCCL net plugin.
 *
 * A rank of a communicator has one endpoint. It opens it, registers its regions, and only then hands out its peer info.
 * One thread uses an endpoint at a time. Nothing moves, in either direction, unless that thread calls net_progress().
 * No call waits for a peer, and only opening, registering and closing call the GPU's driver. A connection is made by
 * the first put that needs it. */
#ifndef TUTTI_NET_NET_H
#define TUTTI_NET_NET_H

#include "net/types.h"

struct net;

/* How to reach an endpoint: plain bytes, with nothing secret in them. */
struct net_peer_info {
    unsigned char bytes[192];
};

/* Takes the transport that NCCL_NET names, or else the first that has an adapter: a plugin, verbs, TCP. */
tutti_status net_open(const struct net_options *options, struct net **opened, struct net_peer_info *info);

/* Puts that are done still arrive; the others may not. It gives the peers about 50 ms to end their links, and a link
 * that is connecting again 1 s. NULL is allowed. */
void net_close(struct net *net);

const struct net_traits *net_traits(const struct net *net);

/* Copies a peer's info, at any time before the first put to it. Fails if the peer took another transport. */
tutti_status net_add_peer(struct net *net, int peer, const struct net_peer_info *info);

/* The peer is gone, so a link to it that breaks is dialled only once more. */
void net_give_up(struct net *net, int peer);
bool net_has_given_up(const struct net *net, int peer);

/* ---- Regions ---- */

/* Registering takes two steps. The first is slow and may call the GPU's driver, so it may run while another thread uses
 * the endpoint. The second takes over its result.
 *
 * The owner picks the number, and peers need nothing else to put there. A number serves once in an endpoint's life. A
 * put that finds no such region, or does not fit it, writes nothing and fails the link. */
struct region;
tutti_status net_pin(struct net *net, struct net_region wanted, struct region **pinned);
tutti_status net_publish(struct net *net, uint32_t number, struct region *pinned);

/* Afterwards the memory is not touched. A link that is in the middle of a put from or to it fails. */
void net_deregister(struct net *net, uint32_t number);

/* ---- Puts ---- */

/* Only queues it, without limit, so that the next net_progress() can send several at once. Fails for a bad peer or
 * source. */
tutti_status net_put(struct net *net, int peer, const struct net_put *put);

/* How many puts to the peer were queued, and how many of those, from the first on, are done: their source may be
 * changed. A flush notes the one and waits for the other to reach it. */
uint64_t net_queued(const struct net *net, int peer);
uint64_t net_done(const struct net *net, int peer);

/* Pieces sent to the peer less those delivered from it, and one more while a put to it is not done. Two ranks' balances
 * add up to 0 only if nothing is under way between them. */
uint32_t net_balance(const struct net *net, int peer);

/* Whether the peer has a link to this rank that has yet to end, so that puts which it saw done may still come. */
bool net_is_receiving_from(const struct net *net, int peer);

/* ---- Progress ---- */

/* Makes one pass over the links that are busy, and returns whether anything moved. */
bool net_progress(struct net *net);
int net_busy_links(const struct net *net);

/* Call this before sleeping. It returns the nanoseconds, maybe 0 or UINT64_MAX, for which net_progress() is not needed
 * unless net_descriptor(), which never changes, polls as readable. */
uint64_t net_prepare_sleep(struct net *net);
int net_descriptor(const struct net *net);

/* A link whose connection breaks makes another, with a warning, and loses no put. It fails only if that cannot be done.
 * A failed link stays so, its puts are never done, and other peers are not affected. Nothing is logged, because the
 * caller knows whether the peer was still needed: one that has finished and closed fails a late put too. net_failures()
 * counts the peers that have failed, and is cheap. net_failure() gives NULL, or a sentence that names the rank and the
 * cause. */
int net_failures(const struct net *net);
const char *net_failure(const struct net *net, int peer);

/* TUTTI_OK unless the peer has failed; then TUTTI_ERROR_SYSTEM for a shortage of this process's, or TUTTI_ERROR_PEER.
 */
tutti_status net_failure_status(const struct net *net, int peer);

#endif
