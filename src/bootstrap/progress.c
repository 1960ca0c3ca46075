#include "bootstrap/progress.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/thread.h"
#include "bootstrap/heartbeat.h"
#include "bootstrap/server.h"

#define LOCAL_GOODBYE_WITHIN (20 * MILLISECOND)
#define REMOTE_GOODBYE_WITHIN (250 * MILLISECOND)

struct progress_thread {
    struct bootstrap_modules modules;
    struct local_peers *local;
    struct tcp_links *links;
    struct heartbeat *heartbeat;
    struct rendezvous_server *server; /* for the children of which this is rank 0 */
    struct poll_set polls;
    pthread_t thread;
    bool has_thread, keeps_listening;
    atomic_bool leaving;
};

/* ---- What arrives ---- */

static void store(const struct bootstrap_modules *modules, int sender, const struct sock_message *message, int fd,
                  bool fd_lost)
{
    struct stored_message *stored = stored_message_create(sender, *message, message_body(message), fd);
    if (!stored) {
        modules->session->dropped_message = true;
        return;
    }
    stored->fd_lost |= fd_lost;
    if (message->kind == MESSAGE_TAGGED)
        messages_deliver(modules->messages, stored);
    else
        all_gather_deliver(modules->gather, stored);
}

/* With the lock. Takes over `fd`, which may be -1. */
static void dispatch(const struct bootstrap_modules *modules, int sender, const struct sock_message *message, int fd,
                     bool fd_lost)
{
    switch (message->kind) {
    case MESSAGE_TAGGED:
    case MESSAGE_GATHER:
    case MESSAGE_AGREE:
        store(modules, sender, message, fd, fd_lost);
        return;
    case MESSAGE_DELAYED:
    case MESSAGE_ROUND_FAILED:
        all_gather_receive(modules->gather, sender, message);
        break;
    case MESSAGE_GONE:
    case MESSAGE_SHRUNK:
    case MESSAGE_FAILED:
    case MESSAGE_HEALTH:
        membership_receive(modules->membership, message);
        break;
    case MESSAGE_NOTICE:
        notices_receive(modules->notices, message);
        break;
    case MESSAGE_VOTE:
        agreement_receive(modules->agreement, message);
        break;
    default:
        break;
    }
    if (fd >= 0)
        close(fd);
}

static void on_local_message(void *user, const struct local_message *message)
{
    struct progress_thread *progress = user;
    session_lock(progress->modules.session);
    dispatch(&progress->modules, message->envelope.sender, &message->head, message->fd, message->fd_lost);
    session_unlock(progress->modules.session);
}

static void on_link_message(void *user, int sender, const struct sock_message *message)
{
    struct progress_thread *progress = user;
    heartbeat_note(progress->heartbeat, sender);
    dispatch(&progress->modules, sender, message, -1, false);
}

static void on_child_caller(void *user, const struct accepted *caller)
{
    server_admit(((struct progress_thread *)user)->server, caller);
}

static void on_refusal(void *user, int peer, bool has_died)
{
    membership_note_refusal(((struct progress_thread *)user)->modules.membership, peer, has_died);
}

/* Votes come first, since the gossip of a rank's departure must not overtake its decision. */
static void on_neighbour(void *user, struct tcp_link *link)
{
    const struct bootstrap_modules *modules = &((struct progress_thread *)user)->modules;
    agreement_replay(modules->agreement, link);
    membership_replay(modules->membership, link);
    all_gather_replay(modules->gather, link);
    notices_replay(modules->notices, link);
}

/* ---- The thread ---- */

static void begin_turn(struct progress_thread *progress)
{
    poll_set_clear(&progress->polls);
    if (!progress->modules.session->spans_hosts)
        return;
    links_polls(progress->links, &progress->polls);
    server_polls(progress->server, &progress->polls);
}

static void serve_tcp(struct progress_thread *progress, bool is_tick)
{
    if (!progress->modules.session->spans_hosts)
        return;
    links_serve(progress->links, &progress->polls, is_tick);
    server_serve(progress->server, &progress->polls);
}

static void end_turn(struct progress_thread *progress, bool is_tick)
{
    struct session *session = progress->modules.session;
    session_lock(session);
    membership_settle(progress->modules.membership);
    if (is_tick) {
        membership_tick(progress->modules.membership);
        membership_settle(progress->modules.membership);
        local_peers_retry(progress->local);
        if (session->spans_hosts)
            heartbeat_tick(progress->heartbeat);
    }
    session_unlock(session);
    if (is_tick && session->events.tick)
        session->events.tick(session->events.user);
}

static void *run(void *argument)
{
    struct progress_thread *progress = argument;
    uint64_t next_tick = clock_now() + TICK;
    /* Pairs with the store in progress_leave(), which then wakes this thread by shutting the local listener. */
    while (!atomic_load(&progress->leaving)) {
        begin_turn(progress);
        const uint64_t now = clock_now(), sleep = next_tick > now ? next_tick - now : 0;
        poll_set_wait(&progress->polls, local_peers_polls(progress->local, &progress->polls, sleep));
        const bool is_tick = clock_now() >= next_tick;
        if (is_tick)
            next_tick = clock_now() + TICK;
        local_peers_serve(progress->local, &progress->polls, next_tick);
        serve_tcp(progress, is_tick);
        end_turn(progress, is_tick);
    }
    return NULL;
}

/* ---- Its life ---- */

