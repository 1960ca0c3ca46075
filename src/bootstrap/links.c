/* The links of a control that spans hosts. A link lasts until both ends have retired it, or its peer is gone. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "bootstrap/state.h"

#define GOODBYE_WITHIN (250 * MILLISECOND)

/* Links that carry only mail are retired when they have been idle for this long, or are this many. */
enum { IDLE_TICKS = 20, MOST_MAIL_LINKS = 64 };

static void put_goodbye(struct bootstrap *bootstrap, struct link *link)
{
    link_put(bootstrap, link,
             news_gone_frame(bootstrap->rank, bootstrap->goodbye, BOOTSTRAP_LEFT, bootstrap->leaves_for_another),
             bootstrap->goodbye, true);
}

struct link *link_add(struct bootstrap *bootstrap, int peer, uint64_t id, bool is_opener)
{
    struct link *link = malloc(sizeof *link);
    if (!link)
        return NULL;
    *link = (struct link){bootstrap->links,       peer,
                          .line.connection = -1,  .id = id,
                          .is_opener = is_opener, .unacknowledged.connection = -1};
    bootstrap->links = link;
    if (!bootstrap->peers[peer].link)
        bootstrap->peers[peer].link = link;
    /* Whoever sees a link end must have heard of a failure before. */
    if (bootstrap->failure != TUTTI_OK)
        link_put(bootstrap, link,
                 (struct frame){FRAME_FAILED, (uint32_t)bootstrap->rank, bootstrap->failure, strlen(bootstrap->cause)},
                 bootstrap->cause, true);
    if (bootstrap->goodbye)
        put_goodbye(bootstrap, link);
    return link;
}

struct link *link_to(struct bootstrap *bootstrap, int peer)
{
    if (!bootstrap->peers[peer].link && link_add(bootstrap, peer, ++bootstrap->links_opened, true))
        eventfd_write(bootstrap->bell, 1);
    return bootstrap->peers[peer].link;
}

void link_put(struct bootstrap *bootstrap, struct link *link, struct frame frame, const void *body, bool urgent)
{
    if (!link->retiring && !link_send(link, frame, body))
        bootstrap->deaf_error = ENOMEM;
    link->urgent |= urgent;
}

void link_retire(struct bootstrap *bootstrap, struct link *link)
{
    link_put(bootstrap, link, (struct frame){.kind = FRAME_RETIRE}, NULL, true);
    link->retiring = true;
}

void links_flush(struct bootstrap *bootstrap)
{
    bool left = false;
    for (struct link *link = bootstrap->links; link; link = link->next) {
        if (!link->urgent || link->line.connection < 0)
            continue;
        line_flush(&link->line);
        link->urgent = line_backlog(&link->line) > 0;
        /* The thread must begin to poll for room. */
        left |= link->urgent && !link->polled_for_room;
    }
    if (left)
        eventfd_write(bootstrap->bell, 1);
}

bool links_are_open(const struct bootstrap *bootstrap, int peer)
{
    /* A rank that leaves goes on for a moment to repair its links. */
    const bool has_left = bootstrap->peers[peer].departure == BOOTSTRAP_LEFT;
    for (const struct link *link = bootstrap->links; link; link = link->next)
        if (link->peer == peer &&
            (link->line.connection >= 0 || (has_left && link->is_established && !link->is_refused)))
            return true;
    return false;
}

/* ---- Connecting ---- */

static tutti_status word_no_way(const struct bootstrap *bootstrap, const struct link *link, tutti_status status)
{
    char tried[TCP_TRIED_BYTES] = "nothing yet";
    return fail(status, "rank %d cannot reach rank %d on %s: it tried %s; see NCCL_SOCKET_IFNAME and TUTTI_PORT_RANGE",
                bootstrap->rank, link->peer, bootstrap_host_name(bootstrap, link->peer),
                link->dial ? tcp_dial_tried(link->dial, tried) : tried);
}

