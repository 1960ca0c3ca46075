/* The benchmark's expected values must suit any library that is right, and none that drops a rank. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "bench/pattern.h"
#include "collectives/reference_arithmetic.h"

enum { COUNT = 500, MAX_RANKS = 9, SERIAL = 5, NOBODY = -1 };

static const struct shim cpu = {.backend = TUTTI_BACKEND_CPU};

struct job {
    struct problem problem;
    size_t size;
    struct pattern *patterns[MAX_RANKS];
    uint64_t scales[MAX_RANKS];
    char inputs[MAX_RANKS][COUNT * sizeof(uint64_t)];
};

static uint64_t fold_at_once(const struct job *job, const uint64_t *elements)
{
    return reference_reduce(job->problem.type, job->problem.op, elements, job->scales, job->problem.ranks);
}

/* As a ring does it: scaled first, from the last rank down, and rounded to the type at every step. */
static uint64_t fold_in_steps(const struct job *job, const uint64_t *elements)
{
    tutti_type type = job->problem.type;
    int op = job->problem.op, ranks = job->problem.ranks;
    if (op == TUTTI_AVG && (type < TUTTI_FLOAT16 || type >= TUTTI_INT16))
        return fold_at_once(job, elements);
    bool scaled = op == TUTTI_AVG || op == OP_MULSUM;
    uint64_t pair[2] = {0};
    for (int rank = ranks - 1; rank >= 0; rank--) {
        uint64_t scale = op == TUTTI_AVG ? reference_element(type, 1.0 / ranks) : job->scales[rank];
        pair[1] = scaled ? reference_reduce(type, OP_MULSUM, &elements[rank], &scale, 1) : elements[rank];
        pair[0] = rank == ranks - 1 ? pair[1] : reference_reduce(type, scaled ? TUTTI_SUM : op, pair, NULL, 2);
    }
    return pair[0];
}

/* The values of the rank `dropped` are replaced by the next rank's. */
static uint64_t count_wrong(const struct job *job, uint64_t (*fold)(const struct job *, const uint64_t *), int dropped,
                            uint64_t serial)
{
    char output[COUNT * sizeof(uint64_t)];
    for (size_t at = 0; at < COUNT * job->size; at += job->size) {
        uint64_t elements[MAX_RANKS] = {0};
        for (int rank = 0; rank < job->problem.ranks; rank++)
            memcpy(&elements[rank], job->inputs[(rank + (rank == dropped)) % job->problem.ranks] + at, job->size);
        uint64_t result = fold(job, elements);
        memcpy(output + at, &result, job->size);
    }
    struct mismatch mismatch = {0};
    pattern_check(job->patterns[0], serial, &cpu, output, &(struct piece){COUNT, ALL_RANKS, 0}, &mismatch);
    return mismatch.count;
}

static void try_job(tutti_type type, int op, int ranks)
{
    static const struct collective without_traits;
    struct job job = {.problem = {.collective = &without_traits, .type = type, .op = op, .ranks = ranks},
                      .size = tutti_type_size(type)};
    for (int rank = 0; rank < ranks; rank++) {
        job.patterns[rank] = pattern_create(&job.problem, rank);
        job.scales[rank] = pattern_scale(job.patterns[rank]);
        pattern_fill(job.patterns[rank], SERIAL, &cpu, job.inputs[rank], COUNT);
    }
    bool fair = count_wrong(&job, fold_at_once, NOBODY, SERIAL) + count_wrong(&job, fold_in_steps, NOBODY, SERIAL) == 0;
    bool sharp = count_wrong(&job, fold_at_once, NOBODY, SERIAL + 1) > COUNT / 4;
    for (int rank = 0; rank < ranks; rank++)
        sharp &= count_wrong(&job, fold_at_once, rank, SERIAL) > 0;
    for (int rank = 0; rank < ranks; rank++)
        pattern_destroy(job.patterns[rank]);
    if (!fair || !sharp)
        fail_msg("%s, operator %d, %d ranks: %s", tutti_type_name(type), op, ranks,
                 fair ? "a wrong result passes" : "a right result fails");
}

static void three_ranks_in_every_type(void **state)
{
    (void)state;
    for (int type = 0; type < BENCH_TYPES; type++)
        for (int op = 0; op < BENCH_OPS; op++)
            try_job(type, op, 3);
    for (int op = 0; op <= OP_XOR; op++)
        if (op != OP_NONE)
            try_job(op % 2 ? TUTTI_INT16 : TUTTI_UINT16, op, 3);
}

static void more_ranks_than_a_narrow_float_can_count(void **state)
{
    (void)state;
    for (int op = 0; op < BENCH_OPS; op++) {
        try_job(TUTTI_FLOAT8_E4M3, op, MAX_RANKS);
        try_job(TUTTI_FLOAT8_E5M2, op, MAX_RANKS);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(three_ranks_in_every_type),
        cmocka_unit_test(more_ranks_than_a_narrow_float_can_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
