/* MoE dispatch and combine. Every input is a function of a seed, so each rank knows what all the others give. */
#include <math.h>
#include <signal.h>
#include <string.h>

#include "collectives/team.h"

enum routing { EVEN, SPARSE, TO_ONE_RANK, ROUTINGS };
enum place { IN_OWN_MEMORY, IN_RESULTS, IN_TOKENS, PLACES };
enum { GUARD = 32, GUARD_BYTE = 0x5a, MOST_CHOICES = 64 };

struct exchange {
    struct team *team;
    tutti_moe_options options;
    tutti_moe *moe;
    size_t width, row_bytes, result_bytes;
    int local; /* experts */
};

/* One dispatch and its combine. */
struct step {
    const struct exchange *exchange;
    int slot;
    uint64_t seed;
    enum routing routing;
    int tokens; /* of every rank, or -1 for numbers that differ */
    enum place place;
    bool weighted, misaligned;

    tutti_moe_arrays arrays;
    char *x, *scales, *ids, *weights, *results, *y;
};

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

static char *image_of(const struct team *team, const char *memory)
{
    return team->image + (memory - team->memory);
}

/* What is at that address of the device. It lasts until the next call with the same `at`. */
static const void *download(struct team *team, size_t at, const void *memory, size_t bytes)
{
    CHECK(at + bytes <= team->capacity);
    if (bytes)
        stream_copy(team->stream, team->download + at, memory, bytes);
    stream_wait(team->stream);
    return team->download + at;
}

static tutti_moe_options options_of(int experts, int top_k, int hidden, int max_tokens, tutti_moe_layout layout)
{
    tutti_moe_options options = TUTTI_MOE_OPTIONS_INIT;
    options.experts = experts;
    options.top_k = top_k;
    options.hidden = hidden;
    options.max_tokens = max_tokens;
    options.layout = layout;
    return options;
}

static struct exchange open_exchange(struct team *team, tutti_moe_options options)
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

static void write_inputs(const struct step *step)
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

static tutti_status dispatch(const struct step *step)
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

/* Writes the experts' results, with NaN in the empty rows; and first, if it `checks`, checks what they were given. */
static void run_experts(const struct step *step, bool checks)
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

static tutti_status combine(const struct step *step)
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

static void check_y(const struct step *step)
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

/* The slot is the user's again as soon as the combine has ended. */
static void finish(const struct step *step)
{
    run_experts(step, true);
    CHECK_OK(combine(step));
    stream_fill(step->exchange->team->stream, results_of(step), 0xff, step->arrays.rows * step->exchange->result_bytes);
    check_y(step);
}

static struct step prepare(struct step step)
{
    place_buffers(&step);
    write_inputs(&step);
    return step;
}

/* Ranks may differ in where their results are, and in their alignment. */
static struct step random_step(const struct exchange *exchange, int slot)
{
    struct team *team = exchange->team;
    const uint64_t seed = team_random(team, SIZE_MAX), own = mix(seed, team->rank);
    return prepare((struct step){exchange, slot, seed, seed / 7 % ROUTINGS, -1, own % PLACES, seed >> 40 & 1,
                                 .misaligned = own >> 62 == 0});
}

static void check_exchange(struct team *team, tutti_moe_options options, int steps)
{
    const struct exchange exchange = open_exchange(team, options);
    for (int i = 0; i < steps; i++) {
        rank_case("%d experts, top %d, hidden %d, %d tokens, %s, layout %d, step %d", options.experts, options.top_k,
                  options.hidden, options.max_tokens, tutti_type_name(options.type), options.layout, i);
        team->used = 0;
        const struct step step = random_step(&exchange, 0);
        CHECK_OK(dispatch(&step));
        finish(&step);
    }
    CHECK_OK(tutti_comm_status(team->comm));
    CHECK_OK(tutti_moe_destroy(exchange.moe));
}

/* ---- Results ---- */

