/* The mesh as packets, for small calls; NCCL calls this protocol LL. Every word arrives with its flag, so there is no
 * fence, and no barrier between ranks.
 *
 * A thread works on a *column*: one packet's worth of each slice, for a group of ranks. A packet's place depends only
 * on its place in the slice, so the ranks may share a call among their threads as they like. On a GPU a hundred
 * instructions take as long as a hop, so offsets have 32 bits. */
#ifndef TUTTI_KERNELS_MESH_PACKETS_H
#define TUTTI_KERNELS_MESH_PACKETS_H

#include "kernels/mesh/ranks.h"

/* A wait that takes more polls than this is slow, and must look out for trouble. */
enum { FAST_POLLS = ON_GPU ? 128 : 1 };

struct column {
    const struct work *work;
    char *const *heaps;
    struct call_ref call;
    int grain;   /* a constant, of which addresses and sizes are multiples. PAYLOAD stands for a regular call */
    int first;   /* rank of the group */
    uint32_t at; /* in the slices */
    uint32_t shift, packet_shift; /* where the work stands for each of several rows: to this one, and its packets */
};

/* ---- What a stage does to a column ---- */

/* The ranks whose slices reach past `at`. */
DEVICE uint32_t slices_past(struct column column, uint32_t at)
{
    const int i = column.work->short_rank - column.first;
    return (at < (uint32_t)column.work->slice ? bits_below(i) : 0) | (at < (uint32_t)column.work->rest ? bit_at(i) : 0);
}

DEVICE uint32_t present_in(struct column column)
{
    return column.grain == PAYLOAD ? UINT32_MAX : slices_past(column, column.at);
}

DEVICE int bytes_in(struct column column, int i)
{
    return column.grain == PAYLOAD || has(slices_past(column, column.at + 4), i) ? PAYLOAD : 4;
}

DEVICE uintptr_t address_in(struct column column, const char *buffer, uint32_t stride, int i)
{
    const uint32_t slice =
        column.grain == PAYLOAD ? (uint32_t)(column.first + i) : slice_number(column.work, column.first + i);
    return (uintptr_t)buffer + (column.shift + column.at) + (uint64_t)stride * slice;
}

DEVICE void load_column(const struct team *team, struct column column, uint32_t loads, Payload *payloads)
{
    FOR_EACH_IN_GROUP (team, i) {
        const char *from = (const char *)address_in(column, column.work->send, (uint32_t)column.work->send_stride, i);
        payloads[i] = load_payload_if(has(loads, i), column.grain, from, bytes_in(column, i));
    }
}

DEVICE void store_column(const struct team *team, struct column column, uint32_t stores, const Payload *payloads)
{
    FOR_EACH_IN_GROUP (team, i) {
        char *to = (char *)address_in(column, column.work->recv, (uint32_t)column.work->recv_stride, i);
        store_payload_if(has(stores, i), column.grain, team, to, payloads[i], bytes_in(column, i));
    }
}

/* In each heap, the column's packet from rank 0 in that hop, counted from 0. The others follow a row apart. */
DEVICE uint32_t packets_at(const struct team *team, struct column column, int hop)
{
    const struct work *work = column.work;
    return work->slot + ((uint32_t)column.call.sequence & work->slot_mask) * work->slot_step +
           hop * team->size * work->row + column.packet_shift + packed_size(column.at);
}

DEVICE char *packet_for(const struct team *team, struct column column, uint32_t packets, int i)
{
    return (char *)((uintptr_t)peer_heap(team, column.heaps, column.first + i) +
                    (packets + team->rank * column.work->row));
}

DEVICE void send_column(const struct team *team, struct column column, uint32_t packets, uint32_t sends,
                        const Payload *payloads)
{
    FOR_EACH_IN_GROUP (team, i)
        post_packet_if(has(sends, i), packet_for(team, column, packets, i),
                       packet_of(payloads[i], packet_flag(column.call.sequence)));
}

/* One packet after another, so that it is known whom we wait for. */
DEVICE bool await_slowly(struct column column, const char *rows, uint32_t awaits)
{
    Packet packet = {0};
    ROLLED for (int i = 0; awaits >> i; i++)
    {
        for (struct wait wait = {0, 0}; has(awaits, i);) {
            poll_packet_if(true, rows + i * column.work->row, &packet);
            if (has_flag(packet, packet_flag(column.call.sequence)))
                break;
            if (!keep_waiting(column.call, &wait, column.first + i))
                return false;
        }
    }
    return true;
}

/* Polls all at once, and leaves the other payloads as they are. Unless it is `patient`, a constant, it gives up as soon
 * as the wait is slow. */
