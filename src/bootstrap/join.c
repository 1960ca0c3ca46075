#include "bootstrap/join.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/settings.h"
#include "bootstrap/job_secret.h"
#include "bootstrap/leader.h"
#include "bootstrap/server_thread.h"

/* ---- Following the host leader ---- */

/* How long a rank whose time is up waits for the leader to say who is missing. */
#define ANSWER_WITHIN SECOND

struct follower {
    const struct joiner *joiner;
    int connection;
    int leader;              /* its rank, or -1 before its welcome */
    struct process *process; /* the leader's */
    uint64_t asked, gave_up; /* when, or 0 */
    bool warned;
};

static tutti_status take_roster(const struct joiner *joiner, const struct local_message *message,
                                struct roster **roster)
{
    const size_t bytes = roster_bytes(joiner->size);
    errno = EMFILE;
    *roster = message->fd_lost ? NULL : malloc(bytes);
    if (!*roster)
        return fail_system("rank %d cannot take in the list of %d ranks", joiner->rank, joiner->size);
    if (message->head.bytes == bytes)
        memcpy(*roster, message->body, bytes);
    else if (pread(message->fd, *roster, bytes, 0) != (ssize_t)bytes)
        return fail(TUTTI_ERROR_INTERNAL, GARBLED_IN_INIT, message->envelope.sender);
    return TUTTI_OK;
}

static tutti_status handle(struct follower *follower, const struct local_message *message, struct roster **roster)
{
    const struct joiner *joiner = follower->joiner;
    const struct sock_message *head = &message->head;
    const int sender = message->envelope.sender;
    char text[STATUS_TEXT_BYTES];
    if (message->envelope.version != WIRE_VERSION)
        return fail(TUTTI_ERROR_MISMATCH, OTHER_WIRE_VERSION, sender, message->envelope.version, joiner->rank,
                    WIRE_VERSION);
    if (head->kind == RENDEZVOUS_ERROR)
        return fail(received_status(head->number), "%s", text_of_body(head, text));
    if (head->kind == RENDEZVOUS_ROSTER)
        return take_roster(joiner, message, roster);
    if (head->kind == RENDEZVOUS_WELCOME && head->bytes == sizeof(struct process_id) && follower->leader < 0) {
        follower->leader = sender;
        follower->process = process_watch(joiner->hello.entry.process, *(const struct process_id *)message_body(head));
    } else if (head->kind == RENDEZVOUS_MISSING) {
        log_alert("rank %d has waited %.0f s for %s", joiner->rank, deadline_waited(joiner->deadline),
                  text_of_body(head, text));
        follower->warned = true;
    } else {
        return fail(TUTTI_ERROR_INTERNAL, GARBLED_IN_INIT, sender);
    }
    return TUTTI_IN_PROGRESS;
}

/* A leader that has sent nothing can still be told by its process, which holds a rank's address too. Or -1. */
static int identify_leader(const struct follower *follower)
{
    const struct joiner *joiner = follower->joiner;
    int pid = local_peer_process(follower->connection), leader = follower->leader;
    for (int rank = 0; rank < joiner->size && leader < 0 && pid; rank++) {
        const struct local_address address = local_address(joiner->secret, rank);
        int connection = -1;
        if (rank != joiner->rank && local_connect(&address, &connection) == SOCK_OK &&
            local_peer_process(connection) == pid)
            leader = rank;
        local_close(connection);
    }
    return leader;
}

static const char *describe_silence(const struct follower *follower, char text[STATUS_TEXT_BYTES])
{
    char leader[48] = "the rank that came first";
    const int rank = identify_leader(follower);
    if (rank >= 0)
        snprintf(leader, sizeof leader, "rank %d", rank);
    snprintf(text, STATUS_TEXT_BYTES, "rank %d has waited %.1f s in init, and %s does not answer: it may be stopped",
             follower->joiner->rank, deadline_waited(follower->joiner->deadline), leader);
    return text;
}

