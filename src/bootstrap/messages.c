#include "bootstrap/messages.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/log.h"
#include "bootstrap/protocol.h"

struct tagged_messages {
    struct session *session;
    struct local_peers *local;
    struct tcp_links *links;
    struct message_queue queues[BOOTSTRAP_TAGS];
};

struct tagged_messages *messages_create(struct session *session, struct local_peers *local, struct tcp_links *links)
{
    struct tagged_messages *messages = malloc(sizeof *messages);
    if (messages)
        *messages = (struct tagged_messages){session, local, .links = links};
    return messages;
}

void messages_destroy(struct tagged_messages *messages)
{
    for (int tag = 0; messages && tag < BOOTSTRAP_TAGS; tag++)
        queue_empty(&messages->queues[tag]);
    free(messages);
}

/* ---- Waiting ---- */

tutti_status messages_report_gone(const struct session *session, int peer)
{
    const struct rank_state *gone = &session->ranks[peer];
    const char *how = session_has_departed(session, peer) ? gone->how : "is gone";
    if (gone->cause)
        return fail(TUTTI_ERROR_PEER, "rank %d %s, after it failed: %s", peer, how, gone->cause);
    /* A rank often leaves because another died, and that is the one to look at. */
    struct rank_list dead = {0};
    for (int rank = 0; rank < session->size; rank++)
        if (rank != peer && session->ranks[rank].departure != BOOTSTRAP_LEFT &&
            (session_has_departed(session, rank) || process_has_ended(session->processes[rank])))
            rank_list_add(&dead, rank);
    char text[RANK_LIST_BYTES];
    return fail(TUTTI_ERROR_PEER, "rank %d %s%s%s%s", peer, how, dead.count ? "; " : "", text_ranks(&dead, text),
                dead.count ? " exited or was killed too" : "");
}

tutti_status messages_report_unsent(struct session *session, int peer, enum sock_result result,
                                    struct deadline deadline)
{
    if (result == SOCK_ERROR)
        return fail_system("rank %d cannot send to rank %d", session->rank, peer);
    if (result == SOCK_AGAIN && deadline_aborted(deadline))
        return fail(TUTTI_ERROR_ABORTED, "rank %d was aborted while it sent to rank %d", session->rank, peer);
    char silent[BOOTSTRAP_STOPPED_BYTES];
    if (result == SOCK_AGAIN)
        return fail(TUTTI_ERROR_TIMEOUT, "rank %d could not send to rank %d for %.1f s%s", session->rank, peer,
                    deadline_waited(deadline), session_describe_silent(session, silent));
    /* The progress thread is about to learn how the peer went. */
    const struct deadline soon = deadline_after(400 * MILLISECOND, deadline.abort);
    while (!session->ranks[peer].gone && !deadline_passed(soon) && !deadline_aborted(soon))
        session_sleep(session, soon);
    return messages_report_gone(session, peer);
}

tutti_status messages_wait(struct tagged_messages *messages, const struct rank_list *ranks, struct deadline deadline,
                           bool *warned)
{
    struct session *session = messages->session;
    const bool aborted = deadline_aborted(deadline), passed = deadline_passed(deadline);
    const bool late = !*warned && clock_now() - deadline.start >= LATE_AFTER;
    char awaited[RANK_LIST_BYTES] = "any rank", silent[BOOTSTRAP_STOPPED_BYTES];
    if (ranks->count && (aborted || passed || late))
        text_ranks(ranks, awaited);
    if (aborted)
        return fail(TUTTI_ERROR_ABORTED, "rank %d was aborted while it waited for %s", session->rank, awaited);
    if ((errno = session->dropped_message ? ENOMEM : local_peers_shortage(messages->local)))
        return fail_system("rank %d cannot take in messages from its peers", session->rank);
    if ((errno = links_shortage(messages->links)))
        return fail_system("rank %d cannot open a connection to its peers", session->rank);
    if (passed)
        return fail(TUTTI_ERROR_TIMEOUT, "rank %d waited %.1f s for %s in vain (TUTTI_TIMEOUT sets the limit)%s",
                    session->rank, deadline_waited(deadline), awaited, session_describe_silent(session, silent));
    if (late) {
        log_alert("rank %d has waited %.0f s for %s%s", session->rank, deadline_waited(deadline), awaited,
                  session_describe_silent(session, silent));
        *warned = true;
    }
    session_sleep(session, deadline);
    return TUTTI_OK;
}

