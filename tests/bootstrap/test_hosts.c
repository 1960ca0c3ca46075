/* What is new when ranks are on several hosts. The other files run their tests across played hosts too. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "party.h"

#include "bootstrap/agreement.h"
#include "bootstrap/protocol.h"
#include "bootstrap/rendezvous.h"
#include "bootstrap/sequence.h"
#include "sock/dial.h"

/* A rank of a later release, as far as a hello shows: the proofs cover the changed version. */
static atomic_bool is_later_release;

static atomic_bool is_congested;

ssize_t __real_send(int fd, const void *data, size_t bytes, int flags);
ssize_t __wrap_send(int fd, const void *data, size_t bytes, int flags);

ssize_t __wrap_send(int fd, const void *data, size_t bytes, int flags)
{
    if (is_later_release && bytes == sizeof(struct handshake_hello) && memcmp(data, HANDSHAKE_MAGIC, 8) == 0)
        ((struct handshake_hello *)data)->version = WIRE_VERSION + 1;
    if (is_congested) {
        errno = EAGAIN;
        return -1;
    }
    return __real_send(fd, data, bytes, flags);
}

/* The insides of this process's latest bootstrap. The session's lock guards the sequences. */
static struct session *session;
static struct link_sequence *sequences[64];
static int sequence_count;
static atomic_uint voters;

__typeof__(session_create) __real_session_create, __wrap_session_create;
__typeof__(sequence_attach) __real_sequence_attach, __wrap_sequence_attach;
__typeof__(sequence_free) __real_sequence_free, __wrap_sequence_free;
__typeof__(agreement_receive) __real_agreement_receive, __wrap_agreement_receive;

struct session *__wrap_session_create(int rank, int size, const struct bootstrap_events *events)
{
    return session = __real_session_create(rank, size, events);
}

static void forget_sequence(const struct link_sequence *sequence)
{
    for (int i = 0; i < sequence_count; i++)
        if (sequences[i] == sequence)
            sequences[i] = sequences[--sequence_count];
}

void __wrap_sequence_attach(struct link_sequence *sequence, int fd)
{
    forget_sequence(sequence);
    CHECK(sequence_count < 64);
    sequences[sequence_count++] = sequence;
    __real_sequence_attach(sequence, fd);
}

void __wrap_sequence_free(struct link_sequence *sequence)
{
    forget_sequence(sequence);
    __real_sequence_free(sequence);
}

void __wrap_agreement_receive(struct agreement *agreement, const struct sock_message *message)
{
    __real_agreement_receive(agreement, message);
    voters |= 1U << message->number;
}

static tutti_status try_join(const tutti_id *id, int rank, int size, struct deadline deadline)
{
    struct bootstrap *bootstrap = NULL;
    tutti_status status = bootstrap_join(id, rank, size, NULL, deadline, &bootstrap);
    bootstrap_leave(bootstrap, "left");
    return status;
}

static void leave_together(struct bootstrap *bootstrap)
{
    rank_barrier();
    bootstrap_leave(bootstrap, "left");
}

static void await_count(const atomic_int *count, int wanted)
{
    while (*count < wanted)
        rank_sleep(0.002);
}

/* ---- Init ---- */

static void hosts_are_numbered_by_their_lowest_ranks(void)
{
    static const int hosts[] = {0, 1, 0, 2, 1};
    rank_sleep(0.01 * (rank_count() - rank_self()));
    struct bootstrap *bootstrap = party_join(NULL);
    CHECK_EQUAL(bootstrap_host_count(bootstrap), 3);
    for (int rank = 0; rank < rank_count(); rank++) {
        CHECK_EQUAL(bootstrap_host(bootstrap, rank), hosts[rank]);
        CHECK_MATCHES(bootstrap_host_name(bootstrap, rank), ((const char *[]){"^c$", "^b$", "^a$"})[hosts[rank]]);
    }
    CHECK_FAILS(bootstrap_send(bootstrap, rank_self() == 3 ? 0 : 3, 0, NULL, 0, STDERR_FILENO, ample()),
                TUTTI_ERROR_INTERNAL, "another host");
    leave_together(bootstrap);
}

