#include "collectives/moe_model.h"

#include <math.h>
#include <string.h>

enum { GUARD = 32, GUARD_BYTE = 0x5a };

/* ---- The inputs ---- */

static uint64_t draw(const struct step *step, int stream, int rank, int token, size_t index)
{
    return mix(mix(step->seed, (uint64_t)stream << 48 | (uint64_t)rank << 32 | (uint64_t)token), index);
}

static int tokens_of(const struct step *step, int rank)
{
    const int most = step->exchange->options.max_tokens;
    const uint64_t dice = draw(step, 0, rank, 0, 0);
    return step->tokens >= 0 ? step->tokens : dice % 5 == 0 ? 0 : dice % 5 < 3 ? most : (int)(dice / 5 % most) + 1;
}

/* A token may choose an expert twice. */
static int id_of(const struct step *step, int rank, int token, int k)
{
    const struct exchange *exchange = step->exchange;
    const uint64_t dice = draw(step, 1, rank, token, k);
    if (token >= tokens_of(step, rank) || (step->routing == SPARSE && dice >> 63))
        return -1;
    if (step->routing == TO_ONE_RANK)
        return (int)(step->seed % exchange->team->size * exchange->local + dice % exchange->local);
    return (int)(dice % exchange->options.experts);
}

static int holder_of(const struct step *step, int id)
{
    return id < 0 ? -1 : id / step->exchange->local;
}

static float weight_of(const struct step *step, int rank, int token, int k)
{
    return (float)(draw(step, 2, rank, token, k) % 2001) / 1000 - 0.5F;
}

static void make_bytes(const struct step *step, int stream, int rank, int token, char *row, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        const uint64_t bits = draw(step, stream, rank, token, at);
        memcpy(row + at, &bits, bytes - at < sizeof bits ? bytes - at : sizeof bits);
    }
}

/* `part` is the rank that made the row, or by expert its choice. Magnitudes differ, so that a sum's order shows. */
static uint64_t result_of(const struct step *step, int rank, int token, int part, int column)
{
    const uint64_t dice = draw(step, 5 + part, rank, token, column);
    return reference_element(step->exchange->options.type, ldexp((double)(dice % 4097) - 2048, -4 - (int)(dice >> 61)));
}

/* ---- Memory ---- */

static char *take(struct team *team, size_t bytes, size_t offset)
{
    char *memory = team->memory + team->used + GUARD + offset;
    team->used += (bytes + offset + 3 * (size_t)GUARD) / GUARD * GUARD;
    CHECK(team->used <= team->capacity);
    return memory;
}

char *image_of(const struct team *team, const char *memory)
{
    return team->image + (memory - team->memory);
}

const void *download(struct team *team, size_t at, const void *memory, size_t bytes)
{
    CHECK(at + bytes <= team->capacity);
    if (bytes)
        stream_copy(team->stream, team->download + at, memory, bytes);
    stream_wait(team->stream);
    return team->download + at;
}

tutti_moe_options options_of(int experts, int top_k, int hidden, int max_tokens, tutti_moe_layout layout)
{
    tutti_moe_options options = TUTTI_MOE_OPTIONS_INIT;
    options.experts = experts;
    options.top_k = top_k;
    options.hidden = hidden;
    options.max_tokens = max_tokens;
    options.layout = layout;
    return options;
}

struct exchange open_exchange(struct team *team, tutti_moe_options options)
{
    const size_t width = reference_width(options.type), result_bytes = width * options.hidden;
    struct exchange exchange = {team,
                                options,
                                NULL,
                                width,
                                options.row_bytes ? (size_t)options.row_bytes : result_bytes,
                                result_bytes,
                                options.experts / team->size};
    CHECK_OK(tutti_moe_create(team->comm, &options, &exchange.moe));
    team->used = 0;
    return exchange;
}