DEVICE bool await_column(const struct team *team, struct column column, uint32_t packets, uint32_t awaits, bool patient,
                         Payload *payloads)
{
    const char *rows = team->context->heap + (packets + column.first * column.work->row);
    const uint32_t flag = packet_flag(column.call.sequence);
    Packet polled[GROUP];
    FOR_EACH_IN_GROUP (team, i)
        polled[i] = packet_of(payloads[i], flag);
    bool all = false;
    ROLLED for (int polls = 0; !all; polls++)
    {
        if (polls == FAST_POLLS && (!patient || !await_slowly(column, rows, awaits)))
            break;
        FOR_EACH_IN_GROUP (team, i)
            poll_packet_if(has(awaits, i), rows + (uint64_t)column.work->row * i, &polled[i]);
        all = true;
        FOR_EACH_IN_GROUP (team, i)
            all &= has_flag(polled[i], flag);
    }
    FOR_EACH_IN_GROUP (team, i) /* after a failure too, or the old ones would keep their registers */
        payloads[i] = payload_of(polled[i]);
    return all;
}

/* ---- Looped: a team takes one stage after another, on its piece of the slices ---- */

/* A stage with no fold: each warp takes a chunk of one rank's slice, for the peer or for the output. */
DEVICE bool copy_chunks(const struct team *team, struct column column, int hop, uint32_t from, bool to_output)
{
    const struct work *work = column.work;
    const struct stage stage = work->stages[hop];
    const uint32_t set = to_output ? stage.stores : stage.sends, flag = packet_flag(column.call.sequence);
    const uint32_t longest = up_to((uint32_t)work->slice, from, work->piece);
    const struct spans ranks = spans_of(count_of(team, work, set));
    FOR_EACH_CHUNK (team, chunk, ranks, longest, PACKET_CHUNK) {
        column.first = nth_of(team, work, set, (int)chunk.span);
        column.at = from + chunk.at;
        struct span span = {
            (const char *)address_in(column, work->send, (uint32_t)work->send_stride, 0),
            (char *)address_in(column, work->recv, (uint32_t)work->recv_stride, 0),
            up_to((uint32_t)slice_bytes(work, column.first), column.at, least(longest - chunk.at, PACKET_CHUNK)),
            column.first};
        if (!to_output) {
            span.to = packet_for(team, column, packets_at(team, column, hop), 0);
            pack(team, span, flag);
        } else if (hop) {
            const char *rows = team->context->heap + packets_at(team, column, hop - 1);
            prefetch_polls(rows, work->row, team->size, column.first);
            span.from = rows + column.first * work->row;
            if (!unpack(team, column.call, span, flag))
                return false;
        } else if (span.bytes) {
            copy_to_output(team, span, 0);
        }
    }
    return true;
}

/* `*payload` comes as this rank's own, if it has one, and leaves as the result. */
GENERIC bool fold_column(const struct team *team, ARITHMETIC arithmetic, struct column column, int hop, int bytes,
                         Payload *payload)
{
    const struct work *work = column.work;
    const struct stage stage = work->stages[hop];
    FOLDER(folder, arithmetic, work->type, work->op);
    column.first = stage.fold == FOLD_ALL ? 0 : hop ? work->root : team->rank;
    int left = stage.fold == FOLD_ALL ? team->size : 1;
    ROLLED do
    {
        Payload payloads[GROUP];
        FOR_EACH_IN_GROUP (team, i)
            payloads[i] = *payload;
        if (!await_column(team, column, packets_at(team, column, hop - 1),
                          mask_of(team, work, stage.awaits, column.first), true, payloads))
            return false;
        fold_payloads(team, &folder, payloads, column.first, left);
        column.first += GROUP;
    }
    while (RARELY((left -= GROUP) > 0))
        ;
    *payload = folded_payload(team, &folder, bytes);
    return true;
}

/* A stage with a fold: each thread takes a column of this rank's slice. */
GENERIC bool fold_columns(const struct team *team, ARITHMETIC arithmetic, struct column column, int hop, uint32_t from)
{
    const struct work *work = column.work;
    const struct stage stage = work->stages[hop];
    const uint32_t end = from + up_to((uint32_t)slice_bytes(work, team->rank), from, work->piece);
    const int targets = count_of(team, work, stage.sends);
    ROLLED for (column.at = from + team->thread * PAYLOAD; column.at < end; column.at += team->threads * PAYLOAD)
    {
        const int bytes = (int)least(end - column.at, PAYLOAD);
        const uint32_t packets = packets_at(team, column, hop);
        for (int n = 0; !ON_GPU && n < targets; n++)
            claim_packet(packet_for(team, column, packets, nth_of(team, work, stage.sends, n)), bytes);
        const char *own = (const char *)address_in(column, work->send, (uint32_t)work->send_stride, team->rank);
        Payload payload = RARELY(!work->regular) ? load_payload_if(stage.loads, 1, own, bytes)
                                                 : load_payload_if(stage.loads, PAYLOAD, own, bytes);
        if (!WITH_TYPE(arithmetic, work->type, fold_column(team, arithmetic, column, hop, bytes, &payload)))
            return false;
        ROLLED for (int n = 0; n < targets; n++)
            post_packet_if(true, packet_for(team, column, packets, nth_of(team, work, stage.sends, n)),
                           packet_of(payload, packet_flag(column.call.sequence)));
        char *to = (char *)address_in(column, work->recv, (uint32_t)work->recv_stride, team->rank);
        if (RARELY(!work->regular))
            store_payload_if(stage.stores, 1, team, to, payload, bytes);
        else
            store_payload_if(stage.stores, PAYLOAD, team, to, payload, bytes);
    }
    return true;
}

