#include "bootstrap/follower.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "bootstrap/text.h"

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

tutti_status follower_run(const struct joiner *joiner, int connection, struct roster **roster)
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
