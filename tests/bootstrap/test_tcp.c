#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "party.h"

#include "sock/connection.h"
#include "sock/dial.h"
#include "sock/listener.h"
#include "sock/stream.h"

enum { TICKET = 77, SENDER = 5 };

static const struct secret secret = {{0x0123456789abcdef, 0x1122334455667788}};
static struct listener *listener;
static struct endpoint endpoint;
static struct accepted caller;
static char tried[TCP_TRIED_BYTES];

/* All that this process has sent. */
static unsigned char wire[1 << 16];
static size_t wire_bytes;

ssize_t __real_send(int fd, const void *data, size_t bytes, int flags);
ssize_t __wrap_send(int fd, const void *data, size_t bytes, int flags);

ssize_t __wrap_send(int fd, const void *data, size_t bytes, int flags)
{
    ssize_t sent = __real_send(fd, data, bytes, flags);
    if (sent > 0 && wire_bytes + (size_t)sent <= sizeof wire) {
        memcpy(wire + wire_bytes, data, (size_t)sent);
        wire_bytes += (size_t)sent;
    }
    return sent;
}

/* Numeric addresses, with spaces between them. */
static struct endpoint endpoint_at(const char *addresses, int port)
{
    struct endpoint all = {.port = (uint16_t)port}, one;
    char word[64];
    for (int used = 0; sscanf(addresses, "%63s%n", word, &used) == 1; addresses += used) {
        union address address;
        CHECK_OK(endpoint_resolve("the test", word, port, &one));
        endpoint_address(&one, 0, &address);
        endpoint_add(&all, &address);
    }
    return all;
}

static void open_listener(const char *address)
{
    endpoint = endpoint_at(address, 0);
    CHECK_OK(listener_open_tcp_at(secret, &endpoint, &listener));
}

/* Plays both ends, and `other` too if there is one. After SOCK_OK, `caller` is the listener's end. */
static enum sock_result call(struct endpoint at, struct secret key, struct listener *other, int *connection)
{
    struct tcp_dial *dial = tcp_dial_start(&at, key, TICKET, SENDER);
    tcp_dial_note(dial, "note", 5);
    int admitted = 0;
    enum sock_result result = SOCK_AGAIN;
    for (; (result = tcp_dial_step(dial, connection)) == SOCK_AGAIN; rank_sleep(0.0005)) {
        struct accepted next;
        if (listener_accept(listener, &next) == SOCK_OK && ++admitted)
            caller = next;
        CHECK(!other || listener_accept(other, &next) == SOCK_AGAIN);
    }
    tcp_dial_tried(dial, tried);
    tcp_dial_end(dial);
    CHECK_EQUAL(admitted, result == SOCK_OK);
    return result;
}

static void check_call_works(struct endpoint at, struct listener *other)
{
    int connection = -1;
    CHECK_EQUAL(call(at, handshake_key(secret, TICKET), other, &connection), SOCK_OK);
    CHECK(caller.ticket == TICKET && caller.sender == SENDER && strcmp((char *)caller.note, "note") == 0);
    CHECK_EQUAL(write(connection, "x", 1), 1);
    char got[2];
    poll(&(struct pollfd){caller.connection, POLLIN, 0}, 1, -1);
    CHECK(read(caller.connection, got, sizeof got) == 1 && got[0] == 'x');
    sock_close(connection);
    sock_close(caller.connection);
}

static int connect_plainly(void)
{
    union address address;
    socklen_t length = endpoint_address(&endpoint, 0, &address);
    int connection = socket(address.any.sa_family, SOCK_STREAM, 0);
    CHECK_EQUAL(connect(connection, &address.any, length), 0);
    return connection;
}

/* Returns how many bytes came before the listener hung up. */
static size_t await_hang_up(int connection)
{
    size_t total = 0;
    for (char data[256];; rank_sleep(0.001)) {
        CHECK_EQUAL(listener_accept(listener, &caller), SOCK_AGAIN);
        ssize_t got = recv(connection, data, sizeof data, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno != EAGAIN))
            return total;
        total += got > 0 ? (size_t)got : 0;
    }
}

