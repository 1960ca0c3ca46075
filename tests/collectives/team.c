#include "collectives/team.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static tutti_comm *live[4 * RANKS_MAX];

void check_status(const char *file, int line, const char *call, tutti_status got, tutti_status expected,
                  const char *part)
{
    if (got != expected && expected == TUTTI_OK)
        rank_fail("%s:%d: %s failed (%s): %s", file, line, call, tutti_status_text(got), tutti_last_error());
    if (got != expected)
        rank_error("%s:%d: %s gave \"%s\", not \"%s\"; last error: %s", file, line, call, tutti_status_text(got),
                   tutti_status_text(expected), tutti_last_error());
    else if (part)
        check_contains(file, line, tutti_last_error(), part);
}

static void forget_columns(struct team *team)
{
    for (int type = 0; type < NO_TYPE; type++)
        for (int i = 0; i < LENGTH(team->columns[0]); i++)
            free(team->columns[type][i]);
    memset(team->columns, 0, sizeof team->columns);
}

tutti_comm *team_swap(struct team *team, tutti_comm *comm)
{
    tutti_comm *previous = team->comm;
    pthread_mutex_lock(&lock);
    int slot = 0;
    while (slot < LENGTH(live) - 1 && live[slot] != previous)
        slot++;
    live[slot] = team->comm = comm;
    pthread_mutex_unlock(&lock);
    if (comm) {
        if (tutti_comm_size(comm) != team->size)
            forget_columns(team);
        team->rank = tutti_comm_rank(comm);
        team->size = tutti_comm_size(comm);
    }
    return previous;
}

void team_revoke_all(void)
{
    pthread_mutex_lock(&lock);
    for (int i = 0; i < LENGTH(live); i++)
        if (live[i])
            tutti_comm_revoke(live[i]);
    pthread_mutex_unlock(&lock);
}

void team_open(struct team *team, const struct team *like, tutti_comm *comm)
{
    *team = (struct team){.test = like->test, .options = like->options, .rank = like->rank, .size = like->size};
    team->across_hosts = like->across_hosts;
    team->next_seed = 1;
    team->capacity = team->test->memory ? team->test->memory : 8 * MIB;
    team->stream = stream_create();
    team->memory = team->own_memory = memory_alloc(MEMORY_DEVICE, team->capacity);
    team->image = memory_alloc(MEMORY_PINNED, team->capacity);
    team->download = memory_alloc(MEMORY_PINNED, team->capacity);
    team_swap(team, comm);
}

void team_close(struct team *team)
{
    stream_wait(team->stream);
    tutti_comm_destroy(team_swap(team, NULL));
    memory_free(MEMORY_PINNED, team->download, team->capacity);
    memory_free(MEMORY_PINNED, team->image, team->capacity);
    memory_free(MEMORY_DEVICE, team->own_memory, team->capacity);
    stream_destroy(team->stream);
    forget_columns(team);
}

tutti_id team_share_id(void)
{
    tutti_id id = {{0}};
    if (rank_self() == 0)
        CHECK_OK(tutti_id_create(&id));
    rank_broadcast(&id, sizeof id, 0);
    return id;
}

void team_reconnect(struct team *team)
{
    stream_wait(team->stream);
    rank_barrier();
    tutti_comm_destroy(team_swap(team, NULL));
    tutti_id id = team_share_id();
    tutti_comm *comm;
    CHECK_OK(tutti_comm_create(&id, rank_self(), rank_count(), &team->options, &comm));
    team_swap(team, comm);
    rank_barrier();
}

size_t team_random(struct team *team, size_t bound)
{
    return mix(team->draws++, (uint64_t)team->size) % bound;
}

tutti_comm_info team_info(struct team *team)
{
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    CHECK_OK(tutti_comm_query(team->comm, &info));
    return info;
}

bool team_enqueue_in_turn(struct team *team, tutti_status (*enqueue)(struct team *team, const void *argument),
                          const void *argument)
{
    void *own = team->stream;
    team->stream = TUTTI_CPU_STREAM;
    for (int turn = 0; turn < team->size; turn++) {
        if (turn == team->rank && backend_is_gpu())
            CHECK_FAILS(enqueue(team, argument), TUTTI_ERROR_ARGUMENT, "TUTTI_CPU_STREAM");
        else if (turn == team->rank)
            CHECK_OK(enqueue(team, argument));
        rank_barrier();
    }
    team->stream = own;
    CHECK_OK(tutti_comm_synchronize(team->comm));
    return !backend_is_gpu();
}

tutti_status team_outcome(struct team *team, tutti_status returned)
{
    return returned != TUTTI_OK ? returned : tutti_comm_synchronize(team->comm);
}

/* By a process's first rank, while its others wait. */
static void play_host(const struct test *test, const char *hosts)
{
    static bool plays;
    const int per_process = test->per_process ? test->per_process : 1;
    if (rank_self() % per_process == 0) {
        if (hosts && *hosts) {
            setenv("NCCL_HOSTID", (char[]){hosts[(size_t)(rank_self() / per_process) % strlen(hosts)], 0}, 1);
            setenv("NCCL_SOCKET_IFNAME", "lo", 1);
        } else if (!hosts && plays) {
            unsetenv("NCCL_HOSTID");
        }
        plays = hosts;
    }
    if (per_process > 1)
        rank_barrier();
}

void team_play(const struct test *test, const char *hosts, double timeout)
{
    struct team like = {.test = test, .rank = rank_self(), .size = rank_count(), .options = TUTTI_OPTIONS_INIT}, team;
    rank_case("setting up");
    play_host(test, hosts);
    like.across_hosts = hosts;
    like.options.device = backend_enter(rank_self());
    like.options.min_blocks = test->min_blocks;
    like.options.max_blocks = test->max_blocks;
    like.options.timeout = timeout;
    team_open(&team, &like, NULL);
    if (!test->no_comm)
        team_reconnect(&team);
    rank_case("%s", test->name);
    test->body(&team);
    stream_wait(team.stream);
    rank_case("tearing down");
    if (!test->deaths)
        rank_barrier();
    team_close(&team);
}
