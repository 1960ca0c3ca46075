/* What the ranks ask of a launcher's servers, which are played here: PMI, and torchrun's store. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launched.h"

#include "bootstrap/id.h"
#include "sock/sock.h"

/* ---- PMI. The test's own process makes the sockets, as a launcher does, and each rank has a thread to serve it. ----
 */

enum { MOST_RANKS = 3 };

static int sockets[MOST_RANKS][2];

struct pmi {
    char value[256];
    atomic_int at_barrier, commands;
};

static void *serve_pmi(void *argument)
{
    struct pmi *pmi = rank_shared();
    int fd = *(int *)argument;
    FILE *requests = fdopen(fd, "r");
    for (char line[1024]; fgets(line, sizeof line, requests);) {
        pmi->commands++;
        if (strcmp(line, "cmd=init pmi_version=1 pmi_subversion=1\n") == 0) {
            dprintf(fd, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n");
        } else if (strcmp(line, "cmd=get_my_kvsname\n") == 0) {
            dprintf(fd, "cmd=my_kvsname kvsname=kvs_7 rc=0\n");
        } else if (sscanf(line, "cmd=put kvsname=kvs_7 key=tutti-invitation value=%255s", pmi->value) == 1) {
            dprintf(fd, "cmd=put_result rc=0 msg=success\n");
        } else if (strcmp(line, "cmd=barrier_in\n") == 0) {
            for (pmi->at_barrier++; pmi->at_barrier < rank_count();)
                rank_sleep(0.001);
            dprintf(fd, "cmd=barrier_out\n");
        } else if (strcmp(line, "cmd=get kvsname=kvs_7 key=tutti-invitation\n") == 0) {
            dprintf(fd, "cmd=get_result rc=0 msg=success value=%s\n", pmi->value);
        } else {
            CHECK_MATCHES(line, "^cmd=finalize\n$");
            dprintf(fd, "cmd=finalize_ack\n");
        }
    }
    return NULL;
}

static void set_pmi_variables(int size, int local_size)
{
    launched_clear();
    launched_set("PMI_RANK=%d PMI_SIZE=%d PMI_FD=%d MPI_LOCALRANKID=0 MPI_LOCALNRANKS=%d", rank_self(), size,
                 sockets[rank_self()][0], local_size);
}

static void start_pmi(int local_size)
{
    set_pmi_variables(rank_count(), local_size);
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, serve_pmi, &sockets[rank_self()][1]), 0);
    pthread_detach(thread);
}

static void hosts_meet_through_pmi_with_no_key_file(void)
{
    start_pmi(1);
    for (int round = 0; round < 3; round++) {
        CHECK_EQUAL(launched_meet(), 2);
        launched_await_listeners(0);
    }
    CHECK_EQUAL(((struct pmi *)rank_shared())->at_barrier, rank_count());
}

static void one_host_leaves_pmi_to_the_programs_mpi(void)
{
    start_pmi(rank_count());
    const char *home = launched_make_folder();
    setenv("HOME", home, 1);
    CHECK_EQUAL(launched_meet(), 1);
    CHECK_EQUAL(((struct pmi *)rank_shared())->commands, 0);
    launched_remove_folder(home);
}

static void a_refusal_by_pmi_is_quoted(void)
{
    set_pmi_variables(2, 1);
    dprintf(sockets[0][1], "cmd=response_to_init rc=-1 msg=no\n");
    CHECK_FAILS(bootstrap_from_environment(&(struct launch){0}), TUTTI_ERROR_SYSTEM,
                "^PMI refused cmd=init on rank 0 .*msg=no.*NCCL_COMM_ID");
}

static void a_silent_pmi_is_not_awaited_for_ever(void)
{
    set_pmi_variables(2, 1);
    setenv("TUTTI_TIMEOUT", "0.05", 1);
    CHECK_FAILS(bootstrap_from_environment(&(struct launch){0}), TUTTI_ERROR_TIMEOUT, "^rank 0 waited .*cmd=init");
}

