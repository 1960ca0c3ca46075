/* What the modules of one bootstrap have in common after init: the roster and the listeners, which never change, one
 * lock, and a read-only view of the membership. bootstrap.c owns the session, and it outlives the modules. Each keeps
 * its own state under this lock, and its functions are called with the lock held unless its header says otherwise. */
#ifndef TUTTI_BOOTSTRAP_SESSION_H
#define TUTTI_BOOTSTRAP_SESSION_H

#include <pthread.h>
#include <sys/types.h>

#include "base/clock.h"
#include "bootstrap/protocol.h"
#include "bootstrap/rendezvous.h"
#include "bootstrap/types.h"
#include "sock/dial.h"
#include "sock/listener.h"

#define TICK (100 * MILLISECOND)

enum { HOW_BYTES = 96 };

/* A rank's health is a count of changes times HEALTHS plus its enum bootstrap_health, so the greater is the newer. */
enum { HEALTHS = 4 };

/* What is known of a rank. Only membership.c writes it. */
struct rank_state {
    atomic_uint_fast64_t health; /* orders nothing: it is atomic so that session_health() needs no lock */
    enum bootstrap_departure departure;
    bool gone;         /* it has departed, and its last messages are in */
    bool may_continue; /* it may have carried on in another communicator, even if it has departed from this one */
    bool exit_seen;    /* a watch has proved its exit, though it may not count as departed yet */
    uint64_t due;      /* when a departed rank is gone at the latest; before that, when a suspect has departed; or 0 */
    char how[HOW_BYTES];
    tutti_status failure; /* what it announced, with */
    char *cause;          /* this; or NULL */
};

struct session {
    int rank, size;
    bool spans_hosts;
    pid_t owner; /* in a forked child, the bootstrap is a copy with no thread */
    struct secret secret;
    struct bootstrap_events events;
    struct roster *roster;
    struct listener *local_listener, *tcp_listener; /* the second is NULL on one host */

    pthread_mutex_t lock;           /* never held during an event */
    pthread_cond_t changed;         /* anything that a caller may wait for */
    const struct rank_state *ranks; /* by rank */
    bool dropped_message;           /* for lack of memory: it never comes again, so every wait fails */

    struct process *processes[]; /* by rank; NULL for one that cannot be watched, as on another host */
};

/* NULL if there is no memory. `events` may be NULL. Until join(), the modules can only be created and destroyed. */
struct session *session_create(int rank, int size, const struct bootstrap_events *events);
void session_destroy(struct session *session);

/* Until `changed` is signalled, for a slice of the deadline at most. */
void session_sleep(struct session *session, struct deadline deadline);

static inline bool session_has_departed(const struct session *session, int rank)
{
    return session->ranks[rank].departure != BOOTSTRAP_PRESENT;
}

/* A closed port is no proof: the rank may be alive behind a firewall, or may have carried on before it exited. */
static inline bool session_has_proof(const struct session *session, int rank)
{
    return session_has_departed(session, rank) && session->ranks[rank].departure != BOOTSTRAP_PORT_CLOSED;
}

/* ---- These need no lock ---- */

/* Starts a dial to that rank's listener, at some of its addresses. NULL if there is no memory. */
struct tcp_dial *session_dial(const struct session *session, int peer, const struct endpoint *endpoint, uint64_t ticket,
                              const void *note, size_t bytes);

static inline int session_host(const struct session *session, int rank)
{
    return (int)session->roster->entries[rank].host;
}

static inline const char *session_host_name(const struct session *session, int rank)
{
    return session->roster->entries[rank].host_name;
}

static inline bool session_is_local(const struct session *session, int rank)
{
    return session_host(session, rank) == session_host(session, session->rank);
}

/* The rank that many places after this one, or before it. */
static inline int session_rank_at(const struct session *session, int distance)
{
    return (session->rank + session->size + distance) % session->size;
}

/* As bootstrap_health() and bootstrap_describe_silent(). */
enum bootstrap_health session_health(const struct session *session, int rank);
const char *session_describe_silent(const struct session *session, char text[BOOTSTRAP_STOPPED_BYTES]);

#endif
