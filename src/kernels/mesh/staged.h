/* Routes on raw bytes, for large calls. Team t works with team t of every peer, in rounds: it fills in its table, and
 * moves what that says.
 *
 * Staged: in a round a team drains one piece, folds the next and pushes a third, and then the teams meet. It writes to
 * one half of the staging region and reads from the other, and they swap. So one meeting says both "your boxes are
 * full" and "mine are free again". While one team waits, the block's others keep the links busy. The halves go on
 * swapping from call to call, so that the same few lines stay in the cache.
 *
 * Direct, on registered buffers: a rank only reads its peers' buffers, so one that is stopped and wakes late cannot
 * damage them. It folds from their send buffers, and drains from there or, after a meeting, from the slices of their
 * receive buffers that they have folded. The signatures said that the buffers are ready. A last meeting says that
 * everyone is done, and that no buffer was taken back meanwhile. */
#ifndef TUTTI_KERNELS_MESH_STAGED_H
#define TUTTI_KERNELS_MESH_STAGED_H

#include "kernels/mesh/steps.h"
#include "kernels/prims/enclosures.h"

/* After a team_sync(). It pairs with the load in the next. */
DEVICE void tell_round(const struct team *team, char *peer_heap, uint64_t round)
{
    store_release(&header(peer_heap)->rounds[team->index][team->rank].value, round);
}

DEVICE bool has_told_round(const struct team *team, int peer, uint64_t round)
{
    return has_reached(load_acquire(&header(team->context->heap)->rounds[team->index][peer].value), round);
}

DEVICE bool meet(const struct team *team, struct call call, bool meets, uint64_t round)
{
    FOR_EACH_BY_HERALD (team, peer, meets ? team->size : 0)
        if (peer != team->rank)
            tell_round(team, heap_of(team->context, peer), round);
    FOR_EACH_BY_HERALD (team, peer, meets ? team->size : 0) {
        if (peer != team->rank)
            glance(header(team->context->heap)->rounds[team->index], sizeof(struct counter), team->size, peer);
        for (struct wait wait = {0, 0}; peer != team->rank && !has_told_round(team, peer, round);)
            if (!keep_waiting(call, &wait, peer))
                return false;
    }
    return true;
}

/* It is empty past the last. */
DEVICE struct piece nth_piece(const struct team *team, const struct route *route, uint32_t bytes, uint32_t n)
{
    return piece_at(route, ((uint64_t)n * team->count + team->index) * bytes, bytes);
}

/* Where a hop, counted from 0, is written in that round. */
DEVICE struct box staging_box(const struct team *team, struct rounds rounds, uint32_t row, uint32_t round, int hop)
{
    const uint32_t boxes = boxes_in_round(rounds), index = team->index * boxes + (hop & (boxes - 1));
    struct box box = {layout_staging_half(&team->context->layout, team->round + round) + index * team->size * row, row};
    return box;
}

/* Here and in the next, several warps fill in the table's parts side by side. */
DEVICE void aim_staged(const struct team *team, const struct work *work, uint32_t round)
{
    const struct route *route = &work->route;
    const struct rounds rounds = route_rounds(route, work->pieces);
    struct table *table = team->table;
    const uint32_t pushed = piece_in_round(rounds, round, 0), folded = piece_in_round(rounds, round, route->fold_hop),
                   drained = piece_in_round(rounds, round, route->hops);
    const bool pulls = !ON_GPU && route->pulls;
    const int last = route->hops - 1, relays = pulls ? route->relays.count > 0 : route->relays.count;
    FOR_EACH_BY_WARP (team, 0, i, route->pushes.count)
        table->pushes[i] = nth_push(team, work, i, nth_piece(team, route, work->piece, pushed),
                                    staging_box(team, rounds, work->row, round, 0));
    FOR_EACH_BY_WARP (team, 1, i, route->sources) {
        int rank = route->first_source + i;
        table->sources[i] =
            rank == team->rank ? in_send(work->send, route, rank, nth_piece(team, route, work->piece, folded))
                               : team->context->heap + row_of(staging_box(team, rounds, work->row, round - 1, 0), rank);
    }
    FOR_EACH_BY_WARP (team, 2, i, relays)
        table->targets[i] = heap_of(team->context, pulls ? team->rank : nth_peer(route->relays, i, team->size)) +
                            row_of(staging_box(team, rounds, work->row, round, last), team->rank);
    FOR_EACH_BY_WARP (team, 3, i, route->drains.count)
        table->drains[i] = nth_drain(team, work, route, i, nth_piece(team, route, work->piece, drained),
                                     staging_box(team, rounds, work->row, round - 1, last), pulls);
    FOR_EACH_BY_WARP (team, 4, once, 1) {
        table->folding = describe_fold(team, work, route, nth_piece(team, route, work->piece, folded));
        table->target_count = relays;
    }
    FOR_EACH_BY_WARP (team, 5, once, 1) {
        table->kept = kept_span(team, work, route, nth_piece(team, route, work->piece, pushed));
        table->push_count = pushed < work->pieces ? route->pushes.count : 0;
        table->drain_count = drained < work->pieces ? route->drains.count : 0;
    }
}

/* Amends aim_staged(). All rounds use the box of the first: a rank drains its row there, and pushes to it again. */
DEVICE void aim_returning(const struct team *team, const struct work *work)
{
    const struct route *route = &work->route;
    const struct box box = staging_box(team, route_rounds(route, work->pieces), work->row, 0, 0);
    struct table *table = team->table;
    table->target_count = route->relays.count;
    for (int i = 0; i < route->relays.count; i++)
        table->targets[i] = team->context->heap + row_of(box, nth_peer(route->relays, i, team->size));
    for (int i = 0; i < route->drains.count; i++)
        table->drains[i].from = heap_of(team->context, table->drains[i].peer) + row_of(box, team->rank);
}

