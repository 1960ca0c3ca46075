/* A mesh algorithm as data: what one rank does in one call, whatever the device and the protocol.
 *
 * Every mesh collective is some of these steps, in this order:
 *   push   slices of the send buffer go to peers' boxes;
 *   fold   what was pushed here is reduced, in rank order, and stored or relayed to peers' boxes;
 *   drain  what came last is copied from the boxes to the receive buffer;
 *   keep   the part that stays with this rank is copied.
 * The devices include this header too. */
#ifndef TUTTI_ABI_ROUTE_H
#define TUTTI_ABI_ROUTE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/arithmetic.h"
#include "base/types.h"

/* A step's partner is one rank, or one of these. NOBODY is above every rank. */
enum { EVERYONE = -1, NOBODY = INT8_MAX };

/* A step's partners: `count` ranks around the ring from `first`, but for the one at place `gap`. Each rank starts with
 * its successor, so that they do not all write to one peer at once. */
struct peers {
    uint8_t first, count, gap;
    uint16_t inverse; /* of the count, to spare a GPU the division */
};

enum { INVERSE_BITS = 15 };

SHARED_FUNCTION uint16_t inverse_of(uint32_t count)
{
    return (uint16_t)(count ? ((1U << INVERSE_BITS) + count - 1) / count : 0);
}

SHARED_FUNCTION int nth_peer(struct peers peers, int n, int size)
{
    int peer = peers.first + n + (n >= peers.gap);
    return peer >= size ? peer - size : peer;
}

/* Slice p begins at p * stride in a buffer, not counting the rank `skip`; with a stride of 0 all are the same bytes. */
struct route {
    uint64_t slice; /* the most bytes that one hop moves between two ranks */
    uint64_t total; /* bytes in the send buffer, which cut the last slices short */
    uint64_t send_stride, recv_stride;
    struct peers pushes, relays, drains;
    uint8_t first_source, sources; /* of the fold; there may be none */
    uint8_t skip;                  /* has no slice: left out of EVERYONE, except as a source of a fold */
    uint8_t stores : 1;            /* the fold's result goes to the receive buffer too */
    uint8_t pulls : 1;      /* staged, it relays to a box of its own, and the peers drain that. Only on the CPU */
    uint8_t streams : 1;    /* staged, it drains past the caches. Likewise */
    uint8_t alternates : 1; /* staged, its hops take turns: each keeps every link busy by itself */
    uint8_t returns : 1;    /* it pulls and alternates, and a fold's result replaces each row that was pushed */
    uint8_t hops;           /* on all ranks alike, as is the next */
    uint8_t fold_hop : 7;   /* how many hops come before the fold, or NOBODY if no rank folds */
    uint8_t keeps : 1;      /* this rank's slice is copied across; with no slice, the whole buffer */
};

/* A staged call goes in rounds, with a meeting between each two. */
struct rounds {
    uint32_t pieces, last;
    uint32_t hops, alternates;
};

SHARED_FUNCTION struct rounds route_rounds(const struct route *route, uint32_t pieces)
{
    struct rounds rounds = {pieces, ((pieces - 1) << route->alternates) + route->hops, route->hops, route->alternates};
    return rounds;
}

/* The piece that has made this many hops when the round begins. It is past the last if there is none. */
SHARED_FUNCTION uint32_t piece_in_round(struct rounds rounds, uint32_t round, uint32_t hops)
{
    return round < hops || (round - hops) & rounds.alternates ? rounds.pieces : (round - hops) >> rounds.alternates;
}

/* The boxes that a team fills in a round. */
SHARED_FUNCTION uint32_t boxes_in_round(struct rounds rounds)
{
    return rounds.hops > 1 && !rounds.alternates ? 2 : 1;
}

struct shape {
    tutti_collective collective;
    uint64_t bytes; /* the call's count, in bytes */
    int rank, size, root;
    bool in_place;
    bool scaled; /* even one rank has arithmetic to do */
};

/* Whether the collective has a form with two hops. Each has one with one hop. */
bool route_has_two_hops(tutti_collective collective);

struct route route_build(const struct shape *shape, int hops);

/* The bytes that this rank sends to peers, takes in from them, writes to its own receive buffer, and gets from its
 * fold. */
struct traffic {
    double sent, received, stored, folded;
};
struct traffic route_traffic(const struct route *route, int rank);

#endif
