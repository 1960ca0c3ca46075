/* The CPU's reductions against a scalar reference, on every instruction set that this processor has. */
#include <inttypes.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "collectives/reference_arithmetic.h"
#include "kernels/prims/cpu/fold.h"
#include "kernels/prims/cpu/fold_internal.h"

enum { MAX_SOURCES = 72, MAX_DESTINATIONS = 3, MAX_BYTES = 1 << 17, GUARD_BYTES = 256, GUARD = 0xa5 };

/* ---- Buffers ---- */

/* Each lies between pages that cannot be touched. Sources end at or near the upper one, which catches a stray read. */
static uint8_t *region_ends[MAX_SOURCES + MAX_DESTINATIONS];

static int map_regions(void **state)
{
    (void)state;
    size_t page = (size_t)sysconf(_SC_PAGESIZE), bytes = MAX_BYTES + page;
    for (int i = 0; i < MAX_SOURCES + MAX_DESTINATIONS; i++) {
        uint8_t *start = mmap(NULL, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED || mprotect(start + page, bytes, PROT_READ | PROT_WRITE))
            return -1;
        region_ends[i] = start + page + bytes;
    }
    return 0;
}

static uint8_t *guarded_destination(int index, size_t bytes, size_t shift)
{
    uint8_t *start = region_ends[MAX_SOURCES + index] - GUARD_BYTES - shift - bytes;
    memset(start - GUARD_BYTES, GUARD, GUARD_BYTES + bytes + GUARD_BYTES);
    return start;
}

static void assert_guards(const uint8_t *start, size_t bytes)
{
    uint8_t guards[GUARD_BYTES];
    memset(guards, GUARD, sizeof guards);
    assert_true(memcmp(start - GUARD_BYTES, guards, sizeof guards) == 0);
    assert_true(memcmp(start + bytes, guards, sizeof guards) == 0);
}

/* ---- One case ---- */

struct trial {
    tutti_type type;
    int op, source_count, extra_destinations;
    size_t count;
    bool shifted;  /* buffers end at random distances from a page's end */
    bool in_place; /* the first destination is the source `overwritten` */
    int overwritten;
    uint64_t float_mode; /* bits to flip in the default mode */
    uint64_t scales[MAX_SOURCES];
    uint8_t *sources[MAX_SOURCES];
};

static uint64_t random_bits(void)
{
    static unsigned short seed[3] = {1, 2, 3};
    uint64_t high = (uint32_t)jrand48(seed);
    return high << 32 | (uint32_t)jrand48(seed);
}

static uint64_t element_at(tutti_type type, const uint8_t *buffer, size_t index)
{
    size_t size = tutti_type_size(type);
    uint64_t element = 0;
    for (size_t byte = 0; byte < size; byte++)
        element |= (uint64_t)buffer[index * size + byte] << 8 * byte;
    return element;
}

static void set_element(tutti_type type, uint8_t *buffer, size_t index, uint64_t element)
{
    size_t size = tutti_type_size(type);
    for (size_t byte = 0; byte < size; byte++)
        buffer[index * size + byte] = (uint8_t)(element >> 8 * byte);
}

/* Near 1 in magnitude, so that a long fold stays finite and every step rounds. */
static uint64_t tame_element(tutti_type type)
{
    return reference_element(type, (random_bits() % 2 ? 1 : -1) * (0.5 + 1.1 * ldexp((double)random_bits(), -64)));
}

/* Any bits, or bits next to a zero, an infinity or an integer's limit: subnormals and signalling NaNs among them. */
static uint64_t wild_element(tutti_type type)
{
    uint64_t sign = 1ULL << (8 * tutti_type_size(type) - 1);
    uint64_t bits = random_bits(), nearby = bits % 5 - 2 + (bits >> 63 ? sign : 0);
    switch (random_bits() % 4) {
    case 0:
        return nearby;
    case 1:
        return nearby + (type_is_float(type) ? reference_element(type, INFINITY) : 0);
    default:
        return bits;
    }
}

static size_t random_shift(const struct trial *trial)
{
    size_t size = tutti_type_size(trial->type);
    return trial->shifted ? random_bits() % (64 / size) * size : 0;
}

