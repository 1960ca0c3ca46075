#include "collectives/call.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GUARD = 128, GUARD_BYTE = 0xa5, SLACK = 3 /* elements between the pieces of an all_to_all_v */ };
enum side { SEND, RECV };

/* ---- Values ---- */

/* Sources from RANKS_MAX on are the operators' results. */
static const char *columns_of(struct team *team, tutti_type type, int source)
{
    char **columns = &team->columns[type][source];
    if (*columns)
        return *columns;
    size_t width = reference_width(type);
    *columns = malloc(PERIOD * width);
    CHECK(*columns);
    uint64_t values[RANKS_MAX], scales[RANKS_MAX];
    for (int rank = 0; rank < team->size; rank++)
        scales[rank] = reference_scale(type, rank);
    for (size_t column = 0; column < PERIOD; column++) {
        for (int rank = 0; source >= RANKS_MAX && rank < team->size; rank++)
            values[rank] = reference_value(type, rank, column);
        uint64_t value = source < RANKS_MAX ? reference_value(type, source, column)
                                            : reference_reduce(type, source - RANKS_MAX, values, scales, team->size);
        memcpy(*columns + column * width, &value, width);
    }
    return *columns;
}

void write_values(struct team *team, char *to, tutti_type type, int rank, size_t column, size_t count)
{
    size_t width = reference_width(type);
    for (column %= PERIOD; count; column = 0) {
        size_t run = count < PERIOD - column ? count : PERIOD - column;
        memcpy(to, columns_of(team, type, rank) + column * width, run * width);
        to += run * width;
        count -= run;
    }
}

void write_results(struct team *team, char *to, tutti_type type, int op, size_t column, size_t count)
{
    write_values(team, to, type, RANKS_MAX + (op == SCALED_ON_DEVICE ? SCALED_NOW : op), column, count);
}

/* ---- Shapes ---- */

bool collective_reduces(tutti_collective collective)
{
    return collective == TUTTI_ALL_REDUCE || collective == TUTTI_REDUCE_SCATTER || collective == TUTTI_REDUCE;
}

bool collective_has_root(tutti_collective collective)
{
    return collective >= TUTTI_BROADCAST && collective <= TUTTI_SCATTER;
}

static bool is_spread(tutti_collective collective, enum side side)
{
    if (collective == TUTTI_ALL_TO_ALL || collective == TUTTI_ALL_TO_ALL_V)
        return true;
    if (side == SEND)
        return collective == TUTTI_REDUCE_SCATTER || collective == TUTTI_SCATTER;
    return collective == TUTTI_ALL_GATHER || collective == TUTTI_GATHER;
}

size_t collective_spread(const struct team *team, tutti_collective collective)
{
    return is_spread(collective, SEND) || is_spread(collective, RECV) ? (size_t)team->size : 1;
}

static size_t elements(const struct team *team, const struct call *call, enum side side)
{
    if (call->collective == (side == SEND ? TUTTI_RECV : TUTTI_SEND))
        return 0;
    size_t piece = call->count + (call->collective == TUTTI_ALL_TO_ALL_V ? SLACK : 0);
    return is_spread(call->collective, side) ? piece * (size_t)team->size : piece;
}

static bool is_used(const struct team *team, const struct call *call, enum side side)
{
    tutti_collective c = call->collective;
    bool root_only = side == SEND ? c == TUTTI_BROADCAST || c == TUTTI_SCATTER : c == TUTTI_REDUCE || c == TUTTI_GATHER;
    return !root_only || team->rank == call->root;
}

/* Some pairs of an all_to_all_v are empty, and some full. In place, the two directions agree. */
static size_t pair_count(const struct call *call, int from, int to)
{
    bool swap = call->in_place && from > to;
    uint64_t random = mix(call->shape, (uint64_t)(swap ? to * RANKS_MAX + from : from * RANKS_MAX + to));
    return random % 5 == 0 ? 0 : random % 5 == 1 ? call->count : random / 5 % (call->count + 1);
}

