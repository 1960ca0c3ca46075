/* test_launched [PATTERN]: the tests of tests/collectives on the ranks that a launcher has started, wherever they are.
 *
 *     mpirun -np 16 test_launched 'sweeps*'
 *
 * It stands in for that folder's runner and for support/ranks.c. A sweep runs on all the ranks. Any other test runs on
 * as many as it asks for, picked evenly, and is left out if there are too few. */
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "collectives/team.h"

extern const struct test sweeps_tests[], messages_tests[], groups_tests[], sequences_tests[], communicators_tests[],
    streams_tests[];

static const struct suite {
    const char *name;
    const struct test *tests;
} suites[] = {{"sweeps", sweeps_tests},       {"messages", messages_tests},           {"groups", groups_tests},
              {"sequences", sequences_tests}, {"communicators", communicators_tests}, {"streams", streams_tests}};

/* The ranks of the running test, on the CPU. */
static tutti_comm *crew;
static int errors;
static char doing[512];

static void require(tutti_status status)
{
    if (status != TUTTI_OK) {
        fprintf(stderr, "%s\n", tutti_last_error());
        exit(EXIT_FAILURE);
    }
}

/* ---- What a test asks of its runner ---- */

int rank_self(void)
{
    return tutti_comm_rank(crew);
}

int rank_count(void)
{
    return tutti_comm_size(crew);
}

void rank_barrier(void)
{
    require(tutti_barrier(crew, NULL));
}

void rank_broadcast(void *data, size_t bytes, int root)
{
    require(tutti_broadcast(crew, data, data, bytes, TUTTI_UINT8, root, NULL));
}

/* These two serve only backend_choose(), whose one rank can be this process. */
const char *ranks_try(const struct ranks *ranks)
{
    ranks->body(ranks->argument);
    return NULL;
}

void *rank_shared(void)
{
    static char own[RANKS_SHARED_BYTES];
    return own;
}

void rank_case(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(doing, sizeof doing, format, arguments);
    va_end(arguments);
}

static void note_error(const char *format, va_list arguments)
{
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    if (errors++ < 12)
        fprintf(stderr, "rank %d of %d: %s\n    in: %s\n", rank_self(), rank_count(), text, doing);
}

void rank_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    note_error(format, arguments);
    va_end(arguments);
}

void rank_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    note_error(format, arguments);
    va_end(arguments);
    team_revoke_all();
    exit(EXIT_FAILURE);
}

void rank_sleep(double seconds)
{
    usleep((useconds_t)(seconds * 1e6));
}

double rank_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void check_equal(const char *file, int line, const char *what, long long got, long long expected)
{
    if (got != expected)
        rank_fail("%s:%d: %s is %lld, not %lld", file, line, what, got, expected);
}

void check_contains(const char *file, int line, const char *text, const char *part)
{
    if (!text || !strstr(text, part))
        rank_error("%s:%d: \"%s\" is missing from \"%s\"", file, line, part, text ? text : "(null)");
}

bool case_is_wanted(const char *words)
{
    (void)words;
    return true;
}

void test_skip(const char *reason)
{
    if (rank_self() == 0)
        printf("    skipped: %s\n", reason);
}

/* ---- The run ---- */

/* Of the tests, those that name played hosts are meant for several; one of them needs memory that all ranks share. */
static int ranks_for(const struct test *test, int size)
{
    bool fits = test->hosts && !test->per_process && !test->deaths && !test->fresh &&
                test->only != (backend_is_gpu() ? TUTTI_BACKEND_CPU : TUTTI_BACKEND_CUDA) &&
                strcmp(test->name, "a_barrier_waits_for_every_rank") != 0;
    int wanted = !fits ? 0 : test->sweep ? size : (int)strlen(test->hosts);
    return wanted <= size && wanted <= RANKS_MAX ? wanted : 0;
}

static bool passes(tutti_comm *all, const struct test *test, int count)
{
    const int rank = tutti_comm_rank(all), size = tutti_comm_size(all);
    bool is_picked = (rank + 1) * count / size > rank * count / size;
    require(tutti_comm_split(all, is_picked ? 0 : TUTTI_NO_COLOR, 0, NULL, &crew));
    errors = 0;
    if (crew)
        team_play(test, "", 120);
    tutti_comm_destroy(crew);
    require(tutti_all_reduce(all, &errors, &errors, 1, TUTTI_INT32, TUTTI_SUM, NULL));
    return errors == 0;
}

int main(int argc, char **argv)
{
    backend_choose();
    setvbuf(stdout, NULL, _IOLBF, 0);
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.backend = TUTTI_BACKEND_CPU;
    tutti_comm *all = NULL;
    require(tutti_comm_create_from_env(&options, &all));
    int passed = 0, failed = 0;
    for (const struct suite *suite = suites; suite < suites + LENGTH(suites); suite++) {
        for (const struct test *test = suite->tests; test->name; test++) {
            char name[160];
            snprintf(name, sizeof name, "%s %s", suite->name, test->name);
            int count = ranks_for(test, tutti_comm_size(all));
            if (!count || (argc > 1 && fnmatch(argv[1], name, 0) != 0))
                continue;
            bool has_passed = passes(all, test, count);
            ++*(has_passed ? &passed : &failed);
            if (tutti_comm_rank(all) == 0)
                printf("%s %s ranks=%d\n", has_passed ? "ok    " : "FAILED", name, count);
        }
    }
    if (tutti_comm_rank(all) == 0)
        printf("%d passed, %d failed\n", passed, failed);
    tutti_comm_destroy(all);
    return passed && !failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
