#include "bootstrap/all_gather.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

#define DELAYED_AFTER (200 * MILLISECOND)

enum { FAILED_ROUNDS_KEPT = 4 };

struct failed_round {
    uint64_t round;
    tutti_status status;
    char cause[STATUS_TEXT_BYTES];
};

struct gather_peer {
    uint64_t last_round;    /* in which its message was read */
    int waits_for;          /* a rank, */
    uint64_t delayed_round; /* in this round */
};

struct all_gather {
    struct session *session;
    struct local_peers *local;
    struct tcp_links *links;
    struct message_store *messages;
    uint64_t rounds;
    struct failed_round failed[FAILED_ROUNDS_KEPT]; /* by the round's remainder */
    struct gather_peer peers[];
};

struct gather_round {
    struct all_gather *gather;
    struct sock_message head; /* with the bytes of one rank */
    unsigned char *held;      /* this rank's first, and then backwards */
    struct deadline deadline;
    bool warned;
};

struct all_gather *all_gather_create(struct session *session, struct local_peers *local, struct tcp_links *links,
                                     struct message_store *messages)
{
    struct all_gather *gather = calloc(1, sizeof *gather + (size_t)session->size * sizeof *gather->peers);
    if (gather)
        *gather = (struct all_gather){session, local, links, .messages = messages};
    return gather;
}

/* ---- Failed rounds ---- */

static struct sock_message failed_message(const struct failed_round *failed)
{
    return message_of_text(MESSAGE_ROUND_FAILED, failed->status, failed->round, failed->cause);
}

static void note_failed(struct all_gather *gather, uint64_t round, tutti_status status, const char *cause)
{
    struct failed_round *failed = &gather->failed[round % FAILED_ROUNDS_KEPT];
    if (round <= failed->round)
        return;
    failed->round = round;
    failed->status = status;
    snprintf(failed->cause, sizeof failed->cause, "%s", cause);
    links_gossip(gather->links, failed_message(failed), failed->cause, true);
    links_flush(gather->links);
    pthread_cond_broadcast(&gather->session->changed);
}

void all_gather_replay(const struct all_gather *gather, struct tcp_link *link)
{
    for (const struct failed_round *failed = gather->failed; failed < gather->failed + FAILED_ROUNDS_KEPT; failed++)
        if (failed->round)
            link_put(link, failed_message(failed), failed->cause);
}

void all_gather_receive(struct all_gather *gather, int sender, const struct sock_message *message)
{
    char cause[STATUS_TEXT_BYTES];
    if (message->kind == MESSAGE_ROUND_FAILED) {
        note_failed(gather, message->value, received_status(message->number), text_of_body(message, cause));
    } else if (message->number < (uint32_t)gather->session->size) {
        gather->peers[sender].waits_for = (int)message->number;
        gather->peers[sender].delayed_round = message->value;
    }
}

/* ---- A round ---- */

static int radix(const struct all_gather *gather)
{
    return gather->session->spans_hosts ? 2 : gather->session->size;
}

/* Messages travel the distances 1, 2, 3, ... in the one step on one host, and 1, 2, 4, ... across hosts. */
static int span_of(const struct all_gather *gather, int distance)
{
    return distance < radix(gather) ? 1 : distance;
}

/* Whose bytes a message over that distance carries: those of so many ranks. */
static size_t ranks_carried(const struct all_gather *gather, int distance)
{
    const int span = span_of(gather, distance), rest = gather->session->size - distance;
    return (size_t)(span < rest ? span : rest);
}

static const char *verb(uint32_t kind)
{
    return kind == MESSAGE_AGREE ? "agree" : "gather";
}

static tutti_status read_message(struct gather_round *round, const struct stored_message *message)
{
    struct all_gather *gather = round->gather;
    const struct session *session = gather->session;
    const struct sock_message *head = &message->head;
    const int distance = (session->rank + session->size - message->sender) % session->size;
    const size_t ranks = ranks_carried(gather, distance);
    char cause[STATUS_TEXT_BYTES];
    if (head->kind == MESSAGE_AGREE && head->number != TUTTI_OK)
        return fail(TUTTI_ERROR_PEER, "rank %d failed: %s", message->sender, text_of_body(head, cause));
    if (head->kind != round->head.kind || head->bytes != ranks * round->head.bytes)
        return fail(TUTTI_ERROR_MISMATCH,
                    "rank %d is in another call than rank %d: it sent %zu bytes to %s, not %zu to %s", message->sender,
                    session->rank, (size_t)head->bytes / ranks, verb(head->kind), (size_t)round->head.bytes,
                    verb(round->head.kind));
    memcpy(round->held + (size_t)distance * round->head.bytes, message->body, head->bytes);
    gather->peers[message->sender].last_round = head->value;
    return TUTTI_OK;
}

/* Those of later steps too. Older ones are left from rounds that failed. */
static tutti_status read_messages(struct gather_round *round)
{
    tutti_status status = TUTTI_OK;
    for (struct stored_message *message;
         status == TUTTI_OK && (message = messages_take_round(round->gather->messages, round->head.value));) {
        if (message->head.value == round->head.value)
            status = read_message(round, message);
        free(message);
    }
    return status;
}

/* Lists who holds up this step. A rank that has finished the round has sent all its messages, so one that is gone is a
 * fault only if its message, of this step or a later one, is missing. */