static void place_buffers(struct step *step)
{
    const struct exchange *exchange = step->exchange;
    struct team *team = exchange->team;
    const size_t most = exchange->options.max_tokens, choices = most * exchange->options.top_k;
    const size_t odd = step->misaligned;
    step->arrays = (tutti_moe_arrays)TUTTI_MOE_ARRAYS_INIT;
    CHECK_OK(tutti_moe_query(exchange->moe, step->slot, &step->arrays));
    step->x = take(team, most * exchange->row_bytes, odd);
    step->scales = exchange->options.scale_bytes ? take(team, most * exchange->options.scale_bytes, odd) : NULL;
    step->ids = take(team, choices * sizeof(int32_t), 4 * odd);
    step->weights = take(team, choices * sizeof(float), 4 * odd);
    step->results = take(team, step->arrays.rows * exchange->result_bytes, exchange->width * odd);
    step->y = take(team, most * exchange->result_bytes, exchange->width * odd);
}

/* ---- Dispatch ---- */

void write_inputs(const struct step *step)
{
    const struct exchange *exchange = step->exchange;
    struct team *team = exchange->team;
    const int top_k = exchange->options.top_k;
    const size_t scale_bytes = exchange->options.scale_bytes;
    stream_wait(team->stream);
    for (int token = 0; token < tokens_of(step, team->rank); token++) {
        make_bytes(step, 3, team->rank, token, image_of(team, step->x) + token * exchange->row_bytes,
                   exchange->row_bytes);
        if (scale_bytes)
            make_bytes(step, 4, team->rank, token, image_of(team, step->scales) + token * scale_bytes, scale_bytes);
        for (int k = 0; k < top_k; k++) {
            ((int32_t *)image_of(team, step->ids))[token * top_k + k] = id_of(step, team->rank, token, k);
            ((float *)image_of(team, step->weights))[token * top_k + k] = weight_of(step, team->rank, token, k);
        }
    }
    stream_copy(team->stream, step->x, image_of(team, step->x), step->results - step->x);
    stream_fill(team->stream, step->y - GUARD, GUARD_BYTE,
                exchange->options.max_tokens * exchange->result_bytes + 2 * (size_t)GUARD);
}

tutti_status dispatch(const struct step *step)
{
    const struct team *team = step->exchange->team;
    return tutti_moe_dispatch(step->exchange->moe, step->slot, step->x, step->scales, (int32_t *)step->ids,
                              (float *)step->weights, tokens_of(step, team->rank), team->stream);
}

/* What a rank should have received, and the experts' results for it. */
struct received {
    const char *tokens, *scales;
    const int32_t *ids;
    const float *weights;
    char *results;
};

static void check_row(const struct step *step, const struct received *got, size_t row, int source, int token, int part)
{
    const struct exchange *exchange = step->exchange;
    const size_t scale_bytes = exchange->options.scale_bytes;
    char expected[exchange->row_bytes + scale_bytes];
    make_bytes(step, 3, source, token, expected, exchange->row_bytes);
    CHECK(!got->tokens || memcmp(got->tokens + row * exchange->row_bytes, expected, exchange->row_bytes) == 0);
    make_bytes(step, 4, source, token, expected, scale_bytes);
    CHECK(!got->tokens || memcmp(got->scales + row * scale_bytes, expected, scale_bytes) == 0);
    for (int column = 0; column < exchange->options.hidden; column++) {
        const uint64_t element = result_of(step, source, token, part, column);
        memcpy(got->results + row * exchange->result_bytes + column * exchange->width, &element, exchange->width);
    }
}

static void check_choice(const struct received *got, size_t index, int id, float weight)
{
    CHECK(!got->tokens || (got->ids[index] == id && got->weights[index] == weight));
}

