/* The TCP connections of a control that spans hosts. Unless both ends have retired it, a link's end is news. */
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "control/state.h"

#define GOODBYE_WITHIN (250 * MILLISECOND)

/* Links that carry only mail are retired when they have been idle for this long, or are this many. */
enum { IDLE_TICKS = 20, MOST_MAIL_LINKS = 64 };

/* Most links are idle for hours, and firewalls forget such connections. */
static void keep_alive(int connection)
{
    setsockopt(connection, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(connection, IPPROTO_TCP, TCP_KEEPIDLE, &(int){120}, sizeof(int));
    setsockopt(connection, IPPROTO_TCP, TCP_KEEPINTVL, &(int){120}, sizeof(int));
}

static struct link *add_link(struct control *control, int peer, int connection)
{
    struct link *link = malloc(sizeof *link);
    if (!link)
        return NULL;
    *link = (struct link){control->links, peer, .line.connection = connection};
    control->links = link;
    if (!control->peers[peer].link)
        control->peers[peer].link = link;
    /* Whoever sees a link end must have heard of a failure before. */
    if (control->failure != TUTTI_OK)
        link_put(control, link,
                 (struct frame){FRAME_FAILED, (uint32_t)control->rank, control->failure, strlen(control->cause)},
                 control->cause, true);
    return link;
}

struct link *link_to(struct control *control, int peer)
{
    if (!control->peers[peer].link && add_link(control, peer, -1))
        eventfd_write(control->bell, 1);
    return control->peers[peer].link;
}

void link_put(struct control *control, struct link *link, struct frame frame, const void *body, bool urgent)
{
    if (!link->retiring && !line_put(&link->line, frame, body))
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
    for (const struct link *link = control->links; link; link = link->next)
        if (link->peer == peer && link->line.connection >= 0)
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
            if (link->line.connection >= 0 || link->redial == UINT64_MAX || control->peers[link->peer].parting)
                continue;
            rank_list_add(&awaited, link->peer);
            if (link->dial && !tcp_dial_has_reached(link->dial) && (!worst || link->failures > worst->failures))
                worst = link;
        }
        if (!awaited.count)
            break;
        if (worst && (worst->failures >= JOIN_MOST_DIALS || deadline_passed(deadline)))
            status = word_no_way(control, worst, deadline_passed(deadline) ? TUTTI_ERROR_TIMEOUT : TUTTI_ERROR_SYSTEM);
        else
            status = mail_wait(control, &awaited, deadline, &warned);
    }
    pthread_mutex_unlock(&control->lock);
    return status;
}

/* With the lock. */
static void step_dial(struct control *control, struct link *link)
{
    if (link->redial && clock_now() < link->redial)
        return;
    if (link->redial || !link->dial) {
        tcp_dial_end(link->dial);
        link->redial = 0;
        link->dial = tcp_dial_start(&control->roster->entries[link->peer].endpoint,
                                    tcp_key(join_door_secret(control->secret, link->peer), TICKET_LINK), TICKET_LINK,
                                    control->rank);
        if (!link->dial)
            return;
        tcp_dial_note(link->dial, &control->session, sizeof control->session);
    }
    enum sock_result result = tcp_dial_step(link->dial, &link->line.connection);
    if (result == SOCK_AGAIN)
        return;
    bool is_here = control->roster->entries[link->peer].machine == control->roster->entries[control->rank].machine;
    if (result == SOCK_OK) {
        keep_alive(link->line.connection);
        tcp_dial_end(link->dial);
        link->dial = NULL;
    } else if (result == SOCK_CLOSED && (is_here || !tcp_dial_stayed_home(link->dial))) {
        news_doubt(control, link->peer);
        link->redial = UINT64_MAX;
    } else {
        link->redial = clock_now() + (++link->failures < 10 ? link->failures : 10) * TICK;
    }
    pthread_cond_broadcast(&control->news);
}

static void admit(struct control *control, const struct tcp_caller *caller)
{
    if (caller->ticket != TICKET_LINK) {
        registry_admit(&control->registry, caller);
        return;
    }
    pthread_mutex_lock(&control->lock);
    struct link *link = NULL;
    /* An id may serve again, and its ranks may get the same ports. */
    if (caller->connection >= 0 && caller->sender >= 0 && caller->sender < control->size &&
        memcmp(caller->note, &control->session, sizeof control->session) == 0 &&
        !(link = add_link(control, caller->sender, caller->connection)))
        control->deaf_error = ENOMEM;
    if (link)
        link->accepted_unheard = true;
    else
        tcp_close(caller->connection);
    pthread_mutex_unlock(&control->lock);
}

/* ---- The thread's turn ---- */

