#include "algo/route.h"

#include <string.h>

/* Slices that we cut ourselves begin on a cache line if the buffer does. */
enum { SLICE_ALIGNMENT = 128 };

struct form {
    struct stage stages[3], of_root[3];
    bool alternates;
};

// clang-format off
#define NOTHING {.fold = FOLD_NONE}
#define SENDS(set) {.loads = (set), .sends = (set)}
#define SENDS_AND_KEEPS_OWN {.loads = ALL, .sends = PEERS, .stores = OWN}
#define RECEIVES(set) {.awaits = (set), .stores = (set)}
#define REDUCES(to, stored) {.loads = OWN, .awaits = PEERS, .sends = (to), .stores = (stored), .fold = FOLD_ALL}
#define SENDS_OWN_TO_ALL {.loads = OWN, .sends = PEERS, .stores = OWN, .fold = FOLD_COPY} /* which reads it once */
#define FORWARDS_ROOTS {.awaits = ROOT, .sends = OTHERS, .stores = OWN, .fold = FOLD_COPY}
#define STAGES(...) .stages = {__VA_ARGS__}
#define OF_ROOT(...) .of_root = {__VA_ARGS__}

/* For each collective, with one hop and with two. A barrier needs no stage: every call exchanges signatures. */
static const struct form forms[COLLECTIVE_COUNT][2] = {
    /* Each rank reduces everything, in the same order, so the bits are the same. With two hops, rank r reduces slice r,
     * and each sends what it would in a ring. */
    [TUTTI_ALL_REDUCE] = {{STAGES(SENDS(PEERS), REDUCES(0, OWN))},
                          {STAGES(SENDS(PEERS), REDUCES(PEERS, OWN), RECEIVES(PEERS)), .alternates = true}},
    [TUTTI_REDUCE_SCATTER] = {{STAGES(SENDS(PEERS), REDUCES(0, OWN))}},
    [TUTTI_ALL_GATHER] = {{STAGES(SENDS_OWN_TO_ALL, RECEIVES(PEERS))}},
    /* With two hops, the others pass their slices around, so that no rank sends more than the message. */
    [TUTTI_BROADCAST] = {{STAGES(NOTHING, RECEIVES(ROOT)), OF_ROOT(SENDS_OWN_TO_ALL)},
                         {STAGES(NOTHING, FORWARDS_ROOTS, RECEIVES(OTHERS)),
                          OF_ROOT({.loads = OTHERS, .sends = OTHERS, .stores = OTHERS})}},
    /* With two hops, the others reduce a slice each, so that the root takes in the message only once. */
    [TUTTI_REDUCE] = {{STAGES(SENDS(ROOT)), OF_ROOT(NOTHING, REDUCES(0, OWN))},
                      {STAGES(SENDS(OTHERS), REDUCES(ROOT, 0)), OF_ROOT(SENDS(OTHERS), NOTHING, RECEIVES(OTHERS))}},
    [TUTTI_GATHER] = {{STAGES(SENDS(ROOT)), OF_ROOT({.loads = OWN, .stores = OWN}, RECEIVES(PEERS))}},
    [TUTTI_SCATTER] = {{STAGES(NOTHING, RECEIVES(ROOT)), OF_ROOT(SENDS_AND_KEEPS_OWN)}},
    [TUTTI_ALL_TO_ALL] = {{STAGES(SENDS_AND_KEEPS_OWN, RECEIVES(PEERS))}},
};
// clang-format on

bool route_has_two_hops(tutti_collective collective)
{
    return forms[collective][1].stages[1].awaits;
}

/* Two hops cut both buffers into a slice for each rank but the root. */
static void cut_buffers(struct route *route, tutti_collective collective, bool two_hops)
{
    if (two_hops) {
        route->skip = route->root;
        route->slice = round_up(divide_up(route->total, route->size - (route->skip != NOBODY)), SLICE_ALIGNMENT);
    }
    if (input_is_sliced(collective))
        route->total *= route->size;
    route->send_stride = two_hops || input_is_sliced(collective) ? route->slice : 0;
    route->recv_stride = two_hops || output_is_sliced(collective) ? route->slice : 0;
}

struct route route_build(const struct shape *shape, int hops)
{
    const struct form *form = &forms[shape->collective][hops - 1];
    struct route route = {.slice = shape->bytes,
                          .total = shape->bytes,
                          .rank = shape->rank,
                          .size = shape->size,
                          .root = collective_has_root(shape->collective) ? shape->root : NOBODY,
                          .skip = NOBODY};
    struct stage *first = route.stages;
    if (shape->size == 1) {
        *first = (struct stage){.loads = OWN, .stores = OWN, .fold = shape->scaled ? FOLD_ALL : FOLD_NONE};
    } else {
        memcpy(route.stages, shape->rank == route.root ? form->of_root : form->stages, sizeof route.stages);
        cut_buffers(&route, shape->collective, hops == 2);
        route.hops = hops;
        route.alternates = form->alternates;
        route.folds = form->stages[0].fold || form->stages[1].fold || form->of_root[0].fold || form->of_root[1].fold;
    }
    /* In place, what the first stage would copy is there already. */
    if ((shape->in_place || !shape->bytes) && first->fold != FOLD_ALL) {
        first->stores = 0;
        first->loads = first->fold ? first->loads : first->sends;
    }
    return route;
}

struct route route_build_direct(const struct shape *shape)
{
    struct route route = route_build(shape, route_has_two_hops(shape->collective) ? 2 : 1);
    struct stage first = route.stages[1];
    first.loads |= route.stages[0].stores;
    first.stores |= route.stages[0].stores;
    if (first.stores) /* the peers read it there */
        first.sends = 0;
    memcpy(route.stages, (struct stage[3]){first, route.stages[2]}, sizeof route.stages);
    route.hops--;
    route.alternates = false;
    return route;
}

uint64_t route_ranks(const struct route *route, unsigned set)
{
    const uint64_t own = 1ULL << route->rank, root = route->root == NOBODY ? 0 : 1ULL << route->root & ~own;
    return (set & OWN ? own : 0) | (set & ROOT ? root : 0) |
           (set & OTHERS ? UINT64_MAX >> (64 - route->size) & ~own & ~root : 0);
}

struct traffic route_traffic(const struct route *route)
{
    const double slice = (double)route->slice;
    struct traffic traffic = {0};
    for (const struct stage *stage = route->stages; stage <= route->stages + route->hops; stage++) {
        traffic.sent += slice * count_in(stage->sends, route->rank, route->size, route->root);
        traffic.received += slice * count_in(stage->awaits, route->rank, route->size, route->root);
        traffic.stored += slice * count_in(stage->stores, route->rank, route->size, route->root);
        traffic.folded += stage->fold ? slice : 0;
    }
    return traffic;
}
