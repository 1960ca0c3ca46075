/* The moves of kernels/plan/channel.h for GPUs. A step's pieces are dealt out to the warps in runs. */
#ifndef TUTTI_KERNELS_PLAN_MOVES_GPU_CUH
#define TUTTI_KERNELS_PLAN_MOVES_GPU_CUH

#include "kernels/plan/channel.h"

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

DEVICE char *address_of(const struct plan_arguments *arguments, const struct port *port, uint32_t chunk)
{
    return RARELY(chunk) ? port->address + chunk * stride_of(arguments, port) : port->address;
}

/* For a scaled sum or a floating average. */
template <class Type>
DEVICE void add_product(typename Type::Value (&sums)[Type::LANES], uint64_t word, int type, const struct move &move,
                        const struct port *port, const uint64_t *scale)
{
    using Value = typename Type::Value;
    const bool scales = move.op == OP_SCALED_SUM && port->place == PLACE_INPUT;
    Value x[Type::LANES];
    Type::widen(*scale, type, x);
    const Value factor =
        scales ? x[0] : (Value)float_of((move.op == OP_SCALED_SUM ? 127U : 127U - port->halvings) << 23);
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

/* Folds in the sources from `first` on. */
template <class Type, int WORDS, int SOURCES>
DEVICE void take_ports(Accumulator<Type, WORDS> &accumulator, const uint64_t (&words)[SOURCES][WORDS],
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
                                  &move.ports[first + i], scale);
}

