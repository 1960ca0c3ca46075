/* What a GPU's quick kernels do with their arguments (abi/quick_arguments.h), for kernels.c, where one thread plays
 * a team. */
#ifndef TUTTI_TESTS_STANDIN_QUICK_H
#define TUTTI_TESTS_STANDIN_QUICK_H

#include "abi/quick_arguments.h"
#include "kernels/mesh/staged.h"

#define FOR_EACH_IN(mask, rank)                        \
    for (int rank = 0; rank < MAX_QUICK_RANKS; rank++) \
        if ((mask) >> rank & 1)

enum { COLUMN_BYTES = 512 };
typedef char column[MAX_QUICK_RANKS][COLUMN_BYTES];

static void blend_column(const struct quick_work *work, int size, struct stage stage, column registers, uint32_t bytes)
{
    const void *sources[MAX_QUICK_RANKS];
    char result[COLUMN_BYTES];
    for (int rank = 0; rank < size; rank++)
        sources[rank] = registers[rank];
    const struct fold fold = {sources, size, (void *[]){result}, 1, NULL, bytes, size, NULL};
    if (stage.blend == BLEND_SUM)
        fold_select(FOLD_PORTABLE, work->type, work->averages ? TUTTI_AVG : TUTTI_SUM)(&fold);
    else
        memcpy(result, registers[__builtin_ctz(stage.loads | stage.awaits)], bytes);
    for (int rank = 0; rank < size; rank++)
        memcpy(registers[rank], result, bytes);
}

static bool play_word(const struct team *team, const struct quick_work *work, char *const *heaps, struct call call,
                      uint32_t at)
{
    const uint32_t flag = packet_flag(call.sequence), row = work->row;
    uint32_t box = work->box + ((uint32_t)call.sequence & work->box_mask) * work->box_step + packed_size(at);
    uint32_t slices[MAX_QUICK_RANKS], bytes[MAX_QUICK_RANKS], present = 0;
    column registers;
    for (int rank = 0; rank < team->size; rank++) {
        slices[rank] = rank - (rank > work->skip);
        const uint64_t end = work->whole >> rank & 1 ? work->slice : work->cut >> rank & 1 ? work->rest : 0;
        bytes[rank] = up_to(end, at, GPU_PACKET_PAYLOAD);
        present |= (bytes[rank] > 0) << rank;
        memset(registers[rank], 0, GPU_PACKET_PAYLOAD);
    }
    const uint32_t own = present >> team->rank & 1 ? UINT32_MAX : 0;
    FOR_EACH_IN (work->stages[0].loads &present, rank)
        memcpy(registers[rank], work->send + slices[rank] * work->send_stride + at, bytes[rank]);
    for (int hop = 1; hop <= work->hops; hop++, box += team->size * row) {
        FOR_EACH_IN (work->stages[hop - 1].sends &(hop == 1 ? present : own), rank) {
            char *to = heaps[rank] + box + team->rank * row;
            pack(team, (struct span){registers[rank], to, GPU_PACKET_PAYLOAD, rank}, flag);
        }
        FOR_EACH_IN (work->stages[hop].awaits &(hop == 1 ? own : present), rank) {
            const char *from = team->context->heap + box + rank * row;
            if (!unpack(team, call, (struct span){from, registers[rank], GPU_PACKET_PAYLOAD, rank}, flag))
                return false;
        }
        if (work->stages[hop].blend)
            blend_column(work, team->size, work->stages[hop], registers, GPU_PACKET_PAYLOAD);
    }
    FOR_EACH_IN (work->stages[2].stores &present, rank)
        memcpy(work->recv + slices[rank] * work->recv_stride + at, registers[rank], bytes[rank]);
    return true;
}

