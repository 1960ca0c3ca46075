/* The library's own threads, and locks for what they share across the process. */
#ifndef TUTTI_BASE_THREAD_H
#define TUTTI_BASE_THREAD_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/global_lock.h"
#include "tutti.h"

/* Starts a thread with every signal blocked, so that the program's handlers run on its own threads. `name` shows in ps
 * and debuggers, cut to 15 bytes. The caller joins or detaches it. */
tutti_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Makes one whose timed waits go by clock_in(). */
void thread_init_condition(pthread_cond_t *condition);

#endif
