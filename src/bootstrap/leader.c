#include "bootstrap/leader.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bootstrap/job_secret.h"
#include "sock/connection.h"
#include "sock/dial.h"
#include "sock/poll_set.h"

/* After a fault, the leader stays this long to tell the ranks that are still on their way. A child's ranks learn
 * of it from their parent. */
#define LINGER (700 * MILLISECOND)

/* How long the leader waits for the server to answer, or to take an error. A follower waits twice that. */
#define SERVER_ANSWERS_WITHIN (500 * MILLISECOND)

/* How often it looks whether the followers' processes are there. */
#define LOOK_EVERY (200 * MILLISECOND)

/* Ranks of one host that are all on their way can still meet after the creator of their id has exited. */
#define GRACE_WITHOUT_CREATOR (500 * MILLISECOND)

/* An earlier job may be about to give up a fixed port. */
#define GRACE_FOR_OTHER_SECRET SECOND

enum { TROUBLE_BYTES = TCP_TRIED_BYTES + 128 };

struct follower_record {
    int rank, connection;
    int place; /* among the polls */
    struct process *process;
    bool asks; /* who is missing */
};

struct host_leader {
    const struct joiner *joiner;
    struct listener *listener;
    struct roster *roster;
    int arrived, expected; /* with the leader itself, and with ranks that were refused */
    bool is_complete;      /* the roster is, so no later error counts */
    tutti_status error;    /* the first, with */
    char cause[STATUS_TEXT_BYTES];

    struct connection uplink; /* to the server; what is said before it connects is kept */
    struct tcp_dial *dial;
    int failures;
    uint64_t next_dial, creator_ended; /* when, or 0 */
    uint64_t other_secret_since;       /* or 0, unless the last dial met one */
    char tried[TCP_TRIED_BYTES];
    bool creator_is_local, has_creator; /* the id was made on this machine; and by one of this leader's ranks */
    struct process *creator;            /* NULL unless it can be watched */
    int creator_rank;                   /* or -1 */

    uint64_t asked;                /* when the server was, or 0 */
    char missing[RANK_LIST_BYTES]; /* its answer, or "" */
    bool asks, warned;             /* the leader itself */
    int timed_out;                 /* the first rank whose time is up, or -1 */
    double its_wait;

    struct poll_set polls;
    int follower_count;
    struct follower_record followers[];
};

static bool has_failed(const struct host_leader *leader)
{
    return leader->error != TUTTI_OK;
}

static void tell_server(struct host_leader *leader, struct sock_message message, const void *body)
{
    /* After an error the server says no more, but still counts who comes. */
    if ((!leader->uplink.ended || leader->uplink.fd >= 0) && !connection_put(&leader->uplink, message, body)) {
        connection_close(&leader->uplink);
        leader->uplink.error = ENOMEM;
    }
    connection_flush(&leader->uplink);
}

__attribute__((format(printf, 3, 4))) static void report_error(struct host_leader *leader, tutti_status error,
                                                               const char *format, ...)
{
    if (has_failed(leader) || leader->is_complete)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(leader->cause, sizeof leader->cause, format, arguments);
    va_end(arguments);
    leader->error = error == TUTTI_ERROR_ABORTED ? TUTTI_ERROR_PEER : error;
    /* A timeout or an abort says nothing against another attempt. */
    const bool lasts = error != TUTTI_ERROR_TIMEOUT && error != TUTTI_ERROR_ABORTED;
    tell_server(leader, message_of_text(RENDEZVOUS_ERROR, leader->error, lasts, leader->cause), leader->cause);
}

/* A rank's own fault is the others' TUTTI_ERROR_PEER; one of the whole job is the same for all. */
static void report_rank_error(struct host_leader *leader, uint32_t number, const char *text)
{
    tutti_status status = received_status(number);
    bool is_kept = status == TUTTI_ERROR_USAGE || status == TUTTI_ERROR_TIMEOUT || status == TUTTI_ERROR_ABORTED;
    report_error(leader, is_kept ? status : TUTTI_ERROR_PEER, "%s", text);
}

/* ---- The rendezvous server ----
 *
 * A leader that has all the ranks never needs it, so while that may yet happen the uplink's troubles fail nothing,
 * unless the server is known to be gone. */