/* Tells the leader the thread's last error. */
static tutti_status give_up(const struct follower *follower, tutti_status status)
{
    rendezvous_send_text(follower->joiner, follower->connection, RENDEZVOUS_ERROR, status, tutti_last_error());
    return status;
}

static tutti_status check_time(struct follower *follower)
{
    const struct joiner *joiner = follower->joiner;
    if (deadline_aborted(joiner->deadline))
        return give_up(follower, fail(TUTTI_ERROR_ABORTED, ABORTED_IN_INIT, joiner->rank));
    const uint64_t now = clock_now(), waited = now - joiner->deadline.start;
    char text[STATUS_TEXT_BYTES];
    if (!follower->asked && waited >= LATE_AFTER) {
        rendezvous_send_text(joiner, follower->connection, RENDEZVOUS_ASK, TUTTI_OK, "");
        follower->asked = now;
    } else if (follower->asked && !follower->warned && now - follower->asked >= ANSWER_WITHIN) {
        log_alert("%s", describe_silence(follower, text));
        follower->warned = true;
    }
    if (!follower->gave_up && now >= joiner->deadline.end) {
        rendezvous_send(joiner, follower->connection,
                        (struct sock_message){RENDEZVOUS_TIMEOUT, .value = waited / MILLISECOND}, NULL, -1);
        follower->gave_up = now;
    } else if (follower->gave_up && now - follower->gave_up >= ANSWER_WITHIN) {
        return give_up(follower, fail(TUTTI_ERROR_TIMEOUT, "%s", describe_silence(follower, text)));
    }
    return TUTTI_IN_PROGRESS;
}

/* TUTTI_IN_PROGRESS: the leader closed before it had heard this rank, which should look for another. */
static tutti_status follow(const struct joiner *joiner, int connection, struct roster **roster)
{
    const struct sock_message hello = {RENDEZVOUS_HELLO, .bytes = sizeof joiner->hello};
    if (rendezvous_send(joiner, connection, hello, &joiner->hello, -1) == SOCK_ERROR)
        return fail_system("rank %d cannot write to its socket during init", joiner->rank);
    struct follower follower = {joiner, connection, .leader = -1};
    tutti_status status = TUTTI_IN_PROGRESS;
    while (status == TUTTI_IN_PROGRESS) {
        /* Asked before reading, since a leader may send the roster and then end. */
        const bool ended = process_has_ended(follower.process);
        struct local_message message;
        const enum sock_result result = local_receive(connection, &joiner->address, &message);
        if (result == SOCK_OK) {
            status = handle(&follower, &message, roster);
            if (message.fd >= 0)
                close(message.fd);
        } else if (result == SOCK_AGAIN && !ended) {
            status = check_time(&follower);
            poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1, status == TUTTI_IN_PROGRESS ? 20 : 0);
        } else if (result == SOCK_ERROR) {
            status = fail_system("rank %d cannot read its socket during init", joiner->rank);
        } else if (follower.leader >= 0) {
            status = fail(TUTTI_ERROR_PEER, DIED_IN_INIT, follower.leader);
        } else {
            break;
        }
    }
    process_release(follower.process);
    return status;
}

/* ---- Joining ---- */

/* Sets `*listener` if the address is free, and otherwise `*connection`. An address that is taken but refuses
 * connections is about to be one or the other. */
