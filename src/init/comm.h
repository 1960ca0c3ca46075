/* A communicator, for the files of this folder.
 *
 * Any thread may abort one while others are inside it. So every entry point counts itself as a user, teardown waits for
 * the users to leave, and the struct itself is freed only long after. */
#ifndef TUTTI_INIT_COMM_H
#define TUTTI_INIT_COMM_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "abi/arguments.h"
#include "algo/ids.h"
#include "algo/resources.h"
#include "base/error.h"
#include "bootstrap/bootstrap.h"
#include "device/device.h"
#include "health/history.h"
#include "health/lateness.h"
#include "health/watchdog.h"
#include "init/paths.h"
#include "mem/heaps.h"
#include "select/selector.h"

/* Tags of the control's mail. */
enum { MAIL_HEAP, MAIL_REGION, MAIL_INQUIRY };

/* What is known of a peer that will write no more. */
struct departure {
    tutti_status failure; /* TUTTI_OK if it only left */
    char *text;           /* the failure's cause, or how it left; NULL while it is there */
    char how[64];         /* it left, whether it had failed or not; "" while it is there */
};

struct tutti_comm {
    /* Set before the handle is given out. */
    const char *made_by;
    pid_t process;
    unsigned generation; /* of that process: how many forks lie between it and the first */
    pthread_t maker;
    struct device *device;
    tutti_options options; /* with the settings applied; `name` is our copy */

    /* Set while it is made. */
    atomic_bool placed; /* `rank` and `size` are known */
    int rank, size;
    struct bootstrap *bootstrap;
    struct queue *queue;
    struct context context;
    struct paths paths;
    struct heaps heaps;
    struct dock *dock; /* NULL if it is one domain */
    struct remote remote;
    struct meeting meeting;
    struct roll roll;
    bool mixing;
    struct machine machine;
    struct selector *selector;
    struct resources resources;
    struct regions *regions;
    struct nvls *nvls;   /* NULL unless it was asked for */
    struct trace *trace; /* NULL while tracing is off */
    struct courier *courier;
    bool is_shown; /* in a trace, or to a profiler */
    struct inquiries inquiries;
    struct lateness lateness;

    /* The calling thread's. */
    struct scaled_sum *ops;
    int op_capacity;
    uint64_t calls;
    unsigned buffers_made, channel_sets; /* of the device API, so far */
    struct constraints constraints;      /* of each call: what tutti_comm_set_algorithm() forces */
    struct history history;

    atomic_int status;                         /* TUTTI_IN_PROGRESS, then TUTTI_OK, then the first failure */
    _Atomic(struct tutti_symmetric *) buffers; /* symmetric.c changes the list */
    atomic_int users;
    atomic_bool made, closed;
    atomic_bool stop_making;
    atomic_bool has_had_mail; /* before that, no peer can have finished making it */
    atomic_bool has_departures;
    atomic_int children_in_progress;
    atomic_uint_fast64_t launches;

    pthread_mutex_t lock; /* for the rest */
    struct watch *watch;
    struct making *makings;       /* of its children, in the order of the calls */
    struct departure *departures; /* for each rank; NULL until it is about to join */
    bool is_seated;               /* `paths` is final, so departures are in the watch */
    bool fault_seen;
    char cause[STATUS_TEXT_BYTES];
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

static inline bool comm_is_asynchronous(const tutti_comm *comm)
{
    return comm->device->backend->streams;
}

#endif