static void the_secret_stays_off_the_wire_and_a_recording_is_useless(void)
{
    open_listener("127.0.0.1");
    check_call_works(endpoint, NULL);
    struct handshake recorded;
    CHECK_EQUAL(wire_bytes, sizeof recorded + 1);
    memcpy(&recorded, wire, sizeof recorded);
    for (int i = 0; i < 2; i++) {
        CHECK(!memmem(wire, wire_bytes, &secret.words[i], 8));
        CHECK(!memmem(wire, wire_bytes, &(uint64_t){handshake_key(secret, TICKET).words[i]}, 8));
    }
    int connection = connect_plainly();
    CHECK(handshake_write(connection, &recorded.hello, sizeof recorded.hello));
    CHECK(handshake_write(connection, &recorded.proof, sizeof recorded.proof));
    CHECK_EQUAL(await_hang_up(connection), sizeof recorded.answer);
    listener_close(listener);
}

static void a_key_opens_the_listener_for_its_own_ticket_only(void)
{
    open_listener("127.0.0.1");
    int connection = -1;
    CHECK_EQUAL(call(endpoint, handshake_key(secret, TICKET + 1), NULL, &connection), SOCK_CLOSED);
    CHECK_MATCHES(tried, "^127.0.0.1:[0-9]+ \\(answers without this job's secret\\)$");
    listener_close(listener);
}

static void silent_and_garbled_callers_hold_up_nobody(void)
{
    open_listener("127.0.0.1");
    int garbled = connect_plainly();
    CHECK(handshake_write(garbled, wire, 1000));
    CHECK_EQUAL(await_hang_up(garbled), 0);
    int first = connect_plainly();
    CHECK(handshake_write(first, HANDSHAKE_MAGIC, 5));
    /* More than the listener has room for. */
    for (int i = 0; i < LISTENER_MAX_POLLS + 5; i++)
        connect_plainly();
    check_call_works(endpoint, NULL);
    CHECK_EQUAL(await_hang_up(first), 0);
    listener_close(listener);
}

static void messages_arrive_whole_and_a_long_one_ends_the_connection(void)
{
    enum { LARGE = 3000001 };
    open_listener("127.0.0.1");
    struct connection out = {.fd = -1};
    unsigned char *body = malloc(LARGE);
    for (size_t i = 0; i < LARGE; i++)
        body[i] = (unsigned char)(i % 251);
    const size_t sizes[] = {0, 1, 7, 8, LARGE - 1, 2047, LARGE};
    for (uint32_t i = 0; i < 7; i++)
        CHECK(connection_put(&out, (struct sock_message){i, 0, 0, sizes[i]}, body));
    CHECK_EQUAL(call(endpoint, handshake_key(secret, TICKET), NULL, &out.fd), SOCK_OK);
    struct connection in = {.fd = caller.connection};
    uint32_t count = 0;
    while (!in.ended) {
        connection_flush(&out);
        const struct sock_message *message = connection_next(&in, LARGE - 1);
        CHECK(!message || (message->kind == count && message->bytes == sizes[count] &&
                           memcmp(message_body(message), body, sizes[count]) == 0));
        count += message != NULL;
    }
    CHECK(count == 6 && in.error == EMSGSIZE);
    connection_close(&in);
    connection_close(&out);
    free(body);
    listener_close(listener);
}

/* ---- In a network of the test's own ---- */

static void run(const char *commands)
{
    CHECK_EQUAL(system(commands), 0); /* NOLINT(cert-env33-c) */
}

static void make_network(void)
{
    CHECK_EQUAL(unshare(CLONE_NEWNET), 0);
    unsetenv("NCCL_SOCKET_IFNAME");
    run("ip link set lo up");
}

/* A pair of interfaces, the first with this address. */
static void add_interface(const char *name, const char *address)
{
    char commands[512];
    snprintf(commands, sizeof commands,
             "n=%s; ip link add name $n type veth peer name x$n && ip address add %s dev $n && ip link set x$n up && "
             "ip link set $n up && until ip link show $n | grep -q 'state UP'; do sleep 0.02; done",
             name, address);
    run(commands);
}

static void check_choice(const char *list, const char *addresses)
{
    rank_case("NCCL_SOCKET_IFNAME=%s", list);
    setenv("NCCL_SOCKET_IFNAME", list, 1);
    struct endpoint got, expected = endpoint_at(addresses, 0);
    CHECK_OK(endpoint_of_host(&got));
    CHECK(memcmp(&got, &expected, sizeof got) == 0);
}

