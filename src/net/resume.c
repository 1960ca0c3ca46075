#include "net/resume.h"

#include <inttypes.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/log.h"
#include "sock/sock.h"

static void stop_transport(struct net_link *link)
{
    link->transport->ops->stop(link);
    memset(link->state, 0, link->transport->ops->link_bytes);
    link->started = false;
    link_retire_pieces(link);
    if (link->outgoing)
        return;
    link->numbered = link_count_retired(link);
    while (link->first)
        piece_drop_first(link->transport, &link->first);
}

void resume_detach(struct net_link *link)
{
    link->broken = true;
    if (link->socket >= 0)
        sock_reset_on_close(link->socket); /* an orderly close would end the link */
    link_close_socket(link);
    if (link->started && !link->transport->ops->outlasts_sockets)
        stop_transport(link);
    link->broken = link->awaits_greeting = link->keys.asking = false;
}

void resume_attach(struct net_link *link, int socket)
{
    if (!link->outgoing)
        resume_detach(link);
    link->socket = socket;
    link->readable = true;
    link->attached = clock_now();
    link->awaits_greeting = link->outgoing;
    link_watch(link, EPOLLIN);
    link_wake(link);
    if (link->outgoing)
        return;
    link->started = true;
    link_send_control(link, &(struct greeting){link_count_retired(link), ++link->epoch}, sizeof(struct greeting));
}

/* Queues again all that the receiver lacks. */
static bool rewind_to(struct net_link *link, uint64_t delivered)
{
    if (link->retained) {
        link->last_retained->next = link->first;
        link->last = link->first ? link->last : link->last_retained;
        link->first = link->retained;
        link->retained = NULL;
    }
    if (delivered > link->numbered)
        return link_fail(link, "it sent a garbled message");
    if (delivered < link_count_retired(link))
        return link_fail(link, "%s, and puts that were done are lost", link->cause);
    link->acked = delivered;
    link->unsent = NULL;
    for (struct net_piece *piece = link->first; piece; piece = piece->next) {
        atomic_store(&piece->finished, piece->number < delivered);
        piece->next_in_stream = NULL;
        piece->moved = 0;
        if (piece->number == delivered)
            link->unsent = piece;
    }
    return true;
}

/* Only the first, second, fourth and so on reach stderr unasked. */
static void warn(struct net_link *link)
{
    struct transport *transport = link->transport;
    const uint64_t count = ++transport->reconnections;
    log_write_warning(__FILE__, __LINE__, (count & (count - 1)) == 0,
                      "rank %d has connected again to rank %d over %s, and no data is lost (%" PRIu64 " so far): %s",
                      transport->options->rank, link->peer, transport->traits.name, count, link->cause);
    link->cause[0] = '\0';
}

bool resume_take_greeting(struct net_link *link)
{
    struct greeting greeting;
    if (!link_receive_whole(link, &greeting, sizeof greeting)) {
        if (link->hung_up && !link->broken)
            link_end(link, false);
        return false;
    }
    if (!link->started && !rewind_to(link, greeting.delivered))
        return false;
    link->fruitless = link->epoch && greeting.delivered == link->resumed_at ? link->fruitless + 1 : 0;
    link->resumed_at = greeting.delivered;
    link->epoch = greeting.epoch;
    link->awaits_greeting = false;
    link->started = true;
    link->error = 0;
    if (link->cause[0])
        warn(link);
    return true;
}
