/* All-reduce with RMSNorm, against the plain all-reduce for the residual, and against float64 for the rest. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "collectives/call.h"

enum { GUARD = 64, GUARD_BYTE = 0xa5 };
enum part { X, RESIDUAL, WEIGHT, QUANTIZED, SCALES, SUMS, PARTS };
enum quantization { NOT_QUANTIZED, BY_STATIC_SCALE, BY_TOKEN };

#define EPS 1e-5F
#define STATIC_SCALE 0.004F /* so that some values saturate */

struct norm {
    tutti_type type;
    size_t tokens, hidden;
    bool has_residual, misaligned;
    double bias;
    enum quantization quantization;
    uint64_t seed;
    size_t first_token; /* of the seed's */

    size_t at[PARTS], bytes[PARTS], end; /* in the team's memory */
};

static uint64_t element_at(const char *memory, const struct norm *norm, enum part part, size_t i)
{
    const size_t width = part == QUANTIZED ? 1 : part == SCALES ? sizeof(float) : reference_width(norm->type);
    uint64_t bits = 0;
    memcpy(&bits, memory + norm->at[part] + i * width, width);
    return bits;
}

static double value_at(const char *memory, const struct norm *norm, enum part part, size_t i)
{
    const tutti_type type = part == QUANTIZED ? TUTTI_FLOAT8_E4M3 : part == SCALES ? TUTTI_FLOAT32 : norm->type;
    return reference_float(type, element_at(memory, norm, part, i));
}

/* Rows differ in magnitude, and every seventh is zeros. */
static void write_part(struct team *team, const struct norm *norm, enum part part, uint64_t stream)
{
    const size_t width = reference_width(norm->type);
    for (size_t i = 0; i < norm->bytes[part] / width; i++) {
        const uint64_t place = i + (part == WEIGHT ? 0 : norm->first_token * norm->hidden), row = place / norm->hidden;
        const double magnitude = part == WEIGHT ? 1 : row % 7 == 6 ? 0 : ldexp(1, (int)(row % 7) * 2 - 6);
        const double value = ((double)(mix(mix(norm->seed, stream), place) % 20001) / 10000 - 1) * magnitude;
        const uint64_t bits = reference_element(norm->type, value);
        memcpy(team->image + norm->at[part] + i * width, &bits, width);
    }
}

static void prepare(struct team *team, struct norm *norm)
{
    const size_t width = reference_width(norm->type), all = norm->tokens * norm->hidden;
    const size_t bytes[PARTS] = {all * width, all * width,          norm->hidden * width,
                                 all,         4 * norm->tokens + 4, all * width};
    norm->end = 0;
    for (int part = 0; part < PARTS; part++) {
        const bool shifts = norm->misaligned && part % 3 == team->rank % 4;
        norm->at[part] = (norm->end + GUARD + 15) / 16 * 16 + shifts * (part == SCALES      ? 4
                                                                        : part == QUANTIZED ? 1
                                                                                            : width);
        norm->bytes[part] = bytes[part];
        norm->end = norm->at[part] + bytes[part];
    }
    norm->end += GUARD;
    CHECK(norm->end <= team->capacity);
    memset(team->image, GUARD_BYTE, norm->end);
    write_part(team, norm, X, team->rank);
    write_part(team, norm, RESIDUAL, RANKS_MAX + team->rank);
    write_part(team, norm, WEIGHT, 2 * RANKS_MAX + team->rank);
    memcpy(team->image + norm->at[SCALES], &(float){STATIC_SCALE}, sizeof(float));
    stream_copy(team->stream, team->memory, team->image, norm->end);
}

static tutti_status try_norm(struct team *team, const struct norm *norm)
{
    char *memory = team->memory;
    tutti_norm_options options = TUTTI_NORM_OPTIONS_INIT;
    options.weight_bias = norm->bias;
    options.quantized = norm->quantization ? memory + norm->at[QUANTIZED] : NULL;
    options.scale = norm->quantization == BY_STATIC_SCALE ? (float *)(memory + norm->at[SCALES]) : NULL;
    options.token_scales = norm->quantization == BY_TOKEN ? (float *)(memory + norm->at[SCALES]) : NULL;
    return tutti_all_reduce_rms_norm(team->comm, memory + norm->at[X],
                                     norm->has_residual ? memory + norm->at[RESIDUAL] : NULL, memory + norm->at[WEIGHT],
                                     norm->tokens, norm->hidden, norm->type, EPS,
                                     norm->bias != 0 || norm->quantization ? &options : NULL, team->stream);
}

static void issue(struct team *team, const struct norm *norm)
{
    CHECK_OK(tutti_all_reduce(team->comm, team->memory + norm->at[X], team->memory + norm->at[SUMS],
                              norm->tokens * norm->hidden, norm->type, TUTTI_SUM, team->stream));
    CHECK_OK(try_norm(team, norm));
}

