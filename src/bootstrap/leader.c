#include "bootstrap/leader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "bootstrap/job_secret.h"
#include "bootstrap/uplink.h"

/* After a fault, the leader stays this long to tell the ranks that are still on their way. A child's ranks learn
 * of it from their parent. */
#define LINGER (700 * MILLISECOND)

/* How long the leader waits for the server to answer, or to take an error. A follower waits twice that. */
#define SERVER_ANSWERS_WITHIN (500 * MILLISECOND)

/* How often it looks whether the followers' processes are there. */
#define LOOK_EVERY (200 * MILLISECOND)

struct follower_record {
    int rank, connection;
    int place; /* among the polls */
    struct process *process;
    bool asks; /* who is missing */
};

struct host_leader {
    const struct joiner *joiner;
    struct listener *listener, *job_listener;
    struct uplink *uplink;
    const struct uplink_answers *server; /* what that has brought */
    struct roster *roster;
    int arrived, expected; /* with the leader itself, and with ranks that were turned away */
    struct init_error error;

    uint64_t asked;    /* when the server was, or 0 */
    bool asks, warned; /* the leader itself */
    int timed_out;     /* the first rank whose time is up, or -1 */
    double its_wait;

    bool *present;
    struct poll_set polls;
    int follower_count;
    struct follower_record followers[];
};

static bool has_failed(const struct host_leader *leader)
{
    return leader->error.status != TUTTI_OK;
}

__attribute__((format(printf, 3, 4))) static void report_error(struct host_leader *leader, tutti_status error,
                                                               const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    /* A timeout or an abort says nothing against another attempt. */
    if (init_error_set(&leader->error, error == TUTTI_ERROR_ABORTED ? TUTTI_ERROR_PEER : error, format, arguments))
        uplink_fail(leader->uplink, &leader->error, error != TUTTI_ERROR_TIMEOUT && error != TUTTI_ERROR_ABORTED);
    va_end(arguments);
}

/* A rank's own fault is the others' TUTTI_ERROR_PEER; one of the whole job is the same for all. */
static void report_rank_error(struct host_leader *leader, uint32_t number, const char *text)
{
    tutti_status status = received_status(number);
    bool is_kept = status == TUTTI_ERROR_USAGE || status == TUTTI_ERROR_TIMEOUT || status == TUTTI_ERROR_ABORTED;
    report_error(leader, is_kept ? status : TUTTI_ERROR_PEER, "%s", text);
}

/* ---- Who is missing ---- */

static void ask_server(struct host_leader *leader)
{
    if (!leader->asked) {
        leader->asked = clock_now();
        uplink_ask(leader->uplink);
    }
}

static void note_timeout(struct host_leader *leader, int rank, double waited)
{
    if (leader->timed_out < 0) {
        leader->timed_out = rank;
        leader->its_wait = waited;
    }
    ask_server(leader);
}

static void say_who_is_missing(struct host_leader *leader)
{
    const struct joiner *joiner = leader->joiner;
    bool answered = leader->server->missing[0];
    if (!leader->asked ||
        (!answered && uplink_may_answer(leader->uplink) && clock_now() - leader->asked < SERVER_ANSWERS_WITHIN))
        return;
    leader->asked = 0;
    char absent[RANK_LIST_BYTES], doubt[TROUBLE_BYTES], text[STATUS_TEXT_BYTES];
    const char *missing = answered ? leader->server->missing : text_absent_ranks(leader->present, joiner->size, absent);
    const char *trouble = answered ? "" : uplink_describe_trouble(leader->uplink, doubt);
    snprintf(text, sizeof text, "%s to join%s", missing, trouble);
    if (leader->asks)
        log_alert("rank %d has waited %.0f s for %s", joiner->rank, deadline_waited(joiner->deadline), text);
    leader->asks = false;
    for (struct follower_record *follower = leader->followers; follower < leader->followers + leader->follower_count;
         follower++) {
        if (follower->asks)
            rendezvous_send_text(joiner, follower->connection, RENDEZVOUS_MISSING, TUTTI_OK, text);
        follower->asks = false;
    }
    if (leader->timed_out >= 0)
        report_error(leader, TUTTI_ERROR_TIMEOUT,
                     "%s did not join a communicator of %d ranks within the %.1f s that rank %d waited%s", missing,
                     joiner->size, leader->its_wait, leader->timed_out,
                     *trouble ? trouble
                     : joiner->info.server == SERVER_FIXED
                         ? ": check that every rank starts, with the same TUTTI_JOB or " JOB_KEY_FILE
                           ", or raise TUTTI_TIMEOUT"
                         : ": check that every rank starts, with the same id, or raise TUTTI_TIMEOUT");
}