/* Its pieces lie out of rank order. */
static size_t pair_offset(const struct team *team, const struct call *call, enum side side, int rank, int peer)
{
    int place = side == SEND || call->in_place ? (rank + peer) % team->size : team->size - 1 - peer;
    return (size_t)place * (call->count + SLACK) + mix(call->shape, place + rank) % (SLACK + 1);
}

static size_t first_column(const struct team *team, const struct call *call)
{
    int receiver = call->collective == TUTTI_SEND ? call->root : call->collective == TUTTI_RECV ? team->rank : 0;
    return (call->seed * 1009 + (size_t)receiver * 97) % PERIOD;
}

/* ---- Preparing ---- */

void team_rewind(struct team *team)
{
    team->used = 0;
}

static char *place(struct team *team, const struct call *call, size_t count)
{
    size_t width = reference_width(call->type);
    uintptr_t address = ((uintptr_t)team->memory + team->used + 2 * GUARD - 1) / GUARD * GUARD;
    size_t offset = address - (uintptr_t)team->memory;
    if (call->misaligned)
        offset += mix(call->shape + offset - call->start, (uint64_t)team->rank) % (64 / width) * width;
    team->used = offset + count * width + GUARD;
    if (team->used > team->capacity)
        rank_fail("the test needs more than its %zu bytes of memory", team->capacity);
    return team->memory + offset;
}

static char *image_of(const struct team *team, const char *memory)
{
    return team->image + (memory - team->memory);
}

void call_reload(struct team *team, struct call *call, uint64_t seed)
{
    call->seed = seed;
    memset(team->image + call->start, GUARD_BYTE, call->end - call->start);
    if (is_used(team, call, SEND))
        write_values(team, image_of(team, call->send), call->type, team->rank, first_column(team, call),
                     elements(team, call, SEND));
    uint64_t scale = reference_scale(call->type, team->rank);
    if (call->scale)
        memcpy(image_of(team, call->scale), &scale, reference_width(call->type));
    stream_copy(team->stream, team->memory + call->start, team->image + call->start, call->end - call->start);
}

bool algorithm_is_plan(const char *algorithm)
{
    return strcmp(algorithm, "auto") != 0 && strncmp(algorithm, "mesh", 4) != 0;
}

void call_force(struct team *team, const char *algorithm)
{
    CHECK_OK(tutti_comm_set_algorithm(team->comm, algorithm));
    team->runs_plans = algorithm_is_plan(algorithm);
}

static void make_exact(struct call *call)
{
    const size_t width = reference_width(call->type);
    call->type = width == 1 ? TUTTI_UINT8 : width == 2 ? TUTTI_UINT16 : width == 4 ? TUTTI_UINT32 : TUTTI_UINT64;
}

void call_prepare(struct team *team, struct call *call)
{
    if (call->algorithm)
        team->runs_plans = algorithm_is_plan(call->algorithm);
    if (team->runs_plans && collective_reduces(call->collective) && reference_is_float(call->type))
        call->op = call->op % 2 ? TUTTI_MIN : TUTTI_MAX;
    else if (team->across_hosts && collective_reduces(call->collective) && reference_is_float(call->type) &&
             call->op != TUTTI_MIN && call->op != TUTTI_MAX)
        make_exact(call);
    call->shape = call->seed ? call->seed : team->next_seed++;
    call->start = team->used;
    size_t sent = elements(team, call, SEND), received = elements(team, call, RECV);
    size_t own = (size_t)team->rank * call->count * reference_width(call->type);
    if (call->in_place) {
        char *both = place(team, call, sent > received ? sent : received);
        call->send = both + (sent < received ? own : 0);
        call->recv = both + (received < sent ? own : 0);
    } else {
        call->send = place(team, call, sent);
        call->recv = place(team, call, received);
    }
    call->scale = call->op == SCALED_ON_DEVICE ? place(team, call, 1) : NULL;
    call->end = team->used;
    call_reload(team, call, call->shape);
}

/* ---- Issuing ---- */

