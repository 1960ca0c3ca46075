/* The moves of kernels/plan/moves.h for the CPU. */
#ifndef TUTTI_KERNELS_PLAN_MOVES_CPU_H
#define TUTTI_KERNELS_PLAN_MOVES_CPU_H

#include "kernels/plan/operand.h"
#include "kernels/prims/cpu/fold_internal.h"
#include "kernels/prims/floats.h"

/* The input's products go through a buffer that stays in the cache. */
DEVICE void reduce_scaled(const struct team *team, int type, struct move move, char *const *addresses, uint32_t bytes,
                          const uint64_t *scale)
{
    alignas(64) char products[8 * KIB];
    const enum fold_isa isa = team->context->state->isa;
    for (uint32_t at = 0; at < bytes; at += sizeof products) {
        const size_t part = least(bytes - at, sizeof products);
        void *moved[MAX_TERMS];
        for (int i = 0; i < move.sources + move.targets; i++) {
            moved[i] = addresses[i] + at;
            if (move.operands[i].place != PLACE_INPUT)
                continue;
            const void *input = moved[i];
            moved[i] = products;
            fold_select(isa, type, OP_SCALED_SUM)(&(struct fold){&input, 1, &moved[i], 1, scale, .bytes = part});
        }
        fold_select(isa, type, TUTTI_SUM)(&(struct fold){(const void *const *)moved, move.sources, moved + move.sources,
                                                         move.targets, .bytes = part});
    }
}

/* `addresses` has one for each operand. */
DEVICE void reduce_operands(const struct team *team, const struct plan_arguments *arguments, struct move move,
                            char *const *addresses, uint32_t bytes, const uint64_t *scale)
{
    if (move.op == OP_COPY && move.sources == 1) {
        for (int i = move.sources; i < move.sources + move.targets; i++)
            if (addresses[i] != addresses[0])
                memcpy(addresses[i], addresses[0], bytes);
        return;
    }
    if (move.op == OP_SCALED_SUM && move.sources > 1) {
        reduce_scaled(team, arguments->type, move, addresses, bytes, scale);
        return;
    }
    const bool halves = move.op >= OP_FLOAT_AVG;
    double weights[MAX_TERMS];
    for (int i = 0; halves && i < move.sources; i++)
        weights[i] = 1.0 / (1 << move.operands[i].halvings);
    weights[move.sources] = move.op == OP_FLOAT_AVG ? arguments->divisor : 1;
    struct fold fold = {(const void *const *)addresses,
                        move.sources,
                        (void *const *)addresses + move.sources,
                        move.targets,
                        scale,
                        bytes,
                        (int)arguments->remote.layout.ranks,
                        halves ? weights : NULL};
    fold_select(team->context->state->isa, arguments->type, halves ? TUTTI_AVG : move.op)(&fold);
}

/* So many 8-bit floats, or their stand-ins, from `at` on. */
DEVICE void widen_source(struct float8_format format, const struct operand *source, uint32_t at, uint32_t count,
                         float *values)
{
    const uint8_t *bytes = (const uint8_t *)source->address + (at << source->is_wide);
    for (size_t i = 0; source->is_wide && i < count; i++)
        values[i] = float_of((uint32_t)bytes[2 * i] << 16 | (uint32_t)bytes[2 * i + 1] << 24);
    for (size_t i = 0; !source->is_wide && i < count; i++)
        values[i] = float8_widen(format, bytes[i]);
}

/* A reduction of 8-bit floats, of which some sources, or all targets, are bfloat16. */
DEVICE void reduce_widening(const struct plan_arguments *arguments, struct move move, const uint64_t *scale)
{
    enum { RUN = 512 };
    const int type = arguments->type;
    const struct float8_format format = {type == TUTTI_FLOAT8_E4M3 || type == TUTTI_FLOAT8_E4M3_FNUZ ? 3 : 2,
                                         type_is_fnuz(type)};
    const uint32_t is_wide = move.operands[move.sources].is_wide;
    const uint64_t mode = float_mode_get();
    float_mode_set(FLOAT_MODE_DEFAULT);
    for (uint32_t at = 0; at < move.bytes; at += RUN) {
        const uint32_t count = least(move.bytes - at, RUN);
        float sums[RUN], values[RUN];
        for (int k = 0; k < move.sources; k++) {
            const struct operand *source = &move.operands[k];
            const float factor = move.op >= OP_FLOAT_AVG ? float_of((127U - source->halvings) << 23) : 1;
            widen_source(format, source, at, count, values);
            for (uint32_t i = 0; move.op == OP_SCALED_SUM && source->place == PLACE_INPUT && i < count; i++)
                values[i] = float8_widen(format, float8_narrow(format, values[i] * float8_widen(format, *scale)));
            for (uint32_t i = 0; i < count; i++)
                sums[i] = !k                      ? values[i] * factor
                          : move.op == TUTTI_PROD ? sums[i] * values[i]
                                                  : sums[i] + values[i] * factor;
        }
        union {
            uint16_t wide[RUN];
            uint8_t narrow[RUN];
        } result;
        for (uint32_t i = 0; is_wide && i < count; i++)
            result.wide[i] = bfloat16_narrow(sums[i]);
        for (uint32_t i = 0; !is_wide && i < count; i++)
            result.narrow[i] = float8_narrow(format, move.op == OP_FLOAT_AVG ? sums[i] / arguments->divisor : sums[i]);
        for (int k = move.sources; k < move.sources + move.targets; k++)
            memcpy(move.operands[k].address + (at << is_wide), &result, count << is_wide);
    }
    float_mode_set(mode);
}

