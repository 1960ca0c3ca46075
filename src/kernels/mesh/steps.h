/* The steps of a route (abi/route.h), turned into addresses, for one piece of every slice. */
#ifndef TUTTI_KERNELS_MESH_STEPS_H
#define TUTTI_KERNELS_MESH_STEPS_H

#include "kernels/prims/call.h"

/* The same part of every slice. */
struct piece {
    uint64_t offset;
    uint32_t bytes;
};

/* A place at the same offset in every heap, with a row for each sender. */
struct box {
    uint32_t offset, row;
};

DEVICE struct piece piece_at(const struct route *route, uint64_t offset, uint32_t bytes)
{
    struct piece piece = {offset, up_to(route->slice, offset, bytes)};
    return piece;
}

DEVICE uint32_t row_of(struct box box, int sender)
{
    return box.offset + sender * box.row;
}

DEVICE uint64_t place_in(const struct route *route, int rank, uint64_t stride, struct piece piece)
{
    return (uint32_t)(rank - (rank > route->skip)) * stride + piece.offset;
}

/* How much of the piece lies inside the rank's slice. */
DEVICE uint32_t bytes_in_slice(const struct route *route, int rank, struct piece piece)
{
    return up_to(route->total, place_in(route, rank, route->send_stride, piece), piece.bytes);
}

DEVICE const char *in_send(const char *send, const struct route *route, int rank, struct piece piece)
{
    return (const char *)((uintptr_t)send + place_in(route, rank, route->send_stride, piece));
}

DEVICE char *in_recv(char *recv, const struct route *route, int rank, struct piece piece)
{
    return (char *)((uintptr_t)recv + place_in(route, rank, route->recv_stride, piece));
}

DEVICE struct span nth_push(const struct team *team, const struct work *work, int n, struct piece piece, struct box box)
{
    const struct route *route = &work->route;
    int peer = nth_peer(route->pushes, n, team->size);
    struct span span = {in_send(work->send, route, peer, piece), heap_of(team->context, peer) + row_of(box, team->rank),
                        bytes_in_slice(route, peer, piece), peer};
    return span;
}

DEVICE struct span nth_drain(const struct team *team, const struct work *work, const struct route *route, int n,
                             struct piece piece, struct box box, bool pulls)
{
    int peer = nth_peer(route->drains, n, team->size);
    struct span span = {(pulls ? heap_of(team->context, peer) : team->context->heap) + row_of(box, peer),
                        in_recv(work->recv, route, peer, piece), bytes_in_slice(route, peer, piece), peer};
    return span;
}

/* What is kept goes along with the slices, at their pace. A rank without a slice keeps as much as all of them hold. */
DEVICE struct span kept_span(const struct team *team, const struct work *work, const struct route *route,
                             struct piece piece)
{
    int slice = team->rank;
    if (route->skip == team->rank) {
        slice = 0;
        piece.offset *= team->size - 1;
        piece.bytes *= team->size - 1;
    }
    struct span span = {in_send(work->send, route, slice, piece), in_recv(work->recv, route, slice, piece),
                        route->keeps ? bytes_in_slice(route, slice, piece) : 0, team->rank};
    return span;
}

DEVICE struct folding describe_fold(const struct team *team, const struct work *work, const struct route *route,
                                    struct piece piece)
{
    struct folding folding = {route->sources ? bytes_in_slice(route, team->rank, piece) : 0,
                              route->sources,
                              team->rank - route->first_source,
                              route->stores ? in_recv(work->recv, route, team->rank, piece) : NULL,
                              work->type,
                              work->op};
    return folding;
}

#endif
