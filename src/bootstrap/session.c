#include "bootstrap/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/thread.h"

struct session *session_create(int rank, int size, const struct bootstrap_events *events)
{
    struct session *session = calloc(1, sizeof *session + (size_t)size * sizeof(struct process *));
    if (!session)
        return NULL;
    *session = (struct session){rank, size, .owner = getpid()};
    if (events)
        session->events = *events;
    pthread_mutex_init(&session->lock, NULL);
    thread_init_condition(&session->changed);
    return session;
}

void session_destroy(struct session *session)
{
    if (!session)
        return;
    for (int rank = 0; rank < session->size; rank++)
        process_release(session->processes[rank]);
    pthread_cond_destroy(&session->changed);
    pthread_mutex_destroy(&session->lock);
    listener_close(session->local_listener);
    listener_close(session->tcp_listener);
    free(session->roster);
    free(session);
}

void session_sleep(struct session *session, struct deadline deadline)
{
    struct timespec until = clock_in(deadline_slice(deadline));
    pthread_cond_timedwait(&session->changed, &session->lock, &until);
}

enum bootstrap_health session_health(const struct session *session, int rank)
{
    if (!session->processes[rank])
        return (enum bootstrap_health)(session->ranks[rank].health % HEALTHS);
    const bool is_own = session->roster->entries[rank].process.pid == session->owner;
    return !is_own && process_is_stopped(session->processes[rank]) ? BOOTSTRAP_STOPPED : BOOTSTRAP_RUNNING;
}

const char *session_describe_silent(const struct session *session, char text[BOOTSTRAP_STOPPED_BYTES])
{
    struct rank_list silent[BOOTSTRAP_UNREACHABLE + 1] = {{0}};
    for (int rank = 0; rank < session->size; rank++)
        rank_list_add(&silent[session_health(session, rank)], rank);
    const struct rank_list *list =
        &silent[silent[BOOTSTRAP_UNREACHABLE].count ? BOOTSTRAP_UNREACHABLE : BOOTSTRAP_STOPPED];
    if (!list->count)
        return "";
    int rank = list->first[0], used = 0;
    const struct roster_entry *entry = &session->roster->entries[rank];
    char address[ADDRESS_TEXT_BYTES];
    if (silent[BOOTSTRAP_UNREACHABLE].count)
        used = snprintf(text, BOOTSTRAP_STOPPED_BYTES, "; rank %d is unreachable (%s does not answer at %s)", rank,
                        entry->host_name, endpoint_text(&entry->endpoint, address));
    else
        used =
            snprintf(text, BOOTSTRAP_STOPPED_BYTES, "; rank %d is stopped (process %d%s%s)", rank, entry->process.pid,
                     session->spans_hosts ? " on " : "", session->spans_hosts ? entry->host_name : "");
    if (list->count > 1)
        snprintf(text + used, BOOTSTRAP_STOPPED_BYTES - (size_t)used, ", with %d more", list->count - 1);
    return text;
}

struct tcp_dial *session_dial(const struct session *session, int peer, const struct endpoint *endpoint, uint64_t ticket,
                              const void *note, size_t bytes)
{
    const struct secret key = handshake_key(rendezvous_listener_secret(session->secret, peer), ticket);
    struct tcp_dial *dial = tcp_dial_start(endpoint, key, ticket, session->rank);
    if (dial)
        tcp_dial_note(dial, note, bytes);
    return dial;
}