static void interfaces_are_chosen_as_the_settings_say(void)
{
    make_network();
    check_choice("", "127.0.0.1");
    add_interface("docker0", "10.9.0.1/24");
    check_choice("", "10.9.0.1");
    add_interface("eth1", "fd00::1/64 nodad");
    add_interface("eth10", "10.1.0.1/24");
    add_interface("ib0", "10.2.0.1/24");
    check_choice("", "10.2.0.1 10.1.0.1 fd00::1");
    check_choice("eth1", "10.1.0.1 fd00::1");
    check_choice("=eth1", "fd00::1");
    check_choice("ib, docker", "10.9.0.1 10.2.0.1");
    check_choice("^=eth10,ib0,dock", "10.9.0.1 fd00::1");
    check_choice("lo", "127.0.0.1");
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
    check_choice("lo", "::1");
    setenv("NCCL_SOCKET_IFNAME", "ib", 1);
    CHECK_FAILS(endpoint_of_host(&endpoint), TUTTI_ERROR_USAGE, "NCCL_SOCKET_IFNAME=ib .*FAMILY.* ib0 \\(IPv4\\)");
}

static void the_address_that_answers_as_the_peer_is_used(void)
{
    make_network();
    add_interface("eth0", "10.1.0.1/24");
    run("ip neighbour add 10.1.0.2 lladdr 02:00:00:00:00:01 dev eth0");
    open_listener("::1");
    struct listener *stranger = NULL;
    struct endpoint its = endpoint_at("127.0.0.2", endpoint.port);
    CHECK_OK(listener_open_tcp_at(secret_derive_text(secret, "other"), &its, &stranger));
    /* No route, no answer, no listener, another job, and the peer. */
    check_call_works(endpoint_at("10.7.0.1 10.1.0.2 127.0.0.3 127.0.0.2 ::1", endpoint.port), stranger);
    int connection = -1;
    CHECK_EQUAL(call(endpoint_at("10.7.0.1 127.0.0.3 127.0.0.2", endpoint.port), handshake_key(secret, TICKET),
                     stranger, &connection),
                SOCK_CLOSED);
    CHECK_MATCHES(tried, "^10.7.0.1:[0-9]+ \\(Network is unreachable\\), 127.0.0.3:[0-9]+ \\(Connection refused\\), "
                         "127.0.0.2:[0-9]+ \\(answers without");
    /* That this host refuses at an address which the peer has too says nothing of the peer. */
    CHECK_EQUAL(call(endpoint_at("10.7.0.1 10.1.0.1", endpoint.port), secret, NULL, &connection), SOCK_ERROR);
    listener_close(stranger);
    listener_close(listener);

    open_listener("10.1.0.1 ::1");
    check_call_works(endpoint_at("10.1.0.1", endpoint.port), NULL);
    check_call_works(endpoint_at("::1", endpoint.port), NULL);
    listener_close(listener);
}

static bool is_refused(const char *address)
{
    int connection = -1;
    return call(endpoint_at(address, endpoint.port), handshake_key(secret, TICKET), NULL, &connection) == SOCK_CLOSED &&
           strstr(tried, "refused");
}

static void a_listener_listens_at_its_own_addresses_alone(void)
{
    make_network();
    open_listener("127.0.0.2 10.7.0.1 127.0.0.3");
    struct endpoint own = endpoint_at("127.0.0.2 127.0.0.3", endpoint.port);
    CHECK(memcmp(&endpoint, &own, sizeof own) == 0);
    CHECK(is_refused("127.0.0.1") && is_refused("::1"));
    /* The last address wakes the owner as the first does. */
    endpoint = endpoint_at("127.0.0.3", endpoint.port);
    struct pollfd polls[LISTENER_MAX_POLLS];
    CHECK_EQUAL(poll(polls, (nfds_t)listener_polls(listener, polls), 0), 0);
    connect_plainly();
    CHECK_EQUAL(poll(polls, (nfds_t)listener_polls(listener, polls), -1), 1);
    check_call_works(endpoint, NULL);
    listener_close(listener);
}

static void a_paused_listener_refuses_callers_and_keeps_its_port(void)
{
    make_network();
    open_listener("127.0.0.1 ::1");
    check_call_works(endpoint, NULL);
    listener_pause(listener);
    union address address;
    socklen_t length = endpoint_address(&endpoint, 0, &address);
    CHECK(connect(socket(AF_INET, SOCK_STREAM, 0), &address.any, length) != 0 && errno == ECONNREFUSED);
    struct listener *other = NULL;
    struct endpoint same = endpoint;
    CHECK_FAILS(listener_open_tcp_at(secret, &same, &other), TUTTI_ERROR_SYSTEM, "in use");
    CHECK_OK(listener_resume(listener));
    check_call_works(endpoint, NULL);
    listener_close(listener);
}

