/* Routes on raw bytes, for large calls. Team t works with team t of every peer, in rounds: it fills in its table, and
 * moves what that says.
 *
 * Staged: in round i a team pushes piece i, folds piece i - 1 and drains piece i - 2, and then the teams meet. One
 * meeting thus says both "your boxes are full" and "mine are free again", and two copies of each box suffice. While one
 * team waits, the block's others keep the links busy.
 *
 * Direct, on registered buffers: a fold reads the peers' send buffers and writes their receive buffers; without one, a
 * push does. The signatures said that the buffers are ready. One meeting at the end says that everyone is done. */
#ifndef TUTTI_KERNELS_STAGED_H
#define TUTTI_KERNELS_STAGED_H

#include "kernels/enclosures.h"
#include "kernels/steps.h"

/* If `meets`, after a team_sync(): each store pairs with the peer's wait. A direct call also waits on a peer that has
 * withdrawn, until the host has learnt why. */
DEVICE bool meet(const struct team *team, struct call call, bool meets, uint64_t round, bool direct)
{
    FOR_EACH_BY_HERALD (team, peer, meets ? team->size : 0)
        if (peer != team->rank)
            store_release(&header(heap_of(team->context, peer))->rounds[team->index][team->rank].value, round);
    const struct heap *heap = header(team->context->heap);
    FOR_EACH_BY_HERALD (team, peer, team->size) {
        for (struct wait wait = {0, 0};
             peer != team->rank &&
             ((meets && !has_reached(load_acquire(&heap->rounds[team->index][peer].value), round)) ||
              (direct && peek(&heap->withdrawn[peer].value)));)
            if (!keep_waiting(call, &wait, peer))
                return false;
    }
    return true;
}

/* It is empty past the last, as it is if `n` has wrapped. */
DEVICE struct piece nth_piece(const struct team *team, const struct route *route, uint32_t bytes, uint32_t n)
{
    return piece_at(route, ((uint64_t)n * team->count + team->index) * bytes, bytes);
}

DEVICE struct box staging_box(const struct team *team, const struct work *work, int hop, uint32_t n)
{
    uint32_t region = layout_staging_half(&team->context->layout, team->sequence);
    struct box box = {region + ((team->index * work->route.hops + hop) * 2 + n % 2) * team->size * work->row,
                      work->row};
    return box;
}

/* Here and in the next, several warps fill in the table's parts side by side. */
DEVICE void aim_staged(const struct team *team, const struct work *work, uint32_t round)
{
    const struct route *route = &work->route;
    struct table *table = team->table;
    const uint32_t folded = round - route->fold_hop, drained = round - route->hops;
    const int last = route->hops - 1;
    FOR_EACH_BY_WARP (team, 0, i, route->pushes.count)
        table->pushes[i] =
            nth_push(team, work, i, nth_piece(team, route, work->piece, round), staging_box(team, work, 0, round));
    FOR_EACH_BY_WARP (team, 1, i, route->sources) {
        int rank = route->first_source + i;
        table->sources[i] = rank == team->rank
                                ? in_send(work->send, route, rank, nth_piece(team, route, work->piece, folded))
                                : team->context->heap + row_of(staging_box(team, work, 0, folded), rank);
    }
    FOR_EACH_BY_WARP (team, 2, i, route->relays.count)
        table->targets[i] = heap_of(team->context, nth_peer(route->relays, i, team->size)) +
                            row_of(staging_box(team, work, last, folded), team->rank);
    FOR_EACH_BY_WARP (team, 3, i, route->drains.count)
        table->drains[i] = nth_drain(team, work, i, nth_piece(team, route, work->piece, drained),
                                     staging_box(team, work, last, drained));
    FOR_EACH_BY_WARP (team, 4, once, 1) {
        table->folding = describe_fold(team, work, route, nth_piece(team, route, work->piece, folded));
        table->target_count = route->relays.count;
    }
    FOR_EACH_BY_WARP (team, 5, once, 1) {
        table->kept = kept_span(team, work, route, nth_piece(team, route, work->piece, round));
        table->push_count = round < work->pieces ? route->pushes.count : 0;
        table->drain_count = drained < work->pieces ? route->drains.count : 0;
    }
}