/* ---- Followers ---- */

/* One that joined twice comes on top of the ranks that are expected. */
static bool is_duplicate(const struct join_hello *hello)
{
    return hello->status == TUTTI_ERROR_USAGE;
}

static void tell_error(const struct host_leader *leader, int connection)
{
    rendezvous_send_text(leader->joiner, connection, RENDEZVOUS_ERROR, leader->error.status, leader->error.cause);
}

/* False if it is of another wire version. A follower has no reason to send a descriptor. */
static bool is_readable(const struct local_message *message)
{
    if (message->fd >= 0)
        close(message->fd);
    return message->envelope.version == WIRE_VERSION;
}

/* Returns whether it is a hello at all. */
static bool check_hello(struct host_leader *leader, const struct local_message *message, struct join_hello *hello)
{
    const struct joiner *joiner = leader->joiner;
    const int rank = message->envelope.sender;
    if (is_readable(message) && message->head.kind == RENDEZVOUS_HELLO && message->head.bytes == sizeof *hello)
        memcpy(hello, message->body, sizeof *hello);
    hello->cause[sizeof hello->cause - 1] = '\0';
    const bool readable = rank >= 0 && rank < hello->size;
    if (readable && hello->size > leader->expected)
        leader->expected = hello->size;
    if (message->envelope.version != WIRE_VERSION) {
        report_error(leader, TUTTI_ERROR_MISMATCH, OTHER_WIRE_VERSION, rank, message->envelope.version, joiner->rank,
                     WIRE_VERSION);
    } else if (!readable) {
        report_error(leader, TUTTI_ERROR_INTERNAL, GARBLED_IN_INIT, rank);
    } else if (hello->status != TUTTI_OK) {
        report_rank_error(leader, hello->status, hello->cause);
    } else if (hello->size != joiner->size) {
        report_error(leader, TUTTI_ERROR_MISMATCH, OTHER_SIZE, rank, hello->size, joiner->rank, joiner->size);
    } else if (hello->host != joiner->hello.host) {
        /* Only an id that a process has made says where that was. */
        report_error(leader, TUTTI_ERROR_USAGE, "rank %d and rank %d differ in NCCL_HOSTID, but %s", rank, joiner->rank,
                     joiner->info.machine ? "the process that made their id " COULD_NOT_LISTEN
                                          : "nothing says where hosts can meet: set NCCL_COMM_ID");
    } else if (leader->present[rank]) {
        report_error(leader, TUTTI_ERROR_PEER, "rank %d left during init, and came again", rank);
    }
    return readable;
}

/* Accepts the next rank, or tells it the error. False if there was none. */
static bool admit(struct host_leader *leader)
{
    struct local_message message;
    int connection = -1;
    enum sock_result result = listener_receive(leader->listener, &message, &connection);
    if (result == SOCK_ERROR) {
        (void)fail_system("rank %d cannot accept a connection from each of %d ranks during init", leader->joiner->rank,
                          leader->joiner->size);
        report_error(leader, TUTTI_ERROR_SYSTEM, "%s", tutti_last_error());
        clock_sleep(MILLISECOND);
    }
    if (result != SOCK_OK)
        return false;
    struct join_hello hello = {0};
    int rank = message.envelope.sender;
    bool is_hello = check_hello(leader, &message, &hello);
    const struct process_id *self = &leader->joiner->hello.entry.process;
    /* First, because a rank whose leader dies in silence looks for another, and must not be on a roster by then. */
    if (!has_failed(leader))
        rendezvous_send(leader->joiner, connection, (struct sock_message){RENDEZVOUS_WELCOME, .bytes = sizeof *self},
                        self, -1);
    if (is_hello)
        uplink_report(leader->uplink, rank, hello.size, &hello.entry, is_duplicate(&hello));
    if (has_failed(leader)) {
        leader->arrived += !is_duplicate(&hello);
        /* The last rank to hear may try again at once, and must then find the address free. */
        if (leader->arrived >= leader->expected)
            listener_shut(leader->listener);
        tell_error(leader, connection);
        local_close(connection);
        return true;
    }
    leader->arrived++;
    leader->present[rank] = true;
    leader->followers[leader->follower_count++] =
        (struct follower_record){rank, connection, .process = process_watch(*self, hello.entry.process)};
    leader->roster->entries[rank] = hello.entry;
    return true;
}

