/* Runs the tests of include/tutti.h on the back end that $TUTTI_DEVICE names.
 *
 *     test_collectives [WORD...]
 *
 * Words, here or in $TEST_FILTER, keep only what matches them all. $TEST_HOSTS, such as "aab", runs every
 * test across played hosts: see struct test. docs/testing.md has the details. */
#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <cmocka.h>

#include "collectives/team.h"

#ifdef DEVICE_SUITES
#define SUITES(X) X(channels) X(nvls) X(multicast)
#else
#define SUITES(X) \
    X(sweeps)     \
    X(timeouts)   \
    X(plans)      \
    X(cpu_stream) \
    X(norm)       \
    X(domains)    \
    X(moe)        \
    X(uneven)     \
    X(messages) X(groups) X(sequences) X(memory) X(communicators) X(arguments) X(resources) X(streams) X(failures)
#endif
#define DECLARE(suite) extern const struct test suite##_tests[];
#define ENTRY(suite) {#suite, suite##_tests},

SUITES(DECLARE)

static const struct {
    const char *name;
    const struct test *tests;
} suites[] = {SUITES(ENTRY)};

/* One test at one rank count. All are listed before the first fork, so that kept processes know them. */
static struct run {
    const struct test *test;
    int ranks;
    const char *hosts;
    char name[200];
} runs[500];

static char filter[1024];
static double timeout;
static _Thread_local const struct run *playing;

static struct {
    atomic_long matches;
    char skip_reason[256];
} *shared;

static bool some_word_matches(const char *pattern, const char *text)
{
    char copy[1024], *rest;
    snprintf(copy, sizeof copy, "%s", text);
    for (char *word = strtok_r(copy, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        if (fnmatch(pattern, word, 0) == 0)
            return true;
    return false;
}

static bool filter_accepts(const struct run *run, const char *words)
{
    char copy[sizeof filter], *rest;
    memcpy(copy, filter, sizeof copy);
    for (char *word = strtok_r(copy, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        bool negated = word[0] == '-';
        if ((some_word_matches(word + negated, run->name) || some_word_matches(word + negated, words)) == negated)
            return false;
    }
    return true;
}

bool case_is_wanted(const char *words)
{
    bool wanted = !filter[0] || filter_accepts(playing, words);
    if (wanted && rank_self() == 0)
        atomic_fetch_add(&shared->matches, 1);
    return wanted;
}

static bool some_case_is_wanted(const struct run *run)
{
    for (int collective = 0; collective <= TUTTI_RECV; collective++) {
        for (int i = 0; tutti_algorithm_name(i / (NO_TYPE * NO_OP)); i++) {
            char words[128];
            snprintf(words, sizeof words, "%s %s %s %s", tutti_collective_name(collective),
                     tutti_type_name(i % NO_TYPE), reference_op_name(i / NO_TYPE % NO_OP),
                     tutti_algorithm_name(i / (NO_TYPE * NO_OP)));
            if (filter_accepts(run, words))
                return true;
        }
    }
    return false;
}

void test_skip(const char *reason)
{
    if (rank_self() == 0)
        snprintf(shared->skip_reason, sizeof shared->skip_reason, "%s", reason);
}

static void play(const void *run)
{
    playing = run;
    team_play(playing->test, playing->hosts, timeout);
}

static const char *reason_to_skip(const struct test *test)
{
    if (test->only == TUTTI_BACKEND_CUDA && !backend_is_gpu())
        return "it needs a GPU";
    if (test->only == TUTTI_BACKEND_CPU && backend_is_gpu())
        return "it is for the CPU";
    return test->heavy && SANITIZED ? "it is too heavy for the sanitizers" : NULL;
}

static void start_run(void **state)
{
    const struct run *run = *state;
    const struct test *test = run->test;
    const char *reason = reason_to_skip(test);
    atomic_fetch_add(&shared->matches, reason || !test->sweep);
    if (!reason) {
        double start = rank_clock();
        shared->skip_reason[0] = 0;
        ranks_run(&(struct ranks){.body = play,
                                  .argument = run,
                                  .count = run->ranks,
                                  .per_process = test->per_process,
                                  .seconds = (int)(timeout * (test->heavy ? 6 : 3)),
                                  .reuse = !test->fresh && run->ranks <= 9,
                                  .stop = team_revoke_all});
        if (rank_clock() - start > 0.5)
            printf("             %.1f s\n", rank_clock() - start);
        reason = shared->skip_reason;
    }
    if (reason[0]) {
        printf("             skipped: %s\n", reason);
        skip();
    }
}

static void name_run(struct run *run, const char *suite)
{
    const struct test *test = run->test;
    FILE *name = fmemopen(run->name, sizeof run->name, "w");
    fprintf(name, "%s %s ranks=%d", suite, test->name, run->ranks);
    if (run->hosts)
        fprintf(name, " hosts=%s", run->hosts);
    if (test->per_process > 1)
        fprintf(name, " threads");
    if (test->min_blocks || test->max_blocks)
        fprintf(name, " blocks=%d..%d", test->min_blocks, test->max_blocks);
    fclose(name);
}

static void add_run(struct CMUnitTest *list, size_t *count, const char *suite, struct run wanted)
{
    if (*count == LENGTH(runs))
        abort();
    struct run *run = &runs[*count];
    *run = wanted;
    name_run(run, suite);
    if (run->test->sweep ? some_case_is_wanted(run) : filter_accepts(run, ""))
        list[(*count)++] = (struct CMUnitTest){.name = run->name, .test_func = start_run, .initial_state = run};
}

static size_t list_runs(struct CMUnitTest *list)
{
    const char *hosts = getenv("TEST_HOSTS");
    size_t count = 0;
    for (int suite = 0; suite < LENGTH(suites); suite++) {
        for (const struct test *test = suites[suite].tests; test->name; test++) {
            for (const int *ranks = test->ranks; *ranks && !(hosts && test->meshes); ranks++)
                add_run(list, &count, suites[suite].name, (struct run){test, *ranks, .hosts = hosts});
            if (test->hosts && !hosts)
                add_run(list, &count, suites[suite].name,
                        (struct run){test, (int)strlen(test->hosts) * (test->per_process ? test->per_process : 1),
                                     .hosts = test->hosts});
        }
    }
    return count;
}

int main(int argc, char **argv)
{
    const char *words = getenv("TEST_FILTER"), *seconds = getenv("TEST_TIMEOUT");
    snprintf(filter, sizeof filter, "%s", words ? words : "");
    for (int i = 1; i < argc; i++)
        snprintf(filter + strlen(filter), sizeof filter - strlen(filter), " %s", argv[i]);

    backend_choose();
    timeout = seconds ? strtod(seconds, NULL) : backend_is_gpu() ? 10 : 60;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        abort();

    static struct CMUnitTest list[LENGTH(runs)];
    size_t count = list_runs(list);
    int failures = count ? _cmocka_run_group_tests("collectives", list, count, NULL, NULL) : 0;
    failures += !ranks_finish();
    if (!failures && atomic_load(&shared->matches) == 0) {
        fprintf(stderr, "No test matches the filter \"%s\"\n", filter);
        failures++;
    }
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
