/* The links of a control that spans hosts. A link lasts until both ends have retired it, or its peer is gone. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "control/state.h"

#define GOODBYE_WITHIN (250 * MILLISECOND)

/* Links that carry only mail are retired when they have been idle for this long, or are this many. */
enum { IDLE_TICKS = 20, MOST_MAIL_LINKS = 64 };

static void put_goodbye(struct control *control, struct link *link)
{
    link_put(control, link, news_gone_frame(control->rank, control->goodbye, CONTROL_LEFT, control->leaves_for_another),
             control->goodbye, true);
}

struct link *link_add(struct control *control, int peer, uint64_t id, bool is_opener)
{
    struct link *link = malloc(sizeof *link);
    if (!link)
        return NULL;
    *link = (struct link){
        control->links, peer, .line.connection = -1, .id = id, .is_opener = is_opener, .unacknowledged.connection = -1};
    control->links = link;
    if (!control->peers[peer].link)
        control->peers[peer].link = link;
    /* Whoever sees a link end must have heard of a failure before. */
    if (control->failure != TUTTI_OK)
        link_put(control, link,
                 (struct frame){FRAME_FAILED, (uint32_t)control->rank, control->failure, strlen(control->cause)},
                 control->cause, true);
    if (control->goodbye)
        put_goodbye(control, link);
    return link;
}

struct link *link_to(struct control *control, int peer)
{
    if (!control->peers[peer].link && link_add(control, peer, ++control->links_opened, true))
        eventfd_write(control->bell, 1);
    return control->peers[peer].link;
}

void link_put(struct control *control, struct link *link, struct frame frame, const void *body, bool urgent)
{
    if (!link->retiring && !link_send(link, frame, body))
        control->deaf_error = ENOMEM;
    link->urgent |= urgent;
}

void link_retire(struct control *control, struct link *link)
{
    link_put(control, link, (struct frame){.kind = FRAME_RETIRE}, NULL, true);
    link->retiring = true;
}

void links_flush(struct control *control)
{
    bool left = false;
    for (struct link *link = control->links; link; link = link->next) {
        if (!link->urgent || link->line.connection < 0)
            continue;
        line_flush(&link->line);
        link->urgent = line_backlog(&link->line) > 0;
        /* The thread must begin to poll for room. */
        left |= link->urgent && !link->polled_for_room;
    }
    if (left)
        eventfd_write(control->bell, 1);
}

bool links_are_open(const struct control *control, int peer)
{
    /* A rank that leaves goes on for a moment to repair its links. */
    const bool has_left = control->peers[peer].departure == CONTROL_LEFT;
    for (const struct link *link = control->links; link; link = link->next)
        if (link->peer == peer &&
            (link->line.connection >= 0 || (has_left && link->is_established && !link->is_refused)))
            return true;
    return false;
}

/* ---- Connecting ---- */

static tutti_status word_no_way(const struct control *control, const struct link *link, tutti_status status)
{
    char tried[TCP_TRIED_BYTES] = "nothing yet";
    return fail(status, "rank %d cannot reach rank %d on %s: it tried %s; see NCCL_SOCKET_IFNAME and TUTTI_PORT_RANGE",
                control->rank, link->peer, control_host_name(control, link->peer),
                link->dial ? tcp_dial_tried(link->dial, tried) : tried);
}

tutti_status links_await(struct control *control, struct deadline deadline)
{
    bool warned = false;
    tutti_status status = TUTTI_OK;
    pthread_mutex_lock(&control->lock);
    while (status == TUTTI_OK) {
        struct rank_list awaited = {0};
        const struct link *worst = NULL;
        for (const struct link *link = control->links; link; link = link->next) {
            if (link->is_established || link->is_refused || control->peers[link->peer].parting)
                continue;
            rank_list_add(&awaited, link->peer);
            if (link->dial && !tcp_dial_has_reached(link->dial) && (!worst || link->failures > worst->failures))
                worst = link;
        }
        if (!awaited.count)
            break;
        if (worst && !links_shortage(control) && (worst->failures >= JOIN_MOST_DIALS || deadline_passed(deadline)))
            status = word_no_way(control, worst, deadline_passed(deadline) ? TUTTI_ERROR_TIMEOUT : TUTTI_ERROR_SYSTEM);
        else
            status = mail_wait(control, &awaited, deadline, &warned);
    }
    pthread_mutex_unlock(&control->lock);
    return status;
}

/* ---- The thread's turn ---- */

void links_polls(struct control *control)
{
    struct pollfd some[TCP_DOOR_MAX_POLLS] = {{.fd = control->bell, .events = POLLIN}};
    polls_add(&control->polls, some, 1);
    /* With no descriptor for a caller, the listener would be ready all the time. The tick tries again. */
    control->tcp_door_polls = control->tcp_door_error ? 0 : tcp_door_polls(control->tcp_door, some);
    polls_add(&control->polls, some, control->tcp_door_polls);
    pthread_mutex_lock(&control->lock);
    for (struct link *link = control->links; link; link = link->next) {
        link->polled_for_room = link->urgent;
        some[0] = (struct pollfd){.fd = link->line.connection, .events = link->urgent ? POLLIN | POLLOUT : POLLIN};
        link->poll_count = link_is_dialling(link) ? tcp_dial_polls(link->dial, some) : link->line.connection >= 0;
        link->place = polls_add(&control->polls, some, link->poll_count);
    }
    pthread_mutex_unlock(&control->lock);
    registry_polls(&control->registry, &control->polls);
}

