/* A bad argument gets an error that names it, and the communicator stays usable. Only rank 0 makes the bad calls, so
 * one that counted as a call would put the ranks out of step. */
#include <stdint.h>

#include "collectives/call.h"

#define CHECK_NAMES(call, argument) CHECK_FAILS(call, TUTTI_ERROR_ARGUMENT, argument)

static void bad_calls(struct team *team, void (*make)(struct team *team, tutti_comm *comm, char *a, char *b))
{
    struct call call = call_all_reduce(1000);
    call_prepare(team, &call);
    if (team->rank == 0)
        make(team, team->comm, call.send, call.recv);
    call_verify_untouched(team, &call);
    CHECK_OK(tutti_comm_status(team->comm));
    check_usable(team);
}

static void pass_null(struct team *team, tutti_comm *comm, char *a, char *b)
{
    void *s = team->stream;
    CHECK_NAMES(tutti_all_reduce(NULL, a, b, 4, TUTTI_INT32, TUTTI_SUM, s), "comm");
    CHECK_NAMES(tutti_barrier(NULL, s), "comm");
    CHECK_NAMES(tutti_send(NULL, a, 4, TUTTI_INT32, 1, s), "comm");
    CHECK_NAMES(tutti_all_reduce(comm, NULL, b, 4, TUTTI_INT32, TUTTI_SUM, s), "send");
    CHECK_NAMES(tutti_all_reduce(comm, a, NULL, 4, TUTTI_INT32, TUTTI_SUM, s), "recv");
    CHECK_NAMES(tutti_all_gather(comm, NULL, b, 4, TUTTI_INT32, s), "send");
    CHECK_NAMES(tutti_reduce_scatter(comm, a, NULL, 4, TUTTI_INT32, TUTTI_SUM, s), "recv");
    CHECK_NAMES(tutti_broadcast(comm, NULL, b, 4, TUTTI_INT32, 0, s), "send");
    CHECK_NAMES(tutti_broadcast(comm, a, NULL, 4, TUTTI_INT32, 1, s), "recv");
    CHECK_NAMES(tutti_reduce(comm, a, NULL, 4, TUTTI_INT32, TUTTI_SUM, 0, s), "recv");
    CHECK_NAMES(tutti_gather(comm, NULL, b, 4, TUTTI_INT32, 1, s), "send");
    CHECK_NAMES(tutti_scatter(comm, NULL, b, 4, TUTTI_INT32, 0, s), "send");
    CHECK_NAMES(tutti_all_to_all(comm, a, NULL, 4, TUTTI_INT32, s), "recv");
    CHECK_NAMES(tutti_send(comm, NULL, 4, TUTTI_INT32, 1, s), "buffer");
    CHECK_NAMES(tutti_recv(comm, NULL, 4, TUTTI_INT32, 1, s), "buffer");

    const size_t n[] = {1, 1}, at[] = {0, 1};
    CHECK_NAMES(tutti_all_to_all_v(comm, a, NULL, at, b, n, at, TUTTI_INT32, s), "send_counts");
    CHECK_NAMES(tutti_all_to_all_v(comm, a, n, NULL, b, n, at, TUTTI_INT32, s), "send_offsets");
    CHECK_NAMES(tutti_all_to_all_v(comm, a, n, at, b, NULL, at, TUTTI_INT32, s), "recv_counts");
    CHECK_NAMES(tutti_all_to_all_v(comm, a, n, at, b, n, NULL, TUTTI_INT32, s), "recv_offsets");
    CHECK_NAMES(tutti_all_to_all_v(comm, NULL, n, at, b, n, at, TUTTI_INT32, s), "send");
}