static void walk_by_rank(const struct step *step, const struct received *got)
{
    const struct team *team = step->exchange->team;
    const int most = step->exchange->options.max_tokens, top_k = step->exchange->options.top_k;
    CHECK_EQUAL(step->arrays.rows, team->size * most);
    for (int row = 0; row < team->size * most; row++) {
        bool taken = false;
        for (int k = 0; k < top_k; k++) {
            const int id = id_of(step, row / most, row % most, k);
            const bool ours = holder_of(step, id) == team->rank;
            check_choice(got, (size_t)row * top_k + k, ours ? id : -1,
                         ours ? weight_of(step, row / most, row % most, k) : 0);
            taken |= ours;
        }
        if (taken)
            check_row(step, got, row, row / most, row % most, team->rank);
    }
}

static void walk_by_expert(const struct step *step, const struct received *got, const int32_t *counts,
                           const int32_t *offsets)
{
    const struct exchange *exchange = step->exchange;
    const int most = exchange->options.max_tokens, top_k = exchange->options.top_k;
    size_t row = 0;
    for (int expert = 0; expert < exchange->local; expert++) {
        const int id = exchange->team->rank * exchange->local + expert;
        const size_t first = row;
        for (int i = 0; i < exchange->team->size * most * top_k; i++) {
            const int source = i / top_k / most, token = i / top_k % most;
            if (id_of(step, source, token, i % top_k) != id)
                continue;
            check_choice(got, row, id, weight_of(step, source, token, i % top_k));
            check_row(step, got, row++, source, token, i % top_k);
        }
        CHECK(!got->tokens || ((size_t)offsets[expert] == first && (size_t)counts[expert] == row - first));
        while (exchange->options.alignment && row % exchange->options.alignment)
            check_choice(got, row++, -1, 0);
    }
    CHECK(row <= step->arrays.rows && (!got->tokens || (size_t)offsets[exchange->local] == row));
    while (row < step->arrays.rows)
        check_choice(got, row++, -1, 0);
}

static char *results_of(const struct step *step)
{
    const bool fits = step->exchange->row_bytes == step->exchange->result_bytes;
    return step->place == IN_OWN_MEMORY       ? step->results
           : step->place == IN_TOKENS && fits ? step->arrays.tokens
                                              : step->arrays.results;
}

void run_experts(const struct step *step, bool checks)
{
    const struct exchange *exchange = step->exchange;
    const tutti_moe_arrays *arrays = &step->arrays;
    struct team *team = exchange->team;
    const bool by_expert = exchange->options.layout == TUTTI_MOE_BY_EXPERT;
    const size_t words = arrays->rows * (by_expert ? 1 : exchange->options.top_k) * sizeof(int32_t);
    const size_t groups = by_expert ? (exchange->local + 1) * sizeof(int32_t) : 0, at = 2 * (words + groups);
    const size_t tokens = arrays->rows * exchange->row_bytes, results = arrays->rows * exchange->result_bytes;
    const struct received got = {
        checks ? download(team, at, arrays->tokens, tokens) : NULL,
        download(team, at + tokens, arrays->scales, arrays->rows * exchange->options.scale_bytes),
        download(team, 0, arrays->expert_ids, words), download(team, words, arrays->weights, words),
        image_of(team, step->results)};
    memset(got.results, 0xff, results);
    if (by_expert)
        walk_by_expert(step, &got, download(team, 2 * words, arrays->counts, groups - sizeof(int32_t)),
                       download(team, 2 * words + groups, arrays->offsets, groups));
    else
        walk_by_rank(step, &got);
    stream_copy(team->stream, results_of(step), got.results, results);
    stream_fill(team->stream, arrays->expert_ids, 0xff, words); /* they are the user's to change */
}

/* ---- Combine ---- */

tutti_status combine(const struct step *step)
{
    const struct team *team = step->exchange->team;
    return tutti_moe_combine(step->exchange->moe, step->slot, results_of(step), step->y, tokens_of(step, team->rank),
                             step->weighted ? TUTTI_MOE_WEIGHTED : 0, team->stream);
}

/* A row of a token's sum. The factor is in float64, and as float32 would have it. */
struct term {
    int part;
    double factor, magnitude;
    float single;
};

