#include "bench/pattern.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli.h"

/* Primes. Where nothing is reduced, all ranks read one sequence, RANK_STRIDE apart. */
enum { PERIOD = 32749, SERIAL_STRIDE = 12347, RANK_STRIDE = 7919 };

/* Units in the last place, as in nccl-tests: a library may scale by a rounded 1/ranks before it adds. */
enum { AVERAGE_TOLERANCE = 2 };

struct format {
    int precision; /* bits of the significand, or 0 for an integer */
    bool is_signed;
};

static const struct format formats[] = {
    [TUTTI_INT8] = {0, true},     [TUTTI_UINT8] = {0, false},      [TUTTI_INT32] = {0, true},
    [TUTTI_UINT32] = {0, false},  [TUTTI_INT64] = {0, true},       [TUTTI_UINT64] = {0, false},
    [TUTTI_FLOAT16] = {11, true}, [TUTTI_FLOAT32] = {24, true},    [TUTTI_FLOAT64] = {53, true},
    [TUTTI_BFLOAT16] = {8, true}, [TUTTI_FLOAT8_E4M3] = {4, true}, [TUTTI_FLOAT8_E5M2] = {3, true},
    [TUTTI_INT16] = {0, true},    [TUTTI_UINT16] = {0, false},
};

struct pattern {
    struct format format;
    size_t size; /* of an element */
    uint64_t ones;
    uint64_t cleared; /* the exponent's top bit, where what is not reduced must still be finite */
    int op, rank, ranks;
    uint64_t tolerance;
    char *inputs, *results; /* two periods each, so that a whole one starts at every phase */
};

/* One position: this rank's element and the result, as bits. */
struct column {
    uint64_t input, result;
};

/* SplitMix64. */
static uint64_t draw(uint64_t *state)
{
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
    return bits ^ (bits >> 31);
}

static int scale_of(int rank)
{
    return 1 + rank % 2;
}

/* Rounds to nearest even. The value is within the type's range. */
static uint64_t encode_float(const struct pattern *pattern, double value)
{
    if (value == 0)
        return 0;
    int bits = 8 * (int)pattern->size, fraction_bits = pattern->format.precision - 1;
    int lowest = 2 - (1 << (bits - fraction_bits - 2)); /* the exponent of the least normal number */
    int exponent = MAX(ilogb(value), lowest);
    uint64_t significand = (uint64_t)llrint(ldexp(fabs(value), fraction_bits - exponent));
    return ((uint64_t)(value < 0) << (bits - 1)) + ((uint64_t)(exponent - lowest) << fraction_bits) + significand;
}

/* Where a type is too narrow for all ranks to add something, a run of ranks does, from a random `first`. */
static int place_in_run(const struct pattern *pattern, int rank, int first)
{
    return rank >= first ? rank - first : rank - first + pattern->ranks;
}

/* Whole numbers, small enough for every partial result to be exact. */
static double float_input(const struct pattern *pattern, int place, uint64_t bits)
{
    uint64_t exact = UINT64_C(1) << pattern->format.precision;
    double sign = bits >> 63 ? -1 : 1;
    switch (pattern->op) {
    case TUTTI_PROD:
        return sign * (double)(1 + bits % (place == 0 ? exact / 4 : place == 1 ? 4 : 1));
    case TUTTI_MIN:
    case TUTTI_MAX:
        return sign * (double)(1 + bits % exact);
    case TUTTI_AVG:
        /* Two powers of two: scaling first then rounds only the factor and the sum, which keeps the tolerance. */
        return place < 2 ? (double)(1 << bits % 8) : 0;
    default: {
        uint64_t reach = pattern->op == OP_MULSUM ? exact / 2 : exact;
        uint64_t run = MIN((uint64_t)pattern->ranks, MAX(2, reach / 4));
        return (uint64_t)place < run ? sign * (double)(1 + bits % (reach / run)) : 0;
    }
    }
}