tutti_status links_await(struct bootstrap *bootstrap, struct deadline deadline)
{
    bool warned = false;
    tutti_status status = TUTTI_OK;
    pthread_mutex_lock(&bootstrap->lock);
    while (status == TUTTI_OK) {
        struct rank_list awaited = {0};
        const struct link *worst = NULL;
        for (const struct link *link = bootstrap->links; link; link = link->next) {
            if (link->is_established || link->is_refused || bootstrap->peers[link->peer].parting)
                continue;
            rank_list_add(&awaited, link->peer);
            if (link->dial && !tcp_dial_has_reached(link->dial) && (!worst || link->failures > worst->failures))
                worst = link;
        }
        if (!awaited.count)
            break;
        if (worst && !links_shortage(bootstrap) && (worst->failures >= JOIN_MOST_DIALS || deadline_passed(deadline)))
            status =
                word_no_way(bootstrap, worst, deadline_passed(deadline) ? TUTTI_ERROR_TIMEOUT : TUTTI_ERROR_SYSTEM);
        else
            status = mail_wait(bootstrap, &awaited, deadline, &warned);
    }
    pthread_mutex_unlock(&bootstrap->lock);
    return status;
}

/* ---- The thread's turn ---- */

void links_polls(struct bootstrap *bootstrap)
{
    struct pollfd some[TCP_DOOR_MAX_POLLS] = {{.fd = bootstrap->bell, .events = POLLIN}};
    polls_add(&bootstrap->polls, some, 1);
    /* With no descriptor for a caller, the listener would be ready all the time. The tick tries again. */
    bootstrap->tcp_door_polls = bootstrap->tcp_door_error ? 0 : tcp_door_polls(bootstrap->tcp_door, some);
    polls_add(&bootstrap->polls, some, bootstrap->tcp_door_polls);
    pthread_mutex_lock(&bootstrap->lock);
    for (struct link *link = bootstrap->links; link; link = link->next) {
        link->polled_for_room = link->urgent;
        some[0] = (struct pollfd){.fd = link->line.connection, .events = link->urgent ? POLLIN | POLLOUT : POLLIN};
        link->poll_count = link_is_dialling(link) ? tcp_dial_polls(link->dial, some) : link->line.connection >= 0;
        link->place = polls_add(&bootstrap->polls, some, link->poll_count);
    }
    pthread_mutex_unlock(&bootstrap->lock);
    registry_polls(&bootstrap->registry, &bootstrap->polls);
}

static void admit_callers(struct bootstrap *bootstrap, bool is_tick)
{
    struct tcp_caller caller;
    enum sock_result result = SOCK_OK;
    while ((result = tcp_door_next(bootstrap->tcp_door, &caller)) == SOCK_OK || result == SOCK_STRANGER) {
        if (caller.ticket != TICKET_LINK) {
            registry_admit(&bootstrap->registry, &caller);
            continue;
        }
        pthread_mutex_lock(&bootstrap->lock);
        links_accept(bootstrap, &caller);
        pthread_mutex_unlock(&bootstrap->lock);
    }
    const int error = result == SOCK_ERROR ? errno : 0;
    pthread_mutex_lock(&bootstrap->lock);
    bootstrap->tcp_door_error = error;
    bootstrap->starved_ticks = error ? bootstrap->starved_ticks + is_tick : 0;
    pthread_mutex_unlock(&bootstrap->lock);
}

static void read_link(struct bootstrap *bootstrap, struct link *link)
{
    size_t most = (size_t)bootstrap->size * BOOTSTRAP_MAX_MAIL;
    for (const struct frame *frame; (frame = link_receive(link, most));) {
        link->is_closed |= frame->kind == FRAME_GONE && frame->number == (uint32_t)link->peer;
        if (!bootstrap->goodbye)
            news_hear(bootstrap, link, frame);
        else
            link->retired |= frame->kind == FRAME_RETIRE;
    }
}

static void free_link(struct link *link)
{
    tcp_dial_end(link->dial);
    line_close(&link->line);
    line_close(&link->unacknowledged);
    free(link);
}

