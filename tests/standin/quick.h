/* kernels/gpu/quick.cuh, which only a GPU can run, for kernels.c. One thread takes all of a block's seats through each
 * hop. */
#ifndef TUTTI_TESTS_STANDIN_QUICK_H
#define TUTTI_TESTS_STANDIN_QUICK_H

#include "kernels/call.h"

enum { MOST_SEATS = MAX_BLOCK_TEAMS * TEAM_THREADS };

struct seat {
    int place;
    uint32_t at, duties, bytes;
    char *recv;
    uint64_t word;
};

static struct seat take_seat(const struct quick_arguments *arguments, uint32_t thread)
{
    const int place = (int)(thread & ((1U << arguments->shift) - 1));
    const uint32_t at = (thread >> arguments->shift) * GPU_PACKET_PAYLOAD, slice = place - (place > arguments->skip);
    const uint32_t start = slice * arguments->send_stride + at;
    struct seat seat = {place, at, (uint32_t)(arguments->duties >> 8 * place), 0, NULL, 0};
    if (start < arguments->total && at < arguments->slice)
        seat.bytes = least(least(arguments->total - start, arguments->slice - at), GPU_PACKET_PAYLOAD);
    seat.duties &= (seat.bytes ? DUTIES_IN_THEIR_SLICE : 0) | (at < arguments->own_bytes ? DUTIES_IN_OWN_SLICE : 0);
    if (seat.duties & DUTY_LOAD)
        memcpy(&seat.word, arguments->send + start, seat.bytes);
    if (seat.duties & DUTY_STORE)
        seat.recv = arguments->recv + (slice * arguments->recv_stride + at);
    return seat;
}

static void fold_group(const struct team *team, const struct quick_arguments *arguments, struct seat *group)
{
    uint64_t result = group[arguments->source].word;
    const void *sources[MAX_QUICK_RANKS];
    for (int rank = 0; rank < team->size; rank++)
        sources[rank] = &group[rank].word;
    const struct fold fold = {sources, team->size, (void *[]){&result}, 1, NULL, sizeof result, team->size};
    if (arguments->op != OP_COPY)
        fold_select(FOLD_PORTABLE, arguments->type, arguments->op)(&fold);
    for (int place = 0; place < 1 << arguments->shift; place++)
        group[place].word = result;
}

static bool play_hop(const struct team *team, const struct quick_arguments *arguments, struct call call,
                     struct seat *seats, uint32_t hop)
{
    const uint32_t flag = packet_flag(call.sequence), shift = (hop - 1) * DUTY_HOP_SHIFT;
    const uint32_t box = arguments->box + ((uint32_t)call.sequence & arguments->box_mask) * arguments->box_step +
                         (hop - 1) * arguments->hop_step;
    for (struct seat *seat = seats; seat < seats + arguments->seats; seat++) {
        if (!(seat->duties >> shift & DUTY_SEND))
            continue;
        char *to = heap_of(team->context, seat->place) + box + packed_size(seat->at) + team->rank * arguments->row;
        pack(team, (struct span){(char *)&seat->word, to, sizeof seat->word, seat->place}, flag);
    }
    for (struct seat *seat = seats; seat < seats + arguments->seats; seat++) {
        const char *from = team->context->heap + box + packed_size(seat->at) + seat->place * arguments->row;
        if (seat->duties >> shift & DUTY_AWAIT &&
            !unpack(team, call, (struct span){from, (char *)&seat->word, sizeof seat->word, seat->place}, flag))
            return false;
    }
    for (uint32_t first = 0; hop == arguments->fold_hop && first < arguments->seats; first += 1U << arguments->shift)
        fold_group(team, arguments, seats + first);
    return true;
}

static bool play_seats(const struct team *team, const struct quick_arguments *arguments, struct call call)
{
    struct seat seats[MOST_SEATS];
    for (uint32_t i = 0; i < arguments->seats; i++)
        seats[i] = take_seat(arguments, team->index * arguments->seats + i);
    for (uint32_t hop = 1; hop <= arguments->hops; hop++)
        if (!play_hop(team, arguments, call, seats, hop))
            return false;
    for (uint32_t i = 0; i < arguments->seats; i++)
        if (seats[i].recv)
            memcpy(seats[i].recv, &seats[i].word, seats[i].bytes);
    return true;
}

static void run_quick(struct team *team, const struct quick_arguments *arguments)
{
    bool ok = begin_launch(team);
    const struct call call = call_of(team, &arguments->signature, team->sequence);
    if (ok)
        announce_plainly(team, call, team->index == 0);
    ok = ok && play_seats(team, arguments, call) && check_signatures(team, call);
    if (end_launch(team, ok, 1, 0))
        poison(team, arguments->recv, arguments->recv_bytes);
}

#endif
