#include "sock/polls.h"

#include <stdlib.h>

#include "base/clock.h"

int polls_add(struct polls *polls, const struct pollfd *some, int count)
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

void polls_wait(struct polls *polls, uint64_t nanoseconds)
{
    struct timespec sleep = clock_timespec(polls->incomplete ? MILLISECOND : nanoseconds);
    /* It refuses more entries than the process may have descriptors. */
    if (ppoll(polls->all, (nfds_t)polls->count, &sleep, NULL) < 0) {
        polls->incomplete = true;
        clock_sleep(MILLISECOND);
    }
}

bool polls_ready(const struct polls *polls, int place, int count)
{
    for (int i = place; i < place + count && !polls->incomplete; i++)
        if (polls->all[i].revents)
            return true;
    return polls->incomplete;
}

void polls_clear(struct polls *polls)
{
    polls->count = 0;
    polls->incomplete = false;
}

void polls_free(struct polls *polls)
{
    free(polls->all);
    *polls = (struct polls){0};
}
