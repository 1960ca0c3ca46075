/* The functions of bootstrap.h: each checks its call, takes the lock, and hands over to the module whose job it is. */
#include "bootstrap/bootstrap.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "bootstrap/child_id.h"
#include "bootstrap/progress.h"
#include "bootstrap/server_thread.h"

struct bootstrap {
    struct progress_thread *progress;
    struct bootstrap_modules modules;
    struct child_count *children;
};

void bootstrap_raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max)
        return;
    limit.rlim_cur = limit.rlim_max;
    /* If this is forbidden, whoever runs out says so. */
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* A forked child must not speak for its parent, and its copy of the lock may be held. */
static bool is_ours(const struct bootstrap *bootstrap)
{
    return bootstrap->modules.session->owner == getpid();
}

/* Takes the lock, unless it refuses the call. */
static bool enter(const struct bootstrap *bootstrap)
{
    if (!is_ours(bootstrap))
        return false;
    session_lock(bootstrap->modules.session);
    return true;
}

static tutti_status done(const struct bootstrap *bootstrap, tutti_status status)
{
    session_unlock(bootstrap->modules.session);
    return status;
}

static tutti_status refuse_child(const struct bootstrap *bootstrap)
{
    return fail(TUTTI_ERROR_USAGE, "rank %d belongs to process %d: a forked child cannot use its communicator",
                bootstrap->modules.session->rank, bootstrap->modules.session->owner);
}

/* ---- Joining and leaving ---- */

tutti_status bootstrap_create_id(tutti_id *id)
{
    struct id_info info = {.server = SERVER_MAKER, .machine = id_machine(), .maker = process_self()};
    tutti_status status = TUTTI_OK;
    if (setting_text(SETTING_COMM_ID)) {
        /* Orders nothing: it only counts. */
        static atomic_uint calls;
        status = id_from_settings(&info);
        info.ticket = atomic_fetch_add(&calls, 1);
    } else if (server_thread_add_id(&info) != TUTTI_OK) {
        /* The ranks may all be on this host, where they need no network. */
        info = (struct id_info){.server = SERVER_NONE, .machine = info.machine};
        status = secret_create(&info.key);
    }
    if (status == TUTTI_OK)
        id_write(&info, id);
    return status;
}

tutti_status bootstrap_derive_id(struct bootstrap *parent, const int *members, int count, struct deadline deadline,
                                 tutti_id *id)
{
    (void)deadline;
    if (!enter(parent))
        return refuse_child(parent);
    return done(parent, child_id_derive(parent->modules.session, &parent->children, members, count, id));
}

/* One rank needs no id; if this process made the one that it was given, it stops listening for it. */
static tutti_status read_id(const tutti_id *id, struct joiner *joiner)
{
    struct id_info unused;
    const tutti_status status =
        joiner->size == 1 ? secret_create(&joiner->info.key) : id_read(id, joiner->rank, &joiner->info);
    if (status == TUTTI_OK && joiner->size == 1 && id_peek(id, &unused) && unused.server == SERVER_MAKER)
        server_thread_release(&unused, false);
    joiner->secret = id_secret(&joiner->info);
    return status;
}

static void log_join(const struct session *session, struct deadline deadline)
{
    char text[ADDRESS_TEXT_BYTES];
    log_info(LOG_BOOTSTRAP,
             "Bootstrap: Listening on %s; rank %d of %d on %u host%s joined commId 0x%" PRIx64 " after %.3f s",
             session->spans_hosts ? endpoint_text(&session->roster->entries[session->rank].endpoint, text)
                                  : "local sockets",
             session->rank, session->size, session->roster->host_count, session->spans_hosts ? "s" : "",
             session->roster->session, deadline_waited(deadline));
}

static void destroy(struct bootstrap *bootstrap)
{
    progress_destroy(bootstrap->progress);
    child_id_free(bootstrap->children);
    free(bootstrap);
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
    tutti_status status = read_id(id, &joiner);
    if (status != TUTTI_OK)
        return status;
    struct bootstrap *made = calloc(1, sizeof *made);
    if (!made || !(made->progress = progress_create(&joiner, events, &made->modules))) {
        free(made);
        return fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for a communicator of %d ranks", rank, size);
    }
    struct joined joined;
    if ((status = join(&joiner, NULL, &joined)) != TUTTI_OK) {
        destroy(made);
        return status;
    }
    /* Set first, because an event may use it at once. */
    *bootstrap = made;
    if ((status = progress_start(made->progress, &joined, deadline)) == TUTTI_OK) {
        log_join(made->modules.session, deadline);
        return TUTTI_OK;
    }
    bootstrap_announce_failure(made, status, tutti_last_error());
    bootstrap_leave(made, "left during init");
    *bootstrap = NULL;
    return status;
}

tutti_status bootstrap_decline(const tutti_id *id, int rank, int size, tutti_status status)
{
    char cause[STATUS_TEXT_BYTES];
    snprintf(cause, sizeof cause, "%s", tutti_last_error());
    struct joiner joiner = {.rank = rank, .size = size, .deadline = deadline_after(TICK, NULL)};
    /* With a cause, the join fails and so leaves nothing to free. */
    if (size > 1 && read_id(id, &joiner) == TUTTI_OK)
        join(&joiner, cause, &(struct joined){0});
    return status_repeat(status, cause);
}

tutti_status bootstrap_note_shrink(struct bootstrap *parent, struct bootstrap *child, tutti_status status)
{
    return lineage_note_shrink(parent->modules.lineage, child->modules.lineage, status);
}

void bootstrap_leave(struct bootstrap *bootstrap, const char *how)
{
    if (!bootstrap || !is_ours(bootstrap))
        return;
    progress_leave(bootstrap->progress, how ? how : "left");
    destroy(bootstrap);
}

