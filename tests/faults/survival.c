/* test_survival [--full] [PATTERN]: the main faults on the back end that $TUTTI_DEVICE names, within a host and across
 * two. On a GPU each call is a graph's replay, and only a rank with no kernel running is killed or stopped. */
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "faults/rig.h"
#include "init/comm.h"

#include <cmocka.h>

enum { SMALL = 100, LARGE = 300007 };

/* An all-reduce that can be made again and again. */
struct replay {
    struct call call;
    void *graph;
};

static struct replay record(struct rig *rig, size_t count)
{
    struct replay replay = {
        {rig->rank, rig->size, (enum step)TUTTI_ALL_REDUCE, count, .send = rig->inputs, .recv = rig->arena}, NULL};
    if (backend_is_gpu()) {
        graph_begin(rig->stream);
        CHECK_OK(call_issue(&replay.call, rig->comm, rig->stream));
        replay.graph = graph_end(rig->stream);
    }
    return replay;
}

/* The output must be right or poisoned, as the status says. */
static tutti_status play(struct rig *rig, const struct replay *replay)
{
    stream_fill(rig->stream, rig->arena, 0, replay->call.count * sizeof(uint32_t));
    if (replay->graph)
        graph_launch(replay->graph, rig->stream);
    else
        call_issue(&replay->call, rig->comm, rig->stream);
    const uint32_t *got = rig_read(rig, replay->call.count);
    tutti_status status = tutti_comm_status(rig->comm);
    if (status == TUTTI_OK)
        call_check(&replay->call, got);
    for (size_t at = 0; status != TUTTI_OK && at < replay->call.count; at++)
        CHECK_EQUAL(got[at], UINT32_MAX);
    return status;
}

static void forget(const struct replay *replay)
{
    if (replay->graph)
        graph_destroy(replay->graph);
}

static void check_usable(struct rig *rig)
{
    struct replay replay = record(rig, LARGE);
    CHECK_OK(play(rig, &replay));
    forget(&replay);
}

static void carry_on_without(struct rig *rig, int victim)
{
    int lost[MOST_PLAYERS], count = 0;
    CHECK_OK(tutti_comm_agree_lost(rig->comm, lost, &count));
    CHECK(count == 1 && lost[0] == victim);
    CHECK_OK(tutti_comm_lost(rig->comm, lost, &count));
    CHECK(count == 1 && lost[0] == victim);
    tutti_comm *parent = rig->comm, *child = NULL;
    rig->options.timeout = 60;
    CHECK_OK(tutti_comm_shrink(parent, lost, count, &rig->options, &child));
    CHECK_OK(tutti_comm_destroy(parent));
    rig_take(rig, child);
    check_usable(rig);
}

static void mismatch(const void *hosts)
{
    struct rig rig = rig_open(hosts);
    const size_t odd_counts[] = {SMALL + 1, LARGE};
    for (int i = 0; i < 2; i++) {
        tutti_comm_destroy(rig.comm);
        rig_join(&rig);
        struct replay replay = record(&rig, rig.rank == 2 ? odd_counts[i] : SMALL);
        CHECK_EQUAL(play(&rig, &replay), TUTTI_ERROR_MISMATCH);
        CHECK_CONTAINS(tutti_last_error(), "count 100,");
        CHECK_CONTAINS(tutti_last_error(), i ? "count 300007," : "count 101,");
        CHECK_CONTAINS(tutti_last_error(), "rank 2");
        forget(&replay);
        rank_barrier();
    }
    rig_close(&rig);
}

static void death(const void *hosts)
{
    struct rig rig = rig_open(hosts);
    rig_join(&rig);
    struct replay replay = record(&rig, LARGE);
    CHECK_OK(play(&rig, &replay));
    rank_barrier();
    double *died = rank_shared();
    if (rig.rank == 0) {
        rank_sleep(0.05);
        *died = rank_clock();
        rank_die(SIGKILL);
    }
    CHECK_EQUAL(play(&rig, &replay), TUTTI_ERROR_PEER);
    CHECK_CONTAINS(tutti_last_error(), "rank 0 exited or was killed");
    printf("rank %d failed %.2f s after the death\n", rig.rank, rank_clock() - *died);
    forget(&replay);
    carry_on_without(&rig, 0);
    rig_close(&rig);
}

/* Sets one of the kernels' limits, which only the library's own headers can reach. */
static void shorten(struct rig *rig, size_t field, uint64_t usual, uint64_t nanoseconds)
{
    char *word = (char *)rig->comm->resources.context.state + field;
    stream_copy(rig->stream, rig->download, word, sizeof usual);
    stream_wait(rig->stream);
    CHECK(memcmp(rig->download, &usual, sizeof usual) == 0);
    memcpy(rig->download, &nanoseconds, sizeof nanoseconds);
    stream_copy(rig->stream, word, rig->download, sizeof nanoseconds);
    stream_wait(rig->stream);
}

static double processor_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec * 1e-9;
}

static atomic_bool has_played;

static void *await_warning(void *unused)
{
    while (!strstr(tutti_last_warning(), "has waited over 60 s") && !has_played)
        rank_sleep(0.005);
    atomic_fetch_add((atomic_int *)rank_shared(), 1);
    return unused;
}

