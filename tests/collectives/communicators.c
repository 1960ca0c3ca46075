/* Making, dividing, asking and ending communicators. */
#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "collectives/call.h"

/* Checks the place of this rank in `child`, uses it, and destroys it. */
static void check_child(struct team *team, tutti_comm *child, int rank, int size)
{
    CHECK_EQUAL(tutti_comm_rank(child), rank);
    CHECK_EQUAL(tutti_comm_size(child), size);
    tutti_comm *parent = team_swap(team, child);
    check_usable(team);
    call_check(team, (struct call){TUTTI_ALL_GATHER, TUTTI_INT64, .count = 30011, .seed = 7});
    CHECK_OK(tutti_comm_destroy(team_swap(team, parent)));
}

static tutti_status poll_status(tutti_comm *comm)
{
    tutti_status status;
    while ((status = tutti_comm_status(comm)) == TUTTI_IN_PROGRESS)
        rank_sleep(0.001);
    return status;
}

static void a_communicator_describes_itself(struct team *team)
{
    CHECK_EQUAL(tutti_comm_rank(team->comm), rank_self());
    CHECK_EQUAL(tutti_comm_size(team->comm), rank_count());
    CHECK_OK(tutti_comm_status(team->comm));

    tutti_backend backend;
    int devices, sharing = 0;
    CHECK_OK(tutti_default_backend(&backend));
    CHECK_EQUAL(backend, backend_is_hip()   ? TUTTI_BACKEND_HIP
                         : backend_is_gpu() ? TUTTI_BACKEND_CUDA
                                            : TUTTI_BACKEND_CPU);
    CHECK_OK(tutti_device_count(backend, &devices));
    for (int rank = 0; rank < team->size; rank++)
        sharing += rank % devices == team->rank % devices;

    tutti_comm_info info = team_info(team);
    CHECK_EQUAL(info.backend, backend);
    CHECK_EQUAL(info.device, team->options.device);
    CHECK_EQUAL(info.nonblocking, 0);
    CHECK_EQUAL(info.ranks_on_device, backend_is_gpu() ? sharing : 1);
}

static void names_can_be_listed(struct team *team)
{
    (void)team;
    CHECK_EQUAL(tutti_version(), TUTTI_VERSION);
    for (int type = 0; type < NO_TYPE; type++)
        CHECK(tutti_type_name(type) && tutti_type_size(type) == reference_width(type));
    CHECK(!tutti_type_name((tutti_type)NO_TYPE) && !tutti_type_size((tutti_type)NO_TYPE));
    for (int op = 0; op < NO_OP; op++)
        if (!reference_is_scaled(op))
            CHECK_CONTAINS(tutti_op_name(reference_library_op(op)), reference_op_name(op));
    CHECK(!tutti_op_name(TUTTI_XOR + 1) && !tutti_op_name(-1));
    CHECK(tutti_collective_name(TUTTI_RECV) && !tutti_collective_name((tutti_collective)100));
    CHECK_CONTAINS(tutti_algorithm_name(0), "auto");
    CHECK(tutti_algorithm_name(1) && !tutti_algorithm_name(-1));
    CHECK(tutti_status_text(999));
}

static void algorithms_are_named_in_any_letter_case(struct team *team)
{
    for (int number = 0; tutti_algorithm_name(number); number++) {
        char name[64] = "";
        for (int i = 0; tutti_algorithm_name(number)[i]; i++)
            name[i] = (char)toupper(tutti_algorithm_name(number)[i]);
        CHECK_OK(tutti_comm_set_algorithm(team->comm, name));
        check_usable(team);
    }
}

/* Otherwise the sweeps would try a single algorithm, and pass. */
static void the_choice_follows_size_and_force(struct team *team)
{
    tutti_choice small = TUTTI_CHOICE_INIT, large = TUTTI_CHOICE_INIT, forced = TUTTI_CHOICE_INIT;
    CHECK_OK(tutti_explain(team->comm, TUTTI_ALL_REDUCE, 64, TUTTI_FLOAT32, TUTTI_SUM, 0, &small));
    CHECK_OK(tutti_explain(team->comm, TUTTI_ALL_REDUCE, 64 * MIB, TUTTI_FLOAT32, TUTTI_SUM, 0, &large));
    CHECK(strcmp(small.algorithm, large.algorithm) != 0);
    CHECK(0 < small.microseconds && small.microseconds < large.microseconds);
    CHECK_OK(tutti_comm_set_algorithm(team->comm, large.algorithm));
    CHECK_OK(tutti_explain(team->comm, TUTTI_ALL_REDUCE, 64, TUTTI_FLOAT32, TUTTI_SUM, 0, &forced));
    CHECK_CONTAINS(forced.algorithm, large.algorithm);
}

