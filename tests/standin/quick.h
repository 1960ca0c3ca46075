/* What a GPU's quick kernels do with their arguments (kernels/quick_arguments.h), for kernels.c, where one thread plays
 * a team. */
#ifndef TUTTI_TESTS_STANDIN_QUICK_H
#define TUTTI_TESTS_STANDIN_QUICK_H

#include "kernels/quick_arguments.h"
#include "kernels/staged.h"

#define FOR_EACH_IN(mask, rank)                        \
    for (int rank = 0; rank < MAX_QUICK_RANKS; rank++) \
        if ((mask) >> rank & 1)

enum { COLUMN_BYTES = 512 };
typedef char column[MAX_QUICK_RANKS][COLUMN_BYTES];

static void blend_column(const struct quick_arguments *arguments, struct stage stage, column registers, uint32_t bytes)
{
    const int size = arguments->context.size;
    const void *sources[MAX_QUICK_RANKS];
    char result[COLUMN_BYTES];
    for (int rank = 0; rank < size; rank++)
        sources[rank] = registers[rank];
    const struct fold fold = {sources, size, (void *[]){result}, 1, NULL, bytes, size};
    if (stage.blend == BLEND_SUM)
        fold_select(FOLD_PORTABLE, arguments->type, arguments->averages ? TUTTI_AVG : TUTTI_SUM)(&fold);
    else
        memcpy(result, registers[__builtin_ctz(stage.loads | stage.awaits)], bytes);
    for (int rank = 0; rank < size; rank++)
        memcpy(registers[rank], result, bytes);
}

static bool play_word(const struct team *team, const struct quick_arguments *arguments, struct call call, uint32_t at)
{
    const uint32_t flag = packet_flag(call.sequence), row = arguments->row;
    uint32_t box =
        arguments->box + ((uint32_t)call.sequence & arguments->box_mask) * arguments->box_step + packed_size(at);
    uint32_t slices[MAX_QUICK_RANKS], bytes[MAX_QUICK_RANKS], present = 0;
    column registers;
    for (int rank = 0; rank < team->size; rank++) {
        slices[rank] = rank - (rank > arguments->skip);
        bytes[rank] = up_to(arguments->total, slices[rank] * arguments->send_stride + at,
                            up_to(arguments->slice, at, GPU_PACKET_PAYLOAD));
        present |= (bytes[rank] > 0) << rank;
        memset(registers[rank], 0, GPU_PACKET_PAYLOAD);
    }
    const uint32_t own = present >> team->rank & 1 ? UINT32_MAX : 0;
    FOR_EACH_IN(arguments->stages[0].loads & present, rank)
    memcpy(registers[rank], arguments->send + slices[rank] * arguments->send_stride + at, bytes[rank]);
    for (int hop = 1; hop <= arguments->hops; hop++, box += team->size * row) {
        FOR_EACH_IN(arguments->stages[hop - 1].sends & (hop == 1 ? present : own), rank)
        {
            char *to = arguments->heaps[rank] + box + team->rank * row;
            pack(team, (struct span){registers[rank], to, GPU_PACKET_PAYLOAD, rank}, flag);
        }
        FOR_EACH_IN(arguments->stages[hop].awaits & (hop == 1 ? own : present), rank)
        {
            const char *from = team->context->heap + box + rank * row;
            if (!unpack(team, call, (struct span){from, registers[rank], GPU_PACKET_PAYLOAD, rank}, flag))
                return false;
        }
        if (arguments->stages[hop].blend)
            blend_column(arguments, arguments->stages[hop], registers, GPU_PACKET_PAYLOAD);
    }
    FOR_EACH_IN(arguments->stages[2].stores & present, rank)
    memcpy(arguments->recv + slices[rank] * arguments->recv_stride + at, registers[rank], bytes[rank]);
    return true;
}

static void run_quick_packets(struct team *team, const struct quick_arguments *arguments)
{
    bool ok = begin_launch(team);
    const struct call call = call_of(team, &arguments->signature, team->sequence);
    if (ok)
        announce_plainly(team, call, team->index == 0);
    for (uint32_t seat = 0; ok && seat < arguments->seats; seat++)
        ok = play_word(team, arguments, call, (team->index * arguments->seats + seat) * GPU_PACKET_PAYLOAD);
    if (end_launch(team, ok && check_signatures(team, call), 1, 0))
        poison(team, arguments->recv, arguments->recv_bytes);
}

static void play_stage(const struct team *team, const struct quick_staged_arguments *arguments, uint32_t round, int hop)
{
    const struct quick_arguments *quick = &arguments->quick;
    const struct stage stage = quick->stages[hop];
    const uint32_t n = piece_in_round(arguments->rounds, round, hop);
    const struct box in = staging_box(team, arguments->rounds, quick->row, round - 1, hop - 1),
                     out = staging_box(team, arguments->rounds, quick->row, round, hop);
    for (uint32_t at = 0; n < arguments->rounds.pieces && at < quick->row; at += COLUMN_BYTES) {
        const uint64_t offset = ((uint64_t)n * team->count + team->index) * quick->row + at;
        uint32_t bytes[MAX_QUICK_RANKS] = {0}, present = 0;
        column registers;
        for (int rank = 0; rank < team->size; rank++) {
            bytes[rank] =
                up_to(arguments->bytes[stage.blend ? team->rank : rank], offset, up_to(quick->row, at, COLUMN_BYTES));
            present |= (bytes[rank] > 0) << rank;
        }
        FOR_EACH_IN(stage.loads & present, rank)
        memcpy(registers[rank], arguments->from[rank] + offset, bytes[rank]);
        FOR_EACH_IN(stage.awaits & present, rank)
        memcpy(registers[rank], team->context->heap + row_of(in, rank) + at, bytes[rank]);
        if (stage.blend && present)
            blend_column(quick, stage, registers, bytes[0]);
        FOR_EACH_IN(stage.sends & present, rank)
        memcpy(quick->heaps[rank] + row_of(out, team->rank) + at, registers[rank], bytes[rank]);
        FOR_EACH_IN(stage.stores & present, rank)
        memcpy(arguments->to[rank] + offset, registers[rank], bytes[rank]);
    }
}

static void run_quick_staged(struct team *team, const struct quick_staged_arguments *arguments)
{
    const struct quick_arguments *quick = &arguments->quick;
    bool ok = begin_launch(team);
    const struct call call = call_of(team, &quick->signature, team->sequence);
    if (ok) {
        trace_call(team, call);
        announce_plainly(team, call, team->index == 0);
    }
    for (uint32_t round = 0; ok && round <= arguments->rounds.last; round++) {
        ok = meet(team, call, round > 0, team->round + round, false);
        for (int hop = quick->hops; ok && hop >= 0; hop--)
            play_stage(team, arguments, round, hop);
    }
    ok = ok && check_signatures(team, call);
    trace_end(team, ok);
    if (end_launch(team, ok, 1, arguments->rounds.last))
        poison(team, quick->recv, quick->recv_bytes);
}

#endif
