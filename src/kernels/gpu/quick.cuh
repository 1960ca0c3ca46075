/* The smallest calls, where the time goes into fetching instructions. This runs any route, with the same packets as
 * kernels/packets.h, but in far less code: each word of a slice gets a group of threads, one for each rank. In each
 * hop a thread sends at most one packet to its rank and awaits at most one from it, and the group folds by shuffles. */
#ifndef TUTTI_KERNELS_GPU_QUICK_CUH
#define TUTTI_KERNELS_GPU_QUICK_CUH

#include "kernels/call.h"

/* Every thread of the group gets the result. */
template <class Type>
DEVICE uint64_t sum_across(const struct quick_arguments *arguments, uint64_t word, int place)
{
    const int size = arguments->context.size, width = 1 << arguments->shift;
    if (is_same<Type, Words> && arguments->op == OP_COPY)
        return shuffle(word, arguments->source, width);
    Accumulator<Type, 1> sum(arguments->type, TUTTI_SUM);
    uint64_t result[1];
    sum.finish(0, result);
    word = place < size ? word : result[0];
    auto take = [&](int first) {
        const uint64_t two[2][1] = {{shuffle(word, first, width)}, {shuffle(word, first + 1, width)}};
        sum.take(two, 2, nullptr);
    };
    take(0);
    if (size > 2)
        take(2);
    if (size > 4) {
        take(4);
        take(6);
    }
    if (RARELY(arguments->op == TUTTI_AVG))
        sum.divide(size);
    sum.finish(0, result);
    return result[0];
}

/* One thread's part: the word at `at` in the slice of the rank `place`. */
struct seat {
    int place;
    uint32_t at;
    uint32_t duties;
    int bytes; /* that the slice has left */
    char *recv;
    uint64_t word;
};

DEVICE struct seat take_seat(const struct quick_arguments *arguments, uint32_t thread)
{
    const int place = (int)(thread & ((1U << arguments->shift) - 1));
    const uint32_t at = (thread >> arguments->shift) * PAYLOAD, slice = place - (place > arguments->skip);
    const uint32_t start = slice * arguments->send_stride + at;
    const int bytes = min((int)(arguments->total - start), (int)(arguments->slice - at));
    uint32_t duties = (uint32_t)(arguments->duties >> 8 * place);
    duties &= (bytes > 0 ? DUTIES_IN_THEIR_SLICE : 0) | (at < arguments->own_bytes ? DUTIES_IN_OWN_SLICE : 0);
    const char *from = arguments->send + start;
    const uint32_t low = duties & DUTY_LOAD ? load_half(from) : 0,
                   high = duties & DUTY_LOAD && bytes > 4 ? load_half(from + 4) : 0;
    return {
        place, at, duties, bytes, arguments->recv + (slice * arguments->recv_stride + at), (uint64_t)high << 32 | low};
}

template <class Type>
DEVICE bool play_seat(const struct quick_arguments *arguments, struct call call, char *heap, struct seat seat)
{
    const uint32_t flag = packet_flag(call.sequence);
    uint32_t box =
        arguments->box + ((uint32_t)call.sequence & arguments->box_mask) * arguments->box_step + packed_size(seat.at);
#pragma unroll 1
    for (uint32_t hop = 1, duties = seat.duties;; hop++, duties >>= DUTY_HOP_SHIFT, box += arguments->hop_step) {
        if (duties & DUTY_SEND)
            post_pair(heap + (box + call.context->rank * arguments->row), packet_of(seat.word, flag));
        Pair packet = packet_of(seat.word, flag);
        bool ok = true;
        for (struct wait wait = {0, 0}; duties & DUTY_AWAIT;) {
            packet = peek_pair(call.context->heap + (box + seat.place * arguments->row));
            if (has_flag(packet, flag) || !(ok = keep_waiting(call, &wait, seat.place)))
                break;
        }
        if (!warp_all(ok))
            return false;
        seat.word = payload_of(packet);
        if (hop == arguments->fold_hop)
            seat.word = sum_across<Type>(arguments, seat.word, seat.place);
        if (hop == arguments->hops)
            break;
    }
    if (seat.duties & DUTY_STORE)
        store_half(seat.recv, (uint32_t)seat.word);
    if (seat.duties & DUTY_STORE && seat.bytes > 4)
        store_half(seat.recv + 4, (uint32_t)(seat.word >> 32));
    return true;
}

/* If a block has a warp to spare, that is the herald. */
template <class Type>
DEVICE void run_quick(struct team *team, Type, const struct quick_arguments *arguments)
{
    const bool seated = (uint32_t)team->thread < arguments->seats;
    const struct seat seat = take_seat(arguments, seated ? team->index * arguments->seats + team->thread : 1U << 24);
    char *heap = heap_of(team->context, seat.place);
    bool ok = begin_launch(team);
    const struct call call = call_of(team, &arguments->signature, team->sequence);
    if (ok)
        announce_plainly(team, call, team->index == 0);
    ok = ok && (!seated || play_seat<Type>(arguments, call, heap, seat)) && check_signatures(team, call);
    if (end_launch(team, ok, 1, 0))
        poison(team, arguments->recv, arguments->recv_bytes);
}

#endif
