/* The moves of kernels/plan/moves.h for GPUs. A step's pieces are dealt out to the warps in runs. */
#ifndef TUTTI_KERNELS_PLAN_MOVES_GPU_CUH
#define TUTTI_KERNELS_PLAN_MOVES_GPU_CUH

#include "kernels/plan/operand.h"

/* Calls `visit(chunk, at)` with this thread's place in each of its warp's runs, which may lie past `end`. */
template <uint32_t RUN, uint32_t EACH, class Visit>
DEVICE bool for_each_run(const struct team *team, uint32_t count, uint32_t begin, uint32_t end, Visit visit)
{
    const uint32_t runs = (end - begin + RUN - 1) / RUN;
#pragma unroll 1
    for (uint32_t item = team->warp; item < count * runs; item += TEAM_THREADS / WARP) {
        const uint32_t chunk = RARELY(count > 1) ? item / runs : 0;
        if (!visit(chunk, begin + (item - chunk * runs) * RUN + team->lane * EACH))
            return false;
    }
    return true;
}

DEVICE char *address_of(const struct plan_arguments *arguments, const struct operand *operand, uint32_t chunk)
{
    return RARELY(chunk) ? operand->address + chunk * stride_of(arguments, operand) : operand->address;
}

/* For a scaled sum or a floating average. */
template <class Type>
DEVICE void add_product(typename Type::Value (&sums)[Type::LANES], uint64_t word, int type, const struct move &move,
                        const struct operand *operand, const uint64_t *scale)
{
    using Value = typename Type::Value;
    const bool scales = move.op == OP_SCALED_SUM && operand->place == PLACE_INPUT;
    Value x[Type::LANES];
    Type::widen(*scale, type, x);
    const Value factor =
        scales ? x[0] : (Value)float_of((move.op == OP_SCALED_SUM ? 127U : 127U - operand->halvings) << 23);
    Type::widen(word, type, x);
#pragma unroll
    for (int lane = 0; lane < Type::LANES; lane++)
        x[lane] = Type::multiply(x[lane], factor);
    if (Type::LANES > 2 && scales) /* a wider type has rounded already */
        Type::widen(Type::narrow(x, type), type, x);
#pragma unroll
    for (int lane = 0; lane < Type::LANES; lane++)
        sums[lane] = Type::add(sums[lane], x[lane]);
}

/* Takes in the sources from `first` on. */
template <class Type, int WORDS, int SOURCES>
DEVICE void accumulate_sources(Accumulator<Type, WORDS> &accumulator, const uint64_t (&words)[SOURCES][WORDS],
                               const struct plan_arguments *arguments, const struct move &move, int first,
                               const uint64_t *scale)
{
    if (!RARELY(move.op == OP_SCALED_SUM || move.op >= OP_FLOAT_AVG)) {
        const uint64_t no_scales[SOURCES] = {};
        accumulator.take(words, move.sources - first, no_scales);
        return;
    }
#pragma unroll
    for (int i = 0; i < SOURCES; i++)
#pragma unroll
        for (int word = 0; word < WORDS; word++)
            if (first + i < move.sources)
                add_product<Type>(accumulator.values[word], words[i][word], arguments->type, move,
                                  &move.operands[first + i], scale);
}

template <class Type, int WORDS>
DEVICE void finish_sum(Accumulator<Type, WORDS> &accumulator, const struct plan_arguments *arguments,
                       const struct move &move, uint64_t (&result)[WORDS])
{
    using Value = typename Type::Value;
    constexpr bool is_float = (Value)0.5 > 0;
    if constexpr (is_float) {
        if (RARELY(move.op == OP_FLOAT_AVG) && arguments->divisor != 1) {
#pragma unroll
            for (int i = 0; i < WORDS * Type::LANES; i++) {
                Value &value = accumulator.values[i / Type::LANES][i % Type::LANES];
                value = quotient_of(value, (Value)arguments->divisor);
            }
        }
    }
    accumulator.finish((int)arguments->remote.layout.ranks, result);
}

/* ---- Results ---- */

template <Caching caching, int UNROLL>
DEVICE void store_run(char *to, int left, const Pair (&data)[UNROLL])
{
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
        if (i * STEP < left)
            store_pair<caching>(to + i * STEP, data[i]);
}

/* What a thread holds of a result: whole and aligned vectors that lie STEP apart, one vector at any alignment, or one
 * packet's payload in the low word. */
enum Shape { VECTORS, LOOSE_VECTOR, WORD };

