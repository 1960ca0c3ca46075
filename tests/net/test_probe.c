/* What init does about a network that does not work. The plugin of plugin.c plays it. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/capture.h"
#include "faults/faults.h"

struct scenario {
    const char *hosts, *plugin;
    bool insists;        /* on the plugin, with NCCL_NET */
    const char *error;   /* of every rank's init, or NULL */
    const char *warning; /* of some rank, or NULL if none may have one */
    bool makes_no_call;
};

static void play(const void *argument)
{
    const struct scenario *scenario = argument;
    play_hosts(scenario->hosts);
    setenv("NCCL_NET_PLUGIN", PLUGIN_FILE, 1);
    setenv("TUTTI_TEST_PLUGIN", scenario->plugin, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    if (scenario->insists)
        setenv("NCCL_NET", "Awkward", 1);
    capture_start(STDERR_FILENO);
    struct player player = player_open(120);
    const tutti_status status = player_join(&player);
    if (scenario->error) {
        CHECK(status != TUTTI_OK);
        CHECK_MATCHES(tutti_last_error(), scenario->error);
        return;
    }
    if (status != TUTTI_OK ||
        (!scenario->makes_no_call && player_step(&player, (enum step)TUTTI_ALL_TO_ALL, 5000) != TUTTI_OK))
        rank_fail("%s", tutti_last_error());
    const char *warnings = capture_take(STDERR_FILENO);
    if (*warnings) {
        CHECK_MATCHES(warnings, scenario->warning ? scenario->warning : "^$");
        ++*(_Atomic int *)rank_shared();
    }
    rank_barrier();
    CHECK_EQUAL(*(_Atomic int *)rank_shared() > 0, scenario->warning != NULL);
    tutti_comm_destroy(player.comm);
}

static void run(void **state)
{
    const struct scenario *scenario = *state;
    ranks_run(&(struct ranks){play, (int)strlen(scenario->hosts), .argument = scenario});
}

#define SCENARIO(name, ...)                        \
    {                                              \
        #name, run, NULL, NULL, &(struct scenario) \
        {                                          \
            __VA_ARGS__                            \
        }                                          \
    }

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    const struct CMUnitTest tests[] = {
        SCENARIO(a_network_that_works_gets_no_warning, "aaab", "", .warning = NULL),
        SCENARIO(damaged_data_leads_to_tcp, "aab", "lossy",
                 .warning = "falls back to TCP.*sent over Awkward test.* to rank . over Awkward test.* was damaged"),
        SCENARIO(a_failing_adapter_leads_to_tcp, "ab", "faulty", .warning = "falls back to TCP.* over Awkward test0"),
        SCENARIO(a_network_that_was_asked_for_fails_init, "ab", "lossy", .insists = true,
                 .error = "the network fails: what rank . sent over Awkward test0.* was damaged"),
        SCENARIO(a_plugin_starts_before_the_topology_is_read, "ab", "topo", .error = "/proc/version"),
        SCENARIO(separate_rails_are_named, "aabb", "rails", .makes_no_call = true,
                 .warning = "does not carry data across rails.* over Awkward test"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
