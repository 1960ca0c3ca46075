#include <errno.h>
#include <string.h>

#include "base/log.h"
#include "bootstrap/state.h"

/* A sender waits while more than this is queued on its link. */
enum { MOST_QUEUED = 1 << 16 };

_Static_assert(sizeof(struct letter_head) + BOOTSTRAP_MAX_MAIL <= SOCK_MAX_BYTES, "a letter is one message");

enum sock_result mail_try(struct bootstrap *bootstrap, int peer, struct letter_head head, const void *body,
                          size_t bytes, int fd)
{
    pthread_mutex_lock(&bootstrap->lock);
    bool gone = bootstrap->peers[peer].gone;
    pthread_mutex_unlock(&bootstrap->lock);
    if (gone)
        return SOCK_CLOSED;
    head.session = bootstrap->session;
    struct sock_parts parts = {bootstrap->rank, &head, body, sizeof head, bytes, fd};
    struct sock_address address = sock_address(bootstrap->secret, peer);
    enum sock_result result = sock_post(&address, &parts);
    if (result != SOCK_CLOSED && result != SOCK_STRANGER)
        return result;
    pthread_mutex_lock(&bootstrap->lock);
    bootstrap->peers[peer].refused = true;
    pthread_mutex_unlock(&bootstrap->lock);
    return SOCK_CLOSED;
}

enum sock_result mail_post(struct bootstrap *bootstrap, int peer, struct letter_head head, const void *body,
                           size_t bytes, int fd, struct deadline deadline)
{
    for (uint64_t pause = 100 * MICROSECOND;; pause += pause < 8 * MILLISECOND ? pause : 0) {
        enum sock_result result = mail_try(bootstrap, peer, head, body, bytes, fd);
        if (result != SOCK_AGAIN || deadline_aborted(deadline) || deadline_passed(deadline))
            return result;
        clock_sleep(pause);
    }
}

static void sleep_for_news(struct bootstrap *bootstrap, struct deadline deadline)
{
    struct timespec until = clock_in(deadline_slice(deadline));
    pthread_cond_timedwait(&bootstrap->news, &bootstrap->lock, &until);
}

/* As mail_post(), but over a link and with the lock. */
static enum sock_result post_far(struct bootstrap *bootstrap, int peer, struct frame frame, const void *body,
                                 struct deadline deadline)
{
    for (; !bootstrap->peers[peer].parting; sleep_for_news(bootstrap, deadline)) {
        bool may_dial = !bootstrap->peers[peer].due && !deadline_passed(deadline);
        struct link *link = may_dial ? link_to(bootstrap, peer) : bootstrap->peers[peer].link;
        bool has_room =
            link && link->line.connection >= 0 && !link->retiring && line_backlog(&link->line) < MOST_QUEUED;
        if ((!link && may_dial) || (has_room && !link_send(link, frame, body)))
            return SOCK_ERROR;
        if (has_room) {
            link->urgent = true;
            link->idle_ticks = 0;
            links_flush(bootstrap);
            return SOCK_OK;
        }
        if (deadline_aborted(deadline) || deadline_passed(deadline))
            return SOCK_AGAIN;
    }
    return SOCK_CLOSED;
}

tutti_status mail_post_failed(struct bootstrap *bootstrap, int peer, enum sock_result result, struct deadline deadline)
{
    if (result == SOCK_ERROR)
        return fail_system("rank %d cannot send to rank %d", bootstrap->rank, peer);
    if (result == SOCK_AGAIN && deadline_aborted(deadline))
        return fail(TUTTI_ERROR_ABORTED, "rank %d was aborted while it sent to rank %d", bootstrap->rank, peer);
    char stopped[BOOTSTRAP_STOPPED_BYTES];
    if (result == SOCK_AGAIN)
        return fail(TUTTI_ERROR_TIMEOUT, "rank %d could not send to rank %d for %.1f s%s", bootstrap->rank, peer,
                    deadline_waited(deadline), bootstrap_word_stopped(bootstrap, stopped));
    /* The control's thread is about to learn how the peer went. */
    struct deadline soon = deadline_after(400 * MILLISECOND, deadline.abort);
    pthread_mutex_lock(&bootstrap->lock);
    while (!bootstrap->peers[peer].gone && !deadline_passed(soon) && !deadline_aborted(soon))
        sleep_for_news(bootstrap, soon);
    tutti_status status = mail_peer_gone(bootstrap, peer);
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}

tutti_status mail_peer_gone(struct bootstrap *bootstrap, int peer)
{
    const struct peer *gone = &bootstrap->peers[peer];
    if (gone->cause)
        return fail(TUTTI_ERROR_PEER, "rank %d %s, after it failed: %s", peer, gone->parting ? gone->how : "is gone",
                    gone->cause);
    /* A rank often leaves because another died, and that is the one to look at. */
    struct rank_list dead = {0};
    for (int rank = 0; rank < bootstrap->size; rank++) {
        const struct peer *other = &bootstrap->peers[rank];
        if (rank != peer && other->departure != BOOTSTRAP_LEFT && (other->parting || process_has_ended(other->process)))
            rank_list_add(&dead, rank);
    }
    char text[RANK_LIST_BYTES];
    return fail(TUTTI_ERROR_PEER, "rank %d %s%s%s%s", peer, gone->parting ? gone->how : "is gone",
                dead.count ? "; " : "", word_ranks(&dead, text), dead.count ? " exited or was killed too" : "");
}