/* ---- What it knows ---- */

uint64_t bootstrap_hash(const struct bootstrap *bootstrap)
{
    return bootstrap->modules.session->roster->session;
}

struct secret bootstrap_secret(const struct bootstrap *bootstrap)
{
    const uint64_t hash = bootstrap_hash(bootstrap);
    return secret_derive(secret_derive_text(bootstrap->modules.session->secret, "users"), &hash, sizeof hash);
}

int bootstrap_host_count(const struct bootstrap *bootstrap)
{
    return (int)bootstrap->modules.session->roster->host_count;
}

int bootstrap_host(const struct bootstrap *bootstrap, int rank)
{
    return session_host(bootstrap->modules.session, rank);
}

const char *bootstrap_host_name(const struct bootstrap *bootstrap, int rank)
{
    return session_host_name(bootstrap->modules.session, rank);
}

enum bootstrap_departure bootstrap_departure(struct bootstrap *bootstrap, int rank)
{
    struct session *session = bootstrap->modules.session;
    session_lock(session);
    const enum bootstrap_departure departure =
        session->ranks[rank].gone ? session->ranks[rank].departure : BOOTSTRAP_PRESENT;
    session_unlock(session);
    return departure;
}

enum bootstrap_health bootstrap_health(const struct bootstrap *bootstrap, int rank)
{
    return session_health(bootstrap->modules.session, rank);
}

const char *bootstrap_describe_silent(const struct bootstrap *bootstrap, char text[BOOTSTRAP_STOPPED_BYTES])
{
    return session_describe_silent(bootstrap->modules.session, text);
}

/* ---- Collectives ---- */

tutti_status bootstrap_all_gather(struct bootstrap *bootstrap, const void *mine, size_t bytes, void *all,
                                  struct deadline deadline)
{
    if (bytes > BOOTSTRAP_MAX_BYTES)
        return fail(TUTTI_ERROR_INTERNAL, "cannot gather %zu bytes from a rank; the limit is %d", bytes,
                    BOOTSTRAP_MAX_BYTES);
    if (!enter(bootstrap))
        return refuse_child(bootstrap);
    return done(bootstrap, all_gather_run(bootstrap->modules.gather, MESSAGE_GATHER, mine, bytes, all, deadline));
}

tutti_status bootstrap_agree(struct bootstrap *bootstrap, tutti_status mine, struct deadline deadline)
{
    if (!enter(bootstrap))
        return mine == TUTTI_OK ? refuse_child(bootstrap) : mine;
    if (mine == TUTTI_OK)
        return done(bootstrap, all_gather_run(bootstrap->modules.gather, MESSAGE_AGREE, NULL, 0, NULL, deadline));
    all_gather_fail(bootstrap->modules.gather, mine, tutti_last_error(), deadline);
    return done(bootstrap, mine);
}

static tutti_status find_lost(struct bootstrap *bootstrap, bool waits, bool silent_too, int *lost, int *count,
                              struct deadline deadline)
{
    *count = 0;
    if (!enter(bootstrap))
        return refuse_child(bootstrap);
    return done(bootstrap, agreement_run(bootstrap->modules.agreement, waits, silent_too, lost, count, deadline));
}

tutti_status bootstrap_list_lost(struct bootstrap *bootstrap, bool silent_too, int *lost, int *count)
{
    return find_lost(bootstrap, false, silent_too, lost, count, deadline_after(0, NULL));
}

tutti_status bootstrap_agree_lost(struct bootstrap *bootstrap, bool silent_too, int *lost, int *count,
                                  struct deadline deadline)
{
    return find_lost(bootstrap, true, silent_too, lost, count, deadline);
}

/* ---- Messages ---- */

static tutti_status enter_for_message(const struct bootstrap *bootstrap, int peer, int lowest_peer, int tag,
                                      size_t bytes)
{
    const int size = bootstrap->modules.session->size;
    if (peer < lowest_peer || peer >= size || tag < 0 || tag >= BOOTSTRAP_TAGS || bytes > BOOTSTRAP_MAX_BYTES)
        return fail(TUTTI_ERROR_INTERNAL, "there is no message of %zu bytes with tag %d and rank %d of %d", bytes, tag,
                    peer, size);
    return enter(bootstrap) ? TUTTI_OK : refuse_child(bootstrap);
}

tutti_status bootstrap_send(struct bootstrap *bootstrap, int peer, int tag, const void *data, size_t bytes, int fd,
                            struct deadline deadline)
{
    const tutti_status status = enter_for_message(bootstrap, peer, 0, tag, bytes);
    if (status != TUTTI_OK)
        return status;
    return done(bootstrap, messages_send(bootstrap->modules.messages, peer, tag, data, bytes, fd, deadline));
}

tutti_status bootstrap_receive(struct bootstrap *bootstrap, int *peer, int tag, void *data, size_t bytes, int *fd,
                               struct deadline deadline)
{
    if (fd)
        *fd = -1;
    const tutti_status status = enter_for_message(bootstrap, *peer, BOOTSTRAP_ANY_RANK, tag, bytes);
    if (status != TUTTI_OK)
        return status;
    return done(bootstrap, messages_receive(bootstrap->modules.messages, peer, tag, data, bytes, fd, deadline));
}

void bootstrap_announce_failure(struct bootstrap *bootstrap, tutti_status status, const char *cause)
{
    if (!enter(bootstrap))
        return;
    membership_announce_failure(bootstrap->modules.membership, status, cause);
    session_unlock(bootstrap->modules.session);
}

void bootstrap_spread(struct bootstrap *bootstrap, uint64_t key, const void *notice)
{
    if (!enter(bootstrap))
        return;
    notices_spread(bootstrap->modules.notices, key, notice);
    session_unlock(bootstrap->modules.session);
}
