#include "bootstrap/porter.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "bootstrap/registry.h"

/* A rank may hear of a failure before its hub has told the registry, which keeps it for the other hosts. */
#define AWAIT_VERDICT (3 * SECOND)

/* An init whose ranks may yet come. */
struct pending {
    struct pending *next;
    uint64_t ticket;
};

struct porter {
    struct registry registry; /* first, for note_end(); only the thread uses it, and the polls */
    struct polls polls;
    struct porter *next;
    bool fixed, keeps_port;
    struct secret secret;
    struct endpoint endpoint;
    struct tcp_door *door;
    int bell; /* an eventfd that wakes the thread */
    bool running;
    struct pending *pending;
    uint64_t stay_until;
};

/* Guards the porters, also while sockets are opened. The list changes under both locks, so a fork finds it whole. */
static struct global_lock mutex = GLOBAL_LOCK_RESET_ON_FORK(NULL);
static struct porter *porters, *inherited;

/* A child has neither the threads nor the sockets. It keeps the memory, which a thread may have been changing. */
static void forget_in_child(void)
{
    while (porters) {
        struct porter *porter = porters;
        porters = porter->next;
        close(porter->bell);
        porter->next = inherited;
        inherited = porter;
    }
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);

/* ---- With the mutex ---- */

static bool drop_pending(struct porter *porter, uint64_t ticket)
{
    struct pending **link = &porter->pending;
    while (*link && (*link)->ticket != ticket)
        link = &(*link)->next;
    struct pending *found = *link;
    if (!found)
        return false;
    *link = found->next;
    free(found);
    return true;
}

static void destroy(struct porter *porter)
{
    tcp_door_close(porter->door);
    if (porter->bell >= 0)
        close(porter->bell);
    free(porter);
}

static void stop_listening(struct porter *porter)
{
    porter->running = false;
    polls_free(&porter->polls);
    if (porter->keeps_port) {
        tcp_door_pause(porter->door);
        return;
    }
    global_lock_take(&lock);
    struct porter **link = &porters;
    while (*link != porter)
        link = &(*link)->next;
    *link = porter->next;
    global_lock_drop(&lock);
    destroy(porter);
}

/* ---- The thread ---- */

/* The ranks that use an id may all be in other processes. */
static void note_end(struct registry *registry, uint64_t ticket)
{
    global_lock_take(&mutex);
    drop_pending((struct porter *)registry, ticket);
    global_lock_drop(&mutex);
}

/* How long the thread may sleep, or 0 if it has stopped listening and must not touch the porter again. */
static uint64_t time_to_sleep(struct porter *porter, bool has_callers)
{
    global_lock_take(&mutex);
    bool is_busy = porter->registry.delegates || porter->registry.gatherings || clock_now() < porter->stay_until;
    bool stays = is_busy || porter->pending;
    if (!stays)
        stop_listening(porter);
    global_lock_drop(&mutex);
    return !stays ? 0 : is_busy || has_callers ? 250 * MILLISECOND : 600 * SECOND;
}

static void *keep_registry(void *argument)
{
    struct porter *porter = argument;
    for (;;) {
        struct pollfd door[TCP_DOOR_MAX_POLLS];
        int count = tcp_door_polls(porter->door, door);
        uint64_t sleep = time_to_sleep(porter, count > 1);
        if (!sleep)
            return NULL;
        polls_clear(&porter->polls);
        polls_add(&porter->polls, &(struct pollfd){.fd = porter->bell, .events = POLLIN}, 1);
        polls_add(&porter->polls, door, count);
        registry_polls(&porter->registry, &porter->polls);
        polls_wait(&porter->polls, sleep);
        eventfd_read(porter->bell, &(eventfd_t){0});
        registry_serve(&porter->registry, &porter->polls);
        struct tcp_caller caller;
        enum sock_result result = SOCK_OK;
        while ((result = tcp_door_next(porter->door, &caller)) == SOCK_OK || result == SOCK_STRANGER)
            registry_admit(&porter->registry, &caller);
        if (result == SOCK_ERROR)
            clock_sleep(5 * MILLISECOND);
    }
}

/* ---- Starting, with the mutex. `fixed` is NULL for the porter of this process's ids. ---- */