static tutti_status claim(const struct joiner *joiner, const struct local_address *address, struct listener **listener,
                          int *connection)
{
    for (;;) {
        enum sock_result result = listener_open_local(address, listener);
        if (result == SOCK_AGAIN)
            result = local_connect(address, connection);
        if (result == SOCK_OK)
            return TUTTI_OK;
        if (result == SOCK_ERROR)
            return fail_system("rank %d cannot open a socket for init", joiner->rank);
        if (result == SOCK_STRANGER)
            return fail(TUTTI_ERROR_USAGE,
                        "rank %d finds its id in use by another user. Ranks of two users meet over TCP: give each its "
                        "own number, and set NCCL_COMM_ID to rank 0's host:port",
                        joiner->rank);
        if (deadline_aborted(joiner->deadline))
            return fail(TUTTI_ERROR_ABORTED, ABORTED_IN_INIT, joiner->rank);
        if (deadline_passed(joiner->deadline))
            return fail(TUTTI_ERROR_TIMEOUT,
                        "rank %d waited %.1f s for a socket of its id, which another process holds", joiner->rank,
                        deadline_waited(joiner->deadline));
        clock_sleep(200 * MICROSECOND);
    }
}

/* Ranks of one launched job that read different key files, as in containers, would wait at two leaders. So a leader
 * also holds the job's address, where it accepts nobody; the second leader finds that taken. */
static tutti_status lead(struct joiner *joiner, struct listener *listener, struct roster **roster)
{
    struct listener *job_listener = NULL;
    if (joiner->info.server == SERVER_NONE && joiner->info.ticket && joiner->hello.status == TUTTI_OK) {
        const struct local_address address = rendezvous_job_address(&joiner->info);
        int connection = -1;
        if (listener_open_local(&address, &job_listener) == SOCK_AGAIN &&
            local_connect(&address, &connection) == SOCK_OK) {
            joiner->hello.status = TUTTI_ERROR_USAGE;
            snprintf(joiner->hello.cause, sizeof joiner->hello.cause,
                     "rank %d has another secret than process %d of its job: " JOB_SECRET_REMEDY, joiner->rank,
                     local_peer_process(connection));
        }
        local_close(connection);
    }
    return leader_run(joiner, listener, job_listener, roster);
}

static tutti_status lead_or_follow(struct joiner *joiner, struct roster **roster)
{
    for (;;) {
        struct listener *listener = NULL;
        int connection = -1;
        tutti_status status = claim(joiner, &joiner->address, &listener, &connection);
        if (status != TUTTI_OK)
            return status;
        if (listener)
            return lead(joiner, listener, roster);
        status = follow(joiner, connection, roster);
        local_close(connection);
        if (status != TUTTI_IN_PROGRESS)
            return status;
        if (deadline_aborted(joiner->deadline))
            return fail(TUTTI_ERROR_ABORTED, ABORTED_IN_INIT, joiner->rank);
    }
}

/* A rank holds its address for as long as it is in the communicator, so a second one shows even after init. */
static tutti_status open_local_listener(const struct joiner *joiner, struct listener **listener)
{
    struct local_address address = local_address(joiner->secret, joiner->rank);
    int connection = -1;
    tutti_status status = claim(joiner, &address, listener, &connection);
    if (connection < 0)
        return status;
    local_close(connection);
    return fail(TUTTI_ERROR_USAGE, JOINED_TWICE, joiner->rank);
}

static tutti_status start_server(const struct joiner *joiner)
{
    if (server_thread_start(&joiner->info) == TUTTI_OK)
        return TUTTI_OK;
    char cause[STATUS_TEXT_BYTES];
    snprintf(cause, sizeof cause, "%s", tutti_last_error());
    return fail(TUTTI_ERROR_SYSTEM, "rank 0 %.800s; NCCL_COMM_ID can name another place for the hosts to meet", cause);
}

static void describe_self(struct joiner *joiner)
{
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, sizeof name - 1);
    const char *played = setting_text(SETTING_HOSTID);
    struct join_hello *hello = &joiner->hello;
    *hello = (struct join_hello){
        {process_self(), .machine = (uint32_t)id_machine()}, joiner->size, .host = rendezvous_host(joiner->secret)};
    snprintf(hello->entry.host_name, HOST_NAME_BYTES, "%.*s", HOST_NAME_BYTES - 1, played ? played : name);
    joiner->address = rendezvous_local_address(&joiner->info);
}

