/* The smallest calls. A thread takes one word of every slice at a time.
 *
 * The time goes into fetching instructions, and most of all into jumps over those that are not needed. So the kernel
 * first tries in haste, with no code for slow waits, failures, scrubbing or tracing. Only if that falls short does it
 * go on to do the call with care. A thread stores last of all, so it can start again: it then sends the same packets
 * twice. */
#ifndef TUTTI_KERNELS_MESH_QUICK_PACKETS_CUH
#define TUTTI_KERNELS_MESH_QUICK_PACKETS_CUH

#include "kernels/mesh/quick.cuh"

enum { HASTY_POLLS = 128 };

/* A regular call's slices are whole, aligned and evenly spaced, and it is neither an average nor traced. Any other has
 * multiples of 4 bytes. */
enum Manner { HASTY_REGULAR, HASTY, CAREFUL };

/* The mask of the slices that reach past `at`. */
DEVICE uint32_t slices_past(const struct quick_work *work, uint32_t at)
{
    return (at < (uint32_t)work->slice ? work->whole : 0) | (at < work->rest ? work->cut : 0);
}

DEVICE uint32_t slice_of(const struct quick_work *work, int rank)
{
    return rank - (rank > work->skip);
}

template <Manner manner, int WIDTH>
DEVICE void load_column(const struct quick_work *work, uint32_t at, uint64_t (&words)[WIDTH][1])
{
    const uint32_t loads = work->stages[0].loads, stride = (uint32_t)work->send_stride;
    const char *first = work->send + at;
    if (manner == HASTY_REGULAR) {
        FOR_EACH_RANK (i)
            words[i][0] = load_word_if(has(at < (uint32_t)work->slice ? loads : 0, i), first + (uint64_t)stride * i);
        return;
    }
    const uint32_t lows = loads & slices_past(work, at), highs = loads & slices_past(work, at + 4);
    FOR_EACH_RANK (i) {
        const char *from = first + (uint64_t)stride * slice_of(work, i);
        words[i][0] = load_half_if(has(lows, i), from) | (uint64_t)load_half_if(has(highs, i), from + 4) << 32;
    }
}

template <Manner manner, int WIDTH>
DEVICE void store_column(const struct quick_work *work, uint32_t at, const uint64_t (&words)[WIDTH][1])
{
    const uint32_t stores = work->stages[2].stores, stride = (uint32_t)work->recv_stride;
    char *first = work->recv + at;
    if (manner == HASTY_REGULAR) {
        FOR_EACH_RANK (i)
            store_word_if(has(stores, i), first + (uint64_t)stride * i, words[i][0]);
        return;
    }
    const uint32_t lows = stores & slices_past(work, opaque(at)), highs = stores & slices_past(work, opaque(at) + 4);
    FOR_EACH_RANK (i) {
        char *to = first + (uint64_t)stride * slice_of(work, i);
        store_half_if(has(lows, i), to, (uint32_t)words[i][0]);
        store_half_if(has(highs, i), to + 4, (uint32_t)(words[i][0] >> 32));
    }
}

DEVICE bool await_each(struct call call, const char *first, uint32_t row, uint32_t awaits)
{
    ROLLED for (int peer = 0; awaits >> peer; peer++)
    {
        for (struct wait wait = {0, 0};
             has(awaits, peer) && !has_flag(peek_pair(first + peer * row), packet_flag(call.sequence));)
            if (!keep_waiting(call, &wait, peer))
                return false;
    }
    return true;
}

template <class Type, int WIDTH, Manner manner>
DEVICE bool pass_column(const struct quick_work *work, char *const *heaps, struct call call, uint32_t at,
                        uint64_t (&words)[WIDTH][1])
{
    await_loads();
    const uint32_t present = manner == HASTY_REGULAR ? UINT32_MAX : slices_past(work, at);
    /* Slices are cut short only where there are two hops. The first brings this rank's, and the second sends it on. */
    const uint32_t own = has(present, call.context->rank) ? UINT32_MAX : 0, flag = packet_flag(call.sequence);
    uint32_t sends = work->stages[0].sends & present, awaits = work->stages[1].awaits & own;
    uint32_t box = work->box + ((uint32_t)call.sequence & work->box_mask) * work->box_step + packed_size(at);
#pragma unroll 1
    for (int hop = 1;; hop++) {
        const char *first = call.context->heap + box;
        const uint32_t out = box + call.context->rank * work->row;
        Pair packets[WIDTH];
        FOR_EACH_RANK (i) {
            packets[i] = packet_of(words[i][0], flag);
            post_pair_if(has(sends, i), heaps[i] + out, packets[i]);
        }
        bool all = false;
#pragma unroll 1
        for (int polls = 0; !all; polls++) {
            if (polls == HASTY_POLLS && (manner != CAREFUL || !await_each(call, first, work->row, awaits)))
                return false;
            FOR_EACH_RANK (i)
                refresh_pair_if(has(awaits, i), first + (uint64_t)work->row * i, packets[i]);
            all = true;
            FOR_EACH_RANK (i)
                all &= has_flag(packets[i], flag);
        }
        FOR_EACH_RANK (i)
            words[i][0] = payload_of(packets[i]);
        if (hop == 1 && work->stages[1].blend)
            sum_column<Type>(work, call.context->size, words, manner != HASTY_REGULAR && work->averages);
        if (hop == work->hops)
            break;
        box += call.context->size * work->row;
        sends = work->stages[1].sends & own;
        awaits = work->stages[2].awaits & present;
    }
    store_column<manner>(work, at, words);
    return true;
}

/* Moves `at` on by laps, as far as it succeeds. Every thread takes its words in order, so the earliest that is
 * unfinished anywhere is under way everywhere. */
