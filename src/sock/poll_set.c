#include "sock/poll_set.h"

#include <stdlib.h>

#include "base/clock.h"

int poll_set_add(struct poll_set *polls, const struct pollfd *some, int count)
{
    int place = polls->count;
    if (place + count > polls->room) {
        int room = 2 * (place + count);
        struct pollfd *grown = realloc(polls->all, (size_t)room * sizeof *grown);
        if (!grown) {
            polls->incomplete = true;
            return place;
        }
        polls->all = grown;
        polls->room = room;
    }
    for (int i = 0; i < count; i++)
        polls->all[polls->count++] = some[i];
    return place;
}

void poll_set_wait(struct poll_set *polls, uint64_t nanoseconds)
{
    struct timespec sleep = clock_timespec(polls->incomplete ? MILLISECOND : nanoseconds);
    /* It refuses more entries than the process may have descriptors. */
    if (ppoll(polls->all, (nfds_t)polls->count, &sleep, NULL) < 0) {
        polls->incomplete = true;
        clock_sleep(MILLISECOND);
    }
}

bool poll_set_ready(const struct poll_set *polls, int place, int count)
{
    for (int i = place; i < place + count && !polls->incomplete; i++)
        if (polls->all[i].revents)
            return true;
    return polls->incomplete;
}

void poll_set_clear(struct poll_set *polls)
{
    polls->count = 0;
    polls->incomplete = false;
}