static bool is_spent(const struct bootstrap *bootstrap, const struct link *link)
{
    const bool all_arrived = link->released == link->sent;
    return link->is_closed || bootstrap->peers[link->peer].gone || (link->retired && all_arrived) ||
           (bootstrap->goodbye && (all_arrived || link->is_refused));
}

/* With the lock. */
static void sweep(struct bootstrap *bootstrap, bool is_tick)
{
    int mail_links = 0;
    for (struct link **at = &bootstrap->links; *at;) {
        struct link *link = *at;
        struct peer *peer = &bootstrap->peers[link->peer];
        link_acknowledge(link, is_tick || link->retired || link->is_closed || bootstrap->goodbye);
        if (is_spent(bootstrap, link)) {
            line_flush(&link->line);
            *at = link->next;
            if (peer->link == link)
                peer->link = NULL;
            free_link(link);
            pthread_cond_broadcast(&bootstrap->news);
            continue;
        }
        if (link->line.ended)
            link_detach(bootstrap, link);
        const bool is_connected = link->line.connection >= 0;
        /* The newest come first in the list, and stay. */
        if (!link->gets_news && is_connected && !bootstrap->goodbye &&
            ((link->idle_ticks += is_tick) >= IDLE_TICKS || ++mail_links > MOST_MAIL_LINKS))
            link_retire(bootstrap, link);
        if (is_tick && is_connected)
            link->failures = link->broken_ticks = 0;
        link->broken_ticks += is_tick && link->is_established && !is_connected;
        link->urgent |= is_tick && line_backlog(&link->line);
        at = &link->next;
    }
}

void links_serve(struct bootstrap *bootstrap, bool is_tick)
{
    const struct polls *polls = &bootstrap->polls;
    eventfd_t rings;
    if (polls_ready(polls, 0, 1))
        eventfd_read(bootstrap->bell, &rings);
    if (is_tick || polls_ready(polls, 1, bootstrap->tcp_door_polls))
        admit_callers(bootstrap, is_tick);
    registry_serve(&bootstrap->registry, polls);

    pthread_mutex_lock(&bootstrap->lock);
    for (struct link *link = bootstrap->links; link; link = link->next) {
        bool ready = link->poll_count && polls_ready(polls, link->place, link->poll_count);
        if (link->line.connection < 0) {
            if (ready || is_tick || !link->dial)
                link_dial(bootstrap, link);
        } else if (ready) {
            pthread_mutex_unlock(&bootstrap->lock);
            read_link(bootstrap, link);
            pthread_mutex_lock(&bootstrap->lock);
        }
    }
    sweep(bootstrap, is_tick);
    links_flush(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
}

/* ---- Leaving ---- */

static bool awaits_running_peer(struct bootstrap *bootstrap)
{
    pthread_mutex_lock(&bootstrap->lock);
    const struct link *link = bootstrap->links;
    while (link && (link->is_refused || bootstrap_health(bootstrap, link->peer) != BOOTSTRAP_RUNNING))
        link = link->next;
    pthread_mutex_unlock(&bootstrap->lock);
    return link != NULL;
}

void links_close(struct bootstrap *bootstrap, const char *how)
{
    pthread_mutex_lock(&bootstrap->lock);
    bootstrap->goodbye = how;
    for (struct link *link = bootstrap->links; link; link = link->next)
        put_goodbye(bootstrap, link);
    links_flush(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
    for (struct deadline soon = deadline_after(GOODBYE_WITHIN, NULL);
         !deadline_passed(soon) && awaits_running_peer(bootstrap);) {
        polls_clear(&bootstrap->polls);
        links_polls(bootstrap);
        polls_wait(&bootstrap->polls, deadline_slice(soon));
        links_serve(bootstrap, true);
    }
    pthread_mutex_lock(&bootstrap->lock);
    while (bootstrap->links) {
        struct link *link = bootstrap->links;
        bootstrap->links = link->next;
        free_link(link);
    }
    pthread_mutex_unlock(&bootstrap->lock);
    registry_close(&bootstrap->registry);
}