#define PICK(team, ...) ((const int[]){__VA_ARGS__})[team_random(team, LENGTH(((const int[]){__VA_ARGS__})))]

static void seeded_shapes_and_routings(struct team *team)
{
    for (int i = 0; i < 6; i++) {
        tutti_moe_options options = options_of(team->size, 1, 1, 1, i % 2);
        options.experts *= PICK(team, 1, 3, 8);
        options.top_k = PICK(team, 1, 2, 4, 8, 11);
        options.hidden = PICK(team, 1, 8, 37, 64);
        options.max_tokens = PICK(team, 1, 2, 5, 13);
        options.type = (const tutti_type[]){TUTTI_BFLOAT16, TUTTI_FLOAT16, TUTTI_FLOAT32}[i % 3];
        options.row_bytes = PICK(team, 0, 0, 19, 48);
        options.scale_bytes = PICK(team, 0, 4, 32);
        options.alignment = i % 2 ? PICK(team, 0, 4, 16) : 0;
        check_exchange(team, options, 3);
    }
}

/* Teams share the rows of the first, and take several tiles of the others. */
static void few_wide_tokens_and_many_narrow(struct team *team)
{
    for (int layout = 0; layout < 2; layout++) {
        check_exchange(team, options_of(2 * team->size, 8, 1432 + layout, 2, layout), 2);
        check_exchange(team, options_of(2 * team->size, 2, 8, 300, layout), 2);
        check_exchange(team, options_of(team->size, MOST_CHOICES, 8, 35, layout), 1);
    }
}

static void two_exchanges_are_in_flight(struct team *team)
{
    for (int layout = 0; layout < 2; layout++) {
        const struct exchange exchange = open_exchange(team, options_of(2 * team->size, 3, 16, 7, layout));
        const struct step first = random_step(&exchange, 0), second = random_step(&exchange, 1);
        CHECK_OK(tutti_group_start());
        CHECK_OK(dispatch(&first));
        CHECK_OK(tutti_barrier(team->comm, team->stream));
        CHECK_OK(dispatch(&second));
        CHECK_OK(tutti_group_end());
        finish(&second);
        finish(&first);

        /* A dispatch may have several combines. */
        struct step again = first;
        again.weighted = !first.weighted;
        run_experts(&again, false);
        CHECK_OK(combine(&again));
        check_y(&again);
        CHECK_OK(tutti_moe_destroy(exchange.moe));
    }
}

static void check_poisoned(struct team *team, const void *memory, size_t bytes)
{
    const unsigned char *found = download(team, 0, memory, bytes);
    for (size_t at = 0; at < bytes; at++)
        CHECK_EQUAL(found[at], 0xff);
}

static void a_graph_replays_with_other_routing(struct team *team)
{
    for (int layout = 0; layout < 2; layout++) {
        const struct exchange exchange = open_exchange(team, options_of(4 * team->size, 4, 520, 9, layout));
        struct step step = prepare((struct step){&exchange, .tokens = 6, .weighted = true});
        graph_begin(team->stream);
        CHECK_OK(dispatch(&step));
        CHECK_OK(combine(&step));
        void *graph = graph_end(team->stream);
        const struct step eager = random_step(&exchange, 0);
        for (; step.seed < 4; step.seed++) {
            step.routing = step.seed % ROUTINGS;
            write_inputs(&step);
            run_experts(&step, false);
            graph_launch(graph, team->stream);
            check_y(&step);
            run_experts(&step, true);
            CHECK_OK(dispatch(&eager));
            finish(&eager);
        }
        if (layout == TUTTI_MOE_BY_EXPERT) {
            CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
            graph_launch(graph, team->stream);
            check_poisoned(team, step.y, step.tokens * exchange.result_bytes);
        }
        graph_destroy(graph);
        CHECK_OK(tutti_moe_destroy(exchange.moe));
    }
}

/* ---- Faults ---- */

