/* Static locks that a forked child never finds held. A plain static mutex would hang it. This module uses nothing else,
 * so the drop-ins and the Python module have copies of their own. */
#ifndef TUTTI_BASE_GLOBAL_LOCK_H
#define TUTTI_BASE_GLOBAL_LOCK_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

struct global_lock {
    pthread_mutex_t mutex;
    void (*in_child)(void); /* may be NULL; runs in a forked child, before it has a second thread */
    bool reset_on_fork;
    atomic_bool listed;
    struct global_lock *next;
};

/* fork() takes this kind too, so the child finds whole what it guards. Take no other global lock while holding it; the
 * log takes one. */
#define GLOBAL_LOCK_INIT(in_child) {PTHREAD_MUTEX_INITIALIZER, in_child, false, false, NULL}

/* fork() does not wait for this kind, and the child gets it unlocked. Its holder may block, log and take other locks.
 * The child must do without whatever the holder may have left half changed. */
#define GLOBAL_LOCK_RESET_ON_FORK(in_child) {PTHREAD_MUTEX_INITIALIZER, in_child, true, false, NULL}

void global_lock_take(struct global_lock *lock);
void global_lock_drop(struct global_lock *lock);

#endif