/* Every result of every step is stored here, to all of its targets. `left` bytes of the piece lie at and after `at`. */
template <Shape shape, int UNROLL>
DEVICE bool store_result(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                         uint32_t chunk, uint32_t at, int left, const Pair (&data)[UNROLL])
{
    if (shape == VECTORS)
        await_loads();
#pragma unroll 1
    for (int k = move.sources; k < move.sources + move.targets; k++) {
        const struct operand *target = &move.operands[k];
        char *to = address_of(arguments, target, chunk);
        if (is_multicast(&move, target)) {
#pragma unroll
            for (int i = 0; i < UNROLL; i++)
                if (i * STEP < left)
                    tutti_multicast_store(arguments->multicast, multicast_offset(arguments, to) + at + i * STEP,
                                          data[i]);
        } else if (shape == VECTORS) {
            target->place == PLACE_OUTPUT ? store_run<STREAMING>(to + at, left, data)
                                          : store_run<KEPT>(to + at, left, data);
        } else if (shape == LOOSE_VECTOR) {
            store_loose_pair(to + at, data[0], left);
        } else if (target->place == PLACE_CHANNEL) {
            post_pair(to + packed_size(at), packet_of(data[0].low, packet_flag(team->sequence)));
        } else if (RARELY(!(arguments->aligned && left >= PAYLOAD))) {
            store_loose(to + at, data[0].low, left);
        } else {
            store_word(to + at, data[0].low);
        }
    }
    return true;
}

/* ---- Staged ---- */

template <int UNROLL>
DEVICE void load_run(const char *from, int left, Pair (&data)[UNROLL])
{
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
        if (i * STEP < left)
            data[i] = load_pair<STREAMING>(from + i * STEP);
}

DEVICE void copy_runs(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                      uint32_t end)
{
    for_each_run<COPY_CHUNK, VECTOR>(team, move.count, 0, end, [&](uint32_t chunk, uint32_t at) {
        Pair data[COPY_UNROLL] = {};
        load_run(address_of(arguments, move.operands, chunk) + at, (int)(end - at), data);
        return store_result<VECTORS>(team, arguments, move, chunk, at, (int)(end - at), data);
    });
}

template <int UNROLL>
DEVICE void sum_run_in_switch(const struct plan_arguments *arguments, const struct move &move, const char *from,
                              int left, Pair (&data)[UNROLL])
{
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
        if (i * STEP < left)
            data[i] = tutti_multicast_sum(arguments->multicast, multicast_offset(arguments, from) + i * STEP,
                                          (tutti_switch_type)move.switch_type);
}

/* One source, and a multicast operand. A load through the switch takes microseconds, so each thread keeps several in
 * flight. A whole run in a real switch has a branch of its own, where no test and no emulation comes between them. */
DEVICE void multicast_runs(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                           uint32_t end)
{
    constexpr int UNROLL = 4;
    for_each_run<UNROLL * STEP, VECTOR>(team, move.count, 0, end, [&](uint32_t chunk, uint32_t at) {
        const char *from = address_of(arguments, move.operands, chunk) + at;
        Pair data[UNROLL] = {};
        if (!is_multicast(&move, move.operands))
            load_run(from, (int)(end - at), data);
        else if (TUTTI_HAS_MULTIMEM && arguments->multicast.address && at + (UNROLL - 1) * STEP < end)
            sum_run_in_switch(arguments, move, from, UNROLL * STEP, data);
        else
            sum_run_in_switch(arguments, move, from, (int)(end - at), data);
        return store_result<VECTORS>(team, arguments, move, chunk, at, (int)(end - at), data);
    });
}

/* A plain sum of two sources, which is a ring's step. */
template <class Type>
DEVICE void add_runs(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                     uint32_t end)
{
    constexpr int UNROLL = 4;
    for_each_run<UNROLL * STEP, VECTOR>(team, move.count, 0, end, [&](uint32_t chunk, uint32_t at) {
        Pair a[UNROLL] = {}, b[UNROLL] = {};
        load_run(address_of(arguments, &move.operands[0], chunk) + at, (int)(end - at), a);
        load_run(address_of(arguments, &move.operands[1], chunk) + at, (int)(end - at), b);
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            const uint64_t words[2][2] = {{a[i].low, a[i].high}, {b[i].low, b[i].high}};
            uint64_t sum[2];
            Accumulator<Type, 2>::sum(words, false, arguments->type, sum);
            a[i] = {sum[0], sum[1]};
        }
        return store_result<VECTORS>(team, arguments, move, chunk, at, (int)(end - at), a);
    });
}