static void place_sources(struct trial *trial)
{
    for (int s = 0; s < trial->source_count; s++) {
        trial->sources[s] = region_ends[s] - random_shift(trial) - trial->count * tutti_type_size(trial->type);
        trial->scales[s] = tame_element(trial->type);
    }
}

/* One element in `wild_every` is wild. */
static void fill_randomly(struct trial *trial, int wild_every)
{
    place_sources(trial);
    for (int s = 0; s < trial->source_count; s++)
        for (size_t i = 0; i < trial->count; i++)
            set_element(trial->type, trial->sources[s], i,
                        random_bits() % wild_every ? tame_element(trial->type) : wild_element(trial->type));
}

static void assert_result(const struct trial *trial, enum fold_isa isa, const uint8_t *result, const uint8_t *expected)
{
    if (memcmp(result, expected, trial->count * tutti_type_size(trial->type)) == 0)
        return;
    size_t i = 0;
    while (element_at(trial->type, result, i) == element_at(trial->type, expected, i))
        i++;
    for (int s = 0; s < trial->source_count; s++)
        print_error("source %d: %#" PRIx64 ", scale %#" PRIx64 "\n", s, element_at(trial->type, trial->sources[s], i),
                    trial->scales[s]);
    fail_msg("%s %s %s: element %zu of %zu is %#" PRIx64 ", not %#" PRIx64, fold_isa_name(isa),
             tutti_type_name(trial->type), trial->op == OP_SCALED_SUM ? "scaled sum" : tutti_op_name(trial->op), i,
             trial->count, element_at(trial->type, result, i), element_at(trial->type, expected, i));
}

static void check_isa(const struct trial *trial, enum fold_isa isa, const uint8_t *expected)
{
    size_t bytes = trial->count * tutti_type_size(trial->type);
    const void *sources[MAX_SOURCES];
    void *destinations[MAX_DESTINATIONS];
    struct fold fold = {sources,
                        trial->source_count,
                        destinations,
                        1 + trial->extra_destinations,
                        trial->op == OP_SCALED_SUM ? trial->scales : NULL,
                        bytes,
                        trial->source_count,
                        NULL};
    for (int s = 0; s < fold.source_count; s++)
        sources[s] = trial->sources[s];
    for (int d = 0; d < fold.destination_count; d++)
        destinations[d] = guarded_destination(d, bytes, random_shift(trial));
    if (trial->in_place)
        sources[trial->overwritten] = memcpy(destinations[0], trial->sources[trial->overwritten], bytes);

    uint64_t mode = FLOAT_MODE_DEFAULT ^ trial->float_mode;
    float_mode_set(mode);
    fold_select(isa, trial->type, trial->op)(&fold);
    uint64_t mode_after = float_mode_get();
    float_mode_set(FLOAT_MODE_DEFAULT);

    assert_int_equal(mode_after & ~(uint64_t)FLOAT_MODE_FLAGS, mode);
    for (int d = 0; d < fold.destination_count; d++) {
        assert_result(trial, isa, destinations[d], expected);
        assert_guards(destinations[d], bytes);
    }
}

static int reference_op(int op)
{
    return op == OP_SCALED_SUM ? SCALED_NOW : op_is_bitwise(op) ? op - TUTTI_AND + BITWISE_AND : op;
}

static void check(const struct trial *trial)
{
    static uint8_t expected[MAX_BYTES];
    for (size_t i = 0; i < trial->count; i++) {
        uint64_t elements[MAX_SOURCES];
        for (int s = 0; s < trial->source_count; s++)
            elements[s] = element_at(trial->type, trial->sources[s], i);
        set_element(
            trial->type, expected, i,
            reference_reduce(trial->type, reference_op(trial->op), elements, trial->scales, trial->source_count));
    }
    for (enum fold_isa isa = 0; isa <= fold_best_isa(); isa++)
        check_isa(trial, isa, expected);
}

static void check_every_op(struct trial *trial)
{
    for (trial->op = 0; trial->op < OP_COUNT; trial->op++)
        if (!op_is_bitwise(trial->op) || trial->type == TUTTI_UINT8)
            check(trial);
}

static void check_every_type(struct trial trial, int wild_every)
{
    for (trial.type = 0; (int)trial.type < TYPE_COUNT; trial.type++) {
        fill_randomly(&trial, wild_every);
        check_every_op(&trial);
    }
}