static void *ask_in_vain(void *unused)
{
    CHECK_FAILS(bootstrap_from_environment(&(struct launch){0}), TUTTI_ERROR_SYSTEM, "^PMI did not answer cmd=init");
    return unused;
}

/* PMIx is asked under the same lock. */
static void a_child_forked_during_the_wait_does_not_hang(void)
{
    set_pmi_variables(2, 1);
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, ask_in_vain, NULL), 0);
    CHECK_EQUAL(read(sockets[0][1], &(char){0}, 1), 1);
    pid_t child = fork();
    if (child == 0) {
        alarm(30);
        _exit(bootstrap_from_environment(&(struct launch){0}));
    }
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == TUTTI_ERROR_USAGE);
    shutdown(sockets[0][1], SHUT_RDWR);
    pthread_join(thread, NULL);
}

static int open_sockets(void **state)
{
    (void)state;
    for (int rank = 0; rank < MOST_RANKS; rank++)
        if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets[rank]) != 0)
            return -1;
    return 0;
}

static int close_sockets(void **state)
{
    (void)state;
    for (int i = 0; i < 2 * MOST_RANKS; i++)
        close(sockets[i / 2][i % 2]);
    return 0;
}

/* ---- torchrun's store ---- */

/* What PyTorch's client sends for compare_set("tutti/secret", "", value) with a value of 16 bytes. */
static const char request[] = "\0\xce\xf7\x85\x3c"
                              "\2\x0d\0\0\0\0\0\0\0/tutti/secret"
                              "\0\0\0\0\0\0\0\0"
                              "\x10\0\0\0\0\0\0\0";

/* Returns the value that the client offers. `answer` is what the store has, or NULL if that is the first. */
static struct secret serve_store_once(int listener, const struct secret *answer, uint64_t bytes)
{
    char head[sizeof request - 1];
    struct secret value;
    int connection = accept(listener, NULL, NULL);
    CHECK(recv(connection, head, sizeof head, MSG_WAITALL) == sizeof head && memcmp(head, request, sizeof head) == 0);
    CHECK_EQUAL(recv(connection, &value, sizeof value, MSG_WAITALL), sizeof value);
    CHECK_EQUAL(send(connection, &bytes, sizeof bytes, MSG_NOSIGNAL), sizeof bytes);
    send(connection, answer ? answer : &value, sizeof value, MSG_NOSIGNAL);
    close(connection);
    return value;
}

static void *serve_store(void *listener)
{
    struct secret first = serve_store_once(*(int *)listener, NULL, sizeof first);
    CHECK(!secret_equals(serve_store_once(*(int *)listener, &first, sizeof first), first));
    serve_store_once(*(int *)listener, &first, 3);
    return NULL;
}

static struct secret key_of_rank(int rank)
{
    struct launch launch;
    struct id_info info;
    launched_set("RANK=%d", rank);
    CHECK_OK(bootstrap_from_environment(&launch));
    CHECK_OK(id_read(&launch.id, rank, &info));
    return info.key;
}

static void set_torchrun_variables(int port, int size, int local_size)
{
    launched_clear();
    launched_set("WORLD_SIZE=%d LOCAL_RANK=0 LOCAL_WORLD_SIZE=%d MASTER_ADDR=127.0.0.1 MASTER_PORT=%d "
                 "TORCHELASTIC_USE_AGENT_STORE=True TORCH_NCCL_ASYNC_ERROR_HANDLING=1",
                 size, local_size, port);
}

static void torchruns_store_gives_hosts_one_random_secret(void)
{
    int port = 0, listener = launched_reserve_port(&port);
    pthread_t thread;
    CHECK(listen(listener, 4) == 0 && pthread_create(&thread, NULL, serve_store, &listener) == 0);
    set_torchrun_variables(port, 2, 1);
    struct secret key = key_of_rank(1);
    CHECK(secret_equals(key_of_rank(0), key));
    CHECK_FAILS(bootstrap_from_environment(&(struct launch){0}), TUTTI_ERROR_SYSTEM,
                "torchrun's store.*Protocol error");
    pthread_join(thread, NULL);
    shutdown(listener, SHUT_RDWR);
    /* With a secret of the user's, the store is not asked. */
    launched_set("TUTTI_JOB=%s", launched_secret());
    CHECK(!secret_equals(key_of_rank(0), key));
}