/* A reduce has nowhere to keep its slices but the root's boxes. */
DEVICE void aim_direct(const struct team *team, const struct staged_arguments *arguments, uint32_t round)
{
    const struct work *work = &arguments->work;
    const struct route *route = &arguments->direct;
    const struct piece folded = nth_piece(team, route, arguments->direct_piece, round),
                       drained = nth_piece(team, route, arguments->direct_piece, round + 1 - route->hops);
    const struct rounds one_box = {0, 0, 1, 0};
    const bool in_boxes = signature_field(work->signature, FIELD_COLLECTIVE) == TUTTI_REDUCE;
    struct table *table = team->table;
    FOR_EACH_BY_WARP (team, 1, i, route->sources)
        table->sources[i] = in_send((const char *)table->sends[route->first_source + i], route, team->rank, folded);
    FOR_EACH_BY_WARP (team, 3, i, route->drains.count) {
        struct span span = nth_drain(team, work, route, i, drained,
                                     staging_box(team, one_box, arguments->direct_piece, round - 1, 0), false);
        if (!in_boxes)
            span.from = route->hops == 1 ? in_send((const char *)table->sends[span.peer], route, team->rank, drained)
                                         : in_recv((char *)table->recvs[span.peer], route, span.peer, drained);
        table->drains[i] = span;
    }
    FOR_EACH_BY_WARP (team, 4, once, 1) {
        table->folding = describe_fold(team, work, route, folded);
        table->target_count = route->hops - 1;
        /* As a target, the result stays in the cache for the peers. */
        table->targets[0] = !in_boxes || !route->relays.count
                                ? table->folding.out
                                : heap_of(team->context, nth_peer(route->relays, 0, team->size)) +
                                      row_of(staging_box(team, one_box, arguments->direct_piece, round, 0), team->rank);
        if (table->target_count)
            table->folding.out = NULL;
        else if (!table->folding.out)
            table->folding.bytes = 0;
    }
    FOR_EACH_BY_WARP (team, 5, once, 1) {
        table->kept = kept_span(team, work, route, folded);
        table->push_count = 0;
        table->drain_count = route->drains.count;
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

/* A direct call's last round moves nothing, and is there for its meeting. */
DEVICE uint32_t last_round(const struct staged_arguments *arguments, bool direct)
{
    return direct ? arguments->direct_pieces + arguments->direct.hops - 1
                  : route_rounds(&arguments->work.route, arguments->work.pieces).last;
}

/* A rank that fails with its buffers on offer says so before it changes them. The fence pairs with that in
 * check_offers(): a peer that has read a later write sees the word too. */
DEVICE void withdraw(const struct team *team)
{
    if (team->block_thread == 0) {
        ROLLED for (int peer = 0; peer < team->size; peer++)
            post(&header(heap_of(team->context, peer))->withdrawn[team->rank].value, 1);
        fence();
    }
    block_any(false);
}

/* After the team's last read and a team_sync(). On a peer that has withdrawn, it waits until the host has learnt why.
 */
DEVICE bool check_offers(const struct team *team, struct call call)
{
    FOR_EACH_BY_HERALD (team, peer, team->size) {
        fence();
        for (struct wait wait = {0, 0}; peek(&header(team->context->heap)->withdrawn[peer].value);)
            if (!keep_waiting(call, &wait, peer))
                return false;
    }
    return true;
}

GENERIC bool move_in_rounds(const struct team *team, ARITHMETIC arithmetic, const struct staged_arguments *arguments,
                            struct call call, bool direct)
{
    const struct work *work = &arguments->work;
    const struct route *route = direct ? &arguments->direct : &work->route;
    const struct table *table = team->table;
    const bool aligned = is_aligned(team, arguments, direct);
    const uint32_t last = last_round(arguments, direct);
    const uint32_t longest = direct ? arguments->direct_piece : work->piece;
    for (uint32_t round = 0;; round++) {
        const struct team fresh = refreshed(team);
        if (direct)
            aim_direct(&fresh, arguments, round);
        else
            aim_staged(&fresh, work, round);
        if (!ON_GPU && route->returns)
            aim_returning(&fresh, work);
        const bool meets = direct && route->hops == 1 ? round == last : round > 0;
        TRACE_STEP_IF(meets, &fresh, TRACE_WAIT, round);
        if (team_any(team, !meet(&fresh, call, meets, team->round + round)))
            return false;
        if (direct && round == last)
            return check_offers(&fresh, call);

        TRACE_STEP_IF(table->drain_count, &fresh, TRACE_DRAIN, round);
        drain_raw(&fresh, route, longest);
        TRACE_STEP_IF(table->folding.bytes, &fresh, TRACE_FOLD, round);
        fold_raw(&fresh, arithmetic, route, aligned);
        TRACE_STEP_IF(table->push_count, &fresh, TRACE_PUSH, round);
        copy_to_boxes(&fresh, table->pushes, table->push_count, longest);
        copy_across(&fresh, table->kept);
        if (round == last)
            return check_signatures(&fresh, call);
        team_sync(team);
    }
}

GENERIC void run_staged(struct team *team, ARITHMETIC arithmetic, const struct staged_arguments *arguments)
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
    /* A route that returns still reads its half in the last round, so the next call must begin in the other. */
    if (!end_launch(team, ok, 1, last_round(arguments, direct) + (!ON_GPU && work->route.returns)))
        return;
    if (began && arguments->offers)
        withdraw(team);
    poison_work(team, work);
}

#endif