/* ---- Tests ---- */

/* Worked out from the formats' definitions, to hold the reference to account as well. */
static void known_answers(void **state)
{
    (void)state;
    static const struct {
        tutti_type type;
        int op, count;
        uint64_t elements[3], scales[3], result;
    } answers[] = {
        {TUTTI_FLOAT32, TUTTI_SUM, 2, {0x80000000, 0x80000000}, {0}, 0x80000000},
        {TUTTI_FLOAT32, TUTTI_SUM, 2, {0x7f800000, 0xff800000}, {0}, 0x7fffffff},
        {TUTTI_FLOAT32, TUTTI_SUM, 3, {0x4b800000, 0x3f800000, 0xcb800000}, {0}, 0}, /* (2^24 + 1) - 2^24 */
        {TUTTI_FLOAT32, TUTTI_SUM, 1, {0xff800001}, {0}, 0xff800001},
        {TUTTI_FLOAT32, TUTTI_MAX, 3, {0x7f800001, 0x80000000, 0}, {0}, 0},
        {TUTTI_FLOAT32, TUTTI_MIN, 3, {0, 0x80000000, 0xff800001}, {0}, 0x80000000},
        {TUTTI_FLOAT32, TUTTI_AVG, 3, {0x40a00000, 0, 0}, {0}, 0x3fd55555}, /* 5 * (1 / 3.0f) ends in 6 */
        {TUTTI_FLOAT32, OP_SCALED_SUM, 2, {0xbf800002, 0x3f800001}, {0x3f800000, 0x3f800001}, 0}, /* fused: 2^-46 */
        {TUTTI_FLOAT64, TUTTI_MAX, 2, {0xfff0000000000001, 0x7ff8000000000000}, {0}, 0x7fffffffffffffff},
        {TUTTI_FLOAT16, TUTTI_SUM, 2, {0x7bff, 0x4c00}, {0}, 0x7c00}, /* 65504 + 16 */
        {TUTTI_FLOAT16, TUTTI_AVG, 2, {0x7bff, 0x7bff}, {0}, 0x7bff},
        {TUTTI_BFLOAT16, TUTTI_SUM, 2, {0x4380, 0x3f80}, {0}, 0x4380},         /* 256 + 1 */
        {TUTTI_BFLOAT16, TUTTI_SUM, 3, {0x4380, 0x3f80, 0x3f80}, {0}, 0x4381}, /* 256 + 1 + 1 */
        {TUTTI_BFLOAT16, TUTTI_AVG, 2, {1, 2}, {0}, 2},
        {TUTTI_FLOAT8_E4M3, TUTTI_SUM, 2, {0xfe, 0xfe}, {0}, 0xfe},
        {TUTTI_FLOAT8_E4M3, TUTTI_PROD, 2, {0x40, 0x44}, {0}, 0x4c}, /* 2 * 3 */
        {TUTTI_FLOAT8_E4M3, TUTTI_SUM, 2, {0xff, 0x38}, {0}, 0x7f},
        {TUTTI_FLOAT8_E5M2, TUTTI_MIN, 2, {0xfc, 0x3c}, {0}, 0xfb},
        {TUTTI_FLOAT8_E4M3_FNUZ, TUTTI_PROD, 2, {0x48, 0x4c}, {0}, 0x54}, /* 2 * 3 */
        {TUTTI_FLOAT8_E4M3_FNUZ, TUTTI_SUM, 2, {0xff, 0xff}, {0}, 0xff},
        {TUTTI_FLOAT8_E4M3_FNUZ, TUTTI_PROD, 2, {0x81, 0x01}, {0}, 0},
        {TUTTI_FLOAT8_E5M2_FNUZ, TUTTI_PROD, 2, {0x44, 0x78}, {0}, 0x7c}, /* 2 * 16384 */
        {TUTTI_FLOAT8_E5M2_FNUZ, TUTTI_SUM, 2, {0x80, 0x40}, {0}, 0x80},
        {TUTTI_FLOAT8_E5M2_FNUZ, TUTTI_MIN, 2, {0x80, 0x40}, {0}, 0x40},
        {TUTTI_INT8, TUTTI_AVG, 3, {100, 100, 0}, {0}, 0xee}, /* -56 / 3 */
        {TUTTI_UINT8, TUTTI_AVG, 3, {100, 100, 0}, {0}, 66},
        {TUTTI_INT16, TUTTI_AVG, 3, {30000, 30000, 0}, {0}, 0xf8cb}, /* -5536 / 3 */
        {TUTTI_UINT16, TUTTI_AVG, 3, {30000, 30000, 0}, {0}, 20000},
        {TUTTI_INT16, TUTTI_MAX, 2, {0x8000, 0x00ff}, {0}, 0x00ff},
        {TUTTI_UINT8, TUTTI_AND, 2, {0xcc, 0xaa}, {0}, 0x88},
        {TUTTI_UINT8, TUTTI_OR, 2, {0xcc, 0xaa}, {0}, 0xee},
        {TUTTI_UINT8, TUTTI_XOR, 2, {0xcc, 0xaa}, {0}, 0x66},
    };
    for (size_t a = 0; a < sizeof answers / sizeof *answers; a++) {
        struct trial trial = {
            .type = answers[a].type, .op = answers[a].op, .source_count = answers[a].count, .count = 1};
        place_sources(&trial);
        for (int s = 0; s < trial.source_count; s++) {
            set_element(trial.type, trial.sources[s], 0, answers[a].elements[s]);
            trial.scales[s] = answers[a].scales[s];
        }
        assert_int_equal(
            reference_reduce(trial.type, reference_op(trial.op), answers[a].elements, trial.scales, trial.source_count),
            answers[a].result);
        check(&trial);
    }
}

