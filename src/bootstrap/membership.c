#include "bootstrap/membership.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

/* How long a rank's own messages may trail the gossip of its departure; the gossip of its failure the end of a watch;
 * and its goodbye, or the proof of its exit, the closing of its port. */
#define MESSAGES_TRAIL (300 * MILLISECOND)
#define FAILURE_TRAILS (100 * MILLISECOND)
#define PROOF_TRAILS (400 * MILLISECOND)

/* A pause must show sooner than the silence that it causes, and outlast the finding of the deaths within it. */
enum { TICKS_PER_PING = 3, PAUSE_AFTER_TICKS = 11, SILENT_AFTER_TICKS = 15, PAUSE_LASTS_TICKS = 20 };

/* A rank that finds more hosts than this silent in a row is itself the one that is cut off. */
enum { MOST_HOSTS_PASSED = 4 };

struct membership {
    struct session *session;
    struct local_peers *local;
    struct tcp_links *links;
    struct watches *watches;
    uint64_t ticks;
    uint64_t last_ran;    /* when the thread did, by a clock that counts pauses */
    int pause_ticks;      /* not 0: this process was paused lately */
    int pinged;           /* a rank, or -1 */
    int silent_ticks;     /* since that was last heard */
    int unsettled;        /* ranks with a time that is `due` */
    tutti_status failure; /* ours, once announced; it and the cause never change after that */
    char cause[STATUS_TEXT_BYTES];
    struct rank_state ranks[];
};

/* ---- Pauses ---- */

/* While only this process is stopped, its local listener may fill up and miss a peer's last words. A pause of the whole
 * host, which the clock may miss, stops those peers too. */
