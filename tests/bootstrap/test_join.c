#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "party.h"

#include "base/thread.h"
#include "sock/local.h"

/* A rank of a later release adds this to the version that it sends, and takes it off those that it receives. */
static _Thread_local uint32_t versions_ahead;
static atomic_bool heard_from_leader;

ssize_t __real_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t __real_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags);

ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags)
{
    ((struct local_envelope *)message->msg_iov[0].iov_base)->version += versions_ahead;
    return __real_sendmsg(fd, message, flags);
}

ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags)
{
    ssize_t bytes = __real_recvmsg(fd, message, flags);
    if (bytes > 0) {
        ((struct local_envelope *)message->msg_iov[0].iov_base)->version -= versions_ahead;
        heard_from_leader = true;
    }
    return bytes;
}

static tutti_status try_join(const tutti_id *id, int rank, int size, struct deadline deadline)
{
    struct bootstrap *bootstrap = NULL;
    tutti_status status = bootstrap_join(id, rank, size, NULL, deadline, &bootstrap);
    CHECK_EQUAL(bootstrap != NULL, status == TUTTI_OK);
    bootstrap_leave(bootstrap, "left");
    return status;
}

/* A join on a thread of its own, so that the rank can say when the leader has accepted it. */
struct attempt {
    tutti_id id;
    int rank, size;
    struct deadline deadline;
    pthread_t thread;
    tutti_status status;
    char error[STATUS_TEXT_BYTES];
};

static void *run_attempt(void *argument)
{
    struct attempt *attempt = argument;
    attempt->status = try_join(&attempt->id, attempt->rank, attempt->size, attempt->deadline);
    memcpy(attempt->error, tutti_last_error(), sizeof attempt->error);
    return NULL;
}

/* Collective: rank 0 becomes the host leader, and the others below `joining` its followers. */
static void start_joining(struct attempt *attempt, int joining, int size, struct deadline deadline)
{
    *attempt = (struct attempt){.id = party_id(), .rank = rank_self(), .size = size, .deadline = deadline};
    if (rank_self() != 0)
        party_await_leader(&attempt->id);
    if (rank_self() < joining)
        CHECK_OK(thread_start(&attempt->thread, "attempt", run_attempt, attempt));
    while (rank_self() != 0 && rank_self() < joining && !heard_from_leader)
        rank_sleep(0.001);
    rank_barrier();
}

static tutti_status finish(struct attempt *attempt)
{
    pthread_join(attempt->thread, NULL);
    return status_repeat(attempt->status, attempt->error);
}

static void ranks_meet(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    party_check_gather(bootstrap, rank_self(), rank_count());
    bootstrap_leave(bootstrap, "left");
}

static void an_id_serves_again_at_once_and_nothing_is_left(void)
{
    tutti_id id = party_id();
    int descriptors = party_count_descriptors();
    uint64_t last_hash = 0;
    for (int round = 0; round < 40; round++) {
        struct bootstrap *bootstrap = NULL;
        CHECK_OK(bootstrap_join(&id, rank_self(), rank_count(), NULL, ample(), &bootstrap));
        party_check_gather(bootstrap, rank_self(), rank_count());
        CHECK(bootstrap_hash(bootstrap) != last_hash);
        last_hash = bootstrap_hash(bootstrap);
        bootstrap_leave(bootstrap, "left");
    }
    party_await_descriptors(descriptors);
}

static void bad_arguments_are_refused(void)
{
    tutti_id id = {{0}};
    CHECK_OK(try_join(&id, 0, 1, ample()));
    CHECK_OK(try_join(NULL, 0, 1, ample()));
    CHECK_FAILS(try_join(NULL, 1, 2, ample()), TUTTI_ERROR_ARGUMENT, "rank 1 is NULL");
    CHECK_FAILS(try_join(&id, 1, 2, ample()), TUTTI_ERROR_ARGUMENT, "rank 1 is all zeros");
    memset(&id, 0xa5, sizeof id);
    CHECK_FAILS(try_join(&id, 1, 2, ample()), TUTTI_ERROR_ARGUMENT, "rank 1 was not made by Tutti");
    CHECK_OK(bootstrap_create_id(&id));
    CHECK_FAILS(try_join(&id, 2, 2, ample()), TUTTI_ERROR_ARGUMENT, "no rank 2");
    CHECK_FAILS(try_join(&id, -1, 2, ample()), TUTTI_ERROR_ARGUMENT, "no rank -1");
    CHECK_FAILS(try_join(&id, 0, BOOTSTRAP_MOST_RANKS + 1, ample()), TUTTI_ERROR_UNSUPPORTED, "at most 1048576");
    for (size_t byte = 0; byte < sizeof id; byte++) {
        id.bytes[byte] ^= 1;
        CHECK_FAILS(try_join(&id, 1, 2, ample()), TUTTI_ERROR_ARGUMENT, "rank 1");
        id.bytes[byte] ^= 1;
    }
}

