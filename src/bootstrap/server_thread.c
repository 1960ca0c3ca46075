#include "bootstrap/server_thread.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "bootstrap/server.h"

/* A rank may hear of a failure before its host leader has told the server, which keeps it for the other hosts. */
#define AWAIT_ERROR (3 * SECOND)

/* An init whose ranks may yet come. */
struct pending_init {
    struct pending_init *next;
    uint64_t ticket;
};

struct server_thread {
    struct rendezvous_server *server; /* only the thread uses it, and the polls */
    struct poll_set polls;
    struct server_thread *next;
    bool fixed, keeps_port;
    struct secret secret;
    struct endpoint endpoint;
    struct listener *listener;
    int wake_fd; /* an eventfd that wakes the thread */
    bool running;
    struct pending_init *pending;
    uint64_t stay_until;
};

/* Guards the server threads, also while sockets are opened. The list changes under both locks, so a fork finds it
 * whole. */
static struct global_lock mutex = GLOBAL_LOCK_RESET_ON_FORK(NULL);
static struct server_thread *threads, *inherited;

/* A child has neither the threads nor the sockets. It keeps the memory, which a thread may have been changing. */
static void forget_in_child(void)
{
    while (threads) {
        struct server_thread *thread = threads;
        threads = thread->next;
        close(thread->wake_fd);
        thread->next = inherited;
        inherited = thread;
    }
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);

/* ---- With the mutex ---- */

static bool drop_pending(struct server_thread *thread, uint64_t ticket)
{
    struct pending_init **link = &thread->pending;
    while (*link && (*link)->ticket != ticket)
        link = &(*link)->next;
    struct pending_init *found = *link;
    if (!found)
        return false;
    *link = found->next;
    free(found);
    return true;
}

static void destroy(struct server_thread *thread)
{
    server_destroy(thread->server);
    listener_close(thread->listener);
    if (thread->wake_fd >= 0)
        close(thread->wake_fd);
    free(thread->polls.all);
    free(thread);
}

static void stop_listening(struct server_thread *thread)
{
    thread->running = false;
    if (thread->keeps_port) {
        listener_pause(thread->listener);
        return;
    }
    global_lock_take(&lock);
    struct server_thread **link = &threads;
    while (*link != thread)
        link = &(*link)->next;
    *link = thread->next;
    global_lock_drop(&lock);
    destroy(thread);
}

/* ---- The thread ---- */

/* The ranks that use an id may all be in other processes. */
static void note_end(void *thread, uint64_t ticket)
{
    global_lock_take(&mutex);
    drop_pending(thread, ticket);
    global_lock_drop(&mutex);
}

/* How long the thread may sleep, or 0 if it has stopped listening and must not touch its state again. */
static uint64_t time_to_sleep(struct server_thread *thread, bool has_callers)
{
    global_lock_take(&mutex);
    bool is_busy = server_is_busy(thread->server) || clock_now() < thread->stay_until;
    bool stays = is_busy || thread->pending;
    if (!stays)
        stop_listening(thread);
    global_lock_drop(&mutex);
    return !stays ? 0 : is_busy || has_callers ? 250 * MILLISECOND : 600 * SECOND;
}

static void *serve(void *argument)
{
    struct server_thread *thread = argument;
    for (;;) {
        struct pollfd listener[LISTENER_MAX_POLLS];
        int count = listener_polls(thread->listener, listener);
        uint64_t sleep = time_to_sleep(thread, count > 1);
        if (!sleep)
            return NULL;
        poll_set_clear(&thread->polls);
        poll_set_add(&thread->polls, &(struct pollfd){.fd = thread->wake_fd, .events = POLLIN}, 1);
        poll_set_add(&thread->polls, listener, count);
        server_polls(thread->server, &thread->polls);
        poll_set_wait(&thread->polls, sleep);
        eventfd_read(thread->wake_fd, &(eventfd_t){0});
        server_serve(thread->server, &thread->polls);
        struct accepted caller;
        enum sock_result result = SOCK_OK;
        while ((result = listener_accept(thread->listener, &caller)) == SOCK_OK || result == SOCK_STRANGER)
            server_admit(thread->server, &caller);
        if (result == SOCK_ERROR)
            clock_sleep(5 * MILLISECOND);
    }
}

/* ---- Starting, with the mutex. `fixed` is NULL for the server thread of this process's ids. ---- */