static void pass_values_out_of_range(struct team *team, tutti_comm *comm, char *a, char *b)
{
    void *s = team->stream;
    CHECK_NAMES(tutti_all_reduce(comm, a, b, 4, (tutti_type)NO_TYPE, TUTTI_SUM, s), "type");
    CHECK_NAMES(tutti_all_gather(comm, a, b, 4, (tutti_type)-1, s), "type");
    CHECK_NAMES(tutti_recv(comm, b, 4, (tutti_type)99, 1, s), "type");
    CHECK_NAMES(tutti_all_reduce(comm, a, b, 4, TUTTI_INT32, TUTTI_XOR + 1, s), "op");
    CHECK_NAMES(tutti_all_reduce(comm, a, b, 4, TUTTI_FLOAT32, TUTTI_AND, s), "op");
    CHECK_NAMES(tutti_reduce_scatter(comm, a, b, 4, TUTTI_INT32, -1, s), "op");
    CHECK_NAMES(tutti_reduce(comm, a, b, 4, TUTTI_INT32, INT32_MAX, 0, s), "op");
    CHECK_NAMES(tutti_broadcast(comm, a, b, 4, TUTTI_INT32, 2, s), "root");
    CHECK_NAMES(tutti_reduce(comm, a, b, 4, TUTTI_INT32, TUTTI_SUM, -1, s), "root");
    CHECK_NAMES(tutti_gather(comm, a, b, 4, TUTTI_INT32, INT32_MAX, s), "root");
    CHECK_NAMES(tutti_scatter(comm, a, b, 4, TUTTI_INT32, INT32_MIN, s), "root");
    CHECK_NAMES(tutti_send(comm, a, 4, TUTTI_INT32, 2, s), "peer");
    CHECK_NAMES(tutti_recv(comm, b, 4, TUTTI_INT32, -1, s), "peer");
    CHECK_NAMES(tutti_all_reduce(comm, a, a, SIZE_MAX / 2, TUTTI_INT32, TUTTI_SUM, s), "count");
    CHECK_NAMES(tutti_all_to_all(comm, a, a, SIZE_MAX / 2 + 1, TUTTI_INT8, s), "count");
    CHECK_NAMES(tutti_send(comm, a, SIZE_MAX, TUTTI_INT64, 1, s), "count");

    const size_t n[] = {1, 1}, at[] = {0, 1}, far[] = {0, SIZE_MAX / 2};
    CHECK_NAMES(tutti_all_to_all_v(comm, a, n, far, b, n, at, TUTTI_INT32, s), "send_");
    CHECK_NAMES(tutti_all_to_all_v(comm, a, n, at, b, far, at, TUTTI_INT32, s), "recv_");
}

static void pass_ill_placed_buffers(struct team *team, tutti_comm *comm, char *a, char *b)
{
    void *s = team->stream;
    CHECK_NAMES(tutti_all_reduce(comm, a + 1, b, 4, TUTTI_INT32, TUTTI_SUM, s), "send");
    CHECK_NAMES(tutti_all_reduce(comm, a, b + 4, 4, TUTTI_FLOAT64, TUTTI_SUM, s), "recv");
    CHECK_NAMES(tutti_all_reduce(comm, a, a + 4, 4, TUTTI_INT32, TUTTI_SUM, s), "overlap");
    CHECK_NAMES(tutti_all_gather(comm, a + 16, a, 4, TUTTI_INT32, s), "overlap");
    CHECK_NAMES(tutti_reduce_scatter(comm, a, a + 16, 4, TUTTI_INT32, TUTTI_SUM, s), "overlap");
    CHECK_NAMES(tutti_all_to_all(comm, a, a + 16, 4, TUTTI_INT32, s), "overlap");
}