/* A buffer stands in for the multicast operands. */
DEVICE void reduce_through_switch(const struct team *team, const struct plan_arguments *arguments, struct move move,
                                  char *const *addresses)
{
    tutti_pair vectors[256] = {{0}};
    for (uint32_t at = 0; at < move.bytes; at += sizeof vectors) {
        const uint32_t bytes = least(move.bytes - at, sizeof vectors), count = divide_up(bytes, sizeof *vectors);
        char *moved[MAX_TERMS];
        for (int i = 0; i < move.sources + move.targets; i++)
            moved[i] = is_multicast(&move, &move.operands[i]) ? (char *)vectors : addresses[i] + at;
        for (uint32_t k = 0; is_multicast(&move, move.operands) && k < count; k++)
            vectors[k] = tutti_multicast_sum(arguments->multicast,
                                             multicast_offset(arguments, addresses[0]) + at + k * sizeof *vectors,
                                             (tutti_switch_type)move.switch_type);
        reduce_operands(team, arguments, move, moved, bytes, NULL);
        for (int i = move.sources; i < move.sources + move.targets; i++)
            for (uint32_t k = 0; is_multicast(&move, &move.operands[i]) && k < count; k++)
                tutti_multicast_store(arguments->multicast,
                                      multicast_offset(arguments, addresses[i]) + at + k * sizeof *vectors, vectors[k]);
    }
}

GENERIC void move_raw(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                      struct move move, const uint64_t *scale)
{
    (void)arithmetic;
    char *addresses[MAX_TERMS];
    for (uint32_t chunk = 0; move.bytes && chunk < move.count; chunk++) {
        for (int i = 0; i < move.sources + move.targets; i++)
            addresses[i] = move.operands[i].address + chunk * stride_of(arguments, &move.operands[i]);
        if (is_widening(arguments, &move))
            reduce_widening(arguments, move, scale);
        else if (move.uses_switch)
            reduce_through_switch(team, arguments, move, addresses);
        else
            reduce_operands(team, arguments, move, addresses, move.bytes, scale);
    }
}

GENERIC bool move_packed(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                         struct move move, const uint64_t *scale)
{
    (void)arithmetic;
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    const uint32_t flag = packet_flag(team->sequence);
    char *addresses[MAX_TERMS];
    for (uint32_t chunk = 0; chunk < move.count; chunk++) {
        for (uint32_t at = 0; at < move.bytes; at += CPU_PACKET_PAYLOAD) {
            const uint32_t bytes = least(move.bytes - at, CPU_PACKET_PAYLOAD);
            for (int i = 0; i < move.sources + move.targets; i++) {
                const struct operand *operand = &move.operands[i];
                const bool packed = operand->place == PLACE_CHANNEL;
                addresses[i] = operand->address + chunk * stride_of(arguments, operand) +
                               (packed ? packed_size(at) + PAYLOAD_OFFSET : at);
                if (packed && operand->is_target)
                    claim_packet(addresses[i] - PAYLOAD_OFFSET, bytes);
                else if (packed && !await_packet(call, addresses[i] - PAYLOAD_OFFSET, bytes, flag, operand->peer))
                    return false;
            }
            reduce_operands(team, arguments, move, addresses, bytes, scale);
            for (int i = move.sources; i < move.sources + move.targets; i++)
                if (move.operands[i].place == PLACE_CHANNEL) /* pairs with the load in await_packet() */
                    store_release((uint64_t *)(addresses[i] - PAYLOAD_OFFSET), flag);
        }
    }
    return true;
}

#endif
