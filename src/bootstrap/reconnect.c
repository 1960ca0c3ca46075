/* The connections under a link. Each end keeps the frames that it has sent until they are acknowledged. When a
 * connection ends, the link is dialled again; both ends then repeat what they have kept, and skip what they have read.
 *
 * The end of a connection says nothing about the peer. Only a dial that is refused does.
 *
 * Either end may be the only one to see a reset, so either dials. The end that opened the link has priority. */
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>

#include "bootstrap/state.h"

enum { LONGEST_BACKOFF_TICKS = 10, STARVED_TICKS = 5 };

/* What a dial says of itself. */
struct link_note {
    uint64_t session, id;
    uint32_t from_opener, is_established;
};
_Static_assert(sizeof(struct link_note) <= TCP_NOTE_BYTES, "a dial cannot carry the note");

/* ---- Frames ---- */

/* A frame that is left out would shift the numbers of the rest, so the next connection starts over. */
static void break_connection(const struct link *link)
{
    shutdown(link->line.connection, SHUT_RDWR);
}

bool link_send(struct link *link, struct frame frame, const void *body)
{
    if (!line_put(&link->unacknowledged, frame, body))
        return false;
    link->sent++;
    if (link->line.connection >= 0 && !line_put(&link->line, frame, body))
        break_connection(link);
    return true;
}

const struct frame *link_receive(struct link *link, size_t most)
{
    for (const struct frame *frame; (frame = line_next(&link->line, most));) {
        if (frame->kind == FRAME_RESUME) {
            link->next_incoming = frame->value;
            link->was_heard = true;
        } else if (frame->kind == FRAME_ACK) {
            link->delivered = frame->value;
        } else if (frame->kind == FRAME_NO_LINK) {
            link->is_closed = true;
        } else if (frame->kind == FRAME_NO_SESSION) {
            link->met_stranger = true;
        } else if (link->next_incoming++ == link->received) {
            link->received++;
            return frame;
        }
    }
    return NULL;
}

void link_acknowledge(struct link *link, bool at_once)
{
    for (; link->released < link->delivered && link->released < link->sent; link->released++)
        line_drop_first(&link->unacknowledged);
    if (at_once && link->reported != link->received && link->line.connection >= 0 &&
        line_put(&link->line, (struct frame){.kind = FRAME_ACK, .value = link->received}, NULL)) {
        link->reported = link->received;
        link->urgent = true;
    }
}

/* ---- Connections ---- */

