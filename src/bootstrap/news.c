/* What a rank knows of the others: who has failed, who is gone, and who does not answer.
 *
 * Across hosts, whoever learns something tells all its neighbours, so news takes a logarithmic number of hops and needs
 * no particular rank. A neighbour that is gone or silent is replaced by the next rank, which is told all that is known.
 *
 * Each rank pings its first neighbour, its ward. If that one falls silent, its kernel tells the cases apart: that of a
 * stopped process still acknowledges. A rank that hears itself called silent says that it is not.
 *
 * A rank that is paused or cut off has an outage, in which the others may carry on without it, finish and exit. So a
 * death that it finds during an outage, or just after one, is passed on as that of a rank that may have continued. */
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "bootstrap/state.h"

/* How long a rank's own letters may trail the news that it is gone, and its goodbye the sight of its shut door. */
#define LETTERS_TRAIL (300 * MILLISECOND)
#define GOODBYE_TRAILS (200 * MILLISECOND)

enum { TICKS_PER_PING = 3, SILENT_AFTER_TICKS = 15, UNACKNOWLEDGED_MILLISECONDS = 1000 };

/* An outage must show sooner than the silence that it causes, and outlast the finding of the deaths within it. */
enum { OUTAGE_AFTER_TICKS = 11, OUTAGE_LASTS_TICKS = 20 };

/* A rank that finds more hosts than this silent in a row is itself the one that is cut off. */
enum { MOST_HOSTS_PASSED = 4 };

/* A neighbour that reads nothing misses the notices beyond this. */
enum { MOST_BACKLOG = 1 << 20 };

void news_publish(struct bootstrap *bootstrap, struct frame frame, const void *body, bool urgent)
{
    for (struct link *link = bootstrap->links; link; link = link->next)
        if (link->gets_news && (frame.kind != FRAME_NOTICE || line_backlog(&link->unacknowledged) < MOST_BACKLOG))
            link_put(bootstrap, link, frame, body, urgent);
}

static uint64_t next_health(uint64_t health, enum bootstrap_health state)
{
    return (health / HEALTHS + 1) * HEALTHS + state;
}

struct frame news_gone_frame(int rank, const char *how, enum bootstrap_departure departure, bool may_continue)
{
    return (struct frame){FRAME_GONE, (uint32_t)rank, 2 * (uint64_t)departure + may_continue,
                          strnlen(how, HOW_BYTES - 1)};
}

static struct frame gone_frame(const struct peer *peer, int rank)
{
    return news_gone_frame(rank, peer->how, peer->departure, peer->may_continue);
}

static struct frame successor_frame(int rank)
{
    return (struct frame){.kind = FRAME_SUCCESSOR, .number = (uint32_t)rank};
}

static struct frame failed_frame(const struct peer *peer, int rank)
{
    return (struct frame){FRAME_FAILED, (uint32_t)rank, peer->failure, strlen(peer->cause)};
}

static struct frame doom_frame(const struct doom *doom)
{
    return (struct frame){FRAME_DOOM, doom->status, doom->round, strlen(doom->cause)};
}

static struct frame notice_frame(uint64_t key)
{
    return (struct frame){FRAME_NOTICE, 0, key, BOOTSTRAP_NOTICE_BYTES};
}