static void run_quick_packets(struct team *team, const struct quick_arguments *arguments)
{
    const struct quick_work *work = &arguments->work;
    bool ok = begin_launch(team);
    const struct call call = call_of(team, &work->signature, team->sequence);
    if (ok) {
        trace_call(team, call);
        trace_step(team, TRACE_MOVE, 0);
        announce_plainly(team, call, team->index == 0);
    }
    const uint32_t share = work->seats * GPU_PACKET_PAYLOAD;
    for (uint32_t first = team->index * share; first < work->slice; first += team->count * share)
        for (uint32_t at = first; ok && at < first + share; at += GPU_PACKET_PAYLOAD)
            ok = play_word(team, work, arguments->heaps, call, at);
    ok = ok && check_signatures(team, call);
    trace_end(team, ok);
    if (end_launch(team, ok, 1, 0))
        poison_output(team, work->poison, work->recv, team->rank, work->slice);
}

static void run_quick_batch(struct team *team, const struct quick_batch_arguments *arguments)
{
    bool ok = begin_launch(team);
    for (uint32_t i = team->index; ok && i < arguments->count; i += team->count) {
        const struct quick_work *work = &arguments->works[i];
        const struct call call = call_of(team, &work->signature, team->sequence + i);
        announce_plainly(team, call, true);
        for (uint32_t at = 0; ok && at < work->slice; at += GPU_PACKET_PAYLOAD)
            ok = play_word(team, work, arguments->heaps, call, at);
        ok = ok && check_signatures(team, call);
    }
    if (end_launch(team, ok, arguments->count, 0))
        for (uint32_t i = 0; i < arguments->count; i++)
            poison_output(team, arguments->works[i].poison, arguments->works[i].recv, team->rank,
                          arguments->works[i].slice);
}

static void play_stage(const struct team *team, const struct quick_staged_arguments *arguments, uint32_t round, int hop)
{
    const struct quick_arguments *quick = &arguments->quick;
    const struct stage stage = quick->work.stages[hop];
    const uint32_t n = piece_in_round(arguments->rounds, round, hop);
    const struct box in = staging_box(team, arguments->rounds, quick->work.row, round - 1, hop - 1),
                     out = staging_box(team, arguments->rounds, quick->work.row, round, hop);
    for (uint32_t at = 0; n < arguments->rounds.pieces && at < quick->work.row; at += COLUMN_BYTES) {
        const uint64_t offset = ((uint64_t)n * team->count + team->index) * quick->work.row + at;
        uint32_t bytes[MAX_QUICK_RANKS] = {0}, present = 0;
        column registers;
        for (int rank = 0; rank < team->size; rank++) {
            bytes[rank] = up_to(arguments->bytes[stage.blend ? team->rank : rank], offset,
                                up_to(quick->work.row, at, COLUMN_BYTES));
            present |= (bytes[rank] > 0) << rank;
        }
        FOR_EACH_IN (stage.loads &present, rank)
            memcpy(registers[rank], arguments->from[rank] + offset, bytes[rank]);
        FOR_EACH_IN (stage.awaits &present, rank)
            memcpy(registers[rank], team->context->heap + row_of(in, rank) + at, bytes[rank]);
        if (stage.blend && present)
            blend_column(&quick->work, team->size, stage, registers, bytes[0]);
        FOR_EACH_IN (stage.sends &present, rank)
            memcpy(quick->heaps[rank] + row_of(out, team->rank) + at, registers[rank], bytes[rank]);
        FOR_EACH_IN (stage.stores &present, rank)
            memcpy(arguments->to[rank] + offset, registers[rank], bytes[rank]);
    }
}

static void run_quick_staged(struct team *team, const struct quick_staged_arguments *arguments)
{
    const struct quick_arguments *quick = &arguments->quick;
    bool ok = begin_launch(team);
    const struct call call = call_of(team, &quick->work.signature, team->sequence);
    if (ok) {
        trace_call(team, call);
        announce_plainly(team, call, team->index == 0);
    }
    for (uint32_t round = 0; ok && round <= arguments->rounds.last; round++) {
        ok = meet(team, call, round > 0, team->round + round);
        for (int hop = quick->work.hops; ok && hop >= 0; hop--)
            play_stage(team, arguments, round, hop);
    }
    ok = ok && check_signatures(team, call);
    trace_end(team, ok);
    if (end_launch(team, ok, 1, arguments->rounds.last))
        poison_output(team, quick->work.poison, quick->work.recv, team->rank, quick->work.slice);
}

#endif