/* `listen_error` is why this rank has no TCP listener, if it has none. */
static tutti_status check_roster(const struct joiner *joiner, struct roster *roster, const char *listen_error)
{
    struct rank_list unreachable = {0};
    for (int rank = 0; rank < joiner->size; rank++) {
        struct roster_entry *entry = &roster->entries[rank];
        entry->host_name[HOST_NAME_BYTES - 1] = '\0';
        if (entry->host >= roster->host_count || roster->host_count > (uint32_t)joiner->size)
            return fail(TUTTI_ERROR_INTERNAL, "a garbled list of ranks came to rank %d during init", joiner->rank);
        if (roster->host_count > 1 && !entry->endpoint.port)
            rank_list_add(&unreachable, rank);
    }
    char text[RANK_LIST_BYTES];
    if (unreachable.count && *listen_error)
        return fail(TUTTI_ERROR_SYSTEM, "rank %d cannot listen for other hosts: %s", joiner->rank, listen_error);
    if (unreachable.count)
        return fail(TUTTI_ERROR_PEER, "%s cannot listen for other hosts; the error there says why",
                    text_ranks(&unreachable, text));
    return TUTTI_OK;
}

static tutti_status meet(struct joiner *joiner, const char *cause, struct session *session)
{
    struct join_hello *hello = &joiner->hello;
    describe_self(joiner);
    /* Whether it needs this listener, a rank learns only from the roster. */
    char listen_error[STATUS_TEXT_BYTES] = "";
    if (joiner->info.server != SERVER_NONE &&
        listener_open_tcp(rendezvous_listener_secret(joiner->secret, joiner->rank), &hello->entry.endpoint,
                          &session->tcp_listener) != TUTTI_OK)
        snprintf(listen_error, sizeof listen_error, "%s", tutti_last_error());

    /* A rank that cannot join still comes, to tell the others. */
    tutti_status fault = open_local_listener(joiner, &session->local_listener);
    const bool runs_server = fault == TUTTI_OK && joiner->rank == 0 && joiner->info.server == SERVER_FIXED;
    if (runs_server)
        fault = start_server(joiner);
    if (fault == TUTTI_OK && cause)
        fault = fail(TUTTI_ERROR_PEER, "rank %d failed: %.990s", joiner->rank, cause);
    hello->status = fault;
    if (fault != TUTTI_OK)
        snprintf(hello->cause, sizeof hello->cause, "%s", tutti_last_error());

    tutti_status status = lead_or_follow(joiner, &session->roster);
    if (runs_server || joiner->info.server == SERVER_CREATOR)
        server_thread_release(&joiner->info, status != TUTTI_OK);
    if (fault != TUTTI_OK)
        status = status_repeat(fault, hello->cause);
    return status == TUTTI_OK ? check_roster(joiner, session->roster, listen_error) : status;
}

tutti_status join(const tutti_id *id, struct session *session, const char *cause, struct deadline deadline)
{
    struct joiner joiner = {.rank = session->rank, .size = session->size, .deadline = deadline};
    struct id_info unused;
    /* One rank needs no id; if this process made the one that it was given, it stops listening for it. */
    if (joiner.size == 1 && id_peek(id, &unused) && unused.server == SERVER_CREATOR)
        server_thread_release(&unused, false);
    tutti_status status = joiner.size == 1 ? secret_create(&joiner.info.key) : id_read(id, joiner.rank, &joiner.info);
    session->secret = joiner.secret = id_secret(&joiner.info);
    if (status != TUTTI_OK || (status = meet(&joiner, cause, session)) != TUTTI_OK)
        return status;
    session->spans_hosts = session->roster->host_count > 1;
    if (!session->spans_hosts) {
        listener_close(session->tcp_listener);
        session->tcp_listener = NULL;
    }
    for (int peer = 0; peer < session->size; peer++)
        if (session_is_local(session, peer))
            session->processes[peer] =
                process_watch(joiner.hello.entry.process, session->roster->entries[peer].process);
    return TUTTI_OK;
}
