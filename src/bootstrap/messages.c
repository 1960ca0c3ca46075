#include "bootstrap/messages.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/global_lock.h"

enum { ROUNDS_QUEUE = BOOTSTRAP_TAGS, KEYS_KEPT = 256, BODIES_KEPT = 16 };

struct message_store {
    struct session *session;
    struct local_peers *local;
    struct tcp_links *links;
    struct message_queue {
        struct stored_message *first, *last;
    } queues[ROUNDS_QUEUE + 1]; /* by tag */
    uint64_t heard;             /* how many notices; the rings below go by its remainders */
    uint64_t keys[KEYS_KEPT];
    uint64_t bodies[BODIES_KEPT][BOOTSTRAP_NOTICE_BYTES / sizeof(uint64_t)];
};

/* ---- Queues ---- */

/* When ranks are threads and each sends its shared memory to all, n * n messages may wait in one process. So those that
 * carry the same memory share one descriptor. */
struct shared_fd {
    struct shared_fd *next;
    int users;
    int fd;
    bool is_memory; /* only then do the fields below tell one file from another */
    dev_t device;
    ino_t inode;
    int flags;
};

static struct shared_fd *shared_fds;

/* A child can never read these messages, and would only keep the peers' memory alive. */
static void forget_in_child(void)
{
    for (; shared_fds; shared_fds = shared_fds->next)
        close(shared_fds->fd);
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);

static struct shared_fd *share(int fd)
{
    struct stat file = {0};
    const bool is_memory = fcntl(fd, F_GET_SEALS) >= 0 && fstat(fd, &file) == 0;
    const int flags = fcntl(fd, F_GETFL);
    global_lock_take(&lock);
    struct shared_fd *shared = is_memory ? shared_fds : NULL;
    while (shared && !(shared->is_memory && shared->device == file.st_dev && shared->inode == file.st_ino &&
                       shared->flags == flags))
        shared = shared->next;
    if (shared) {
        shared->users++;
    } else if ((shared = malloc(sizeof *shared))) {
        *shared = (struct shared_fd){shared_fds, 1, fd, is_memory, file.st_dev, file.st_ino, flags};
        shared_fds = shared;
    }
    if (!shared || shared->fd != fd)
        close(fd);
    global_lock_drop(&lock);
    return shared;
}

static void release(struct shared_fd *shared)
{
    if (!shared)
        return;
    global_lock_take(&lock);
    if (--shared->users == 0) {
        struct shared_fd **link = &shared_fds;
        while (*link != shared)
            link = &(*link)->next;
        *link = shared->next;
        close(shared->fd);
        free(shared);
    }
    global_lock_drop(&lock);
}

/* The oldest message from `sender`, or from anyone if that is negative, with a value up to `most`; or NULL. */
static struct stored_message *queue_take(struct message_queue *queue, int sender, uint64_t most)
{
    struct stored_message *before = NULL;
    for (struct stored_message *message = queue->first; message; before = message, message = message->next) {
        if ((sender >= 0 && message->sender != sender) || message->head.value > most)
            continue;
        *(before ? &before->next : &queue->first) = message->next;
        if (queue->last == message)
            queue->last = before;
        return message;
    }
    return NULL;
}

struct message_store *messages_create(struct session *session, struct local_peers *local, struct tcp_links *links)
{
    struct message_store *messages = malloc(sizeof *messages);
    if (messages)
        *messages = (struct message_store){session, local, .links = links};
    return messages;
}

void messages_destroy(struct message_store *messages)
{
    for (int tag = 0; messages && tag <= ROUNDS_QUEUE; tag++) {
        for (struct stored_message *message; (message = queue_take(&messages->queues[tag], -1, UINT64_MAX));) {
            release(message->fd);
            free(message);
        }
    }
    free(messages);
}

void messages_deliver(struct message_store *messages, int sender, const struct sock_message *head, int fd, bool fd_lost)
{
    struct session *session = messages->session;
    const bool is_tagged = head->kind == MESSAGE_TAGGED;
    struct stored_message *message = malloc(sizeof *message + head->bytes);
    session->dropped_message |= !message;
    if (!message || (is_tagged ? head->number >= BOOTSTRAP_TAGS : fd >= 0)) {
        if (fd >= 0)
            close(fd);
        free(message);
        return;
    }
    *message = (struct stored_message){.sender = sender, .fd = fd >= 0 ? share(fd) : NULL, .head = *head};
    message->has_fd = fd >= 0 || fd_lost;
    memcpy(message->body, message_body(head), head->bytes);
    struct message_queue *queue = &messages->queues[is_tagged ? head->number : ROUNDS_QUEUE];
    *(queue->last ? &queue->last->next : &queue->first) = message;
    queue->last = message;
    pthread_mutex_unlock(&session->lock);
    pthread_cond_broadcast(&session->changed);
    if (is_tagged && session->events.message)
        session->events.message(session->events.user, (int)head->number);
    pthread_mutex_lock(&session->lock);
}