/* A plain sum of more, which is a step of the reduction tree. */
template <class Type>
DEVICE void sum_runs(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                     uint32_t end)
{
    constexpr int SOURCES = 4;
    for_each_run<STEP, VECTOR>(team, move.count, 0, end, [&](uint32_t chunk, uint32_t at) {
        if (at >= end)
            return true;
        Accumulator<Type, 2> accumulator(arguments->type, TUTTI_SUM);
#pragma unroll 1
        for (int first = 0; first < move.sources; first += SOURCES) {
            uint64_t words[SOURCES][2] = {};
#pragma unroll
            for (int i = 0; i < SOURCES; i++) {
                if (first + i >= move.sources)
                    continue;
                const Pair pair = load_pair<STREAMING>(address_of(arguments, &move.operands[first + i], chunk) + at);
                words[i][0] = pair.low;
                words[i][1] = pair.high;
            }
            accumulator.take(words, move.sources - first, nullptr);
        }
        uint64_t sum[2];
        accumulator.finish(1, sum);
        const Pair result[1] = {{sum[0], sum[1]}};
        return store_result<VECTORS>(team, arguments, move, chunk, at, VECTOR, result);
    });
}

/* Any step, at any alignment. */
template <class Type>
DEVICE void reduce_runs(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                        uint32_t begin, const uint64_t *scale)
{
    constexpr int SOURCES = Type::LANES == 8 ? 1 : 2;
    for_each_run<STEP, VECTOR>(team, move.count, begin, move.bytes, [&](uint32_t chunk, uint32_t at) {
        const int left = (int)(move.bytes - at);
        if (left <= 0)
            return true;
        Pair result[1];
        if (is_multicast(&move, move.operands)) {
            sum_run_in_switch(arguments, move, address_of(arguments, move.operands, chunk) + at, left, result);
        } else if (move.op == OP_COPY) {
            result[0] = load_loose_pair(address_of(arguments, move.operands, chunk) + at, left);
        } else {
            Accumulator<Type, 2> accumulator(arguments->type, move.op);
#pragma unroll 1
            for (int first = 0; first < move.sources; first += SOURCES) {
                uint64_t words[SOURCES][2] = {};
#pragma unroll
                for (int i = 0; i < SOURCES; i++) {
                    if (first + i >= move.sources)
                        continue;
                    const Pair pair =
                        load_loose_pair(address_of(arguments, &move.operands[first + i], chunk) + at, left);
                    words[i][0] = pair.low;
                    words[i][1] = pair.high;
                }
                accumulate_sources(accumulator, words, arguments, move, first, scale);
            }
            uint64_t sum[2];
            finish_sum(accumulator, arguments, move, sum);
            result[0] = {sum[0], sum[1]};
        }
        return store_result<LOOSE_VECTOR>(team, arguments, move, chunk, at, left, result);
    });
}

/* A reduction of 8-bit floats, of which some sources, or all targets, are bfloat16. Those lie in slots or in scratch,
 * which hold whole vectors. */
template <class Type>
DEVICE void widening_runs(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                          const uint64_t *scale)
{
    using Wide = InPairs<Bfloat16>;
    for_each_run<PACKET_STEP, PAYLOAD>(team, 1, 0, move.bytes, [&](uint32_t, uint32_t at) {
        const int left = (int)(move.bytes - at);
        if (left <= 0)
            return true;
        Accumulator<Type, 1> accumulator(arguments->type, move.op);
        float(&sums)[Type::LANES] = accumulator.values[0];
#pragma unroll 1
        for (int k = 0; k < move.sources; k++) {
            const struct operand *source = &move.operands[k];
            if (!source->is_wide) {
                const uint64_t words[1][1] = {{load_loose(source->address + at, left)}};
                accumulate_sources(accumulator, words, arguments, move, k, scale);
                continue;
            }
            const Pair pair = load_pair<STREAMING>(source->address + 2 * at);
            const float factor = float_of((move.op >= OP_FLOAT_AVG ? 127U - source->halvings : 127U) << 23);
#pragma unroll
            for (int i = 0; i < Type::LANES; i++) {
                const float x = float_of((uint32_t)((i < 4 ? pair.low : pair.high) >> i % 4 * 16) << 16);
                sums[i] = move.op == TUTTI_PROD ? product_of(sums[i], x) : sum_of(sums[i], product_of(x, factor));
            }
        }
        const bool is_wide = move.operands[move.sources].is_wide;
        const float halves[2][Wide::LANES] = {{sums[0], sums[1], sums[2], sums[3]},
                                              {sums[4], sums[5], sums[6], sums[7]}};
        uint64_t result[1] = {};
        const Pair wide = {Wide::narrow(halves[0], 0), Wide::narrow(halves[1], 0)};
        if (!is_wide)
            finish_sum(accumulator, arguments, move, result);
#pragma unroll 1
        for (int k = move.sources; k < move.sources + move.targets; k++)
            is_wide ? store_pair<KEPT>(move.operands[k].address + 2 * at, wide)
                    : store_loose(move.operands[k].address + at, result[0], left);
        return true;
    });
}

