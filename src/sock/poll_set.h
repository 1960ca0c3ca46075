/* What one thread polls for in one turn of its loop, gathered from several parts. */
#ifndef TUTTI_SOCK_POLL_SET_H
#define TUTTI_SOCK_POLL_SET_H

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

struct poll_set {
    struct pollfd *all; /* the owner's to free() */
    int count, room;
    bool incomplete; /* for lack of memory: the wait is then brief, and everything counts as ready */
};

/* Returns the place of the first. */
int poll_set_add(struct poll_set *polls, const struct pollfd *some, int count);

void poll_set_wait(struct poll_set *polls, uint64_t nanoseconds);

/* After the wait: whether any of these `count` is ready. */
bool poll_set_ready(const struct poll_set *polls, int place, int count);

/* Begins the next turn. */
void poll_set_clear(struct poll_set *polls);

#endif
