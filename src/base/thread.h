/* The library's own threads, and locks for what they share across the process. */
#ifndef TUTTI_BASE_THREAD_H
#define TUTTI_BASE_THREAD_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "tutti.h"

/* Starts a thread with every signal blocked, so that the program's handlers run on its own threads. `name` shows in ps
 * and debuggers, cut to 15 bytes. The caller joins or detaches it. */
tutti_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Makes one whose timed waits go by clock_in(). */
void thread_init_condition(pthread_cond_t *condition);

/* A static lock that fork() takes too, so that a child never finds it held. Hold only one at a time. */
struct global_lock {
    pthread_mutex_t mutex;
    void (*in_child)(void); /* may be NULL; runs in a forked child, with the lock held */
    atomic_bool listed;
    struct global_lock *next;
};

#define GLOBAL_LOCK_INIT(in_child) {PTHREAD_MUTEX_INITIALIZER, in_child, false, NULL}

void global_lock_take(struct global_lock *lock);
void global_lock_drop(struct global_lock *lock);

#endif
