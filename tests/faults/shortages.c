/* One rank's k-th allocation or system call fails, for each k, somewhere in a communicator's whole life. Every rank
 * must come to an end, with right results or a worded error, and give everything back. */
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>

#include "faults/faults.h"

/* A rank that cannot even say hello is only found missing, so that costs this many seconds. */
#define TIMEOUT 0.3

enum { RANKS = 3, SHORT_STRIDE = SANITIZED ? 97 : 61 };

struct tally {
    atomic_int lives, failed, timed_out;
    atomic_bool past_the_end;
};

static tutti_status live(struct player *player)
{
    static const enum step steps[] = {STEP_CREATE, STEP_MESSAGES, STEP_REGISTER, STEP_SPLIT};
    tutti_status status = TUTTI_OK;
    player->calls = 0;
    for (size_t i = 0; i < sizeof steps / sizeof *steps && status == TUTTI_OK; i++)
        status = player_step(player, steps[i], steps[i] == STEP_REGISTER ? MOST_ELEMENTS : 100);
    if (status != TUTTI_OK && (status == TUTTI_ERROR_INTERNAL || !*tutti_last_error()))
        rank_error("%s: '%s'", tutti_status_text(status), tutti_last_error());
    (player->joins % 2 ? tutti_comm_abort : tutti_comm_destroy)(player->comm);
    player->comm = NULL;
    return status;
}

struct shortage {
    const char *hosts;
    bool lasting;
};

static void play(const void *argument)
{
    const struct shortage *shortage = argument;
    play_hosts(shortage->hosts);
    struct tally *tally = rank_shared();
    struct player player = player_open(TIMEOUT);
    player.options.name = "short of everything";
    player.options.min_blocks = 2;
    const struct usage before = usage_now();
    const long stride = run_in_full ? 1 : SHORT_STRIDE;
    for (long k = 1 + (long)(first_seed % (uint64_t)stride); !tally->past_the_end; k += stride) {
        bool is_short = (k + first_seed) % RANKS == (uint64_t)player.rank;
        rank_case("request %ld fails%s", k, is_short ? " here" : " on another rank");
        rank_barrier();
        if (is_short)
            refuse_start(k, shortage->lasting ? LONG_MAX : k);
        tutti_status status = live(&player);
        const char *refused = refuse_stop();
        if (is_short) {
            rank_case("request %ld fails here: %s", k, refused ? refused : "none");
            tally->past_the_end = !refused && status == TUTTI_OK;
            tally->lives++;
            tally->failed += status != TUTTI_OK;
        }
        tally->timed_out += status == TUTTI_ERROR_TIMEOUT;
        usage_check(before);
        player_renew_ids(&player);
        rank_barrier();
    }
    rank_case("with nothing refused, after all that");
    player.options.timeout = 60;
    CHECK_EQUAL(live(&player), TUTTI_OK);
    CHECK(tally->failed > 0);
}

static void run(const struct shortage *shortage)
{
    ranks_run(&(struct ranks){play, RANKS, shortage, .seconds = run_in_full ? 1800 : 0});
    const struct tally *tally = rank_shared();
    printf("%d lives; the rank that was short failed in %d, and %d waits ended at the timeout\n", tally->lives,
           tally->failed, tally->timed_out);
}

void one_request_is_refused(void **state)
{
    run(&(struct shortage){*state, false});
}

void all_requests_are_refused_from_one_on(void **state)
{
    run(&(struct shortage){*state, true});
}
