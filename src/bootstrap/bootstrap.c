/* Assembles the modules of a bootstrap, and hands each call and each message that arrives to the one whose job it is.
 */
#include "bootstrap/bootstrap.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/thread.h"
#include "bootstrap/agreement.h"
#include "bootstrap/all_gather.h"
#include "bootstrap/join.h"
#include "bootstrap/lineage.h"
#include "bootstrap/server.h"

#define LOCAL_GOODBYE_WITHIN (20 * MILLISECOND)
#define REMOTE_GOODBYE_WITHIN (250 * MILLISECOND)
#define WATCHES_WITHIN (5 * SECOND)

struct bootstrap {
    struct session *session;
    struct local_peers *local;
    struct tcp_links *links;
    struct watches *watches;
    struct message_store *messages;
    struct membership *membership;
    struct all_gather *gather;
    struct agreement *agreement;
    struct lineage_node *lineage;
    struct rendezvous_server *server; /* for the children of which this is rank 0 */
    struct poll_set polls;
    pthread_t thread;
    bool has_thread;
    atomic_bool leaving;
};

/* A forked child must not speak for its parent, and its copy of the lock may be held. */
static bool is_ours(const struct bootstrap *bootstrap)
{
    return bootstrap->session->owner == getpid();
}

/* Takes the lock, unless it refuses the call. */
static bool enter(const struct bootstrap *bootstrap)
{
    if (!is_ours(bootstrap))
        return false;
    pthread_mutex_lock(&bootstrap->session->lock);
    return true;
}

static tutti_status done(const struct bootstrap *bootstrap, tutti_status status)
{
    pthread_mutex_unlock(&bootstrap->session->lock);
    return status;
}

static tutti_status refuse_child(const struct bootstrap *bootstrap)
{
    return fail(TUTTI_ERROR_USAGE, "rank %d belongs to process %d: a forked child cannot use its communicator",
                bootstrap->session->rank, bootstrap->session->owner);
}

/* ---- What arrives ---- */

/* With the lock. Takes over `fd`, which may be -1. */
static void dispatch(const struct bootstrap *bootstrap, int sender, const struct sock_message *message, int fd,
                     bool fd_lost)
{
    switch (message->kind) {
    case MESSAGE_TAGGED:
    case MESSAGE_GATHER:
    case MESSAGE_AGREE:
        messages_deliver(bootstrap->messages, sender, message, fd, fd_lost);
        return;
    case MESSAGE_DELAYED:
    case MESSAGE_ROUND_FAILED:
        all_gather_receive(bootstrap->gather, sender, message);
        break;
    case MESSAGE_GONE:
    case MESSAGE_SHRUNK:
    case MESSAGE_FAILED:
    case MESSAGE_HEALTH:
        membership_receive(bootstrap->membership, message);
        break;
    case MESSAGE_NOTICE:
        messages_receive_notice(bootstrap->messages, message);
        break;
    case MESSAGE_VOTE:
        agreement_receive(bootstrap->agreement, message);
        break;
    default:
        break;
    }
    if (fd >= 0)
        close(fd);
}

static void on_local_message(void *user, const struct local_message *message)
{
    struct bootstrap *bootstrap = user;
    pthread_mutex_lock(&bootstrap->session->lock);
    dispatch(bootstrap, message->envelope.sender, &message->head, message->fd, message->fd_lost);
    pthread_mutex_unlock(&bootstrap->session->lock);
}

static void on_link_message(void *user, int sender, const struct sock_message *message)
{
    struct bootstrap *bootstrap = user;
    membership_note_heard(bootstrap->membership, sender);
    dispatch(bootstrap, sender, message, -1, false);
}

static void on_refusal(void *user, int peer)
{
    membership_note_refusal(((struct bootstrap *)user)->membership, peer);
}

static void on_peer_exit(void *user, int peer, bool may_continue)
{
    membership_note_exit(((struct bootstrap *)user)->membership, peer, may_continue);
}