/* With NCCL_HOSTID the ranks meet over TCP. */
static void one_torchrun_takes_the_key_file_and_not_the_store(void)
{
    int port = 0, listener = launched_reserve_port(&port);
    CHECK_EQUAL(listen(listener, 4), 0);
    set_torchrun_variables(port, 2, 2);
    launched_set("NCCL_HOSTID=a TUTTI_TIMEOUT=5");
    struct secret keys[2];
    for (int i = 0; i < 2; i++) {
        const char *home = launched_make_folder();
        setenv("HOME", home, 1);
        keys[i] = key_of_rank(0);
        CHECK(secret_equals(key_of_rank(1), keys[i]));
        launched_remove_folder(home);
    }
    CHECK(!secret_equals(keys[0], keys[1]) && !sock_has_caller(listener));
}

static void *serve_three_ranks(void *listener)
{
    const struct secret first = serve_store_once(*(int *)listener, NULL, sizeof first);
    for (int i = 0; i < 2; i++)
        serve_store_once(*(int *)listener, &first, sizeof first);
    return NULL;
}

/* Collective. Processes 1 and 2 both come as rank 1. */
static tutti_id id_from_store(int size)
{
    int ports[2] = {0}, listener = -1;
    pthread_t thread;
    const bool serves = rank_self() == 0;
    if (serves) {
        listener = launched_reserve_port(&ports[0]);
        CHECK(listen(listener, 4) == 0 && pthread_create(&thread, NULL, serve_three_ranks, &listener) == 0);
        launched_reserve_port(&ports[1]);
    }
    rank_broadcast(ports, sizeof ports, 0);
    set_torchrun_variables(ports[0], size, 1);
    launched_set("RANK=%d", rank_self() > 0);
    struct launch launch;
    struct id_info info;
    CHECK_OK(bootstrap_from_environment(&launch));
    CHECK(!serves || pthread_join(thread, NULL) == 0);
    /* The port that follows from the store's may be taken. */
    CHECK_OK(id_read(&launch.id, 0, &info));
    CHECK_OK(endpoint_resolve("MASTER_ADDR", "127.0.0.1", ports[1], &info.endpoint));
    id_write(&info, &launch.id);
    return launch.id;
}

static void a_place_that_is_claimed_twice_fails_the_init(void)
{
    const tutti_id id = id_from_store(3);
    CHECK_FAILS(bootstrap_join(&id, rank_self() > 0, 3, NULL, ample(), &(struct bootstrap *){NULL}), TUTTI_ERROR_USAGE,
                "rank 1 joined twice");
    rank_barrier();
}

int main(void)
{
    struct CMUnitTest tests[] = {
        HOSTS_TEST(hosts_meet_through_pmi_with_no_key_file, "abb"),
        PARTY_TEST(one_host_leaves_pmi_to_the_programs_mpi, 3, 1),
        PARTY_TEST(a_refusal_by_pmi_is_quoted, 1, 1),
        PARTY_TEST(a_silent_pmi_is_not_awaited_for_ever, 1, 1),
        PARTY_TEST(a_child_forked_during_the_wait_does_not_hang, 1, 1),
        PARTY_TEST(torchruns_store_gives_hosts_one_random_secret, 1, 1),
        PARTY_TEST(one_torchrun_takes_the_key_file_and_not_the_store, 1, 1),
        HOSTS_TEST(a_place_that_is_claimed_twice_fails_the_init, "abc"),
    };
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        tests[i].setup_func = open_sockets;
        tests[i].teardown_func = close_sockets;
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
