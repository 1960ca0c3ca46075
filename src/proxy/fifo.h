/* The host's end of a queue of requests (tutti_device/queue.h). One thread uses it at a time. */
#ifndef TUTTI_PROXY_FIFO_H
#define TUTTI_PROXY_FIFO_H

#include "device/device.h"
#include "tutti_device/queue.h"

struct ring {
    struct pinned memory;
    uint64_t mask;
    uint64_t started, done;
    uint64_t *receipts;
};

/* `depth` is a power of two. The ring starts as zeros, and is closed in any case. Its first `depth` tickets must not
 * pass a multiple of 2^32, where an empty slot would look like a request. */
tutti_status ring_open(struct ring *ring, struct device *device, uint32_t depth, uint64_t first_ticket);
void ring_close(struct ring *ring, struct device *device);

/* For kernels. `tickets` is two words in the device's memory, which both hold the first ticket. */
tutti_queue ring_queue(const struct ring *ring, uint64_t *tickets);

/* Starts every request that has been posted, in the order of the tickets. `start` returns a receipt. Returns whether
 * there was any. */
bool ring_start(struct ring *ring, uint64_t (*start)(void *user, const tutti_request *request), void *user);

/* Tells the kernels of those that are done, from the oldest on. Returns whether there was any. */
bool ring_retire(struct ring *ring, bool (*is_done)(void *user, const tutti_request *request, uint64_t receipt),
                 void *user);

static inline uint32_t request_route(const tutti_request *request)
{
    return (uint32_t)request->head >> 8;
}

static inline uint32_t request_verbs(const tutti_request *request)
{
    return request->head & 0xff;
}

#endif
