#include "bootstrap/watches.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "sock/dial.h"

enum { OWN_WATCHES = 3, RETRY_TICKS = 5 };

/* Each is one byte. The end that dialled speaks first, so once it has an answer neither end has anything unread. */
enum watch_word { WORD_NONE, WORD_PRESENT, WORD_MAY_CONTINUE, WORD_CLOSING };

struct watch {
    struct watch *next;
    int distance; /* of one that this rank dials: from where it looks for a peer; or 0 */
    int peer, fd; /* -1 while it has none */
    struct tcp_dial *dial;
    int pause_ticks;
    bool is_set, has_lost_word;
    unsigned char said, heard; /* the latest words */
    int place, poll_count;     /* among the thread's polls */
};

struct watches {
    struct session *session;
    exit_handler *handler;
    void *user;
    bool may_continue;
    struct watch *first; /* only the thread changes the list, which includes `own` */
    struct watch own[OWN_WATCHES];
};

struct watches *watches_create(struct session *session, exit_handler *handler, void *user)
{
    struct watches *watches = malloc(sizeof *watches);
    if (!watches)
        return NULL;
    *watches = (struct watches){.session = session, .handler = handler, .user = user};
    /* With these, all pairs of up to 7 ranks watch each other. */
    const int distances[OWN_WATCHES] = {1, 2, (session->size + 1) / 2};
    for (int i = 0; i < OWN_WATCHES; i++) {
        watches->own[i] = (struct watch){.next = watches->first, .distance = distances[i], .peer = -1, .fd = -1};
        watches->first = &watches->own[i];
    }
    return watches;
}

/* If a word is lost, the connection must end in a reset, even at this process's exit. */
static void say(struct watch *watch, enum watch_word word)
{
    watch->said = (unsigned char)word;
    if (send(watch->fd, &watch->said, 1, MSG_NOSIGNAL) == 1)
        return;
    watch->has_lost_word = true;
    sock_reset_on_close(watch->fd);
}

static void greet(const struct watches *watches, struct watch *watch)
{
    say(watch, watches->may_continue ? WORD_MAY_CONTINUE : WORD_PRESENT);
}

/* One that this rank dials stays in the list, to be made again. */
static void end_watch(struct watch *watch, int pause_ticks)
{
    if (watch->fd >= 0)
        say(watch, WORD_CLOSING);
    sock_close(watch->fd);
    tcp_dial_end(watch->dial);
    *watch = (struct watch){watch->next, watch->distance, -1, -1, .pause_ticks = pause_ticks, .is_set = true};
}

static void free_ended(struct watches *watches)
{
    for (struct watch **at = &watches->first, *watch; (watch = *at);) {
        if (watch->distance || watch->fd >= 0) {
            at = &watch->next;
        } else {
            *at = watch->next;
            free(watch);
        }
    }
}

void watches_destroy(struct watches *watches)
{
    if (!watches)
        return;
    for (struct watch *watch = watches->first; watch; watch = watch->next)
        end_watch(watch, 0);
    free_ended(watches);
    free(watches);
}

void watches_admit(struct watches *watches, const struct accepted *caller)
{
    const struct session *session = watches->session;
    const bool is_peer = memcmp(caller->note, &session->roster->session, sizeof session->roster->session) == 0 &&
                         caller->sender >= 0 && caller->sender < session->size;
    struct watch *watch = is_peer ? malloc(sizeof *watch) : NULL;
    if (!watch) {
        sock_close(caller->connection);
        return;
    }
    *watch = (struct watch){.next = watches->first, .peer = caller->sender, .fd = caller->connection};
    watches->first = watch;
}

bool watches_are_set(const struct watches *watches)
{
    for (int i = 0; i < OWN_WATCHES; i++)
        if (!watches->own[i].is_set)
            return false;
    return true;
}

void watches_announce_may_continue(struct watches *watches)
{
    watches->may_continue = true;
    for (struct watch *watch = watches->first; watch; watch = watch->next)
        if (watch->said == WORD_PRESENT)
            greet(watches, watch);
}

/* ---- The thread's turn ---- */

static bool can_watch(const struct session *session, int rank)
{
    return !session_is_local(session, rank) && !session_has_departed(session, rank) &&
           session_health(session, rank) == BOOTSTRAP_RUNNING;
}

/* The first from that distance on, round the ring; or -1, also if it is watched already. */
static int choose_peer(const struct watches *watches, int distance)
{
    const struct session *session = watches->session;
    for (const int end = distance + session->size; distance < end; distance++) {
        const int rank = session_rank_at(session, distance);
        if (!can_watch(session, rank))
            continue;
        for (int i = 0; i < OWN_WATCHES; i++)
            if (watches->own[i].peer == rank)
                return -1;
        return rank;
    }
    return -1;
}

static void dial(struct watches *watches, struct watch *watch)
{
    const struct session *session = watches->session;
    if (!watch->dial && (watch->peer = choose_peer(watches, watch->distance)) >= 0)
        watch->dial = session_dial(session, watch->peer, &session->roster->entries[watch->peer].endpoint, TICKET_WATCH,
                                   &session->roster->session, sizeof session->roster->session);
    const enum sock_result result =
        watch->dial && can_watch(session, watch->peer) ? tcp_dial_step(watch->dial, &watch->fd) : SOCK_CLOSED;
    if (result == SOCK_OK) {
        tcp_dial_end(watch->dial);
        watch->dial = NULL;
        greet(watches, watch);
    } else if (result != SOCK_AGAIN) {
        end_watch(watch, RETRY_TICKS);
    }
}

static void hear(struct watches *watches, struct watch *watch)
{
    ssize_t got = 0;
    while ((got = recv(watch->fd, &watch->heard, 1, 0)) == 1) {
        watch->is_set = true;
        sock_keep_alive(watch->fd);
        if (watch->said == WORD_NONE)
            greet(watches, watch);
    }
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    /* After a send has taken the error of a reset, recv() shows an orderly close. */
    if (got == 0 && !watch->has_lost_word && (watch->heard == WORD_PRESENT || watch->heard == WORD_MAY_CONTINUE))
        watches->handler(watches->user, watch->peer, watch->heard == WORD_MAY_CONTINUE);
    end_watch(watch, 0);
}

void watches_polls(struct watches *watches, struct poll_set *polls)
{
    for (struct watch *watch = watches->first; watch; watch = watch->next) {
        struct pollfd some[TCP_DIAL_MAX_POLLS] = {{.fd = watch->fd, .events = POLLIN}};
        watch->poll_count = watch->dial ? tcp_dial_polls(watch->dial, some) : watch->fd >= 0;
        watch->place = poll_set_add(polls, some, watch->poll_count);
    }
}

void watches_serve(struct watches *watches, const struct poll_set *polls, bool is_tick)
{
    pthread_mutex_lock(&watches->session->lock);
    const bool were_set = watches_are_set(watches);
    for (struct watch *watch = watches->first; watch; watch = watch->next) {
        const bool ready = watch->poll_count && poll_set_ready(polls, watch->place, watch->poll_count);
        if (watch->fd >= 0 && ready)
            hear(watches, watch);
        else if (watch->pause_ticks)
            watch->pause_ticks -= is_tick;
        else if (watch->fd < 0 && (ready || is_tick || !watch->is_set))
            dial(watches, watch);
    }
    free_ended(watches);
    if (!were_set)
        pthread_cond_broadcast(&watches->session->changed);
    pthread_mutex_unlock(&watches->session->lock);
}
