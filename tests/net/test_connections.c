/* Connections that are not a peer's, peers that do not answer, and nonsense from those that do. */
#include <linux/filter.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "net/resume.h"
#include "rig.h"
#include "sock/dial.h"

static int connect_plainly(int rank)
{
    union address address;
    const struct endpoint endpoint = rig_address(rank);
    const socklen_t length = endpoint_address(&endpoint, 0, &address);
    const int fd = socket(address.any.sa_family, SOCK_STREAM, 0);
    CHECK_EQUAL(connect(fd, &address.any, length), 0);
    return fd;
}

static struct tcp_dial *dial_as(int sender, int rank, int stream)
{
    const struct endpoint endpoint = rig_address(rank);
    const struct secret listener = secret_derive(secret_derive_text(rig_options.secret, "data"), &rank, sizeof rank);
    return tcp_dial_start(&endpoint, handshake_key(listener, stream), stream, sender);
}

static int finish_dial(struct tcp_dial *dial)
{
    int connection = -1;
    while (tcp_dial_step(dial, &connection) == SOCK_AGAIN)
        rig_run_for(0.001);
    tcp_dial_end(dial);
    CHECK(connection >= 0);
    return connection;
}

static int connect_as(int sender, int rank, int stream)
{
    return finish_dial(dial_as(sender, rank, stream));
}

/* A socket that is closed with its greeting unread would be reset. */
static int connect_link(int sender, int rank)
{
    const int connection = connect_as(sender, rank, 0);
    struct greeting greeting;
    while (recv(connection, &greeting, sizeof greeting, 0) != sizeof greeting)
        rig_run_for(0.001);
    CHECK(greeting.delivered == 0 && greeting.epoch == 1);
    return connection;
}

static void await_hang_up(int connection)
{
    struct pollfd poller = {connection, POLLRDHUP, 0};
    while (poll(&poller, 1, 0) == 0)
        rig_run_for(0.001);
    sock_close(connection);
}

static void pass_a_put(int sender, int receiver, uint64_t value)
{
    rig_put(sender, receiver, 0, 0, 1000, value);
    RIG_UNTIL(nodes[receiver].words[sender] == value);
    CHECK(rig_holds(nodes[receiver].target, sender, 0, 1000));
}

static void silent_and_garbled_connections_disturb_nothing(void)
{
    rig_open(2, 1000);
    int strangers[6];
    for (int i = 0; i < 6; i++) {
        strangers[i] = connect_plainly(1);
        CHECK_EQUAL(write(strangers[i], nodes[0].source, 200 * (i / 2)), 200 * (i / 2));
    }
    pass_a_put(0, 1, 1);
    rig_check_no_failure();
    for (int i = 0; i < 6; i++)
        close(strangers[i]);
    rig_close();
}

static void stale_peer_info_reaches_nobody(void)
{
    rig_open(3, 1000);
    CHECK_EQUAL(net_add_peer(nodes[0].net, 1, &nodes[2].info), TUTTI_OK);
    rig_put(0, 1, 0, 0, 1000, 1);
    RIG_UNTIL(net_failure(nodes[0].net, 1));
    CHECK_CONTAINS(net_failure(nodes[0].net, 1), "answers without this job's secret");
    CHECK(rig_is_blank(nodes[2].target, 1000) && !net_failures(nodes[2].net));
    rig_close();
}

static void a_peer_that_does_not_answer_holds_up_no_other(void)
{
    rig_open(3, 1000);
    nodes[1].stopped = true;
    rig_put(0, 1, 0, 0, 1000, 1);
    pass_a_put(0, 2, 1);
    nodes[1].stopped = false;
    RIG_UNTIL(nodes[1].words[0]);
    rig_close();

    rig_options.timeout = 10 * MILLISECOND;
    rig_open(2, 1000);
    nodes[1].stopped = true;
    rig_put(0, 1, 0, 0, 1000, 1);
    RIG_UNTIL(net_failure(nodes[0].net, 1));
    CHECK_MATCHES(net_failure(nodes[0].net, 1), "to rank 1 over TCP: no connection after .* s; tried 127.0.0.1:");
    rig_close();
}