/* False if it had nothing to say. */
static bool read_follower(struct host_leader *leader, struct follower_record *follower, bool ended)
{
    struct local_message message;
    char text[STATUS_TEXT_BYTES];
    enum sock_result result = local_receive(follower->connection, &leader->joiner->address, &message);
    if (result == SOCK_AGAIN && !ended)
        return false;
    if (result != SOCK_OK || !is_readable(&message)) {
        report_error(leader, TUTTI_ERROR_PEER, DIED_IN_INIT, follower->rank);
    } else if (message.head.kind == RENDEZVOUS_ASK) {
        follower->asks = true;
        ask_server(leader);
    } else if (message.head.kind == RENDEZVOUS_TIMEOUT) {
        note_timeout(leader, follower->rank, (double)message.head.value / 1000.0);
    } else {
        report_rank_error(leader, message.head.number, text_of_body(&message.head, text));
    }
    return true;
}

/* Sleeps until something happens, for 20 ms at most, and then reads from the followers and the server. */
static void wait_for_input(struct host_leader *leader, bool look_at_processes)
{
    struct pollfd listener[LISTENER_MAX_POLLS];
    poll_set_clear(&leader->polls);
    for (struct follower_record *follower = leader->followers; follower < leader->followers + leader->follower_count;
         follower++)
        follower->place =
            poll_set_add(&leader->polls, &(struct pollfd){.fd = follower->connection, .events = POLLIN}, 1);
    if (leader->listener)
        poll_set_add(&leader->polls, listener, listener_polls(leader->listener, listener));
    uplink_polls(leader->uplink, &leader->polls);
    poll_set_wait(&leader->polls, 20 * MILLISECOND);
    for (struct follower_record *follower = leader->followers; follower < leader->followers + leader->follower_count;
         follower++) {
        bool ended = look_at_processes && process_has_ended(follower->process);
        bool speaks = ended || poll_set_ready(&leader->polls, follower->place, 1);
        while (speaks && !has_failed(leader))
            speaks = read_follower(leader, follower, ended);
    }
    uplink_serve(leader->uplink, leader->present);
}

static void check_time(struct host_leader *leader)
{
    const struct joiner *joiner = leader->joiner;
    if (!leader->warned && clock_now() - joiner->deadline.start >= LATE_AFTER) {
        leader->asks = leader->warned = true;
        ask_server(leader);
    }
    if (deadline_aborted(joiner->deadline))
        report_error(leader, TUTTI_ERROR_ABORTED, ABORTED_IN_INIT, joiner->rank);
    else if (deadline_passed(joiner->deadline))
        note_timeout(leader, joiner->rank, deadline_waited(joiner->deadline));
    say_who_is_missing(leader);
}

static void gather(struct host_leader *leader)
{
    for (uint64_t next_look = 0;;) {
        if (leader->server->error.status != TUTTI_OK)
            report_error(leader, leader->server->error.status, "%s", leader->server->error.cause);
        while (!has_failed(leader) && leader->arrived < leader->joiner->size && !leader->server->roster &&
               admit(leader))
            continue;
        if (leader->arrived < leader->joiner->size && !leader->server->roster)
            check_time(leader);
        if (has_failed(leader) || leader->arrived == leader->joiner->size || leader->server->roster)
            return;
        uint64_t now = clock_now();
        wait_for_input(leader, now >= next_look);
        if (now >= next_look)
            next_look = now + LOOK_EVERY;
    }
}

/* ---- The end ---- */

/* A file with the roster, or -1 if it fits in a message. */
static int write_roster(struct host_leader *leader)
{
    size_t bytes = roster_bytes(leader->joiner->size);
    if (has_failed(leader) || !leader->follower_count || bytes <= LOCAL_MAX_BYTES)
        return -1;
    int file = memfd_create("tutti-roster", MFD_CLOEXEC);
    if (file < 0 || write(file, leader->roster, bytes) != (ssize_t)bytes) {
        (void)fail_system("rank %d cannot pass on the list of %d ranks", leader->joiner->rank, leader->joiner->size);
        report_error(leader, TUTTI_ERROR_SYSTEM, "%s", tutti_last_error());
    }
    return file;
}

static void tell_roster(const struct host_leader *leader, int connection, int file)
{
    const struct joiner *joiner = leader->joiner;
    const struct sock_message head = {RENDEZVOUS_ROSTER, .bytes = file < 0 ? roster_bytes(joiner->size) : 0};
    enum sock_result result;
    /* It waits only while the user has too many descriptors in flight. */
    while ((result = rendezvous_send(joiner, connection, head, leader->roster, file)) == SOCK_AGAIN &&
           !deadline_passed(joiner->deadline) && !deadline_aborted(joiner->deadline))
        clock_sleep(MILLISECOND);
    if (result == SOCK_OK || result == SOCK_CLOSED)
        return;
    char text[STATUS_TEXT_BYTES];
    snprintf(text, sizeof text, "rank %d cannot pass on the list of %d ranks (see ulimit -n): %m", joiner->rank,
             joiner->size);
    rendezvous_send_text(joiner, connection, RENDEZVOUS_ERROR, TUTTI_ERROR_PEER, text);
}