static bool create_modules(struct progress_thread *progress)
{
    struct bootstrap_modules *modules = &progress->modules;
    struct session *session = modules->session;
    const struct links_handler handler = {progress, on_link_message, on_child_caller, on_refusal, on_neighbour};
    struct local_peers *local = NULL;
    struct tcp_links *links = NULL;
    return session && (progress->server = server_create(NULL, NULL)) &&
           (local = progress->local = local_peers_create(session, on_local_message, progress)) &&
           (links = progress->links = links_create(session, handler)) &&
           (modules->messages = messages_create(session, local, links)) &&
           (modules->membership = membership_create(session, local, links)) &&
           (modules->notices = notices_create(session, local, links)) &&
           (modules->gather = all_gather_create(session, local, links, modules->messages)) &&
           (modules->agreement = agreement_create(session, local, links, modules->messages)) &&
           (modules->lineage = lineage_node_create(session, modules->membership)) &&
           (progress->heartbeat =
                heartbeat_create(session, links, modules->membership, agreement_voted_out(modules->agreement)));
}

/* The lineage goes first, since another bootstrap's shrink reaches these modules through it. */
void progress_destroy(struct progress_thread *progress)
{
    if (!progress)
        return;
    const struct bootstrap_modules *modules = &progress->modules;
    lineage_node_destroy(modules->lineage, progress->keeps_listening ? modules->session->tcp_listener : NULL);
    if (progress->keeps_listening)
        modules->session->tcp_listener = NULL;
    heartbeat_destroy(progress->heartbeat);
    agreement_destroy(modules->agreement);
    all_gather_destroy(modules->gather);
    notices_destroy(modules->notices);
    membership_destroy(modules->membership);
    messages_destroy(modules->messages);
    links_destroy(progress->links);
    local_peers_destroy(progress->local);
    server_destroy(progress->server);
    session_destroy(modules->session);
    poll_set_free(&progress->polls);
    free(progress);
}

struct progress_thread *progress_create(const struct joiner *joiner, const struct bootstrap_events *events,
                                        struct bootstrap_modules *modules)
{
    struct progress_thread *progress = calloc(1, sizeof *progress);
    if (progress)
        progress->modules.session = session_create(joiner->rank, joiner->size, joiner->secret, events);
    if (!progress || !create_modules(progress)) {
        progress_destroy(progress);
        return NULL;
    }
    *modules = progress->modules;
    return progress;
}

tutti_status progress_start(struct progress_thread *progress, const struct joined *joined, struct deadline deadline)
{
    struct session *session = progress->modules.session;
    session_begin(session, joined->roster, joined->local_listener, joined->tcp_listener);
    if (session->spans_hosts && !links_start(progress->links))
        return fail_system("rank %d cannot open a descriptor for its bootstrap's thread", session->rank);
    session_lock(session);
    if (session->spans_hosts)
        heartbeat_find_neighbours(progress->heartbeat);
    membership_note_running(progress->modules.membership);
    tutti_status status = thread_start(&progress->thread, "tutti-bootstrap", run, progress);
    progress->has_thread = status == TUTTI_OK;
    struct rank_list awaited;
    bool warned = false;
    while (status == TUTTI_OK && (status = links_check_connected(progress->links, deadline, &awaited)) == TUTTI_OK &&
           awaited.count)
        status = messages_wait(progress->modules.messages, &awaited, deadline, &warned);
    session_unlock(session);
    return status;
}

/* With the lock. A peer that has no room for this finds our listener shut. */
static void say_local_goodbye(struct progress_thread *progress, struct sock_message goodbye, const char *how)
{
    const struct session *session = progress->modules.session;
    local_peers_retry(progress->local);
    const struct deadline soon = deadline_after(LOCAL_GOODBYE_WITHIN, NULL);
    for (int distance = 1; distance < session->size; distance++)
        if (session_is_local(session, session_rank_at(session, distance)))
            local_peers_send(progress->local, session_rank_at(session, distance), goodbye, how, -1, soon);
}

/* With the lock, once the thread has ended. */
static void say_remote_goodbye(struct progress_thread *progress, struct sock_message goodbye, const char *how)
{
    links_say_goodbye(progress->links, goodbye, how);
    const struct deadline soon = deadline_after(REMOTE_GOODBYE_WITHIN, NULL);
    while (!deadline_passed(soon) && !links_are_done(progress->links)) {
        session_unlock(progress->modules.session);
        begin_turn(progress);
        poll_set_wait(&progress->polls, deadline_slice(soon));
        serve_tcp(progress, true);
        session_lock(progress->modules.session);
    }
}

void progress_leave(struct progress_thread *progress, const char *how)
{
    const struct bootstrap_modules *modules = &progress->modules;
    struct session *session = modules->session;
    const bool has_relatives = lineage_continues(modules->lineage);
    session_lock(session);
    /* The goodbye may reach a rank that this one has listed before the vote does. */
    const struct sock_message goodbye =
        membership_goodbye(session->rank, how, has_relatives || agreement_has_accused(modules->agreement));
    say_local_goodbye(progress, goodbye, how);
    session_unlock(session);
    atomic_store(&progress->leaving, true); /* pairs with the load in run() */
    listener_shut(session->local_listener);
    if (progress->has_thread)
        pthread_join(progress->thread, NULL);
    session_lock(session);
    say_remote_goodbye(progress, goodbye, how);
    /* A peer that was paused with its clock cannot tell how long it was away. If it found this port closed, it would
     * count this rank as dead and carry on. At a port that accepts and never answers, it counts it as silent. */
    progress->keeps_listening = session->spans_hosts && agreement_has_silent_peers(modules->agreement);
    session_unlock(session);
}
