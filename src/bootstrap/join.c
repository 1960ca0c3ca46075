#include "bootstrap/join.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "bootstrap/job_secret.h"
#include "bootstrap/porter.h"
#include "bootstrap/wording.h"

/* How long a rank whose time is up waits for the hub to say who is missing. */
#define ANSWER_WITHIN SECOND

/* A rank that is not the hub. */
struct member {
    const struct meeting *meeting;
    int connection;
    int hub;                 /* its rank, or -1 before its welcome */
    struct process *process; /* the hub's */
    uint64_t asked, gave_up; /* when, or 0 */
    bool warned;
};

static uint64_t hash_of_hostid(struct secret secret)
{
    const char *host = setting_text(SETTING_HOSTID);
    return host ? secret_hash(secret, host, strlen(host)) : 0;
}

/* The user as the host knows it: in rootless containers, different users are all root. */
static uint64_t outer_user(void)
{
    uint64_t user = geteuid();
    FILE *map = fopen("/proc/self/uid_map", "re");
    for (char line[128], *at = NULL; map && fgets(line, sizeof line, map);) {
        uint64_t inside = strtoull(line, &at, 10), outside = strtoull(at, &at, 10);
        if (user - inside < strtoull(at, NULL, 10)) {
            user += outside - inside;
            break;
        }
    }
    if (map)
        fclose(map);
    return user;
}

/* Local sockets admit one user, so each user's ranks meet apart, and count as a host. With no registry, users and
 * played hosts come to one meeting, to be told that it cannot work. */
struct sock_address meeting_address(const struct invitation *invitation)
{
    struct secret secret = id_secret(invitation);
    if (invitation->venue == VENUE_NONE)
        return sock_address(secret, -1);
    const uint64_t host[] = {hash_of_hostid(secret), outer_user()};
    return sock_address(secret_derive(secret, host, sizeof host), -1);
}

struct secret join_door_secret(struct secret secret, int rank)
{
    return secret_derive(secret_derive_text(secret, "door"), &rank, sizeof rank);
}

static enum sock_result say(const struct meeting *meeting, int connection, enum remark_kind kind, tutti_status status,
                            const void *body, size_t bytes, int fd)
{
    struct remark remark = meeting->me;
    remark.kind = kind;
    remark.status = status;
    remark.milliseconds = (uint32_t)((clock_now() - meeting->joiner->deadline.start) / MILLISECOND);
    struct sock_parts parts = {meeting->joiner->rank, &remark, body, sizeof remark, bytes, fd};
    return sock_send(connection, &meeting->address, &parts);
}

enum sock_result meeting_say(const struct meeting *meeting, int connection, enum remark_kind kind, tutti_status status,
                             const void *body, size_t bytes)
{
    return say(meeting, connection, kind, status, body, bytes, -1);
}

void meeting_tell_roster(const struct meeting *meeting, int connection, const struct roster *roster, int file)
{
    size_t bytes = file < 0 ? roster_bytes(meeting->joiner->size) : 0;
    const struct deadline deadline = meeting->joiner->deadline;
    enum sock_result result;
    /* It waits only while the user has too many descriptors in flight. */
    while ((result = say(meeting, connection, REMARK_ROSTER, TUTTI_OK, roster, bytes, file)) == SOCK_AGAIN &&
           !deadline_passed(deadline) && !deadline_aborted(deadline))
        clock_sleep(MILLISECOND);
    if (result == SOCK_OK || result == SOCK_CLOSED)
        return;
    char text[STATUS_TEXT_BYTES];
    snprintf(text, sizeof text, "rank %d cannot pass on the list of %d ranks (see ulimit -n): %m",
             meeting->joiner->rank, meeting->joiner->size);
    meeting_say(meeting, connection, REMARK_VERDICT, TUTTI_ERROR_PEER, text, strlen(text));
}

bool meeting_unwrap(struct sock_message *message, struct remark *remark)
{
    if (message->opening.version != WIRE_VERSION || message->bytes < sizeof *remark)
        return false;
    memcpy(remark, message->data, sizeof *remark);
    message->bytes -= sizeof *remark;
    memmove(message->data, message->data + sizeof *remark, message->bytes);
    return true;
}

void meeting_word_versions(char text[STATUS_TEXT_BYTES], int rank, const struct sock_opening *other)
{
    snprintf(text, STATUS_TEXT_BYTES,
             "rank %d has wire version %u, but rank %d has %d: use one release of Tutti on all ranks", other->sender,
             other->version, rank, WIRE_VERSION);
}