static void an_id_of_another_release_is_refused(void)
{
    enum { VERSION_AT = 6 };
    tutti_id id = party_id();
    id.bytes[VERSION_AT] = 9;
    uint64_t checksum = secret_hash((struct secret){{0}}, &id, sizeof id - sizeof checksum);
    memcpy(id.bytes + sizeof id - sizeof checksum, &checksum, sizeof checksum);
    CHECK_FAILS(try_join(&id, 1, 2, ample()), TUTTI_ERROR_MISMATCH, "rank 1 has version 9");
}

static void all_hear_who_never_joined(void)
{
    struct attempt attempt;
    start_joining(&attempt, 2, 5, ample());
    tutti_status status =
        rank_self() < 2 ? finish(&attempt) : try_join(&attempt.id, 3, 5, deadline_after(100 * MILLISECOND, NULL));
    CHECK_FAILS(status, TUTTI_ERROR_TIMEOUT, "^rank 2 and rank 4 did not join .* that rank 3 waited");
}

static void a_lone_rank_names_the_others(void)
{
    tutti_id id = party_id();
    CHECK_FAILS(try_join(&id, 1, 72, deadline_after(20 * MILLISECOND, NULL)), TUTTI_ERROR_TIMEOUT,
                "^rank 0, rank 2, rank 3, .*, rank 16 and 55 more did not join");
}

static void a_late_rank_is_named_and_then_welcome(void)
{
    capture_start(STDERR_FILENO);
    struct deadline deadline = ample();
    deadline.start -= LATE_AFTER;
    struct attempt attempt;
    start_joining(&attempt, 2, 3, deadline);
    while (rank_self() < 2 && !strstr(tutti_last_warning(), "to join"))
        rank_sleep(0.001);
    rank_barrier();
    CHECK_OK(rank_self() < 2 ? finish(&attempt) : try_join(&attempt.id, 2, 3, ample()));
    CHECK_EQUAL(count_occurrences(capture_take(STDERR_FILENO), "rank 2 to join"), rank_self() < 2);
}

/* Collective: the last rank comes with this number and size, once the others have joined. */
static tutti_status join_with_an_odd_rank(int rank, int size)
{
    int last = rank_count() - 1;
    struct attempt attempt;
    start_joining(&attempt, last, last + 1, ample());
    return rank_self() < last ? finish(&attempt) : try_join(&attempt.id, rank, size, ample());
}

static void all_hear_of_a_duplicate(void)
{
    CHECK_FAILS(join_with_an_odd_rank(1, 4), TUTTI_ERROR_USAGE, "^rank 1 joined twice");
}

static void all_hear_of_another_size(void)
{
    CHECK_FAILS(join_with_an_odd_rank(3, 5), TUTTI_ERROR_MISMATCH,
                "^rank 3 joined with size 5, but rank 0 with size 4");
}

static void all_hear_of_another_wire_version(void)
{
    versions_ahead = rank_self() == 3;
    char expected[64];
    snprintf(expected, sizeof expected, "^rank %d has wire version %d, but rank %d has %d", versions_ahead ? 0 : 3,
             WIRE_VERSION + (versions_ahead ? -1 : 1), versions_ahead ? 3 : 0, WIRE_VERSION);
    CHECK_FAILS(join_with_an_odd_rank(3, 4), TUTTI_ERROR_MISMATCH, expected);
}

static void an_id_made_without_a_network_serves_one_host(void)
{
    setenv("NCCL_SOCKET_IFNAME", "=none", 1);
    ranks_meet();
    setenv("NCCL_HOSTID", rank_self() == 3 ? "b" : "a", 1);
    CHECK_FAILS(join_with_an_odd_rank(3, 4), TUTTI_ERROR_USAGE,
                "^rank 3 .*NCCL_HOSTID.*could not listen.*NCCL_SOCKET_IFNAME");
}

static void one_host_id_for_all_is_one_host(void)
{
    tutti_id id = party_id();
    setenv("NCCL_HOSTID", "a", 1);
    CHECK_OK(try_join(&id, rank_self(), rank_count(), ample()));
}

