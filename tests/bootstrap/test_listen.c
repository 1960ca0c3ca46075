/* The rendezvous address listens only while a rank can come. */
#include "launched.h"

#include "sock/listener.h"

static void meet(const tutti_id *id, int rank, int size)
{
    struct bootstrap *bootstrap = NULL;
    CHECK_OK(bootstrap_join(id, rank, size, NULL, ample(), &bootstrap));
    party_check_gather(bootstrap, rank, size);
    bootstrap_leave(bootstrap, "left");
}

/* Collective: only process 0 makes it. */
static tutti_id make_id(void)
{
    tutti_id id;
    if (rank_self() == 0)
        CHECK_OK(bootstrap_create_id(&id));
    rank_broadcast(&id, sizeof id, 0);
    return id;
}

static void a_creator_listens_until_its_last_id_is_used(void)
{
    int descriptors = party_count_descriptors();
    for (int round = 0; round < 5; round++) {
        tutti_id first = make_id(), second = make_id();
        meet(&second, rank_self(), rank_count());
        launched_await_listeners(rank_self() == 0);
        meet(&first, rank_self(), rank_count());
        launched_await_listeners(0);
    }
    party_await_descriptors(descriptors);
}

static void a_creator_that_is_no_rank_stops_too(void)
{
    tutti_id id = make_id();
    if (rank_self() != 0)
        meet(&id, rank_self() - 1, rank_count() - 1);
    launched_await_listeners(0);
    rank_barrier();
}

static void an_id_for_one_rank_counts_as_used(void)
{
    tutti_id id = make_id();
    launched_await_listeners(1);
    meet(&id, 0, 1);
    launched_await_listeners(0);
}

static void a_failed_init_is_told_to_the_last_rank_and_then_ends(void)
{
    tutti_id id = make_id();
    struct bootstrap *bootstrap = NULL;
    if (rank_self() == 0)
        bootstrap_decline(&id, 0, rank_count(), fail(TUTTI_ERROR_DEVICE, "no device"));
    rank_barrier();
    if (rank_self() != 0)
        CHECK_FAILS(bootstrap_join(&id, rank_self(), rank_count(), NULL, ample(), &bootstrap), TUTTI_ERROR_PEER,
                    "^rank 0 failed: no device");
    launched_await_listeners(0);
}

static void a_fixed_port_is_open_for_each_init_alone(void)
{
    launched_clear();
    int port = launched_port();
    launched_set("RANK=%d WORLD_SIZE=%d NCCL_COMM_ID=127.0.0.1:%d TUTTI_JOB=%s", rank_self(), rank_count(), port,
                 launched_secret());
    for (int round = 0; round < 10; round++) {
        launched_meet();
        if (round % 3 == 0)
            launched_await_listeners(0);
    }
}

/* The kernel could give this port to any new socket. */
static void the_port_beside_master_port_stays_reserved(void)
{
    launched_clear();
    int port = launched_port();
    launched_set("RANK=%d WORLD_SIZE=%d MASTER_ADDR=127.0.0.1 MASTER_PORT=%d TUTTI_JOB=%s", rank_self(), rank_count(),
                 port - 1000, launched_secret());
    for (int round = 0; round < 2; round++) {
        launched_meet();
        launched_await_listeners(0);
        struct endpoint endpoint;
        struct listener *listener = NULL;
        CHECK_OK(endpoint_resolve("the test", "127.0.0.1", port, &endpoint));
        if (rank_self() == 0)
            CHECK_FAILS(listener_open_tcp_at((struct secret){{0}}, &endpoint, &listener), TUTTI_ERROR_SYSTEM, "in use");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PARTY_TEST(a_creator_listens_until_its_last_id_is_used, 3, 1),
        HOSTS_TEST(a_creator_listens_until_its_last_id_is_used, "abb"),
        PARTY_TEST(a_creator_that_is_no_rank_stops_too, 3, 1),
        HOSTS_TEST(a_creator_that_is_no_rank_stops_too, "abc"),
        PARTY_TEST(an_id_for_one_rank_counts_as_used, 1, 1),
        HOSTS_TEST(a_failed_init_is_told_to_the_last_rank_and_then_ends, "ab"),
        PARTY_TEST(a_fixed_port_is_open_for_each_init_alone, 3, 1),
        HOSTS_TEST(a_fixed_port_is_open_for_each_init_alone, "abb"),
        HOSTS_TEST(the_port_beside_master_port_stays_reserved, "ab"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
