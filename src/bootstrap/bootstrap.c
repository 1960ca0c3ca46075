/* A control's life, and what it knows of its ranks. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "base/thread.h"
#include "bootstrap/state.h"

void bootstrap_raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max)
        return;
    limit.rlim_cur = limit.rlim_max;
    /* If this is forbidden, whoever runs out says so. */
    setrlimit(RLIMIT_NOFILE, &limit);
}

static void destroy(struct bootstrap *bootstrap)
{
    door_close(bootstrap->door);
    tcp_door_close(bootstrap->tcp_door);
    if (bootstrap->bell >= 0)
        close(bootstrap->bell);
    polls_free(&bootstrap->polls);
    free(bootstrap->roster);
    for (int rank = 0; rank < bootstrap->size; rank++) {
        process_release(bootstrap->peers[rank].process);
        free(bootstrap->peers[rank].cause);
        letter_free(bootstrap->peers[rank].ballots[0]);
        letter_free(bootstrap->peers[rank].ballots[1]);
    }
    for (int tag = 0; tag < BOOTSTRAP_TAGS; tag++)
        mailbox_empty(&bootstrap->mail[tag]);
    mailbox_empty(&bootstrap->collective_mail);
    while (bootstrap->derivations) {
        struct derivation *derivation = bootstrap->derivations;
        bootstrap->derivations = derivation->next;
        free(derivation);
    }
    pthread_cond_destroy(&bootstrap->news);
    pthread_mutex_destroy(&bootstrap->lock);
    free(bootstrap);
}

/* To the ranks of this host. */
static void say_goodbye(struct bootstrap *bootstrap, const char *how)
{
    watch_pay_debts(bootstrap);
    /* A peer that has no room for this finds our door shut. */
    struct deadline brief = deadline_after(20 * MILLISECOND, NULL);
    const struct letter_head head = {.kind = LETTER_LEAVE, .number = bootstrap->leaves_for_another};
    for (int step = 1; step < bootstrap->size; step++) {
        int peer = (bootstrap->rank + step) % bootstrap->size;
        if (is_local(bootstrap, peer))
            mail_post(bootstrap, peer, head, how, strnlen(how, HOW_BYTES - 1), -1, brief);
    }
}

static struct bootstrap *create(const struct joiner *joiner, const struct bootstrap_events *events)
{
    struct bootstrap *bootstrap = calloc(1, sizeof *bootstrap + (size_t)joiner->size * sizeof(struct peer));
    if (!bootstrap)
        return NULL;
    bootstrap->rank = joiner->rank;
    bootstrap->size = joiner->size;
    bootstrap->owner = getpid();
    bootstrap->secret = joiner->secret;
    bootstrap->bell = bootstrap->ward = -1;
    if (events)
        bootstrap->events = *events;
    pthread_mutex_init(&bootstrap->lock, NULL);
    thread_init_condition(&bootstrap->news);
    return bootstrap;
}

static void stop(struct bootstrap *bootstrap, const char *how, bool has_thread)
{
    lineage_leave(bootstrap);
    say_goodbye(bootstrap, how);
    atomic_store(&bootstrap->leaving, true); /* pairs with the load in watch_run() */
    door_shut(bootstrap->door);
    if (has_thread)
        pthread_join(bootstrap->thread, NULL);
    links_close(bootstrap, how);
    lineage_release(bootstrap);
}