struct stored_message *messages_take_round(struct message_store *messages, uint64_t round)
{
    return queue_take(&messages->queues[ROUNDS_QUEUE], BOOTSTRAP_ANY_RANK, round);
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

tutti_status messages_wait(struct message_store *messages, const struct rank_list *ranks, struct deadline deadline,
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
static enum sock_result send_remote(struct message_store *messages, int peer, struct sock_message head,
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

tutti_status messages_send(struct message_store *messages, int peer, int tag, const void *data, size_t bytes, int fd,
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

bool messages_post(struct message_store *messages, int peer, int tag, const void *data, size_t bytes,
                   struct deadline deadline)
{
    struct session *session = messages->session;
    const struct sock_message head = {MESSAGE_TAGGED, (uint32_t)tag, 0, bytes};
    if (session_is_local(session, peer))
        return local_peers_send(messages->local, peer, head, data, -1, deadline) == SOCK_OK;
    for (; !session_has_departed(session, peer) && !deadline_passed(deadline); session_sleep(session, deadline))
        if (!links_are_retiring(messages->links, peer))
            return links_send(messages->links, peer, head, data);
    return false;
}

static tutti_status copy_out(const struct session *session, const struct stored_message *message, void *data,
                             size_t bytes, int *fd)
{
    if (message->head.bytes != bytes)
        return fail(TUTTI_ERROR_MISMATCH, "rank %d sent a message of %zu bytes where rank %d expected %zu",
                    message->sender, (size_t)message->head.bytes, session->rank, bytes);
    if (fd) {
        errno = EMFILE;
        *fd = message->fd ? fcntl(message->fd->fd, F_DUPFD_CLOEXEC, 0) : -1;
        if (*fd < 0 && message->has_fd)
            return fail_system("rank %d cannot take a descriptor from rank %d", session->rank, message->sender);
    }
    if (bytes)
        memcpy(data, message->body, bytes);
    return TUTTI_OK;
}

tutti_status messages_receive(struct message_store *messages, int *peer, int tag, void *data, size_t bytes, int *fd,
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
    release(message->fd);
    free(message);
    return status;
}

/* ---- Notices ---- */

static struct sock_message notice_message(uint64_t key)
{
    return (struct sock_message){MESSAGE_NOTICE, 0, key, BOOTSTRAP_NOTICE_BYTES};
}

static bool has_heard(const struct message_store *messages, uint64_t key)
{
    for (uint64_t i = 0; i < KEYS_KEPT && i < messages->heard; i++)
        if (messages->keys[i] == key)
            return true;
    return false;
}

/* This rank sends it to itself too, so that the event comes on the progress thread. */
void messages_spread(struct message_store *messages, uint64_t key, const void *notice)
{
    const struct session *session = messages->session;
    if (has_heard(messages, key))
        return;
    links_gossip(messages->links, notice_message(key), notice, true);
    links_flush(messages->links);
    for (int rank = 0; rank < session->size; rank++)
        if (rank == session->rank || !session->spans_hosts)
            local_peers_send(messages->local, rank, notice_message(key), notice, -1, deadline_after(0, NULL));
}

void messages_receive_notice(struct message_store *messages, const struct sock_message *message)
{
    struct session *session = messages->session;
    const uint64_t key = message->value;
    if (message->bytes != BOOTSTRAP_NOTICE_BYTES || has_heard(messages, key))
        return;
    const void *body = memcpy(messages->bodies[messages->heard % BODIES_KEPT], message_body(message), message->bytes);
    messages->keys[messages->heard++ % KEYS_KEPT] = key;
    links_gossip(messages->links, notice_message(key), body, true);
    pthread_mutex_unlock(&session->lock);
    if (session->events.heard)
        session->events.heard(session->events.user, key, body);
    pthread_mutex_lock(&session->lock);
}

void messages_replay_notices(const struct message_store *messages, struct tcp_link *link)
{
    for (uint64_t i = messages->heard > BODIES_KEPT ? messages->heard - BODIES_KEPT : 0; i < messages->heard; i++)
        link_put(link, notice_message(messages->keys[i % KEYS_KEPT]), messages->bodies[i % BODIES_KEPT]);
}
