/* The mesh's algorithms as data: what one rank does in one call, whatever the device and the protocol. */
#ifndef TUTTI_ALGO_ROUTE_H
#define TUTTI_ALGO_ROUTE_H

#include "abi/mesh.h"

struct shape {
    tutti_collective collective;
    uint64_t bytes; /* the call's count, in bytes */
    int rank, size, root;
    bool in_place;
    bool scaled; /* even one rank has arithmetic to do */
};

/* The fields that struct work has too mean the same. */
struct route {
    struct stage stages[3];
    uint64_t slice, send_stride, recv_stride;
    uint64_t total; /* bytes in the send buffer, which cut the last slices short */
    int rank, size, root, skip;

    /* These are the same on all ranks. */
    int hops;
    bool alternates; /* see struct rounds */
    bool folds;      /* some rank does */
};

/* Whether the collective has a form with two hops. Each has one with one hop. */
bool route_has_two_hops(tutti_collective collective);

struct route route_build(const struct shape *shape, int hops);

/* For registered buffers. The first hop is left out, since the ranks read each other's input where it lies. */
struct route route_build_direct(const struct shape *shape);

/* One of the route's sets as a bit for each rank, of at most 64. */
uint64_t route_ranks(const struct route *route, unsigned set);

/* The bytes that this rank sends to peers, takes in from them, writes to its own receive buffer, and gets from its
 * fold. */
struct traffic {
    double sent, received, stored, folded;
};
struct traffic route_traffic(const struct route *route);

#endif
