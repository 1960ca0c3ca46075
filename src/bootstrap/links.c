/* The end of a connection says nothing about the peer, so a link is dialled again until that is refused. Either end may
 * be the only one to see a reset, so either dials. The end that opened the link has priority. */
#include "bootstrap/links.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "bootstrap/sequence.h"
#include "sock/dial.h"

/* Links that carry no gossip are retired when they have been idle for this long, or are this many. */
enum { IDLE_TICKS = 20, MOST_PLAIN_LINKS = 64 };

/* In bytes. A sender waits beyond the first, and a neighbour that reads nothing misses notices beyond the second. */
enum { MOST_QUEUED = 1 << 16, MOST_UNACKNOWLEDGED = 1 << 20 };

enum { LONGEST_BACKOFF_TICKS = 10, STARVED_TICKS = 5, UNACKNOWLEDGED_MILLISECONDS = 1000 };

/* What a dial says of itself. */
struct link_note {
    uint64_t session, id;
    uint32_t from_opener, is_established;
};
_Static_assert(sizeof(struct link_note) <= HANDSHAKE_NOTE_BYTES, "a dial cannot carry the note");

/* Only the thread reads from a link, steps its dial and frees it. */
struct tcp_link {
    struct tcp_link *next;
    struct tcp_links *links;
    int peer;
    uint64_t id; /* among those of the rank that opened it */
    bool is_opener;
    struct link_sequence sequence;

    struct tcp_dial *dial; /* the latest, while there is no connection */
    uint64_t redial;       /* when, if that one has failed; or 0 */
    bool dials_known_address;
    int failures;
    int shortage;        /* errno, if the latest dial found no descriptor */
    bool is_established; /* it has had a connection */
    bool is_refused;     /* the peer's port is closed, or another's now */
    bool met_stranger;   /* another communicator's rank has that port */

    int place, poll_count; /* among the thread's polls */
    bool polled_for_room;
    bool is_neighbour;
    bool urgent;            /* its backlog must not wait for the tick */
    int idle_ticks;         /* since its last message for a caller */
    bool retiring, retired; /* we will write no more; nor will the other end */
    bool is_closed;         /* the other end has said goodbye on it, or has freed it */
};

struct link_peer {
    struct tcp_link *link; /* the one that our messages take, or NULL */
    int known_address;     /* 1 + the index of one at which its host has been reached, or 0 */
};

struct tcp_links {
    struct session *session;
    struct links_handler handler;
    int wake_fd;            /* an eventfd for the thread, or -1 */
    int place, poll_count;  /* of that and the listener, among the thread's polls */
    struct tcp_link *first; /* the newest */
    uint64_t opened;
    int accept_error, starved_ticks; /* errno while nothing can be accepted; and for how long a caller has waited */
    struct sock_message failure_head, goodbye_head;
    const void *failure, *goodbye; /* their bodies, or NULL */
    struct link_peer peers[];
};

/* ---- The set ---- */

struct tcp_links *links_create(struct session *session, struct links_handler handler)
{
    struct tcp_links *links = calloc(1, sizeof *links + (size_t)session->size * sizeof *links->peers);
    if (links)
        *links = (struct tcp_links){session, handler, .wake_fd = -1};
    return links;
}