static void describe(const struct team *team, const struct call *call)
{
    rank_case("%s %s %s, count %zu, root or peer %d, %s, algorithm %s, seed %" PRIu64
              ", send at +%d, recv at +%d; as rank %d of %d",
              tutti_collective_name(call->collective), tutti_type_name(call->type),
              collective_reduces(call->collective) ? reference_op_name(call->op) : "-", call->count, call->root,
              call->in_place ? "in place" : "out of place", call->algorithm ? call->algorithm : "unchanged", call->seed,
              (int)((uintptr_t)call->send % GUARD), (int)((uintptr_t)call->recv % GUARD), team->rank, team->size);
}

static tutti_status try_all_to_all_v(struct team *team, const struct call *call, void *stream)
{
    size_t counts[2][RANKS_MAX], offsets[2][RANKS_MAX];
    for (int peer = 0; peer < team->size; peer++) {
        counts[SEND][peer] = pair_count(call, team->rank, peer);
        counts[RECV][peer] = pair_count(call, peer, team->rank);
        offsets[SEND][peer] = pair_offset(team, call, SEND, team->rank, peer);
        offsets[RECV][peer] = pair_offset(team, call, RECV, team->rank, peer);
    }
    tutti_status status = tutti_all_to_all_v(team->comm, call->send, counts[SEND], offsets[SEND], call->recv,
                                             counts[RECV], offsets[RECV], call->type, stream);
    /* The arrays must have been read by now. */
    explicit_bzero(counts, sizeof counts);
    explicit_bzero(offsets, sizeof offsets);
    return status;
}

static tutti_status dispatch(struct team *team, const struct call *call, tutti_op op, void *stream)
{
    /* An unused buffer is NULL in half of the calls, and must stay untouched in the rest. */
    bool omit = mix(call->shape, (uint64_t)team->rank) & 1;
    char *send = omit && !is_used(team, call, SEND) ? NULL : call->send;
    char *recv = omit && !is_used(team, call, RECV) ? NULL : call->recv;
    tutti_comm *comm = team->comm;
    switch (call->collective) {
    case TUTTI_ALL_REDUCE:
        return tutti_all_reduce(comm, send, recv, call->count, call->type, op, stream);
    case TUTTI_ALL_GATHER:
        return tutti_all_gather(comm, send, recv, call->count, call->type, stream);
    case TUTTI_REDUCE_SCATTER:
        return tutti_reduce_scatter(comm, send, recv, call->count, call->type, op, stream);
    case TUTTI_BROADCAST:
        return tutti_broadcast(comm, send, recv, call->count, call->type, call->root, stream);
    case TUTTI_REDUCE:
        return tutti_reduce(comm, send, recv, call->count, call->type, op, call->root, stream);
    case TUTTI_GATHER:
        return tutti_gather(comm, send, recv, call->count, call->type, call->root, stream);
    case TUTTI_SCATTER:
        return tutti_scatter(comm, send, recv, call->count, call->type, call->root, stream);
    case TUTTI_ALL_TO_ALL:
        return tutti_all_to_all(comm, send, recv, call->count, call->type, stream);
    case TUTTI_ALL_TO_ALL_V:
        return try_all_to_all_v(team, call, stream);
    case TUTTI_ALL_REDUCE_RMS_NORM:
        rank_fail("norm.c has its own calls");
    case TUTTI_BARRIER:
        return tutti_barrier(comm, stream);
    case TUTTI_SEND:
        return tutti_send(comm, send, call->count, call->type, call->root, stream);
    case TUTTI_RECV:
        return tutti_recv(comm, recv, call->count, call->type, call->root, stream);
    default:
        break;
    }
    rank_fail("no such collective");
}

