/* Routes as packets, for small calls. Every word arrives with its flag, so there is no fence, and no barrier between
 * ranks.
 *
 * A packet's place depends only on its place in the slice, so the ranks may share a call among their blocks as they
 * like. On a GPU a hundred instructions take as long as a hop, so the addresses here are worked out in 32 bits, by the
 * warp that needs them. */
#ifndef TUTTI_KERNELS_MESH_PACKETS_H
#define TUTTI_KERNELS_MESH_PACKETS_H

#include "kernels/prims/enclosures.h"

/* Some of one rank's slice. */
struct part {
    const char *send;
    char *recv;
    uint32_t bytes;
};

DEVICE int32_t smaller(int32_t a, int32_t b)
{
    return a < b ? a : b;
}

DEVICE struct part part_of_slice(const struct work *work, int rank, uint32_t from, uint32_t to)
{
    const struct route *route = &work->route;
    const uint32_t slice = rank - (rank > route->skip), start = slice * (uint32_t)route->send_stride + from;
    const int32_t bytes = smaller((int32_t)((uint32_t)route->total - start), (int32_t)(to - from));
    struct part part = {(const char *)((uintptr_t)work->send + start),
                        (char *)((uintptr_t)work->recv + (slice * (uint32_t)route->recv_stride + from)),
                        bytes > 0 ? (uint32_t)bytes : 0};
    return part;
}

/* The team takes the bytes from `from` to `to` of every slice. `box` is the offset of the first hop's packets. */
struct share {
    uint32_t from, to;
    uint32_t box, flag;
};

DEVICE uint32_t packets_at(const struct work *work, struct share share, int row, uint32_t at)
{
    return share.box + row * work->row + packed_size(at);
}

DEVICE void push_packets(const struct team *team, const struct work *work, struct share share)
{
    FOR_EACH_CHUNK (team->warp, team->warps, chunk, work->route.pushes, share.to - share.from, PACKET_CHUNK) {
        const int peer = nth_peer(work->route.pushes, (int)chunk.span, team->size);
        const uint32_t at = share.from + chunk.at;
        struct part part = part_of_slice(work, peer, at, smaller(at + PACKET_CHUNK, share.to));
        struct span span = {part.send, heap_of(team->context, peer) + packets_at(work, share, team->rank, at),
                            part.bytes, peer};
        pack(team, span, share.flag);
    }
}

/* The last hop's rows follow those of the hop before. */
DEVICE int last_row(const struct team *team, const struct work *work, int sender)
{
    return (work->route.hops - 1) * team->size + sender;
}

GENERIC bool fold_share(const struct team *team, ARITHMETIC arithmetic, const struct work *work, struct call call,
                        struct share share)
{
    const struct route *route = &work->route;
    struct part part = part_of_slice(work, team->rank, share.from, share.to);
    struct folding folding = {
        part.bytes, route->sources, team->rank - route->first_source, route->stores ? part.recv : NULL,
        work->type, work->op};
    struct packet_paths paths = {
        part.send,     team->context->heap + packets_at(work, share, route->first_source, share.from),
        work->row,     route->first_source,
        route->relays, packets_at(work, share, last_row(team, work, team->rank), share.from)};
    return fold_packets(team, arithmetic, call, folding, paths, share.flag);
}

/* A rank without a slice keeps as much as all of them hold. */
DEVICE void keep_share(const struct team *team, const struct work *work, struct share share)
{
    const bool whole = work->route.skip == team->rank;
    const uint32_t times = whole ? team->size - 1 : 1;
    struct part part = part_of_slice(work, whole ? 0 : team->rank, share.from * times, share.to * times);
    struct span span = {part.send, part.recv, part.bytes, team->rank};
    copy_across(team, span);
}

DEVICE bool drain_packets(const struct team *team, const struct work *work, struct call call, struct share share)
{
    FOR_EACH_CHUNK (team->warp, team->warps, chunk, work->route.drains, share.to - share.from, PACKET_CHUNK) {
        const int peer = nth_peer(work->route.drains, (int)chunk.span, team->size);
        const uint32_t at = share.from + chunk.at;
        struct part part = part_of_slice(work, peer, at, smaller(at + PACKET_CHUNK, share.to));
        struct span span = {team->context->heap + packets_at(work, share, last_row(team, work, peer), at), part.recv,
                            part.bytes, peer};
        glance(team->context->heap + packets_at(work, share, last_row(team, work, 0), at), work->row, team->size, peer);
        if (!unpack(team, call, span, share.flag))
            return false;
    }
    return true;
}

GENERIC bool move_packets(const struct team *team, ARITHMETIC arithmetic, const struct work *work, uint64_t sequence,
                          uint32_t index)
{
    const struct route *route = &work->route;
    const struct layout *layout = &team->context->layout;
    const struct call call = call_of(team, &work->signature, sequence);
    const struct share share = {(uint32_t)smaller(index * work->piece, route->slice),
                                (uint32_t)smaller((index + 1) * work->piece, route->slice),
                                work->small ? layout_small_slot(layout, sequence)
                                            : layout_packet_half(layout, sequence),
                                packet_flag(sequence)};
    bool all_mapped;
    trace_call(team, call);
    if (!open_call(team, work, call, index == 0, NULL, NULL, &all_mapped))
        return false;
    TRACE_STEP_IF(route->pushes.count, team, TRACE_PUSH, 0);
    push_packets(team, work, share);
    team_sync(team); /* in place, what follows overwrites what was pushed */
    TRACE_STEP_IF(route->sources, team, TRACE_FOLD, 0);
    if (route->sources && !fold_share(team, arithmetic, work, call, share))
        return false;
    if (route->keeps)
        keep_share(team, work, share);
    trace_step(team, route->drains.count ? TRACE_DRAIN : TRACE_WAIT, 0);
    return (!route->drains.count || drain_packets(team, work, call, share)) && check_signatures(team, call);
}

GENERIC void run_packets(struct team *team, ARITHMETIC arithmetic, const struct packets_arguments *arguments)
{
    bool ok =
        begin_launch(team) && move_packets(team, arithmetic, &arguments->work, team->sequence, (uint32_t)team->index);
    if (end_launch(team, ok, 1, 0))
        poison_work(team, &arguments->work);
    trace_end(team, ok);
}

/* Each team takes its calls in order, so the earliest that is unfinished anywhere is running everywhere. */
GENERIC void run_batch(struct team *team, ARITHMETIC arithmetic, const struct batch_arguments *arguments)
{
    bool ok = begin_launch(team);
    for (uint32_t i = (uint32_t)team->index; ok && i < arguments->count; i += (uint32_t)team->count) {
        ok = !team_any(team, !move_packets(team, arithmetic, &arguments->works[i], team->sequence + i, 0));
        trace_end(team, ok);
    }
    if (end_launch(team, ok, arguments->count, 0))
        for (uint32_t i = 0; i < arguments->count; i++)
            poison_work(team, &arguments->works[i]);
}

#endif
