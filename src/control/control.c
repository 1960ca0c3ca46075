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
#include "control/state.h"

void control_raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max)
        return;
    limit.rlim_cur = limit.rlim_max;
    /* If this is forbidden, whoever runs out says so. */
    setrlimit(RLIMIT_NOFILE, &limit);
}

static void destroy(struct control *control)
{
    door_close(control->door);
    tcp_door_close(control->tcp_door);
    if (control->bell >= 0)
        close(control->bell);
    polls_free(&control->polls);
    free(control->roster);
    for (int rank = 0; rank < control->size; rank++) {
        process_release(control->peers[rank].process);
        free(control->peers[rank].cause);
        letter_free(control->peers[rank].ballots[0]);
        letter_free(control->peers[rank].ballots[1]);
    }
    for (int tag = 0; tag < CONTROL_TAGS; tag++)
        mailbox_empty(&control->mail[tag]);
    mailbox_empty(&control->collective_mail);
    while (control->derivations) {
        struct derivation *derivation = control->derivations;
        control->derivations = derivation->next;
        free(derivation);
    }
    pthread_cond_destroy(&control->news);
    pthread_mutex_destroy(&control->lock);
    free(control);
}

/* To the ranks of this host. */
static void say_goodbye(struct control *control, const char *how)
{
    watch_pay_debts(control);
    /* A peer that has no room for this finds our door shut. */
    struct deadline brief = deadline_after(20 * MILLISECOND, NULL);
    const struct letter_head head = {.kind = LETTER_LEAVE, .number = control->leaves_for_another};
    for (int step = 1; step < control->size; step++) {
        int peer = (control->rank + step) % control->size;
        if (is_local(control, peer))
            mail_post(control, peer, head, how, strnlen(how, HOW_BYTES - 1), -1, brief);
    }
}

static struct control *create(const struct joiner *joiner, const struct control_events *events)
{
    struct control *control = calloc(1, sizeof *control + (size_t)joiner->size * sizeof(struct peer));
    if (!control)
        return NULL;
    control->rank = joiner->rank;
    control->size = joiner->size;
    control->owner = getpid();
    control->secret = joiner->secret;
    control->bell = control->ward = -1;
    if (events)
        control->events = *events;
    pthread_mutex_init(&control->lock, NULL);
    thread_init_condition(&control->news);
    return control;
}

static void stop(struct control *control, const char *how, bool has_thread)
{
    lineage_leave(control);
    say_goodbye(control, how);
    atomic_store(&control->leaving, true); /* pairs with the load in watch_run() */
    door_shut(control->door);
    if (has_thread)
        pthread_join(control->thread, NULL);
    links_close(control, how);
    lineage_release(control);
}