/* Most links are idle for hours, and firewalls forget such connections. */
static void keep_alive(int connection)
{
    setsockopt(connection, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(connection, IPPROTO_TCP, TCP_KEEPIDLE, &(int){120}, sizeof(int));
    setsockopt(connection, IPPROTO_TCP, TCP_KEEPINTVL, &(int){120}, sizeof(int));
}

static bool has_same_ip(const union address *one, const union address *other)
{
    struct endpoint both = {0};
    endpoint_add(&both, one);
    endpoint_add(&both, other);
    return both.count == 1;
}

/* Of a host's addresses, some may lead elsewhere or be filtered. One that has carried a connection does not. */
static void note_address(struct bootstrap *bootstrap, int peer, int connection)
{
    union address reached = {.v6 = {0}}, offered;
    if (getpeername(connection, &reached.any, &(socklen_t){sizeof reached}) != 0)
        return;
    for (int rank = 0; rank < bootstrap->size; rank++)
        for (int i = 0; bootstrap_host(bootstrap, rank) == bootstrap_host(bootstrap, peer) &&
                        endpoint_address(&bootstrap->roster->entries[rank].endpoint, i, &offered);
             i++)
            if (has_same_ip(&reached, &offered))
                bootstrap->peers[rank].known_address = i + 1;
}

static void attach(struct bootstrap *bootstrap, struct link *link, int connection)
{
    tcp_dial_end(link->dial);
    link->dial = NULL;
    line_close(&link->line);
    link->line = (struct line){.connection = connection};
    link->redial = link->reported = 0;
    link->shortage = 0;
    link->is_established = link->urgent = true;
    keep_alive(connection);
    note_address(bootstrap, link->peer, connection);
    if (!line_put(&link->line, (struct frame){.kind = FRAME_RESUME, .value = link->released}, NULL) ||
        !line_put_backlog(&link->line, &link->unacknowledged))
        break_connection(link);
    pthread_cond_broadcast(&bootstrap->news);
}

static void dial_later(struct link *link, int ticks)
{
    link->redial = clock_now() + (uint64_t)(ticks < LONGEST_BACKOFF_TICKS ? ticks : LONGEST_BACKOFF_TICKS) * TICK;
}

/* A rank that leaves says goodbye on its links, unless it never knew of this one, or had retired it. */
static void note_refusal(struct bootstrap *bootstrap, struct link *link)
{
    link->is_refused = true;
    link->redial = 0;
    if (is_local(bootstrap, link->peer))
        bootstrap->peers[link->peer].refused = true;
    else if (link->was_heard && !link->retired)
        news_death(bootstrap, link->peer);
    else
        news_doubt(bootstrap, link->peer);
}

void link_detach(struct bootstrap *bootstrap, struct link *link)
{
    line_close(&link->line);
    link->line.ended = false;
    if (link->met_stranger) {
        note_refusal(bootstrap, link);
    } else if (link->is_opener && !link->failures++) {
        link_dial(bootstrap, link);
    } else {
        dial_later(link, link->failures + !link->is_opener);
    }
}

/* ---- Dialling ---- */

/* Every other try keeps to the address that is known to work, where a refusal is proof without the other addresses. */
static struct tcp_dial *start_dial(const struct bootstrap *bootstrap, struct link *link)
{
    const struct endpoint *all = &bootstrap->roster->entries[link->peer].endpoint;
    const int known = bootstrap->peers[link->peer].known_address;
    struct endpoint one = {.port = all->port};
    union address address;
    link->dials_known_address = known && !link->dials_known_address && endpoint_address(all, known - 1, &address);
    if (link->dials_known_address)
        endpoint_add(&one, &address);
    struct tcp_dial *dial = tcp_dial_start(link->dials_known_address ? &one : all,
                                           tcp_key(join_door_secret(bootstrap->secret, link->peer), TICKET_LINK),
                                           TICKET_LINK, bootstrap->rank);
    const struct link_note note = {bootstrap->session, link->id, link->is_opener, link->is_established};
    if (dial)
        tcp_dial_note(dial, &note, sizeof note);
    return dial;
}

static bool proves_exit(const struct bootstrap *bootstrap, const struct link *link)
{
    const struct entry *entries = bootstrap->roster->entries;
    return tcp_dial_error(link->dial) == ECONNREFUSED &&
           (link->dials_known_address || entries[link->peer].machine == entries[bootstrap->rank].machine ||
            !tcp_dial_stayed_home(link->dial));
}

void link_dial(struct bootstrap *bootstrap, struct link *link)
{
    if (link->is_refused || (link->redial && clock_now() < link->redial))
        return;
    if (link->redial || !link->dial) {
        tcp_dial_end(link->dial);
        link->redial = 0;
        /* After a connection, the first try is at the known address. */
        link->dials_known_address &= link->dial != NULL;
        if (!(link->dial = start_dial(bootstrap, link)))
            return;
    }
    int connection = -1;
    const enum sock_result result = tcp_dial_step(link->dial, &connection);
    if (result == SOCK_AGAIN)
        return;
    if (result == SOCK_OK) {
        attach(bootstrap, link, connection);
    } else if (proves_exit(bootstrap, link)) {
        note_refusal(bootstrap, link);
    } else {
        const int error = tcp_dial_error(link->dial);
        link->shortage = error == ECONNREFUSED ? 0 : error;
        dial_later(link, ++link->failures);
    }
    pthread_cond_broadcast(&bootstrap->news);
}

int links_shortage(const struct bootstrap *bootstrap)
{
    for (const struct link *link = bootstrap->links; link; link = link->next)
        if (link->shortage && link->failures >= JOIN_MOST_DIALS)
            return link->shortage;
    return bootstrap->starved_ticks >= STARVED_TICKS ? bootstrap->tcp_door_error : 0;
}

/* ---- Accepting ---- */

static void turn_away(int connection, enum frame_kind why)
{
    struct line line = {.connection = connection};
    line_put(&line, (struct frame){.kind = why}, NULL);
    line_flush(&line);
    line_close(&line);
}

static struct link *find_link(const struct bootstrap *bootstrap, int peer, const struct link_note *note)
{
    struct link *link = bootstrap->links;
    while (link && (link->peer != peer || link->id != note->id || link->is_opener == (bool)note->from_opener))
        link = link->next;
    return link;
}

void links_accept(struct bootstrap *bootstrap, const struct tcp_caller *caller)
{
    struct link_note note;
    memcpy(&note, caller->note, sizeof note);
    if (caller->connection < 0)
        return;
    /* An id may serve again, and its ranks may get the same ports. */
    if (note.session != bootstrap->session || caller->sender < 0 || caller->sender >= bootstrap->size) {
        turn_away(caller->connection, FRAME_NO_SESSION);
        return;
    }
    struct link *link = find_link(bootstrap, caller->sender, &note);
    if (!link && note.is_established) {
        turn_away(caller->connection, FRAME_NO_LINK);
        return;
    }
    if (!link && !(link = link_add(bootstrap, caller->sender, note.id, false)))
        bootstrap->deaf_error = ENOMEM;
    if (!link || (link->is_opener && link_is_dialling(link)))
        tcp_close(caller->connection);
    else
        attach(bootstrap, link, caller->connection);
}