static void admit_callers(struct control *control, bool is_tick)
{
    struct tcp_caller caller;
    enum sock_result result = SOCK_OK;
    while ((result = tcp_door_next(control->tcp_door, &caller)) == SOCK_OK || result == SOCK_STRANGER) {
        if (caller.ticket != TICKET_LINK) {
            registry_admit(&control->registry, &caller);
            continue;
        }
        pthread_mutex_lock(&control->lock);
        links_accept(control, &caller);
        pthread_mutex_unlock(&control->lock);
    }
    const int error = result == SOCK_ERROR ? errno : 0;
    pthread_mutex_lock(&control->lock);
    control->tcp_door_error = error;
    control->starved_ticks = error ? control->starved_ticks + is_tick : 0;
    pthread_mutex_unlock(&control->lock);
}

static void read_link(struct control *control, struct link *link)
{
    size_t most = (size_t)control->size * CONTROL_MAX_MAIL;
    for (const struct frame *frame; (frame = link_receive(link, most));) {
        link->is_closed |= frame->kind == FRAME_GONE && frame->number == (uint32_t)link->peer;
        if (!control->goodbye)
            news_hear(control, link, frame);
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

static bool is_spent(const struct control *control, const struct link *link)
{
    const bool all_arrived = link->released == link->sent;
    return link->is_closed || control->peers[link->peer].gone || (link->retired && all_arrived) ||
           (control->goodbye && (all_arrived || link->is_refused));
}

/* With the lock. */
static void sweep(struct control *control, bool is_tick)
{
    int mail_links = 0;
    for (struct link **at = &control->links; *at;) {
        struct link *link = *at;
        struct peer *peer = &control->peers[link->peer];
        link_acknowledge(link, is_tick || link->retired || link->is_closed || control->goodbye);
        if (is_spent(control, link)) {
            line_flush(&link->line);
            *at = link->next;
            if (peer->link == link)
                peer->link = NULL;
            free_link(link);
            pthread_cond_broadcast(&control->news);
            continue;
        }
        if (link->line.ended)
            link_detach(control, link);
        const bool is_connected = link->line.connection >= 0;
        /* The newest come first in the list, and stay. */
        if (!link->gets_news && is_connected && !control->goodbye &&
            ((link->idle_ticks += is_tick) >= IDLE_TICKS || ++mail_links > MOST_MAIL_LINKS))
            link_retire(control, link);
        if (is_tick && is_connected)
            link->failures = link->broken_ticks = 0;
        link->broken_ticks += is_tick && link->is_established && !is_connected;
        link->urgent |= is_tick && line_backlog(&link->line);
        at = &link->next;
    }
}

void links_serve(struct control *control, bool is_tick)
{
    const struct polls *polls = &control->polls;
    eventfd_t rings;
    if (polls_ready(polls, 0, 1))
        eventfd_read(control->bell, &rings);
    if (is_tick || polls_ready(polls, 1, control->tcp_door_polls))
        admit_callers(control, is_tick);
    registry_serve(&control->registry, polls);

    pthread_mutex_lock(&control->lock);
    for (struct link *link = control->links; link; link = link->next) {
        bool ready = link->poll_count && polls_ready(polls, link->place, link->poll_count);
        if (link->line.connection < 0) {
            if (ready || is_tick || !link->dial)
                link_dial(control, link);
        } else if (ready) {
            pthread_mutex_unlock(&control->lock);
            read_link(control, link);
            pthread_mutex_lock(&control->lock);
        }
    }
    sweep(control, is_tick);
    links_flush(control);
    pthread_mutex_unlock(&control->lock);
}

/* ---- Leaving ---- */

static bool awaits_running_peer(struct control *control)
{
    pthread_mutex_lock(&control->lock);
    const struct link *link = control->links;
    while (link && (link->is_refused || control_health(control, link->peer) != CONTROL_RUNNING))
        link = link->next;
    pthread_mutex_unlock(&control->lock);
    return link != NULL;
}

void links_close(struct control *control, const char *how)
{
    pthread_mutex_lock(&control->lock);
    control->goodbye = how;
    for (struct link *link = control->links; link; link = link->next)
        put_goodbye(control, link);
    links_flush(control);
    pthread_mutex_unlock(&control->lock);
    for (struct deadline soon = deadline_after(GOODBYE_WITHIN, NULL);
         !deadline_passed(soon) && awaits_running_peer(control);) {
        polls_clear(&control->polls);
        links_polls(control);
        polls_wait(&control->polls, deadline_slice(soon));
        links_serve(control, true);
    }
    pthread_mutex_lock(&control->lock);
    while (control->links) {
        struct link *link = control->links;
        control->links = link->next;
        free_link(link);
    }
    pthread_mutex_unlock(&control->lock);
    registry_close(&control->registry);
}
