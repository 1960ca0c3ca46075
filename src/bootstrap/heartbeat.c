#include "bootstrap/heartbeat.h"

#include <stdlib.h>

#include "bootstrap/protocol.h"

enum { TICKS_PER_PING = 3, SILENT_AFTER_TICKS = 15 };

/* A rank that finds more hosts than this silent in a row is itself the one that is cut off. */
enum { MOST_HOSTS_PASSED = 4 };

struct heartbeat {
    struct session *session;
    struct tcp_links *links;
    struct membership *membership;
    const bool *voted_out;
    int watched;      /* the rank that this one pings, or -1 */
    int silent_ticks; /* since that was last heard */
};

struct heartbeat *heartbeat_create(struct session *session, struct tcp_links *links, struct membership *membership,
                                   const bool *voted_out)
{
    struct heartbeat *heartbeat = malloc(sizeof *heartbeat);
    if (heartbeat)
        *heartbeat = (struct heartbeat){session, links, membership, voted_out, .watched = -1};
    return heartbeat;
}

void heartbeat_destroy(struct heartbeat *heartbeat)
{
    free(heartbeat);
}

/* The first rank that answers, from `distance` places after this one; or -1. */
static int find_neighbour(const struct session *session, int distance)
{
    int hosts_passed = 0, last_host = -1;
    for (; distance < session->size && hosts_passed <= MOST_HOSTS_PASSED; distance++) {
        const int rank = session_rank_at(session, distance);
        const uint64_t health = session->ranks[rank].health % HEALTHS;
        if (session_has_departed(session, rank) || session->ranks[rank].due)
            continue;
        if (health == BOOTSTRAP_RUNNING)
            return rank;
        hosts_passed += health == BOOTSTRAP_UNREACHABLE && session_host(session, rank) != last_host;
        last_host = session_host(session, rank);
    }
    return -1;
}

void heartbeat_find_neighbours(struct heartbeat *heartbeat)
{
    for (int distance = 1; distance < heartbeat->session->size; distance *= 2) {
        const int rank = find_neighbour(heartbeat->session, distance);
        if (rank >= 0)
            links_subscribe(heartbeat->links, rank);
        if (distance == 1 && rank != heartbeat->watched) {
            heartbeat->watched = rank;
            heartbeat->silent_ticks = 0;
        }
    }
}

void heartbeat_note(struct heartbeat *heartbeat, int sender)
{
    if (sender == heartbeat->watched)
        heartbeat->silent_ticks = 0;
}

static void report_silence(struct heartbeat *heartbeat)
{
    const struct session *session = heartbeat->session;
    if (session_is_local(session, heartbeat->watched) || links_host_answers(heartbeat->links, heartbeat->watched)) {
        membership_note_silence(heartbeat->membership, heartbeat->watched, BOOTSTRAP_STOPPED);
        return;
    }
    for (int rank = 0; rank < session->size; rank++)
        if (session_host(session, rank) == session_host(session, heartbeat->watched))
            membership_note_silence(heartbeat->membership, rank, BOOTSTRAP_UNREACHABLE);
}

static bool is_cut_off(const struct heartbeat *heartbeat, bool watches)
{
    if (watches && heartbeat->silent_ticks >= OUTAGE_AFTER_TICKS &&
        !links_host_answers(heartbeat->links, heartbeat->watched))
        return true;
    for (int rank = 0; rank < heartbeat->session->size; rank++)
        if (heartbeat->session->ranks[rank].health % HEALTHS == BOOTSTRAP_UNREACHABLE && !heartbeat->voted_out[rank])
            return true;
    return links_are_broken(heartbeat->links, OUTAGE_AFTER_TICKS, heartbeat->voted_out);
}

void heartbeat_tick(struct heartbeat *heartbeat)
{
    heartbeat_find_neighbours(heartbeat);
    const bool watches = heartbeat->watched >= 0 && links_exist(heartbeat->links, heartbeat->watched);
    if (is_cut_off(heartbeat, watches))
        membership_note_outage(heartbeat->membership);
    if (watches && ++heartbeat->silent_ticks >= SILENT_AFTER_TICKS) {
        heartbeat->silent_ticks = 0;
        report_silence(heartbeat);
    } else if (watches && heartbeat->silent_ticks % TICKS_PER_PING == 0) {
        links_signal(heartbeat->links, heartbeat->watched, (struct sock_message){.kind = MESSAGE_PING});
    }
    links_flush(heartbeat->links);
}
