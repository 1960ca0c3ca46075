#include "bootstrap/uplink.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/job_secret.h"
#include "sock/connection.h"

/* Ranks of one host that are all on their way can still meet after the maker of their id has exited. */
#define GRACE_WITHOUT_MAKER (500 * MILLISECOND)

/* An earlier job may be about to give up a fixed port. */
#define GRACE_FOR_OTHER_SECRET SECOND

struct uplink {
    const struct joiner *joiner;
    struct tcp_dial *dial;
    struct connection connection;
    bool maker_is_local;   /* the id was made on this machine */
    struct process *maker; /* NULL unless it can be watched */
    int maker_rank;        /* or -1 */
    int failures;
    uint64_t next_dial, maker_ended; /* when, or 0 */
    uint64_t other_secret_since;     /* or 0, unless the last dial met one */
    char tried[TCP_TRIED_BYTES];
    struct uplink_answers answers;
};

struct uplink *uplink_open(const struct joiner *joiner)
{
    struct uplink *uplink = malloc(sizeof *uplink);
    if (!uplink)
        return NULL;
    const struct id_info *info = &joiner->info;
    *uplink = (struct uplink){.joiner = joiner, .maker_rank = info->server == SERVER_MAKER ? -1 : 0};
    uplink->connection = (struct connection){.fd = -1, .ended = info->server == SERVER_NONE};
    uplink->maker_is_local = info->server == SERVER_MAKER && info->machine == id_machine();
    if (uplink->maker_is_local)
        uplink->maker = process_watch(joiner->hello.entry.process, info->maker);
    return uplink;
}

const struct uplink_answers *uplink_answers(const struct uplink *uplink)
{
    return &uplink->answers;
}

static void say(struct uplink *uplink, struct sock_message message, const void *body)
{
    /* After an error the server says no more, but still counts who comes. */
    if ((!uplink->connection.ended || uplink->connection.fd >= 0) &&
        !connection_put(&uplink->connection, message, body)) {
        connection_close(&uplink->connection);
        uplink->connection.error = ENOMEM;
    }
    connection_flush(&uplink->connection);
}

void uplink_report(struct uplink *uplink, int rank, int size, const struct roster_entry *entry, bool is_duplicate)
{
    const struct process_id *maker = &uplink->joiner->info.maker;
    struct arrival arrival = {
        *entry, size, uplink->maker_is_local && memcmp(&entry->process, maker, sizeof *maker) == 0, is_duplicate};
    uplink->answers.has_maker |= arrival.is_maker;
    say(uplink, (struct sock_message){RENDEZVOUS_ARRIVAL, (uint32_t)rank, .bytes = sizeof arrival}, &arrival);
}

void uplink_ask(struct uplink *uplink)
{
    uplink->answers.missing[0] = '\0';
    say(uplink, (struct sock_message){.kind = RENDEZVOUS_ASK}, NULL);
}

void uplink_fail(struct uplink *uplink, const struct init_error *error, bool lasting)
{
    say(uplink, message_of_text(RENDEZVOUS_ERROR, error->status, lasting, error->cause), error->cause);
}

void uplink_polls(const struct uplink *uplink, struct poll_set *polls)
{
    struct pollfd some[TCP_DIAL_MAX_POLLS] = {connection_poll(&uplink->connection)};
    if (!uplink->connection.ended)
        poll_set_add(polls, some, uplink->dial ? tcp_dial_polls(uplink->dial, some) : 1);
}

__attribute__((format(printf, 3, 4))) static void conclude(struct uplink *uplink, tutti_status status,
                                                           const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!uplink->answers.roster)
        init_error_set(&uplink->answers.error, status, format, arguments);
    va_end(arguments);
}

static const char *server_name(const struct uplink *uplink)
{
    return uplink->joiner->info.server == SERVER_MAKER ? "the process that made the id" : "rank 0";
}

static void note_failed_dial(struct uplink *uplink, enum sock_result result)
{
    const int rank = uplink->joiner->rank;
    const char *server = server_name(uplink);
    const bool may_come = uplink->maker_is_local || uplink->joiner->info.server == SERVER_FIXED;
    uplink->failures++;
    uplink->next_dial = clock_now() + (uplink->failures < 25 ? uplink->failures : 25) * (10 * MILLISECOND);
    if (result == SOCK_STRANGER)
        conclude(uplink, TUTTI_ERROR_MISMATCH, "rank %d cannot join %s, which has another wire version: it tried %s",
                 rank, server, uplink->tried);
    else if (!may_come && result == SOCK_CLOSED)
        conclude(
            uplink, TUTTI_ERROR_PEER,
            "rank %d cannot join %s, which has exited, is behind a firewall, or has seen this id used: it tried %s",
            rank, server, uplink->tried);
    else if (!may_come && uplink->failures >= MOST_DIALS)
        conclude(uplink, TUTTI_ERROR_SYSTEM, "rank %d cannot reach %s (see NCCL_SOCKET_IFNAME there): it tried %s",
                 rank, server, uplink->tried);
}

static void note_secret(struct uplink *uplink, bool is_other)
{
    if (!is_other || !uplink->other_secret_since)
        uplink->other_secret_since = is_other ? clock_now() : 0;
    if (is_other && clock_now() - uplink->other_secret_since >= GRACE_FOR_OTHER_SECRET)
        conclude(uplink, TUTTI_ERROR_USAGE,
                 "rank %d cannot join rank 0: it tried %s. Unless another job has that port, " JOB_SECRET_REMEDY,
                 uplink->joiner->rank, uplink->tried);
}