tutti_status call_try(struct team *team, const struct call *call, void *stream)
{
    describe(team, call);
    if (call->algorithm)
        CHECK_OK(tutti_comm_set_algorithm(team->comm, call->algorithm));
    if (!reference_is_scaled(call->op))
        return dispatch(team, call, reference_library_op(call->op), stream);

    tutti_op op;
    uint64_t scale = reference_scale(call->type, team->rank);
    CHECK_OK(tutti_op_create_scaled_sum(team->comm, call->scale ? call->scale : (char *)&scale, call->type,
                                        call->scale ? TUTTI_SCALE_ON_DEVICE : TUTTI_SCALE_NOW, &op));
    explicit_bzero(&scale, sizeof scale);
    tutti_status status = dispatch(team, call, op, stream);
    if (status == TUTTI_OK)
        CHECK_OK(tutti_op_destroy(team->comm, op));
    return status;
}

void call_issue(struct team *team, const struct call *call)
{
    CHECK_OK(call_try(team, call, team->stream));
}

/* ---- Verifying ---- */

/* `count` elements of the output from `at` on are those of rank `from`'s input from `source` on, or their reduction. */
struct piece {
    size_t at, count, source;
    int from;
};

static int list_pieces(const struct team *team, const struct call *call, struct piece *pieces)
{
    tutti_collective collective = call->collective;
    if (!is_used(team, call, RECV) || collective == TUTTI_SEND || collective == TUTTI_BARRIER)
        return 0;
    size_t source = is_spread(collective, SEND) ? (size_t)team->rank * call->count : 0;
    if (!is_spread(collective, RECV)) {
        pieces[0] = (struct piece){0, call->count, source, call->root};
        return 1;
    }
    for (int peer = 0; peer < team->size; peer++) {
        pieces[peer] = (struct piece){(size_t)peer * call->count, call->count, source, peer};
        if (collective == TUTTI_ALL_TO_ALL_V)
            pieces[peer] =
                (struct piece){pair_offset(team, call, RECV, team->rank, peer), pair_count(call, peer, team->rank),
                               pair_offset(team, call, SEND, peer, team->rank), peer};
    }
    return team->size;
}

/* Returns the team's memory as the host can read it. */
static const char *fetch(struct team *team, const struct call *call)
{
    describe(team, call);
    if (!backend_is_gpu())
        return team->memory;
    stream_copy(team->stream, team->download + call->start, team->memory + call->start, call->end - call->start);
    stream_wait(team->stream);
    return team->download;
}

static uint64_t element_at(const char *bytes, size_t width)
{
    uint64_t value = 0;
    memcpy(&value, bytes, width);
    return value;
}

static void report_difference(struct team *team, const struct call *call, const char *got)
{
    ptrdiff_t width = (ptrdiff_t)reference_width(call->type), recv = call->recv - team->memory;
    ptrdiff_t first = -1, last = 0, wrong = 0;
    for (ptrdiff_t at = recv - (recv - (ptrdiff_t)call->start) / width * width; at < (ptrdiff_t)call->end;
         at += width) {
        if (memcmp(got + at, team->image + at, (size_t)width) != 0) {
            first = wrong++ ? first : at;
            last = at;
        }
    }
    first = wrong ? first : (ptrdiff_t)call->start;
    bool in_send = !call->in_place && first < recv - GUARD;
    ptrdiff_t base = in_send ? call->send - team->memory : recv;

    tutti_choice choice = TUTTI_CHOICE_INIT;
    tutti_explain(team->comm, call->collective, call->count, call->type, call->op, call->root, &choice);
    const char *cause = team->comm && tutti_comm_status(team->comm) != TUTTI_OK ? tutti_last_error() : "no failure";
    rank_error("%td wrong elements from %s[%td] to [%td], of %zu; the first is 0x%" PRIx64 ", not 0x%" PRIx64
               " (guards are 0xa5..); explained as %s with %d blocks; the communicator reports: %s",
               wrong, in_send ? "send" : "recv", (first - base) / width, (last - base) / width,
               elements(team, call, in_send ? SEND : RECV), element_at(got + first, (size_t)width),
               element_at(team->image + first, (size_t)width), choice.algorithm ? choice.algorithm : "nothing",
               choice.blocks, cause);
}

