#include "health/alarm.h"

#include <pthread.h>
#include <stdlib.h>

/* The release stores to the page pair with the kernels' loads in look_around(). */
struct alarm {
    pthread_mutex_t lock;
    struct status_page *page;
    const struct placement *placement;
};

struct alarm *alarm_create(void)
{
    struct alarm *alarm = calloc(1, sizeof *alarm);
    if (alarm)
        pthread_mutex_init(&alarm->lock, NULL);
    return alarm;
}

void alarm_attach(struct alarm *alarm, struct status_page *status_page, const struct placement *placement)
{
    pthread_mutex_lock(&alarm->lock);
    alarm->page = status_page;
    alarm->placement = placement;
    pthread_mutex_unlock(&alarm->lock);
}

/* With the lock held. */
static void set_bit(struct alarm *alarm, uint64_t bit)
{
    if (alarm->page)
        __atomic_store_n(&alarm->page->alarm, alarm->page->alarm | bit, __ATOMIC_RELEASE);
}

void alarm_abort(struct alarm *alarm)
{
    pthread_mutex_lock(&alarm->lock);
    set_bit(alarm, ALARM_ABORT);
    pthread_mutex_unlock(&alarm->lock);
}

void alarm_mark_gone(struct alarm *alarm, int rank)
{
    pthread_mutex_lock(&alarm->lock);
    const int member = alarm->placement ? placement_member(alarm->placement, rank) : -1;
    if (member >= 0 && !alarm->page->gone[member])
        __atomic_store_n(&alarm->page->gone[member], 1, __ATOMIC_RELEASE);
    set_bit(alarm, ALARM_GONE);
    pthread_mutex_unlock(&alarm->lock);
}

void alarm_tick(struct alarm *alarm)
{
    pthread_mutex_lock(&alarm->lock);
    for (uint64_t *ticks = alarm->page->gone; ticks < alarm->page->gone + MAX_RANKS; ticks++)
        if (*ticks && *ticks < LONG_GONE)
            __atomic_store_n(ticks, *ticks + 1, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&alarm->lock);
}