static void note_running(struct membership *membership)
{
    struct timespec time;
    clock_gettime(CLOCK_BOOTTIME, &time);
    const uint64_t now = (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
    if (membership->last_ran && now - membership->last_ran >= PAUSE_AFTER_TICKS * TICK)
        membership->pause_ticks = PAUSE_LASTS_TICKS;
    membership->last_ran = now;
}

static bool was_paused(struct membership *membership)
{
    note_running(membership);
    return membership->pause_ticks > 0;
}

struct membership *membership_create(struct session *session, struct local_peers *local, struct tcp_links *links,
                                     struct watches *watches)
{
    struct membership *membership = calloc(1, sizeof *membership + (size_t)session->size * sizeof *membership->ranks);
    if (!membership)
        return NULL;
    *membership = (struct membership){session, local, links, watches, .pinged = -1};
    session->ranks = membership->ranks;
    return membership;
}

void membership_destroy(struct membership *membership)
{
    for (int rank = 0; membership && rank < membership->session->size; rank++)
        free(membership->ranks[rank].cause);
    free(membership);
}

/* ---- Messages ---- */

static struct sock_message gone_message(int rank, const char *how, enum bootstrap_departure departure,
                                        bool may_continue)
{
    return (struct sock_message){MESSAGE_GONE, (uint32_t)rank, 2 * (uint64_t)departure + may_continue,
                                 strnlen(how, HOW_BYTES - 1)};
}

struct sock_message membership_goodbye(int rank, const char *how, bool may_continue)
{
    return gone_message(rank, how, BOOTSTRAP_LEFT, may_continue);
}

static struct sock_message failed_message(int rank, tutti_status status, const char *cause)
{
    return message_of_text(MESSAGE_FAILED, (uint32_t)rank, status, cause);
}

void membership_replay(const struct membership *membership, struct tcp_link *link)
{
    for (int rank = 0; rank < membership->session->size; rank++) {
        const struct rank_state *state = &membership->ranks[rank];
        if (state->cause)
            link_put(link, failed_message(rank, state->failure, state->cause), state->cause);
        if (state->departure != BOOTSTRAP_PRESENT) {
            link_put(link, gone_message(rank, state->how, state->departure, state->may_continue), state->how);
            continue;
        }
        if (state->may_continue)
            link_put(link, (struct sock_message){MESSAGE_SHRUNK, .number = (uint32_t)rank}, NULL);
        if (state->health)
            link_put(link, (struct sock_message){MESSAGE_HEALTH, (uint32_t)rank, state->health, 0}, NULL);
    }
}

/* ---- Health ---- */

static uint64_t next_health(uint64_t health, enum bootstrap_health state)
{
    return (health / HEALTHS + 1) * HEALTHS + state;
}

/* A rank that hears itself called silent says that it is not. */
static void note_health(struct membership *membership, int rank, uint64_t health)
{
    struct rank_state *state = &membership->ranks[rank];
    if (state->gone || health <= state->health || health % HEALTHS > BOOTSTRAP_UNREACHABLE)
        return;
    if (rank == membership->session->rank && health % HEALTHS != BOOTSTRAP_RUNNING)
        health = next_health(health, BOOTSTRAP_RUNNING);
    state->health = health;
    links_gossip(membership->links, (struct sock_message){MESSAGE_HEALTH, (uint32_t)rank, health, 0}, NULL, true);
}

static void note_silence(struct membership *membership, int rank, enum bootstrap_health health)
{
    note_health(membership, rank, next_health(membership->ranks[rank].health, health));
}

/* ---- The heartbeat, across hosts ----
 *
 * Each rank pings its first neighbour. If that one falls silent, its kernel tells the cases apart: that of a stopped
 * process still acknowledges. Silence is counted in ticks, which stand still while this process does. */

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

static void find_neighbours(struct membership *membership)
{
    for (int distance = 1; distance < membership->session->size; distance *= 2) {
        const int rank = find_neighbour(membership->session, distance);
        if (rank >= 0)
            links_subscribe(membership->links, rank);
        if (distance == 1 && rank != membership->pinged) {
            membership->pinged = rank;
            membership->silent_ticks = 0;
        }
    }
}

void membership_note_heard(struct membership *membership, int sender)
{
    if (sender == membership->pinged)
        membership->silent_ticks = 0;
}

static void report_silence(struct membership *membership)
{
    const struct session *session = membership->session;
    if (session_is_local(session, membership->pinged) || links_host_answers(membership->links, membership->pinged)) {
        note_silence(membership, membership->pinged, BOOTSTRAP_STOPPED);
        return;
    }
    for (int rank = 0; rank < session->size; rank++)
        if (session_host(session, rank) == session_host(session, membership->pinged))
            note_silence(membership, rank, BOOTSTRAP_UNREACHABLE);
}

static void send_heartbeat(struct membership *membership)
{
    find_neighbours(membership);
    const bool pings = membership->pinged >= 0 && links_exist(membership->links, membership->pinged);
    if (pings && ++membership->silent_ticks >= SILENT_AFTER_TICKS) {
        membership->silent_ticks = 0;
        report_silence(membership);
    } else if (pings && membership->silent_ticks % TICKS_PER_PING == 0) {
        links_signal(membership->links, membership->pinged, (struct sock_message){.kind = MESSAGE_PING});
    }
    links_flush(membership->links);
}

/* ---- Failures and shrinks ---- */

void membership_announce_failure(struct membership *membership, tutti_status status, const char *cause)
{
    const bool is_first = membership->failure == TUTTI_OK;
    if (is_first) {
        membership->failure = received_status(status);
        snprintf(membership->cause, sizeof membership->cause, "%s", cause);
    }
    const struct sock_message head = failed_message(membership->session->rank, membership->failure, membership->cause);
    if (is_first)
        links_announce(membership->links, head, membership->cause);
    local_peers_announce(membership->local, head, membership->cause);
}

static void note_failure(struct membership *membership, int rank, tutti_status status, const char *cause)
{
    struct session *session = membership->session;
    struct rank_state *state = &membership->ranks[rank];
    if (state->failure != TUTTI_OK || state->gone || rank == session->rank)
        return;
    state->failure = status;
    state->cause = strdup(cause);
    links_gossip(membership->links, failed_message(rank, status, cause), cause, true);
    pthread_mutex_unlock(&session->lock);
    if (session->events.failed)
        session->events.failed(session->events.user, rank, status, cause);
    pthread_mutex_lock(&session->lock);
}

static void note_shrink(struct membership *membership, int rank)
{
    if (!membership->ranks[rank].may_continue)
        links_gossip(membership->links, (struct sock_message){MESSAGE_SHRUNK, .number = (uint32_t)rank}, NULL, true);
    membership->ranks[rank].may_continue = true;
}

void membership_announce_shrink(struct membership *membership)
{
    watches_announce_may_continue(membership->watches);
    note_shrink(membership, membership->session->rank);
    links_flush(membership->links);
    local_peers_announce(membership->local,
                         (struct sock_message){MESSAGE_SHRUNK, .number = (uint32_t)membership->session->rank}, NULL);
}

/* ---- Departures ---- */

static void set_due(struct membership *membership, struct rank_state *state, uint64_t due)
{
    membership->unsettled += !!due - !!state->due;
    state->due = due;
}

static void note_departure(struct membership *membership, int rank, const char *how, enum bootstrap_departure departure,
                           bool may_continue)
{
    struct rank_state *state = &membership->ranks[rank];
    const bool said_goodbye = departure == BOOTSTRAP_LEFT, has_proof = session_has_proof(membership->session, rank);
    state->may_continue |= may_continue && (said_goodbye || !has_proof);
    /* Proof replaces a closed port at any time, and a goodbye replaces a death until that has been reported. */
    if (rank == membership->session->rank || departure == state->departure ||
        (has_proof && (state->gone || !said_goodbye)))
        return;
    state->departure = departure;
    snprintf(state->how, sizeof state->how, "%s", how);
    if (state->gone)
        pthread_cond_broadcast(&membership->session->changed);
    else
        set_due(membership, state, clock_now() + MESSAGES_TRAIL);
    /* At a job's end all say goodbye at once, and those travel better together. */
    links_gossip(membership->links, gone_message(rank, state->how, departure, state->may_continue), state->how,
                 !said_goodbye);
}

static void note_death(struct membership *membership, int rank, bool may_continue)
{
    const struct session *session = membership->session;
    char how[HOW_BYTES];
    snprintf(how, sizeof how, "exited or was killed (process %d%s%s)", session->roster->entries[rank].process.pid,
             session->spans_hosts ? " on " : "", session->spans_hosts ? session_host_name(session, rank) : "");
    note_departure(membership, rank, how, BOOTSTRAP_DIED, may_continue);
}

/* Without proof the rank is only a suspect, and departs unless proof comes first. */
void membership_note_refusal(struct membership *membership, int rank)
{
    struct rank_state *state = &membership->ranks[rank];
    if (state->exit_seen)
        note_death(membership, rank, false);
    else if (state->departure == BOOTSTRAP_PRESENT && !state->due)
        set_due(membership, state, clock_now() + PROOF_TRAILS);
}

/* A link that has been refused has been read to its end. Until then, the rank's last messages may be on the way. */
void membership_note_exit(struct membership *membership, int rank, bool may_continue)
{
    struct rank_state *state = &membership->ranks[rank];
    if (state->exit_seen || session_has_proof(membership->session, rank))
        return;
    state->exit_seen = true;
    if (may_continue)
        note_shrink(membership, rank);
    if (state->due || state->gone)
        note_death(membership, rank, false);
    else
        set_due(membership, state, clock_now() + FAILURE_TRAILS);
}

void membership_receive(struct membership *membership, const struct sock_message *message)
{
    if (message->number >= (uint32_t)membership->session->size)
        return;
    const int rank = (int)message->number;
    const uint64_t departure = message->value / 2;
    char text[STATUS_TEXT_BYTES];
    text_of_body(message, text);
    if (message->kind == MESSAGE_GONE && departure >= BOOTSTRAP_LEFT && departure <= BOOTSTRAP_DIED)
        note_departure(membership, rank, text, (enum bootstrap_departure)departure, message->value % 2);
    else if (message->kind == MESSAGE_SHRUNK)
        note_shrink(membership, rank);
    else if (message->kind == MESSAGE_FAILED)
        note_failure(membership, rank, received_status((uint32_t)message->value), text);
    else if (message->kind == MESSAGE_HEALTH)
        note_health(membership, rank, message->value);
}

/* Whether the rank has departed, and no more of its messages are awaited. */
static bool is_settled(struct membership *membership, int rank)
{
    const struct rank_state *state = &membership->ranks[rank];
    if (state->due && state->departure == BOOTSTRAP_PRESENT && clock_now() >= state->due) {
        char how[HOW_BYTES];
        snprintf(how, sizeof how, "has left or exited (its port on %s is closed or firewalled)",
                 session_host_name(membership->session, rank));
        if (state->exit_seen)
            note_death(membership, rank, false);
        else
            note_departure(membership, rank, how, BOOTSTRAP_PORT_CLOSED, false);
    }
    return state->due && state->departure != BOOTSTRAP_PRESENT &&
           (!links_are_open(membership->links, rank) || clock_now() >= state->due);
}

static void settle(struct membership *membership)
{
    struct session *session = membership->session;
    for (int rank = 0; rank < session->size && membership->unsettled; rank++) {
        if (!is_settled(membership, rank))
            continue;
        struct rank_state *state = &membership->ranks[rank];
        /* All that it sent is at our listener by now, and comes first. */
        if (session_is_local(session, rank))
            local_peers_drain(membership->local);
        state->gone = true;
        state->health = next_health(state->health, BOOTSTRAP_RUNNING);
        set_due(membership, state, 0);
        pthread_mutex_unlock(&session->lock);
        if (session->events.gone)
            session->events.gone(session->events.user, rank, state->how);
        pthread_cond_broadcast(&session->changed);
        pthread_mutex_lock(&session->lock);
    }
    links_flush(membership->links);
}

/* ---- The thread's turn ---- */

void membership_start(struct membership *membership)
{
    if (membership->session->spans_hosts)
        find_neighbours(membership);
    note_running(membership);
}

void membership_serve(struct membership *membership, bool is_tick)
{
    settle(membership);
    if (!is_tick)
        return;
    membership->ticks++;
    membership->pause_ticks -= membership->pause_ticks > 0;
    note_running(membership);
    for (int rank = 0; rank < membership->session->size; rank++) {
        if (!local_peers_has_ended(membership->local, rank, membership->ticks))
            continue;
        /* Its goodbye may be at our listener. */
        local_peers_drain(membership->local);
        note_death(membership, rank, was_paused(membership));
    }
    settle(membership);
    local_peers_retry(membership->local);
    if (membership->session->spans_hosts)
        send_heartbeat(membership);
}