static void lateness(const void *hosts)
{
    struct rig rig = rig_open(hosts);
    rig_join(&rig);
    tutti_barrier(NULL, NULL); /* takes the place of an earlier test's warning */
    shorten(&rig, offsetof(struct state, late_after), 60 * SECOND, SECOND);
    struct replay replay = record(&rig, SMALL);
    rank_barrier();
    if (rig.rank == 2) {
        for (double end = rank_clock() + rig.options.timeout / 2;
             *(atomic_int *)rank_shared() < rig.size - 1 && rank_clock() < end;)
            rank_sleep(0.005);
        CHECK_OK(play(&rig, &replay));
    } else {
        pthread_t thread;
        has_played = false;
        CHECK_EQUAL(pthread_create(&thread, NULL, await_warning, NULL), 0);
        double start = rank_clock(), used = processor_seconds();
        CHECK_OK(play(&rig, &replay));
        /* On a GPU it is the driver that spins, in this test's wait for the stream. */
        CHECK(backend_is_gpu() || processor_seconds() - used < (rank_clock() - start) / 2);
        has_played = true;
        pthread_join(thread, NULL);
        CHECK_CONTAINS(tutti_last_warning(), "for rank 2 in all_reduce; it is running, and only late");
    }
    forget(&replay);
    rank_barrier();
    rig_close(&rig);
}

static void stoppage(const void *hosts)
{
    struct rig rig = rig_open(hosts);
    rig_join(&rig);
    shorten(&rig, offsetof(struct state, timeout), (uint64_t)rig.options.timeout * SECOND, SECOND / 2);
    struct replay replay = record(&rig, SMALL);
    int victim = getpid(), lost[MOST_PLAYERS], count = 0;
    rank_broadcast(&victim, sizeof victim, 2);
    if (rig.rank == 2) {
        raise(SIGSTOP);
        CHECK_EQUAL(tutti_comm_agree_lost(rig.comm, lost, &count), TUTTI_ERROR_PEER);
        CHECK_CONTAINS(tutti_last_error(), "rank 2 did not answer for too long");
    } else {
        while (bootstrap_health(rig.comm->bootstrap, 2) != BOOTSTRAP_STOPPED)
            rank_sleep(0.005);
        CHECK_OK(tutti_comm_lost(rig.comm, lost, &count));
        CHECK_EQUAL(count, 0);
        atomic_fetch_add((atomic_int *)rank_shared(), 1);
        while (*(atomic_int *)rank_shared() < rig.size - 1)
            rank_sleep(0.001);
        CHECK(play(&rig, &replay) != TUTTI_OK);
        CHECK_CONTAINS(tutti_last_error(), "rank 2 is stopped");
        carry_on_without(&rig, 2);
        kill(victim, SIGCONT);
    }
    forget(&replay);
    rig_close(&rig);
}

static void live_and_end(struct rig *rig, bool aborts)
{
    rig_join(rig);
    struct replay replay = record(rig, SMALL);
    CHECK_OK(play(rig, &replay));
    rank_barrier();
    CHECK_OK((aborts ? tutti_comm_abort : tutti_comm_destroy)(rig->comm));
    rig->comm = NULL;
    forget(&replay);
}

/* The ranks may share a GPU, so what it has free is read while all are idle. $TEST_CYCLES sets the number. */
static void cycles(const void *hosts)
{
    const char *wanted = getenv("TEST_CYCLES");
    const long count = wanted ? strtol(wanted, NULL, 10) : run_in_full ? 1000 : 2;
    struct rig rig = rig_open(hosts);
    for (int warm = 0; warm < 2; warm++)
        live_and_end(&rig, false);
    rank_barrier();
    const struct usage before = usage_now();
    const size_t free_before = backend_free_bytes();
    for (long cycle = 0; cycle < count; cycle++)
        live_and_end(&rig, (cycle + rig.rank) % 2);
    /* What a graph held is freed by the next call. */
    live_and_end(&rig, false);
    usage_check(before);
    rank_barrier();
    if (backend_is_gpu() && rig.rank == 0) {
        for (double deadline = rank_clock() + 3; backend_free_bytes() < free_before && rank_clock() < deadline;)
            rank_sleep(0.01);
        printf("after %ld cycles the GPU has %zu bytes free, and it had %zu\n", count, backend_free_bytes(),
               free_before);
        CHECK(backend_free_bytes() >= free_before);
    }
    rank_barrier();
    rig_close(&rig);
}

struct scene {
    void (*body)(const void *hosts);
    const char *hosts;
};

static void run(void **state)
{
    const struct scene *scene = *state;
    /* Only a GPU makes new processes dear. */
    double start = rank_clock();
    ranks_run(&(struct ranks){scene->body, MOST_PLAYERS, scene->hosts, .seconds = run_in_full ? 3600 : 0,
                              .reuse = backend_is_gpu()});
    printf("             %.1f s\n", rank_clock() - start);
}

#define SCENE(body, name, hosts)                     \
    {                                                \
        #body name, run, NULL, NULL, &(struct scene) \
        {                                            \
            body, hosts                              \
        }                                            \
    }
#define SCENES(body) SCENE(body, " on one host", NULL), SCENE(body, " across hosts", "aabb")

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    backend_choose();
    const struct CMUnitTest tests[] = {SCENES(mismatch), SCENES(death),  SCENES(lateness),
                                       SCENES(stoppage), SCENES(cycles), SCENES(soak)};
    return cmocka_run_group_tests(tests, NULL, NULL) || !ranks_finish();
}
