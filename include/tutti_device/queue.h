/* Part of tutti_device.h: the ring in which kernels leave requests for the proxy, a thread of the library. Port
 * channels are built on it, and so are Tutti's own kernels across hosts. */
#ifndef TUTTI_DEVICE_QUEUE_H
#define TUTTI_DEVICE_QUEUE_H

#include "primitives.h"

/* A put's words are the offset to, the offset from, and the bytes. A signal follows it. Verb 128 is the library's. */
enum { TUTTI_REQUEST_PUT = 1, TUTTI_REQUEST_SIGNAL = 2 };

typedef struct tutti_request {
    tutti_u64 words[3];
    tutti_u64 head; /* (ticket + 1) << 32 | route << 8 | verbs; written last */
} tutti_request;

/* Any thread takes a ticket, waits until there is room for it, and posts. Tickets count from 0. */
typedef struct tutti_queue {
    tutti_request *slots;  /* in host memory; a ticket's is at ticket & mask */
    const tutti_u64 *done; /* in host memory: the requests before this ticket have finished with their sources */
    tutti_u64 *tickets;    /* in the device's memory: the next ticket, and then a recent value of `done` */
    tutti_u64 mask;
} tutti_queue;

TUTTI_INLINE tutti_u64 tutti_queue_take(tutti_queue queue)
{
    return tutti_fetch_add(queue.tickets, 1);
}

/* Whether all requests before `ticket` are done. Pairs with the proxy's store, or with another thread's here. */
TUTTI_INLINE bool tutti_queue_has_done(tutti_queue queue, tutti_u64 ticket)
{
    if ((long)(tutti_load_acquire(queue.tickets + 1) - ticket) >= 0)
        return true;
    const tutti_u64 done = tutti_load_acquire(queue.done);
    if ((long)(done - ticket) < 0)
        return false;
    tutti_store_release(queue.tickets + 1, done);
    return true;
}

TUTTI_INLINE bool tutti_queue_has_room(tutti_queue queue, tutti_u64 ticket)
{
    return tutti_queue_has_done(queue, ticket - queue.mask);
}

/* Pairs with the proxy's load of the head, so the proxy sees what this thread and its block wrote. */
TUTTI_INLINE void tutti_queue_post(tutti_queue queue, tutti_u64 ticket, tutti_u32 route, tutti_u32 verbs, tutti_u64 a,
                                   tutti_u64 b, tutti_u64 c)
{
    tutti_request *request = queue.slots + (ticket & queue.mask);
    const tutti_pair first = {a, b};
    tutti_store_pair_relaxed(request->words, first);
    tutti_store_relaxed(&request->words[2], c);
    tutti_store_release(&request->head, (ticket + 1) << 32 | route << 8 | verbs);
}

#endif