static void a_connection_for_no_link_is_closed(void)
{
    rig_open(2, 1000);
    pass_a_put(0, 1, 1);
    await_hang_up(connect_as(0, 1, 1)); /* of no epoch */
    await_hang_up(connect_as(2, 1, 0));
    await_hang_up(connect_as(-1, 1, 0));
    await_hang_up(connect_as(0, 1, MAX_STREAMS + 1));
    await_hang_up(connect_as(1, 1, 1));
    pass_a_put(0, 1, 2);
    rig_check_no_failure();
    rig_close();
}

static void nonsense_fails_only_its_link(void)
{
    static const struct {
        struct piece_header header;
        size_t sent;
        const char *words;
    } cases[] = {
        {{.to = {TARGET, 8}, .bytes = UINT64_MAX}, sizeof(struct piece_header), "does not fit"},
        {{.to = {TARGET, 0}, .bytes = 8, .stream = MAX_STREAMS + 1}, sizeof(struct piece_header), "garbled"},
        {{.to = {TARGET, 0}, .bytes = 8, .signals = true, .signal = {WORDS, 0}, .value = 1},
         sizeof(struct piece_header),
         "in the middle"},
        {{.to = {TARGET, 0}, .bytes = 8, .stream = 1}, sizeof(struct piece_header), "in the middle"},
        {{.signals = true, .signal = {WORDS, 0}, .value = 1}, 20, "in the middle"},
    };
    rig_open(6, 1000);
    for (int sender = 1; sender < 6; sender++) {
        const int connection = connect_link(sender, 0);
        CHECK_EQUAL(write(connection, &cases[sender - 1].header, cases[sender - 1].sent), cases[sender - 1].sent);
        sock_close(connection);
        RIG_UNTIL(net_failure(nodes[0].net, sender));
        CHECK_CONTAINS(net_failure(nodes[0].net, sender), cases[sender - 1].words);
    }
    CHECK(rig_is_blank(nodes[0].target, 1000) && !nodes[0].words[0]);
    pass_a_put(0, 0, 1);
    rig_close();
}

static void a_put_may_come_a_byte_at_a_time(void)
{
    const struct {
        struct piece_header header;
        char data[8];
    } message = {{.to = {TARGET, 1}, .bytes = 8, .signals = true, .signal = {WORDS, 0}, .value = 5}, "1234567"};
    rig_open(2, 1000);
    const int connection = connect_link(1, 0);
    for (size_t i = 0; i < sizeof message; i++) {
        CHECK_EQUAL(nodes[0].words[0], 0);
        CHECK_EQUAL(write(connection, (const char *)&message + i, 1), 1);
        rig_run_for(0.0002);
    }
    RIG_UNTIL(nodes[0].words[0] == 5);
    CHECK(strcmp((char *)nodes[0].target + 1, "1234567") == 0);
    sock_close(connection);
    rig_close();
}

static void a_full_socket_is_waited_for_asleep(void)
{
    rig_open(2, 2 * MIB);
    pass_a_put(0, 1, 1);
    nodes[1].stopped = true;
    for (int i = 0; i < 32; i++)
        rig_put(0, 1, 0, 0, 2 * MIB, 2 + i);
    while (rig_run_for(0.02) > 5)
        continue;
    CHECK(net_done(nodes[0].net, 1) < net_queued(nodes[0].net, 1));
    nodes[1].stopped = false;
    RIG_UNTIL(nodes[1].words[0] == 33);
    CHECK(rig_holds(nodes[1].target, 0, 0, 2 * MIB));
    rig_close();
}

static void a_full_stream_is_waited_for_asleep(void)
{
    setenv("NCCL_SOCKET_NTHREADS", "2", 1);
    a_full_socket_is_waited_for_asleep();
}

static void endpoints_share_their_socket_threads(void)
{
    setenv("NCCL_SOCKET_NTHREADS", "2", 1);
    rig_open(4, MIB);
    int threads = 0;
    for (int rank = 0; rank < 4; rank++) {
        rig_put(rank, (rank + 1) % 4, 0, 0, MIB, 1);
        RIG_UNTIL(nodes[(rank + 1) % 4].words[rank]);
        CHECK(rig_holds(nodes[(rank + 1) % 4].target, rank, 0, MIB));
        threads = rank ? threads : rig_count_entries("/proc/self/task");
    }
    CHECK_EQUAL(rig_count_entries("/proc/self/task"), threads);
    rig_close();
    while (rig_count_entries("/proc/self/task") != threads - 4)
        rank_sleep(0.001);
}