static void blocks_stay_within_their_bounds(struct team *team)
{
    CHECK(team_info(team).max_blocks <= team->options.max_blocks);
    for (size_t count = 1; count < 1024 * MIB; count *= 4) {
        tutti_choice choice = TUTTI_CHOICE_INIT;
        rank_case("count %zu", count);
        CHECK_OK(tutti_explain(team->comm, TUTTI_ALL_REDUCE, count, TUTTI_FLOAT32, TUTTI_SUM, 0, &choice));
        CHECK(choice.blocks >= (count >= MIB ? team->options.min_blocks : 1));
        CHECK(choice.blocks <= team_info(team).max_blocks);
    }
}

static void ranks_may_ask_for_different_bounds(struct team *team)
{
    team->options.max_blocks = 1 + team->rank;
    team->options.min_blocks = team->rank;
    team_reconnect(team);
    call_check(team, call_all_reduce(500009));
}

static void one_rank_needs_no_id_or_options(struct team *team)
{
    tutti_comm *comm;
    CHECK_OK(tutti_comm_create(NULL, 0, 1, NULL, &comm));
    check_child(team, comm, 0, 1);
    CHECK_OK(tutti_comm_destroy(NULL));
    CHECK(tutti_comm_rank(NULL) == -1 && tutti_comm_size(NULL) == -1);
}

static void split_orders_ranks_by_key_then_rank(struct team *team)
{
    static const struct {
        int color, key, rank, size;
    } places[] = {{5, 7, 2, 3}, {0, 0, 0, 2}, {5, -1, 0, 3}, {TUTTI_NO_COLOR, 0, 0, 0},
                  {0, 0, 1, 2}, {5, 3, 1, 3}, {9, 9, 0, 1}};
    tutti_comm *child = team->comm;
    CHECK_OK(tutti_comm_split(team->comm, places[team->rank].color, places[team->rank].key, NULL, &child));
    if (places[team->rank].size)
        check_child(team, child, places[team->rank].rank, places[team->rank].size);
    else
        CHECK(!child);
    check_usable(team);
}

static void a_child_inherits_options_and_outlives_its_parent(struct team *team)
{
    for (int generation = 0; generation < 2; generation++) {
        tutti_comm *child;
        CHECK_OK(tutti_comm_split(team->comm, 0, -team->rank, NULL, &child));
        CHECK_OK(tutti_comm_destroy(team_swap(team, child)));
        CHECK(team_info(team).max_blocks <= team->options.max_blocks);
        check_usable(team);
    }
    CHECK_EQUAL(team->rank, rank_self());
}

static void shrink_needs_nothing_from_the_excluded(struct team *team)
{
    const int excluded[] = {3, 0};
    for (int round = 0; round < 2 && team->rank != 0 && team->rank != 3; round++) {
        tutti_comm *child;
        CHECK_OK(tutti_comm_shrink(team->comm, excluded, 2, NULL, &child));
        check_child(team, child, team->rank == 4 ? 2 : team->rank - 1, 3);
    }
    rank_barrier();
    check_usable(team);
}

static void a_nonblocking_create_returns_before_its_peers_come(struct team *team)
{
    tutti_id id = team_share_id();
    tutti_comm *comm = NULL, *child;
    team->options.nonblocking = 1;
    for (int turn = 0; turn < team->size; turn++) {
        if (turn == team->rank) {
            CHECK_EQUAL(tutti_comm_create(&id, team->rank, team->size, &team->options, &comm), TUTTI_IN_PROGRESS);
            CHECK(turn == team->size - 1 || tutti_comm_status(comm) == TUTTI_IN_PROGRESS);
        }
        rank_barrier();
    }
    CHECK_OK(poll_status(comm));
    team_swap(team, comm);
    CHECK(team_info(team).nonblocking);
    check_usable(team);

    CHECK_EQUAL(tutti_comm_split(comm, 0, 0, NULL, &child), TUTTI_IN_PROGRESS);
    CHECK_OK(poll_status(child));
    check_child(team, child, team->rank, team->size);
}

static void several_communicators_are_made_in_one_group(struct team *team)
{
    tutti_id ids[] = {team_share_id(), team_share_id()};
    tutti_comm *comms[2];
    CHECK_OK(tutti_group_start());
    for (int i = 0; i < 2; i++) {
        int which = (i + team->rank) % 2;
        CHECK_OK(tutti_comm_create(&ids[which], team->rank, team->size, &team->options, &comms[which]));
    }
    CHECK_OK(tutti_group_end());
    for (int i = 0; i < 2; i++)
        check_child(team, comms[i], team->rank, team->size);
}

