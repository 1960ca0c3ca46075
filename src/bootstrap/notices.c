#include "bootstrap/notices.h"

#include <stdlib.h>

#include "bootstrap/protocol.h"

enum { KEYS_KEPT = 256, BODIES_KEPT = 16 };

struct notices {
    struct session *session;
    struct local_peers *local;
    struct tcp_links *links;
    uint64_t heard; /* how many; the rings below go by its remainders */
    uint64_t keys[KEYS_KEPT];
    uint64_t bodies[BODIES_KEPT][BOOTSTRAP_NOTICE_BYTES / sizeof(uint64_t)];
};

struct notices *notices_create(struct session *session, struct local_peers *local, struct tcp_links *links)
{
    struct notices *notices = malloc(sizeof *notices);
    if (notices)
        *notices = (struct notices){session, local, .links = links};
    return notices;
}

void notices_destroy(struct notices *notices)
{
    free(notices);
}

static struct sock_message notice_message(uint64_t key)
{
    return (struct sock_message){MESSAGE_NOTICE, 0, key, BOOTSTRAP_NOTICE_BYTES};
}

static bool has_heard(const struct notices *notices, uint64_t key)
{
    for (uint64_t i = 0; i < KEYS_KEPT && i < notices->heard; i++)
        if (notices->keys[i] == key)
            return true;
    return false;
}

/* This rank sends it to itself too, so that the event comes on the progress thread. */
void notices_spread(struct notices *notices, uint64_t key, const void *notice)
{
    const struct session *session = notices->session;
    if (has_heard(notices, key))
        return;
    links_gossip(notices->links, notice_message(key), notice, true);
    links_flush(notices->links);
    for (int rank = 0; rank < session->size; rank++)
        if (rank == session->rank || !session->spans_hosts)
            local_peers_send(notices->local, rank, notice_message(key), notice, -1, deadline_after(0, NULL));
}

void notices_receive(struct notices *notices, const struct sock_message *message)
{
    struct session *session = notices->session;
    const uint64_t key = message->value;
    if (message->bytes != BOOTSTRAP_NOTICE_BYTES || has_heard(notices, key))
        return;
    const void *body = memcpy(notices->bodies[notices->heard % BODIES_KEPT], message_body(message), message->bytes);
    notices->keys[notices->heard++ % KEYS_KEPT] = key;
    links_gossip(notices->links, notice_message(key), body, true);
    session_unlock(session);
    if (session->events.heard)
        session->events.heard(session->events.user, key, body);
    session_lock(session);
}

void notices_replay(const struct notices *notices, struct tcp_link *link)
{
    for (uint64_t i = notices->heard > BODIES_KEPT ? notices->heard - BODIES_KEPT : 0; i < notices->heard; i++)
        link_put(link, notice_message(notices->keys[i % KEYS_KEPT]), notices->bodies[i % BODIES_KEPT]);
}