static void on_caller(void *user, const struct accepted *caller)
{
    const struct bootstrap *bootstrap = user;
    if (caller->ticket != TICKET_WATCH)
        server_admit(bootstrap->server, caller);
    else if (caller->version == WIRE_VERSION)
        watches_admit(bootstrap->watches, caller);
}

/* Votes come first, since the gossip of a rank's departure must not overtake its decision. */
static void on_neighbour(void *user, struct tcp_link *link)
{
    const struct bootstrap *bootstrap = user;
    agreement_replay(bootstrap->agreement, link);
    membership_replay(bootstrap->membership, link);
    all_gather_replay(bootstrap->gather, link);
    messages_replay_notices(bootstrap->messages, link);
}

/* ---- The thread ---- */

static void begin_turn(struct bootstrap *bootstrap)
{
    poll_set_clear(&bootstrap->polls);
    if (!bootstrap->session->spans_hosts)
        return;
    links_polls(bootstrap->links, &bootstrap->polls);
    watches_polls(bootstrap->watches, &bootstrap->polls);
    server_polls(bootstrap->server, &bootstrap->polls);
}

static void serve_tcp(struct bootstrap *bootstrap, bool is_tick)
{
    if (!bootstrap->session->spans_hosts)
        return;
    links_serve(bootstrap->links, &bootstrap->polls, is_tick);
    watches_serve(bootstrap->watches, &bootstrap->polls, is_tick);
    server_serve(bootstrap->server, &bootstrap->polls);
}

static void *run(void *argument)
{
    struct bootstrap *bootstrap = argument;
    struct session *session = bootstrap->session;
    uint64_t next_tick = clock_now() + TICK;
    /* Pairs with the store in bootstrap_leave(), which then wakes this thread by shutting the local listener. */
    while (!atomic_load(&bootstrap->leaving)) {
        begin_turn(bootstrap);
        const uint64_t now = clock_now(), sleep = next_tick > now ? next_tick - now : 0;
        poll_set_wait(&bootstrap->polls, local_peers_polls(bootstrap->local, &bootstrap->polls, sleep));
        const bool is_tick = clock_now() >= next_tick;
        if (is_tick)
            next_tick = clock_now() + TICK;
        local_peers_serve(bootstrap->local, &bootstrap->polls, next_tick);
        serve_tcp(bootstrap, is_tick);
        pthread_mutex_lock(&session->lock);
        membership_serve(bootstrap->membership, is_tick);
        pthread_mutex_unlock(&session->lock);
        if (is_tick && session->events.tick)
            session->events.tick(session->events.user);
    }
    return NULL;
}

/* ---- Joining and leaving ---- */

void bootstrap_raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max)
        return;
    limit.rlim_cur = limit.rlim_max;
    /* If this is forbidden, whoever runs out says so. */
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* The lineage goes first, since another bootstrap's shrink reaches these modules through it. */
static void destroy(struct bootstrap *bootstrap)
{
    lineage_node_destroy(bootstrap->lineage);
    agreement_destroy(bootstrap->agreement);
    free(bootstrap->gather);
    membership_destroy(bootstrap->membership);
    messages_destroy(bootstrap->messages);
    watches_destroy(bootstrap->watches);
    links_destroy(bootstrap->links);
    free(bootstrap->local);
    server_destroy(bootstrap->server);
    session_destroy(bootstrap->session);
    free(bootstrap->polls.all);
    free(bootstrap);
}

