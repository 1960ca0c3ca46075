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
    if (column.grain == 4)
        return has(slices_past(column, column.at + 4), i) ? 8 : 4;
    return column.grain == PAYLOAD ? PAYLOAD
                                   : (int)up_to(slice_bytes(column.work, column.first + i), column.at, PAYLOAD);
}

DEVICE uintptr_t address_in(struct column column, const char *buffer, uint32_t stride, int i)
{
    const uint32_t slice =
        column.grain == PAYLOAD ? (uint32_t)(column.first + i) : slice_number(column.work, column.first + i);
    return (uintptr_t)buffer + column.at + (uint64_t)stride * slice;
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
           hop * team->size * work->row + packed_size(column.at);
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
DEVICE bool await_slowly(struct column column, const char *rows, uint32_t awaits, Packet packet)
{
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
        if (polls == FAST_POLLS && (!patient || !await_slowly(column, rows, awaits, packet_of(payloads[0], 0))))
            return false;
        FOR_EACH_IN_GROUP (team, i)
            poll_packet_if(has(awaits, i), rows + (uint64_t)column.work->row * i, &polled[i]);
        all = true;
        FOR_EACH_IN_GROUP (team, i)
            all &= has_flag(polled[i], flag);
    }
    FOR_EACH_IN_GROUP (team, i)
        payloads[i] = payload_of(polled[i]);
    return true;
}

/* ---- Looped: a team takes one stage after another, on its piece of the slices ---- */

DEVICE struct column with_grain(struct column column, int grain)
{
    column.grain = grain;
    return column;
}

DEVICE bool gather_group(const struct team *team, struct column column, int hop, uint32_t present, Payload *payloads)
{
    const struct stage stage = column.work->stages[hop];
    const uint32_t loads = mask_of(team, column.work, stage.loads, column.first) & present;
    if (column.work->regular)
        load_column(team, with_grain(column, PAYLOAD), loads, payloads);
    else
        load_column(team, column, loads, payloads);
    return !stage.awaits ||
           await_column(team, column, packets_at(team, column, hop - 1),
                        mask_of(team, column.work, stage.awaits, column.first) & present, true, payloads);
}

DEVICE void scatter_group(const struct team *team, struct column column, int hop, uint32_t present,
                          const Payload *payloads)
{
    const struct stage stage = column.work->stages[hop];
    const uint32_t stores = mask_of(team, column.work, stage.stores, column.first) & present;
    if (stage.sends)
        send_column(team, column, packets_at(team, column, hop),
                    mask_of(team, column.work, stage.sends, column.first) & present, payloads);
    if (column.work->regular)
        store_column(team, with_grain(column, PAYLOAD), stores, payloads);
    else if (stores)
        store_column(team, column, stores, payloads);
}

GENERIC bool fold_column(const struct team *team, ARITHMETIC arithmetic, struct column column, int hop, Payload *result)
{
    FOLDER(folder, arithmetic, column.work->type, column.work->op);
    const int bytes = bytes_in(column, team->rank);
    ROLLED for (; column.first < team->size; column.first += GROUP)
    {
        Payload payloads[GROUP];
        const uint32_t sends = ON_GPU ? 0 : mask_of(team, column.work, column.work->stages[hop].sends, column.first);
        FOR_EACH_IN_GROUP (team, i)
            claim_packet_if(has(sends, i), packet_for(team, column, packets_at(team, column, hop), i), bytes);
        if (!gather_group(team, column, hop, UINT32_MAX, payloads))
            return false;
        fold_payloads(team, &folder, payloads, column.first, team->size - column.first);
    }
    *result = folded_payload(team, &folder, bytes);
    return true;
}

