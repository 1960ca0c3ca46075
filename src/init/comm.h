/* A communicator, for init/ and api/.
 *
 * Any thread may abort one while others are inside it. So every entry point counts itself as a user, teardown waits for
 * the users to leave, and the struct itself is freed only long after. */
#ifndef TUTTI_INIT_COMM_H
#define TUTTI_INIT_COMM_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "algo/resources.h"
#include "base/error.h"
#include "health/health.h"
#include "init/paths.h"
#include "mem/snapshot.h"
#include "mem/targets.h"
#include "mem/window.h"
#include "select/selector.h"

/* The bootstrap's tags after those of mem/context.h. */
enum { TAG_STATUS = TAG_REGISTRAR + 1 };

/* As tutti_comm_set_call_options() has read them. */
struct call_options {
    bool are_set, may_fall_back;
    int min_blocks, max_blocks;
    uint64_t excluded; /* a set of algorithms */
    void *event;
};

/* See init/suspend.h. */
struct suspension {
    bool is_on;
    uint32_t resumes; /* that all ranks have tried */
    struct snapshot heap, nvls, slots;
};

static inline void suspension_free(struct suspension *suspension)
{
    snapshot_free(&suspension->heap);
    snapshot_free(&suspension->nvls);
    snapshot_free(&suspension->slots);
}

struct tutti_comm {
    /* Set before the handle is given out. */
    const char *made_by;
    pid_t process;
    unsigned generation; /* of that process: how many forks lie between it and the first */
    pthread_t creator;
    struct device *device;
    tutti_options options; /* with the settings applied; `name` is our copy */
    struct health *health;

    /* Set during init. */
    atomic_bool placed; /* `rank` and `size` are known */
    int rank, size;
    int members; /* of the parent, if this rank has come by a grow of that; or 0 */
    struct bootstrap *bootstrap;
    struct queue *queue;
    struct paths paths;
    struct mem_context memory;
    struct window heaps;
    struct window nvls;              /* the scratch rows, if the machine has a switch */
    char *nvls_refusal;              /* why it has none, if NVLS was asked for */
    struct remote_port *remote_port; /* NULL if it is one domain */
    bool mixing;
    struct machine machine;
    struct selector *selector;
    struct resources resources;
    struct windows *windows;
    struct targets targets;
    struct history *history; /* health's, like the next */
    struct tracing *tracing;

    /* The calling thread's. */
    struct scaled_sum *ops;
    int op_capacity;
    uint64_t calls;
    struct constraints constraints; /* of each call: what tutti_comm_set_algorithm() forces */
    struct call_options call_options;
    struct suspension suspension;
    tutti_id grow_id;
    bool has_grow_id;
    struct signals *signals; /* from the first window on */
    atomic_bool has_put;

    int revoked_peers; /* the bootstrap thread's; see init/credits.h */

    atomic_int users;
    atomic_bool made; /* follows health_is_ready(), and spares each call from asking */
    atomic_bool closed;
    atomic_bool stop_init;
    atomic_bool has_had_message; /* before that, no peer can have finished its init */
    atomic_int children_in_progress;
    atomic_uint_fast64_t launches;
    struct cpu_stream *_Atomic cpu_stream; /* from the first call on TUTTI_CPU_STREAM */

    pthread_mutex_t lock; /* for the rest */
    struct job *jobs;     /* the init jobs of its children, in the order of the calls */
};

/* Counts this thread as a user of a communicator whose init has succeeded, even if it has failed since. `call` is for
 * messages. After a success, call comm_leave(). */
tutti_status comm_enter(tutti_comm *comm, const char *call);

/* The same for one in any state. False if it is closed, or came to this process by a fork; comm_refuse() says which. */
bool comm_hold(tutti_comm *comm);
tutti_status comm_refuse(const tutti_comm *comm, const char *call);
void comm_leave(tutti_comm *comm);

tutti_status comm_refuse_suspended(const tutti_comm *comm);

/* Whether what was made in that generation came to this process by a fork. It shares memory and sockets with the
 * parent's, so the child must leave it alone. */
bool is_inherited(unsigned generation);
tutti_status refuse_inherited(const char *call);

/* The callbacks get the communicator. */
tutti_status comm_allocate(const char *call, struct device *device, tutti_options options,
                           struct health_callbacks callbacks, tutti_comm **allocated);

/* Frees one that has no users and no running work. `how` is for the peers, as in bootstrap_leave(). */
void comm_release(tutti_comm *comm, const char *how);

static inline uint64_t comm_timeout(const tutti_comm *comm)
{
    return (uint64_t)(comm->options.timeout * SECOND);
}

static inline bool comm_is_asynchronous(const tutti_comm *comm)
{
    return comm->device->backend->streams;
}

#endif