/* Fetches the memory, and checks that only the outputs have changed. */
static void download(struct team *team, const struct norm *norm)
{
    stream_copy(team->stream, team->download, team->memory, norm->end);
    stream_wait(team->stream);
    const size_t written[PARTS] = {norm->bytes[X],
                                   norm->has_residual ? norm->bytes[RESIDUAL] : 0,
                                   0,
                                   norm->quantization ? norm->bytes[QUANTIZED] : 0,
                                   norm->quantization == BY_TOKEN ? 4 * norm->tokens : 0,
                                   norm->bytes[SUMS]};
    for (size_t part = 0, from = 0; part <= PARTS; part++) {
        const size_t to = part < PARTS ? norm->at[part] : norm->end;
        CHECK(memcmp(team->download + from, team->image + from, to - from) == 0);
        from = part < PARTS ? to + written[part] : to;
    }
}

static double verify_residual(struct team *team, const struct norm *norm, size_t i)
{
    if (!norm->has_residual)
        return value_at(team->download, norm, SUMS, i);
    const uint64_t terms[] = {element_at(team->download, norm, SUMS, i), element_at(team->image, norm, RESIDUAL, i)};
    CHECK_EQUAL(element_at(team->download, norm, RESIDUAL, i), reference_reduce(norm->type, TUTTI_SUM, terms, NULL, 2));
    return value_at(team->download, norm, RESIDUAL, i);
}

static void verify_quantized(struct team *team, const struct norm *norm, size_t token, double largest)
{
    const float least = 1 / (448.0F * 512);
    const float scale = norm->quantization == BY_TOKEN ? fmaxf((float)largest / 448, least) : STATIC_SCALE;
    CHECK(value_at(team->download, norm, SCALES, norm->quantization == BY_TOKEN ? token : 0) == scale);
    for (size_t i = token * norm->hidden; i < (token + 1) * norm->hidden; i++) {
        const float quotient = (float)value_at(team->download, norm, X, i) / scale;
        CHECK_EQUAL(element_at(team->download, norm, QUANTIZED, i), reference_element(TUTTI_FLOAT8_E4M3, quotient));
    }
}

/* Within half a place of the type, and what float32 may lose on the way. */
static void verify(struct team *team, const struct norm *norm)
{
    const double rounding = (norm->type == TUTTI_BFLOAT16 ? 0x1p-8 : norm->type == TUTTI_FLOAT16 ? 0x1p-11 : 0) + 4e-6;
    double *row = malloc(norm->hidden * sizeof *row);
    download(team, norm);
    for (size_t token = 0; token < norm->tokens; token++) {
        double squares = 0, largest = 0;
        for (size_t i = 0; i < norm->hidden; i++) {
            row[i] = verify_residual(team, norm, token * norm->hidden + i);
            squares += row[i] * row[i];
        }
        for (size_t i = 0; i < norm->hidden; i++) {
            const double weight = value_at(team->image, norm, WEIGHT, i) + norm->bias;
            const double expected = row[i] / sqrt(squares / (double)norm->hidden + EPS) * weight;
            const double got = value_at(team->download, norm, X, token * norm->hidden + i);
            if (!(fabs(got - expected) <= rounding * fabs(expected) + 0x1p-25))
                rank_fail("x[%zu][%zu] is %.9g, not %.9g", token, i, got, expected);
            largest = fmax(largest, fabs(got));
        }
        if (norm->quantization)
            verify_quantized(team, norm, token, largest);
    }
    free(row);
}

static void check_norm(struct team *team, struct norm *norm, const char *algorithm)
{
    rank_case("%s, %zu tokens of %zu, by %s, residual %d, misaligned %d, quantization %d", tutti_type_name(norm->type),
              norm->tokens, norm->hidden, algorithm, norm->has_residual, norm->misaligned, norm->quantization);
    CHECK_OK(tutti_comm_set_algorithm(team->comm, algorithm));
    prepare(team, norm);
    issue(team, norm);
    verify(team, norm);
}

static const tutti_type types[] = {TUTTI_BFLOAT16, TUTTI_FLOAT16, TUTTI_FLOAT32};
static const char *const variants[] = {"mesh-oneshot-packets", "mesh-twoshot-packets", "mesh-oneshot-staged",
                                       "mesh-twoshot-staged", "auto"};

