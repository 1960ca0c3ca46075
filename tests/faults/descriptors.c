/* The limit of open descriptors. */
#include <stdatomic.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "faults/faults.h"

/* A rank with too few descriptors to say hello is only found missing, at the timeout. */
enum { SHORT_TIMEOUT = 1, LONG_TIMEOUT = 20 };

enum { RANKS = 3, HARD_LIMIT = 256, COMMUNICATORS = 6 };

static void outgrow_the_soft_limit(const void *hosts)
{
    play_hosts(hosts);
    struct player player = player_open(60);
    const rlim_t soft = (rlim_t)usage_now().descriptors + 8;
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){soft, HARD_LIMIT}), 0);
    tutti_comm *comms[COMMUNICATORS];
    for (int i = 0; i < COMMUNICATORS; i++) {
        if (player_join(&player) != TUTTI_OK || player_step(&player, (enum step)TUTTI_ALL_REDUCE, 1) != TUTTI_OK)
            rank_fail("communicator %d: %s", i, tutti_last_error());
        comms[i] = player.comm;
    }
    CHECK((rlim_t)usage_now().descriptors > soft);
    for (int i = 0; i < COMMUNICATORS; i++)
        tutti_comm_destroy(comms[i]);
}

void init_raises_the_soft_limit_of_descriptors(void **state)
{
    ranks_run(&(struct ranks){outgrow_the_soft_limit, RANKS, .argument = *state});
}

/* Returns how many it holds in `held`. */
static int take_all_but(int spare, int held[HARD_LIMIT])
{
    int count = 0;
    while ((held[count] = dup(STDERR_FILENO)) >= 0)
        count++;
    while (spare-- > 0 && count)
        close(held[--count]);
    return count;
}

static void run_short(const void *hosts)
{
    play_hosts(hosts);
    struct {
        atomic_int named, last_failure, last_timeout;
    } *board = rank_shared();
    struct player player = player_open(SHORT_TIMEOUT);
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){HARD_LIMIT, HARD_LIMIT}), 0);
    const int stride = run_in_full ? 1 : 5;
    for (int spare = 1 + (int)(first_seed % (uint64_t)stride), held[HARD_LIMIT]; spare < HARD_LIMIT / 4;
         spare += stride) {
        rank_case("rank 1 has %d descriptors to spare", spare);
        int count = player.rank == 1 ? take_all_but(spare, held) : 0;
        player.calls = 0;
        tutti_status status = player_join(&player);
        if (status == TUTTI_OK)
            status = player_step(&player, (enum step)TUTTI_ALL_TO_ALL, 100);
        const char *error = status == TUTTI_OK ? "" : tutti_last_error();
        if (strstr(error, "exited") || strstr(error, "killed"))
            rank_error("nobody died, but: %s", error);
        /* On a busy machine, the short timeout may pass first. */
        if (player.rank == 1 && status != TUTTI_OK && player.options.timeout == LONG_TIMEOUT)
            CHECK_CONTAINS(error, "ulimit -n)");
        if (status == TUTTI_ERROR_TIMEOUT)
            board->last_timeout = spare;
        board->named += player.rank == 1 && strstr(error, "ulimit -n");
        if (status != TUTTI_OK)
            board->last_failure = spare;
        rank_barrier();
        tutti_comm_destroy(player.comm);
        while (count)
            close(held[--count]);
        const bool is_enough = board->last_failure != spare;
        player.options.timeout = board->last_timeout == spare ? SHORT_TIMEOUT : LONG_TIMEOUT;
        player_renew_ids(&player);
        if (is_enough)
            break;
    }
    CHECK(board->named > 0);
}

void a_lack_of_descriptors_is_no_death(void **state)
{
    ranks_run(&(struct ranks){run_short, RANKS, .argument = *state});
}