/* The ranks keep their processes until all have heard, since one of them runs the server. */
static void check_all_fail(tutti_status got, tutti_status expected, const char *pattern)
{
    CHECK_FAILS(got, expected, pattern);
    rank_barrier();
}

static void all_hosts_hear_who_never_joined(void)
{
    tutti_id id = party_id();
    check_all_fail(try_join(&id, 2 * rank_self(), 6, deadline_after(SECOND, NULL)), TUTTI_ERROR_TIMEOUT,
                   "^rank 1, .*rank 3.* rank 5 did not join");
}

static void all_hosts_hear_of_another_size(void)
{
    tutti_id id = party_id();
    check_all_fail(try_join(&id, rank_self(), rank_self() == 2 ? 4 : 3, ample()), TUTTI_ERROR_MISMATCH,
                   "rank 2 (joined )?with size 4");
}

static void all_hosts_hear_of_another_wire_version(void)
{
    tutti_id id = party_id();
    char expected[64];
    snprintf(expected, sizeof expected, "^rank 2 has wire version %d, but others have %d", WIRE_VERSION + 1,
             WIRE_VERSION);
    is_later_release = rank_self() == 2;
    /* It is told nothing, since in all else it is of this release. */
    tutti_status status =
        try_join(&id, rank_self(), rank_count(), is_later_release ? deadline_after(0, NULL) : ample());
    check_all_fail(status, is_later_release ? status : TUTTI_ERROR_MISMATCH, is_later_release ? NULL : expected);
}

static void all_hosts_hear_of_a_rank_that_cannot_listen(void)
{
    tutti_id id = party_id();
    if (rank_self() == 1)
        setenv("NCCL_SOCKET_IFNAME", "=none", 1);
    check_all_fail(try_join(&id, rank_self(), rank_count(), ample()),
                   rank_self() == 1 ? TUTTI_ERROR_SYSTEM : TUTTI_ERROR_PEER,
                   rank_self() == 1 ? "^rank 1 cannot listen.*NCCL_SOCKET_IFNAME==none" : "^rank 1 cannot listen");
}

static int victim;

/* Its warning shows that the server has answered it. */
static void *warn_and_join(void *id)
{
    struct deadline late = ample();
    late.start -= LATE_AFTER;
    try_join(id, victim, rank_count(), late);
    return NULL;
}

static void die_alone(int rank, const char *pattern)
{
    victim = rank;
    tutti_id id = party_id();
    int pid = getpid();
    rank_broadcast(&pid, sizeof pid, victim);
    if (rank_self() == victim) {
        pthread_t thread;
        capture_start(STDERR_FILENO);
        CHECK_EQUAL(pthread_create(&thread, NULL, warn_and_join, &id), 0);
        while (!strstr(tutti_last_warning(), "to join"))
            rank_sleep(0.002);
        rank_die(SIGKILL);
    }
    while (kill(pid, 0) == 0)
        rank_sleep(0.002);
    CHECK_FAILS(try_join(&id, rank_self(), rank_count(), ample()), TUTTI_ERROR_PEER, pattern);
    atomic_fetch_add((atomic_int *)rank_shared(), 1);
    await_count(rank_shared(), rank_count() - 1);
}

static void a_rank_that_dies_before_it_meets_any_is_named(void)
{
    die_alone(1, "^rank 1 exited or was killed during init");
}

static void the_creator_of_the_id_is_missed_too(void)
{
    die_alone(0, "which made the id, exited or was killed while rank . waited for rank 0|^rank 2 cannot join the "
                 "process that made the id, which has exited");
}

