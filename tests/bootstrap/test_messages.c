#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "party.h"

#include "base/thread.h"
#include "sock/local.h"

static void leave_together(struct bootstrap *bootstrap)
{
    rank_barrier();
    bootstrap_leave(bootstrap, "left");
}

static void limit_descriptors(rlim_t most)
{
    struct rlimit limit;
    CHECK_EQUAL(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = most;
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

/* The limits of an ordinary user: root may have any number of descriptors in flight. */
static void be_ordinary(void)
{
    limit_descriptors(1024);
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {{0}};
    CHECK_EQUAL(syscall(SYS_capset, &header, none), 0);
}

static void messages_keep_their_order_by_sender_and_tag(void)
{
    enum { MESSAGES = 200 };
    struct bootstrap *bootstrap = party_join(NULL);
    for (int i = 0; i < MESSAGES; i++)
        CHECK_OK(bootstrap_send(bootstrap, 0, i % 2 ? 0 : BOOTSTRAP_TAGS - 1, &i, sizeof i, -1, ample()));
    int next[RANKS_MAX] = {0};
    for (int i = 0, got = 0; rank_self() == 0 && i < rank_count() * MESSAGES / 2; i++) {
        int peer = rank_count() - 1 - i / (MESSAGES / 2);
        CHECK_OK(bootstrap_receive(bootstrap, &peer, 0, &got, sizeof got, NULL, ample()));
        CHECK_EQUAL(got, 2 * i % MESSAGES + 1);
        int fd = 0;
        peer = BOOTSTRAP_ANY_RANK;
        CHECK_OK(bootstrap_receive(bootstrap, &peer, BOOTSTRAP_TAGS - 1, &got, sizeof got, &fd, ample()));
        CHECK_EQUAL(got, 2 * next[peer]++);
        CHECK_EQUAL(fd, -1);
    }
    leave_together(bootstrap);
}

static void gathers_carry_nothing_or_the_most(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    CHECK_OK(bootstrap_all_gather(bootstrap, NULL, 0, NULL, ample()));
    unsigned char all[5][BOOTSTRAP_MAX_BYTES] = {{0}};
    for (int i = 0; i < BOOTSTRAP_MAX_BYTES; i++)
        all[rank_self()][i] = (unsigned char)(i * 7 + rank_self());
    CHECK_OK(bootstrap_all_gather(bootstrap, all[rank_self()], BOOTSTRAP_MAX_BYTES, all, ample()));
    for (int rank = 0; rank < 5; rank++)
        for (int i = 0; i < BOOTSTRAP_MAX_BYTES; i++)
            CHECK_EQUAL(all[rank][i], (i * 7 + rank) % 256);
    CHECK_FAILS(bootstrap_all_gather(bootstrap, all, BOOTSTRAP_MAX_BYTES + 1, all, ample()), TUTTI_ERROR_INTERNAL,
                "4097");
    CHECK_FAILS(bootstrap_send(bootstrap, 5, 0, NULL, 0, -1, ample()), TUTTI_ERROR_INTERNAL, "rank 5");
    bootstrap_leave(bootstrap, "left");
}

/* The worst order: all messages wait at once. */
static void each_passes_its_memory_to_all_within_1024_descriptors(void)
{
    be_ordinary();
    struct bootstrap *first = party_join(NULL);
    struct bootstrap *bootstrap = party_join(NULL);
    CHECK_OK(bootstrap_agree(bootstrap, TUTTI_OK, ample()));
    int self = rank_self();
    int memory = memfd_create("test", MFD_CLOEXEC);
    CHECK_EQUAL(write(memory, &self, sizeof self), sizeof self);
    for (int peer = 0; peer < rank_count(); peer++)
        CHECK_OK(bootstrap_send(bootstrap, peer, 1, NULL, 0, memory, ample()));
    close(memory);
    rank_barrier();
    for (int peer = 0; peer < rank_count(); peer++) {
        int fd = -1;
        int owner = -1;
        CHECK_OK(bootstrap_receive(bootstrap, &peer, 1, NULL, 0, &fd, ample()));
        CHECK_EQUAL(pread(fd, &owner, sizeof owner, 0), sizeof owner);
        CHECK_EQUAL(owner, peer);
        CHECK_EQUAL(fcntl(fd, F_GETFD), FD_CLOEXEC);
        close(fd);
    }
    bootstrap_leave(first, "left");
    bootstrap_leave(bootstrap, "left");
}

static void *close_later(void *fd)
{
    clock_sleep(3 * SECOND / 2);
    close(*(int *)fd);
    return NULL;
}

/* The list of so many ranks travels as a descriptor. */
static void a_join_waits_while_too_many_descriptors_are_in_flight(void)
{
    be_ordinary();
    limit_descriptors(200);
    const bool congests = rank_self() == 0;
    int ends[2];
    pthread_t thread;
    if (congests) {
        CHECK_EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), 0);
        while (local_send(ends[0], &(struct local_address){0}, &(struct local_parts){.fd = STDERR_FILENO}) == SOCK_OK)
            continue;
        CHECK_OK(thread_start(&thread, "closer", close_later, &ends[1]));
    }
    rank_barrier();
    leave_together(party_join(NULL));
    if (congests)
        pthread_join(thread, NULL);
}