static tutti_status aborted(const struct joiner *joiner)
{
    return fail(TUTTI_ERROR_ABORTED, "rank %d was aborted during init", joiner->rank);
}

/* Sets `*door` if the address is free, and otherwise `*connection`. An address that is taken but refuses connections is
 * about to be one or the other. */
static tutti_status claim(const struct joiner *joiner, const struct sock_address *address, struct door **door,
                          int *connection)
{
    for (;;) {
        enum sock_result result = door_open(address, door);
        if (result == SOCK_AGAIN)
            result = sock_connect(address, connection);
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
            return aborted(joiner);
        if (deadline_passed(joiner->deadline))
            return fail(TUTTI_ERROR_TIMEOUT,
                        "rank %d waited %.1f s for a socket of its id, which another process holds", joiner->rank,
                        deadline_waited(joiner->deadline));
        clock_sleep(200 * MICROSECOND);
    }
}

static tutti_status take_roster(const struct joiner *joiner, const struct sock_message *message, struct roster **roster)
{
    size_t bytes = roster_bytes(joiner->size);
    errno = EMFILE;
    *roster = message->fd_lost ? NULL : malloc(bytes);
    if (!*roster)
        return fail_system("rank %d cannot take in the list of %d ranks", joiner->rank, joiner->size);
    if (message->bytes == bytes)
        memcpy(*roster, message->data, bytes);
    else if (pread(message->fd, *roster, bytes, 0) != (ssize_t)bytes)
        return fail(TUTTI_ERROR_INTERNAL, GARBLED_IN_INIT, message->opening.sender);
    return TUTTI_OK;
}

static tutti_status hear_hub(struct member *member, struct sock_message *message, struct roster **roster)
{
    const struct joiner *joiner = member->meeting->joiner;
    char text[STATUS_TEXT_BYTES];
    struct remark remark;
    if (!meeting_unwrap(message, &remark)) {
        meeting_word_versions(text, joiner->rank, &message->opening);
        return fail(TUTTI_ERROR_MISMATCH, "%s", text);
    }
    word_copy(text, sizeof text, message->data, message->bytes);
    if (remark.kind == REMARK_VERDICT)
        return fail(word_status(remark.status), "%s", text);
    if (remark.kind == REMARK_WELCOME && member->hub < 0) {
        member->hub = message->opening.sender;
        member->process = process_watch(joiner->self.process, remark.entry.process);
    } else if (remark.kind == REMARK_MISSING) {
        log_alert("rank %d has waited %.0f s for %s", joiner->rank, deadline_waited(joiner->deadline), text);
        member->warned = true;
    } else if (remark.kind == REMARK_ROSTER) {
        return take_roster(joiner, message, roster);
    } else {
        return fail(TUTTI_ERROR_INTERNAL, GARBLED_IN_INIT, message->opening.sender);
    }
    return TUTTI_IN_PROGRESS;
}

/* A hub that has not said a word can still be told by its process, which holds a rank's address too. Or -1. */
static int identify_hub(const struct member *member)
{
    const struct joiner *joiner = member->meeting->joiner;
    int pid = sock_peer_process(member->connection), hub = member->hub;
    for (int rank = 0; rank < joiner->size && hub < 0 && pid; rank++) {
        struct sock_address address = sock_address(joiner->secret, rank);
        int connection = -1;
        if (rank != joiner->rank && sock_connect(&address, &connection) == SOCK_OK &&
            sock_peer_process(connection) == pid)
            hub = rank;
        sock_close(connection);
    }
    return hub;
}

static void word_silent_hub(const struct member *member, char text[STATUS_TEXT_BYTES])
{
    const struct joiner *joiner = member->meeting->joiner;
    char hub[48] = "the rank that came first";
    int rank = identify_hub(member);
    if (rank >= 0)
        snprintf(hub, sizeof hub, "rank %d", rank);
    snprintf(text, STATUS_TEXT_BYTES, "rank %d has waited %.1f s in init, and %s does not answer: it may be stopped",
             joiner->rank, deadline_waited(joiner->deadline), hub);
}