static bool create_modules(struct bootstrap *made, struct session *session)
{
    const struct links_handler handler = {made, on_link_message, on_refusal, on_caller, on_neighbour};
    return (made->session = session) && (made->server = server_create(NULL, NULL)) &&
           (made->local = local_peers_create(session, on_local_message, made)) &&
           (made->links = links_create(session, handler)) &&
           (made->watches = watches_create(session, on_peer_exit, made)) &&
           (made->messages = messages_create(session, made->local, made->links)) &&
           (made->membership = membership_create(session, made->local, made->links, made->watches)) &&
           (made->gather = all_gather_create(session, made->local, made->links, made->messages)) &&
           (made->agreement = agreement_create(session, made->local, made->links, made->messages, made->membership)) &&
           (made->lineage = lineage_node_create(session, made->membership));
}

/* The modules come first, so that after the rendezvous the peers can be told of any failure. */
static tutti_status create(const tutti_id *id, int rank, int size, const struct bootstrap_events *events,
                           const char *cause, struct deadline deadline, struct bootstrap **bootstrap)
{
    if (rank < 0 || rank >= size)
        return fail(TUTTI_ERROR_ARGUMENT, "there is no rank %d in a communicator of size %d", rank, size);
    if (size > BOOTSTRAP_MOST_RANKS)
        return fail(TUTTI_ERROR_UNSUPPORTED, "rank %d has size %d, but at most %d ranks can meet", rank, size,
                    BOOTSTRAP_MOST_RANKS);
    struct bootstrap *made = calloc(1, sizeof *made);
    const tutti_status status =
        made && create_modules(made, session_create(rank, size, events))
            ? join(id, made->session, cause, deadline)
            : fail(TUTTI_ERROR_SYSTEM, "rank %d has no memory for a communicator of %d ranks", rank, size);
    if (status == TUTTI_OK)
        *bootstrap = made;
    else if (made)
        destroy(made);
    return status;
}