static tutti_status start_thread(struct control *control)
{
    if (control->tcp_door && (control->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return fail_system("rank %d cannot open a descriptor for its control's thread", control->rank);
    if (control->tcp_door)
        news_find_neighbours(control);
    news_note_running(control);
    return thread_start(&control->thread, "tutti-control", watch_run, control);
}

static void log_join(const struct control *control, struct deadline deadline)
{
    char text[ADDRESS_TEXT_BYTES];
    log_info(LOG_BOOTSTRAP,
             "Bootstrap: Listening on %s; rank %d of %d on %d host%s joined commId 0x%" PRIx64 " after %.3f s",
             control->tcp_door ? endpoint_text(&control->roster->entries[control->rank].endpoint, text)
                               : "local sockets",
             control->rank, control->size, control_host_count(control), control->tcp_door ? "s" : "",
             control_hash(control), deadline_waited(deadline));
}

static tutti_status start(struct control *made, struct joiner *joiner, struct control **control)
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
    *control = made;
    status = start_thread(made);
    bool has_thread = status == TUTTI_OK;
    if (has_thread && (status = links_await(made, joiner->deadline)) == TUTTI_OK) {
        log_join(made, joiner->deadline);
        return TUTTI_OK;
    }
    control_announce_failure(made, status, tutti_last_error());
    stop(made, "left during init", has_thread);
    *control = NULL;
    return status;
}

tutti_status control_join(const tutti_id *id, int rank, int size, const struct control_events *events,
                          struct deadline deadline, struct control **control)
{
    if (rank < 0 || rank >= size)
        return fail(TUTTI_ERROR_ARGUMENT, "there is no rank %d in a communicator of size %d", rank, size);
    if (size > CONTROL_MOST_RANKS)
        return fail(TUTTI_ERROR_UNSUPPORTED, "rank %d has size %d, but at most %d ranks can meet", rank, size,
                    CONTROL_MOST_RANKS);
    struct joiner joiner = {.rank = rank, .size = size, .deadline = deadline};
    tutti_status status = size == 1 ? secret_create(&joiner.invitation.key) : id_read(id, rank, &joiner.invitation);
    if (status != TUTTI_OK)
        return status;
    if (size == 1)
        id_discard(id);
    joiner.secret = id_secret(&joiner.invitation);
    struct control *made = create(&joiner, events);
    if (!made)
        return fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for a communicator of %d ranks", rank, size);
    status = start(made, &joiner, control);
    if (status != TUTTI_OK)
        destroy(made);
    return status;
}

tutti_status control_decline(const tutti_id *id, int rank, int size, tutti_status status)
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

void control_leave(struct control *control, const char *how)
{
    /* A forked child must not speak for its parent, and its copy of the lock may be held. */
    if (!control || !control_is_ours(control))
        return;
    stop(control, how ? how : "left", true);
    destroy(control);
}

void control_announce_failure(struct control *control, tutti_status status, const char *cause)
{
    if (!control_is_ours(control))
        return;
    pthread_mutex_lock(&control->lock);
    if (control->failure == TUTTI_OK) {
        control->failure = word_status(status);
        snprintf(control->cause, sizeof control->cause, "%s", cause);
        watch_owe(control, LETTER_FAILURE);
        struct frame frame = {FRAME_FAILED, (uint32_t)control->rank, control->failure, strlen(control->cause)};
        for (struct link *link = control->links; link; link = link->next)
            link_put(control, link, frame, control->cause, true);
        links_flush(control);
    }
    pthread_mutex_unlock(&control->lock);
    watch_pay_debts(control);
}

void control_spread(struct control *control, uint64_t key, const void *notice)
{
    if (!control_is_ours(control))
        return;
    pthread_mutex_lock(&control->lock);
    bool known = news_has_heard(control, key);
    if (!known)
        news_pass_notice(control, key, notice);
    links_flush(control);
    pthread_mutex_unlock(&control->lock);
    struct letter_head head = {.kind = LETTER_NOTICE, .round = key};
    for (int rank = 0; rank < control->size && !known; rank++)
        if (rank == control->rank || !control->tcp_door)
            mail_try(control, rank, head, notice, CONTROL_NOTICE_BYTES, -1);
}

uint64_t control_hash(const struct control *control)
{
    return control->session;
}

enum control_departure control_departure(struct control *control, int rank)
{
    pthread_mutex_lock(&control->lock);
    const enum control_departure departure =
        control->peers[rank].gone ? control->peers[rank].departure : CONTROL_PRESENT;
    pthread_mutex_unlock(&control->lock);
    return departure;
}

enum control_health control_health(const struct control *control, int rank)
{
    const struct peer *peer = &control->peers[rank];
    if (!peer->process)
        return (enum control_health)(peer->health % HEALTHS);
    bool is_own = control->roster->entries[rank].process.pid == control->owner;
    return !is_own && process_is_stopped(peer->process) ? CONTROL_STOPPED : CONTROL_RUNNING;
}

const char *control_word_stopped(const struct control *control, char text[CONTROL_STOPPED_BYTES])
{
    struct rank_list silent[CONTROL_UNREACHABLE + 1] = {{0}};
    for (int rank = 0; rank < control->size; rank++)
        rank_list_add(&silent[control_health(control, rank)], rank);
    const struct rank_list *list = &silent[silent[CONTROL_UNREACHABLE].count ? CONTROL_UNREACHABLE : CONTROL_STOPPED];
    if (!list->count)
        return "";
    int rank = list->first[0], used = 0;
    const struct entry *entry = &control->roster->entries[rank];
    char address[ADDRESS_TEXT_BYTES];
    if (silent[CONTROL_UNREACHABLE].count)
        used = snprintf(text, CONTROL_STOPPED_BYTES, "; rank %d is unreachable (%s does not answer at %s)", rank,
                        entry->host_name, endpoint_text(&entry->endpoint, address));
    else
        used = snprintf(text, CONTROL_STOPPED_BYTES, "; rank %d is stopped (process %d%s%s)", rank, entry->process.pid,
                        control->tcp_door ? " on " : "", control->tcp_door ? entry->host_name : "");
    if (list->count > 1)
        snprintf(text + used, CONTROL_STOPPED_BYTES - (size_t)used, ", with %d more", list->count - 1);
    return text;
}

bool control_is_ours(const struct control *control)
{
    return control->owner == getpid();
}

tutti_status control_check_owner(const struct control *control)
{
    if (control_is_ours(control))
        return TUTTI_OK;
    return fail(TUTTI_ERROR_USAGE, "rank %d belongs to process %d: a forked child cannot use its communicator",
                control->rank, control->owner);
}

struct secret control_secret(const struct control *control)
{
    return secret_derive(secret_derive_text(control->secret, "users"), &control->session, sizeof control->session);
}

int control_host_count(const struct control *control)
{
    return (int)control->roster->host_count;
}

int control_host(const struct control *control, int rank)
{
    return (int)control->roster->entries[rank].host;
}

const char *control_host_name(const struct control *control, int rank)
{
    return control->roster->entries[rank].host_name;
}