static tutti_status mind_time(struct member *member)
{
    const struct meeting *meeting = member->meeting;
    struct deadline deadline = meeting->joiner->deadline;
    if (deadline_aborted(deadline)) {
        tutti_status status = aborted(meeting->joiner);
        meeting_say(meeting, member->connection, REMARK_VERDICT, status, tutti_last_error(),
                    strlen(tutti_last_error()));
        return status;
    }
    uint64_t now = clock_now();
    char text[STATUS_TEXT_BYTES];
    if (!member->asked && now - deadline.start >= LATE_AFTER) {
        meeting_say(meeting, member->connection, REMARK_ASK, TUTTI_OK, NULL, 0);
        member->asked = now;
    } else if (member->asked && !member->warned && now - member->asked >= ANSWER_WITHIN) {
        word_silent_hub(member, text);
        log_alert("%s", text);
        member->warned = true;
    }
    if (!member->gave_up && now >= deadline.end) {
        meeting_say(meeting, member->connection, REMARK_TIMEOUT, TUTTI_OK, NULL, 0);
        member->gave_up = now;
    } else if (member->gave_up && now - member->gave_up >= ANSWER_WITHIN) {
        word_silent_hub(member, text);
        meeting_say(meeting, member->connection, REMARK_VERDICT, TUTTI_ERROR_TIMEOUT, text, strlen(text));
        return fail(TUTTI_ERROR_TIMEOUT, "%s", text);
    }
    return TUTTI_IN_PROGRESS;
}

static tutti_status follow_hub(struct member *member, struct roster **roster)
{
    const struct meeting *meeting = member->meeting;
    if (meeting_say(meeting, member->connection, REMARK_HELLO, meeting->me.status, meeting->fault,
                    strlen(meeting->fault)) == SOCK_ERROR)
        return fail_system("rank %d cannot write to its socket during init", meeting->joiner->rank);
    tutti_status status = TUTTI_IN_PROGRESS;
    while (status == TUTTI_IN_PROGRESS) {
        /* Asked before reading, since a hub may send the roster and then end. */
        bool ended = process_has_ended(member->process);
        struct sock_message message;
        enum sock_result result = sock_receive(member->connection, &meeting->address, &message);
        if (result == SOCK_OK) {
            status = hear_hub(member, &message, roster);
            if (message.fd >= 0)
                close(message.fd);
        } else if (result == SOCK_AGAIN && !ended) {
            status = mind_time(member);
            struct pollfd wait = {.fd = member->connection, .events = POLLIN};
            poll(&wait, 1, status == TUTTI_IN_PROGRESS ? 20 : 0);
        } else if (result == SOCK_ERROR) {
            status = fail_system("rank %d cannot read its socket during init", meeting->joiner->rank);
        } else if (member->hub >= 0) {
            status = fail(TUTTI_ERROR_PEER, DIED_IN_INIT, member->hub);
        } else {
            return TUTTI_IN_PROGRESS;
        }
    }
    return status;
}

/* Ranks of one launched job that read different key files, as in containers, would wait at two hubs. So a hub also
 * takes an address that follows from the job's name alone, where it hears nobody; the second hub finds it taken. */
static tutti_status be_only_hub(struct meeting *meeting, struct door *door, struct roster **roster)
{
    const struct joiner *joiner = meeting->joiner;
    struct door *mark = NULL;
    if (joiner->invitation.venue == VENUE_NONE && joiner->invitation.ticket && meeting->me.status == TUTTI_OK) {
        struct sock_address address = sock_address((struct secret){{joiner->invitation.ticket, outer_user()}}, -1);
        int connection = -1;
        if (door_open(&address, &mark) == SOCK_AGAIN && sock_connect(&address, &connection) == SOCK_OK) {
            meeting->me.status = TUTTI_ERROR_USAGE;
            snprintf(meeting->fault, sizeof meeting->fault,
                     "rank %d has another secret than process %d of its job: " JOB_SECRET_REMEDY, joiner->rank,
                     sock_peer_process(connection));
        }
        sock_close(connection);
    }
    return hub_run(meeting, door, mark, roster);
}

/* TUTTI_IN_PROGRESS: the hub closed before it had heard this rank. */
static tutti_status meet(struct meeting *meeting, struct roster **roster)
{
    struct member member = {.meeting = meeting, .connection = -1, .hub = -1};
    struct door *door = NULL;
    tutti_status status = claim(meeting->joiner, &meeting->address, &door, &member.connection);
    if (status != TUTTI_OK)
        return status;
    if (door)
        return be_only_hub(meeting, door, roster);
    status = follow_hub(&member, roster);
    process_release(member.process);
    sock_close(member.connection);
    if (status == TUTTI_IN_PROGRESS && deadline_aborted(meeting->joiner->deadline))
        return aborted(meeting->joiner);
    return status;
}