static void a_duplicate_does_not_harm_a_communicator(void)
{
    tutti_id id = party_id();
    struct bootstrap *bootstrap = NULL;
    CHECK_OK(bootstrap_join(&id, rank_self(), rank_count(), NULL, ample(), &bootstrap));
    if (rank_self() == 1)
        CHECK_FAILS(try_join(&id, 0, rank_count(), ample()), TUTTI_ERROR_USAGE, "^rank 0 joined twice");
    party_check_gather(bootstrap, rank_self(), rank_count());
    bootstrap_leave(bootstrap, "left");
}

/* A child of the victim keeps its connections open until the survivors are done. */
static void die_during_init(int victim, const char *pattern)
{
    struct {
        atomic_int child, survivors_done;
    } *shared = rank_shared();
    struct attempt attempt;
    start_joining(&attempt, 3, 4, ample());
    if (rank_self() == victim) {
        pid_t child = fork();
        if (child == 0) {
            rank_sleep(200);
            _exit(0);
        }
        CHECK(child > 0);
        shared->child = child;
        rank_die(SIGKILL);
    }
    tutti_status status = finish(&attempt);
    if (++shared->survivors_done == 2 && shared->child)
        kill(shared->child, SIGKILL);
    CHECK_FAILS(status, TUTTI_ERROR_PEER, pattern);
}

static void all_hear_that_a_member_died(void)
{
    die_during_init(2, "^rank 2 exited or was killed during init");
}

static void all_hear_that_the_leader_died(void)
{
    die_during_init(0, "^rank 0 exited or was killed during init");
}

static void abort_during_init(int quitter, const char *pattern)
{
    atomic_bool abort = false;
    struct attempt attempt;
    start_joining(&attempt, 3, 4, deadline_after(UINT64_MAX, &abort));
    abort = rank_self() == quitter;
    CHECK_FAILS(finish(&attempt), abort ? TUTTI_ERROR_ABORTED : TUTTI_ERROR_PEER, pattern);
}

static void all_hear_that_a_member_aborted(void)
{
    abort_during_init(1, "^rank 1 was aborted during init");
}

static void all_hear_that_the_leader_aborted(void)
{
    abort_during_init(0, "^rank 0 was aborted during init");
}

static void a_stopped_leader_is_not_awaited_for_ever(void)
{
    int leader = getpid();
    rank_broadcast(&leader, sizeof leader, 0);
    struct attempt attempt;
    start_joining(&attempt, 1, 3, ample());
    if (rank_self() == 0) {
        CHECK_FAILS(finish(&attempt), TUTTI_ERROR_TIMEOUT, "rank 0 does not answer");
        return;
    }
    party_stop(leader);
    CHECK_FAILS(try_join(&attempt.id, 1, 3, deadline_after(0, NULL)), TUTTI_ERROR_TIMEOUT, "may be stopped");
    kill(leader, SIGCONT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PARTY_TEST(ranks_meet, 1, 1),
        PARTY_TEST(ranks_meet, 2, 1),
        PARTY_TEST(ranks_meet, 9, 3),
        PARTY_TEST(an_id_serves_again_at_once_and_nothing_is_left, 4, 1),
        PARTY_TEST(bad_arguments_are_refused, 1, 1),
        PARTY_TEST(an_id_of_another_release_is_refused, 1, 1),
        PARTY_TEST(all_hear_who_never_joined, 3, 1),
        PARTY_TEST(a_lone_rank_names_the_others, 1, 1),
        PARTY_TEST(a_late_rank_is_named_and_then_welcome, 3, 1),
        PARTY_TEST(all_hear_of_a_duplicate, 4, 1),
        PARTY_TEST(all_hear_of_another_size, 4, 1),
        PARTY_TEST(all_hear_of_another_wire_version, 4, 1),
        PARTY_TEST(an_id_made_without_a_network_serves_one_host, 4, 1),
        PARTY_TEST(one_host_id_for_all_is_one_host, 3, 1),
        PARTY_TEST(a_duplicate_does_not_harm_a_communicator, 3, 1),
        PARTY_TEST(all_hear_that_a_member_died, 3, 1),
        PARTY_TEST(all_hear_that_the_leader_died, 3, 1),
        PARTY_TEST(all_hear_that_a_member_aborted, 3, 1),
        PARTY_TEST(all_hear_that_the_leader_aborted, 3, 1),
        PARTY_TEST(a_stopped_leader_is_not_awaited_for_ever, 2, 1),
        PARTY_TEST(ranks_meet, 48, 24),
        HOSTS_TEST(ranks_meet, "ab"),
        HOSTS_TEST(ranks_meet, "abacabdaeee"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