GENERIC void move_raw(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                      struct move move, const uint64_t *scale)
{
    using Type = decltype(arithmetic);
    if constexpr (Type::LANES == 8 && (typename Type::Value)0.5 > 0)
        if (is_widening(arguments, &move))
            return widening_runs<Type>(team, arguments, move, scale);
    uint32_t whole = arguments->aligned || move.in_window ? move.bytes / VECTOR * VECTOR : 0;
    struct move plain = move; /* spares the longest runs the registers of multicast */
    plain.switch_type = NO_MULTICAST;
    if (move.uses_switch && move.op == OP_COPY)
        multicast_runs(team, arguments, move, whole);
    else if (move.op == OP_COPY)
        copy_runs(team, arguments, plain, whole);
    else if (Type::LANES < 8 && move.op == TUTTI_SUM && !move.uses_switch)
        move.sources == 2 ? add_runs<Type>(team, arguments, plain, whole)
                          : sum_runs<Type>(team, arguments, plain, whole);
    else
        whole = 0;
    if (whole < move.bytes)
        reduce_runs<Type>(team, arguments, move, whole, scale);
}

/* ---- Packets ---- */

enum { SOURCES_AT_ONCE = 2 };

/* A word of each source from `first` on. The loads of all are in flight before any is waited for. */
DEVICE bool fetch_words(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                        int first, uint32_t chunk, uint32_t at, bool whole, uint64_t (&words)[SOURCES_AT_ONCE][1])
{
    const char *packets[SOURCES_AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < SOURCES_AT_ONCE; i++) {
        if (first + i >= move.sources)
            continue;
        const char *from = address_of(arguments, &move.operands[first + i], chunk);
        if (move.operands[first + i].place == PLACE_CHANNEL)
            packets[i] = from + packed_size(at);
        else
            words[i][0] = RARELY(!whole) ? load_loose(from + at, (int)(move.bytes - at)) : load_word(from + at);
    }
    const uint32_t flag = packet_flag(team->sequence);
    for (struct wait wait = {0, 0};;) {
        Pair polled[SOURCES_AT_ONCE];
#pragma unroll
        for (int i = 0; i < SOURCES_AT_ONCE; i++)
            polled[i] = peek_pair_if(packets[i], packets[i]);
        int missing = -1;
#pragma unroll
        for (int i = SOURCES_AT_ONCE - 1; i >= 0; i--)
            missing = packets[i] && !has_flag(polled[i], flag) ? i : missing;
        if (missing < 0) {
#pragma unroll
            for (int i = 0; i < SOURCES_AT_ONCE; i++)
                words[i][0] = packets[i] ? payload_of(polled[i]) : words[i][0];
            return true;
        }
        if (!keep_waiting(call_of(team, &arguments->signature, team->sequence), &wait,
                          move.operands[first + missing].peer))
            return false;
    }
}

GENERIC bool move_packed(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                         struct move move, const uint64_t *scale)
{
    return for_each_run<PACKET_STEP, PAYLOAD>(team, move.count, 0, move.bytes, [&](uint32_t chunk, uint32_t at) {
        const int left = (int)(move.bytes - at);
        if (left <= 0)
            return true;
        const bool whole = arguments->aligned && left >= PAYLOAD;
        Accumulator<decltype(arithmetic), 1> accumulator(arguments->type, move.op);
        uint64_t result[1];
        int first = 0;
#pragma unroll 1
        do {
            uint64_t words[SOURCES_AT_ONCE][1] = {};
            if (!fetch_words(team, arguments, move, first, chunk, at, whole, words))
                return false;
            result[0] = words[0][0];
            if (move.op != OP_COPY)
                accumulate_sources(accumulator, words, arguments, move, first, scale);
        } while ((first += SOURCES_AT_ONCE) < move.sources);
        if (move.op != OP_COPY)
            finish_sum(accumulator, arguments, move, result);
        const Pair payload[1] = {{result[0], 0}};
        return store_result<WORD>(team, arguments, move, chunk, at, left, payload);
    });
}

#endif