static void check_shortage(int rank, int peer, const char *what)
{
    RIG_UNTIL(net_failure(nodes[rank].net, peer));
    rig_leave_descriptors(-1);
    CHECK_CONTAINS(net_failure(nodes[rank].net, peer), what);
    CHECK_MATCHES(net_failure(nodes[rank].net, peer), "rank 0 has run out of file descriptors \\(see ulimit -n\\)$");
    CHECK_EQUAL(net_failure_status(nodes[rank].net, peer), TUTTI_ERROR_SYSTEM);
    rig_close();
}

static void running_out_of_descriptors_blames_no_peer(void)
{
    setenv("NCCL_SOCKET_NTHREADS", "2", 1);
    for (int left = 0; left < 2; left++) {
        rig_open(2, MIB);
        pass_a_put(0, 1, 1);
        rig_leave_descriptors(left);
        rig_put(0, 1, 0, 0, 256 * KIB, 2);
        check_shortage(0, 1, "cannot start a thread");
    }
    rig_open(2, MIB);
    rig_leave_descriptors(0);
    rig_put(0, 1, 0, 0, 1000, 1);
    check_shortage(0, 1, "cannot make a socket");
}

static void ipv6_carries_puts(void)
{
    struct endpoint endpoint;
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
    rig_settings();
    if (endpoint_of_host(&endpoint) != TUTTI_OK) {
        print_message("skipped: the loopback has no IPv6 address\n");
        return;
    }
    rig_open(2, 1000);
    CHECK(rig_address(1).wide);
    pass_a_put(0, 1, 1);
    rig_close();
}

static void half_a_control_message_is_not_taken(void)
{
    int ends[2];
    char message[8];
    CHECK_EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    struct net_link link = {.outgoing = true, .socket = ends[0], .readable = true};
    CHECK_EQUAL(write(ends[1], "1234", 4), 4);
    CHECK(!link_receive_control(&link, message, sizeof message));
    CHECK_EQUAL(write(ends[1], "567", 4), 4);
    link.readable = true;
    CHECK(link_receive_control(&link, message, sizeof message) && strcmp(message, "1234567") == 0);
    close(ends[0]);
    close(ends[1]);
}

/* The receiver's end of the one connection that it has accepted. */
static int accepted_socket(int rank)
{
    for (int fd = 3; fd < 256; fd++) {
        union address own = {.v6 = {0}}, peer;
        if (getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) == 0 &&
            getsockname(fd, &own.any, &(socklen_t){sizeof own}) == 0 && own.any.sa_family == AF_INET &&
            ntohs(own.v4.sin_port) == rig_address(rank).port)
            return fd;
    }
    rank_fail("the link has no socket");
}

/* A filter drops all that comes, as when a port has failed. The put is done, and so only its copy is left. */
static void a_silent_connection_is_replaced(void)
{
    capture_start(STDERR_FILENO);
    rig_open(2, 1000);
    pass_a_put(0, 1, 1);
    const struct sock_fprog drop_all = {1, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0)};
    CHECK_EQUAL(setsockopt(accepted_socket(1), SOL_SOCKET, SO_ATTACH_FILTER, &drop_all, sizeof drop_all), 0);
    rig_put(0, 1, 1, 0, 1, 2);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 2);
    nodes[0].source[1] = 0;
    RIG_UNTIL(nodes[1].words[0] == 2);
    CHECK_EQUAL(nodes[1].target[0], rig_byte(0, 1));
    CHECK_MATCHES(capture_take(STDERR_FILENO), "rank 0 has connected again to rank 1 .*timed out");
    rig_close();
}

static void a_source_may_go_while_its_put_awaits_the_acknowledgement(void)
{
    enum { BYTES = 70000 };
    rig_open(2, BYTES);
    pass_a_put(0, 1, 1);
    rig_put(0, 1, 0, 0, BYTES, 2);
    while (nodes[1].words[0] != 2)
        if (!net_progress(nodes[1].net))
            net_progress(nodes[0].net);
    CHECK_EQUAL(net_done(nodes[0].net, 1), 1);
    net_deregister(nodes[0].net, SOURCE);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 2 || net_failures(nodes[0].net));
    rig_check_no_failure();
    rig_close();
}

