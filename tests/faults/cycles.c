/* Communicators are made and ended over and over, each rank in a way and at a moment of its own. */
#include "faults/faults.h"

/* Aborts it somewhere in its init. Each rank gets that far or not, so any outcome will do. */
static void abort_early(struct player *player, uint64_t *seed)
{
    player->options.nonblocking = 1;
    CHECK_EQUAL(player_join(player), TUTTI_IN_PROGRESS);
    player->options.nonblocking = 0;
    rank_sleep((double)draw(seed, 10000) * 1e-6);
    CHECK_EQUAL(tutti_comm_abort(player->comm), TUTTI_OK);
}

static void play(const void *hosts)
{
    play_hosts(hosts);
    struct player player = player_open(60);
    const struct usage before = usage_now();
    uint64_t common = first_seed, own = first_seed + 1 + (uint64_t)player.rank;
    for (int cycle = 0; cycle < (run_in_full ? 1000 : 8); cycle++) {
        enum step step = (enum step)draw(&common, STEP_COUNT);
        rank_case("cycle %d, %s", cycle, step_name(step));
        if (step == STEP_CREATE || cycle % 4 == 3) {
            abort_early(&player, &own);
        } else if (player_join(&player) != TUTTI_OK || player_step(&player, step, 1000) != TUTTI_OK) {
            rank_fail("%s", tutti_last_error());
        } else {
            CHECK_EQUAL((draw(&own, 2) ? tutti_comm_abort : tutti_comm_destroy)(player.comm), TUTTI_OK);
        }
        usage_check(before);
        player_renew_ids(&player);
        rank_barrier();
    }
}

void communicators_come_and_go(void **state)
{
    ranks_run(&(struct ranks){play, MOST_PLAYERS, *state, .seconds = run_in_full ? 1800 : 0});
}