void links_polls(struct control *control)
{
    struct pollfd some[TCP_DOOR_MAX_POLLS] = {{.fd = control->bell, .events = POLLIN}};
    polls_add(&control->polls, some, 1);
    /* With no descriptor for a caller, the listener would be ready all the time. The tick tries again. */
    control->tcp_door_polls = control->tcp_door_starved ? 0 : tcp_door_polls(control->tcp_door, some);
    polls_add(&control->polls, some, control->tcp_door_polls);
    pthread_mutex_lock(&control->lock);
    for (struct link *link = control->links; link; link = link->next) {
        link->polled_for_room = link->urgent;
        some[0] = (struct pollfd){.fd = link->line.connection, .events = link->urgent ? POLLIN | POLLOUT : POLLIN};
        link->poll_count = link->dial && !link->redial ? tcp_dial_polls(link->dial, some) : link->line.connection >= 0;
        link->place = polls_add(&control->polls, some, link->poll_count);
    }
    pthread_mutex_unlock(&control->lock);
    registry_polls(&control->registry, &control->polls);
}

static void read_link(struct control *control, struct link *link)
{
    size_t most = (size_t)control->size * CONTROL_MAX_MAIL;
    for (const struct frame *frame; (frame = line_next(&link->line, most));) {
        link->accepted_unheard = false;
        news_hear(control, link, frame);
    }
}

/* With the lock. */
static void note_end(struct control *control, const struct link *link)
{
    char how[HOW_BYTES], error[48];
    if (link->line.error == ENOMEM)
        control->deaf_error = ENOMEM;
    if (link->line.error) {
        snprintf(how, sizeof how, "lost its connection to rank %d (%.48s)", control->rank,
                 strerror_r(link->line.error, error, sizeof error));
        news_parting(control, link->peer, how, false);
    } else if (link->accepted_unheard) {
        news_doubt(control, link->peer);
    } else {
        news_parting(control, link->peer, news_word_death(control, link->peer, how), false);
    }
}

static void free_link(struct link *link)
{
    tcp_dial_end(link->dial);
    line_close(&link->line);
    free(link);
}

/* With the lock. */
static void sweep(struct control *control, bool is_tick)
{
    int mail_links = 0;
    for (struct link **at = &control->links; *at;) {
        struct link *link = *at;
        struct peer *peer = &control->peers[link->peer];
        bool is_spent = link->retired && !line_backlog(&link->line);
        if (link->line.ended && !link->retired)
            note_end(control, link);
        if (!link->line.ended && !peer->gone && !is_spent) {
            /* The newest come first in the list, and stay. */
            if (!link->gets_news && link->line.connection >= 0 &&
                ((link->idle_ticks += is_tick) >= IDLE_TICKS || ++mail_links > MOST_MAIL_LINKS))
                link_retire(control, link);
            link->urgent |= is_tick && line_backlog(&link->line);
            at = &link->next;
            continue;
        }
        *at = link->next;
        if (peer->link == link)
            peer->link = NULL;
        free_link(link);
        pthread_cond_broadcast(&control->news);
    }
}

void links_serve(struct control *control, bool is_tick)
{
    const struct polls *polls = &control->polls;
    eventfd_t rings;
    if (polls_ready(polls, 0, 1))
        eventfd_read(control->bell, &rings);
    if (is_tick || polls_ready(polls, 1, control->tcp_door_polls)) {
        struct tcp_caller caller;
        enum sock_result result = SOCK_OK;
        while ((result = tcp_door_next(control->tcp_door, &caller)) == SOCK_OK || result == SOCK_STRANGER)
            admit(control, &caller);
        control->tcp_door_starved = result == SOCK_ERROR;
    }
    registry_serve(&control->registry, polls);

    pthread_mutex_lock(&control->lock);
    for (struct link *link = control->links; link; link = link->next) {
        bool ready = link->poll_count && polls_ready(polls, link->place, link->poll_count);
        if (link->line.connection < 0) {
            if (ready || is_tick || !link->dial)
                step_dial(control, link);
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

/* False once the other end has closed too, and so has read everything. */
static bool see_off(struct line *line)
{
    if (line->connection < 0)
        return false;
    line_flush(line);
    if (!line_backlog(line))
        line_finish(line);
    while (line_next(line, SIZE_MAX / 2))
        continue;
    return !line->ended;
}

void links_close(struct control *control, const char *how)
{
    struct frame goodbye = {FRAME_GONE, (uint32_t)control->rank, true, strnlen(how, HOW_BYTES - 1)};
    for (struct link *link = control->links; link; link = link->next)
        link_put(control, link, goodbye, how, true);
    for (struct deadline soon = deadline_after(GOODBYE_WITHIN, NULL); !deadline_passed(soon);) {
        polls_clear(&control->polls);
        for (struct link *link = control->links; link; link = link->next) {
            if (!see_off(&link->line))
                line_close(&link->line);
            else if (control_health(control, link->peer) == CONTROL_RUNNING)
                polls_add(&control->polls, (struct pollfd[]){line_poll(&link->line)}, 1);
        }
        if (!control->polls.count)
            break;
        polls_wait(&control->polls, deadline_slice(soon));
    }
    while (control->links) {
        struct link *link = control->links;
        control->links = link->next;
        free_link(link);
    }
    registry_close(&control->registry);
}