static void unread_descriptors_are_closed(void)
{
    party_id();
    int descriptors = party_count_descriptors();
    struct bootstrap *bootstrap = party_join(NULL);
    int peer = 1 - rank_self();
    for (int i = 0; i < 3; i++)
        CHECK_OK(bootstrap_send(bootstrap, peer, 0, &i, sizeof i, STDERR_FILENO, ample()));
    int got = 0;
    CHECK_OK(bootstrap_receive(bootstrap, &peer, 0, &got, sizeof got, NULL, ample()));
    int fd = 0;
    CHECK_FAILS(bootstrap_receive(bootstrap, &peer, 0, &got, 2, &fd, ample()), TUTTI_ERROR_MISMATCH,
                "4 bytes .*expected 2");
    CHECK_EQUAL(fd, -1);
    leave_together(bootstrap);
    party_await_descriptors(descriptors);
}

static void a_sender_waits_for_a_stopped_peer_and_loses_nothing(void)
{
    int stopped = getpid();
    rank_broadcast(&stopped, sizeof stopped, 1);
    struct bootstrap *bootstrap = party_join(NULL);
    rank_barrier();
    int sent = 0;
    if (rank_self() == 0) {
        party_stop(stopped);
        tutti_status status = TUTTI_OK;
        while (status == TUTTI_OK) {
            status = bootstrap_send(bootstrap, 1, 0, &sent, sizeof sent, -1, deadline_after(50 * MILLISECOND, NULL));
            sent += status == TUTTI_OK;
        }
        CHECK_FAILS(status, TUTTI_ERROR_TIMEOUT, "rank 0 could not send to rank 1");
        bootstrap_announce_failure(bootstrap, TUTTI_ERROR_DEVICE, "kept for later");
        kill(stopped, SIGCONT);
    }
    rank_broadcast(&sent, sizeof sent, 0);
    for (int i = 0, got = 0, peer = 0; rank_self() == 1 && i < sent; i++) {
        CHECK_OK(bootstrap_receive(bootstrap, &peer, 0, &got, sizeof got, NULL, ample()));
        CHECK_EQUAL(got, i);
    }
    rank_barrier();
    if (rank_self() == 1)
        CHECK_FAILS(bootstrap_agree(bootstrap, TUTTI_OK, ample()), TUTTI_ERROR_PEER, "^rank 0 left, .*kept for later");
    bootstrap_leave(bootstrap, "left");
}

static void a_lack_of_descriptors_is_an_error_and_passes(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    int peer = 1 - rank_self();
    if (rank_self() == 0)
        limit_descriptors(3);
    rank_barrier();
    tutti_status sent = bootstrap_send(bootstrap, peer, 0, NULL, 0, -1, ample());
    char errors[2][STATUS_TEXT_BYTES];
    memcpy(errors[0], tutti_last_error(), sizeof errors[0]);
    if (rank_self() == 0) {
        tutti_status received = bootstrap_receive(bootstrap, &peer, 0, NULL, 0, NULL, ample());
        memcpy(errors[1], tutti_last_error(), sizeof errors[1]);
        limit_descriptors(1024);
        CHECK_FAILS(status_repeat(sent, errors[0]), TUTTI_ERROR_SYSTEM, "rank 0 cannot send to rank 1: .*ulimit -n");
        CHECK_FAILS(status_repeat(received, errors[1]), TUTTI_ERROR_SYSTEM, "rank 0 cannot take in .*ulimit -n");
        while (bootstrap_receive(bootstrap, &peer, 0, NULL, 0, NULL, ample()) != TUTTI_OK)
            rank_sleep(0.001);
    } else {
        CHECK_OK(sent);
    }
    leave_together(bootstrap);
}