static void set_number(const char *name, int value)
{
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 1);
}

static int free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(fd, (struct sockaddr *)&address, length) == 0);
    CHECK(getsockname(fd, (struct sockaddr *)&address, &length) == 0);
    close(fd);
    return ntohs(address.sin_port);
}

static void the_environment_can_name_the_ranks(struct team *team)
{
    int port = free_port();
    rank_broadcast(&port, sizeof port, 0);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("TUTTI_JOB", "a secret in place of the key file", 1);
    set_number("MASTER_PORT", port);
    set_number("WORLD_SIZE", team->size);
    set_number("LOCAL_WORLD_SIZE", team->size);
    set_number("RANK", team->rank);
    set_number("LOCAL_RANK", team->rank);
    for (int round = 0; round < 2; round++) {
        tutti_comm *comm;
        CHECK_OK(tutti_comm_create_from_env(&team->options, &comm));
        check_child(team, comm, rank_self(), rank_count());
    }
}

static void no_launcher_means_one_rank(struct team *team)
{
    if (getenv("RANK")) {
        test_skip("a launcher started the tests");
        return;
    }
    tutti_comm *comm;
    CHECK_OK(tutti_comm_create_from_env(NULL, &comm));
    check_child(team, comm, 0, 1);
}

/* The root's part is over first, and its leaving must not spoil the others' last call. */
static void destroy_waits_for_own_work_and_not_for_peers(struct team *team)
{
    for (int round = 0; round < 4; round++) {
        team_reconnect(team);
        struct call call = {TUTTI_BROADCAST, TUTTI_INT32, .count = round % 2 ? 900001 : 1};
        team_rewind(team);
        call_prepare(team, &call);
        call_issue(team, &call);
        if (team->rank == 0)
            CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
        call_verify(team, &call);
        rank_barrier();
    }
}

static void a_scale_on_the_device_is_read_when_the_call_runs(struct team *team)
{
    struct call call = {TUTTI_ALL_REDUCE, team->across_hosts ? TUTTI_INT32 : TUTTI_BFLOAT16, SCALED_ON_DEVICE,
                        .count = 1001};
    call_prepare(team, &call);
    stream_fill(team->stream, call.scale, 0, 2);
    stream_wait(team->stream);
    tutti_op op;
    CHECK_OK(tutti_op_create_scaled_sum(team->comm, call.scale, call.type, TUTTI_SCALE_ON_DEVICE, &op));
    call_reload(team, &call, 2);
    CHECK_OK(tutti_all_reduce(team->comm, call.send, call.recv, call.count, call.type, op, team->stream));
    call_verify(team, &call);
}

const struct test communicators_tests[] = {
    {TEST(a_communicator_describes_itself), .ranks = {1, 3}},
    {TEST(names_can_be_listed), .ranks = {1}, .no_comm = true},
    {TEST(algorithms_are_named_in_any_letter_case), .ranks = {2}},
    {TEST(the_choice_follows_size_and_force), .ranks = {4}, .meshes = true},
    {TEST(blocks_stay_within_their_bounds), .ranks = {2}, .min_blocks = 2, .max_blocks = 3},
    {TEST(ranks_may_ask_for_different_bounds), .ranks = {3}, .no_comm = true},
    {TEST(one_rank_needs_no_id_or_options), .ranks = {1}, .no_comm = true},
    {TEST(split_orders_ranks_by_key_then_rank), .ranks = {7}, .hosts = "aabbbcc"},
    {TEST(a_child_inherits_options_and_outlives_its_parent), .ranks = {3}, .max_blocks = 1},
    {TEST(shrink_needs_nothing_from_the_excluded), .ranks = {5}, .hosts = "aabbc"},
    {TEST(a_nonblocking_create_returns_before_its_peers_come), .ranks = {3}, .no_comm = true},
    {TEST(several_communicators_are_made_in_one_group), .ranks = {2}, .no_comm = true},
    {TEST(the_environment_can_name_the_ranks), .ranks = {3}, .no_comm = true, .fresh = true},
    {TEST(no_launcher_means_one_rank), .ranks = {1}, .no_comm = true},
    {TEST(destroy_waits_for_own_work_and_not_for_peers), .ranks = {3}, .no_comm = true},
    {TEST(a_scale_on_the_device_is_read_when_the_call_runs), .ranks = {1, 2}},
    {0},
};
