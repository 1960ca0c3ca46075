#include "proxy/staging.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"

struct staging {
    struct device *device;
    struct mapping buffer;
    char *host;
    struct proxy_client *worker;
    atomic_size_t undelivered;

    pthread_mutex_t lock; /* for the rest; never held across a call of the driver */
    struct net_arrival *arrivals;
    size_t count, capacity;
};

tutti_status staging_open(struct device *device, struct mapping buffer, struct proxy_client *worker,
                          struct staging **opened)
{
    struct staging *staging = malloc(sizeof *staging);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *host = staging ? mmap(NULL, buffer.bytes, PROT_READ | PROT_WRITE, flags, -1, 0) : MAP_FAILED;
    if (host == MAP_FAILED) {
        free(staging);
        return fail_system("cannot get %zu bytes of host memory to stage a buffer for the network", buffer.bytes);
    }
    *staging = (struct staging){.device = device, .buffer = buffer, .host = host, .worker = worker};
    pthread_mutex_init(&staging->lock, NULL);
    *opened = staging;
    return TUTTI_OK;
}

void staging_close(struct staging *staging)
{
    if (!staging)
        return;
    munmap(staging->host, staging->buffer.bytes);
    pthread_mutex_destroy(&staging->lock);
    free(staging->arrivals);
    free(staging);
}

/* With the lock held. An arrival that continues the last one shares its copy. */
static bool append(struct staging *staging, struct net_arrival arrival)
{
    if (staging->count) {
        struct net_arrival *last = &staging->arrivals[staging->count - 1];
        if (!last->signal && last->offset + last->bytes == arrival.offset) {
            *last = (struct net_arrival){last->offset, last->bytes + arrival.bytes, arrival.signal, arrival.value};
            return true;
        }
    }
    if (staging->count == staging->capacity) {
        struct net_arrival *grown = reallocarray(staging->arrivals, 2 * staging->capacity + 16, sizeof *grown);
        if (!grown)
            return false;
        staging->arrivals = grown;
        staging->capacity = 2 * staging->capacity + 16;
    }
    staging->arrivals[staging->count++] = arrival;
    atomic_fetch_add(&staging->undelivered, 1); /* pairs with staging_has_arrivals(), as proxy_wake() asks */
    return true;
}

static bool note_arrival(void *user, struct net_arrival arrival)
{
    struct staging *staging = user;
    pthread_mutex_lock(&staging->lock);
    const bool noted = append(staging, arrival);
    pthread_mutex_unlock(&staging->lock);
    proxy_wake(staging->worker);
    return noted;
}

struct net_region staging_region(struct staging *staging)
{
    return (struct net_region){staging->host, staging->buffer.bytes, NET_HOST, note_arrival, staging};
}

bool staging_has_arrivals(struct staging *staging)
{
    return staging && atomic_load(&staging->undelivered);
}

tutti_status staging_fetch(struct staging *staging, uint64_t offset, uint64_t bytes)
{
    struct device *device = staging->device;
    return device->backend->copy(device, staging->host + offset, staging->buffer.address + offset, bytes);
}

static tutti_status deliver(struct staging *staging, struct net_arrival arrival)
{
    struct device *device = staging->device;
    const tutti_status status = arrival.bytes ? device->backend->copy(device, staging->buffer.address + arrival.offset,
                                                                      staging->host + arrival.offset, arrival.bytes)
                                              : TUTTI_OK;
    if (status == TUTTI_OK)
        net_store_signal(arrival);
    return status;
}

tutti_status staging_deliver(struct staging *staging)
{
    pthread_mutex_lock(&staging->lock);
    struct net_arrival *arrivals = staging->arrivals;
    const size_t count = staging->count;
    staging->arrivals = NULL;
    staging->count = staging->capacity = 0;
    pthread_mutex_unlock(&staging->lock);

    tutti_status status = TUTTI_OK;
    for (size_t i = 0; i < count && status == TUTTI_OK; i++)
        status = deliver(staging, arrivals[i]);
    free(arrivals);
    /* Pairs with staging_has_arrivals(): a thread that finds none sees their signals. */
    atomic_fetch_sub(&staging->undelivered, count);
    return status;
}