static void report_arrival(struct host_leader *leader, int rank, int size, const struct roster_entry *entry,
                           bool is_duplicate)
{
    const struct process_id *creator = &leader->joiner->info.creator;
    struct arrival arrival = {
        *entry, size, leader->creator_is_local && memcmp(&entry->process, creator, sizeof *creator) == 0, is_duplicate};
    leader->has_creator |= arrival.is_creator;
    tell_server(leader, (struct sock_message){RENDEZVOUS_ARRIVAL, (uint32_t)rank, .bytes = sizeof arrival}, &arrival);
}

static const char *server_name(const struct host_leader *leader)
{
    return leader->joiner->info.server == SERVER_CREATOR ? "the process that made the id" : "rank 0";
}

static void note_failed_dial(struct host_leader *leader, enum sock_result result)
{
    const int rank = leader->joiner->rank;
    const char *server = server_name(leader);
    const bool may_come = leader->creator_is_local || leader->joiner->info.server == SERVER_FIXED;
    leader->failures++;
    leader->next_dial = clock_now() + (leader->failures < 25 ? leader->failures : 25) * (10 * MILLISECOND);
    if (result == SOCK_STRANGER)
        report_error(leader, TUTTI_ERROR_MISMATCH,
                     "rank %d cannot join %s, which has another wire version: it tried %s", rank, server,
                     leader->tried);
    else if (!may_come && result == SOCK_CLOSED)
        report_error(
            leader, TUTTI_ERROR_PEER,
            "rank %d cannot join %s, which has exited, is behind a firewall, or has seen this id used: it tried %s",
            rank, server, leader->tried);
    else if (!may_come && leader->failures >= MOST_DIALS)
        report_error(leader, TUTTI_ERROR_SYSTEM, "rank %d cannot reach %s (see NCCL_SOCKET_IFNAME there): it tried %s",
                     rank, server, leader->tried);
}

static void note_secret(struct host_leader *leader, bool is_other)
{
    if (!is_other || !leader->other_secret_since)
        leader->other_secret_since = is_other ? clock_now() : 0;
    if (is_other && clock_now() - leader->other_secret_since >= GRACE_FOR_OTHER_SECRET)
        report_error(leader, TUTTI_ERROR_USAGE,
                     "rank %d cannot join rank 0: it tried %s. Unless another job has that port, " JOB_SECRET_REMEDY,
                     leader->joiner->rank, leader->tried);
}

static void dial(struct host_leader *leader)
{
    const struct joiner *joiner = leader->joiner;
    if (!leader->dial && clock_now() >= leader->next_dial)
        leader->dial = tcp_dial_start(&joiner->info.endpoint, joiner->secret, joiner->info.ticket, joiner->rank);
    enum sock_result result = leader->dial ? tcp_dial_step(leader->dial, &leader->uplink.fd) : SOCK_AGAIN;
    if (result == SOCK_AGAIN)
        return;
    if (result == SOCK_CLOSED && joiner->info.machine && !leader->creator_is_local &&
        tcp_dial_tried_only_self(leader->dial))
        result = SOCK_ERROR;
    tcp_dial_tried(leader->dial, leader->tried);
    if (result != SOCK_OK && joiner->info.server == SERVER_FIXED)
        note_secret(leader, tcp_dial_met_other_secret(leader->dial));
    tcp_dial_end(leader->dial);
    leader->dial = NULL;
    if (result != SOCK_OK)
        note_failed_dial(leader, result);
}

static void handle_server(struct host_leader *leader, const struct sock_message *message)
{
    char text[STATUS_TEXT_BYTES];
    text_of_body(message, text);
    if (message->kind == RENDEZVOUS_MISSING) {
        snprintf(leader->missing, RANK_LIST_BYTES, "%.*s", RANK_LIST_BYTES - 1, text);
    } else if (message->kind == RENDEZVOUS_CREATOR) {
        leader->creator_rank = (int)message->number;
    } else if (message->kind == RENDEZVOUS_ERROR) {
        report_error(leader, received_status(message->number), "%s", text);
    } else if (message->kind != RENDEZVOUS_ROSTER || message->bytes != roster_bytes(leader->joiner->size)) {
        report_error(leader, TUTTI_ERROR_INTERNAL, "a garbled message came from another host during init");
    } else if (!leader->is_complete && !has_failed(leader)) {
        memcpy(leader->roster, message_body(message), message->bytes);
        leader->is_complete = true;
    }
}

