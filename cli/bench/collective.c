#include "bench/collective.h"

#include <string.h>
#include <strings.h>

#include "cli.h"
#include "text.h"

static const struct collective collectives[] = {
    {"all_reduce", TUTTI_ALL_REDUCE, REDUCES},
    {"all_gather", TUTTI_ALL_GATHER, WIDE_RECV},
    {"reduce_scatter", TUTTI_REDUCE_SCATTER, WIDE_SEND | REDUCES},
    {"broadcast", TUTTI_BROADCAST, FROM_ROOT},
    {"reduce", TUTTI_REDUCE, REDUCES | TO_ROOT},
    {"gather", TUTTI_GATHER, WIDE_RECV | TO_ROOT},
    {"scatter", TUTTI_SCATTER, WIDE_SEND | FROM_ROOT},
    {"alltoall", TUTTI_ALL_TO_ALL, WIDE_SEND | WIDE_RECV},
    {"alltoallv", TUTTI_ALL_TO_ALL_V, WIDE_SEND | WIDE_RECV},
    {"sendrecv", TUTTI_SEND, 0},
    {"hypercube", TUTTI_SEND, WIDE_RECV | HYPERCUBE},
    {"moe", TUTTI_MOE_DISPATCH, ROUND_TRIP | IN_TOKENS},
    {"all_reduce_rms_norm", TUTTI_ALL_REDUCE_RMS_NORM, REDUCES | NORMALIZES | IN_TOKENS},
};

static bool spells(const char *text, const char *name)
{
    size_t length = strlen(name);
    return strncasecmp(text, name, length) == 0 && (!text[length] || strcasecmp(text + length, "_perf") == 0);
}

const struct collective *collective_find(const char *name)
{
    struct string accepted = {""};
    for (int i = 0; i < LENGTH(collectives); i++) {
        const struct collective *collective = &collectives[i];
        if (spells(name, collective->name) || spells(name, tutti_collective_name(collective->kind)) ||
            (collective->kind == TUTTI_SEND && spells(name, tutti_collective_name(TUTTI_RECV))))
            return collective;
        list_add(&accepted, collective->name);
    }
    cli_die(EXIT_USAGE, "cannot time '%s'; the collectives are %s", name, accepted.text);
}

/* nccl-tests keeps each rank's part a multiple of 16 bytes. */
static size_t round_part(const struct problem *problem, size_t count)
{
    return count - count % (16 / tutti_type_size(problem->type));
}

static size_t make_odd(size_t count, bool wanted)
{
    return count - (wanted && count && count % 2 == 0);
}

void problem_set_size(struct problem *problem, size_t bytes, bool odd)
{
    problem->count = problem->span = make_odd(bytes / tutti_type_size(problem->type), odd);
    if (problem_has(problem, IN_TOKENS))
        problem->count = problem->span = bytes / tutti_type_size(problem->type) / problem->row * problem->row;
    if (problem_has(problem, WIDE_SEND | WIDE_RECV)) {
        problem->count =
            make_odd(round_part(problem, bytes / tutti_type_size(problem->type) / (size_t)problem->ranks), odd);
        problem->span = 0;
        for (int to = 0; to < problem->ranks; to++)
            problem->span += problem_share(problem, 0, to);
    }
}

/* Uneven shares have the weights 0 to ranks - 1, so every rank sends and receives the same total. They grow with the
 * distance, as in nccl-tests; but in place, two ranks must trade equal shares. */
size_t problem_share(const struct problem *problem, int from, int to)
{
    int ranks = problem->ranks;
    if (problem->collective->kind != TUTTI_ALL_TO_ALL_V || ranks == 1)
        return problem->count;
    int weight = (problem->in_place ? to + from : to - from + ranks) % ranks;
    const double even = (double)problem->count, weighted = 2 * even * weight / (ranks - 1);
    return round_part(problem, (size_t)((1 - problem->spread) * even + problem->spread * weighted));
}

size_t problem_input_at(const struct problem *problem, int rank)
{
    bool inside = problem->in_place && problem_has(problem, WIDE_RECV) && !problem_has(problem, WIDE_SEND);
    return inside ? (size_t)rank * problem->count : 0;
}

size_t problem_output_at(const struct problem *problem, int rank)
{
    bool inside = problem->in_place && problem_has(problem, WIDE_SEND) && !problem_has(problem, WIDE_RECV);
    return inside ? (size_t)rank * problem->count : 0;
}

size_t problem_input_count(const struct problem *problem)
{
    return problem_has(problem, WIDE_SEND) ? problem->span : problem->count;
}

static struct piece piece_from(const struct problem *problem, int source, int rank)
{
    struct piece piece = {problem_share(problem, source, rank), source, 0};
    if (problem_has(problem, WIDE_SEND))
        for (int before = 0; before < rank; before++)
            piece.source_at += problem_share(problem, source, before);
    return piece;
}

int problem_output(const struct problem *problem, int rank, struct piece *pieces)
{
    if (problem_has(problem, TO_ROOT) && rank != problem->root)
        return 0;
    if (problem_has(problem, WIDE_RECV)) {
        for (int source = 0; source < problem->ranks; source++)
            pieces[source] = piece_from(problem, source, rank);
        return problem->ranks;
    }
    int source = problem_has(problem, REDUCES)      ? ALL_RANKS
                 : problem_has(problem, FROM_ROOT)  ? problem->root
                 : problem_has(problem, ROUND_TRIP) ? rank
                                                    : (rank + problem->ranks - 1) % problem->ranks;
    pieces[0] = piece_from(problem, source, rank);
    return 1;
}

double problem_algorithm_bytes(const struct problem *problem)
{
    size_t count = problem_has(problem, HYPERCUBE) ? problem->span - problem->count : problem->span;
    return (double)(count * tutti_type_size(problem->type));
}

double problem_bus_bytes(const struct problem *problem)
{
    double bytes = problem_algorithm_bytes(problem), remote = (problem->ranks - 1.0) / problem->ranks;
    if (problem->collective->kind == TUTTI_ALL_REDUCE || problem_has(problem, NORMALIZES))
        return 2 * remote * bytes;
    return problem_has(problem, WIDE_SEND | WIDE_RECV) && !problem_has(problem, HYPERCUBE) ? remote * bytes : bytes;
}