static void compare(struct team *team, const struct call *call, const char *got)
{
    if (memcmp(got + call->start, team->image + call->start, call->end - call->start) != 0)
        report_difference(team, call, got);
}

void call_verify(struct team *team, const struct call *call)
{
    const char *got = fetch(team, call);
    struct piece pieces[RANKS_MAX];
    for (int i = list_pieces(team, call, pieces); i-- > 0;) {
        char *to = image_of(team, call->recv) + pieces[i].at * reference_width(call->type);
        size_t column = first_column(team, call) + pieces[i].source;
        if (collective_reduces(call->collective))
            write_results(team, to, call->type, call->op, column, pieces[i].count);
        else
            write_values(team, to, call->type, pieces[i].from, column, pieces[i].count);
    }
    compare(team, call, got);
}

void call_verify_poisoned(struct team *team, const struct call *call)
{
    const char *got = fetch(team, call);
    size_t width = reference_width(call->type);
    struct piece pieces[RANKS_MAX];
    for (int i = list_pieces(team, call, pieces); i-- > 0;) {
        if (call->in_place && !collective_reduces(call->collective) && pieces[i].from == team->rank)
            continue;
        for (size_t element = pieces[i].at; element < pieces[i].at + pieces[i].count; element++) {
            size_t at = (size_t)(call->recv - team->memory) + element * width;
            uint64_t value = element_at(got + at, width);
            value = reference_is_poison(call->type, value) ? value : UINT64_MAX;
            memcpy(team->image + at, &value, width);
        }
    }
    compare(team, call, got);
}

void call_verify_untouched(struct team *team, const struct call *call)
{
    compare(team, call, fetch(team, call));
}

/* ---- Short forms ---- */

void calls_prepare(struct team *team, struct call *calls, int count)
{
    for (int i = 0; i < count; i++)
        call_prepare(team, &calls[i]);
}

void calls_issue(struct team *team, const struct call *calls, int count)
{
    for (int i = 0; i < count; i++)
        call_issue(team, &calls[i]);
}

void calls_issue_grouped(struct team *team, const struct call *calls, int count)
{
    CHECK_OK(tutti_group_start());
    calls_issue(team, calls, count);
    CHECK_OK(tutti_group_end());
}

void calls_verify(struct team *team, const struct call *calls, int count)
{
    for (int i = 0; i < count; i++)
        call_verify(team, &calls[i]);
}

void call_check(struct team *team, struct call call)
{
    call_prepare(team, &call);
    call_issue(team, &call);
    call_verify(team, &call);
    team->used = call.start;
}

void check_usable(struct team *team)
{
    struct call call = call_all_reduce(257);
    call.seed = 12345;
    call_check(team, call);
}

struct call call_all_reduce(size_t count)
{
    return (struct call){.collective = TUTTI_ALL_REDUCE, .type = TUTTI_FLOAT32, .op = TUTTI_SUM, .count = count};
}

struct call call_send(int peer, size_t count, uint64_t seed)
{
    return (struct call){TUTTI_SEND, TUTTI_INT32, .root = peer, .count = count, .seed = seed, .misaligned = seed & 1};
}

struct call call_recv(int peer, size_t count, uint64_t seed)
{
    return (struct call){TUTTI_RECV, TUTTI_INT32, .root = peer, .count = count, .seed = seed, .misaligned = seed & 2};
}

struct call call_random(struct team *team, size_t bytes)
{
    struct call call = {.collective = (tutti_collective)team_random(team, TUTTI_BARRIER)};
    call.type = (tutti_type)team_random(team, TYPE_COUNT);
    call.op = collective_reduces(call.collective) ? (int)team_random(team, OP_COUNT) : 0;
    call.root = (int)team_random(team, (size_t)team->size);
    call.count = 1 + team_random(team, bytes / reference_width(call.type) / collective_spread(team, call.collective));
    call.in_place = team_random(team, 2);
    call.misaligned = team_random(team, 2);
    call.seed = 1 + team_random(team, 1000000);
    return call;
}