GENERIC bool move_stages(const struct team *team, ARITHMETIC arithmetic, struct column column, uint32_t from)
{
    const struct stage *stages = column.work->stages;
    const int fold = !stages[0].fold, last = column.work->hops;
    TRACE_STEP_IF(fold && stages[0].loads, team, TRACE_PUSH, 0);
    if (fold)
        copy_chunks(team, column, 0, from, false);
    team_sync(team); /* in place, what follows overwrites what was sent */
    if (stages[fold].fold) {
        trace_step(team, step_of_stage(stages[fold]), 0);
        if (!fold_columns(team, arithmetic, column, fold, from))
            return false;
    }
    trace_step(team, stages[last].fold || !stages[last].awaits ? TRACE_WAIT : TRACE_DRAIN, 0);
    ROLLED for (int hop = fold && stages[0].stores ? 0 : last; hop <= last;
                hop += last) if (!stages[hop].fold && !copy_chunks(team, column, hop, from, true)) return false;
    return true;
}

/* ---- Unrolled: a thread takes a column through all stages, in its registers. So the host has gathered all loads in
 * the first stage, and all stores in the last. ---- */

GENERIC bool pass_column(const struct team *team, ARITHMETIC arithmetic, struct column column, bool patient,
                         Payload *payloads)
{
    const struct work *work = column.work;
    await_loads();
    /* Slices are cut short only where there are two hops. The first brings this rank's, and the second sends it on. */
    const uint32_t present = present_in(column), own = has(present, team->rank) ? UINT32_MAX : 0;
    uint32_t sends = work->stages[0].sends & present, awaits = work->stages[1].awaits & own;
    uint32_t packets = packets_at(team, column, 0);
    ROLLED for (int hop = 1;; hop++)
    {
        send_column(team, column, packets, sends, payloads);
        if (!await_column(team, column, packets, awaits, patient, payloads))
            return false;
        if (hop == 1 && work->stages[1].fold)
            sum_payloads(team, arithmetic, work->type, column.grain != PAYLOAD && work->op == TUTTI_AVG, payloads,
                         own ? bytes_in(column, team->rank) : 0);
        if (hop == work->hops)
            break;
        packets += team->size * work->row;
        sends = work->stages[1].sends & own;
        awaits = work->stages[2].awaits & present;
    }
    column.at = column.grain == PAYLOAD ? column.at : opaque(column.at);
    store_column(team, column, work->stages[2].stores & present_in(column), payloads);
    return true;
}

DEVICE void load_first_stage(const struct team *team, struct column column, Payload *payloads)
{
    const uint32_t present = column.at < (uint32_t)column.work->slice ? present_in(column) : 0;
    load_column(team, column, column.work->stages[0].loads & present, payloads);
}

/* The CPU's one thread stands for all of a team's. */
DEVICE uint32_t piece_of(const struct work *work)
{
    return ON_GPU ? work->piece : (uint32_t)PAYLOAD;
}

/* Where the thread's column lies if its team takes that piece. It is past the slices' end if there is none. */
DEVICE uint32_t place_in_piece(const struct team *team, const struct work *work, uint32_t number)
{
    const uint32_t piece = piece_of(work), at = team->thread * PAYLOAD;
    return at < piece ? number * piece + at : (uint32_t)work->slice;
}

/* Every thread takes its columns in order, so the earliest that is unfinished anywhere is under way everywhere. */
GENERIC bool move_columns(const struct team *team, ARITHMETIC arithmetic, struct column column, uint32_t number,
                          uint32_t teams)
{
    trace_step(team, TRACE_MOVE, 0);
    ROLLED for (uint32_t at = place_in_piece(team, column.work, number); at < (uint32_t)column.work->slice;
                at += teams * piece_of(column.work))
    {
        Payload payloads[GROUP];
        column.at = opaque(at);
        load_first_stage(team, column, payloads);
        column.at = opaque(at);
        if (!pass_column(team, arithmetic, column, true, payloads))
            return false;
    }
    return true;
}