bool links_start(struct tcp_links *links)
{
    return (links->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0;
}

static struct tcp_link *add_link(struct tcp_links *links, int peer, uint64_t id, bool is_opener)
{
    struct tcp_link *link = malloc(sizeof *link);
    if (!link)
        return NULL;
    *link = (struct tcp_link){.next = links->first, .links = links, .peer = peer, .id = id, .is_opener = is_opener};
    link->sequence = SEQUENCE_INIT;
    links->first = link;
    if (!links->peers[peer].link)
        links->peers[peer].link = link;
    /* Whoever sees a link end must have heard of a failure before. */
    if (links->failure)
        link_put(link, links->failure_head, links->failure);
    if (links->goodbye)
        link_put(link, links->goodbye_head, links->goodbye);
    return link;
}

/* It may have only begun to connect. NULL if there is no memory. */
static struct tcp_link *link_to(struct tcp_links *links, int peer)
{
    if (!links->peers[peer].link && add_link(links, peer, ++links->opened, true))
        eventfd_write(links->wake_fd, 1);
    return links->peers[peer].link;
}

static void remove_link(struct tcp_links *links, struct tcp_link **at)
{
    struct tcp_link *link = *at;
    *at = link->next;
    if (links->peers[link->peer].link == link)
        links->peers[link->peer].link = NULL;
    tcp_dial_end(link->dial);
    sequence_free(&link->sequence);
    free(link);
}

void links_destroy(struct tcp_links *links)
{
    if (!links)
        return;
    while (links->first)
        remove_link(links, &links->first);
    if (links->wake_fd >= 0)
        close(links->wake_fd);
    free(links);
}

static bool is_connected(const struct tcp_link *link)
{
    return link->sequence.connection.fd >= 0;
}

static bool is_dialling(const struct tcp_link *link)
{
    return link->dial && !link->redial && !link->is_refused;
}

static size_t backlog(const struct tcp_link *link)
{
    return connection_backlog(&link->sequence.connection);
}

/* ---- Sending ---- */

static void put(struct tcp_link *link, struct sock_message head, const void *body, bool urgent)
{
    if (!link->retiring && !sequence_send(&link->sequence, head, body))
        link->links->session->dropped_message = true;
    link->urgent |= urgent;
}

void link_put(struct tcp_link *link, struct sock_message head, const void *body)
{
    put(link, head, body, true);
}

/* Messages for that rank wait until the link has ended, and then take a new one. */
static void retire(struct tcp_link *link)
{
    link_put(link, (struct sock_message){.kind = MESSAGE_RETIRE}, NULL);
    link->retiring = true;
}

void links_flush(struct tcp_links *links)
{
    bool left = false;
    for (struct tcp_link *link = links->first; link; link = link->next) {
        if (!link->urgent || !is_connected(link))
            continue;
        connection_flush(&link->sequence.connection);
        link->urgent = backlog(link) > 0;
        /* The thread must begin to poll for room. */
        left |= link->urgent && !link->polled_for_room;
    }
    if (left)
        eventfd_write(links->wake_fd, 1);
}

bool links_send(struct tcp_links *links, int peer, struct sock_message head, const void *body)
{
    struct tcp_link *link = link_to(links, peer);
    if (!link || !sequence_send(&link->sequence, head, body))
        return false;
    link->urgent = true;
    link->idle_ticks = 0;
    links_flush(links);
    return true;
}

enum sock_result links_try_send(struct tcp_links *links, int peer, bool may_open, struct sock_message head,
                                const void *body)
{
    const struct tcp_link *link = may_open ? link_to(links, peer) : links->peers[peer].link;
    if (!link)
        return may_open ? SOCK_ERROR : SOCK_AGAIN;
    if (!is_connected(link) || link->retiring || backlog(link) >= MOST_QUEUED)
        return SOCK_AGAIN;
    return links_send(links, peer, head, body) ? SOCK_OK : SOCK_ERROR;
}

void links_signal(struct tcp_links *links, int peer, struct sock_message head)
{
    if (links->peers[peer].link)
        link_put(links->peers[peer].link, head, NULL);
}

void links_gossip(struct tcp_links *links, struct sock_message head, const void *body, bool urgent)
{
    for (struct tcp_link *link = links->first; link; link = link->next)
        if (link->is_neighbour &&
            (head.kind != MESSAGE_NOTICE || connection_backlog(&link->sequence.unacknowledged) < MOST_UNACKNOWLEDGED))
            put(link, head, body, urgent);
}

static void subscribe(struct tcp_link *link)
{
    if (!link || link->is_neighbour || link->retiring)
        return;
    link->is_neighbour = true;
    link_put(link, (struct sock_message){.kind = MESSAGE_SUBSCRIBE}, NULL);
    link->links->handler.subscribed(link->links->handler.user, link);
}

void links_subscribe(struct tcp_links *links, int peer)
{
    subscribe(link_to(links, peer));
}

void links_announce(struct tcp_links *links, struct sock_message head, const void *body)
{
    const bool is_goodbye = head.kind == MESSAGE_GONE;
    *(is_goodbye ? &links->goodbye_head : &links->failure_head) = head;
    *(is_goodbye ? &links->goodbye : &links->failure) = body;
    for (struct tcp_link *link = links->first; link; link = link->next)
        link_put(link, head, body);
    links_flush(links);
}

/* ---- Their state ---- */

bool links_are_done(const struct tcp_links *links)
{
    for (const struct tcp_link *link = links->first; link; link = link->next)
        if (!link->is_refused && session_health(links->session, link->peer) == BOOTSTRAP_RUNNING)
            return false;
    return true;
}

bool links_are_open(const struct tcp_links *links, int peer)
{
    /* A rank that leaves goes on for a moment to repair its links. */
    const bool has_left = links->session->ranks[peer].departure == BOOTSTRAP_LEFT;
    for (const struct tcp_link *link = links->first; link; link = link->next)
        if (link->peer == peer && (is_connected(link) || (has_left && link->is_established && !link->is_refused)))
            return true;
    return false;
}

bool links_exist(const struct tcp_links *links, int peer)
{
    return links->peers[peer].link != NULL;
}

bool links_host_answers(const struct tcp_links *links, int peer)
{
    const struct tcp_link *link = links->peers[peer].link;
    if (!is_connected(link))
        return link->dial && tcp_dial_has_reached(link->dial);
    struct tcp_info info = {0};
    getsockopt(link->sequence.connection.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_last_ack_recv < UNACKNOWLEDGED_MILLISECONDS;
}

int links_shortage(const struct tcp_links *links)
{
    for (const struct tcp_link *link = links->first; link; link = link->next)
        if (link->shortage && link->failures >= MOST_DIALS)
            return link->shortage;
    return links->starved_ticks >= STARVED_TICKS ? links->accept_error : 0;
}

tutti_status links_check_connected(const struct tcp_links *links, struct deadline deadline, struct rank_list *awaited)
{
    const struct session *session = links->session;
    const struct tcp_link *worst = NULL;
    *awaited = (struct rank_list){0};
    for (const struct tcp_link *link = links->first; link; link = link->next) {
        if (link->is_established || link->is_refused || session_has_departed(session, link->peer))
            continue;
        rank_list_add(awaited, link->peer);
        if (link->dial && !tcp_dial_has_reached(link->dial) && (!worst || link->failures > worst->failures))
            worst = link;
    }
    if (!worst || links_shortage(links) || (worst->failures < MOST_DIALS && !deadline_passed(deadline)))
        return TUTTI_OK;
    char tried[TCP_TRIED_BYTES];
    return fail(deadline_passed(deadline) ? TUTTI_ERROR_TIMEOUT : TUTTI_ERROR_SYSTEM,
                "rank %d cannot reach rank %d on %s: it tried %s; see NCCL_SOCKET_IFNAME and TUTTI_PORT_RANGE",
                session->rank, worst->peer, session_host_name(session, worst->peer),
                tcp_dial_tried(worst->dial, tried));
}

/* ---- Connections ---- */

/* Of a host's addresses, some may lead elsewhere or be filtered. One that has carried a connection does not. */
static void note_address(struct tcp_links *links, int peer, int fd)
{
    const struct session *session = links->session;
    union address reached = {.v6 = {0}}, offered;
    if (getpeername(fd, &reached.any, &(socklen_t){sizeof reached}) != 0)
        return;
    for (int rank = 0; rank < session->size; rank++)
        for (int i = 0; session_host(session, rank) == session_host(session, peer) &&
                        endpoint_address(&session->roster->entries[rank].endpoint, i, &offered);
             i++)
            if (address_has_same_ip(&reached, &offered))
                links->peers[rank].known_address = i + 1;
}

static void attach(struct tcp_link *link, int fd)
{
    tcp_dial_end(link->dial);
    link->dial = NULL;
    link->redial = 0;
    link->shortage = 0;
    link->is_established = link->urgent = true;
    sock_keep_alive(fd);
    note_address(link->links, link->peer, fd);
    sequence_attach(&link->sequence, fd);
    pthread_cond_broadcast(&link->links->session->changed);
}

static void dial_later(struct tcp_link *link, int ticks)
{
    link->redial = clock_now() + (uint64_t)(ticks < LONGEST_BACKOFF_TICKS ? ticks : LONGEST_BACKOFF_TICKS) * TICK;
}

static void note_refusal(struct tcp_link *link)
{
    link->is_refused = true;
    link->redial = 0;
    link->links->handler.refused(link->links->handler.user, link->peer);
}

/* Every other try keeps to the address that is known to work, where a refusal counts without the other addresses. */
static struct tcp_dial *start_dial(struct tcp_link *link)
{
    const struct session *session = link->links->session;
    const struct endpoint *all = &session->roster->entries[link->peer].endpoint;
    const int known = link->links->peers[link->peer].known_address;
    struct endpoint one = {.port = all->port};
    union address address;
    link->dials_known_address = known && !link->dials_known_address && endpoint_address(all, known - 1, &address);
    if (link->dials_known_address)
        endpoint_add(&one, &address);
    const struct link_note note = {session->roster->session, link->id, link->is_opener, link->is_established};
    return session_dial(session, link->peer, link->dials_known_address ? &one : all, TICKET_LINK, &note, sizeof note);
}

static bool was_refused(const struct tcp_link *link)
{
    const struct session *session = link->links->session;
    const struct roster_entry *entries = session->roster->entries;
    return tcp_dial_error(link->dial) == ECONNREFUSED &&
           (link->dials_known_address || entries[link->peer].machine == entries[session->rank].machine ||
            !tcp_dial_tried_only_self(link->dial));
}

/* Takes a step towards a new connection. */
static void dial(struct tcp_link *link)
{
    if (link->is_refused || (link->redial && clock_now() < link->redial))
        return;
    if (link->redial || !link->dial) {
        tcp_dial_end(link->dial);
        link->redial = 0;
        /* After a connection, the first try is at the known address. */
        link->dials_known_address &= link->dial != NULL;
        if (!(link->dial = start_dial(link)))
            return;
    }
    int fd = -1;
    const enum sock_result result = tcp_dial_step(link->dial, &fd);
    if (result == SOCK_AGAIN)
        return;
    if (result == SOCK_OK) {
        attach(link, fd);
    } else if (was_refused(link)) {
        note_refusal(link);
    } else {
        const int error = tcp_dial_error(link->dial);
        link->shortage = error == ECONNREFUSED ? 0 : error;
        dial_later(link, ++link->failures);
    }
    pthread_cond_broadcast(&link->links->session->changed);
}

static void detach(struct tcp_link *link)
{
    sequence_detach(&link->sequence);
    if (link->met_stranger)
        note_refusal(link);
    else if (link->is_opener && !link->failures++)
        dial(link);
    else
        dial_later(link, link->failures + !link->is_opener);
}

static void reject(int fd, enum message_kind why)
{
    struct connection connection = {.fd = fd};
    connection_put(&connection, (struct sock_message){.kind = why}, NULL);
    connection_flush(&connection);
    connection_close(&connection);
}

/* Takes over the caller's connection. */
static void accept_link(struct tcp_links *links, const struct accepted *caller)
{
    struct link_note note;
    memcpy(&note, caller->note, sizeof note);
    /* An id may serve again, and its ranks may get the same ports. */
    if (note.session != links->session->roster->session || caller->sender < 0 ||
        caller->sender >= links->session->size) {
        reject(caller->connection, MESSAGE_NO_SESSION);
        return;
    }
    struct tcp_link *link = links->first;
    while (link && (link->peer != caller->sender || link->id != note.id || link->is_opener == (bool)note.from_opener))
        link = link->next;
    if (!link && note.is_established) {
        reject(caller->connection, MESSAGE_NO_LINK);
        return;
    }
    if (!link && !(link = add_link(links, caller->sender, note.id, false)))
        links->session->dropped_message = true;
    if (!link || (link->is_opener && is_dialling(link)))
        sock_close(caller->connection);
    else
        attach(link, caller->connection);
}

/* ---- The thread's turn ---- */

void links_polls(struct tcp_links *links, struct poll_set *polls)
{
    struct pollfd some[1 + LISTENER_MAX_POLLS] = {{.fd = links->wake_fd, .events = POLLIN}};
    /* With no descriptor for a caller, the listener would be ready all the time. The tick tries again. */
    links->poll_count = 1 + (links->accept_error ? 0 : listener_polls(links->session->tcp_listener, some + 1));
    links->place = poll_set_add(polls, some, links->poll_count);
    pthread_mutex_lock(&links->session->lock);
    for (struct tcp_link *link = links->first; link; link = link->next) {
        link->polled_for_room = link->urgent;
        some[0] =
            (struct pollfd){.fd = link->sequence.connection.fd, .events = link->urgent ? POLLIN | POLLOUT : POLLIN};
        link->poll_count = is_dialling(link) ? tcp_dial_polls(link->dial, some) : is_connected(link);
        link->place = poll_set_add(polls, some, link->poll_count);
    }
    pthread_mutex_unlock(&links->session->lock);
}

/* Without the lock. */
static void accept_all(struct tcp_links *links, bool is_tick)
{
    struct accepted caller;
    enum sock_result result = SOCK_OK;
    while ((result = listener_accept(links->session->tcp_listener, &caller)) == SOCK_OK || result == SOCK_STRANGER) {
        pthread_mutex_lock(&links->session->lock);
        if (caller.ticket != TICKET_LINK)
            links->handler.admit(links->handler.user, &caller);
        else if (result == SOCK_OK)
            accept_link(links, &caller);
        pthread_mutex_unlock(&links->session->lock);
    }
    const int error = result == SOCK_ERROR ? errno : 0;
    pthread_mutex_lock(&links->session->lock);
    links->accept_error = error;
    links->starved_ticks = error ? links->starved_ticks + is_tick : 0;
    pthread_mutex_unlock(&links->session->lock);
}

static void handle(struct tcp_link *link, const struct sock_message *message)
{
    struct tcp_links *links = link->links;
    link->met_stranger |= message->kind == MESSAGE_NO_SESSION;
    link->is_closed |=
        message->kind == MESSAGE_NO_LINK || (message->kind == MESSAGE_GONE && message->number == (uint32_t)link->peer);
    link->retired |= message->kind == MESSAGE_RETIRE;
    if (links->goodbye || message->kind == MESSAGE_NO_SESSION || message->kind == MESSAGE_NO_LINK)
        return;
    if (message->kind <= MESSAGE_AGREE)
        link->idle_ticks = 0;
    else if (message->kind == MESSAGE_SUBSCRIBE)
        subscribe(link);
    else if (message->kind == MESSAGE_RETIRE)
        retire(link);
    else if (message->kind == MESSAGE_PING)
        link_put(link, (struct sock_message){.kind = MESSAGE_PONG}, NULL);
    links->handler.received(links->handler.user, link->peer, message);
}

/* It drops the lock while it reads. */
static void read_link(struct tcp_link *link)
{
    struct session *session = link->links->session;
    for (;;) {
        pthread_mutex_unlock(&session->lock);
        const struct sock_message *message =
            sequence_receive(&link->sequence, (size_t)session->size * BOOTSTRAP_MAX_BYTES);
        pthread_mutex_lock(&session->lock);
        if (!message)
            return;
        handle(link, message);
    }
}

static bool is_spent(const struct tcp_links *links, const struct tcp_link *link)
{
    const bool all_arrived = link->sequence.released == link->sequence.sent;
    return link->is_closed || links->session->ranks[link->peer].gone || (link->retired && all_arrived) ||
           (links->goodbye && (all_arrived || link->is_refused));
}

static void sweep(struct tcp_links *links, bool is_tick)
{
    int plain_links = 0;
    for (struct tcp_link **at = &links->first; *at;) {
        struct tcp_link *link = *at;
        link->urgent |=
            sequence_acknowledge(&link->sequence, is_tick || link->retired || link->is_closed || links->goodbye);
        if (is_spent(links, link)) {
            connection_flush(&link->sequence.connection);
            remove_link(links, at);
            pthread_cond_broadcast(&links->session->changed);
            continue;
        }
        if (link->sequence.connection.ended)
            detach(link);
        /* The newest come first in the list, and stay. */
        if (!link->is_neighbour && is_connected(link) && !links->goodbye &&
            ((link->idle_ticks += is_tick) >= IDLE_TICKS || ++plain_links > MOST_PLAIN_LINKS))
            retire(link);
        if (is_tick && is_connected(link))
            link->failures = 0;
        link->urgent |= is_tick && backlog(link);
        at = &link->next;
    }
}

void links_serve(struct tcp_links *links, const struct poll_set *polls, bool is_tick)
{
    if (poll_set_ready(polls, links->place, 1))
        eventfd_read(links->wake_fd, &(eventfd_t){0});
    if (is_tick || poll_set_ready(polls, links->place + 1, links->poll_count - 1))
        accept_all(links, is_tick);
    pthread_mutex_lock(&links->session->lock);
    for (struct tcp_link *link = links->first; link; link = link->next) {
        const bool ready = link->poll_count && poll_set_ready(polls, link->place, link->poll_count);
        if (!is_connected(link) && (ready || is_tick || !link->dial))
            dial(link);
        else if (ready)
            read_link(link);
    }
    sweep(links, is_tick);
    links_flush(links);
    pthread_mutex_unlock(&links->session->lock);
}