static void seeded_shapes_match_the_reference(struct team *team)
{
    static const size_t usual[] = {64, 2880, 4096, 7168, 8192, 32768};
    for (int round = 0; round < 2 * LENGTH(types) * LENGTH(variants); round++) {
        struct norm norm = {.type = types[round % LENGTH(types)], .seed = round};
        norm.hidden = team_random(team, 3) ? usual[team_random(team, LENGTH(usual))] : 1 + team_random(team, 3000);
        norm.tokens = 1 + team_random(team, 1 + 15000 / norm.hidden);
        norm.has_residual = team_random(team, 4);
        norm.misaligned = !team_random(team, 3);
        norm.bias = (double)team_random(team, 2);
        norm.quantization = (enum quantization)team_random(team, 3);
        check_norm(team, &norm, variants[round % LENGTH(variants)]);
    }
}

static void a_large_call_takes_several_pieces(struct team *team)
{
    for (size_t i = 0; i < 2; i++) {
        struct norm norm = {.type = TUTTI_BFLOAT16, .tokens = 331, .hidden = i ? 2880 : 2051, .has_residual = true};
        check_norm(team, &norm, variants[2 + i]);
    }
}

static void a_row_does_not_depend_on_the_batch(struct team *team)
{
    enum { TOKENS = 5, HIDDEN = 4608 };
    static _Thread_local char batch[TOKENS][HIDDEN * sizeof(float)];
    for (int type = 0; type < LENGTH(types); type++) {
        const size_t row_bytes = HIDDEN * reference_width(types[type]);
        struct norm norm = {.type = types[type], .tokens = TOKENS, .hidden = HIDDEN, .has_residual = true};
        check_norm(team, &norm, "auto");
        for (size_t token = 0; token < TOKENS; token++)
            memcpy(batch[token], team->download + norm.at[X] + token * row_bytes, row_bytes);
        for (norm.tokens = 1; norm.first_token < TOKENS; norm.first_token++) {
            norm.misaligned = norm.first_token % 2;
            check_norm(team, &norm, variants[norm.first_token]);
            CHECK(memcmp(batch[norm.first_token], team->download + norm.at[X], row_bytes) == 0);
        }
    }
}

static void it_is_one_launch(struct team *team)
{
    for (int variant = 0; variant < LENGTH(variants); variant++) {
        struct norm norm = {.type = TUTTI_BFLOAT16, .tokens = 3, .hidden = 1024};
        const uint64_t before = team_info(team).launches;
        check_norm(team, &norm, variants[variant]);
        CHECK_EQUAL(team_info(team).launches - before, 2); /* one is the plain all-reduce */
    }
}

static void it_keeps_its_place_in_a_group(struct team *team)
{
    struct norm norm = {.type = TUTTI_FLOAT16, .tokens = 2, .hidden = 72, .has_residual = true};
    prepare(team, &norm);
    CHECK_OK(tutti_group_start());
    CHECK_OK(tutti_barrier(team->comm, team->stream));
    issue(team, &norm);
    CHECK_OK(tutti_barrier(team->comm, team->stream));
    CHECK_OK(tutti_group_end());
    verify(team, &norm);
}

static tutti_status enqueue_norm(struct team *team, const void *norm)
{
    return try_norm(team, norm);
}

static void it_is_enqueued_after_a_suspension(struct team *team)
{
    struct norm norm = {TUTTI_BFLOAT16, 3, 1024, true, .bias = 1, .quantization = BY_TOKEN};
    check_norm(team, &norm, "auto");
    norm.seed++;
    prepare(team, &norm);
    CHECK_OK(tutti_all_reduce(team->comm, team->memory + norm.at[X], team->memory + norm.at[SUMS],
                              norm.tokens * norm.hidden, norm.type, TUTTI_SUM, team->stream));
    CHECK_OK(tutti_comm_suspend(team->comm));
    CHECK_FAILS(try_norm(team, &norm), TUTTI_ERROR_USAGE, "suspended");
    CHECK_OK(tutti_comm_resume(team->comm));
    if (!team_enqueue_in_turn(team, enqueue_norm, &norm))
        CHECK_OK(try_norm(team, &norm));
    verify(team, &norm);
}

static void a_graph_replays_it_on_new_values(struct team *team)
{
    if (!backend_is_gpu())
        return test_skip("it needs a GPU");
    for (int variant = 1; variant < LENGTH(variants); variant += 2) {
        struct norm norm = {TUTTI_BFLOAT16, 9, 2048, true, .quantization = BY_TOKEN};
        check_norm(team, &norm, variants[variant]);
        graph_begin(team->stream);
        issue(team, &norm);
        void *graph = graph_end(team->stream);
        for (norm.seed = 1; norm.seed < 4; norm.seed++) {
            prepare(team, &norm);
            graph_launch(graph, team->stream);
            verify(team, &norm);
        }
        graph_destroy(graph);
    }
}

