#include "proxy/fifo.h"

#include <stdlib.h>

#include "base/error.h"

/* The slots come first, and then the count of those that are done. */
static size_t done_offset(const struct ring *ring)
{
    return (ring->mask + 1) * sizeof(tutti_request);
}

static const tutti_request *slot_of(const struct ring *ring, uint64_t ticket)
{
    return (const tutti_request *)ring->memory.host + (ticket & ring->mask);
}

/* Pairs with the load in tutti_queue_has_done(). */
static void tell_done(const struct ring *ring)
{
    __atomic_store_n((uint64_t *)(ring->memory.host + done_offset(ring)), ring->done, __ATOMIC_RELEASE);
}

tutti_status ring_open(struct ring *ring, struct device *device, uint32_t depth, uint64_t first_ticket)
{
    ring->mask = depth - 1;
    ring->started = ring->done = first_ticket;
    ring->receipts = calloc(depth, sizeof *ring->receipts);
    if (!ring->receipts)
        return fail_system("cannot allocate a queue of %u requests", depth);
    const tutti_status status = pinned_create(device, done_offset(ring) + sizeof(uint64_t), &ring->memory, NULL);
    if (status == TUTTI_OK)
        tell_done(ring);
    return status;
}

void ring_close(struct ring *ring, struct device *device)
{
    pinned_free(device, ring->memory);
    free(ring->receipts);
}

tutti_queue ring_queue(const struct ring *ring, uint64_t *tickets)
{
    char *memory = ring->memory.on_device;
    return (tutti_queue){(tutti_request *)memory, (const uint64_t *)(memory + done_offset(ring)), tickets, ring->mask};
}

bool ring_start(struct ring *ring, uint64_t (*start)(void *user, const tutti_request *request), void *user)
{
    const uint64_t first = ring->started;
    /* The load pairs with the store in tutti_queue_post(). */
    while (__atomic_load_n(&slot_of(ring, ring->started)->head, __ATOMIC_ACQUIRE) >> 32 ==
           (uint32_t)(ring->started + 1)) {
        ring->receipts[ring->started & ring->mask] = start(user, slot_of(ring, ring->started));
        ring->started++;
    }
    return ring->started != first;
}

bool ring_retire(struct ring *ring, bool (*is_done)(void *user, const tutti_request *request, uint64_t receipt),
                 void *user)
{
    const uint64_t first = ring->done;
    while (ring->done != ring->started &&
           is_done(user, slot_of(ring, ring->done), ring->receipts[ring->done & ring->mask]))
        ring->done++;
    if (ring->done != first)
        tell_done(ring);
    return ring->done != first;
}
