/* Long runs of calls with nothing between them, in which ranks drift apart. Builds with TUTTI_TEST_HOOKS start their
 * counters just below the wrap, and reuse packet flags after FLAG_PERIOD calls. */
#include <stdlib.h>

#include "collectives/call.h"

enum { FLAG_PERIOD = 1024, BATCH = 600 };

static int algorithm_count(void)
{
    int count = 0;
    while (tutti_algorithm_name(count))
        count++;
    return count;
}

/* A send is always followed by its rank's receive. */
static void draw_batch(struct team *team, struct call *calls)
{
    for (int i = 0; i < BATCH; i++) {
        size_t kind = team_random(team, 200), bytes = kind % 100 == 0 ? 600 * KIB : kind % 10 == 0 ? 16 * KIB : 512;
        calls[i] = call_random(team, bytes);
        if (kind >= 195) {
            calls[i] = (struct call){.collective = TUTTI_BARRIER};
        } else if (kind >= 175 && i + 1 < BATCH) {
            int distance = (int)team_random(team, (size_t)team->size);
            size_t count = team_random(team, bytes / 4);
            uint64_t seed = calls[i].seed;
            calls[i] = call_send((team->rank + distance) % team->size, count, seed);
            calls[++i] = call_recv((team->rank + team->size - distance) % team->size, count, seed);
        } else if (kind % 8 == 1) {
            calls[i].algorithm = tutti_algorithm_name((int)team_random(team, (size_t)algorithm_count()));
        }
    }
}

/* Each rank pauses and groups by its own dice. Messages run last in a group, so they must end it. */
static void issue_batch(struct team *team, const struct call *calls)
{
    bool grouped = false;
    for (int i = 0; i < BATCH; i++) {
        uint64_t dice = mix(team->draws + (uint64_t)i, (uint64_t)team->rank + 100);
        if (dice % 97 == 0)
            rank_sleep((double)(dice >> 32 & 1023) * 1e-6);
        if (!grouped && (dice % 7 == 0 || calls[i].collective == TUTTI_SEND)) {
            CHECK_OK(tutti_group_start());
            grouped = true;
        }
        call_issue(team, &calls[i]);
        bool may_end = calls[i].collective != TUTTI_SEND;
        if (grouped && may_end && (dice % 5 == 0 || calls[i].collective == TUTTI_RECV || i == BATCH - 1)) {
            CHECK_OK(tutti_group_end());
            grouped = false;
        }
    }
}

static void random_calls_with_random_delays(struct team *team)
{
    const char *seed = getenv("TEST_SEED");
    team->draws = seed ? strtoull(seed, NULL, 0) << 32 : 0;
    struct call calls[BATCH];
    for (int batch = 0; batch < (SANITIZED ? 4 : 8); batch++) {
        draw_batch(team, calls);
        team_rewind(team);
        calls_prepare(team, calls, BATCH);
        issue_batch(team, calls);
        calls_verify(team, calls, BATCH);
    }
}

/* A root that needs no data from its peers must still not overwrite what they have yet to read. */
static void a_root_does_not_outrun_a_slow_rank(struct team *team)
{
    struct call calls[100];
    for (int collective = TUTTI_BROADCAST; collective <= TUTTI_SCATTER; collective++) {
        for (int i = 0; i < LENGTH(calls); i++)
            calls[i] = (struct call){collective, TUTTI_INT32, .count = i % 25 == 24 ? 50000 : 64};
        team_rewind(team);
        calls_prepare(team, calls, LENGTH(calls));
        bool collects = collective == TUTTI_REDUCE || collective == TUTTI_GATHER;
        if (team->rank == (collects ? 0 : 1))
            rank_sleep(0.02);
        calls_issue(team, calls, LENGTH(calls));
        calls_verify(team, calls, LENGTH(calls));
    }
}

/* Nothing holds a rank at the end of a call, while its peers still drain. The next call's rows lie differently. */
static void a_call_does_not_overwrite_the_boxes_of_the_last(struct team *team)
{
    struct call calls[60];
    for (int i = 0; i < LENGTH(calls); i++) {
        calls[i] = call_all_reduce(i % 2 ? 9000 : 24000);
        calls[i].algorithm = i % 6 == 5 ? "mesh-oneshot-staged" : "mesh-twoshot-staged";
    }
    calls_prepare(team, calls, LENGTH(calls));
    calls_issue(team, calls, LENGTH(calls));
    calls_verify(team, calls, LENGTH(calls));
}