static bool server_is_gone(struct host_leader *leader)
{
    if (!leader->creator_is_local)
        return leader->uplink.ended && leader->joiner->info.server != SERVER_NONE;
    if (!leader->creator_ended && process_has_ended(leader->creator))
        leader->creator_ended = clock_now();
    return leader->creator_ended && clock_now() - leader->creator_ended >= GRACE_WITHOUT_CREATOR;
}

static void serve_uplink(struct host_leader *leader)
{
    const struct joiner *joiner = leader->joiner;
    if (leader->uplink.fd < 0 && !leader->uplink.ended)
        dial(leader);
    connection_flush(&leader->uplink);
    for (const struct sock_message *message;
         leader->uplink.fd >= 0 &&
         (message = connection_next(&leader->uplink, roster_bytes(joiner->size) + STATUS_TEXT_BYTES));)
        handle_server(leader, message);
    if (!server_is_gone(leader))
        return;
    char missing[RANK_LIST_BYTES], error[64];
    if (leader->uplink.error)
        report_error(leader, TUTTI_ERROR_PEER, "rank %d lost its connection to %s during init: %s", joiner->rank,
                     server_name(leader), strerror_r(leader->uplink.error, error, sizeof error));
    else if (leader->creator_rank >= 0)
        report_error(leader, TUTTI_ERROR_PEER, DIED_IN_INIT, leader->creator_rank);
    else
        report_error(
            leader, TUTTI_ERROR_PEER,
            "process %d, which made the id, exited or was killed while rank %d waited for %s: it must stay until "
            "all ranks have joined",
            joiner->info.creator.pid, joiner->rank, roster_absent(leader->roster, joiner->size, missing));
}

static bool server_may_answer(const struct host_leader *leader)
{
    return !leader->uplink.ended && (leader->uplink.fd >= 0 || !leader->failures);
}

/* Why the server does not answer, for the end of a message; "" if there is none to ask. */
static const char *describe_trouble(const struct host_leader *leader, char text[TROUBLE_BYTES])
{
    char tried[TCP_TRIED_BYTES];
    if (leader->joiner->info.server == SERVER_NONE)
        return "";
    if (leader->uplink.fd >= 0 || leader->uplink.ended)
        snprintf(text, TROUBLE_BYTES, "; ranks of other hosts may have come, but %s does not answer at %s",
                 server_name(leader), endpoint_text(&leader->joiner->info.endpoint, tried));
    else
        snprintf(text, TROUBLE_BYTES, "; ranks of other hosts may have come, but %s does not answer%s: tried %s",
                 server_name(leader), leader->joiner->info.server == SERVER_CREATOR ? " (an id serves one init)" : "",
                 leader->dial && !leader->failures ? tcp_dial_tried(leader->dial, tried) : leader->tried);
    return text;
}

/* ---- Who is missing ---- */