/* Starts the thread, and waits until this rank can reach its neighbours. */
static tutti_status start(struct bootstrap *bootstrap, struct deadline deadline)
{
    struct session *session = bootstrap->session;
    if (session->spans_hosts && !links_start(bootstrap->links))
        return fail_system("rank %d cannot open a descriptor for its bootstrap's thread", session->rank);
    pthread_mutex_lock(&session->lock);
    membership_start(bootstrap->membership);
    tutti_status status = thread_start(&bootstrap->thread, "tutti-bootstrap", run, bootstrap);
    bootstrap->has_thread = status == TUTTI_OK;
    struct rank_list awaited;
    bool warned = false;
    while (status == TUTTI_OK && (status = links_check_connected(bootstrap->links, deadline, &awaited)) == TUTTI_OK &&
           awaited.count)
        status = messages_wait(bootstrap->messages, &awaited, deadline, &warned);
    /* A rank that dies before it is watched counts against the survivors. That is safe, so it fails no init. */
    const struct deadline soon = deadline_after(WATCHES_WITHIN, deadline.abort);
    while (status == TUTTI_OK && session->spans_hosts && !watches_are_set(bootstrap->watches) &&
           !deadline_passed(soon) && !deadline_passed(deadline) && !deadline_aborted(deadline))
        session_sleep(session, soon);
    return done(bootstrap, status);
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

tutti_status bootstrap_join(const tutti_id *id, int rank, int size, const struct bootstrap_events *events,
                            struct deadline deadline, struct bootstrap **bootstrap)
{
    tutti_status status = create(id, rank, size, events, NULL, deadline, bootstrap);
    if (status != TUTTI_OK)
        return status;
    struct bootstrap *made = *bootstrap;
    if ((status = start(made, deadline)) == TUTTI_OK) {
        log_join(made->session, deadline);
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
    /* With a cause, the join fails and so leaves nothing to free. */
    if (size > 1)
        create(id, rank, size, NULL, cause, deadline_after(TICK, NULL), &(struct bootstrap *){NULL});
    return status_repeat(status, cause);
}

tutti_status bootstrap_derive_id(struct bootstrap *parent, const int *members, int count, tutti_id *id)
{
    if (!enter(parent))
        return refuse_child(parent);
    return done(parent, lineage_derive_id(parent->lineage, members, count, id));
}

tutti_status bootstrap_note_shrink(struct bootstrap *parent, struct bootstrap *child, tutti_status status)
{
    lineage_note_shrink(parent->lineage, child->lineage, status == TUTTI_OK);
    return status;
}

void bootstrap_note_growth(struct bootstrap *bootstrap, int members)
{
    if (!enter(bootstrap))
        return;
    agreement_note_growth(bootstrap->agreement, members);
    done(bootstrap, TUTTI_OK);
}

/* With the lock. A peer that has no room for this finds our listener shut. */
static void say_local_goodbye(struct bootstrap *bootstrap, struct sock_message goodbye, const char *how)
{
    const struct session *session = bootstrap->session;
    local_peers_retry(bootstrap->local);
    const struct deadline soon = deadline_after(LOCAL_GOODBYE_WITHIN, NULL);
    for (int distance = 1; distance < session->size; distance++)
        if (session_is_local(session, session_rank_at(session, distance)))
            local_peers_send(bootstrap->local, session_rank_at(session, distance), goodbye, how, -1, soon);
}

/* With the lock, once the thread has ended. */
static void say_remote_goodbye(struct bootstrap *bootstrap, struct sock_message goodbye, const char *how)
{
    links_announce(bootstrap->links, goodbye, how);
    const struct deadline soon = deadline_after(REMOTE_GOODBYE_WITHIN, NULL);
    while (!deadline_passed(soon) && !links_are_done(bootstrap->links)) {
        pthread_mutex_unlock(&bootstrap->session->lock);
        begin_turn(bootstrap);
        poll_set_wait(&bootstrap->polls, deadline_slice(soon));
        serve_tcp(bootstrap, true);
        pthread_mutex_lock(&bootstrap->session->lock);
    }
}

void bootstrap_leave(struct bootstrap *bootstrap, const char *how)
{
    if (!bootstrap || !is_ours(bootstrap))
        return;
    how = how ? how : "left";
    struct session *session = bootstrap->session;
    const bool has_relatives = lineage_continues(bootstrap->lineage);
    pthread_mutex_lock(&session->lock);
    /* The goodbye may reach a rank that this one has listed before the vote does. */
    const struct sock_message goodbye =
        membership_goodbye(session->rank, how, has_relatives || agreement_has_accused(bootstrap->agreement));
    say_local_goodbye(bootstrap, goodbye, how);
    pthread_mutex_unlock(&session->lock);
    atomic_store(&bootstrap->leaving, true); /* pairs with the load in run() */
    listener_shut(session->local_listener);
    if (bootstrap->has_thread)
        pthread_join(bootstrap->thread, NULL);
    pthread_mutex_lock(&session->lock);
    say_remote_goodbye(bootstrap, goodbye, how);
    pthread_mutex_unlock(&session->lock);
    destroy(bootstrap);
}

/* ---- What it knows ---- */

uint64_t bootstrap_hash(const struct bootstrap *bootstrap)
{
    return bootstrap->session->roster->session;
}

struct secret bootstrap_secret(const struct bootstrap *bootstrap)
{
    const uint64_t hash = bootstrap_hash(bootstrap);
    return secret_derive(secret_derive_text(bootstrap->session->secret, "users"), &hash, sizeof hash);
}

int bootstrap_host_count(const struct bootstrap *bootstrap)
{
    return (int)bootstrap->session->roster->host_count;
}

int bootstrap_host(const struct bootstrap *bootstrap, int rank)
{
    return session_host(bootstrap->session, rank);
}

const char *bootstrap_host_name(const struct bootstrap *bootstrap, int rank)
{
    return session_host_name(bootstrap->session, rank);
}

int bootstrap_process(const struct bootstrap *bootstrap, int rank)
{
    return bootstrap->session->roster->entries[rank].process.pid;
}

enum bootstrap_departure bootstrap_departure(struct bootstrap *bootstrap, int rank)
{
    struct session *session = bootstrap->session;
    pthread_mutex_lock(&session->lock);
    const enum bootstrap_departure departure =
        session->ranks[rank].gone ? session->ranks[rank].departure : BOOTSTRAP_PRESENT;
    pthread_mutex_unlock(&session->lock);
    return departure;
}

enum bootstrap_health bootstrap_health(const struct bootstrap *bootstrap, int rank)
{
    return session_health(bootstrap->session, rank);
}

const char *bootstrap_describe_silent(const struct bootstrap *bootstrap, char text[BOOTSTRAP_STOPPED_BYTES])
{
    return session_describe_silent(bootstrap->session, text);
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
    return done(bootstrap, all_gather_run(bootstrap->gather, MESSAGE_GATHER, mine, bytes, all, deadline));
}

tutti_status bootstrap_agree(struct bootstrap *bootstrap, tutti_status mine, struct deadline deadline)
{
    if (!enter(bootstrap))
        return mine == TUTTI_OK ? refuse_child(bootstrap) : mine;
    if (mine == TUTTI_OK)
        return done(bootstrap, all_gather_run(bootstrap->gather, MESSAGE_AGREE, NULL, 0, NULL, deadline));
    all_gather_fail(bootstrap->gather, mine, tutti_last_error(), deadline);
    return done(bootstrap, mine);
}

tutti_status bootstrap_list_lost(struct bootstrap *bootstrap, bool silent_too, int *lost, int *count)
{
    *count = 0;
    if (!enter(bootstrap))
        return refuse_child(bootstrap);
    return done(bootstrap,
                agreement_run(bootstrap->agreement, false, silent_too, lost, count, deadline_after(0, NULL)));
}

tutti_status bootstrap_agree_lost(struct bootstrap *bootstrap, bool silent_too, int *lost, int *count,
                                  struct deadline deadline)
{
    *count = 0;
    if (!enter(bootstrap))
        return refuse_child(bootstrap);
    return done(bootstrap, agreement_run(bootstrap->agreement, true, silent_too, lost, count, deadline));
}

/* ---- Messages ---- */

static tutti_status enter_for_message(const struct bootstrap *bootstrap, int peer, int lowest_peer, int tag,
                                      size_t bytes)
{
    const int size = bootstrap->session->size;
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
    return done(bootstrap, messages_send(bootstrap->messages, peer, tag, data, bytes, fd, deadline));
}

bool bootstrap_post(struct bootstrap *bootstrap, int peer, int tag, const void *data, size_t bytes,
                    struct deadline deadline)
{
    if (enter_for_message(bootstrap, peer, 0, tag, bytes) != TUTTI_OK)
        return false;
    const bool is_sent = messages_post(bootstrap->messages, peer, tag, data, bytes, deadline);
    done(bootstrap, TUTTI_OK);
    return is_sent;
}

tutti_status bootstrap_receive(struct bootstrap *bootstrap, int *peer, int tag, void *data, size_t bytes, int *fd,
                               struct deadline deadline)
{
    if (fd)
        *fd = -1;
    const tutti_status status = enter_for_message(bootstrap, *peer, BOOTSTRAP_ANY_RANK, tag, bytes);
    if (status != TUTTI_OK)
        return status;
    return done(bootstrap, messages_receive(bootstrap->messages, peer, tag, data, bytes, fd, deadline));
}

void bootstrap_announce_failure(struct bootstrap *bootstrap, tutti_status status, const char *cause)
{
    if (!enter(bootstrap))
        return;
    membership_announce_failure(bootstrap->membership, status, cause);
    pthread_mutex_unlock(&bootstrap->session->lock);
}

void bootstrap_spread(struct bootstrap *bootstrap, uint64_t key, const void *notice)
{
    if (!enter(bootstrap))
        return;
    messages_spread(bootstrap->messages, key, notice);
    pthread_mutex_unlock(&bootstrap->session->lock);
}
