/* Turns a route into the arguments of one of the mesh's kernels. */
#ifndef TUTTI_ALGO_MESH_ARGUMENTS_H
#define TUTTI_ALGO_MESH_ARGUMENTS_H

#include "algo/route.h"

/* Where the work will run. */
struct mesh_target {
    const struct context *context;
    bool on_gpu;
    bool unrolled; /* see kernels/mesh/ranks.h */
};

/* Each takes a work whose buffers, signature, arithmetic, `row` and `piece` are set, and does the rest. */

/* `small`: the packets fit a small slot. */
void mesh_describe_packets(struct mesh_target target, const struct route *route, bool small, struct work *work);

/* Returns whether the slices are ragged: unaligned, or cut short. */
bool mesh_describe_staged(struct mesh_target target, const struct route *route, uint32_t pieces,
                          struct staged_work *staged);

#endif
