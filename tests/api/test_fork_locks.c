/* Forks while another thread holds, or keeps taking, one of the process's locks. The child must be able to take it too.
 */
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "support/ranks.h"
#include "tutti_channels.h"

enum { FORKS = 30, CHILD_SECONDS = 30 };

struct contest {
    void (*hammer)(void); /* what the parent's thread does again and again */
    void (*in_child)(void);
    void (*prepare)(void); /* may be NULL */
};

static tutti_comm *polled;
static atomic_bool stopping;
static atomic_uint rounds;

static tutti_comm *create_with_a_buffer(void)
{
    tutti_comm *comm;
    tutti_symmetric *buffer;
    CHECK_EQUAL(tutti_comm_create(NULL, 0, 1, NULL, &comm), TUTTI_OK);
    CHECK_EQUAL(tutti_symmetric_create(comm, 8, &buffer), TUTTI_OK);
    return comm;
}

static void *keep_hammering(void *contest)
{
    for (; !stopping; rounds++)
        ((const struct contest *)contest)->hammer();
    return NULL;
}

static void run_in_child(void (*work)(void))
{
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        signal(SIGALRM, SIG_DFL);
        alarm(CHILD_SECONDS);
        work();
        _exit(0);
    }
    int status = -1;
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK_EQUAL(status, 0);
}

static void fork_meanwhile(const void *argument)
{
    const struct contest *contest = argument;
    polled = create_with_a_buffer();
    if (contest->prepare)
        contest->prepare();
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, keep_hammering, (void *)contest), 0);
    for (int i = 0; i < FORKS; i++) {
        rank_case("fork %d", i);
        for (const unsigned before = rounds; rounds == before;)
            rank_sleep(0.0005);
        run_in_child(contest->in_child);
    }
    stopping = true;
    pthread_join(thread, NULL);
}

static void poll_status(void)
{
    CHECK_EQUAL(tutti_comm_status(polled), TUTTI_OK);
}

static void make_a_buffer(void)
{
    create_with_a_buffer();
}

static void make_a_communicator(void)
{
    tutti_comm *comm;
    CHECK_EQUAL(tutti_comm_create(NULL, 0, 1, NULL, &comm), TUTTI_OK);
    tutti_comm_destroy(comm);
}

/* The drop-in searches its list of finalized communicators under its lock, and finds the oldest last. */
static void finalize_many(void)
{
    CHECK_EQUAL(ncclCommFinalize((ncclComm_t)polled), ncclSuccess);
    for (int i = 0; i < 64; i++) {
        tutti_comm *comm;
        CHECK_EQUAL(tutti_comm_create(NULL, 0, 1, NULL, &comm), TUTTI_OK);
        CHECK_EQUAL(ncclCommFinalize((ncclComm_t)comm), ncclSuccess);
    }
}

static void finalize_again(void)
{
    CHECK(ncclCommFinalize((ncclComm_t)polled) != ncclSuccess);
}

static void *create_meanwhile(void *unused)
{
    make_a_communicator();
    return unused;
}

/* Discovery holds its lock while it reads NCCL_TOPO_FILE, which is a pipe that ends only after the fork. */
static void fork_during_discovery(const void *unused)
{
    (void)unused;
    char folder[] = "/tmp/tutti-fork-XXXXXX";
    CHECK(mkdtemp(folder) && chdir(folder) == 0 && mkfifo("pipe", 0600) == 0);
    setenv("NCCL_TOPO_FILE", "pipe", 1);
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, create_meanwhile, NULL), 0);
    const int writer = open("pipe", O_WRONLY);
    CHECK(writer >= 0 && unlink("pipe") == 0 && rmdir(folder) == 0);
    run_in_child(make_a_communicator);
    close(writer);
    pthread_join(thread, NULL);
}

static void while_a_thread_polls_a_communicator_with_a_buffer(void **state)
{
    (void)state;
    static const struct contest contest = {poll_status, make_a_buffer, NULL};
    ranks_run(&(struct ranks){fork_meanwhile, .count = 1, .argument = &contest});
}

static void while_a_thread_is_in_the_drop_in(void **state)
{
    (void)state;
    static const struct contest contest = {finalize_again, finalize_again, finalize_many};
    ranks_run(&(struct ranks){fork_meanwhile, .count = 1, .argument = &contest});
}

static void while_a_thread_discovers_the_topology(void **state)
{
    (void)state;
    ranks_run(&(struct ranks){fork_during_discovery, .count = 1});
}

int main(void)
{
    setenv("TUTTI_DEVICE", "cpu", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(while_a_thread_polls_a_communicator_with_a_buffer),
        cmocka_unit_test(while_a_thread_is_in_the_drop_in),
        cmocka_unit_test(while_a_thread_discovers_the_topology),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
