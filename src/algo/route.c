#include "algo/route.h"

#include <string.h>

/* Slices that we cut ourselves begin on a cache line if the buffer does. */
enum { SLICE_ALIGNMENT = 128 };

/* How the user's buffers hold the slices. With none of these, each is one slice. */
enum {
    SEND_HAS_SLICES = 1,
    RECV_HAS_SLICES = 2,
    CUT = 4,           /* both are cut into a slice for each rank */
    CUT_FOR_OTHERS = 8 /* for each but the root */
};

struct form {
    int buffers;
    struct stage stages[3];
    struct stage of_root[3];
    bool has_root;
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
#define STAGES(how, ...) .buffers = (how), .stages = {__VA_ARGS__}
#define OF_ROOT(...) .has_root = true, .of_root = {__VA_ARGS__}

/* For each collective, with one hop and with two. A barrier needs no stage: every call exchanges signatures. */
static const struct form forms[COLLECTIVE_COUNT][2] = {
    /* Each rank reduces everything, in the same order, so the bits are the same. With two hops, rank r reduces slice r,
     * and each sends what it would in a ring. */
    [TUTTI_ALL_REDUCE] = {{STAGES(0, SENDS(PEERS), REDUCES(0, OWN))},
                          {STAGES(CUT, SENDS(PEERS), REDUCES(PEERS, OWN), RECEIVES(PEERS)), .alternates = true}},
    [TUTTI_REDUCE_SCATTER] = {{STAGES(SEND_HAS_SLICES, SENDS(PEERS), REDUCES(0, OWN))}},
    [TUTTI_ALL_GATHER] = {{STAGES(RECV_HAS_SLICES, SENDS_OWN_TO_ALL, RECEIVES(PEERS))}},
    /* With two hops, the others pass their slices around, so that no rank sends more than the message. */
    [TUTTI_BROADCAST] = {{STAGES(0, NOTHING, RECEIVES(ROOT)), OF_ROOT(SENDS_OWN_TO_ALL)},
                         {STAGES(CUT | CUT_FOR_OTHERS, NOTHING, FORWARDS_ROOTS, RECEIVES(OTHERS)),
                          OF_ROOT({.loads = OTHERS, .sends = OTHERS, .stores = OTHERS})}},
    /* With two hops, the others reduce a slice each, so that the root takes in the message only once. */
    [TUTTI_REDUCE] = {{STAGES(0, SENDS(ROOT)), OF_ROOT(NOTHING, REDUCES(0, OWN))},
                      {STAGES(CUT | CUT_FOR_OTHERS, SENDS(OTHERS), REDUCES(ROOT, 0)),
                       OF_ROOT(SENDS(OTHERS), NOTHING, RECEIVES(OTHERS))}},
    [TUTTI_GATHER] = {{STAGES(RECV_HAS_SLICES, SENDS(ROOT)), OF_ROOT({.loads = OWN, .stores = OWN}, RECEIVES(PEERS))}},
    [TUTTI_SCATTER] = {{STAGES(SEND_HAS_SLICES, NOTHING, RECEIVES(ROOT)), OF_ROOT(SENDS_AND_KEEPS_OWN)}},
    [TUTTI_ALL_TO_ALL] = {{STAGES(SEND_HAS_SLICES | RECV_HAS_SLICES, SENDS_AND_KEEPS_OWN, RECEIVES(PEERS))}},
};
// clang-format on

bool route_has_two_hops(tutti_collective collective)
{
    return forms[collective][1].buffers;
}

static bool has_fold(const struct stage *stages)
{
    return stages[0].fold || stages[1].fold;
}

static void cut_buffers(struct route *route, int buffers)
{
    if (buffers & CUT_FOR_OTHERS)
        route->skip = route->root;
    if (buffers & CUT)
        route->slice = round_up(divide_up(route->total, route->size - (route->skip != NOBODY)), SLICE_ALIGNMENT);
    if (buffers & SEND_HAS_SLICES)
        route->total *= route->size;
    route->send_stride = buffers & (CUT | SEND_HAS_SLICES) ? route->slice : 0;
    route->recv_stride = buffers & (CUT | RECV_HAS_SLICES) ? route->slice : 0;
}

struct route route_build(const struct shape *shape, int hops)
{
    const struct form *form = &forms[shape->collective][hops - 1];
    struct route route = {.slice = shape->bytes,
                          .total = shape->bytes,
                          .rank = shape->rank,
                          .size = shape->size,
                          .root = form->has_root ? shape->root : NOBODY,
                          .skip = NOBODY};
    struct stage *first = route.stages;
    if (shape->size == 1) {
        *first = (struct stage){.loads = OWN, .stores = OWN, .fold = shape->scaled ? FOLD_ALL : FOLD_NONE};
    } else {
        memcpy(route.stages, shape->rank == route.root ? form->of_root : form->stages, sizeof route.stages);
        cut_buffers(&route, form->buffers);
        route.hops = hops;
        route.alternates = form->alternates;
        route.folds = has_fold(form->stages) || has_fold(form->of_root);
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