static void every_pair_of_bytes(void **state)
{
    (void)state;
    for (tutti_type type = 0; (int)type < TYPE_COUNT; type++) {
        if (tutti_type_size(type) != 1)
            continue;
        struct trial trial = {.type = type, .source_count = 2, .count = 1 << 16};
        place_sources(&trial);
        for (size_t i = 0; i < trial.count; i++) {
            trial.sources[0][i] = (uint8_t)i;
            trial.sources[1][i] = (uint8_t)(i >> 8);
        }
        check_every_op(&trial);
    }
}

static void every_byte_averaged_over_every_count(void **state)
{
    (void)state;
    for (int count = 1; count <= MAX_SOURCES; count++) {
        struct trial trial = {.op = TUTTI_AVG, .source_count = count, .count = 256};
        place_sources(&trial);
        for (int s = 0; s < count; s++)
            for (size_t i = 0; i < trial.count; i++)
                trial.sources[s][i] = s ? 0 : (uint8_t)i;
        for (trial.type = TUTTI_INT8; trial.type <= TUTTI_UINT8; trial.type++)
            check(&trial);
    }
}

static void check_every_word(tutti_type type, uint64_t partner, int side)
{
    struct trial trial = {.type = type, .source_count = 2, .count = 1 << 16};
    place_sources(&trial);
    for (size_t i = 0; i < trial.count; i++) {
        set_element(type, trial.sources[side], i, i);
        set_element(type, trial.sources[!side], i, partner);
    }
    check_every_op(&trial);
}

static void every_16_bit_float(void **state)
{
    (void)state;
    for (tutti_type type = 0; (int)type < TYPE_COUNT; type++) {
        if (tutti_type_size(type) != 2 || !type_is_float(type))
            continue;
        uint64_t infinity = reference_element(type, INFINITY);
        uint64_t partners[] = {0x8000, 1, reference_element(type, -1.5), infinity - 1, infinity, infinity + 1};
        for (int p = 0; p < (int)(sizeof partners / sizeof *partners); p++)
            check_every_word(type, partners[p], p % 2);
    }
}

static void random_bits_and_special_values(void **state)
{
    (void)state;
    for (int sources = 1; sources <= 4; sources++)
        check_every_type((struct trial){.source_count = sources, .count = 4099}, 1);
}

static void special_scales(void **state)
{
    (void)state;
    for (tutti_type type = 0; (int)type < TYPE_COUNT; type++) {
        for (int round = 0; round < 100; round++) {
            struct trial trial = {.type = type, .op = OP_SCALED_SUM, .source_count = 1 + round % 2, .count = 67};
            fill_randomly(&trial, 4);
            for (int s = 0; s < trial.source_count; s++)
                trial.scales[s] = wild_element(type);
            check(&trial);
        }
    }
}