/* The data of a communicator's first call equals the flag of the next call in its slot, whose packets lie differently.
 */
static void old_data_does_not_pass_for_a_flag(struct team *team)
{
    enum { SLOTS = 64, WORDS = 256 };
    uint64_t flags[WORDS];
    for (int i = 0; i < WORDS; i++)
        flags[i] = UINT64_C(1) << 31 | 2 * SLOTS;
    char *gathered = team->memory + team->capacity / 2, *own = gathered + (size_t)team->rank * sizeof flags;
    stream_copy(team->stream, own, flags, sizeof flags);
    CHECK_OK(tutti_comm_set_algorithm(team->comm, "mesh-oneshot-packets"));
    CHECK_OK(tutti_all_gather(team->comm, own, gathered, WORDS, TUTTI_UINT64, team->stream));
    for (int i = 1; i < SLOTS; i++)
        CHECK_OK(tutti_barrier(team->comm, team->stream));
    stream_wait(team->stream);
    if (team->rank == 1)
        rank_sleep(0.02);
    call_check(team, (struct call){TUTTI_ALL_REDUCE, TUTTI_INT64, .count = 2 * WORDS});
}

/* Calls that shrink towards call.count leave packets of STEPS ages side by side. About a period later one long call
 * reads them all, while its peer is late, so a stale flag that passes for new gives old data. */
static void check_stale_packets(struct team *team, struct call call, struct call filler)
{
    enum { STEPS = 12, STEP = 64 };
    size_t least = call.count;
    team_rewind(team);
    for (size_t step = STEPS; step > 0; step--) {
        call.count = least + step * STEP;
        call_check(team, call);
    }
    call_prepare(team, &filler);
    for (int i = STEPS; i < FLAG_PERIOD + STEPS / 2; i++)
        call_issue(team, &filler);
    call_verify(team, &filler);
    call.count = least + (size_t)STEPS * STEP;
    for (int late = 0; late < 2; late++) {
        if (team->rank == late)
            rank_sleep(0.01);
        call_check(team, call);
    }
}

static void old_packets_never_look_fresh(struct team *team)
{
    for (int number = 0; tutti_algorithm_name(number); number++) {
        call_force(team, tutti_algorithm_name(number));
        check_stale_packets(team, call_all_reduce(0), call_all_reduce(1));
        check_stale_packets(team, call_all_reduce(30000), call_all_reduce(1));
        check_stale_packets(team, call_all_reduce(0), (struct call){.collective = TUTTI_BARRIER});
        check_stale_packets(team, (struct call){TUTTI_ALL_GATHER, TUTTI_INT32, .count = 0}, call_all_reduce(1));
    }
}

static void old_messages_never_look_fresh(struct team *team)
{
    for (uint64_t seed = 1; seed < 3 * FLAG_PERIOD; seed++) {
        uint64_t phase = seed % (FLAG_PERIOD + 6);
        size_t count = phase < 12 ? (12 - phase) * 336 : 1;
        if (team->rank == 0 && phase < 2)
            rank_sleep(0.01);
        call_check(team, team->rank == 0 ? call_send(1, count, seed) : call_recv(0, count, seed));
    }
}

const struct test sequences_tests[] = {
    {TEST(random_calls_with_random_delays), .ranks = {2, 3, 8}, .memory = 24 * MIB},
    {TEST(random_calls_with_random_delays), .ranks = {4}, .memory = 24 * MIB, .per_process = 4},
    {TEST(random_calls_with_random_delays), .ranks = {3}, .memory = 24 * MIB, .min_blocks = 2},
    {TEST(random_calls_with_random_delays), .hosts = "aabc", .memory = 24 * MIB, .min_blocks = 2, .heavy = true},
    {TEST(a_call_does_not_overwrite_the_boxes_of_the_last), .ranks = {2, 5}, .memory = 24 * MIB},
    {TEST(a_root_does_not_outrun_a_slow_rank), .ranks = {3}, .hosts = "abc"},
    {TEST(old_packets_never_look_fresh), .ranks = {2}},
    {TEST(old_messages_never_look_fresh), .ranks = {2}},
    {TEST(old_messages_never_look_fresh), .hosts = "ab", .heavy = true},
    {TEST(old_data_does_not_pass_for_a_flag), .ranks = {2}},
    {0},
};