static tutti_status open_door(struct porter *porter, const struct invitation *fixed)
{
    if (!fixed || !fixed->endpoint.port) {
        tutti_status status = secret_create(&porter->secret);
        return status == TUTTI_OK ? tcp_door_open(porter->secret, &porter->endpoint, &porter->door) : status;
    }
    porter->secret = fixed->key;
    porter->endpoint = fixed->endpoint;
    porter->keeps_port = fixed->keeps_port;
    tutti_status status = fixed->on_loopback ? TUTTI_OK : endpoint_add_outward(&porter->endpoint);
    return status == TUTTI_OK ? tcp_door_open_at(porter->secret, &porter->endpoint, &porter->door) : status;
}

static tutti_status create(const struct invitation *fixed, struct porter **made)
{
    struct porter *porter = malloc(sizeof *porter);
    if (!porter)
        return fail_system("cannot allocate %zu bytes to listen for other hosts", sizeof *porter);
    *porter = (struct porter){
        .registry.ended = fixed ? NULL : note_end, .fixed = fixed, .bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    tutti_status status =
        porter->bell < 0 ? fail_system("cannot open a descriptor to listen for other hosts") : open_door(porter, fixed);
    if (status != TUTTI_OK) {
        destroy(porter);
        return status;
    }
    global_lock_take(&lock);
    porter->next = porters;
    *made = porters = porter;
    global_lock_drop(&lock);
    return TUTTI_OK;
}

static struct porter *find(const struct invitation *fixed)
{
    struct porter *porter = porters;
    while (porter &&
           (fixed ? porter->endpoint.port != fixed->endpoint.port || !secret_equals(porter->secret, fixed->key)
                  : porter->fixed))
        porter = porter->next;
    return porter;
}

static tutti_status start_thread(struct porter *porter, bool was_paused)
{
    pthread_t thread;
    tutti_status status = was_paused ? tcp_door_resume(porter->door) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = thread_start(&thread, "tutti-porter", keep_registry, porter);
    if (status != TUTTI_OK) {
        stop_listening(porter);
        return status;
    }
    pthread_detach(thread);
    porter->running = true;
    return TUTTI_OK;
}

static tutti_status listen_for(const struct invitation *fixed, uint64_t ticket, struct porter **found)
{
    struct pending *pending = malloc(sizeof *pending);
    if (!pending)
        return fail_system("cannot allocate %zu bytes to listen for other hosts", sizeof *pending);
    struct porter *porter = find(fixed);
    bool is_old = porter;
    tutti_status status = is_old ? TUTTI_OK : create(fixed, &porter);
    if (status == TUTTI_OK && !porter->running)
        status = start_thread(porter, is_old);
    if (status != TUTTI_OK) {
        free(pending);
        return status;
    }
    *pending = (struct pending){porter->pending, ticket};
    porter->pending = pending;
    *found = porter;
    return TUTTI_OK;
}

/* ---- From outside ---- */

tutti_status porter_invite(struct invitation *invitation)
{
    static uint64_t tickets;
    struct porter *porter = NULL;
    global_lock_take(&mutex);
    invitation->ticket = tickets++;
    tutti_status status = listen_for(NULL, invitation->ticket, &porter);
    if (status == TUTTI_OK) {
        invitation->key = tcp_key(porter->secret, invitation->ticket);
        invitation->endpoint = porter->endpoint;
    }
    global_lock_drop(&mutex);
    return status;
}

tutti_status porter_fix_venue(struct invitation *invitation)
{
    struct porter *porter = NULL;
    global_lock_take(&mutex);
    tutti_status status = create(&(struct invitation){.venue = VENUE_FIXED}, &porter);
    if (status == TUTTI_OK) {
        *invitation = (struct invitation){porter->secret, .endpoint = porter->endpoint, .venue = VENUE_FIXED};
        invitation->keeps_port = porter->keeps_port = true;
        stop_listening(porter);
    }
    global_lock_drop(&mutex);
    return status;
}

tutti_status porter_serve(const struct invitation *invitation)
{
    struct porter *porter = NULL;
    global_lock_take(&mutex);
    tutti_status status = listen_for(invitation, invitation->ticket, &porter);
    global_lock_drop(&mutex);
    return status;
}

void porter_release(const struct invitation *invitation, bool has_failed)
{
    bool is_fixed = invitation->venue == VENUE_FIXED;
    global_lock_take(&mutex);
    struct porter *porter = find(is_fixed ? invitation : NULL);
    if (porter && (is_fixed || secret_equals(invitation->key, tcp_key(porter->secret, invitation->ticket))) &&
        drop_pending(porter, invitation->ticket)) {
        if (has_failed)
            porter->stay_until = clock_now() + AWAIT_VERDICT;
        eventfd_write(porter->bell, 1);
    }
    global_lock_drop(&mutex);
}