static void tell_followers(struct host_leader *leader)
{
    int file = write_roster(leader);
    for (struct follower_record *follower = leader->followers; follower < leader->followers + leader->follower_count;
         follower++) {
        if (!has_failed(leader))
            tell_roster(leader, follower->connection, file);
        else
            tell_error(leader, follower->connection);
        local_close(follower->connection);
        process_release(follower->process);
    }
    leader->follower_count = 0;
    if (file >= 0)
        close(file);
}

static void linger(struct host_leader *leader)
{
    struct deadline deadline = deadline_after(LINGER, leader->joiner->deadline.abort);
    while (leader->arrived < leader->expected && !deadline_passed(deadline) && !deadline_aborted(deadline))
        if (!admit(leader))
            wait_for_input(leader, false);
}

/* The server ends the connection once it has told the other hosts. */
static void await_server(struct host_leader *leader)
{
    for (struct deadline soon = deadline_after(SERVER_ANSWERS_WITHIN, NULL);
         uplink_may_answer(leader->uplink) && !deadline_passed(soon);)
        wait_for_input(leader, false);
}

static tutti_status run(struct host_leader *leader)
{
    const struct joiner *joiner = leader->joiner;
    struct secret session = {{0}};
    uplink_report(leader->uplink, joiner->rank, joiner->size, &joiner->hello.entry, is_duplicate(&joiner->hello));
    uplink_serve(leader->uplink, leader->present);
    if (joiner->hello.status != TUTTI_OK)
        report_rank_error(leader, joiner->hello.status, joiner->hello.cause);
    else if (secret_create(&session) != TUTTI_OK)
        report_error(leader, TUTTI_ERROR_SYSTEM, "rank %d %s", joiner->rank, tutti_last_error());
    *leader->roster = (struct roster){session.words[0], .host_count = 1};
    leader->roster->entries[joiner->rank] = joiner->hello.entry;
    gather(leader);
    listener_close(leader->job_listener);
    if (leader->server->roster)
        memcpy(leader->roster, leader->server->roster, roster_bytes(joiner->size));

    /* The listener shuts before anyone hears the outcome, so that the id can be used again at once. */
    bool stays = has_failed(leader) && leader->arrived < leader->expected &&
                 leader->error.status != TUTTI_ERROR_TIMEOUT && !deadline_aborted(joiner->deadline) &&
                 joiner->info.server != SERVER_PARENT;
    if (!stays)
        listener_shut(leader->listener);
    tell_followers(leader);
    if (stays)
        linger(leader);
    listener_close(leader->listener);
    leader->listener = NULL;
    /* A maker of the id that is none of the ranks listens until its server has heard the outcome. */
    bool maker_waits = joiner->info.server == SERVER_MAKER && !leader->server->has_maker && !leader->server->roster;
    if (maker_waits || (has_failed(leader) && leader->arrived < leader->expected))
        await_server(leader);
    if (!has_failed(leader))
        return TUTTI_OK;
    return fail(deadline_aborted(joiner->deadline) ? TUTTI_ERROR_ABORTED : leader->error.status, "%s",
                leader->error.cause);
}

tutti_status leader_run(const struct joiner *joiner, struct listener *listener, struct listener *job_listener,
                        struct roster **roster)
{
    struct uplink *uplink = uplink_open(joiner);
    struct host_leader *leader = malloc(sizeof *leader + (size_t)joiner->size * sizeof(struct follower_record));
    bool *present = calloc((size_t)joiner->size, sizeof *present);
    *roster = calloc(1, roster_bytes(joiner->size));
    tutti_status status = TUTTI_OK;
    if (uplink && leader && present && *roster) {
        *leader = (struct host_leader){joiner,
                                       listener,
                                       job_listener,
                                       uplink,
                                       uplink_answers(uplink),
                                       .roster = *roster,
                                       .expected = joiner->size,
                                       .timed_out = -1};
        leader->arrived = !is_duplicate(&joiner->hello);
        leader->present = present;
        present[joiner->rank] = true;
        status = run(leader);
        poll_set_free(&leader->polls);
    } else {
        listener_close(job_listener);
        listener_close(listener);
        status = fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for an init of %d ranks", joiner->rank, joiner->size);
    }
    uplink_close(uplink);
    free(present);
    free(leader);
    return status;
}