/* ---- The kernels ---- */

/* One call, of which the team takes that piece, and if it is unrolled, every `teams`-th after it. */
GENERIC bool run_call(const struct team *team, ARITHMETIC arithmetic, const struct work *work, char *const *heaps,
                      uint64_t sequence, bool leads, uint32_t piece, uint32_t teams)
{
    const struct column column = {work, heaps, call_of(team, &work->signature, sequence), team->width ? 4 : 1, 0, 0,
                                  0,    0};
    bool all_mapped;
    trace_call(team, column.call);
    return open_call(team, work, column.call, leads, NULL, NULL, &all_mapped) &&
           (team->width ? move_columns(team, arithmetic, column, piece, teams)
                        : move_stages(team, arithmetic, column, piece * work->piece)) &&
           check_signatures(team, column.call);
}

DEVICE bool sees_signature(struct call_ref call, int peer)
{
    ROLLED for (int polls = 0; polls < FAST_POLLS; polls++)
    {
        if (signature_compare(*call.signature, call.sequence, peek_signature(signature_from(call, peer))) == SAME_CALL)
            return true;
    }
    return false;
}

/* The smallest calls spend their time fetching instructions, and most of all in jumps over those that are not needed.
 * So an unrolled kernel first tries this path, with no code for slow waits, failures, scrubbing or tracing. False if
 * the block falls short. A thread stores last of all, so run_call() can then start its column again: it sends the same
 * packets twice. The first payloads are loaded beside the state, before it is known whether they are wanted. */
GENERIC bool try_fast_path(struct team *team, ARITHMETIC arithmetic, const struct packets_arguments *arguments,
                           int grain, uint32_t *laps)
{
    const struct work *work = &arguments->work;
    const uint32_t end = (uint32_t)work->slice;
    const bool alive = read_progress(team);
    struct column column = {work,
                            arguments->heaps,
                            call_of(team, &work->signature, team->sequence),
                            grain,
                            0,
                            place_in_piece(team, work, team->index),
                            0,
                            0};
    Payload payloads[GROUP];
    load_first_stage(team, column, payloads);

    const bool fast = alive & !is_scrubbing(team->sequence);
    FOR_EACH_BY_LAST (team, peer,
                      (fast & (team->index == 0)) ? team->size : 0) /* itself too: each call rewrites its slots */
        post_signature(&call_header_at(arguments->heaps[peer], team->rank, team->sequence)->signature,
                       signature_tagged(work->signature, team->sequence));
    bool undone = column.at < end;
    ROLLED while (fast & undone && pass_column(team, arithmetic, column, false, payloads))
    {
        column.at = place_in_piece(team, work, ++*laps * team->count + team->index);
        undone = column.at < end;
        if (team->width == GROUP || !undone) /* there a loop would cost the first lap its registers */
            break;
        load_first_stage(team, column, payloads);
    }
    undone |= !fast;
    FOR_EACH_BY_LAST (team, peer, undone ? 0 : team->size)
        undone |= peer != team->rank && !sees_signature(column.call, peer);
    return !block_any(undone);
}

GENERIC void run_packets(struct team *team, ARITHMETIC arithmetic, const struct packets_arguments *arguments)
{
    const struct work *work = &arguments->work;
    uint32_t laps = 0;
    if (team->width && work->regular) {
        if (try_fast_path(team, arithmetic, arguments, PAYLOAD, &laps)) {
            end_launch_and_exit(team);
            return;
        }
    } else if (team->width && !team->context->trace.memory && try_fast_path(team, arithmetic, arguments, 4, &laps)) {
        end_launch_and_exit(team);
        return;
    }
    const bool ok =
        !block_any(!(begin_launch(team) && run_call(team, arithmetic, work, arguments->heaps, team->sequence,
                                                    team->index == 0, laps * team->count + team->index, team->count)));
    if (end_launch(team, ok, 1, 0))
        poison_work(team, work);
    trace_end(team, ok);
}

/* Each team takes its calls in order, so the earliest that is unfinished anywhere is running everywhere. */
GENERIC void run_batch(struct team *team, ARITHMETIC arithmetic, const struct batch_arguments *arguments)
{
    bool ok = begin_launch(team);
    ROLLED for (uint32_t i = team->index; ok && i < arguments->count; i += team->count)
    {
        ok = !team_any(
            team, !run_call(team, arithmetic, &arguments->works[i], arguments->heaps, team->sequence + i, true, 0, 1));
        trace_end(team, ok);
    }
    if (end_launch(team, ok, arguments->count, 0))
        ROLLED for (uint32_t i = 0; i < arguments->count; i++) poison_work(team, &arguments->works[i]);
}

#endif