void news_subscribe(struct bootstrap *bootstrap, struct link *link)
{
    if (link->gets_news || link->retiring)
        return;
    link->gets_news = true;
    link_put(bootstrap, link, (struct frame){.kind = FRAME_NEIGHBOUR}, NULL, true);
    for (int rank = 0; rank < bootstrap->size; rank++) {
        const struct peer *peer = &bootstrap->peers[rank];
        if (peer->cause)
            link_put(bootstrap, link, failed_frame(peer, rank), peer->cause, true);
        ballot_repeat(bootstrap, rank, link);
        if (peer->may_continue && !peer->parting)
            link_put(bootstrap, link, successor_frame(rank), NULL, true);
        if (peer->parting)
            link_put(bootstrap, link, gone_frame(peer, rank), peer->how, true);
        else if (peer->health)
            link_put(bootstrap, link, (struct frame){FRAME_HEALTH, (uint32_t)rank, peer->health, 0}, NULL, true);
    }
    for (const struct doom *doom = bootstrap->dooms; doom < bootstrap->dooms + DOOMS_KEPT; doom++)
        if (doom->round)
            link_put(bootstrap, link, doom_frame(doom), doom->cause, true);
    for (uint64_t i = bootstrap->keys_heard > NOTICES_KEPT ? bootstrap->keys_heard - NOTICES_KEPT : 0;
         i < bootstrap->keys_heard; i++) {
        const struct notice *notice = &bootstrap->notices[i % NOTICES_KEPT];
        link_put(bootstrap, link, notice_frame(notice->key), notice->body, true);
    }
}

/* ---- Who is gone ---- */