static void all_hear_a_failure_and_carry_on(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    CHECK_OK(bootstrap_agree(bootstrap, TUTTI_OK, ample()));
    for (int rendezvous = 0; rendezvous < 2; rendezvous++) {
        int all[RANKS_MAX];
        if (rank_self() == 2)
            CHECK_FAILS(bootstrap_agree(bootstrap, fail(TUTTI_ERROR_DEVICE, "no memory"), ample()), TUTTI_ERROR_DEVICE,
                        "^no memory$");
        else
            CHECK_FAILS(rendezvous ? bootstrap_all_gather(bootstrap, &rendezvous, sizeof rendezvous, all, ample())
                                   : bootstrap_agree(bootstrap, TUTTI_OK, ample()),
                        TUTTI_ERROR_PEER, "^rank 2 failed: no memory$");
    }
    party_check_gather(bootstrap, rank_self(), rank_count());
    bootstrap_leave(bootstrap, "left");
}

static void different_calls_are_a_mismatch(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    char all[RANKS_MAX][8] = {{0}};
    CHECK_FAILS(bootstrap_all_gather(bootstrap, all, rank_self() == 1 ? 8 : 4, all, ample()), TUTTI_ERROR_MISMATCH,
                "rank 1");
    leave_together(bootstrap);
}

static void *abort_soon(void *flag)
{
    clock_sleep(30 * MILLISECOND);
    *(atomic_bool *)flag = true;
    return NULL;
}

static void a_wait_warns_times_out_or_is_aborted(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    if (rank_self() == 0) {
        capture_start(STDERR_FILENO);
        struct deadline late = deadline_after(SECOND / 2, NULL);
        late.start -= LATE_AFTER;
        CHECK_FAILS(bootstrap_agree(bootstrap, TUTTI_OK, late), TUTTI_ERROR_TIMEOUT, "for rank 1 and rank 2 in vain");
        CHECK_EQUAL(count_occurrences(capture_take(STDERR_FILENO), "s for rank 1 and rank 2\n"), 1);

        atomic_bool abort = false;
        pthread_t thread;
        CHECK_OK(thread_start(&thread, "abort", abort_soon, &abort));
        int peer = 2;
        CHECK_FAILS(bootstrap_receive(bootstrap, &peer, 0, NULL, 0, NULL, deadline_after(UINT64_MAX, &abort)),
                    TUTTI_ERROR_ABORTED, "waited for rank 2$");
        pthread_join(thread, NULL);
    }
    leave_together(bootstrap);
}

static void survivors_derive_ids_without_the_dead(void)
{
    struct bootstrap *parent = party_join(NULL);
    rank_barrier();
    if (rank_self() == 0)
        rank_die(SIGKILL);
    const int members[] = {3, 1, 2};
    tutti_id ids[2];
    /* A call with another list, which the others do not make, does not put this rank out of step. */
    if (rank_self() == 1)
        CHECK_OK(bootstrap_derive_id(parent, members, 2, &ids[0]));
    struct bootstrap *children[2];
    for (int i = 0; i < 2; i++) {
        CHECK_OK(bootstrap_derive_id(parent, members, 3, &ids[i]));
        CHECK_OK(bootstrap_join(&ids[i], rank_self() % 3, 3, NULL, ample(), &children[i]));
    }
    bootstrap_leave(parent, "left");
    for (int i = 0; i < 2; i++) {
        party_check_gather(children[i], rank_self() % 3, 3);
        bootstrap_leave(children[i], "left");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PARTY_TEST(messages_keep_their_order_by_sender_and_tag, 6, 2),
        PARTY_TEST(gathers_carry_nothing_or_the_most, 5, 1),
        PARTY_TEST(each_passes_its_memory_to_all_within_1024_descriptors, 72, 72),
        PARTY_TEST(each_passes_its_memory_to_all_within_1024_descriptors, 72, 1),
        PARTY_TEST(a_join_waits_while_too_many_descriptors_are_in_flight, 72, 1),
        PARTY_TEST(unread_descriptors_are_closed, 2, 1),
        PARTY_TEST(a_sender_waits_for_a_stopped_peer_and_loses_nothing, 2, 1),
        PARTY_TEST(a_lack_of_descriptors_is_an_error_and_passes, 2, 1),
        PARTY_TEST(all_hear_a_failure_and_carry_on, 4, 2),
        PARTY_TEST(different_calls_are_a_mismatch, 3, 1),
        PARTY_TEST(a_wait_warns_times_out_or_is_aborted, 3, 1),
        PARTY_TEST(survivors_derive_ids_without_the_dead, 4, 1),
        HOSTS_TEST(messages_keep_their_order_by_sender_and_tag, "aabbbc"),
        HOSTS_TEST(gathers_carry_nothing_or_the_most, "abbcb"),
        HOSTS_TEST(all_hear_a_failure_and_carry_on, "aabbccd"),
        HOSTS_TEST(different_calls_are_a_mismatch, "abb"),
        HOSTS_TEST(survivors_derive_ids_without_the_dead, "aabc"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
