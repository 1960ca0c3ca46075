#include "base/global_lock.h"

static pthread_mutex_t list_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct global_lock *locks;
static bool handlers_installed;

static void before_fork(void)
{
    pthread_mutex_lock(&list_mutex);
    for (struct global_lock *lock = locks; lock; lock = lock->next)
        if (!lock->reset_on_fork)
            pthread_mutex_lock(&lock->mutex);
}

static void after_fork(void)
{
    for (struct global_lock *lock = locks; lock; lock = lock->next)
        if (!lock->reset_on_fork)
            pthread_mutex_unlock(&lock->mutex);
    pthread_mutex_unlock(&list_mutex);
}

static void after_fork_in_child(void)
{
    handlers_installed = true;
    for (struct global_lock *lock = locks; lock; lock = lock->next) {
        if (lock->reset_on_fork)
            pthread_mutex_init(&lock->mutex, NULL);
        if (lock->in_child)
            lock->in_child();
    }
    after_fork();
}

/* glibc runs this again in a child that was forked while it ran. */
static void install_handlers(void)
{
    if (!handlers_installed)
        pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

void global_lock_take(struct global_lock *lock)
{
    /* Pairs with the exchange below. A fork that might miss the lock is held off by list_mutex until it is listed. */
    if (!atomic_load(&lock->listed)) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, install_handlers);
        pthread_mutex_lock(&list_mutex);
        if (!atomic_exchange(&lock->listed, true)) {
            lock->next = locks;
            locks = lock;
        }
        pthread_mutex_unlock(&list_mutex);
    }
    pthread_mutex_lock(&lock->mutex);
}

void global_lock_drop(struct global_lock *lock)
{
    pthread_mutex_unlock(&lock->mutex);
}
