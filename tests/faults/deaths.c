/* Four ranks repeat one step, and one of them is killed or stopped at a random moment of it. Each of the others must
 * fail, name it, carry on without it, and give everything back. */
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "faults/faults.h"

#include <cmocka.h>

/* A rank that is stopped, or that dies before anyone has met it, is only found at the timeout. Any other death must be
 * found without that, so there the timeout is beyond the test's deadline. */
enum { SHORT_TIMEOUT = 1, SHORT_TIMEOUT_ACROSS = 3, DEADLINE = 60, LONG_TIMEOUT = 2 * DEADLINE };

enum { SHORT_STRIDE = SANITIZED ? 3 : 1 };

struct trial {
    const char *hosts;
    int signal, victim;
    enum step step;
    size_t count;
    double moment; /* in lengths of the step */
    bool awaits_timeout;
    bool shrinks; /* or else a survivor leaves at once, which must not draw the blame */
};

struct board {
    atomic_int victim_process; /* set just before the blow */
    atomic_int survivors_done;
    atomic_bool too_early; /* on a busy machine, the short timeout passed before the blow */
    double struck, noticed[MOST_PLAYERS];
};

/* ---- The victim: one thread plays, and the rank's own strikes ---- */

static struct {
    const struct trial *trial;
    struct player player;
    sem_t timed;
    double step_seconds;
} victim;

/* A victim that sees a call fail has not been struck yet. It says so before it lets the blow fall, since a survivor may
 * look only after that. */
static bool goes_on(tutti_status status)
{
    if (status == TUTTI_OK)
        return true;
    CHECK(victim.trial->awaits_timeout);
    CHECK(status == TUTTI_ERROR_PEER || status == TUTTI_ERROR_TIMEOUT);
    struct board *board = rank_shared();
    board->too_early = true;
    return false;
}

static void *play_until_struck(void *unused)
{
    const struct trial *trial = victim.trial;
    bool playing = goes_on(player_join(&victim.player));
    double start = rank_clock();
    playing = playing && goes_on(player_step(&victim.player, trial->step, trial->count));
    victim.step_seconds = rank_clock() - start;
    sem_post(&victim.timed);
    while (playing)
        playing = goes_on(player_step(&victim.player, trial->step, trial->count));
    return unused;
}

static void fall(const struct trial *trial, struct player player)
{
    struct board *board = rank_shared();
    victim.trial = trial;
    victim.player = player;
    sem_init(&victim.timed, 0, 0);
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, play_until_struck, NULL), 0);
    while (sem_wait(&victim.timed) != 0)
        continue;
    rank_sleep(trial->moment * victim.step_seconds);
    board->struck = rank_clock();
    board->victim_process = getpid();
    rank_die(trial->signal);
}

/* ---- The survivors ---- */

static void check_blame(const struct trial *trial, const char *cause)
{
    /* Until the ranks have met, one that is stopped is only missing. */
    char name[32];
    snprintf(name, sizeof name, trial->signal == SIGSTOP && trial->step < STEP_SPLIT ? "rank %d is stopped" : "rank %d",
             trial->victim);
    /* And one that is a host leader then takes the others of its host with it. */
    bool names_its_member = false;
    for (int rank = 0; rank < MOST_PLAYERS && trial->hosts && trial->step >= STEP_SPLIT; rank++) {
        char member[32];
        snprintf(member, sizeof member, "rank %d", rank);
        names_its_member |= trial->hosts[rank] == trial->hosts[trial->victim] && strstr(cause, member) == cause;
    }
    if (!strstr(cause, name) && !names_its_member)
        rank_error("it does not say \"%s\": %s", name, cause);
}

static void carry_on(const struct trial *trial, struct player *player)
{
    tutti_comm *parent = player->comm;
    player->options.timeout = LONG_TIMEOUT;
    player->rank -= player->rank > trial->victim;
    player->size--;
    player->calls = 0;
    int lost[MOST_PLAYERS], count = 0;
    CHECK_EQUAL(tutti_comm_agree_lost(parent, lost, &count), TUTTI_OK);
    CHECK(count == 1 && lost[0] == trial->victim);
    if (tutti_comm_shrink(parent, lost, count, &player->options, &player->comm) != TUTTI_OK ||
        player_step(player, (enum step)TUTTI_ALL_REDUCE, 1000) != TUTTI_OK)
        rank_fail("the survivors could not go on: %s", tutti_last_error());
    CHECK_EQUAL(tutti_comm_abort(parent), TUTTI_OK);
}

