#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "party.h"

#include "sock/listener.h"

static struct local_address address;
static struct listener *listener;

static void open_listener(void)
{
    struct secret secret;
    CHECK_OK(secret_create(&secret));
    address = local_address(secret, 0);
    CHECK_EQUAL(listener_open_local(&address, &listener), SOCK_OK);
}

static struct local_parts from(int sender)
{
    return (struct local_parts){.sender = sender, .head.bytes = 5, .body = "hello", .fd = -1};
}

static int connect_to_listener(void)
{
    int connection = -1;
    CHECK_EQUAL(local_connect(&address, &connection), SOCK_OK);
    return connection;
}

static void check_next_is_from(int sender)
{
    struct local_message message;
    CHECK_EQUAL(listener_receive(listener, &message, NULL), SOCK_OK);
    CHECK_EQUAL(message.envelope.sender, sender);
    CHECK(message.head.bytes == 5 && memcmp(message.body, "hello", 5) == 0 && message.fd == -1);
}

static void check_nothing_comes(void)
{
    struct local_message message;
    CHECK_EQUAL(listener_receive(listener, &message, NULL), SOCK_AGAIN);
}

/* The values are from SipHash's specification. */
static void the_hash_is_siphash(void)
{
    struct secret key = {{0x0706050403020100, 0x0f0e0d0c0b0a0908}};
    const unsigned char data[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14};
    CHECK(secret_hash(key, data, 0) == 0x726fdb47dd0e0e31);
    CHECK(secret_hash(key, data, 15) == 0xa129ca6149be45e5);
    /* And these of its 128-bit form, from OpenSSL. */
    CHECK(secret_equals(secret_derive(key, data, 0), (struct secret){{0xe6a825ba047f81a3, 0x930255c71472f66d}}));
    CHECK(secret_equals(secret_derive(key, data, 15), (struct secret){{0x11a8b03399e99354, 0xd9c3cf970fec087e}}));
}

static bool ends_early;

/* Plays the kernel's race, which is too rare to wait for. */
ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    if (!ends_early)
        return syscall(SYS_recvmsg, fd, message, flags);
    ends_early = false;
    message->msg_controllen = 0;
    return 0;
}

static void a_false_end_of_file_loses_no_message(void)
{
    open_listener();
    struct local_parts parts = from(7);
    parts.fd = STDERR_FILENO;
    CHECK_EQUAL(local_post(&address, &parts), SOCK_OK);
    ends_early = true;
    struct local_message message;
    CHECK_EQUAL(listener_receive(listener, &message, NULL), SOCK_OK);
    CHECK(!ends_early && message.envelope.sender == 7 && message.fd >= 0);
}

static void silent_connections_hold_up_nobody(void)
{
    open_listener();
    int silent[3 * LISTENER_MAX_POLLS];
    for (size_t i = 0; i < sizeof silent / sizeof *silent; i++)
        silent[i] = connect_to_listener();
    struct local_parts parts = from(7);
    CHECK_EQUAL(local_post(&address, &parts), SOCK_OK);
    check_next_is_from(7);
    /* One that was dropped learns it, and so loses no message. */
    CHECK_EQUAL(local_send(silent[0], &address, &parts), SOCK_CLOSED);
    check_nothing_comes();
    listener_close(listener);
}

static void a_connection_has_a_deadline_to_speak(void)
{
    open_listener();
    int slow = connect_to_listener();
    check_nothing_comes();
    clock_sleep(1050 * MILLISECOND);
    check_nothing_comes();
    struct local_parts parts = from(1);
    CHECK_EQUAL(local_send(slow, &address, &parts), SOCK_CLOSED);
    listener_close(listener);
}

static void a_slow_message_is_not_overtaken(void)
{
    open_listener();
    int slow = connect_to_listener();
    check_nothing_comes();
    struct local_parts first = from(1);
    struct local_parts second = from(2);
    CHECK_EQUAL(local_send(slow, &address, &first), SOCK_OK);
    CHECK_EQUAL(local_post(&address, &second), SOCK_OK);
    check_next_is_from(1);
    check_next_is_from(2);
    listener_close(listener);
}

static void garbled_connections_are_dropped_with_their_descriptors(void)
{
    open_listener();
    int descriptors = party_count_descriptors();
    static const char filler[2 * LOCAL_MAX_BYTES] = "GET / HTTP/1.0";
    for (size_t bytes = 0; bytes <= sizeof filler; bytes = 3 * bytes + 1) {
        int connection = connect_to_listener();
        CHECK_EQUAL(send(connection, filler, bytes, 0), bytes);
        close(connection);
    }
    struct local_parts parts = {.body = filler, .head.bytes = LOCAL_MAX_BYTES + 1, .fd = STDERR_FILENO};
    CHECK_EQUAL(local_post(&address, &parts), SOCK_OK);
    struct local_address unproven = address;
    unproven.proof.words[1] ^= 1;
    parts.head.bytes = 1;
    CHECK_EQUAL(local_post(&unproven, &parts), SOCK_OK);
    parts = from(3);
    /* Its head claims more than it holds. */
    const struct local_message short_one = {{address.proof, WIRE_VERSION, 2}, .head.bytes = 5};
    const int connection = connect_to_listener();
    CHECK(send(connection, &short_one, offsetof(struct local_message, body) + 4, 0) > 0);
    close(connection);
    CHECK_EQUAL(local_post(&address, &parts), SOCK_OK);
    check_next_is_from(3);
    party_await_descriptors(descriptors);
    listener_close(listener);
}

static void an_address_is_taken_until_its_listener_closes(void)
{
    open_listener();
    struct listener *second = NULL;
    CHECK_EQUAL(listener_open_local(&address, &second), SOCK_AGAIN);
    listener_shut(listener);
    struct local_parts parts = from(0);
    CHECK_EQUAL(local_post(&address, &parts), SOCK_CLOSED);
    listener_close(listener);
    CHECK_EQUAL(listener_open_local(&address, &second), SOCK_OK);
    listener_close(second);
}

static void be_another_user(void)
{
    open_listener();
    struct local_parts parts = from(1);
    CHECK_EQUAL(seteuid(65534), 0);
    int connection = -1;
    CHECK_EQUAL(local_connect(&address, &connection), SOCK_STRANGER);
    CHECK_EQUAL(seteuid(0), 0);
    /* This one is sound, but for the user who accepts it. */
    CHECK_EQUAL(local_post(&address, &parts), SOCK_OK);
    struct local_message message;
    CHECK_EQUAL(seteuid(65533), 0);
    CHECK_EQUAL(listener_receive(listener, &message, NULL), SOCK_AGAIN);
    CHECK_EQUAL(seteuid(0), 0);
    listener_close(listener);
}

static void another_user_is_a_stranger_at_both_ends(void **state)
{
    if (geteuid() != 0 || seteuid(65534) != 0)
        skip();
    assert_int_equal(seteuid(0), 0);
    prctl(PR_SET_DUMPABLE, 1);
    *state = &(struct party){be_another_user, 1, 1, NULL};
    party_run(state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(the_hash_is_siphash),
        ISOLATED_TEST(a_false_end_of_file_loses_no_message),
        ISOLATED_TEST(silent_connections_hold_up_nobody),
        ISOLATED_TEST(a_connection_has_a_deadline_to_speak),
        ISOLATED_TEST(a_slow_message_is_not_overtaken),
        ISOLATED_TEST(garbled_connections_are_dropped_with_their_descriptors),
        ISOLATED_TEST(an_address_is_taken_until_its_listener_closes),
        cmocka_unit_test(another_user_is_a_stranger_at_both_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
