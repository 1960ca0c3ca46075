/* What the modules of health/ know of the rank that they watch. health.c writes it, and they only read it. What
 * it points to is init's, but for the departures, the watchdog and the diagnosis. */
#ifndef TUTTI_HEALTH_RANK_INFO_H
#define TUTTI_HEALTH_RANK_INFO_H

#include <pthread.h>
#include <stdatomic.h>

#include "abi/plan.h"
#include "base/error.h"
#include "bootstrap/bootstrap.h"
#include "device/device.h"
#include "health/history.h"
#include "topo/placement.h"

/* A peer fails at most once, and then leaves at most once. After either it writes no more. The store of each atomic
 * shows the text after it to a thread that loads it. */
struct departure {
    _Atomic tutti_status failure;
    char *cause; /* NULL if there was no memory for it */
    atomic_bool has_left;
    char how[128]; /* completes "rank 2 ..." */
};

struct rank_info {
    /* TUTTI_IN_PROGRESS, then TUTTI_OK, then the first failure. It is stored after `ready` and `cause`, which the store
     * shows to a thread that loads it. */
    _Atomic tutti_status status;
    struct device *device;
    const tutti_options *options;
    const char *made_by;
    pthread_t creator;
    int launcher_rank; /* or -1 */

    /* From health_list(). */
    int rank, size;
    int message_tag;
    uint64_t id_hash; /* until they have met, the id is all that the ranks have in common */

    /* From health_prepare(). */
    struct queue *queue;
    struct status_page *status_page;
    struct departure *departures; /* by rank */
    struct watchdog *watchdog;
    struct diagnosis *diagnosis;

    /* From health_start(). */
    struct bootstrap *bootstrap;
    const struct placement *placement;
    const struct context *context;

    /* From health_set_ready(), whose store of `ready` shows all the fields to a thread that loads it. */
    struct remote_port *remote_port; /* NULL if there is one domain */
    atomic_bool ready;

    atomic_int heap_users; /* threads beside the caller's that copy to or from the heap; -1 while it is suspended */

    atomic_int children;    /* that are being made */
    struct history history; /* the call path writes it */
    char cause[STATUS_TEXT_BYTES];
};

/* False while the heap is suspended. Otherwise it stays until drop_heap(). These two alone write through `info`. */
static inline bool hold_heap(const struct rank_info *info)
{
    atomic_int *users = (atomic_int *)&info->heap_users;
    int count = atomic_load(users);
    while (count >= 0 && !atomic_compare_exchange_weak(users, &count, count + 1))
        continue;
    return count >= 0;
}

static inline void drop_heap(const struct rank_info *info)
{
    atomic_fetch_sub((atomic_int *)&info->heap_users, 1);
}

static inline bool has_departed(const struct rank_info *info, int rank)
{
    return atomic_load(&info->departures[rank].failure) != TUTTI_OK || atomic_load(&info->departures[rank].has_left);
}

static inline const char *how_left(const struct rank_info *info, int rank)
{
    return atomic_load(&info->departures[rank].has_left) ? info->departures[rank].how : NULL;
}

#endif