static void misuse_scaled_sums(struct team *team, tutti_comm *comm, char *a, char *b)
{
    float scale = 2;
    tutti_op op;
    CHECK_NAMES(tutti_op_create_scaled_sum(comm, NULL, TUTTI_FLOAT32, TUTTI_SCALE_NOW, &op), "scale");
    CHECK_NAMES(tutti_op_create_scaled_sum(comm, &scale, (tutti_type)99, TUTTI_SCALE_NOW, &op), "type");
    CHECK_NAMES(tutti_op_create_scaled_sum(comm, &scale, TUTTI_FLOAT32, (tutti_scale_source)9, &op), "source");
    CHECK_NAMES(tutti_op_create_scaled_sum(comm, &scale, TUTTI_FLOAT32, TUTTI_SCALE_NOW, NULL), "op");
    CHECK_OK(tutti_op_create_scaled_sum(comm, &scale, TUTTI_FLOAT32, TUTTI_SCALE_NOW, &op));
    CHECK_NAMES(tutti_all_reduce(comm, a, b, 4, TUTTI_INT32, op, team->stream), "float32");

    tutti_comm *other;
    tutti_op foreign;
    CHECK_OK(tutti_comm_create(NULL, 0, 1, &team->options, &other));
    CHECK_OK(tutti_op_create_scaled_sum(other, &scale, TUTTI_FLOAT32, TUTTI_SCALE_NOW, &foreign));
    CHECK_NAMES(tutti_all_reduce(comm, a, b, 4, TUTTI_FLOAT32, foreign, team->stream), "op");
    CHECK_OK(tutti_comm_destroy(other));

    CHECK_OK(tutti_op_destroy(comm, op));
    CHECK_NAMES(tutti_all_reduce(comm, a, b, 4, TUTTI_FLOAT32, op, team->stream), "op");
    CHECK_NAMES(tutti_op_destroy(comm, op), "op");
    CHECK_NAMES(tutti_op_destroy(comm, TUTTI_SUM), "op");
}

static void misuse_local_calls(struct team *team, tutti_comm *comm, char *a, char *b)
{
    tutti_choice choice = TUTTI_CHOICE_INIT, unsized_choice = {0};
    tutti_comm_info unsized_info = {0};
    tutti_region *region;
    tutti_comm *child;
    CHECK_NAMES(tutti_comm_set_algorithm(comm, "pigeon"), "pigeon");
    CHECK_NAMES(tutti_comm_set_algorithm(comm, NULL), "name");
    CHECK_NAMES(tutti_explain(comm, (tutti_collective)99, 1, TUTTI_INT8, TUTTI_SUM, 0, &choice), "collective");
    CHECK_NAMES(tutti_explain(comm, TUTTI_REDUCE, 1, (tutti_type)99, TUTTI_SUM, 0, &choice), "type");
    CHECK_NAMES(tutti_explain(comm, TUTTI_REDUCE, 1, TUTTI_INT8, TUTTI_SUM, 0, NULL), "choice");
    CHECK_NAMES(tutti_explain(comm, TUTTI_REDUCE, 1, TUTTI_INT8, TUTTI_SUM, 0, &unsized_choice), "size");
    CHECK_NAMES(tutti_explain(comm, TUTTI_REDUCE, 1, TUTTI_INT8, TUTTI_SUM, -1, &choice), "root");
    CHECK_NAMES(tutti_comm_query(comm, NULL), "info");
    CHECK_NAMES(tutti_comm_query(comm, &unsized_info), "size");
    CHECK_NAMES(tutti_register(comm, NULL, 16, &region), "memory");
    CHECK_NAMES(tutti_register(comm, a, 16, NULL), "region");
    CHECK_NAMES(tutti_free(b), "memory");
    CHECK_NAMES(tutti_alloc(TUTTI_BACKEND_DEFAULT, team->options.device, 16, NULL), "memory");
    CHECK_NAMES(tutti_comm_split(comm, -2, 0, NULL, &child), "color");
    CHECK_NAMES(tutti_comm_split(comm, 0, 0, NULL, NULL), "child");
    CHECK_NAMES(tutti_comm_shrink(comm, NULL, 1, NULL, &child), "excluded");
    CHECK_NAMES(tutti_comm_shrink(comm, (const int[]){2}, 1, NULL, &child), "excluded");
    CHECK_NAMES(tutti_comm_shrink(comm, (const int[]){0}, 1, NULL, &child), "excluded");
    CHECK_NAMES(tutti_comm_shrink(comm, (const int[]){1}, -1, NULL, &child), "count");
    CHECK_FAILS(tutti_group_end(), TUTTI_ERROR_USAGE, "group");
    CHECK_FAILS(tutti_send(comm, a, 4, TUTTI_INT32, 0, team->stream), TUTTI_ERROR_USAGE, "group");
}

