#include "device/deferred_free.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"

#define CALLER_WAITS (100 * MILLISECOND)
#define EXIT_WAITS SECOND

struct deferred_free {
    void (*release)(void *argument);
    alignas(max_align_t) char argument[];
};

/* Its changes pair with the load in await_at_exit(). */
static atomic_int running;

static void forget_in_child(void)
{
    atomic_store(&running, 0);
}

/* The driver's own exit handlers must not run under a thread that is merely slow. */
static void await_at_exit(void)
{
    for (const uint64_t start = clock_now(); atomic_load(&running) && clock_now() - start < EXIT_WAITS;)
        clock_sleep(MILLISECOND);
}

static void install_handlers(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
    atexit(await_at_exit);
}

static void *run(void *argument)
{
    struct deferred_free *deferred = argument;
    deferred->release(deferred->argument);
    free(deferred);
    atomic_fetch_sub(&running, 1);
    return NULL;
}

/* With no memory or thread to spare, waiting is better than leaking. */
void deferred_free(void (*release)(void *argument), void *argument, size_t bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    struct deferred_free *deferred = malloc(sizeof *deferred + bytes);
    if (!deferred) {
        release(argument);
        return;
    }
    deferred->release = release;
    memcpy(deferred->argument, argument, bytes);
    atomic_fetch_add(&running, 1);
    pthread_t thread;
    if (thread_start(&thread, "tutti-sweeper", run, deferred) != TUTTI_OK) {
        run(deferred);
        return;
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const struct timespec until = clock_timespec(now.tv_sec * SECOND + now.tv_nsec + CALLER_WAITS);
    if (pthread_timedjoin_np(thread, NULL, &until) != 0)
        pthread_detach(thread);
}
