/* Setting up real multicast, against the stand-in driver. */
#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "device/rig.h"
#include "tutti_channels.h"

static bool stand_in(const char *behaviour)
{
    if (!getenv("STANDIN_GPUS"))
        test_skip("it needs the stand-in driver");
    return getenv("STANDIN_GPUS") && setenv("STANDIN_MULTICAST", behaviour, 1) == 0;
}

static int count_descriptors(void)
{
    struct dirent **entries;
    const int count = scandir("/proc/self/fd", &entries, NULL, NULL);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return count;
}

static tutti_status open_switch(struct team *team, tutti_channels *channels)
{
    tutti_symmetric *buffer;
    *channels = (tutti_channels)TUTTI_CHANNELS_INIT;
    CHECK_OK(tutti_symmetric_create(team->comm, 3 * MIB, &buffer));
    const tutti_status status = tutti_channels_open(buffer, TUTTI_SWITCH_CHANNELS, 1, channels);
    rank_barrier();
    CHECK_OK(tutti_symmetric_destroy(buffer));
    return status;
}

static void it_is_bound_only_when_asked_for(struct team *team)
{
    tutti_channels channels;
    if (!stand_in("works"))
        return;
    rig_reconnect(team, NULL);
    CHECK_FAILS(open_switch(team, &channels), TUTTI_ERROR_UNSUPPORTED, "only with NCCL_NVLS_ENABLE=1");
    rig_reconnect(team, "NCCL_NVLS_ENABLE", "1", NULL);
    CHECK_OK(open_switch(team, &channels));
    CHECK(channels.multicast && channels.multicast != channels.data);
    const int descriptors = count_descriptors();
    for (int i = 0; i < 8; i++)
        CHECK_OK(open_switch(team, &channels));
    CHECK(count_descriptors() < descriptors + 8);
    call_check(team, call_all_reduce(300007));
}

static void registered_memory_is_bound_only_at_equal_offsets(struct team *team)
{
    char *memory;
    if (!stand_in("works"))
        return;
    rig_reconnect(team, "NCCL_NVLS_ENABLE", "1", NULL);
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_DEFAULT, team->options.device, 2 * MIB, (void **)&memory));
    for (int skew = 0; skew <= 16; skew += 16) {
        tutti_symmetric *buffer;
        tutti_channels channels = TUTTI_CHANNELS_INIT;
        CHECK_OK(tutti_symmetric_register(team->comm, memory + 256 + skew * team->rank, MIB, &buffer));
        const tutti_status status = tutti_channels_open(buffer, TUTTI_SWITCH_CHANNELS, 1, &channels);
        if (skew) {
            CHECK_FAILS(status, TUTTI_ERROR_UNSUPPORTED, "at one offset");
        } else {
            CHECK_OK(status);
            CHECK(channels.multicast != channels.data && (uintptr_t)channels.multicast % 4096 == 256);
        }
        rank_barrier();
        CHECK_OK(tutti_symmetric_destroy(buffer));
    }
    CHECK_OK(tutti_free(memory));
}

static void every_rank_falls_back_if_one_step_fails(struct team *team)
{
    static const char *const faults[][2] = {{"refuses_to_add", "on rank 1, cuMulticastAddDevice failed"},
                                            {"refuses_to_bind", "on rank 1, cuMulticastBindAddr failed"},
                                            {"does_nothing", "a sum through the switch came out wrong"}};
    for (int i = 0; i < LENGTH(faults) && stand_in(faults[i][0]); i++) {
        tutti_channels channels;
        rig_reconnect(team, "NCCL_NVLS_ENABLE", "1", NULL);
        CHECK_FAILS(open_switch(team, &channels), TUTTI_ERROR_UNSUPPORTED, faults[i][1]);
        call_check(team, call_all_reduce(300007));
    }
}

static void die(int number)
{
    (void)number;
    rank_die(SIGKILL); // NOLINT(bugprone-signal-handler): the stand-in raises it between two calls of its own
}

static void nobody_binds_while_a_dead_rank_is_missing(struct team *team)
{
    if (!stand_in("dies"))
        return;
    CHECK_EQUAL(setenv("NCCL_NVLS_ENABLE", "1", 1), 0);
    const tutti_id id = team_share_id();
    tutti_comm *comm = NULL;
    signal(SIGUSR1, die);
    CHECK_FAILS(tutti_comm_create(&id, team->rank, team->size, &team->options, &comm), TUTTI_ERROR_PEER, "rank 1");
    CHECK_OK(tutti_comm_destroy(comm));
}

#define MULTICAST_TEST(function) \
    TEST(function), .ranks = {3}, .only = TUTTI_BACKEND_CUDA, .no_comm = true, .fresh = true

const struct test multicast_tests[] = {
    {MULTICAST_TEST(it_is_bound_only_when_asked_for)},
    {MULTICAST_TEST(registered_memory_is_bound_only_at_equal_offsets)},
    {MULTICAST_TEST(every_rank_falls_back_if_one_step_fails)},
    {MULTICAST_TEST(nobody_binds_while_a_dead_rank_is_missing), .deaths = true},
    {0},
};
