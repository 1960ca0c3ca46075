/* Small collectives across hosts, in a logarithmic number of steps. Before the step at distance d, a rank holds the
 * bytes of itself and of the d - 1 ranks before it. It sends them to the rank d places on, and gets as many from the
 * rank d places back.
 *
 * So most ranks have no first-hand knowledge of a fault. Whoever finds one dooms the round for all, and whoever is held
 * up tells those who will wait for it whom it is waiting for. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/state.h"

#define HELD_AFTER (200 * MILLISECOND)

struct relay {
    struct bootstrap *bootstrap;
    enum frame_kind kind;
    uint64_t round;
    size_t bytes;        /* of one rank */
    unsigned char *held; /* this rank's first, and then backwards */
    struct deadline deadline;
    bool warned;
};

static int rank_at(const struct bootstrap *bootstrap, int distance)
{
    return (bootstrap->rank + bootstrap->size + distance) % bootstrap->size;
}

static size_t ranks_in_step(const struct bootstrap *bootstrap, int distance)
{
    return (size_t)(distance < bootstrap->size - distance ? distance : bootstrap->size - distance);
}

static tutti_status doom(const struct relay *relay, tutti_status status)
{
    news_doom(relay->bootstrap, relay->round, status == TUTTI_ERROR_ABORTED ? TUTTI_ERROR_PEER : status,
              tutti_last_error());
    links_flush(relay->bootstrap);
    return status;
}

/* TUTTI_IN_PROGRESS if that step's letter has yet to come. */
static tutti_status take_step(struct relay *relay, int distance)
{
    struct bootstrap *bootstrap = relay->bootstrap;
    size_t ranks = ranks_in_step(bootstrap, distance);
    bool agrees = relay->kind == FRAME_AGREE;
    struct letter *letter = NULL;
    /* Older ones are left from rounds that failed. */
    while ((letter = mailbox_take(&bootstrap->collective_mail, rank_at(bootstrap, -distance), relay->round)) &&
           letter->head.round != relay->round)
        letter_free(letter);
    if (!letter)
        return TUTTI_IN_PROGRESS;
    tutti_status status = TUTTI_OK;
    if ((letter->head.kind == LETTER_AGREE) != agrees || letter->bytes != ranks * relay->bytes)
        status = doom(relay, collective_mismatch(bootstrap, letter->sender, letter->head.kind == LETTER_AGREE,
                                                 letter->bytes / ranks, agrees, relay->bytes));
    else
        memcpy(relay->held + (size_t)distance * relay->bytes, letter->body, letter->bytes);
    letter_free(letter);
    return status;
}

/* A rank that has finished the round has sent all its letters, so only one that is missing is a fault. */
static tutti_status check_hope(const struct relay *relay, int distance)
{
    struct bootstrap *bootstrap = relay->bootstrap;
    const struct doom *doomed = &bootstrap->dooms[relay->round % DOOMS_KEPT];
    if (doomed->round == relay->round)
        return fail(doomed->status, "%s", doomed->cause);
    for (; distance < bootstrap->size; distance *= 2) {
        int sender = rank_at(bootstrap, -distance);
        if (bootstrap->peers[sender].gone && !mailbox_has(&bootstrap->collective_mail, sender, relay->round))
            return doom(relay, mail_peer_gone(bootstrap, sender));
    }
    return TUTTI_OK;
}

static void tell_of_delay(const struct relay *relay, int distance, int culprit)
{
    struct bootstrap *bootstrap = relay->bootstrap;
    for (distance *= 2; distance < bootstrap->size; distance *= 2) {
        struct link *link = bootstrap->peers[rank_at(bootstrap, distance)].link;
        if (link)
            link_put(bootstrap, link, (struct frame){FRAME_HELD, (uint32_t)culprit, relay->round, 0}, NULL, true);
    }
    links_flush(bootstrap);
}

static tutti_status await_step(struct relay *relay, int distance)
{
    struct bootstrap *bootstrap = relay->bootstrap;
    const struct peer *sender = &bootstrap->peers[rank_at(bootstrap, -distance)];
    for (int told = -1;;) {
        tutti_status status = take_step(relay, distance);
        if (status != TUTTI_IN_PROGRESS || (status = check_hope(relay, distance)) != TUTTI_OK)
            return status;
        int culprit = sender->held_round == relay->round ? sender->held_by : rank_at(bootstrap, -distance);
        if (culprit != told && clock_now() - relay->deadline.start >= HELD_AFTER)
            tell_of_delay(relay, distance, told = culprit);
        status = mail_wait(bootstrap, &(struct rank_list){1, {culprit}}, relay->deadline, &relay->warned);
        if (status != TUTTI_OK)
            return doom(relay, status);
    }
}

/* A rank that is gone shows where its letters are awaited. This one only queues its own, so that a rank which reads
 * nothing holds up none but those who need it. */
static tutti_status send_step(const struct relay *relay, int distance)
{
    struct bootstrap *bootstrap = relay->bootstrap;
    int peer = rank_at(bootstrap, distance);
    if (bootstrap->peers[peer].parting)
        return TUTTI_OK;
    struct link *link = link_to(bootstrap, peer);
    struct frame frame = {relay->kind, 0, relay->round, ranks_in_step(bootstrap, distance) * relay->bytes};
    if (!link || !link_send(link, frame, relay->held))
        return doom(relay,
                    fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for a letter to rank %d", bootstrap->rank, peer));
    link->urgent = true;
    links_flush(bootstrap);
    return TUTTI_OK;
}

tutti_status relay_gather(struct bootstrap *bootstrap, enum frame_kind kind, const void *mine, size_t bytes, void *all,
                          struct deadline deadline)
{
    struct relay relay = {bootstrap, kind, 0, bytes, malloc((size_t)bootstrap->size * bytes + 1), deadline, false};
    tutti_status status = TUTTI_OK;
    pthread_mutex_lock(&bootstrap->lock);
    relay.round = ++bootstrap->round;
    if (!relay.held)
        status = doom(&relay, fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for %zu bytes from each of %d ranks",
                                   bootstrap->rank, bytes, bootstrap->size));
    else if (bytes)
        memcpy(relay.held, mine, bytes);
    for (int distance = 1; distance < bootstrap->size && status == TUTTI_OK; distance *= 2)
        if ((status = send_step(&relay, distance)) == TUTTI_OK)
            status = await_step(&relay, distance);
    pthread_mutex_unlock(&bootstrap->lock);
    for (int back = 0; back < bootstrap->size && status == TUTTI_OK && bytes; back++)
        memcpy((char *)all + (size_t)rank_at(bootstrap, -back) * bytes, relay.held + (size_t)back * bytes, bytes);
    free(relay.held);
    return status;
}

void relay_fail(struct bootstrap *bootstrap, const char *cause)
{
    char text[STATUS_TEXT_BYTES];
    snprintf(text, sizeof text, "rank %d failed: %.990s", bootstrap->rank, cause);
    pthread_mutex_lock(&bootstrap->lock);
    news_doom(bootstrap, ++bootstrap->round, TUTTI_ERROR_PEER, text);
    links_flush(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
}