template <class Type, int WORDS>
DEVICE void finish_ports(Accumulator<Type, WORDS> &accumulator, const struct plan_arguments *arguments,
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

/* ---- Staged ---- */

template <int UNROLL>
DEVICE void load_run(const char *from, int left, Pair (&data)[UNROLL])
{
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
        if (i * STEP < left)
            data[i] = load_pair<STREAMING>(from + i * STEP);
}

template <Caching caching, int UNROLL>
DEVICE void store_run(char *to, int left, const Pair (&data)[UNROLL])
{
#pragma unroll
    for (int i = 0; i < UNROLL; i++)
        if (i * STEP < left)
            store_pair<caching>(to + i * STEP, data[i]);
}

template <int UNROLL>
DEVICE bool store_runs(const struct plan_arguments *arguments, const struct move &move, uint32_t chunk, uint32_t at,
                       int left, const Pair (&data)[UNROLL])
{
    await_loads();
#pragma unroll 1
    for (const struct port *port = move.ports + move.sources; port < move.ports + move.sources + move.targets; port++) {
        char *to = address_of(arguments, port, chunk) + at;
        port->place == PLACE_OUTPUT ? store_run<STREAMING>(to, left, data) : store_run<KEPT>(to, left, data);
    }
    return true;
}

DEVICE void copy_runs(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                      uint32_t end)
{
    for_each_run<COPY_CHUNK, VECTOR>(team, move.count, 0, end, [&](uint32_t chunk, uint32_t at) {
        Pair data[COPY_UNROLL] = {};
        load_run(address_of(arguments, move.ports, chunk) + at, (int)(end - at), data);
        return store_runs(arguments, move, chunk, at, (int)(end - at), data);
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
        load_run(address_of(arguments, &move.ports[0], chunk) + at, (int)(end - at), a);
        load_run(address_of(arguments, &move.ports[1], chunk) + at, (int)(end - at), b);
#pragma unroll
        for (int i = 0; i < UNROLL; i++) {
            const uint64_t words[2][2] = {{a[i].low, a[i].high}, {b[i].low, b[i].high}};
            uint64_t sum[2];
            Accumulator<Type, 2>::sum(words, false, arguments->type, sum);
            a[i] = {sum[0], sum[1]};
        }
        return store_runs(arguments, move, chunk, at, (int)(end - at), a);
    });
}

/* Any step, at any alignment. */
template <class Type>
DEVICE void fold_runs(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                      uint32_t begin, const uint64_t *scale)
{
    constexpr int SOURCES = Type::LANES == 8 ? 1 : 2;
    for_each_run<STEP, VECTOR>(team, move.count, begin, move.bytes, [&](uint32_t chunk, uint32_t at) {
        const int left = (int)(move.bytes - at);
        if (left <= 0)
            return true;
        uint64_t result[2];
        if (move.op == OP_COPY) {
            const Pair pair = load_loose_pair(address_of(arguments, move.ports, chunk) + at, left);
            result[0] = pair.low;
            result[1] = pair.high;
        } else {
            Accumulator<Type, 2> accumulator(arguments->type, move.op);
#pragma unroll 1
            for (int first = 0; first < move.sources; first += SOURCES) {
                uint64_t words[SOURCES][2] = {};
#pragma unroll
                for (int i = 0; i < SOURCES; i++) {
                    if (first + i >= move.sources)
                        continue;
                    const Pair pair = load_loose_pair(address_of(arguments, &move.ports[first + i], chunk) + at, left);
                    words[i][0] = pair.low;
                    words[i][1] = pair.high;
                }
                take_ports(accumulator, words, arguments, move, first, scale);
            }
            finish_ports(accumulator, arguments, move, result);
        }
#pragma unroll 1
        for (int i = move.sources; i < move.sources + move.targets; i++)
            store_loose_pair(address_of(arguments, &move.ports[i], chunk) + at, {result[0], result[1]}, left);
        return true;
    });
}

GENERIC void move_raw(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                      struct move move, const uint64_t *scale)
{
    using Type = decltype(arithmetic);
    uint32_t whole = arguments->aligned ? move.bytes / VECTOR * VECTOR : 0;
    if (move.op == OP_COPY)
        copy_runs(team, arguments, move, whole);
    else if (Type::LANES < 8 && move.op == TUTTI_SUM && move.sources == 2)
        add_runs<Type>(team, arguments, move, whole);
    else
        whole = 0;
    if (whole < move.bytes)
        fold_runs<Type>(team, arguments, move, whole, scale);
}

/* ---- Packets ---- */

enum { PORTS_AT_ONCE = 2 };

/* A word of each source from `first` on. The loads of all are in flight before any is waited for. */
DEVICE bool fetch_words(const struct team *team, const struct plan_arguments *arguments, const struct move &move,
                        int first, uint32_t chunk, uint32_t at, bool whole, uint64_t (&words)[PORTS_AT_ONCE][1])
{
    const char *packets[PORTS_AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < PORTS_AT_ONCE; i++) {
        if (first + i >= move.sources)
            continue;
        const char *from = address_of(arguments, &move.ports[first + i], chunk);
        if (move.ports[first + i].place == PLACE_CHANNEL)
            packets[i] = from + packed_size(at);
        else
            words[i][0] = RARELY(!whole) ? load_loose(from + at, (int)(move.bytes - at)) : load_word(from + at);
    }
    const uint32_t flag = packet_flag(team->sequence);
    for (struct wait wait = {0, 0};;) {
        Pair polled[PORTS_AT_ONCE];
#pragma unroll
        for (int i = 0; i < PORTS_AT_ONCE; i++)
            polled[i] = peek_pair_if(packets[i], packets[i]);
        int missing = -1;
#pragma unroll
        for (int i = PORTS_AT_ONCE - 1; i >= 0; i--)
            missing = packets[i] && !has_flag(polled[i], flag) ? i : missing;
        if (missing < 0) {
#pragma unroll
            for (int i = 0; i < PORTS_AT_ONCE; i++)
                words[i][0] = packets[i] ? payload_of(polled[i]) : words[i][0];
            return true;
        }
        if (!keep_waiting(call_of(team, &arguments->signature, team->sequence), &wait,
                          move.ports[first + missing].peer))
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
            uint64_t words[PORTS_AT_ONCE][1] = {};
            if (!fetch_words(team, arguments, move, first, chunk, at, whole, words))
                return false;
            result[0] = words[0][0];
            if (move.op != OP_COPY)
                take_ports(accumulator, words, arguments, move, first, scale);
        } while ((first += PORTS_AT_ONCE) < move.sources);
        if (move.op != OP_COPY)
            finish_ports(accumulator, arguments, move, result);
#pragma unroll 1
        for (const struct port *port = move.ports + move.sources; port < move.ports + move.sources + move.targets;
             port++) {
            char *to = address_of(arguments, port, chunk);
            if (port->place == PLACE_CHANNEL)
                post_pair(to + packed_size(at), packet_of(result[0], packet_flag(team->sequence)));
            else if (RARELY(!whole))
                store_loose(to + at, result[0], left);
            else
                store_word(to + at, result[0]);
        }
        return true;
    });
}

#endif