/* A port that the kernel gives to nobody else while this process lives, but where rank 0 can listen. */
static int reserve_port(void)
{
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_EQUAL(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    CHECK_EQUAL(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return ntohs(address.sin_port);
}

static void a_fixed_address_needs_no_copied_id_but_the_same_secret(void)
{
    char text[64];
    snprintf(text, sizeof text, "127.0.0.1:%d", reserve_port());
    rank_broadcast(text, sizeof text, 0);
    setenv("NCCL_COMM_ID", text, 1);
    setenv("TUTTI_JOB", "the secret of this test", 1);
    tutti_id id;
    for (int i = 0; i < 2; i++) {
        rank_sleep(rank_self() == 0 ? 0.05 : 0);
        struct bootstrap *bootstrap = NULL;
        CHECK_OK(bootstrap_create_id(&id));
        CHECK_OK(bootstrap_join(&id, rank_self(), rank_count(), NULL, ample(), &bootstrap));
        party_check_gather(bootstrap, rank_self(), rank_count());
        bootstrap_leave(bootstrap, "left");
    }
    rank_barrier();
}

/* Leaves a silent connection there, a garbled one, and the hello of an earlier job. */
static void connect_as_strangers(const struct endpoint *endpoint)
{
    static const struct handshake_hello stale = {HANDSHAKE_MAGIC, WIRE_VERSION, .sender = 1};
    const struct {
        const void *data;
        size_t bytes;
    } bytes[] = {{"", 0}, {&(char[500]){"GET / HTTP/1.1\r\n"}, 500}, {&stale, sizeof stale}};
    for (int i = 0; i < 3; i++) {
        union address address;
        socklen_t length = endpoint_address(endpoint, 0, &address);
        int connection = socket(address.any.sa_family, SOCK_STREAM, 0);
        CHECK_EQUAL(connect(connection, &address.any, length), 0);
        CHECK(handshake_write(connection, bytes[i].data, bytes[i].bytes));
    }
}

static void strangers_disturb_nothing(void)
{
    tutti_id id = party_id();
    struct id_info info;
    CHECK_OK(id_read(&id, rank_self(), &info));
    connect_as_strangers(&info.endpoint);
    struct bootstrap *bootstrap = NULL;
    CHECK_OK(bootstrap_join(&id, rank_self(), rank_count(), NULL, ample(), &bootstrap));
    int next = (rank_self() + 1) % rank_count(), connection = -1, lost[3], count = -1;
    connect_as_strangers(&session->roster->entries[next].endpoint);
    /* A rank of an earlier communicator with this id has the key, but not the session. */
    struct tcp_dial *dial = tcp_dial_start(
        &session->roster->entries[next].endpoint,
        handshake_key(rendezvous_listener_secret(session->secret, next), TICKET_LINK), TICKET_LINK, rank_self());
    while (tcp_dial_step(dial, &connection) == SOCK_AGAIN)
        rank_sleep(0.001);
    tcp_dial_end(dial);
    CHECK(connection >= 0 && poll(&(struct pollfd){connection, POLLIN, 0}, 1, -1) == 1);
    struct sock_message answer;
    CHECK(read(connection, &answer, sizeof answer) == sizeof answer && answer.kind == MESSAGE_NO_SESSION);
    sock_close(connection);
    party_check_gather(bootstrap, rank_self(), rank_count());
    CHECK_OK(bootstrap_list_lost(bootstrap, false, lost, &count));
    CHECK_EQUAL(count, 0);
    leave_together(bootstrap);
}

/* ---- After init ---- */

struct tally {
    atomic_int gone, failed, heard;
};

static void count_gone(void *user, int rank, const char *how)
{
    if (rank != 2 && rank != 11)
        CHECK_MATCHES(how, "exited");
    ((struct tally *)user)->gone++;
}

static void count_failed(void *user, int rank, tutti_status status, const char *cause)
{
    CHECK(rank == 2 && status == TUTTI_ERROR_DEVICE && strcmp(cause, "cause") == 0);
    ((struct tally *)user)->failed++;
}

static void count_heard(void *user, uint64_t key, const void *notice)
{
    CHECK(key == 7 && strcmp(notice, "notice") == 0);
    ((struct tally *)user)->heard++;
}

/* Of 16 ranks, 2 and 11 are no neighbours, and all that could pass their gossip on die at once. */
static void gossip_passes_the_dead(void)
{
    static struct tally tally;
    static const char notice[BOOTSTRAP_NOTICE_BYTES] = "notice";
    struct bootstrap *bootstrap =
        party_join(&(struct bootstrap_events){&tally, count_gone, count_failed, .heard = count_heard});
    rank_barrier();
    if (rank_self() != 2 && rank_self() != 11)
        rank_die(SIGKILL);
    if (rank_self() == 2)
        bootstrap_announce_failure(bootstrap, TUTTI_ERROR_DEVICE, "cause");
    await_count(&tally.gone, rank_count() - 2);
    for (int twice = 0; twice < 2 && rank_self() == 2; twice++)
        bootstrap_spread(bootstrap, 7, notice);
    await_count(&tally.failed, rank_self() == 11);
    await_count(&tally.heard, 1);
    atomic_fetch_add((atomic_int *)rank_shared(), 1);
    await_count(rank_shared(), 2);
    bootstrap_leave(bootstrap, "left");
    CHECK_EQUAL(tally.heard, 1);
}

static void a_gather_names_the_late_rank_and_not_those_it_holds_up(void)
{
    atomic_int *warned = rank_shared();
    struct bootstrap *bootstrap = party_join(NULL);
    rank_barrier();
    if (rank_self() == 3) {
        await_count(warned, rank_count() - 1);
    } else {
        CHECK_FAILS(bootstrap_agree(bootstrap, TUTTI_OK, deadline_after(2 * SECOND, NULL)), TUTTI_ERROR_TIMEOUT,
                    "for rank 3 in vain");
        ++*warned;
    }
    leave_together(bootstrap);
}

static void a_stopped_rank_is_told_from_a_running_one(void)
{
    atomic_int *seen = rank_shared();
    struct bootstrap *bootstrap = party_join(NULL);
    int pid = getpid();
    rank_broadcast(&pid, sizeof pid, 1);
    if (rank_self() == 1)
        raise(SIGSTOP);
    char text[BOOTSTRAP_STOPPED_BYTES];
    while (rank_self() != 1 && bootstrap_health(bootstrap, 1) != BOOTSTRAP_STOPPED)
        rank_sleep(0.005);
    if (rank_self() != 1) {
        CHECK_MATCHES(bootstrap_describe_silent(bootstrap, text), "^; rank . is stopped \\(process [0-9]+ on .\\)");
        if (++*seen == rank_count() - 1)
            kill(pid, SIGCONT);
    }
    while (*bootstrap_describe_silent(bootstrap, text))
        rank_sleep(0.005);
    party_check_gather(bootstrap, rank_self(), rank_count());
    leave_together(bootstrap);
}

/* Ranks 0 and 3 of 8 are no neighbours. */
static void a_link_for_messages_is_closed_when_idle_and_made_again(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    for (int i = 0, got = -1, peer = 0; i < 2; i++) {
        rank_barrier();
        int before = party_count_descriptors();
        rank_barrier();
        if (rank_self() == 0)
            CHECK_OK(bootstrap_send(bootstrap, 3, 0, &i, sizeof i, -1, ample()));
        if (rank_self() == 3) {
            CHECK_OK(bootstrap_receive(bootstrap, &peer, 0, &got, sizeof got, NULL, ample()));
            CHECK_EQUAL(got, i);
        }
        if (i == 0 && rank_self() == 3)
            party_await_descriptors(before);
    }
    party_check_gather(bootstrap, rank_self(), rank_count());
    leave_together(bootstrap);
}

/* With the lock, no link's connection is closed meanwhile. The thread may be reading it, as during a real reset, which
 * ThreadSanitizer would take for a race on the descriptor if this went through connect(). */
static int reset_links(void)
{
    int count = 0;
    pthread_mutex_lock(&session->lock);
    for (int i = 0; i < sequence_count; i++)
        count += syscall(SYS_connect, sequences[i]->connection.fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
                         sizeof(struct sockaddr)) == 0;
    pthread_mutex_unlock(&session->lock);
    return count;
}

/* Each rank writes to all, and resets its links while messages are on the way. */
static void resets_lose_and_double_no_messages(void)
{
    enum { MESSAGES = 300, RESET_EVERY = 71 };
    static struct {
        int number;
        char filling[2000];
    } message;
    struct bootstrap *bootstrap = party_join(NULL);
    int resets = 0, lost[8], count = -1;
    for (int i = 0; i < MESSAGES; i++) {
        message.number = i;
        for (int peer = 0; peer < rank_count(); peer++)
            CHECK_OK(bootstrap_send(bootstrap, peer, 0, &message, sizeof message, -1, ample()));
        if ((i + 13 * rank_self()) % RESET_EVERY == 0)
            resets += reset_links();
    }
    for (int peer = 0; peer < rank_count(); peer++) {
        for (int i = 0; i < MESSAGES; i++) {
            CHECK_OK(bootstrap_receive(bootstrap, &peer, 0, &message, sizeof message, NULL, ample()));
            CHECK_EQUAL(message.number, i);
        }
    }
    CHECK(resets + reset_links() > 0);
    party_check_gather(bootstrap, rank_self(), rank_count());
    reset_links();
    CHECK_OK(bootstrap_agree_lost(bootstrap, false, lost, &count, ample()));
    CHECK_EQUAL(count, 0);
    CHECK_FAILS(bootstrap_receive(bootstrap, &(int){BOOTSTRAP_ANY_RANK}, 0, &message, sizeof message, NULL,
                                  deadline_after(0, NULL)),
                TUTTI_ERROR_TIMEOUT, "in vain");
    leave_together(bootstrap);
}

/* The join of a rank that is only stopped can still go on, so the creator of the id keeps its connection. */
static void a_join_holds_a_descriptor_of_the_ids_creator_until_it_ends(void)
{
    tutti_id id = party_id();
    const int before = party_count_descriptors();
    int pid = getpid();
    rank_broadcast(&pid, sizeof pid, victim = 1);
    if (rank_self() == victim) {
        pthread_t thread;
        capture_start(STDERR_FILENO);
        CHECK_EQUAL(pthread_create(&thread, NULL, warn_and_join, &id), 0);
        while (!strstr(tutti_last_warning(), "to join"))
            rank_sleep(0.002);
        rank_barrier();
        rank_barrier();
        rank_die(SIGKILL);
    }
    rank_barrier();
    party_stop(pid);
    CHECK_FAILS(try_join(&id, 0, 3, deadline_after(0, NULL)), TUTTI_ERROR_TIMEOUT, "rank 1 does not answer");
    CHECK_EQUAL(party_count_descriptors(), before + 1);
    kill(pid, SIGCONT);
    rank_barrier();
    party_await_descriptors(before);
}

/* Rank 0 is dead from the start, and ranks 3 and 4 die at some moment of the first agreement. */
static void survivors_agree_while_more_die(void)
{
    static struct lists {
        int lost[3][8], counts[3];
    } mine;
    struct {
        struct lists lists[8];
        atomic_int done;
    } *shared = rank_shared();
    struct bootstrap *bootstrap = party_join(NULL);
    rank_barrier();
    bool will_die = rank_self() == 3 || rank_self() == 4;
    if (rank_self() == 0)
        rank_die(SIGKILL);
    if (will_die) {
        atomic_bool abort = rank_self() == 3;
        bootstrap_agree_lost(bootstrap, false, mine.lost[0], &mine.counts[0], deadline_after(100 * SECOND, &abort));
        rank_die(SIGKILL);
    }
    for (int i = 0; i < 3; i++)
        CHECK_OK(bootstrap_agree_lost(bootstrap, false, mine.lost[i], &mine.counts[i], ample()));
    CHECK(mine.counts[0] >= 1 && mine.lost[0][0] == 0);
    CHECK(mine.counts[1] == 3 && mine.lost[1][1] == 3 && mine.lost[1][2] == 4);
    for (int i = 0; i < 3; i++)
        memset(mine.lost[i] + mine.counts[i], 0, (size_t)(8 - mine.counts[i]) * sizeof(int));
    shared->lists[rank_self()] = mine;
    shared->done++;
    await_count(&shared->done, rank_count() - 3);
    CHECK(memcmp(&shared->lists[1], &mine, sizeof mine) == 0);
    bootstrap_leave(bootstrap, "left");
}

/* Rank 0 votes last, and its network stalls. If it left now, its goodbye would reach rank 1, and count it as lost
 * unless its decision had come first. */
static void a_goodbye_cannot_overtake_a_decision(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    int lost[4], count = -1;
    rank_barrier();
    while (rank_self() == 0 && voters != (1U << rank_count()) - 2)
        rank_sleep(0.002);
    is_congested = rank_self() == 0;
    CHECK_OK(bootstrap_agree_lost(bootstrap, false, lost, &count, ample()));
    CHECK_EQUAL(count, 0);
    rank_barrier();
    is_congested = false;
    bootstrap_leave(bootstrap, "left");
}

static void an_agreement_names_a_rank_that_stays_away(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    int lost[2], count = 0;
    if (rank_self() == 0)
        CHECK_FAILS(bootstrap_agree_lost(bootstrap, false, lost, &count, deadline_after(50 * MILLISECOND, NULL)),
                    TUTTI_ERROR_TIMEOUT, "for rank 1 in vain");
    leave_together(bootstrap);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        HOSTS_TEST(hosts_are_numbered_by_their_lowest_ranks, "cbcab"),
        HOSTS_TEST(all_hosts_hear_who_never_joined, "abb"),
        HOSTS_TEST(all_hosts_hear_of_another_size, "abc"),
        HOSTS_TEST(all_hosts_hear_of_another_wire_version, "abc"),
        HOSTS_TEST(all_hosts_hear_of_a_rank_that_cannot_listen, "abb"),
        HOSTS_TEST(a_rank_that_dies_before_it_meets_any_is_named, "aaa"),
        HOSTS_TEST(a_rank_that_dies_before_it_meets_any_is_named, "abc"),
        HOSTS_TEST(the_creator_of_the_id_is_missed_too, "aab"),
        HOSTS_TEST(a_fixed_address_needs_no_copied_id_but_the_same_secret, "abb"),
        HOSTS_TEST(strangers_disturb_nothing, "abb"),
        HOSTS_TEST(gossip_passes_the_dead, "aabbccddeeffgghh"),
        HOSTS_TEST(a_gather_names_the_late_rank_and_not_those_it_holds_up, "aabbccdd"),
        HOSTS_TEST(a_stopped_rank_is_told_from_a_running_one, "abccddee"),
        HOSTS_TEST(a_link_for_messages_is_closed_when_idle_and_made_again, "abcdefgh"),
        HOSTS_TEST(resets_lose_and_double_no_messages, "ab"),
        HOSTS_TEST(resets_lose_and_double_no_messages, "aabcdefg"),
        HOSTS_TEST(a_join_holds_a_descriptor_of_the_ids_creator_until_it_ends, "aa"),
        HOSTS_TEST(survivors_agree_while_more_die, "aaaaaaa"),
        HOSTS_TEST(survivors_agree_while_more_die, "aabbccdd"),
        HOSTS_TEST(a_goodbye_cannot_overtake_a_decision, "aabb"),
        PARTY_TEST(an_agreement_names_a_rank_that_stays_away, 2, 1),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