static void survive(const struct trial *trial, struct player player)
{
    struct board *board = rank_shared();
    const struct usage before = usage_now();
    tutti_status status = player_join(&player);
    while (status == TUTTI_OK)
        status = player_step(&player, trial->step, trial->count);
    board->noticed[player.rank] = rank_clock();
    if (!board->victim_process) {
        CHECK(trial->awaits_timeout);
        board->too_early = true;
    }
    if (status != TUTTI_ERROR_PEER && status != TUTTI_ERROR_TIMEOUT)
        rank_error("%s: %s", tutti_status_text(status), tutti_last_error());
    if (!board->too_early)
        check_blame(trial, tutti_last_error());
    if (trial->shrinks)
        carry_on(trial, &player);
    CHECK_EQUAL(tutti_comm_destroy(player.comm), TUTTI_OK);
    /* Rank 0 made the ids. A stopped rank's join can still go on, so its connection lasts for as long as it does. */
    struct usage meanwhile = before;
    meanwhile.descriptors += player.rank == 0 && trial->signal == SIGSTOP && trial->step == STEP_CREATE;
    usage_check(meanwhile);
    const bool is_last = ++board->survivors_done == MOST_PLAYERS - 1;
    while (trial->signal == SIGSTOP && (!board->victim_process || board->survivors_done < MOST_PLAYERS - 1))
        rank_sleep(0.001);
    if (is_last && trial->signal == SIGSTOP)
        kill(board->victim_process, SIGKILL);
    usage_check(before);
}

static void play(const void *argument)
{
    const struct trial *trial = argument;
    play_hosts(trial->hosts);
    struct player player = player_open(!trial->awaits_timeout ? LONG_TIMEOUT
                                       : trial->hosts         ? SHORT_TIMEOUT_ACROSS
                                                              : SHORT_TIMEOUT);
    (player.rank == trial->victim ? fall : survive)(trial, player);
}

/* ---- The trials ---- */

static struct trial draw_trial(int signal, uint64_t number)
{
    static const size_t counts[] = {1, 1021, 20011, MOST_ELEMENTS};
    /* Making a communicator has the most moments that differ, so it gets more trials. */
    static const enum step makings[] = {STEP_CREATE, STEP_SPLIT, STEP_CREATE, STEP_SPLIT, STEP_REGISTER};
    uint64_t seed = number, step = number % (STEP_COUNT + sizeof makings / sizeof *makings);
    struct trial trial = {.signal = signal, .victim = (int)draw(&seed, MOST_PLAYERS)};
    trial.step = step < STEP_COUNT ? (enum step)step : makings[step - STEP_COUNT];
    trial.count = counts[draw(&seed, trial.step >= STEP_SPLIT ? 2 : 4)];
    trial.moment = (double)draw(&seed, 1500) / 1000;
    trial.awaits_timeout = signal == SIGSTOP || trial.step == STEP_CREATE;
    trial.shrinks = !trial.awaits_timeout && trial.step < STEP_SPLIT && draw(&seed, 2);
    return trial;
}

static void run_trials(const char *hosts, int signal, int count, uint64_t stride)
{
    int failed = 0, early = 0;
    double slowest = 0;
    for (int i = 0; i < count; i++) {
        uint64_t number = first_seed + (uint64_t)i * stride;
        struct trial trial = draw_trial(signal, number);
        trial.hosts = hosts;
        const char *problem = ranks_try(&(struct ranks){play, MOST_PLAYERS, &trial, .seconds = DEADLINE});
        if (problem)
            printf("TEST_SEED=%llu: rank %d, in %s of %zu:\n%s", (unsigned long long)number, trial.victim,
                   step_name(trial.step), trial.count, problem);
        const struct board *board = rank_shared();
        failed += problem != NULL;
        early += board->too_early;
        for (int rank = 0; rank < MOST_PLAYERS && !trial.awaits_timeout; rank++)
            if (board->noticed[rank] - board->struck > slowest)
                slowest = board->noticed[rank] - board->struck;
    }
    printf("%d trials: %d failed, and %d timed out before the blow\n", count, failed, early);
    if (slowest > 0)
        printf("Outside init, the slowest survivor failed %.2f s after the death\n", slowest);
    assert_int_equal(failed, 0);
}

void a_rank_is_killed_at_any_moment(void **state)
{
    run_trials(*state, SIGKILL, run_in_full ? 800 : STEP_COUNT / SHORT_STRIDE, run_in_full ? 1 : SHORT_STRIDE);
}

void a_rank_is_stopped_at_any_moment(void **state)
{
    run_trials(*state, SIGSTOP, run_in_full ? 200 : 2, run_in_full ? 1 : STEP_MESSAGES);
}