DEVICE void aim_direct(const struct team *team, const struct staged_arguments *arguments, uint32_t round)
{
    const struct work *work = &arguments->work;
    const struct route *route = &arguments->direct;
    const struct piece piece = nth_piece(team, route, arguments->direct_piece, round);
    struct table *table = team->table;
    FOR_EACH_BY_WARP (team, 0, i, route->pushes.count) {
        int peer = nth_peer(route->pushes, i, team->size);
        struct span span = {in_send(work->send, route, peer, piece),
                            in_recv((char *)table->recvs[peer], route, team->rank, piece),
                            bytes_in_slice(route, peer, piece), peer};
        table->pushes[i] = span;
    }
    FOR_EACH_BY_WARP (team, 1, i, route->sources)
        table->sources[i] = in_send((const char *)table->sends[route->first_source + i], route, team->rank, piece);
    FOR_EACH_BY_WARP (team, 2, i, route->relays.count)
        table->targets[i] =
            in_recv((char *)table->recvs[nth_peer(route->relays, i, team->size)], route, team->rank, piece);
    FOR_EACH_BY_WARP (team, 4, once, 1) {
        table->folding = describe_fold(team, work, route, piece);
        table->target_count = route->relays.count;
    }
    FOR_EACH_BY_WARP (team, 5, once, 1) {
        table->kept = kept_span(team, work, route, piece);
        table->push_count = route->fold_hop == NOBODY ? route->pushes.count : 0;
        table->drain_count = 0;
    }
}

DEVICE bool is_aligned(const struct team *team, const struct staged_arguments *arguments, bool direct)
{
    const struct work *work = &arguments->work;
    const struct route *route = direct ? &arguments->direct : &work->route;
    uint64_t addresses = route->send_stride | route->recv_stride | (uintptr_t)work->send | (uintptr_t)work->recv;
    if (!direct)
        return addresses % 16 == 0;
    FOR_EACH (team, rank, team->size)
        addresses |= team->table->sends[rank] | team->table->recvs[rank];
    return !team_any(team, addresses % 16 != 0);
}

DEVICE uint32_t staged_rounds(const struct work *work)
{
    return work->pieces + work->route.hops;
}

/* A rank that fails with its buffers on offer takes them back, and leaves the peers time to finish the piece that they
 * are at. The store pairs with the load in meet(). */
DEVICE void withdraw(const struct team *team)
{
    const uint64_t grace = 50 * 1000 * 1000, start = nanoseconds();
    if (team->block_thread == 0) {
        ROLLED for (int peer = 0; peer < team->size; peer++)
            store_release(&header(heap_of(team->context, peer))->withdrawn[team->rank].value, 1);
        for (uint32_t spins = 0; nanoseconds() - start < grace;)
            pause_between_polls(team->context->state, &spins, start);
    }
    block_any(false);
}

/* A direct call's last round moves nothing, and is there for its meeting. */
DEVICE bool move_in_rounds(const struct team *team, ARITHMETIC arithmetic, const struct staged_arguments *arguments,
                           struct call call, bool direct)
{
    const struct work *work = &arguments->work;
    const struct table *table = team->table;
    const bool aligned = is_aligned(team, arguments, direct);
    const uint32_t last = direct ? arguments->direct_pieces : staged_rounds(work) - 1;
    const uint32_t longest = direct ? arguments->direct_piece : work->piece;
    for (uint32_t round = 0;; round++) {
        const struct team fresh = refreshed(team);
        if (direct)
            aim_direct(&fresh, arguments, round);
        else
            aim_staged(&fresh, work, round);
        bool meets = direct ? round == last : round > 0;
        TRACE_STEP_IF(meets, &fresh, TRACE_WAIT, round);
        if (team_any(team, !meet(&fresh, call, meets, team->round + (direct ? 1 : round), direct)))
            return false;

        TRACE_STEP_IF(table->push_count, &fresh, TRACE_PUSH, round);
        copy_to_boxes(&fresh, table->pushes, table->push_count, longest);
        copy_across(&fresh, table->kept);
        TRACE_STEP_IF(table->folding.bytes, &fresh, TRACE_FOLD, round);
        fold_raw(&fresh, arithmetic, aligned);
        TRACE_STEP_IF(table->drain_count, &fresh, TRACE_DRAIN, round);
        copy_from_boxes(&fresh, table->drains, table->drain_count, longest);
        if (round == last)
            return check_signatures(&fresh, call);
        team_sync(team);
    }
}

DEVICE void run_staged(struct team *team, ARITHMETIC arithmetic, const struct staged_arguments *arguments)
{
    const struct work *work = &arguments->work;
    const bool began = begin_launch(team);
    bool direct = false;
    const struct call call = call_of(team, &work->signature, team->sequence);
    if (began)
        trace_call(team, call);
    bool ok = began &&
              open_call(team, work, call, team->index == 0, arguments->offers ? &arguments->send : NULL,
                        &arguments->recv, &direct) &&
              move_in_rounds(team, arithmetic, arguments, call, direct);
    trace_end(team, ok);
    if (!end_launch(team, ok, 1, staged_rounds(work)))
        return;
    if (began && arguments->offers)
        withdraw(team);
    poison(team, work->recv, work->recv_bytes);
}

#endif