tutti_status mail_wait(struct bootstrap *bootstrap, const struct rank_list *ranks, struct deadline deadline,
                       bool *warned)
{
    bool aborted = deadline_aborted(deadline);
    bool passed = deadline_passed(deadline);
    bool late = !*warned && clock_now() - deadline.start >= LATE_AFTER;
    char awaited[RANK_LIST_BYTES] = "any rank", stopped[BOOTSTRAP_STOPPED_BYTES];
    if (ranks->count && (aborted || passed || late))
        word_ranks(ranks, awaited);
    if (aborted)
        return fail(TUTTI_ERROR_ABORTED, "rank %d was aborted while it waited for %s", bootstrap->rank, awaited);
    if (bootstrap->deaf_error) {
        errno = bootstrap->deaf_error;
        return fail_system("rank %d cannot take in messages from its peers", bootstrap->rank);
    }
    if ((errno = links_shortage(bootstrap)))
        return fail_system("rank %d cannot open a connection to its peers", bootstrap->rank);
    if (passed)
        return fail(TUTTI_ERROR_TIMEOUT, "rank %d waited %.1f s for %s in vain (TUTTI_TIMEOUT sets the limit)%s",
                    bootstrap->rank, deadline_waited(deadline), awaited, bootstrap_word_stopped(bootstrap, stopped));
    if (late) {
        log_alert("rank %d has waited %.0f s for %s%s", bootstrap->rank, deadline_waited(deadline), awaited,
                  bootstrap_word_stopped(bootstrap, stopped));
        *warned = true;
    }
    sleep_for_news(bootstrap, deadline);
    return TUTTI_OK;
}

static tutti_status check_mail(const struct bootstrap *bootstrap, int peer, int lowest_peer, int tag, size_t bytes)
{
    if (peer < lowest_peer || peer >= bootstrap->size || tag < 0 || tag >= BOOTSTRAP_TAGS || bytes > BOOTSTRAP_MAX_MAIL)
        return fail(TUTTI_ERROR_INTERNAL, "there is no mail of %zu bytes with tag %d and rank %d of %d", bytes, tag,
                    peer, bootstrap->size);
    return bootstrap_check_owner(bootstrap);
}

tutti_status bootstrap_send(struct bootstrap *bootstrap, int peer, int tag, const void *data, size_t bytes, int fd,
                            struct deadline deadline)
{
    tutti_status status = check_mail(bootstrap, peer, 0, tag, bytes);
    if (status != TUTTI_OK)
        return status;
    if (fd >= 0 && !is_local(bootstrap, peer))
        return fail(TUTTI_ERROR_INTERNAL, "rank %d cannot pass a descriptor to rank %d, which is on another host",
                    bootstrap->rank, peer);
    enum sock_result result = SOCK_OK;
    if (is_local(bootstrap, peer)) {
        struct letter_head head = {.kind = LETTER_MAIL, .number = (uint32_t)tag};
        result = mail_post(bootstrap, peer, head, data, bytes, fd, deadline);
    } else {
        pthread_mutex_lock(&bootstrap->lock);
        result = post_far(bootstrap, peer, (struct frame){FRAME_MAIL, (uint32_t)tag, 0, bytes}, data, deadline);
        pthread_mutex_unlock(&bootstrap->lock);
    }
    return result == SOCK_OK ? TUTTI_OK : mail_post_failed(bootstrap, peer, result, deadline);
}

static tutti_status await_letter(struct bootstrap *bootstrap, int peer, int tag, struct deadline deadline,
                                 struct letter **letter)
{
    const struct rank_list awaited = {peer != BOOTSTRAP_ANY_RANK, {peer}};
    bool warned = false;
    tutti_status status = TUTTI_OK;
    pthread_mutex_lock(&bootstrap->lock);
    while (status == TUTTI_OK) {
        *letter = mailbox_take(&bootstrap->mail[tag], peer, UINT64_MAX);
        if (*letter)
            break;
        if (peer != BOOTSTRAP_ANY_RANK && bootstrap->peers[peer].gone)
            status = mail_peer_gone(bootstrap, peer);
        else
            status = mail_wait(bootstrap, &awaited, deadline, &warned);
    }
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}

static tutti_status open_letter(const struct bootstrap *bootstrap, const struct letter *letter, void *data,
                                size_t bytes, int *fd)
{
    if (letter->bytes != bytes)
        return fail(TUTTI_ERROR_MISMATCH, "rank %d sent a message of %zu bytes where rank %d expected %zu",
                    letter->sender, letter->bytes, bootstrap->rank, bytes);
    if (fd) {
        errno = EMFILE;
        *fd = letter->enclosure ? letter_copy_descriptor(letter) : -1;
        if (*fd < 0 && (letter->enclosure || letter->enclosure_lost))
            return fail_system("rank %d cannot take a descriptor from rank %d", bootstrap->rank, letter->sender);
    }
    if (bytes)
        memcpy(data, letter->body, bytes);
    return TUTTI_OK;
}

tutti_status bootstrap_receive(struct bootstrap *bootstrap, int *peer, int tag, void *data, size_t bytes, int *fd,
                               struct deadline deadline)
{
    if (fd)
        *fd = -1;
    struct letter *letter = NULL;
    tutti_status status = check_mail(bootstrap, *peer, BOOTSTRAP_ANY_RANK, tag, bytes);
    if (status == TUTTI_OK)
        status = await_letter(bootstrap, *peer, tag, deadline, &letter);
    if (!letter)
        return status;
    *peer = letter->sender;
    status = open_letter(bootstrap, letter, data, bytes, fd);
    letter_free(letter);
    return status;
}