/* Kernels look for NaNs in a whole block at once, so a lone one must be seen in every lane. */
static void lone_nan(void **state)
{
    (void)state;
    for (tutti_type type = TUTTI_FLOAT16; type_is_float(type); type++) {
        struct trial trial = {.type = type, .op = TUTTI_SUM, .source_count = 2, .count = 64};
        for (size_t lane = 0; lane < trial.count; lane++) {
            place_sources(&trial);
            for (size_t i = 0; i < trial.count; i++) {
                set_element(type, trial.sources[0], i, tame_element(type));
                set_element(type, trial.sources[1], i,
                            i == lane ? (type < TUTTI_FLOAT8_E4M3_FNUZ ? UINT64_MAX : 0x80) : 0);
            }
            check(&trial);
        }
    }
}

static void lengths_and_alignments(void **state)
{
    (void)state;
    for (size_t count = 0; count <= 520; count++)
        if (count < 20 || (count + 1) % (count < 140 ? 16 : 128) <= 2)
            for (int shifted = 0; shifted < 2; shifted++)
                check_every_type((struct trial){.source_count = 2, .count = count, .shifted = shifted}, 16);
}

static void in_place_and_to_many(void **state)
{
    (void)state;
    for (int sources = 1; sources <= 3; sources++) {
        struct trial trial = {.source_count = sources, .extra_destinations = 2, .count = 301, .shifted = true};
        check_every_type(trial, 16);
        trial.in_place = true;
        for (trial.overwritten = 0; trial.overwritten < sources; trial.overwritten++)
            check_every_type(trial, 16);
    }
}

static void many_sources(void **state)
{
    (void)state;
    static const int counts[] = {5, 6, 7, 8, 9, 16, 33, MAX_SOURCES};
    for (size_t c = 0; c < sizeof counts / sizeof *counts; c++)
        check_every_type((struct trial){.source_count = counts[c], .count = 277, .shifted = true}, 8 * counts[c]);
}

static void unusual_float_modes(void **state)
{
    (void)state;
#ifdef __x86_64__
    /* Flush to zero, denormals are zero, both, the three other roundings, and every exception unmasked. */
    static const uint64_t modes[] = {0x8000, 0x40, 0x8040, 0x2000, 0x4000, 0x6000, 0x1f80};
#else
    /* Flush to zero, default NaN, and the three other roundings. */
    static const uint64_t modes[] = {1 << 24, 1 << 25, 1 << 22, 2 << 22, 3 << 22};
#endif
    for (size_t m = 0; m < sizeof modes / sizeof *modes; m++)
        check_every_type((struct trial){.source_count = 2, .count = 517, .float_mode = modes[m]}, 2);
}

static void best_isa_is_what_the_compiler_finds(void **state)
{
    (void)state;
    enum fold_isa expected = FOLD_PORTABLE;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
        expected = FOLD_AVX512;
    else if (__builtin_cpu_supports("avx2"))
        expected = FOLD_AVX2;
#endif
    assert_int_equal(fold_best_isa(), expected);
}

int main(void)
{
    for (enum fold_isa isa = 0; isa < FOLD_ISA_COUNT; isa++)
        print_message("%s: %s\n", fold_isa_name(isa), isa <= fold_best_isa() ? "tested" : "SKIPPED on this processor");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_answers),
        cmocka_unit_test(every_pair_of_bytes),
        cmocka_unit_test(every_byte_averaged_over_every_count),
        cmocka_unit_test(every_16_bit_float),
        cmocka_unit_test(random_bits_and_special_values),
        cmocka_unit_test(special_scales),
        cmocka_unit_test(lone_nan),
        cmocka_unit_test(lengths_and_alignments),
        cmocka_unit_test(in_place_and_to_many),
        cmocka_unit_test(many_sources),
        cmocka_unit_test(unusual_float_modes),
        cmocka_unit_test(best_isa_is_what_the_compiler_finds),
    };
    return cmocka_run_group_tests(tests, map_regions, NULL);
}
