#include "control/porter.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/thread.h"
#include "control/registry.h"

struct porter {
    struct porter *next;
    bool fixed;
    struct secret secret;
    struct endpoint endpoint;
    struct tcp_door *door;
    /* Only the thread uses these. */
    struct registry registry;
    struct polls polls;
};

/* Porters are added with this held, which a global lock cannot be while a socket is opened. */
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static struct porter *porters, *inherited;

/* A child has neither the threads nor the sockets. It keeps the memory, which a thread may have been changing. */
static void forget_in_child(void)
{
    pthread_mutex_init(&starting, NULL);
    struct porter **end = &inherited;
    while (*end)
        end = &(*end)->next;
    *end = porters;
    porters = NULL;
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);

static void *keep_registry(void *argument)
{
    struct porter *porter = argument;
    for (;;) {
        struct pollfd door[TCP_DOOR_MAX_POLLS];
        polls_clear(&porter->polls);
        int count = tcp_door_polls(porter->door, door);
        polls_add(&porter->polls, door, count);
        registry_polls(&porter->registry, &porter->polls);
        polls_wait(&porter->polls, count > 1 || porter->registry.delegates ? 250 * MILLISECOND : 600 * SECOND);
        registry_serve(&porter->registry, &porter->polls);
        struct tcp_caller caller;
        enum sock_result result = SOCK_OK;
        while ((result = tcp_door_next(porter->door, &caller)) == SOCK_OK || result == SOCK_STRANGER)
            registry_admit(&porter->registry, &caller);
        if (result == SOCK_ERROR)
            clock_sleep(5 * MILLISECOND);
    }
    return NULL;
}

static tutti_status open_door(struct porter *porter, const struct invitation *fixed)
{
    if (!fixed) {
        tutti_status status = secret_create(&porter->secret);
        return status == TUTTI_OK ? tcp_door_open(porter->secret, &porter->endpoint, &porter->door) : status;
    }
    porter->fixed = true;
    porter->secret = fixed->key;
    porter->endpoint = (struct endpoint){.port = fixed->endpoint.port};
    if (!fixed->endpoint.port)
        return tcp_door_open(porter->secret, &porter->endpoint, &porter->door);
    union address first;
    if (fixed->on_loopback && endpoint_address(&fixed->endpoint, 0, &first))
        endpoint_add(&porter->endpoint, &first);
    return tcp_door_open_at(porter->secret, &porter->endpoint, &porter->door);
}

static tutti_status start(const struct invitation *fixed, const struct porter **started)
{
    struct porter *porter = calloc(1, sizeof *porter);
    if (!porter)
        return fail_system("cannot allocate %zu bytes to listen for other hosts", sizeof *porter);
    pthread_t thread;
    tutti_status status = open_door(porter, fixed);
    if (status == TUTTI_OK)
        status = thread_start(&thread, "tutti-porter", keep_registry, porter);
    if (status != TUTTI_OK) {
        tcp_door_close(porter->door);
        free(porter);
        return status;
    }
    pthread_detach(thread);
    global_lock_take(&lock);
    porter->next = porters;
    *started = porters = porter;
    global_lock_drop(&lock);
    return TUTTI_OK;
}

static bool serves(const struct porter *porter, const struct invitation *fixed)
{
    if (!fixed)
        return !porter->fixed;
    return porter->endpoint.port == fixed->endpoint.port && secret_equals(porter->secret, fixed->key);
}

static tutti_status find_or_start(const struct invitation *fixed, const struct porter **found)
{
    /* From here on, a forked child gets `starting` free. */
    global_lock_take(&lock);
    global_lock_drop(&lock);
    pthread_mutex_lock(&starting);
    *found = porters;
    while (*found && !serves(*found, fixed))
        *found = (*found)->next;
    tutti_status status = *found ? TUTTI_OK : start(fixed, found);
    pthread_mutex_unlock(&starting);
    return status;
}

tutti_status porter_invite(struct invitation *invitation)
{
    const struct porter *porter = NULL;
    tutti_status status = find_or_start(NULL, &porter);
    if (status != TUTTI_OK)
        return status;
    /* Orders nothing: it only counts. */
    static atomic_uint_fast64_t tickets;
    invitation->ticket = atomic_fetch_add(&tickets, 1);
    invitation->key = tcp_key(porter->secret, invitation->ticket);
    invitation->endpoint = porter->endpoint;
    return TUTTI_OK;
}

tutti_status porter_fix_venue(struct invitation *invitation)
{
    const struct porter *porter = NULL;
    *invitation = (struct invitation){.venue = VENUE_FIXED};
    tutti_status status = secret_create(&invitation->key);
    if (status == TUTTI_OK && (status = find_or_start(invitation, &porter)) == TUTTI_OK)
        invitation->endpoint = porter->endpoint;
    return status;
}

tutti_status porter_serve(const struct invitation *invitation)
{
    const struct porter *porter = NULL;
    return find_or_start(invitation, &porter);
}