/* A rank holds its address for as long as it is in the communicator, so a second one shows even after init. */
static tutti_status open_own_door(const struct joiner *joiner, struct door **door)
{
    struct sock_address address = sock_address(joiner->secret, joiner->rank);
    int connection = -1;
    tutti_status status = claim(joiner, &address, door, &connection);
    if (connection < 0)
        return status;
    sock_close(connection);
    return fail(TUTTI_ERROR_USAGE, JOINED_TWICE, joiner->rank);
}

static tutti_status open_venue(const struct joiner *joiner)
{
    if (porter_serve(&joiner->invitation) == TUTTI_OK)
        return TUTTI_OK;
    char cause[STATUS_TEXT_BYTES];
    snprintf(cause, sizeof cause, "%s", tutti_last_error());
    return fail(TUTTI_ERROR_SYSTEM, "rank 0 %.800s; NCCL_COMM_ID can name another place for the hosts to meet", cause);
}

static void introduce(struct joiner *joiner)
{
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, sizeof name - 1);
    const char *played = setting_text(SETTING_HOSTID);
    joiner->self = (struct entry){.process = process_self(), .machine = (uint32_t)id_machine()};
    snprintf(joiner->self.host_name, HOST_NAME_BYTES, "%.*s", HOST_NAME_BYTES - 1, played ? played : name);
}

/* `deafness` is why this rank has no TCP door, if it has none. */
static tutti_status check_roster(const struct joiner *joiner, struct roster *roster, const char *deafness)
{
    struct rank_list deaf = {0};
    for (int rank = 0; rank < joiner->size; rank++) {
        struct entry *entry = &roster->entries[rank];
        entry->host_name[HOST_NAME_BYTES - 1] = '\0';
        if (entry->host >= roster->host_count || roster->host_count > (uint32_t)joiner->size)
            return fail(TUTTI_ERROR_INTERNAL, "a garbled list of ranks came to rank %d during init", joiner->rank);
        if (roster->host_count > 1 && !entry->endpoint.port)
            rank_list_add(&deaf, rank);
    }
    char text[RANK_LIST_BYTES];
    if (deaf.count && *deafness)
        return fail(TUTTI_ERROR_SYSTEM, "rank %d cannot listen for other hosts: %s", joiner->rank, deafness);
    if (deaf.count)
        return fail(TUTTI_ERROR_PEER, "%s cannot listen for other hosts; the error there says why",
                    word_ranks(&deaf, text));
    return TUTTI_OK;
}

tutti_status join(struct joiner *joiner, struct joined *joined)
{
    /* Whether it needs this door, a rank learns only from the roster. */
    char deafness[STATUS_TEXT_BYTES] = "";
    introduce(joiner);
    if (joiner->invitation.venue != VENUE_NONE && tcp_door_open(join_door_secret(joiner->secret, joiner->rank),
                                                                &joiner->self.endpoint, &joined->tcp_door) != TUTTI_OK)
        snprintf(deafness, sizeof deafness, "%s", tutti_last_error());
    struct meeting meeting = {
        .joiner = joiner,
        .address = meeting_address(&joiner->invitation),
        .me = {.size = joiner->size, .host = hash_of_hostid(joiner->secret), .entry = joiner->self},
    };

    /* A rank that cannot join still comes to the meeting, to tell the others. */
    tutti_status fault = open_own_door(joiner, &joined->door);
    bool keeps_venue = fault == TUTTI_OK && joiner->rank == 0 && joiner->invitation.venue == VENUE_FIXED;
    if (keeps_venue)
        fault = open_venue(joiner);
    if (fault == TUTTI_OK && joiner->excuse)
        fault = fail(TUTTI_ERROR_PEER, "rank %d failed: %.990s", joiner->rank, joiner->excuse);
    meeting.me.status = fault;
    if (fault != TUTTI_OK)
        snprintf(meeting.fault, sizeof meeting.fault, "%s", tutti_last_error());

    tutti_status status = TUTTI_IN_PROGRESS;
    while (status == TUTTI_IN_PROGRESS)
        status = meet(&meeting, &joined->roster);
    if (keeps_venue || joiner->invitation.venue == VENUE_MAKER)
        porter_release(&joiner->invitation, status != TUTTI_OK);
    if (fault != TUTTI_OK)
        return status_repeat(fault, meeting.fault);
    if (status == TUTTI_OK)
        status = check_roster(joiner, joined->roster, deafness);
    if (status == TUTTI_OK && joined->roster->host_count == 1) {
        tcp_door_close(joined->tcp_door);
        joined->tcp_door = NULL;
    }
    return status;
}