template <class Type, int WIDTH>
DEVICE void move_with_care(const struct quick_work *work, char *const *heaps, struct call call, uint32_t &at,
                           uint32_t lap)
{
    ROLLED for (; at < (uint32_t)work->slice; at += lap)
    {
        uint64_t words[WIDTH][1];
        load_column<CAREFUL>(work, opaque(at), words);
        if (!pass_column<Type, WIDTH, CAREFUL>(work, heaps, call, opaque(at), words))
            return;
    }
}

DEVICE bool sees_signature(struct call call, int peer)
{
    ROLLED for (int polls = 0; polls < HASTY_POLLS; polls++)
    {
        if (signature_compare(*call.signature, call.sequence, peek_signature(signature_from(call, peer))) == SAME_CALL)
            return true;
    }
    return false;
}

/* What end_launch() does after a success, but with no jump. */
DEVICE void count_and_exit(const struct team *team)
{
    const int block = team->block_index + team->block_thread * team->blocks;
    struct progress *progress = &team->context->state->progress[block];
    store_word_if(block < team->context->max_blocks, (char *)&progress->sequence, team->sequence + 1);
    store_word_if(block < team->context->max_blocks, (char *)&progress->launches, team->launches + 1);
    end_thread();
}

/* Where the thread's word lies in that lap. It is past the slices' end if there is none. */
DEVICE uint32_t place_in_lap(const struct team *team, const struct quick_work *work, uint32_t lap)
{
    const uint32_t seat = (lap * team->count + team->index) * work->seats + team->thread;
    return team->thread < work->seats ? seat * PAYLOAD : (uint32_t)work->slice;
}

/* False if the block falls short. Its last threads do the talking, in a warp of their own if there is one to spare. The
 * first words are loaded beside the state, before it is known whether they are wanted. */
template <class Type, int WIDTH, Manner manner>
DEVICE bool try_in_haste(struct team *team, const struct quick_arguments *arguments, uint32_t &laps)
{
    const struct quick_work *work = &arguments->work;
    const uint32_t end = (uint32_t)work->slice;
    uint32_t at = place_in_lap(team, work, 0);
    const bool alive = begin_launch(team);
    uint64_t words[WIDTH][1];
    load_column<manner>(work, at, words);

    const struct call call = call_of(team, &work->signature, team->sequence);
    const int peer = team->threads - 1 - team->thread;
    const bool hasty = alive & !is_scrubbing(call.sequence);
    const bool talks = peer < team->size; /* to itself too: every call must rewrite its slots */
    if (hasty & talks & (team->index == 0)) {
        const struct signature signature = signature_tagged(work->signature, call.sequence);
        post_pair(&announcement_at(arguments->heaps[peer], team->rank, call.sequence)->signature,
                  {signature.what, signature.count});
    }
    bool undone = at < end;
    ROLLED while (hasty & undone && pass_column<Type, WIDTH, manner>(work, arguments->heaps, call, at, words))
    {
        at = place_in_lap(team, work, ++laps);
        undone = at < end;
        if (WIDTH == MAX_QUICK_RANKS || !undone) /* there a loop would cost the first lap its registers */
            break;
        load_column<manner>(work, at, words);
    }
    return !block_any(!hasty || undone || (talks && peer != team->rank && !sees_signature(call, peer)));
}

/* The host has gathered all loads in the first stage, and all stores in the last. */
template <class Type, int WIDTH>
DEVICE void run_quick_packets(struct team *team, const struct quick_arguments *arguments)
{
    const struct quick_work *work = &arguments->work;
    uint32_t laps = 0;
    if (work->aligned) {
        if (try_in_haste<Type, WIDTH, HASTY_REGULAR>(team, arguments, laps))
            return count_and_exit(team);
    } else if (!team->context->trace.memory) {
        if (try_in_haste<Type, WIDTH, HASTY>(team, arguments, laps))
            return count_and_exit(team);
    }

    uint32_t at = place_in_lap(team, work, laps);
    bool ok = begin_launch(team);
    const struct call call = call_of(team, &work->signature, team->sequence);
    if (ok) {
        trace_call(team, call);
        trace_step(team, TRACE_MOVE, 0);
        announce_plainly(team, call, team->index == 0);
        move_with_care<Type, WIDTH>(work, arguments->heaps, call, at, team->count * work->seats * PAYLOAD);
    }
    ok = !block_any(!(ok && at >= (uint32_t)work->slice && check_signatures(team, call)));
    if (end_launch(team, ok, 1, 0))
        poison_output(team, work->poison, work->recv, team->rank, work->slice);
    trace_end(team, ok);
}

/* Each team takes its calls in order, as each thread does its words. */
template <class Type, int WIDTH>
DEVICE void run_quick_batch(struct team *team, const struct quick_batch_arguments *arguments)
{
    bool ok = begin_launch(team);
    ROLLED for (uint32_t i = team->index; ok && i < arguments->count; i += team->count)
    {
        const struct quick_work *work = &arguments->works[i];
        const struct call call = call_of(team, &work->signature, team->sequence + i);
        announce_plainly(team, call, true);
        uint32_t at = team->thread * PAYLOAD;
        move_with_care<Type, WIDTH>(work, arguments->heaps, call, at, TEAM_THREADS * PAYLOAD);
        ok = !team_any(team, !(at >= (uint32_t)work->slice && check_signatures(team, call)));
    }
    if (end_launch(team, ok, arguments->count, 0))
        ROLLED for (uint32_t i = 0; i < arguments->count; i++) poison_output(
            team, arguments->works[i].poison, arguments->works[i].recv, team->rank, arguments->works[i].slice);
}

#endif