static void dial(struct uplink *uplink)
{
    const struct joiner *joiner = uplink->joiner;
    if (!uplink->dial && clock_now() >= uplink->next_dial)
        uplink->dial = tcp_dial_start(&joiner->info.endpoint, joiner->secret, joiner->info.ticket, joiner->rank);
    enum sock_result result = uplink->dial ? tcp_dial_step(uplink->dial, &uplink->connection.fd) : SOCK_AGAIN;
    if (result == SOCK_AGAIN)
        return;
    if (result == SOCK_CLOSED && joiner->info.machine && !uplink->maker_is_local && tcp_dial_stayed_home(uplink->dial))
        result = SOCK_ERROR;
    tcp_dial_tried(uplink->dial, uplink->tried);
    if (result != SOCK_OK && joiner->info.server == SERVER_FIXED)
        note_secret(uplink, tcp_dial_met_other_secret(uplink->dial));
    tcp_dial_end(uplink->dial);
    uplink->dial = NULL;
    if (result != SOCK_OK)
        note_failed_dial(uplink, result);
}

static void handle(struct uplink *uplink, const struct sock_message *message)
{
    char text[STATUS_TEXT_BYTES];
    text_of_body(message, text);
    if (message->kind == RENDEZVOUS_MISSING) {
        snprintf(uplink->answers.missing, RANK_LIST_BYTES, "%.*s", RANK_LIST_BYTES - 1, text);
    } else if (message->kind == RENDEZVOUS_MAKER) {
        uplink->maker_rank = (int)message->number;
    } else if (message->kind == RENDEZVOUS_ERROR) {
        conclude(uplink, received_status(message->number), "%s", text);
    } else if (message->kind != RENDEZVOUS_ROSTER || message->bytes != roster_bytes(uplink->joiner->size) ||
               uplink->answers.roster) {
        conclude(uplink, TUTTI_ERROR_INTERNAL, "a garbled message came from another host during init");
    } else if ((uplink->answers.roster = malloc(message->bytes))) {
        memcpy(uplink->answers.roster, message_body(message), message->bytes);
    } else {
        conclude(uplink, TUTTI_ERROR_SYSTEM, "rank %d has no memory for the list of %d ranks", uplink->joiner->rank,
                 uplink->joiner->size);
    }
}

static bool server_is_gone(struct uplink *uplink)
{
    if (!uplink->maker_is_local)
        return uplink->connection.ended && uplink->joiner->info.server != SERVER_NONE;
    if (!uplink->maker_ended && process_has_ended(uplink->maker))
        uplink->maker_ended = clock_now();
    return uplink->maker_ended && clock_now() - uplink->maker_ended >= GRACE_WITHOUT_MAKER;
}

void uplink_serve(struct uplink *uplink, const bool *present)
{
    const struct joiner *joiner = uplink->joiner;
    if (uplink->connection.fd < 0 && !uplink->connection.ended)
        dial(uplink);
    connection_flush(&uplink->connection);
    for (const struct sock_message *message;
         uplink->connection.fd >= 0 &&
         (message = connection_next(&uplink->connection, roster_bytes(joiner->size) + STATUS_TEXT_BYTES));)
        handle(uplink, message);
    if (!server_is_gone(uplink))
        return;
    char missing[RANK_LIST_BYTES], error[64];
    if (uplink->connection.error)
        conclude(uplink, TUTTI_ERROR_PEER, "rank %d lost its connection to %s during init: %s", joiner->rank,
                 server_name(uplink), strerror_r(uplink->connection.error, error, sizeof error));
    else if (uplink->maker_rank >= 0)
        conclude(uplink, TUTTI_ERROR_PEER, DIED_IN_INIT, uplink->maker_rank);
    else
        conclude(uplink, TUTTI_ERROR_PEER,
                 "process %d, which made the id, exited or was killed while rank %d waited for %s: it must stay until "
                 "all ranks have joined",
                 joiner->info.maker.pid, joiner->rank, text_absent_ranks(present, joiner->size, missing));
}

bool uplink_may_answer(const struct uplink *uplink)
{
    return !uplink->connection.ended && (uplink->connection.fd >= 0 || !uplink->failures);
}

const char *uplink_describe_trouble(const struct uplink *uplink, char text[TROUBLE_BYTES])
{
    char tried[TCP_TRIED_BYTES];
    if (uplink->joiner->info.server == SERVER_NONE)
        return "";
    if (uplink->connection.fd >= 0 || uplink->connection.ended)
        snprintf(text, TROUBLE_BYTES, "; ranks of other hosts may have come, but %s does not answer at %s",
                 server_name(uplink), endpoint_text(&uplink->joiner->info.endpoint, tried));
    else
        snprintf(text, TROUBLE_BYTES, "; ranks of other hosts may have come, but %s does not answer%s: tried %s",
                 server_name(uplink), uplink->joiner->info.server == SERVER_MAKER ? " (an id serves one init)" : "",
                 uplink->dial && !uplink->failures ? tcp_dial_tried(uplink->dial, tried) : uplink->tried);
    return text;
}

void uplink_close(struct uplink *uplink)
{
    if (!uplink)
        return;
    tcp_dial_end(uplink->dial);
    connection_close(&uplink->connection);
    process_release(uplink->maker);
    free(uplink->answers.roster);
    free(uplink);
}