static tutti_status list_awaited(const struct gather_round *round, int span, struct rank_list *awaited)
{
    const struct all_gather *gather = round->gather;
    const struct session *session = gather->session;
    const uint64_t number = round->head.value;
    int gone = -1;
    *awaited = (struct rank_list){0};
    for (int rank = 0; rank < session->size; rank++) {
        const int distance = (session->rank + session->size - rank) % session->size;
        const struct gather_peer *peer = &gather->peers[rank];
        const bool is_sender = distance && (distance < radix(gather) || !(distance & (distance - 1)));
        if (!is_sender || peer->last_round == number)
            continue;
        if (span_of(gather, distance) == span)
            rank_list_add(awaited, peer->delayed_round == number ? peer->waits_for : rank);
        if (gone < 0 && session->ranks[rank].gone)
            gone = rank;
    }
    const struct failed_round *failed = &gather->failed[number % FAILED_ROUNDS_KEPT];
    if (awaited->count && failed->round == number)
        return fail(failed->status, "%s", failed->cause);
    return awaited->count && gone >= 0 ? messages_report_gone(session, gone) : TUTTI_OK;
}

static void tell_of_delay(const struct gather_round *round, int span, int culprit)
{
    const struct all_gather *gather = round->gather;
    const struct sock_message head = {MESSAGE_DELAYED, (uint32_t)culprit, round->head.value, 0};
    for (int distance = span * radix(gather); distance < gather->session->size; distance += span_of(gather, distance))
        links_signal(gather->links, session_rank_at(gather->session, distance), head);
    links_flush(gather->links);
}

static tutti_status await_step(struct gather_round *round, int span)
{
    struct rank_list awaited;
    tutti_status status = TUTTI_OK;
    for (int told = -1; status == TUTTI_OK && (status = read_messages(round)) == TUTTI_OK &&
                        (status = list_awaited(round, span, &awaited)) == TUTTI_OK && awaited.count;) {
        if (awaited.first[0] != told && clock_now() - round->deadline.start >= DELAYED_AFTER)
            tell_of_delay(round, span, told = awaited.first[0]);
        status = messages_wait(round->gather->messages, &awaited, round->deadline, &round->warned);
    }
    return status;
}

/* Over a link it only queues, so that a rank which reads nothing holds up none but those who need it. */
static enum sock_result send_to(const struct all_gather *gather, int peer, struct sock_message head, const void *body,
                                struct deadline deadline)
{
    if (!gather->session->spans_hosts)
        return local_peers_send(gather->local, peer, head, body, -1, deadline);
    if (session_has_departed(gather->session, peer))
        return SOCK_CLOSED;
    return links_send(gather->links, peer, head, body) ? SOCK_OK : SOCK_ERROR;
}

/* One that is gone shows where it is awaited. A peer that cannot be reached does not keep the rest from hearing. */
static tutti_status send_step(const struct gather_round *round, int span)
{
    const struct all_gather *gather = round->gather;
    tutti_status status = TUTTI_OK;
    for (int distance = span; distance < gather->session->size && distance < span * radix(gather); distance += span) {
        const int peer = session_rank_at(gather->session, distance);
        struct sock_message head = round->head;
        head.bytes *= ranks_carried(gather, distance);
        const enum sock_result sent = send_to(gather, peer, head, round->held, round->deadline);
        if (sent != SOCK_OK && sent != SOCK_CLOSED && status == TUTTI_OK)
            status = messages_report_unsent(gather->session, peer, sent, round->deadline);
    }
    return status;
}

static tutti_status run_steps(struct gather_round *round, const void *mine, unsigned char *all)
{
    struct session *session = round->gather->session;
    const size_t bytes = round->head.bytes;
    if (bytes)
        memcpy(round->held, mine, bytes);
    for (int span = 1; span < session->size; span *= radix(round->gather)) {
        tutti_status status = send_step(round, span);
        if (status != TUTTI_OK || (status = await_step(round, span)) != TUTTI_OK)
            return status;
    }
    for (int back = 0; back < session->size && bytes; back++)
        memcpy(all + (size_t)session_rank_at(session, -back) * bytes, round->held + (size_t)back * bytes, bytes);
    return TUTTI_OK;
}

tutti_status all_gather_run(struct all_gather *gather, enum message_kind kind, const void *mine, size_t bytes,
                            void *all, struct deadline deadline)
{
    const struct session *session = gather->session;
    struct gather_round round = {gather,
                                 {kind, TUTTI_OK, ++gather->rounds, bytes},
                                 malloc((size_t)session->size * bytes + 1),
                                 .deadline = deadline};
    const tutti_status status =
        round.held ? run_steps(&round, mine, all)
                   : fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for %zu bytes from each of %d ranks",
                          session->rank, bytes, session->size);
    free(round.held);
    if (status != TUTTI_OK && session->spans_hosts)
        note_failed(gather, round.head.value, status == TUTTI_ERROR_ABORTED ? TUTTI_ERROR_PEER : status,
                    tutti_last_error());
    return status;
}

void all_gather_fail(struct all_gather *gather, tutti_status status, const char *cause, struct deadline deadline)
{
    const struct session *session = gather->session;
    const struct sock_message head = message_of_text(MESSAGE_AGREE, status, ++gather->rounds, cause);
    char text[STATUS_TEXT_BYTES];
    snprintf(text, sizeof text, "rank %d failed: %.990s", session->rank, cause);
    if (session->spans_hosts)
        note_failed(gather, head.value, TUTTI_ERROR_PEER, text);
    for (int distance = 1; distance < session->size && !session->spans_hosts; distance++)
        local_peers_send(gather->local, session_rank_at(session, distance), head, cause, -1, deadline);
}
