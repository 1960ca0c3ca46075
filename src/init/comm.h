/* A communicator, for the files of this folder.
 *
 * Any thread may abort one while others are inside it. So every entry point counts itself as a user, teardown waits for
 * the users to leave, and the struct itself is freed only long after. */
#ifndef TUTTI_INIT_COMM_H
#define TUTTI_INIT_COMM_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "abi/plan.h"
#include "algo/ids.h"
#include "algo/resources.h"
#include "base/error.h"
#include "bootstrap/bootstrap.h"
#include "device/device.h"
#include "health/health.h"
#include "init/paths.h"
#include "mem/window.h"
#include "select/selector.h"

/* The bootstrap's tags after those of mem/context.h. */
enum { TAG_STATUS = TAG_REGISTRAR + 1 };

struct tutti_comm {
    /* Set before the handle is given out. */
    const char *made_by;
    pid_t process;
    unsigned generation; /* of that process: how many forks lie between it and the first */
    pthread_t creator;
    struct device *device;
    tutti_options options; /* with the settings applied; `name` is our copy */
    struct health *health;

    /* Set while it is made. */
    atomic_bool placed; /* `rank` and `size` are known */
    int rank, size;
    struct bootstrap *bootstrap;
    struct queue *queue;
    struct context context;
    struct paths paths;
    struct window heaps;
    struct remote_port *remote_port; /* NULL if it is one domain */
    struct remote remote;
    struct domain_barrier domain_barrier;
    bool mixing;
    struct machine machine;
    struct selector *selector;
    struct resources resources;
    struct windows *windows;
    struct nvls *nvls;       /* NULL unless it was asked for */
    struct history *history; /* health's, like the next */
    struct tracing *tracing;

    /* The calling thread's. */
    struct scaled_sum *ops;
    int op_capacity;
    uint64_t calls;
    struct constraints constraints; /* of each call: what tutti_comm_set_algorithm() forces */

    int revoked_peers; /* the bootstrap thread's; see init/credits.h */

    atomic_int users;
    atomic_bool made; /* follows health_is_ready(), and spares each call from asking */
    atomic_bool closed;
    atomic_bool stop_init;
    atomic_bool has_had_message; /* before that, no peer can have finished making it */
    atomic_int children_in_progress;
    atomic_uint_fast64_t launches;

    pthread_mutex_t lock; /* for the rest */
    struct job *jobs;     /* of its children, in the order of the calls */
};

/* Counts this thread as a user of a communicator that has been made, even if it has failed since. `call` is for
 * messages. After a success, call comm_leave(). */
tutti_status comm_enter(tutti_comm *comm, const char *call);

/* The same for one in any state. False if it is closed, or came to this process by a fork. */
bool comm_hold(tutti_comm *comm);
void comm_leave(tutti_comm *comm);

/* Whether what was made in that generation came to this process by a fork. It shares memory and sockets with the
 * parent's, so the child must leave it alone. The second function words the refusal. */
bool is_inherited(unsigned generation);
tutti_status refuse_inherited(const char *call);

tutti_status comm_allocate(tutti_comm **comm);

/* Frees one that has no users and no running work. `how` is for the peers, as in bootstrap_leave(). */
void comm_release(tutti_comm *comm, const char *how);

/* As far as init has come. */
struct mem_context comm_mem_context(tutti_comm *comm);

static inline bool comm_is_asynchronous(const tutti_comm *comm)
{
    return comm->device->backend->streams;
}

#endif