static tutti_status start_thread(struct bootstrap *bootstrap)
{
    if (bootstrap->tcp_door && (bootstrap->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return fail_system("rank %d cannot open a descriptor for its control's thread", bootstrap->rank);
    if (bootstrap->tcp_door)
        news_find_neighbours(bootstrap);
    news_note_running(bootstrap);
    return thread_start(&bootstrap->thread, "tutti-control", watch_run, bootstrap);
}

static void log_join(const struct bootstrap *bootstrap, struct deadline deadline)
{
    char text[ADDRESS_TEXT_BYTES];
    log_info(LOG_BOOTSTRAP,
             "Bootstrap: Listening on %s; rank %d of %d on %d host%s joined commId 0x%" PRIx64 " after %.3f s",
             bootstrap->tcp_door ? endpoint_text(&bootstrap->roster->entries[bootstrap->rank].endpoint, text)
                                 : "local sockets",
             bootstrap->rank, bootstrap->size, bootstrap_host_count(bootstrap), bootstrap->tcp_door ? "s" : "",
             bootstrap_hash(bootstrap), deadline_waited(deadline));
}

static tutti_status start(struct bootstrap *made, struct joiner *joiner, struct bootstrap **bootstrap)
{
    struct joined joined = {0};
    tutti_status status = join(joiner, &joined);
    made->roster = joined.roster;
    made->door = joined.door;
    made->tcp_door = joined.tcp_door;
    if (status != TUTTI_OK)
        return status;
    made->session = made->roster->session;
    for (int rank = 0; rank < made->size; rank++)
        if (is_local(made, rank))
            made->peers[rank].process = process_watch(joiner->self.process, made->roster->entries[rank].process);
    /* Set first, because an event may use it at once. */
    *bootstrap = made;
    status = start_thread(made);
    bool has_thread = status == TUTTI_OK;
    if (has_thread && (status = links_await(made, joiner->deadline)) == TUTTI_OK) {
        log_join(made, joiner->deadline);
        return TUTTI_OK;
    }
    bootstrap_announce_failure(made, status, tutti_last_error());
    stop(made, "left during init", has_thread);
    *bootstrap = NULL;
    return status;
}

tutti_status bootstrap_join(const tutti_id *id, int rank, int size, const struct bootstrap_events *events,
                            struct deadline deadline, struct bootstrap **bootstrap)
{
    if (rank < 0 || rank >= size)
        return fail(TUTTI_ERROR_ARGUMENT, "there is no rank %d in a communicator of size %d", rank, size);
    if (size > BOOTSTRAP_MOST_RANKS)
        return fail(TUTTI_ERROR_UNSUPPORTED, "rank %d has size %d, but at most %d ranks can meet", rank, size,
                    BOOTSTRAP_MOST_RANKS);
    struct joiner joiner = {.rank = rank, .size = size, .deadline = deadline};
    tutti_status status = size == 1 ? secret_create(&joiner.invitation.key) : id_read(id, rank, &joiner.invitation);
    if (status != TUTTI_OK)
        return status;
    if (size == 1)
        id_discard(id);
    joiner.secret = id_secret(&joiner.invitation);
    struct bootstrap *made = create(&joiner, events);
    if (!made)
        return fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for a communicator of %d ranks", rank, size);
    status = start(made, &joiner, bootstrap);
    if (status != TUTTI_OK)
        destroy(made);
    return status;
}

tutti_status bootstrap_decline(const tutti_id *id, int rank, int size, tutti_status status)
{
    char cause[STATUS_TEXT_BYTES];
    snprintf(cause, sizeof cause, "%s", tutti_last_error());
    struct joiner joiner = {.rank = rank, .size = size, .deadline = deadline_after(TICK, NULL), .excuse = cause};
    if (size > 1 && id_read(id, rank, &joiner.invitation) == TUTTI_OK) {
        struct joined joined = {0};
        joiner.secret = id_secret(&joiner.invitation);
        join(&joiner, &joined);
        door_close(joined.door);
        tcp_door_close(joined.tcp_door);
        free(joined.roster);
    }
    return status_repeat(status, cause);
}

void bootstrap_leave(struct bootstrap *bootstrap, const char *how)
{
    /* A forked child must not speak for its parent, and its copy of the lock may be held. */
    if (!bootstrap || !bootstrap_is_ours(bootstrap))
        return;
    stop(bootstrap, how ? how : "left", true);
    destroy(bootstrap);
}

void bootstrap_announce_failure(struct bootstrap *bootstrap, tutti_status status, const char *cause)
{
    if (!bootstrap_is_ours(bootstrap))
        return;
    pthread_mutex_lock(&bootstrap->lock);
    if (bootstrap->failure == TUTTI_OK) {
        bootstrap->failure = word_status(status);
        snprintf(bootstrap->cause, sizeof bootstrap->cause, "%s", cause);
        watch_owe(bootstrap, LETTER_FAILURE);
        struct frame frame = {FRAME_FAILED, (uint32_t)bootstrap->rank, bootstrap->failure, strlen(bootstrap->cause)};
        for (struct link *link = bootstrap->links; link; link = link->next)
            link_put(bootstrap, link, frame, bootstrap->cause, true);
        links_flush(bootstrap);
    }
    pthread_mutex_unlock(&bootstrap->lock);
    watch_pay_debts(bootstrap);
}

void bootstrap_spread(struct bootstrap *bootstrap, uint64_t key, const void *notice)
{
    if (!bootstrap_is_ours(bootstrap))
        return;
    pthread_mutex_lock(&bootstrap->lock);
    bool known = news_has_heard(bootstrap, key);
    if (!known)
        news_pass_notice(bootstrap, key, notice);
    links_flush(bootstrap);
    pthread_mutex_unlock(&bootstrap->lock);
    struct letter_head head = {.kind = LETTER_NOTICE, .round = key};
    for (int rank = 0; rank < bootstrap->size && !known; rank++)
        if (rank == bootstrap->rank || !bootstrap->tcp_door)
            mail_try(bootstrap, rank, head, notice, BOOTSTRAP_NOTICE_BYTES, -1);
}

uint64_t bootstrap_hash(const struct bootstrap *bootstrap)
{
    return bootstrap->session;
}

enum bootstrap_departure bootstrap_departure(struct bootstrap *bootstrap, int rank)
{
    pthread_mutex_lock(&bootstrap->lock);
    const enum bootstrap_departure departure =
        bootstrap->peers[rank].gone ? bootstrap->peers[rank].departure : BOOTSTRAP_PRESENT;
    pthread_mutex_unlock(&bootstrap->lock);
    return departure;
}

enum bootstrap_health bootstrap_health(const struct bootstrap *bootstrap, int rank)
{
    const struct peer *peer = &bootstrap->peers[rank];
    if (!peer->process)
        return (enum bootstrap_health)(peer->health % HEALTHS);
    bool is_own = bootstrap->roster->entries[rank].process.pid == bootstrap->owner;
    return !is_own && process_is_stopped(peer->process) ? BOOTSTRAP_STOPPED : BOOTSTRAP_RUNNING;
}

const char *bootstrap_word_stopped(const struct bootstrap *bootstrap, char text[BOOTSTRAP_STOPPED_BYTES])
{
    struct rank_list silent[BOOTSTRAP_UNREACHABLE + 1] = {{0}};
    for (int rank = 0; rank < bootstrap->size; rank++)
        rank_list_add(&silent[bootstrap_health(bootstrap, rank)], rank);
    const struct rank_list *list =
        &silent[silent[BOOTSTRAP_UNREACHABLE].count ? BOOTSTRAP_UNREACHABLE : BOOTSTRAP_STOPPED];
    if (!list->count)
        return "";
    int rank = list->first[0], used = 0;
    const struct entry *entry = &bootstrap->roster->entries[rank];
    char address[ADDRESS_TEXT_BYTES];
    if (silent[BOOTSTRAP_UNREACHABLE].count)
        used = snprintf(text, BOOTSTRAP_STOPPED_BYTES, "; rank %d is unreachable (%s does not answer at %s)", rank,
                        entry->host_name, endpoint_text(&entry->endpoint, address));
    else
        used =
            snprintf(text, BOOTSTRAP_STOPPED_BYTES, "; rank %d is stopped (process %d%s%s)", rank, entry->process.pid,
                     bootstrap->tcp_door ? " on " : "", bootstrap->tcp_door ? entry->host_name : "");
    if (list->count > 1)
        snprintf(text + used, BOOTSTRAP_STOPPED_BYTES - (size_t)used, ", with %d more", list->count - 1);
    return text;
}

bool bootstrap_is_ours(const struct bootstrap *bootstrap)
{
    return bootstrap->owner == getpid();
}

tutti_status bootstrap_check_owner(const struct bootstrap *bootstrap)
{
    if (bootstrap_is_ours(bootstrap))
        return TUTTI_OK;
    return fail(TUTTI_ERROR_USAGE, "rank %d belongs to process %d: a forked child cannot use its communicator",
                bootstrap->rank, bootstrap->owner);
}

struct secret bootstrap_secret(const struct bootstrap *bootstrap)
{
    return secret_derive(secret_derive_text(bootstrap->secret, "users"), &bootstrap->session,
                         sizeof bootstrap->session);
}

int bootstrap_host_count(const struct bootstrap *bootstrap)
{
    return (int)bootstrap->roster->host_count;
}

int bootstrap_host(const struct bootstrap *bootstrap, int rank)
{
    return (int)bootstrap->roster->entries[rank].host;
}

const char *bootstrap_host_name(const struct bootstrap *bootstrap, int rank)
{
    return bootstrap->roster->entries[rank].host_name;
}
