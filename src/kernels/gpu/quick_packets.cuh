/* The smallest calls. A thread takes one word of every slice.
 *
 * The time goes into fetching instructions, and most of all into jumps over those that are not needed. So the kernel
 * first tries in haste, with no code for slow waits, failures or scrubbing. Only if that falls short does it go on to
 * do the call with care. A thread stores last of all, so it can start again: it then sends the same packets twice. */
#ifndef TUTTI_KERNELS_GPU_QUICK_PACKETS_CUH
#define TUTTI_KERNELS_GPU_QUICK_PACKETS_CUH

#include "kernels/gpu/quick.cuh"

enum { HASTY_POLLS = 128 };

/* A regular call's slices are whole, aligned and evenly spaced. Any other has multiples of 4 bytes. */
enum Manner { HASTY_REGULAR, HASTY, CAREFUL };

/* Calls `visit` with each slice's number and the bytes that it has left from `at` on. */
template <int WIDTH, class Visit>
DEVICE void for_each_slice(const struct quick_work *work, uint32_t at, Visit visit)
{
    FOR_EACH_RANK (i) {
        const uint32_t slice = i - (i > work->skip), start = slice * (uint32_t)work->send_stride;
        visit(i, slice, min((int)((uint32_t)work->total - start), (int)work->slice) - (int)at);
    }
}

/* Returns the mask of the slices that reach as far as `at`. */
template <Manner manner, int WIDTH>
DEVICE uint32_t load_column(const struct quick_work *work, uint32_t at, uint64_t (&words)[WIDTH][1])
{
    const uint32_t loads = work->stages[0].loads, stride = (uint32_t)work->send_stride;
    const char *first = work->send + at;
    if (manner == HASTY_REGULAR) {
        FOR_EACH_RANK (i)
            words[i][0] = load_word_if(has(loads, i), first + (uint64_t)stride * i);
        return UINT32_MAX;
    }
    uint32_t present = 0;
    for_each_slice<WIDTH>(work, at, [&](int i, uint32_t slice, int left) {
        const char *from = first + slice * stride;
        present |= left > 0 ? 1U << i : 0;
        words[i][0] = load_half_if(left > 0 ? has(loads, i) : 0, from) |
                      (uint64_t)load_half_if(left > 4 ? has(loads, i) : 0, from + 4) << 32;
    });
    return present;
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
    for_each_slice<WIDTH>(work, opaque(at), [&](int i, uint32_t slice, int left) {
        char *to = first + slice * stride;
        store_half_if(left > 0 ? has(stores, i) : 0, to, (uint32_t)words[i][0]);
        store_half_if(left > 4 ? has(stores, i) : 0, to + 4, (uint32_t)(words[i][0] >> 32));
    });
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
DEVICE bool move_column(const struct quick_work *work, char *const *heaps, struct call call, uint32_t at)
{
    uint64_t words[WIDTH][1];
    const uint32_t present = load_column<manner>(work, at, words);
    await_loads();
    /* Slices are cut short only where there are two hops. The first brings this rank's, and the second sends it on. */
    const uint32_t own = manner == HASTY_REGULAR || has(present, call.context->rank) ? UINT32_MAX : 0,
                   flag = packet_flag(call.sequence);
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
        if (manner == CAREFUL && !await_each(call, first, work->row, awaits))
            return false;
        bool all = false;
#pragma unroll 1
        for (int polls = 0; !all; polls++) {
            if (polls == HASTY_POLLS)
                return false;
            FOR_EACH_RANK (i)
                refresh_pair_if(has(awaits, i), first + (uint64_t)work->row * i, packets[i]);
            all = true;
            FOR_EACH_RANK (i)
                all &= (manner == CAREFUL) | has_flag(packets[i], flag);
        }
        FOR_EACH_RANK (i)
            words[i][0] = payload_of(packets[i]);
        if (hop == 1 && work->stages[1].blend)
            sum_column<Type>(work, call.context->size, words);
        if (hop == work->hops)
            break;
        box += call.context->size * work->row;
        sends = work->stages[1].sends & own;
        awaits = work->stages[2].awaits & present;
    }
    store_column<manner>(work, at, words);
    return true;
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

/* The host has gathered all loads in the first stage, and all stores in the last. The block's last threads do the
 * talking, in a warp of their own if there is one to spare. */
template <class Type, int WIDTH>
DEVICE void run_quick_packets(struct team *team, const struct quick_arguments *arguments)
{
    const struct quick_work *work = &arguments->work;
    const uint32_t at = (team->index * work->seats + team->thread) * PAYLOAD;
    const int peer = team->threads - 1 - team->thread;
    const bool talks = peer < team->size; /* to itself too: every call must rewrite its slots */
    bool undone = team->thread < work->seats && at < (uint32_t)work->slice;

    const bool alive = begin_launch(team), hasty = alive & !is_scrubbing(team->sequence);
    const struct call call = call_of(team, &work->signature, team->sequence);
    if (hasty & talks & (team->index == 0)) {
        const struct signature signature = signature_tagged(work->signature, call.sequence);
        post_pair(&announcement_at(arguments->heaps[peer], team->rank, call.sequence)->signature,
                  {signature.what, signature.count});
    }
    auto is_done = [&]() {
        return !block_any(!hasty || undone || (talks && peer != team->rank && !sees_signature(call, peer)));
    };
    if (work->aligned) {
        if (hasty & undone)
            undone = !move_column<Type, WIDTH, HASTY_REGULAR>(work, arguments->heaps, call, at);
        if (is_done())
            return count_and_exit(team);
    } else {
        if (hasty & undone)
            undone = !move_column<Type, WIDTH, HASTY>(work, arguments->heaps, call, opaque(at));
        if (is_done())
            return count_and_exit(team);
    }

    bool ok = begin_launch(team);
    if (ok)
        announce_plainly(team, call, team->index == 0);
    ok = ok && (!undone || move_column<Type, WIDTH, CAREFUL>(work, arguments->heaps, call, opaque(at))) &&
         check_signatures(team, call);
    if (end_launch(team, ok, 1, 0))
        poison(team, &work->signature, work->recv, work->recv_bytes);
}

/* Each team takes its calls in order, and each thread its words, so the earliest that is unfinished anywhere is running
 * everywhere. */
template <class Type, int WIDTH>
DEVICE void run_quick_batch(struct team *team, const struct quick_batch_arguments *arguments)
{
    bool ok = begin_launch(team);
    ROLLED for (uint32_t i = team->index; ok && i < arguments->count; i += team->count)
    {
        const struct quick_work *work = &arguments->works[i];
        const struct call call = call_of(team, &work->signature, team->sequence + i);
        announce_plainly(team, call, true);
        ROLLED for (uint32_t at = team->thread * PAYLOAD; ok && at < (uint32_t)work->slice;
                    at += TEAM_THREADS * PAYLOAD) ok =
            move_column<Type, WIDTH, CAREFUL>(work, arguments->heaps, call, at);
        ok = !team_any(team, !(ok && check_signatures(team, call)));
    }
    if (end_launch(team, ok, arguments->count, 0))
        ROLLED for (uint32_t i = 0; i < arguments->count; i++)
            poison(team, &arguments->works[i].signature, arguments->works[i].recv, arguments->works[i].recv_bytes);
}

#endif