static int list_terms(const struct step *step, int token, struct term *terms)
{
    const struct exchange *exchange = step->exchange;
    const bool by_expert = exchange->options.layout == TUTTI_MOE_BY_EXPERT;
    int count = 0;
    for (int holder = 0; holder < exchange->team->size; holder++) {
        for (int k = 0, first = count; k < exchange->options.top_k; k++) {
            if (holder_of(step, id_of(step, exchange->team->rank, token, k)) != holder)
                continue;
            const float weight = step->weighted ? weight_of(step, exchange->team->rank, token, k) : 1;
            if (by_expert || count == first)
                terms[count++] = (struct term){by_expert ? k : holder, weight, fabsf(weight), weight};
            else if (step->weighted)
                terms[count - 1] =
                    (struct term){holder, terms[count - 1].factor + weight, terms[count - 1].magnitude + fabsf(weight),
                                  terms[count - 1].single + weight};
        }
    }
    return count;
}

/* In one domain the bits are those of float32 in rank order. Across hosts each one's sum may be rounded too. */
static void check_sum(const struct step *step, int token, const char *row)
{
    const struct exchange *exchange = step->exchange;
    const struct team *team = exchange->team;
    const tutti_type type = exchange->options.type;
    const double rounding = type == TUTTI_FLOAT32 ? 0x1p-24 : type == TUTTI_FLOAT16 ? 0x1p-11 : 0x1p-8;
    struct term terms[MOST_CHOICES];
    const int count = list_terms(step, token, terms);
    for (int column = 0; column < exchange->options.hidden; column++) {
        double sum = 0, magnitude = 0;
        float single = count ? -0.0F : 0;
        for (int i = 0; i < count; i++) {
            const double value = reference_float(type, result_of(step, team->rank, token, terms[i].part, column));
            const volatile float product = (float)value * terms[i].single;
            single += product;
            sum += value * terms[i].factor;
            magnitude += fabs(value) * terms[i].magnitude;
        }
        uint64_t bits = 0;
        memcpy(&bits, row + column * exchange->width, exchange->width);
        const double found = reference_float(type, bits);
        const double tolerance = 1.01 * rounding * (fabs(sum) + (team->across_hosts ? magnitude : 0)) +
                                 0x1p-23 * (exchange->options.top_k + 1) * (magnitude + 1);
        if (!(fabs(found - sum) <= tolerance) || (!team->across_hosts && bits != reference_element(type, single)))
            rank_fail("y[%d][%d] is %.9g, not %.9g (%.9g in float32)", token, column, found, sum, single);
    }
}

void check_y(const struct step *step)
{
    const struct exchange *exchange = step->exchange;
    const int tokens = tokens_of(step, exchange->team->rank);
    const size_t bytes = tokens * exchange->result_bytes;
    const char *y = (const char *)download(exchange->team, 0, step->y - GUARD, bytes + 2 * (size_t)GUARD) + GUARD;
    for (int i = 0; i < GUARD; i++)
        CHECK(y[-1 - i] == GUARD_BYTE && y[bytes + i] == GUARD_BYTE);
    for (int token = 0; token < tokens; token++)
        check_sum(step, token, y + token * exchange->result_bytes);
}

void finish(const struct step *step)
{
    run_experts(step, true);
    CHECK_OK(combine(step));
    stream_fill(step->exchange->team->stream, results_of(step), 0xff, step->arrays.rows * step->exchange->result_bytes);
    check_y(step);
}

struct step prepare(struct step step)
{
    place_buffers(&step);
    write_inputs(&step);
    return step;
}

struct step random_step(const struct exchange *exchange, int slot)
{
    struct team *team = exchange->team;
    const uint64_t seed = team_random(team, SIZE_MAX), own = mix(seed, team->rank);
    return prepare((struct step){exchange, slot, seed, seed / 7 % ROUTINGS, -1, own % PLACES, seed >> 40 & 1,
                                 .misaligned = own >> 62 == 0});
}