void news_note_running(struct bootstrap *bootstrap)
{
    struct timespec time;
    clock_gettime(CLOCK_BOOTTIME, &time);
    const uint64_t now = (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
    if (bootstrap->last_ran && now - bootstrap->last_ran >= OUTAGE_AFTER_TICKS * TICK)
        bootstrap->outage_ticks = OUTAGE_LASTS_TICKS;
    bootstrap->last_ran = now;
}

static bool had_outage(struct bootstrap *bootstrap)
{
    news_note_running(bootstrap);
    return bootstrap->outage_ticks > 0;
}

static void set_due(struct bootstrap *bootstrap, struct peer *peer, uint64_t due)
{
    bootstrap->undecided += !!due - !!peer->due;
    peer->due = due;
}

void news_doubt(struct bootstrap *bootstrap, int rank)
{
    struct peer *peer = &bootstrap->peers[rank];
    /* Of a rank on this host, its own door will tell. */
    if (!peer->parting && !peer->due && !is_local(bootstrap, rank))
        set_due(bootstrap, peer, clock_now() + GOODBYE_TRAILS);
}

void news_successor(struct bootstrap *bootstrap, int rank)
{
    if (!bootstrap->peers[rank].may_continue)
        news_publish(bootstrap, successor_frame(rank), NULL, true);
    bootstrap->peers[rank].may_continue = true;
}

void news_parting(struct bootstrap *bootstrap, int rank, const char *how, enum bootstrap_departure departure,
                  bool may_continue)
{
    struct peer *peer = &bootstrap->peers[rank];
    const bool said_goodbye = departure == BOOTSTRAP_LEFT;
    peer->may_continue |= may_continue && (said_goodbye || !peer->parting);
    if (rank == bootstrap->rank || peer->gone ||
        (peer->parting && (peer->departure == BOOTSTRAP_LEFT || !said_goodbye)))
        return;
    /* Each death that was missed leads to the next, as the neighbours are replaced. */
    if (may_continue && !said_goodbye)
        bootstrap->outage_ticks = OUTAGE_LASTS_TICKS;
    peer->parting = true;
    peer->departure = departure;
    snprintf(peer->how, sizeof peer->how, "%s", how);
    set_due(bootstrap, peer, clock_now() + LETTERS_TRAIL);
    /* At a job's end all say goodbye at once, and those travel better together. */
    news_publish(bootstrap, gone_frame(peer, rank), peer->how, !said_goodbye);
}

void news_death(struct bootstrap *bootstrap, int rank)
{
    char how[HOW_BYTES];
    const bool remote = bootstrap->tcp_door;
    snprintf(how, sizeof how, "exited or was killed (process %d%s%s)", bootstrap->roster->entries[rank].process.pid,
             remote ? " on " : "", remote ? bootstrap_host_name(bootstrap, rank) : "");
    news_parting(bootstrap, rank, how, BOOTSTRAP_DIED, had_outage(bootstrap));
}

/* Whether the rank's parting is over. */
static bool is_decided(struct bootstrap *bootstrap, int rank)
{
    struct peer *peer = &bootstrap->peers[rank];
    char how[HOW_BYTES];
    if (peer->due && !peer->parting && clock_now() >= peer->due) {
        snprintf(how, sizeof how, "has left or exited (its port on %s is closed)",
                 bootstrap_host_name(bootstrap, rank));
        news_parting(bootstrap, rank, how, BOOTSTRAP_PORT_CLOSED, had_outage(bootstrap));
    }
    return peer->due && peer->parting && (!links_are_open(bootstrap, rank) || clock_now() >= peer->due);
}

void news_settle(struct bootstrap *bootstrap)
{
    pthread_mutex_lock(&bootstrap->lock);
    for (int rank = 0; rank < bootstrap->size && bootstrap->undecided; rank++) {
        if (!is_decided(bootstrap, rank))
            continue;
        struct peer *peer = &bootstrap->peers[rank];
        pthread_mutex_unlock(&bootstrap->lock);
        /* All that it sent is at our door by now, and comes first. */
        if (is_local(bootstrap, rank))
            watch_drain(bootstrap);
        pthread_mutex_lock(&bootstrap->lock);
        peer->gone = true;
        peer->health = next_health(peer->health, BOOTSTRAP_RUNNING);
        set_due(bootstrap, peer, 0);
        pthread_mutex_unlock(&bootstrap->lock);
        if (bootstrap->events.gone)
            bootstrap->events.gone(bootstrap->events.user, rank, peer->how);
        pthread_cond_broadcast(&bootstrap->news);
        pthread_mutex_lock(&bootstrap->lock);
    }
    links_flush(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
}

/* ---- Failures and notices ---- */

void news_failure(struct bootstrap *bootstrap, int rank, tutti_status status, const char *cause)
{
    struct peer *peer = &bootstrap->peers[rank];
    pthread_mutex_lock(&bootstrap->lock);
    bool known = peer->failure != TUTTI_OK || peer->gone || rank == bootstrap->rank;
    if (!known) {
        peer->failure = status;
        peer->cause = strdup(cause);
        news_publish(bootstrap, (struct frame){FRAME_FAILED, (uint32_t)rank, status, strlen(cause)}, cause, true);
    }
    pthread_mutex_unlock(&bootstrap->lock);
    if (!known && bootstrap->events.failed)
        bootstrap->events.failed(bootstrap->events.user, rank, status, cause);
}

bool news_has_heard(const struct bootstrap *bootstrap, uint64_t key)
{
    for (uint64_t i = 0; i < KEYS_KEPT && i < bootstrap->keys_heard; i++)
        if (bootstrap->keys[i] == key)
            return true;
    return false;
}

void news_pass_notice(struct bootstrap *bootstrap, uint64_t key, const void *body)
{
    news_publish(bootstrap, notice_frame(key), body, true);
}

void news_notice(struct bootstrap *bootstrap, uint64_t key, const void *body)
{
    struct notice notice = {.key = key};
    memcpy(notice.body, body, sizeof notice.body);
    pthread_mutex_lock(&bootstrap->lock);
    bool known = news_has_heard(bootstrap, key);
    if (!known) {
        bootstrap->notices[bootstrap->keys_heard % NOTICES_KEPT] = notice;
        bootstrap->keys[bootstrap->keys_heard++ % KEYS_KEPT] = key;
        news_pass_notice(bootstrap, key, notice.body);
    }
    pthread_mutex_unlock(&bootstrap->lock);
    if (!known && bootstrap->events.heard)
        bootstrap->events.heard(bootstrap->events.user, key, notice.body);
}

void news_doom(struct bootstrap *bootstrap, uint64_t round, tutti_status status, const char *cause)
{
    struct doom *doom = &bootstrap->dooms[round % DOOMS_KEPT];
    if (round <= doom->round)
        return;
    doom->round = round;
    doom->status = status;
    snprintf(doom->cause, sizeof doom->cause, "%s", cause);
    news_publish(bootstrap, doom_frame(doom), doom->cause, true);
    pthread_cond_broadcast(&bootstrap->news);
}

/* ---- Health ---- */

static void note_health(struct bootstrap *bootstrap, int rank, uint64_t health)
{
    struct peer *peer = &bootstrap->peers[rank];
    if (peer->gone || health <= peer->health || health % HEALTHS > BOOTSTRAP_UNREACHABLE)
        return;
    if (rank == bootstrap->rank && health % HEALTHS != BOOTSTRAP_RUNNING)
        health = next_health(health, BOOTSTRAP_RUNNING);
    peer->health = health;
    news_publish(bootstrap, (struct frame){FRAME_HEALTH, (uint32_t)rank, health, 0}, NULL, true);
}

/* The first rank that answers, from `distance` places after this one; or -1. */
static int find_neighbour(const struct bootstrap *bootstrap, int distance)
{
    int hosts_passed = 0, last_host = -1;
    for (; distance < bootstrap->size && hosts_passed <= MOST_HOSTS_PASSED; distance++) {
        int rank = (bootstrap->rank + distance) % bootstrap->size;
        const struct peer *peer = &bootstrap->peers[rank];
        if (peer->parting || peer->due)
            continue;
        if (peer->health % HEALTHS == BOOTSTRAP_RUNNING)
            return rank;
        hosts_passed += peer->health % HEALTHS == BOOTSTRAP_UNREACHABLE && bootstrap_host(bootstrap, rank) != last_host;
        last_host = bootstrap_host(bootstrap, rank);
    }
    return -1;
}

void news_find_neighbours(struct bootstrap *bootstrap)
{
    for (int distance = 1; distance < bootstrap->size; distance *= 2) {
        int rank = find_neighbour(bootstrap, distance);
        struct link *link = rank < 0 ? NULL : link_to(bootstrap, rank);
        if (link)
            news_subscribe(bootstrap, link);
        if (distance == 1 && rank != bootstrap->ward) {
            bootstrap->ward = rank;
            bootstrap->silent_ticks = 0;
        }
    }
}

static bool host_answers(const struct link *link)
{
    if (link->line.connection < 0)
        return link->dial && tcp_dial_has_reached(link->dial);
    struct tcp_info info = {0};
    getsockopt(link->line.connection, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_last_ack_recv < UNACKNOWLEDGED_MILLISECONDS;
}

static void report_silence(struct bootstrap *bootstrap, const struct link *link)
{
    if (is_local(bootstrap, link->peer) || host_answers(link)) {
        note_health(bootstrap, link->peer, next_health(bootstrap->peers[link->peer].health, BOOTSTRAP_STOPPED));
        return;
    }
    for (int rank = 0; rank < bootstrap->size; rank++)
        if (bootstrap_host(bootstrap, rank) == bootstrap_host(bootstrap, link->peer))
            note_health(bootstrap, rank, next_health(bootstrap->peers[rank].health, BOOTSTRAP_UNREACHABLE));
}

/* `link` is the ward's, or NULL. */
static bool is_cut_off(const struct bootstrap *bootstrap, const struct link *link)
{
    if (link && bootstrap->silent_ticks >= OUTAGE_AFTER_TICKS && !host_answers(link))
        return true;
    for (link = bootstrap->links; link; link = link->next)
        if (link->broken_ticks >= OUTAGE_AFTER_TICKS && bootstrap->peers[link->peer].standing != VOTED_OUT)
            return true;
    for (const struct peer *peer = bootstrap->peers; peer < bootstrap->peers + bootstrap->size; peer++)
        if (peer->health % HEALTHS == BOOTSTRAP_UNREACHABLE && peer->standing != VOTED_OUT)
            return true;
    return false;
}

/* Silence is counted in ticks, which stand still while this process does. */
void news_tick(struct bootstrap *bootstrap)
{
    pthread_mutex_lock(&bootstrap->lock);
    news_find_neighbours(bootstrap);
    struct link *link = bootstrap->ward < 0 ? NULL : bootstrap->peers[bootstrap->ward].link;
    if (is_cut_off(bootstrap, link))
        bootstrap->outage_ticks = OUTAGE_LASTS_TICKS;
    if (link && ++bootstrap->silent_ticks >= SILENT_AFTER_TICKS) {
        bootstrap->silent_ticks = 0;
        report_silence(bootstrap, link);
    } else if (link && bootstrap->silent_ticks % TICKS_PER_PING == 0) {
        link_put(bootstrap, link, (struct frame){.kind = FRAME_PING}, NULL, true);
    }
    links_flush(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
}

/* ---- What comes over a link ---- */

static void file_frame(struct bootstrap *bootstrap, int sender, const struct frame *frame)
{
    struct letter_head head = {.round = frame->value, .number = frame->number};
    head.kind = frame->kind == FRAME_MAIL ? LETTER_MAIL : frame->kind == FRAME_AGREE ? LETTER_AGREE : LETTER_GATHER;
    if (head.kind != LETTER_MAIL || head.number < BOOTSTRAP_TAGS)
        watch_file(bootstrap, letter_create(&head, sender, frame_body(frame), frame->bytes, -1));
}

/* With the lock. */
static void note_frame(struct bootstrap *bootstrap, struct link *link, const struct frame *frame, const char *text)
{
    int rank = (int)frame->number;
    bool is_rank = frame->number < (uint32_t)bootstrap->size;
    if (frame->kind == FRAME_NEIGHBOUR) {
        news_subscribe(bootstrap, link);
    } else if (frame->kind == FRAME_RETIRE) {
        link_retire(bootstrap, link);
        link->retired = true;
    } else if (frame->kind == FRAME_PING) {
        link_put(bootstrap, link, (struct frame){.kind = FRAME_PONG}, NULL, true);
    } else if (frame->kind == FRAME_DOOM) {
        news_doom(bootstrap, frame->value, word_status(frame->number), text);
    } else if (frame->kind == FRAME_GONE && is_rank && frame->value / 2 >= BOOTSTRAP_LEFT &&
               frame->value / 2 <= BOOTSTRAP_DIED) {
        news_parting(bootstrap, rank, text, (enum bootstrap_departure)(frame->value / 2), frame->value % 2);
    } else if (frame->kind == FRAME_SUCCESSOR && is_rank) {
        news_successor(bootstrap, rank);
    } else if (frame->kind == FRAME_HEALTH && is_rank) {
        note_health(bootstrap, rank, frame->value);
    } else if (frame->kind == FRAME_BALLOT && is_rank) {
        ballot_note(bootstrap, rank, frame->value, frame_body(frame), frame->bytes);
    } else if (frame->kind == FRAME_HELD && is_rank) {
        bootstrap->peers[link->peer].held_by = rank;
        bootstrap->peers[link->peer].held_round = frame->value;
    }
}

void news_hear(struct bootstrap *bootstrap, struct link *link, const struct frame *frame)
{
    if (link->peer == bootstrap->ward)
        bootstrap->silent_ticks = 0;
    if (frame->kind <= FRAME_AGREE) {
        link->idle_ticks = 0;
        file_frame(bootstrap, link->peer, frame);
        return;
    }
    char text[STATUS_TEXT_BYTES];
    word_copy(text, sizeof text, frame_body(frame), frame->bytes);
    if (frame->kind == FRAME_NOTICE && frame->bytes == BOOTSTRAP_NOTICE_BYTES) {
        news_notice(bootstrap, frame->value, frame_body(frame));
    } else if (frame->kind == FRAME_FAILED && frame->number < (uint32_t)bootstrap->size) {
        news_failure(bootstrap, (int)frame->number, word_status((uint32_t)frame->value), text);
    } else {
        pthread_mutex_lock(&bootstrap->lock);
        note_frame(bootstrap, link, frame, text);
        pthread_mutex_unlock(&bootstrap->lock);
    }
}