/* ---- Tagged messages ---- */

/* As local_peers_send(). */
static enum sock_result send_remote(struct tagged_messages *messages, int peer, struct sock_message head,
                                    const void *body, struct deadline deadline)
{
    struct session *session = messages->session;
    for (; !session_has_departed(session, peer); session_sleep(session, deadline)) {
        const bool may_open = !session->ranks[peer].due && !deadline_passed(deadline);
        const enum sock_result result = links_try_send(messages->links, peer, may_open, head, body);
        if (result != SOCK_AGAIN || deadline_aborted(deadline) || deadline_passed(deadline))
            return result;
    }
    return SOCK_CLOSED;
}

tutti_status messages_send(struct tagged_messages *messages, int peer, int tag, const void *data, size_t bytes, int fd,
                           struct deadline deadline)
{
    struct session *session = messages->session;
    if (fd >= 0 && !session_is_local(session, peer))
        return fail(TUTTI_ERROR_INTERNAL, "rank %d cannot pass a descriptor to rank %d, which is on another host",
                    session->rank, peer);
    const struct sock_message head = {MESSAGE_TAGGED, (uint32_t)tag, 0, bytes};
    const enum sock_result result = session_is_local(session, peer)
                                        ? local_peers_send(messages->local, peer, head, data, fd, deadline)
                                        : send_remote(messages, peer, head, data, deadline);
    return result == SOCK_OK ? TUTTI_OK : messages_report_unsent(session, peer, result, deadline);
}

void messages_deliver(struct tagged_messages *messages, struct stored_message *message)
{
    struct session *session = messages->session;
    const uint32_t tag = message->head.number;
    if (tag >= BOOTSTRAP_TAGS) {
        stored_message_free(message);
        return;
    }
    queue_add(&messages->queues[tag], message);
    session_unlock(session);
    session_notify(session);
    if (session->events.message)
        session->events.message(session->events.user, (int)tag);
    session_lock(session);
}

static tutti_status copy_out(const struct session *session, const struct stored_message *message, void *data,
                             size_t bytes, int *fd)
{
    if (message->head.bytes != bytes)
        return fail(TUTTI_ERROR_MISMATCH, "rank %d sent a message of %zu bytes where rank %d expected %zu",
                    message->sender, (size_t)message->head.bytes, session->rank, bytes);
    if (fd) {
        errno = EMFILE;
        *fd = message->fd ? stored_message_copy_fd(message) : -1;
        if (*fd < 0 && (message->fd || message->fd_lost))
            return fail_system("rank %d cannot take a descriptor from rank %d", session->rank, message->sender);
    }
    if (bytes)
        memcpy(data, message->body, bytes);
    return TUTTI_OK;
}

tutti_status messages_receive(struct tagged_messages *messages, int *peer, int tag, void *data, size_t bytes, int *fd,
                              struct deadline deadline)
{
    const struct session *session = messages->session;
    const struct rank_list awaited = {*peer != BOOTSTRAP_ANY_RANK, {*peer}};
    struct stored_message *message = NULL;
    for (bool warned = false; !(message = queue_take(&messages->queues[tag], *peer, UINT64_MAX));) {
        if (awaited.count && session->ranks[*peer].gone)
            return messages_report_gone(session, *peer);
        const tutti_status status = messages_wait(messages, &awaited, deadline, &warned);
        if (status != TUTTI_OK)
            return status;
    }
    *peer = message->sender;
    const tutti_status status = copy_out(session, message, data, bytes, fd);
    stored_message_free(message);
    return status;
}