static struct column float_column(const struct pattern *pattern, uint64_t *state)
{
    int first = (int)(draw(state) % (uint64_t)pattern->ranks);
    double input = 0, result = 0;
    for (int rank = 0; rank < pattern->ranks; rank++) {
        double value = float_input(pattern, place_in_run(pattern, rank, first), draw(state));
        if (rank == pattern->rank)
            input = value;
        if (pattern->op == OP_MULSUM)
            value *= scale_of(rank);
        result = rank == 0                   ? value
                 : pattern->op == TUTTI_PROD ? result * value
                 : pattern->op == TUTTI_MIN  ? MIN(result, value)
                 : pattern->op == TUTTI_MAX  ? MAX(result, value)
                                             : result + value;
    }
    if (pattern->op == TUTTI_AVG) {
        double sign = draw(state) & 1 ? -1 : 1;
        input *= sign;
        result *= sign / pattern->ranks;
    }
    return (struct column){encode_float(pattern, input), encode_float(pattern, result)};
}

/* The sum must not wrap, since a library may hold it in a wider type. */
static struct column integer_average_column(const struct pattern *pattern, uint64_t *state)
{
    uint64_t ranks = (uint64_t)pattern->ranks, reach = pattern->ones >> pattern->format.is_signed;
    uint64_t run = MIN(ranks, reach / 8), input = 0, sum = 0;
    int first = (int)(draw(state) % ranks);
    for (int rank = 0; rank < pattern->ranks; rank++) {
        uint64_t value = (uint64_t)place_in_run(pattern, rank, first) < run ? 1 + draw(state) % (reach / run) : 0;
        if (rank == pattern->rank)
            input = value;
        sum += value;
    }
    if (pattern->format.is_signed && draw(state) & 1)
        return (struct column){-input, -(sum / ranks)};
    return (struct column){input, sum / ranks};
}

/* Any bits will do, because wrapping is exact. Factors are odd, or products would soon be 0. */
static struct column integer_column(const struct pattern *pattern, uint64_t *state)
{
    uint64_t sign = pattern->format.is_signed ? pattern->ones / 2 + 1 : 0;
    struct column column = {0};
    for (int rank = 0; rank < pattern->ranks; rank++) {
        uint64_t value = (draw(state) & pattern->ones) | (pattern->op == TUTTI_PROD);
        /* Each rank spares most bits, or with many ranks all results would be alike. */
        for (int ranks = pattern->ranks; ranks > 1 && (pattern->op == OP_AND || pattern->op == OP_OR); ranks /= 2)
            value = pattern->op == OP_AND ? value | (draw(state) & pattern->ones) : value & draw(state);
        if (rank == pattern->rank)
            column.input = value;
        if (pattern->op == OP_MULSUM)
            value *= (uint64_t)scale_of(rank);
        bool less = (value ^ sign) < (column.result ^ sign);
        column.result = rank == 0                   ? value
                        : pattern->op == TUTTI_PROD ? column.result * value
                        : pattern->op == OP_AND     ? column.result & value
                        : pattern->op == OP_OR      ? column.result | value
                        : pattern->op == OP_XOR     ? column.result ^ value
                        : pattern->op == TUTTI_MIN  ? (less ? value : column.result)
                        : pattern->op == TUTTI_MAX  ? (less ? column.result : value)
                                                    : column.result + value;
    }
    return column;
}

static struct column next_column(const struct pattern *pattern, uint64_t *state)
{
    if (pattern->op == OP_NONE) {
        uint64_t bits = draw(state) & ~pattern->cleared;
        return (struct column){bits, bits};
    }
    if (pattern->format.precision)
        return float_column(pattern, state);
    return pattern->op == TUTTI_AVG ? integer_average_column(pattern, state) : integer_column(pattern, state);
}