/* The two shapes have as many elements. */
static void another_shape_is_a_mismatch_and_poisons_every_output(struct team *team)
{
    for (int variant = 1; variant < LENGTH(variants); variant += 2) {
        const size_t tokens = team->rank == 2 ? 2 : 4;
        struct norm norm = {TUTTI_BFLOAT16, tokens, 1024 / tokens, true, .quantization = BY_TOKEN};
        team_reconnect(team);
        CHECK_OK(tutti_comm_set_algorithm(team->comm, variants[variant]));
        prepare(team, &norm);
        rank_barrier();
        CHECK_FAILS(team_outcome(team, try_norm(team, &norm)), TUTTI_ERROR_MISMATCH,
                    "all_reduce_rms_norm(count 1024, bfloat16, hidden 512)");
        download(team, &norm);
        for (enum part part = X; part <= SCALES; part++)
            for (size_t i = 0; part != WEIGHT && i < (part == SCALES ? tokens : 1024); i++)
                CHECK(isnan(value_at(team->download, &norm, part, i)));
    }
}

static void bad_arguments_are_named(struct team *team)
{
    char *x = team->memory, *weight = x + 4096, *other = x + 8192;
    tutti_norm_options options = TUTTI_NORM_OPTIONS_INIT;
#define REFUSES(cause, ...) \
    CHECK_FAILS(tutti_all_reduce_rms_norm(team->comm, __VA_ARGS__, &options, team->stream), TUTTI_ERROR_ARGUMENT, cause)
    REFUSES("type is int32", x, NULL, weight, 2, 8, TUTTI_INT32, EPS);
    REFUSES("hidden is 0", x, NULL, weight, 2, 0, TUTTI_FLOAT32, EPS);
    REFUSES("hidden is 32769", x, NULL, weight, 2, 32769, TUTTI_FLOAT32, EPS);
    REFUSES("tokens is", x, NULL, weight, SIZE_MAX / 4, 8, TUTTI_FLOAT32, EPS);
    REFUSES("eps is nan", x, NULL, weight, 2, 8, TUTTI_FLOAT32, NAN);
    REFUSES("x is NULL", NULL, NULL, weight, 2, 8, TUTTI_FLOAT32, EPS);
    REFUSES("weight is NULL", x, NULL, NULL, 2, 8, TUTTI_FLOAT32, EPS);
    REFUSES("residual is 0x", x, other + 2, weight, 2, 8, TUTTI_FLOAT32, EPS);
    REFUSES("x and residual overlap", x, x + 60, weight, 2, 8, TUTTI_FLOAT32, EPS);
    options.quantized = other;
    REFUSES("quantized needs either scale or token_scales", x, NULL, weight, 2, 8, TUTTI_FLOAT32, EPS);
    options.token_scales = (float *)weight;
    REFUSES("token_scales and weight overlap", x, NULL, weight, 2, 8, TUTTI_FLOAT32, EPS);
    CHECK_OK(tutti_all_reduce_rms_norm(team->comm, NULL, NULL, NULL, 0, 8, TUTTI_FLOAT32, EPS, NULL, team->stream));
    check_usable(team);
}

static void explain_prices_the_epilogue(struct team *team)
{
    tutti_choice plain = TUTTI_CHOICE_INIT, fused = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_explain(team->comm, TUTTI_ALL_REDUCE, 512 * 4096, TUTTI_BFLOAT16, TUTTI_SUM, 0, &plain));
    CHECK_OK(tutti_explain(team->comm, TUTTI_ALL_REDUCE_RMS_NORM, 512, TUTTI_BFLOAT16, TUTTI_SUM, 4096, &fused));
    CHECK(fused.microseconds > plain.microseconds);
}

const struct test norm_tests[] = {
    {TEST(seeded_shapes_match_the_reference), .ranks = {1, 2, 3, 4, 8}, .hosts = "aab"},
    {TEST(a_large_call_takes_several_pieces), .ranks = {3, 4}, .max_blocks = 1, .memory = 10 * MIB, .heavy = true},
    {TEST(a_row_does_not_depend_on_the_batch), .ranks = {2}},
    {TEST(it_is_one_launch), .ranks = {2}, .meshes = true},
    {TEST(it_keeps_its_place_in_a_group), .ranks = {2}, .hosts = "aab"},
    {TEST(it_is_enqueued_after_a_suspension), .ranks = {2}, .hosts = "aab"},
    {TEST(a_graph_replays_it_on_new_values), .ranks = {2}},
    {TEST(another_shape_is_a_mismatch_and_poisons_every_output), .ranks = {3}, .hosts = "aab"},
    {TEST(bad_arguments_are_named), .ranks = {2}},
    {TEST(explain_prices_the_epilogue), .ranks = {2}},
    {0},
};