static tutti_status open_listener(struct server_thread *thread, const struct id_info *fixed)
{
    if (!fixed || !fixed->endpoint.port) {
        tutti_status status = secret_create(&thread->secret);
        return status == TUTTI_OK ? listener_open_tcp(thread->secret, &thread->endpoint, &thread->listener) : status;
    }
    thread->secret = fixed->key;
    thread->endpoint = fixed->endpoint;
    thread->keeps_port = fixed->keeps_port;
    tutti_status status = fixed->on_loopback ? TUTTI_OK : endpoint_add_outward(&thread->endpoint);
    return status == TUTTI_OK ? listener_open_tcp_at(thread->secret, &thread->endpoint, &thread->listener) : status;
}

static tutti_status create(const struct id_info *fixed, struct server_thread **made)
{
    struct server_thread *thread = malloc(sizeof *thread);
    if (!thread)
        return fail_system("cannot allocate %zu bytes to listen for other hosts", sizeof *thread);
    *thread = (struct server_thread){.server = server_create(fixed ? NULL : note_end, thread),
                                     .fixed = fixed,
                                     .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    tutti_status status = !thread->server || thread->wake_fd < 0
                              ? fail_system("cannot prepare to listen for other hosts")
                              : open_listener(thread, fixed);
    if (status != TUTTI_OK) {
        destroy(thread);
        return status;
    }
    global_lock_take(&lock);
    thread->next = threads;
    *made = threads = thread;
    global_lock_drop(&lock);
    return TUTTI_OK;
}

static struct server_thread *find(const struct id_info *fixed)
{
    struct server_thread *thread = threads;
    while (thread &&
           (fixed ? thread->endpoint.port != fixed->endpoint.port || !secret_equals(thread->secret, fixed->key)
                  : thread->fixed))
        thread = thread->next;
    return thread;
}

static tutti_status start_thread(struct server_thread *thread, bool was_paused)
{
    pthread_t handle;
    tutti_status status = was_paused ? listener_resume(thread->listener) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = thread_start(&handle, "tutti-server", serve, thread);
    if (status != TUTTI_OK) {
        stop_listening(thread);
        return status;
    }
    pthread_detach(handle);
    thread->running = true;
    return TUTTI_OK;
}

static tutti_status listen_for(const struct id_info *fixed, uint64_t ticket)
{
    struct pending_init *pending = malloc(sizeof *pending);
    if (!pending)
        return fail_system("cannot allocate %zu bytes to listen for other hosts", sizeof *pending);
    struct server_thread *thread = find(fixed);
    bool is_old = thread;
    tutti_status status = is_old ? TUTTI_OK : create(fixed, &thread);
    if (status == TUTTI_OK && !thread->running)
        status = start_thread(thread, is_old);
    if (status != TUTTI_OK) {
        free(pending);
        return status;
    }
    *pending = (struct pending_init){thread->pending, ticket};
    thread->pending = pending;
    return TUTTI_OK;
}

/* ---- From outside ---- */

tutti_status server_thread_add_id(struct id_info *info)
{
    static uint64_t tickets;
    global_lock_take(&mutex);
    info->ticket = tickets++;
    tutti_status status = listen_for(NULL, info->ticket);
    if (status == TUTTI_OK) {
        const struct server_thread *thread = find(NULL);
        info->key = handshake_key(thread->secret, info->ticket);
        info->endpoint = thread->endpoint;
    }
    global_lock_drop(&mutex);
    return status;
}

tutti_status server_thread_reserve(struct id_info *info)
{
    struct server_thread *thread = NULL;
    global_lock_take(&mutex);
    tutti_status status = create(&(struct id_info){.server = SERVER_FIXED}, &thread);
    if (status == TUTTI_OK) {
        *info = (struct id_info){thread->secret, .endpoint = thread->endpoint, .server = SERVER_FIXED};
        info->keeps_port = thread->keeps_port = true;
        stop_listening(thread);
    }
    global_lock_drop(&mutex);
    return status;
}

tutti_status server_thread_start(const struct id_info *info)
{
    global_lock_take(&mutex);
    tutti_status status = listen_for(info, info->ticket);
    global_lock_drop(&mutex);
    return status;
}

void server_thread_release(const struct id_info *info, bool has_failed)
{
    bool is_fixed = info->server == SERVER_FIXED;
    global_lock_take(&mutex);
    struct server_thread *thread = find(is_fixed ? info : NULL);
    if (thread && (is_fixed || secret_equals(info->key, handshake_key(thread->secret, info->ticket))) &&
        drop_pending(thread, info->ticket)) {
        if (has_failed)
            thread->stay_until = clock_now() + AWAIT_ERROR;
        eventfd_write(thread->wake_fd, 1);
    }
    global_lock_drop(&mutex);
}