static void null_pointers_are_named(struct team *team)
{
    bad_calls(team, pass_null);
}

static void values_out_of_range_are_named(struct team *team)
{
    bad_calls(team, pass_values_out_of_range);
}

static void misaligned_and_overlapping_buffers_are_named(struct team *team)
{
    bad_calls(team, pass_ill_placed_buffers);
}

static void bad_scaled_sums_are_named(struct team *team)
{
    bad_calls(team, misuse_scaled_sums);
}

static void bad_local_calls_are_named(struct team *team)
{
    bad_calls(team, misuse_local_calls);
}

static void a_count_of_zero_touches_nothing(struct team *team)
{
    CHECK_OK(tutti_all_reduce(team->comm, NULL, NULL, 0, TUTTI_INT32, TUTTI_SUM, team->stream));
    for (tutti_collective collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++)
        call_check(team,
                   (struct call){collective, TUTTI_INT32, collective_reduces(collective) ? SCALED_NOW : 0, .count = 0});
    check_usable(team);
}

static void check_options(tutti_options options, const char *field)
{
    tutti_comm *comm = NULL;
    CHECK_NAMES(tutti_comm_create(NULL, 0, 1, &options, &comm), field);
    CHECK(!comm);
}

static void bad_arguments_to_create_are_named(struct team *team)
{
    tutti_id id = team_share_id();
    tutti_comm *comm = NULL;
    CHECK_NAMES(tutti_id_create(NULL), "id");
    CHECK_NAMES(tutti_comm_create(NULL, 0, 2, NULL, &comm), "id");
    CHECK_NAMES(tutti_comm_create(&id, 2, 2, NULL, &comm), "rank");
    CHECK_NAMES(tutti_comm_create(&id, -1, 2, NULL, &comm), "rank");
    CHECK_NAMES(tutti_comm_create(&id, 0, 0, NULL, &comm), "size");
    CHECK_NAMES(tutti_comm_create(&id, 0, 1, NULL, NULL), "comm");
    CHECK(!comm);
    CHECK_NAMES(tutti_comm_create(&(tutti_id){"not an id"}, 0, 2, &team->options, &comm), "id");
    CHECK_OK(tutti_comm_destroy(comm));

    size_t size = sizeof(tutti_options);
    check_options((tutti_options){0}, "size");
    check_options((tutti_options){size, .backend = (tutti_backend)99}, "backend");
    check_options((tutti_options){size, .device = 9999}, "device");
    check_options((tutti_options){size, .min_blocks = -1}, "min_blocks");
    check_options((tutti_options){size, .min_blocks = 4, .max_blocks = 2}, "max_blocks");
    check_options((tutti_options){size, .timeout = -1}, "timeout");
    check_options((tutti_options){size, .reserved = 77}, "reserved");

    struct {
        tutti_options known;
        uint64_t later;
    } grown = {team->options, 1};
    grown.known.size = sizeof grown;
    CHECK_FAILS(tutti_comm_create(NULL, 0, 1, &grown.known, &comm), TUTTI_ERROR_UNSUPPORTED, "later");
    grown.later = 0;
    CHECK_OK(tutti_comm_create(NULL, 0, 1, &grown.known, &comm));
    CHECK_OK(tutti_comm_destroy(comm));
}

const struct test arguments_tests[] = {
    {TEST(null_pointers_are_named), .ranks = {2}},
    {TEST(values_out_of_range_are_named), .ranks = {2}},
    {TEST(misaligned_and_overlapping_buffers_are_named), .ranks = {2}},
    {TEST(bad_scaled_sums_are_named), .ranks = {2}},
    {TEST(bad_local_calls_are_named), .ranks = {2}},
    {TEST(a_count_of_zero_touches_nothing), .ranks = {1, 2}, .hosts = "aab"},
    {TEST(bad_arguments_to_create_are_named), .ranks = {1}, .no_comm = true},
    {0},
};
