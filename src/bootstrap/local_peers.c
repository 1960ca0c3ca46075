#include "bootstrap/local_peers.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* A shortage of descriptors that is shorter than this only delays messages. */
#define SHORTAGE_AFTER (500 * MILLISECOND)

enum { TICKS_PER_PROBE = 5, ANNOUNCEMENTS = 2 };

_Static_assert((int)BOOTSTRAP_MAX_BYTES <= (int)LOCAL_MAX_BYTES, "a message is one datagram");

struct local_peer {
    bool refused;
    bool lacks[ANNOUNCEMENTS];
};

struct local_peers {
    struct session *session;
    local_handler *handler;
    void *user;

    /* Only the thread uses these. */
    int place, poll_count;
    uint64_t starved_since; /* or 0 */

    atomic_int shortage; /* orders nothing: it is atomic so that the thread needs no lock to set it */
    int announced;
    struct sock_message heads[ANNOUNCEMENTS];
    const void *bodies[ANNOUNCEMENTS];
    struct local_peer peers[];
};

struct local_peers *local_peers_create(struct session *session, local_handler *handler, void *user)
{
    struct local_peers *local = calloc(1, sizeof *local + (size_t)session->size * sizeof *local->peers);
    if (local)
        *local = (struct local_peers){session, handler, .user = user};
    return local;
}

/* ---- Sending ---- */

enum sock_result local_peers_send(struct local_peers *local, int peer, struct sock_message head, const void *body,
                                  int fd, struct deadline deadline)
{
    struct session *session = local->session;
    const struct local_parts parts = {session->rank, session->roster->session, head, body, fd};
    const struct local_address address = local_address(session->secret, peer);
    for (uint64_t pause = 100 * MICROSECOND; !session->ranks[peer].gone || !session_has_proof(session, peer);
         pause += pause < 8 * MILLISECOND ? pause : 0) {
        pthread_mutex_unlock(&session->lock);
        const enum sock_result result = local_post(&address, &parts);
        const bool tries_again = result == SOCK_AGAIN && !deadline_aborted(deadline) && !deadline_passed(deadline);
        if (tries_again)
            clock_sleep(pause);
        pthread_mutex_lock(&session->lock);
        if (result == SOCK_CLOSED || result == SOCK_STRANGER) {
            local->peers[peer].refused = true;
            break;
        }
        if (!tries_again)
            return result;
    }
    return SOCK_CLOSED;
}

void local_peers_announce(struct local_peers *local, struct sock_message head, const void *body)
{
    const struct session *session = local->session;
    int index = 0;
    while (index < local->announced && local->heads[index].kind != head.kind)
        index++;
    if (index == local->announced && index < ANNOUNCEMENTS) {
        local->announced++;
        local->heads[index] = head;
        local->bodies[index] = body;
        for (int rank = 0; rank < session->size; rank++)
            local->peers[rank].lacks[index] = rank != session->rank && session_is_local(session, rank);
    }
    local_peers_retry(local);
}

void local_peers_retry(struct local_peers *local)
{
    for (int i = 0; i < local->announced; i++) {
        for (int rank = 0; rank < local->session->size; rank++) {
            if (!local->peers[rank].lacks[i])
                continue;
            const enum sock_result result =
                local_peers_send(local, rank, local->heads[i], local->bodies[i], -1, deadline_after(0, NULL));
            if (result == SOCK_OK || result == SOCK_CLOSED)
                local->peers[rank].lacks[i] = false;
        }
    }
}

/* ---- Receiving ---- */

int local_peers_shortage(const struct local_peers *local)
{
    return local->shortage;
}

static bool is_of_session(const struct session *session, const struct local_message *message)
{
    return message->envelope.version == WIRE_VERSION && message->session == session->roster->session &&
           message->envelope.sender >= 0 && message->envelope.sender < session->size;
}

static void receive(struct local_peers *local, uint64_t until)
{
    struct local_message message;
    enum sock_result result = SOCK_OK;
    do {
        result = listener_receive(local->session->local_listener, &message, NULL);
        if (result == SOCK_OK && is_of_session(local->session, &message))
            local->handler(local->user, &message);
        else if (result == SOCK_OK && message.fd >= 0)
            close(message.fd);
    } while (result == SOCK_OK && clock_now() < until);
    const int error = errno;
    if (result != SOCK_ERROR || !local->starved_since)
        local->starved_since = result == SOCK_ERROR ? clock_now() : 0;
    local->shortage = local->starved_since && clock_now() - local->starved_since >= SHORTAGE_AFTER ? error : 0;
}

void local_peers_drain(struct local_peers *local)
{
    pthread_mutex_unlock(&local->session->lock);
    receive(local, clock_now() + 3 * TICK);
    pthread_mutex_lock(&local->session->lock);
}

uint64_t local_peers_polls(struct local_peers *local, struct poll_set *polls, uint64_t sleep)
{
    struct pollfd some[LISTENER_MAX_POLLS];
    /* With no descriptor for a caller, the listener would be ready all the time. */
    local->poll_count = local->starved_since ? 0 : listener_polls(local->session->local_listener, some);
    local->place = poll_set_add(polls, some, local->poll_count);
    return local->starved_since && sleep ? 2 * MILLISECOND : sleep;
}

void local_peers_serve(struct local_peers *local, const struct poll_set *polls, uint64_t until)
{
    /* With a pending connection, a timeout too needs a look: its time may be up. */
    if (local->poll_count != 1 || poll_set_ready(polls, local->place, 1))
        receive(local, until);
}

/* ---- Who has ended ---- */

static bool refuses(const struct session *session, int peer)
{
    int connection = -1;
    const struct local_address address = local_address(session->secret, peer);
    const enum sock_result result = local_connect(&address, &connection);
    local_close(connection);
    return result == SOCK_CLOSED || result == SOCK_STRANGER;
}

/* A probe wakes the peer, so it is for those whose process we cannot watch. One other peer at a time gets one too, in
 * case it has called exec or could not say goodbye. */
bool local_peers_has_ended(struct local_peers *local, int peer, uint64_t tick)
{
    struct session *session = local->session;
    if (peer == session->rank || !session_is_local(session, peer) || session_has_proof(session, peer))
        return false;
    if (local->peers[peer].refused)
        return true;
    const uint64_t turn = (tick / TICKS_PER_PROBE + (uint64_t)session->rank) % (uint64_t)session->size;
    const bool probes = tick % TICKS_PER_PROBE == 0 && (!session->processes[peer] || turn == (uint64_t)peer);
    pthread_mutex_unlock(&session->lock);
    const bool has_ended = process_has_ended(session->processes[peer]) || (probes && refuses(session, peer));
    pthread_mutex_lock(&session->lock);
    return has_ended;
}
