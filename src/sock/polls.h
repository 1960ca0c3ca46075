/* What one thread polls for in one turn of its loop, gathered from several parts. */
#ifndef TUTTI_SOCK_POLLS_H
#define TUTTI_SOCK_POLLS_H

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

struct polls {
    struct pollfd *all;
    int count, room;
    bool incomplete; /* for lack of memory: the wait is then brief, and everything counts as ready */
};

/* Returns the place of the first. */
int polls_add(struct polls *polls, const struct pollfd *some, int count);

void polls_wait(struct polls *polls, uint64_t nanoseconds);

/* After the wait: whether any of these `count` is ready. */
bool polls_ready(const struct polls *polls, int place, int count);

/* Begins the next turn. */
void polls_clear(struct polls *polls);
void polls_free(struct polls *polls);

#endif