#define CHECK_REFUSED(call, part) CHECK_FAILS(call, TUTTI_ERROR_ARGUMENT, part)
#define CHECK_OPTION_REFUSED(field, value) \
    options = good;                        \
    options.field = value;                 \
    CHECK_REFUSED(tutti_moe_create(team->comm, &options, &moe), #field " is")

static void bad_arguments_are_named(struct team *team)
{
    const tutti_moe_options good = options_of(4, 2, 8, 3, TUTTI_MOE_BY_EXPERT);
    tutti_moe_options options;
    tutti_moe *moe;
    CHECK_OPTION_REFUSED(experts, 5);
    CHECK_OPTION_REFUSED(experts, 4096);
    CHECK_OPTION_REFUSED(top_k, 0);
    CHECK_OPTION_REFUSED(hidden, -1);
    CHECK_OPTION_REFUSED(max_tokens, 1 << 27);
    CHECK_OPTION_REFUSED(type, TUTTI_INT32);
    CHECK_OPTION_REFUSED(alignment, 3);
    CHECK_OPTION_REFUSED(slots, 0);
    options = good;
    options.top_k += team->rank;
    CHECK_FAILS(tutti_moe_create(team->comm, &options, &moe), TUTTI_ERROR_MISMATCH, "top_k 3");

    const struct exchange exchange = open_exchange(team, good);
    const struct step step = random_step(&exchange, 0);
    const int32_t *ids = (int32_t *)step.ids;
    char *inside = step.arrays.results;
    moe = exchange.moe;
    CHECK_REFUSED(tutti_moe_dispatch(moe, 2, step.x, NULL, ids, NULL, 1, NULL), "slot is 2");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, step.x, NULL, ids, NULL, 4, NULL), "max_tokens");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, NULL, NULL, ids, NULL, 1, NULL), "x is NULL");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, step.x, NULL, NULL, NULL, 1, NULL), "expert_ids is NULL");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, step.x, step.x, ids, NULL, 1, NULL), "scales is given");
    CHECK_REFUSED(tutti_moe_dispatch(moe, 0, step.arrays.tokens, NULL, ids, NULL, 1, NULL), "x overlaps");
    CHECK_REFUSED(tutti_moe_combine(moe, 0, inside + 16, step.y, 1, 0, NULL), "results overlaps");
    CHECK_REFUSED(tutti_moe_combine(moe, 0, inside, step.y + 1, 1, 0, NULL), "y is");
    CHECK_REFUSED(tutti_moe_combine(moe, 0, inside, step.y, 1, 2, NULL), "flags is 2");
    CHECK_OK(dispatch(&step));
    finish(&step);

    tutti_choice choice = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_explain(team->comm, TUTTI_MOE_COMBINE, 1000, TUTTI_BFLOAT16, TUTTI_SUM, 0, &choice));
    CHECK(strcmp(choice.algorithm, "moe") == 0 && choice.microseconds > 0 && choice.blocks > 0);
    CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    CHECK_FAILS(dispatch(&step), TUTTI_ERROR_ABORTED, "destroyed");
    CHECK_OK(tutti_moe_destroy(moe));
}

enum fault { BAD_ID, OTHER_SLOT, OTHER_WEIGHTING, OTHER_TOKENS, ABORT, DEATH_BEFORE_DISPATCH, DEATH_BEFORE_COMBINE };

static void check_failed(const struct step *step, bool combines, tutti_status status, const char *part)
{
    struct team *team = step->exchange->team;
    const tutti_status returned = combines ? combine(step) : dispatch(step);
    CHECK_FAILS(team_outcome(team, returned), status, part);
    if (combines) {
        check_poisoned(team, step->y, step->tokens * step->exchange->result_bytes);
    } else {
        check_poisoned(team, step->arrays.tokens, step->arrays.rows * step->exchange->row_bytes);
        check_poisoned(team, step->arrays.expert_ids, step->arrays.rows * sizeof(int32_t));
    }
}