/* Closing with something unread resets the connection, and then the port refuses. */
static void a_refused_link_waits_until_its_peer_is_given_up(void)
{
    rig_open(2, 1000);
    pass_a_put(0, 1, 1);
    nodes[1].stopped = true;
    rig_put(0, 1, 0, 0, 1000, 2);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 2);
    CHECK_EQUAL(poll(&(struct pollfd){accepted_socket(1), POLLIN, 0}, 1, -1), 1);
    rig_close_node(1);
    rig_run_for(0.05);
    rig_check_no_failure();
    net_give_up(nodes[0].net, 1);
    RIG_UNTIL(net_failure(nodes[0].net, 1));
    CHECK_CONTAINS(net_failure(nodes[0].net, 1), "it does not listen");
    rig_close();
}

static struct tcp_dial *dial_first_stream(void)
{
    struct tcp_dial *dial = dial_as(0, 1, 1);
    tcp_dial_note(dial, &(uint64_t){1}, sizeof(uint64_t));
    return dial;
}

/* A sender gives up its dials when its link breaks, which the receiver may learn later. */
static void a_dial_that_is_given_up_after_its_proof_fails_no_link(void)
{
    rig_open(2, 1000);
    int link = connect_link(0, 1), stream = -1;
    const struct piece_header header = {{TARGET, 0}, {WORDS, 0}, 1000, 1, .stream = 1, .signals = true};
    CHECK_EQUAL(write(link, &header, sizeof header), sizeof header);
    struct tcp_dial *dial = dial_first_stream();
    while (!tcp_dial_has_reached(dial))
        CHECK_EQUAL(tcp_dial_step(dial, &stream), SOCK_AGAIN);
    struct pollfd answer[TCP_DIAL_MAX_POLLS];
    while (poll(answer, tcp_dial_polls(dial, answer), 0) == 0)
        rig_run_for(0.001);
    CHECK_EQUAL(tcp_dial_step(dial, &stream), SOCK_AGAIN);
    tcp_dial_end(dial);
    rig_run_for(0.02);
    rig_check_no_failure();
    stream = finish_dial(dial_first_stream());
    CHECK_EQUAL(write(stream, nodes[0].source, 1000), 1000);
    RIG_UNTIL(nodes[1].words[0] || net_failures(nodes[1].net));
    CHECK(rig_holds(nodes[1].target, 0, 0, 1000));
    sock_close(stream);
    sock_close(link);
    rig_close();
}

static void *drive_receiver(void *unused)
{
    while (nodes[1].words[0] != 2)
        net_progress(nodes[1].net);
    return unused;
}

static void closing_mends_a_link_that_has_lost_a_put(void)
{
    rig_open(2, 1000);
    pass_a_put(0, 1, 1);
    nodes[1].stopped = true;
    rig_put(0, 1, 1, 0, 999, 2);
    RIG_UNTIL(net_done(nodes[0].net, 1) == 2);
    const struct sockaddr nowhere = {.sa_family = AF_UNSPEC};
    CHECK_EQUAL(connect(accepted_socket(1), &nowhere, sizeof nowhere), 0);
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, drive_receiver, NULL), 0);
    rig_close_node(0);
    pthread_join(thread, NULL);
    CHECK(rig_holds(nodes[1].target, 0, 1, 999));
    rig_close();
}

int main(int count, char **arguments)
{
    (void)count;
    rig_arguments(arguments);
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(silent_and_garbled_connections_disturb_nothing),
        ISOLATED_TEST(stale_peer_info_reaches_nobody),
        ISOLATED_TEST(a_peer_that_does_not_answer_holds_up_no_other),
        ISOLATED_TEST(a_connection_for_no_link_is_closed),
        ISOLATED_TEST(nonsense_fails_only_its_link),
        ISOLATED_TEST(a_put_may_come_a_byte_at_a_time),
        ISOLATED_TEST(half_a_control_message_is_not_taken),
        ISOLATED_TEST(a_silent_connection_is_replaced),
        ISOLATED_TEST(a_source_may_go_while_its_put_awaits_the_acknowledgement),
        ISOLATED_TEST(a_refused_link_waits_until_its_peer_is_given_up),
        ISOLATED_TEST(a_dial_that_is_given_up_after_its_proof_fails_no_link),
        ISOLATED_TEST(closing_mends_a_link_that_has_lost_a_put),
        ISOLATED_TEST(a_full_socket_is_waited_for_asleep),
        ISOLATED_TEST(a_full_stream_is_waited_for_asleep),
        ISOLATED_TEST(endpoints_share_their_socket_threads),
        ISOLATED_TEST(running_out_of_descriptors_blames_no_peer),
        ISOLATED_TEST(ipv6_carries_puts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