struct pattern *pattern_create(const struct problem *problem, int rank)
{
    size_t size = tutti_type_size(problem->type);
    struct pattern *pattern = cli_alloc(1, sizeof *pattern);
    *pattern = (struct pattern){
        .format = formats[problem->type],
        .size = size,
        .ones = UINT64_MAX >> (64 - 8 * size),
        .cleared = (uint64_t)problem_has(problem, ROUND_TRIP) << (8 * size - 2),
        .op = problem->op,
        .rank = rank,
        .ranks = problem->ranks,
        .tolerance = problem->op == TUTTI_AVG && formats[problem->type].precision ? AVERAGE_TOLERANCE : 0,
        .inputs = cli_alloc(PERIOD, 2 * size),
        .results = cli_alloc(PERIOD, 2 * size),
    };
    /* Every rank draws the same numbers. The low bytes come first on all machines that Tutti supports. */
    uint64_t state = (uint64_t)problem->type * BENCH_OPS + (uint64_t)problem->op;
    for (size_t i = 0; i < PERIOD;) {
        struct column column = next_column(pattern, &state);
        if ((column.result & pattern->ones) == pattern->ones)
            continue; /* it would look like poison */
        memcpy(pattern->inputs + i * size, &column.input, size);
        memcpy(pattern->results + i * size, &column.result, size);
        i++;
    }
    memcpy(pattern->inputs + PERIOD * size, pattern->inputs, PERIOD * size);
    memcpy(pattern->results + PERIOD * size, pattern->results, PERIOD * size);
    return pattern;
}

void pattern_destroy(struct pattern *pattern)
{
    free(pattern->inputs);
    free(pattern->results);
    free(pattern);
}

uint64_t pattern_scale(const struct pattern *pattern)
{
    int scale = scale_of(pattern->rank);
    return pattern->format.precision ? encode_float(pattern, scale) : (uint64_t)scale;
}

/* In bytes from the start of a table. */
static size_t phase_of(const struct pattern *pattern, uint64_t serial, int rank, size_t position)
{
    uint64_t lead = pattern->op == OP_NONE ? (uint64_t)rank * RANK_STRIDE : 0;
    return (serial * SERIAL_STRIDE + lead + position) % PERIOD * pattern->size;
}

void pattern_fill(const struct pattern *pattern, uint64_t serial, const struct shim *device, char *input, size_t count)
{
    size_t bytes = count * pattern->size, done = MIN(count, PERIOD) * pattern->size;
    shim_copy(device, input, pattern->inputs + phase_of(pattern, serial, pattern->rank, 0), done);
    for (; done < bytes; done *= 2)
        shim_copy(device, input + done, input, MIN(done, bytes - done));
}

static void compare_elements(const struct pattern *pattern, const char *found, const char *expected, size_t count,
                             const char *address, struct mismatch *mismatch)
{
    for (size_t at = 0; at < count * pattern->size; at += pattern->size) {
        uint64_t a = 0, b = 0;
        memcpy(&a, found + at, pattern->size);
        memcpy(&b, expected + at, pattern->size);
        if ((a > b ? a - b : b - a) > pattern->tolerance && mismatch->count++ == 0)
            *mismatch = (struct mismatch){1, address + at, a, b};
    }
}

void pattern_check(const struct pattern *pattern, uint64_t serial, const struct shim *device, const char *output,
                   const struct piece *piece, struct mismatch *mismatch)
{
    size_t size = pattern->size;
    size_t per_view = SHIM_VIEW_BYTES / size / PERIOD * PERIOD;
    const char *expected = pattern->results + phase_of(pattern, serial, piece->source, piece->source_at);
    for (size_t start = 0; start < piece->count; start += per_view) {
        size_t viewed = MIN(per_view, piece->count - start);
        const char *found = shim_view(device, output + start * size, viewed * size);
        for (size_t at = 0; at < viewed; at += PERIOD) {
            size_t count = MIN(PERIOD, viewed - at);
            if (memcmp(found + at * size, expected, count * size) != 0)
                compare_elements(pattern, found + at * size, expected, count, output + (start + at) * size, mismatch);
        }
    }
}