static void ask_server(struct host_leader *leader)
{
    if (!leader->asked) {
        leader->asked = clock_now();
        leader->missing[0] = '\0';
        tell_server(leader, (struct sock_message){.kind = RENDEZVOUS_ASK}, NULL);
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
    bool answered = leader->missing[0];
    if (!leader->asked ||
        (!answered && server_may_answer(leader) && clock_now() - leader->asked < SERVER_ANSWERS_WITHIN))
        return;
    leader->asked = 0;
    char absent[RANK_LIST_BYTES], doubt[TROUBLE_BYTES], text[STATUS_TEXT_BYTES];
    const char *missing = answered ? leader->missing : roster_absent(leader->roster, joiner->size, absent);
    const char *trouble = answered ? "" : describe_trouble(leader, doubt);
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
    rendezvous_send_text(leader->joiner, connection, RENDEZVOUS_ERROR, leader->error, leader->cause);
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
    } else if (leader->roster->entries[rank].process.pid) {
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
        report_arrival(leader, rank, hello.size, &hello.entry, is_duplicate(&hello));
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
    struct pollfd some[LISTENER_MAX_POLLS];
    poll_set_clear(&leader->polls);
    for (struct follower_record *follower = leader->followers; follower < leader->followers + leader->follower_count;
         follower++)
        follower->place =
            poll_set_add(&leader->polls, &(struct pollfd){.fd = follower->connection, .events = POLLIN}, 1);
    if (leader->listener)
        poll_set_add(&leader->polls, some, listener_polls(leader->listener, some));
    some[0] = connection_poll(&leader->uplink);
    if (!leader->uplink.ended)
        poll_set_add(&leader->polls, some, leader->dial ? tcp_dial_polls(leader->dial, some) : 1);
    poll_set_wait(&leader->polls, 20 * MILLISECOND);
    for (struct follower_record *follower = leader->followers; follower < leader->followers + leader->follower_count;
         follower++) {
        bool ended = look_at_processes && process_has_ended(follower->process);
        bool speaks = ended || poll_set_ready(&leader->polls, follower->place, 1);
        while (speaks && !has_failed(leader))
            speaks = read_follower(leader, follower, ended);
    }
    serve_uplink(leader);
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
    for (uint64_t next_look = 0; !has_failed(leader) && !leader->is_complete;) {
        leader->is_complete = leader->arrived == leader->joiner->size;
        if (leader->is_complete || admit(leader))
            continue;
        check_time(leader);
        const uint64_t now = clock_now();
        if (!has_failed(leader))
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
        leader->error = TUTTI_ERROR_SYSTEM;
        snprintf(leader->cause, sizeof leader->cause, "rank %d cannot pass on the list of %d ranks: %m",
                 leader->joiner->rank, leader->joiner->size);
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
         server_may_answer(leader) && !deadline_passed(soon);)
        wait_for_input(leader, false);
}

static tutti_status run(struct host_leader *leader, struct listener *job_listener)
{
    const struct joiner *joiner = leader->joiner;
    leader->roster->host_count = 1;
    leader->roster->entries[joiner->rank] = joiner->hello.entry;
    report_arrival(leader, joiner->rank, joiner->size, &joiner->hello.entry, is_duplicate(&joiner->hello));
    if (joiner->hello.status != TUTTI_OK)
        report_rank_error(leader, joiner->hello.status, joiner->hello.cause);
    serve_uplink(leader);
    gather(leader);
    listener_close(job_listener);

    /* The listener shuts before anyone hears the outcome, so that the id can be used again at once. */
    bool stays = has_failed(leader) && leader->arrived < leader->expected && leader->error != TUTTI_ERROR_TIMEOUT &&
                 !deadline_aborted(joiner->deadline) && joiner->info.server != SERVER_PARENT;
    if (!stays)
        listener_shut(leader->listener);
    tell_followers(leader);
    if (stays)
        linger(leader);
    listener_close(leader->listener);
    leader->listener = NULL;
    /* A creator of the id that is none of the ranks listens until its server has heard the outcome. */
    bool creator_waits =
        joiner->info.server == SERVER_CREATOR && !leader->has_creator && leader->roster->host_count == 1;
    if (creator_waits || (has_failed(leader) && leader->arrived < leader->expected))
        await_server(leader);
    if (!has_failed(leader))
        return TUTTI_OK;
    return fail(deadline_aborted(joiner->deadline) ? TUTTI_ERROR_ABORTED : leader->error, "%s", leader->cause);
}

tutti_status leader_run(const struct joiner *joiner, struct listener *listener, struct listener *job_listener,
                        struct roster **roster)
{
    const struct id_info *info = &joiner->info;
    struct host_leader *leader = malloc(sizeof *leader + (size_t)joiner->size * sizeof *leader->followers);
    if (!leader || !(*roster = roster_create(joiner->size))) {
        listener_close(job_listener);
        listener_close(listener);
        free(leader);
        return fail_system("rank %d cannot prepare an init of %d ranks", joiner->rank, joiner->size);
    }
    *leader =
        (struct host_leader){joiner, listener, *roster, !is_duplicate(&joiner->hello), joiner->size, .timed_out = -1};
    leader->uplink = (struct connection){.fd = -1, .ended = info->server == SERVER_NONE};
    leader->creator_rank = info->server == SERVER_CREATOR ? -1 : 0;
    leader->creator_is_local = info->server == SERVER_CREATOR && info->machine == id_machine();
    if (leader->creator_is_local)
        leader->creator = process_watch(joiner->hello.entry.process, info->creator);
    const tutti_status status = run(leader, job_listener);
    tcp_dial_end(leader->dial);
    connection_close(&leader->uplink);
    process_release(leader->creator);
    free(leader->polls.all);
    free(leader);
    return status;
}