static void check_outward(const char *named, const char *addresses)
{
    rank_case("a name that means %s", named);
    struct endpoint got = endpoint_at(named, 0), expected = endpoint_at(addresses, 0);
    CHECK_OK(endpoint_add_outward(&got));
    CHECK(memcmp(&got, &expected, sizeof got) == 0);
}

static void a_name_that_means_no_interface_here_gets_the_chosen_ones(void)
{
    make_network();
    add_interface("eth0", "10.1.0.1/24");
    add_interface("ib0", "10.2.0.1/24");
    setenv("NCCL_SOCKET_IFNAME", "ib0", 1);
    check_outward("10.1.0.1", "10.1.0.1");
    check_outward("127.0.1.1", "127.0.1.1 10.2.0.1");
    check_outward("10.7.0.1", "10.7.0.1 10.2.0.1");
    check_outward("0.0.0.0 ::", "127.0.0.1 ::1 10.2.0.1");
}

static void ports_come_from_the_range(void)
{
    make_network();
    setenv("TUTTI_PORT_RANGE", "5000-5002", 1);
    struct listener *listeners[4];
    int ports = 0;
    for (int i = 0; i < 3; i++) {
        CHECK_OK(listener_open_tcp(secret, &endpoint, &listeners[i]));
        CHECK(endpoint.port >= 5000 && endpoint.port <= 5002);
        ports |= 1 << (endpoint.port - 5000);
    }
    CHECK_EQUAL(ports, 7);
    CHECK_FAILS(listener_open_tcp(secret, &endpoint, &listeners[3]), TUTTI_ERROR_SYSTEM,
                "TUTTI_PORT_RANGE=5000-5002: .*in use");
    const char *const bad[] = {"0-5", "9-8", "1-65536", "ten", "1-2-3", "5000-"};
    for (int i = 0; i < 6; i++) {
        setenv("TUTTI_PORT_RANGE", bad[i], 1);
        CHECK_FAILS(listener_open_tcp(secret, &endpoint, &listeners[3]), TUTTI_ERROR_USAGE, "^TUTTI_PORT_RANGE=.*like");
    }
    for (int i = 0; i < 3; i++)
        listener_close(listeners[i]);
}

/* A listener whose queue is full drops new connections' packets, as a firewall does. */
static void a_stream_gives_up_at_its_deadline_with_an_address_left(void)
{
    make_network();
    endpoint = endpoint_at("127.0.0.1 127.0.0.2", 0);
    union address address;
    socklen_t length = endpoint_address(&endpoint, 0, &address);
    const int full = socket(AF_INET, SOCK_STREAM, 0), queued = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(full, &address.any, length) == 0 && listen(full, 0) == 0);
    CHECK(getsockname(full, &address.any, &length) == 0 && connect(queued, &address.any, length) == 0);
    CHECK_EQUAL(poll(&(struct pollfd){.fd = full, .events = POLLIN}, 1, 10000), 1);
    endpoint.port = ntohs(address.v4.sin_port);

    const struct deadline deadline = deadline_after(100 * MILLISECOND, NULL);
    CHECK_EQUAL(stream_connect(&endpoint, deadline), -1);
    CHECK(deadline_passed(deadline) && deadline_waited(deadline) < 4);
    close(queued);
    close(full);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PARTY_TEST(the_secret_stays_off_the_wire_and_a_recording_is_useless, 1, 1),
        PARTY_TEST(a_key_opens_the_listener_for_its_own_ticket_only, 1, 1),
        PARTY_TEST(silent_and_garbled_callers_hold_up_nobody, 1, 1),
        PARTY_TEST(messages_arrive_whole_and_a_long_one_ends_the_connection, 1, 1),
    };
    const struct CMUnitTest in_networks[] = {
        PARTY_TEST(interfaces_are_chosen_as_the_settings_say, 1, 1),
        PARTY_TEST(the_address_that_answers_as_the_peer_is_used, 1, 1),
        PARTY_TEST(a_listener_listens_at_its_own_addresses_alone, 1, 1),
        PARTY_TEST(a_paused_listener_refuses_callers_and_keeps_its_port, 1, 1),
        PARTY_TEST(a_name_that_means_no_interface_here_gets_the_chosen_ones, 1, 1),
        PARTY_TEST(ports_come_from_the_range, 1, 1),
        PARTY_TEST(a_stream_gives_up_at_its_deadline_with_an_address_left, 1, 1),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    if (unshare(CLONE_NEWNET) == 0)
        return failures + cmocka_run_group_tests(in_networks, NULL, NULL);
    printf("Skipped the tests that need a network namespace: %m\n");
    return failures;
}
