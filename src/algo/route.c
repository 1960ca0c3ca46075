#include "abi/route.h"

/* Slices that we cut ourselves begin on a cache line if the buffer does. */
enum { SLICE_ALIGNMENT = 128 };

/* Cuts both buffers into a slice for each rank but `skip`. */
static void cut(struct route *route, const struct shape *call, int skip)
{
    route->slice = round_up(divide_up(call->bytes, call->size - (skip != NOBODY)), SLICE_ALIGNMENT);
    route->send_stride = route->recv_stride = route->slice;
    route->skip = (uint8_t)skip;
}

static void send_holds_slices(struct route *route, const struct shape *call)
{
    route->send_stride = call->bytes;
    route->total = call->bytes * call->size;
}

static void recv_holds_slices(struct route *route, const struct shape *call)
{
    route->recv_stride = call->bytes;
}

static struct peers peers_of(const struct route *route, const struct shape *call, int partner)
{
    struct peers peers = {.first = (uint8_t)partner, .count = partner != NOBODY, .gap = NOBODY};
    if (partner == EVERYONE) {
        bool skips = route->skip != NOBODY && route->skip != call->rank;
        peers.first = (uint8_t)(call->rank + 1);
        peers.count = (uint8_t)(call->size - 1 - skips);
        peers.gap = skips ? (uint8_t)((route->skip + call->size - peers.first) % call->size) : NOBODY;
    }
    peers.inverse = inverse_of(peers.count);
    return peers;
}

static void push(struct route *route, const struct shape *call, int to)
{
    route->pushes = peers_of(route, call, to);
}

static void fold(struct route *route, const struct shape *call, int from, bool stores, int relay_to)
{
    route->first_source = (uint8_t)(from == EVERYONE ? 0 : from);
    route->sources = (uint8_t)(from == EVERYONE ? call->size : 1);
    route->stores = stores;
    route->relays = peers_of(route, call, relay_to);
}

static void drain(struct route *route, const struct shape *call, int from)
{
    route->drains = peers_of(route, call, from);
}

static void keep(struct route *route, const struct shape *call)
{
    route->keeps = !call->in_place && call->bytes;
}

/* Every rank sends everything to all, and reduces for itself. The order is the same, so the bits are. */
static void all_reduce_in_one_hop(struct route *route, const struct shape *call)
{
    push(route, call, EVERYONE);
    fold(route, call, EVERYONE, true, NOBODY);
}

/* Rank r reduces slice r and sends the result to all. Each sends what it would in a ring. */
static void all_reduce_in_two_hops(struct route *route, const struct shape *call)
{
    cut(route, call, NOBODY);
    push(route, call, EVERYONE);
    fold(route, call, EVERYONE, true, EVERYONE);
    drain(route, call, EVERYONE);
    route->alternates = true;
}

static void reduce_scatter(struct route *route, const struct shape *call)
{
    send_holds_slices(route, call);
    push(route, call, EVERYONE);
    fold(route, call, EVERYONE, true, NOBODY);
}

/* A fold of one source reads once what goes to many. */
static void all_gather(struct route *route, const struct shape *call)
{
    recv_holds_slices(route, call);
    fold(route, call, call->rank, !call->in_place, EVERYONE);
    drain(route, call, EVERYONE);
}

static void broadcast_in_one_hop(struct route *route, const struct shape *call)
{
    if (call->rank == call->root)
        fold(route, call, call->root, !call->in_place, EVERYONE);
    else
        drain(route, call, call->root);
}

/* The root deals out slices, and the others pass theirs around: no rank sends more than the message. */
static void broadcast_in_two_hops(struct route *route, const struct shape *call)
{
    cut(route, call, call->root);
    if (call->rank == call->root) {
        push(route, call, EVERYONE);
        keep(route, call);
    } else {
        fold(route, call, call->root, true, EVERYONE);
        drain(route, call, EVERYONE);
    }
}

static void reduce_in_one_hop(struct route *route, const struct shape *call)
{
    if (call->rank == call->root)
        fold(route, call, EVERYONE, true, NOBODY);
    else
        push(route, call, call->root);
}

/* The others reduce a slice each, so that the root takes in the message only once. */
static void reduce_in_two_hops(struct route *route, const struct shape *call)
{
    cut(route, call, call->root);
    push(route, call, EVERYONE);
    if (call->rank == call->root)
        drain(route, call, EVERYONE);
    else
        fold(route, call, EVERYONE, false, call->root);
}

static void gather(struct route *route, const struct shape *call)
{
    recv_holds_slices(route, call);
    if (call->rank == call->root) {
        drain(route, call, EVERYONE);
        keep(route, call);
    } else {
        push(route, call, call->root);
    }
}

static void scatter(struct route *route, const struct shape *call)
{
    send_holds_slices(route, call);
    if (call->rank == call->root) {
        push(route, call, EVERYONE);
        keep(route, call);
    } else {
        drain(route, call, call->root);
    }
}

static void all_to_all(struct route *route, const struct shape *call)
{
    send_holds_slices(route, call);
    recv_holds_slices(route, call);
    push(route, call, EVERYONE);
    drain(route, call, EVERYONE);
    keep(route, call);
}

/* The exchange of signatures, which every call makes, is a barrier already. */
static void barrier(struct route *route, const struct shape *call)
{
    (void)route;
    (void)call;
}

static void alone(struct route *route, const struct shape *call)
{
    if (call->scaled)
        fold(route, call, EVERYONE, true, NOBODY);
    else
        keep(route, call);
}

struct route_form {
    void (*steps)(struct route *route, const struct shape *call);
    uint8_t fold_hop;
};

static const struct route_form algorithms[COLLECTIVE_COUNT][2] = {
    [TUTTI_ALL_REDUCE] = {{all_reduce_in_one_hop, 1}, {all_reduce_in_two_hops, 1}},
    [TUTTI_ALL_GATHER] = {{all_gather, 0}},
    [TUTTI_REDUCE_SCATTER] = {{reduce_scatter, 1}},
    [TUTTI_BROADCAST] = {{broadcast_in_one_hop, 0}, {broadcast_in_two_hops, 1}},
    [TUTTI_REDUCE] = {{reduce_in_one_hop, 1}, {reduce_in_two_hops, 1}},
    [TUTTI_GATHER] = {{gather, NOBODY}},
    [TUTTI_SCATTER] = {{scatter, NOBODY}},
    [TUTTI_ALL_TO_ALL] = {{all_to_all, NOBODY}},
    [TUTTI_BARRIER] = {{barrier, NOBODY}},
};

bool route_has_two_hops(tutti_collective collective)
{
    return algorithms[collective][1].steps;
}

struct route route_build(const struct shape *shape, int hops)
{
    struct route_form algorithm =
        shape->size > 1 ? algorithms[shape->collective][hops - 1] : (struct route_form){alone, 0};
    struct route route = {
        .slice = shape->bytes,
        .total = shape->bytes,
        .skip = NOBODY,
        .hops = shape->size > 1 ? hops : 0,
        .fold_hop = algorithm.fold_hop,
    };
    algorithm.steps(&route, shape);
    return route;
}

struct traffic route_traffic(const struct route *route, int rank)
{
    double slice = (double)route->slice;
    int sources = route->sources - (rank >= route->first_source && rank < route->first_source + route->sources);
    double kept = !route->keeps ? 0 : route->skip == rank ? (double)route->total : slice;
    return (struct traffic){
        .sent = slice * (route->pushes.count + route->relays.count),
        .received = slice * (sources + route->drains.count),
        .stored = slice * (route->stores + route->drains.count) + kept,
        .folded = route->sources ? slice : 0,
    };
}