/* Rank 1 is at fault. */
static void check_fault(struct team *team, enum fault fault, tutti_moe_layout layout)
{
    rank_case("fault %d in layout %d", fault, layout);
    team_reconnect(team);
    const struct exchange exchange = open_exchange(team, options_of(2 * team->size, 2, 24, 5, layout));
    const bool errs = team->rank == 1;
    struct step step = prepare((struct step){&exchange, fault == OTHER_SLOT && errs, .tokens = 4});
    if (fault == BAD_ID && errs) {
        ((int32_t *)image_of(team, step.ids))[7] = layout ? -2 : exchange.options.experts;
        stream_copy(team->stream, step.ids, image_of(team, step.ids), 8 * sizeof(int32_t));
        check_failed(&step, false, TUTTI_ERROR_USAGE, "expert_ids for token 3");
    } else if (fault == OTHER_SLOT) {
        check_failed(&step, false, TUTTI_ERROR_MISMATCH, "slot 1");
    } else if (fault != DEATH_BEFORE_DISPATCH) {
        const tutti_status status = team_outcome(team, dispatch(&step));
        CHECK(status == TUTTI_OK || (fault == BAD_ID && status == TUTTI_ERROR_PEER));
    }
    stream_wait(team->stream);
    rank_barrier();
    step.weighted = fault == OTHER_WEIGHTING && errs;
    step.tokens -= fault == OTHER_TOKENS && errs;
    if (fault >= DEATH_BEFORE_DISPATCH && errs)
        rank_die(SIGKILL);
    if (fault == ABORT && errs)
        CHECK_OK(tutti_comm_abort(team_swap(team, NULL)));
    else if (fault == OTHER_WEIGHTING)
        check_failed(&step, true, TUTTI_ERROR_MISMATCH, "scaled sum");
    else if (fault == OTHER_TOKENS && errs)
        check_failed(&step, true, TUTTI_ERROR_USAGE, "dispatch had 4");
    else if (fault == BAD_ID && !errs)
        CHECK_FAILS(team_outcome(team, combine(&step)), TUTTI_ERROR_PEER, "rank 1");
    else if (fault >= OTHER_TOKENS)
        check_failed(&step, fault != DEATH_BEFORE_DISPATCH, TUTTI_ERROR_PEER, "rank 1");
    CHECK_OK(tutti_moe_destroy(exchange.moe));
}

static void faults_name_their_rank_and_poison(struct team *team)
{
    for (enum fault fault = BAD_ID; fault <= ABORT; fault++)
        check_fault(team, fault, fault % 2);
    check_fault(team, BAD_ID, TUTTI_MOE_BY_EXPERT);
    check_fault(team, team->across_hosts ? DEATH_BEFORE_DISPATCH : DEATH_BEFORE_COMBINE, TUTTI_MOE_BY_RANK);
}

const struct test moe_tests[] = {
    {TEST(seeded_shapes_and_routings), .ranks = {1, 2, 8}, .hosts = "ababa"},
    {TEST(seeded_shapes_and_routings), .ranks = {3}, .hosts = "abbbc", .min_blocks = 3},
    {TEST(few_wide_tokens_and_many_narrow), .ranks = {2}, .hosts = "aab", .min_blocks = 4},
    {TEST(few_wide_tokens_and_many_narrow), .hosts = "ab", .max_blocks = 1},
    {TEST(two_exchanges_are_in_flight), .ranks = {3}, .hosts = "aabb"},
    {TEST(two_exchanges_are_in_flight), .ranks = {3}, .per_process = 3, .min_blocks = 2},
    {TEST(a_graph_replays_with_other_routing), .ranks = {3}, .hosts = "aab", .max_blocks = 4,
     .only = TUTTI_BACKEND_CUDA},
    {TEST(bad_arguments_are_named), .ranks = {2}},
    {TEST(faults_name_their_rank_and_poison), .ranks = {3}, .hosts = "aab", .no_comm = true, .deaths = true},
    {0},
};