/* Without a fold, a column's groups go to different threads. */
GENERIC bool run_stage(const struct team *team, ARITHMETIC arithmetic, struct column column, int hop, uint32_t from)
{
    const struct work *work = column.work;
    const bool folds = work->stages[hop].fold;
    const uint32_t bytes = up_to(folds ? slice_bytes(work, team->rank) : work->slice, from, work->piece);
    const uint32_t lap = team->threads * PAYLOAD, padded = (uint32_t)round_up(bytes, PAYLOAD);
    uint32_t at = team->thread * PAYLOAD;
    ROLLED for (int first = 0; first < (folds ? 1 : team->size); first += GROUP, at -= padded)
    {
        ROLLED for (; at < bytes; at += lap)
        {
            Payload payloads[GROUP];
            column.first = first;
            column.at = from + at;
            const uint32_t present = folds ? UINT32_MAX : present_in(column);
            if (folds ? !WITH_TYPE(arithmetic, work->type, fold_column(team, arithmetic, column, hop, payloads))
                      : !gather_group(team, column, hop, present, payloads))
                return false;
            FOR_EACH_IN_GROUP (team, i)
                payloads[i] = payloads[folds ? 0 : i];
            ROLLED do scatter_group(team, column, hop, present, payloads);
            while (folds && (column.first += GROUP) < team->size)
                ;
        }
    }
    return true;
}

GENERIC bool move_stages(const struct team *team, ARITHMETIC arithmetic, struct column column, uint32_t from)
{
    ROLLED for (int hop = 0; hop <= column.work->hops; hop++)
    {
        const struct stage stage = column.work->stages[hop];
        if (stage.loads | stage.awaits) {
            trace_step(team, step_of_stage(stage), 0);
            if (!run_stage(team, arithmetic, column, hop, from))
                return false;
        }
        if (hop == 0)
            team_sync(team); /* in place, what follows overwrites what was sent */
    }
    trace_step(team, TRACE_WAIT, 0);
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

/* Where the thread's column lies if its team takes that piece. It is past the slices' end if there is none. */
DEVICE uint32_t place_in_piece(const struct team *team, const struct work *work, uint32_t number)
{
    const uint32_t piece = ON_GPU ? work->piece : PAYLOAD, at = team->thread * PAYLOAD;
    return at < piece ? number * piece + at : (uint32_t)work->slice;
}

/* Every thread takes its columns in order, so the earliest that is unfinished anywhere is under way everywhere. */
GENERIC bool move_columns(const struct team *team, ARITHMETIC arithmetic, struct column column, uint32_t number,
                          uint32_t teams)
{
    trace_step(team, TRACE_MOVE, 0);
    ROLLED for (; (column.at = opaque(place_in_piece(team, column.work, number))) < (uint32_t)column.work->slice;
                number += teams)
    {
        Payload payloads[GROUP];
        load_first_stage(team, column, payloads);
        column.at = opaque(column.at);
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
    const struct column column = {work, heaps, call_of(team, &work->signature, sequence), team->width ? 4 : 1, 0, 0};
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
                           int grain, uint32_t *piece)
{
    const struct work *work = &arguments->work;
    const uint32_t end = (uint32_t)work->slice;
    const bool alive = begin_launch(team);
    struct column column = {work,
                            arguments->heaps,
                            call_of(team, &work->signature, team->sequence),
                            grain,
                            0,
                            place_in_piece(team, work, *piece)};
    Payload payloads[GROUP];
    load_first_stage(team, column, payloads);

    const bool fast = alive & !is_scrubbing(team->sequence);
    FOR_EACH_BY_LAST (team, peer,
                      fast & (team->index == 0) ? team->size : 0) /* itself too: each call rewrites its slots */
        post_signature(&call_header_at(arguments->heaps[peer], team->rank, team->sequence)->signature,
                       signature_tagged(work->signature, team->sequence));
    bool undone = column.at < end;
    ROLLED while (fast & undone && pass_column(team, arithmetic, column, false, payloads))
    {
        column.at = place_in_piece(team, work, *piece += team->count);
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
    uint32_t piece = team->index;
    if (team->width && work->regular) {
        if (try_fast_path(team, arithmetic, arguments, PAYLOAD, &piece)) {
            end_launch_and_exit(team);
            return;
        }
    } else if (team->width && !team->context->trace.memory && try_fast_path(team, arithmetic, arguments, 4, &piece)) {
        end_launch_and_exit(team);
        return;
    }
    const bool ok = !block_any(!(begin_launch(team) && run_call(team, arithmetic, work, arguments->heaps,
                                                                team->sequence, team->index == 0, piece, team->count)));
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
