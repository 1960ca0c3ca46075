#include "net/tcp/streams.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/thread.h"
#include "sock/sock.h"

/* Pieces come in runs, with gaps while a kernel reduces, and a thread that sleeps through those is late for each. */
#define LINGER (500 * MICROSECOND)

struct socket_thread {
    pthread_t id;
    bool started; /* under the list's lock */
    int poller, wakeup;
    pthread_mutex_t lock; /* for what follows, and for the streams' sockets and queues */
    pthread_cond_t released;
    struct tcp_stream *streams; /* those that have pieces, or have just had */
    struct tcp_stream *held;    /* the one that it is moving, without the lock */
    bool asleep, has_work, stopping;
};

/* But for its threads' own state, it is under the list's lock. */
struct socket_threads {
    struct socket_threads *next;
    const struct device *device;
    int users;
    unsigned turns[2];
    struct socket_thread threads[2][MAX_STREAMS]; /* by `outgoing` */
};

static struct socket_threads *pools;

static void forget_pools(void)
{
    pools = NULL;
}

static struct global_lock list_lock = GLOBAL_LOCK_INIT(forget_pools);

/* Eventfds and streams are edge-triggered, so an eventfd is never read, and a stream with nothing to do wakes nobody
 * twice. */
static bool add_to_poller(int poller, int fd, uint32_t events)
{
    return epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){events | EPOLLET, {.ptr = NULL}}) == 0;
}

/* ---- A socket thread ---- */

/* Returns whether anything moved. It is entered and left with the lock. */
static bool serve(struct socket_thread *thread, struct tcp_stream *stream)
{
    struct net_piece *piece = stream->first;
    if (!piece || stream->socket < 0 || atomic_load(&stream->error))
        return false;
    thread->held = stream;
    pthread_mutex_unlock(&thread->lock);
    char *data = piece->data + piece->moved;
    const size_t left = piece->header.bytes - piece->moved;
    const ssize_t moved = stream->outgoing ? send(stream->socket, data, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                           : recv(stream->socket, data, left, MSG_DONTWAIT);
    const int error = moved > 0 ? 0 : moved == 0 ? STREAM_CLOSED : errno;
    pthread_mutex_lock(&thread->lock);
    thread->held = NULL;
    pthread_cond_signal(&thread->released);
    if (error == EAGAIN)
        return false;
    if (error) {
        atomic_store(&stream->error, error);
    } else if ((size_t)moved < left) {
        piece->moved += moved;
        return true;
    } else {
        stream->first = piece->next_in_stream;
        piece_finish(piece);
    }
    if (atomic_exchange(&stream->owner->endpoint_sleeps, false))
        eventfd_write(stream->owner->wakeup, 1);
    return true;
}

static void unlist_idle(struct socket_thread *thread)
{
    for (struct tcp_stream **place = &thread->streams, *stream; (stream = *place);) {
        stream->is_listed = stream->first;
        if (stream->is_listed)
            place = &stream->next;
        else
            *place = stream->next;
    }
}

static void *work(void *argument)
{
    struct socket_thread *thread = argument;
    uint64_t last_moved = 0;
    pthread_mutex_lock(&thread->lock);
    while (!thread->stopping) {
        bool moved = false;
        thread->asleep = thread->has_work = false;
        for (struct tcp_stream *stream = thread->streams; stream; stream = stream->next)
            moved |= serve(thread, stream);
        unlist_idle(thread);
        if (moved)
            last_moved = clock_now();
        const bool sleeps = thread->asleep = !moved && !thread->has_work && clock_now() - last_moved > LINGER;
        pthread_mutex_unlock(&thread->lock);
        struct epoll_event events[MAX_STREAMS];
        if (sleeps)
            epoll_wait(thread->poller, events, MAX_STREAMS, -1);
        else if (!moved)
            sched_yield();
        pthread_mutex_lock(&thread->lock);
    }
    pthread_mutex_unlock(&thread->lock);
    return NULL;
}

/* ---- Streams, on the endpoint's thread ---- */

static void unlock_and_wake(struct socket_thread *thread)
{
    const bool wakes = thread->asleep;
    thread->asleep = false;
    thread->has_work = true;
    pthread_mutex_unlock(&thread->lock);
    if (wakes)
        eventfd_write(thread->wakeup, 1);
}

static bool start(struct socket_thread *thread)
{
    thread->poller = epoll_create1(EPOLL_CLOEXEC);
    thread->wakeup = thread->poller < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    thread->started = thread->wakeup >= 0 && add_to_poller(thread->poller, thread->wakeup, EPOLLIN) &&
                      thread_start(&thread->id, "tutti-socket", work, thread) == TUTTI_OK;
    const int error = errno;
    if (!thread->started && thread->poller >= 0)
        close(thread->poller);
    if (!thread->started && thread->wakeup >= 0)
        close(thread->wakeup);
    errno = error;
    return thread->started;
}

/* With the list's lock held. NULL if memory ran out. */
static struct socket_threads *join_pool(const struct device *device)
{
    struct socket_threads *pool = pools;
    while (pool && pool->device != device)
        pool = pool->next;
    if (!pool && (pool = malloc(sizeof *pool))) {
        *pool = (struct socket_threads){.next = pools, .device = device};
        for (int i = 0; i < 2 * MAX_STREAMS; i++)
            pool->threads[i % 2][i / 2] =
                (struct socket_thread){.lock = PTHREAD_MUTEX_INITIALIZER, .released = PTHREAD_COND_INITIALIZER};
        pools = pool;
    }
    if (pool)
        pool->users++;
    return pool;
}

/* With the list's lock held. NULL, with errno. */
static struct socket_thread *next_thread(struct transport *transport, bool outgoing)
{
    struct tcp_streams *owner = transport->state;
    if (!owner->pool) {
        if ((owner->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
            return NULL;
        if (!add_to_poller(transport->poller, owner->wakeup, EPOLLIN) ||
            !(owner->pool = join_pool(transport->options->device))) {
            close(owner->wakeup);
            return NULL;
        }
    }
    struct socket_thread *thread = &owner->pool->threads[outgoing][owner->pool->turns[outgoing]++ % owner->threads];
    return thread->started || start(thread) ? thread : NULL;
}

struct tcp_stream *tcp_stream_open(struct transport *transport, bool outgoing)
{
    global_lock_take(&list_lock);
    struct socket_thread *thread = next_thread(transport, outgoing);
    const int error = errno;
    global_lock_drop(&list_lock);
    errno = error;
    struct tcp_stream *stream = thread ? malloc(sizeof *stream) : NULL;
    if (stream)
        *stream = (struct tcp_stream){.socket = -1, .thread = thread, .owner = transport->state, .outgoing = outgoing};
    return stream;
}

void tcp_stream_attach(struct tcp_stream *stream, int socket)
{
    if (!add_to_poller(stream->thread->poller, socket, stream->outgoing ? EPOLLOUT : EPOLLIN))
        atomic_store(&stream->error, errno);
    pthread_mutex_lock(&stream->thread->lock);
    stream->socket = socket;
    unlock_and_wake(stream->thread);
}

void tcp_stream_add(struct tcp_stream *stream, struct net_piece *piece)
{
    struct socket_thread *thread = stream->thread;
    piece->moved = 0;
    pthread_mutex_lock(&thread->lock);
    *(stream->first ? &stream->last->next_in_stream : &stream->first) = piece;
    stream->last = piece;
    if (!stream->is_listed) {
        stream->is_listed = true;
        stream->next = thread->streams;
        thread->streams = stream;
    }
    unlock_and_wake(thread);
}

void tcp_stream_close(struct tcp_stream *stream)
{
    struct socket_thread *thread = stream->thread;
    pthread_mutex_lock(&thread->lock);
    atomic_store(&stream->error, ECANCELED);
    while (thread->held == stream)
        pthread_cond_wait(&thread->released, &thread->lock);
    struct tcp_stream **place = &thread->streams;
    while (*place && *place != stream)
        place = &(*place)->next;
    if (*place)
        *place = stream->next;
    pthread_mutex_unlock(&thread->lock);
    sock_close(stream->socket);
    free(stream);
}

static void stop(struct socket_thread *thread)
{
    pthread_mutex_lock(&thread->lock);
    thread->stopping = true;
    unlock_and_wake(thread);
    pthread_join(thread->id, NULL);
    close(thread->poller);
    close(thread->wakeup);
}

void tcp_streams_leave(struct tcp_streams *streams)
{
    struct socket_threads *pool = streams->pool, **place = &pools;
    if (!pool)
        return;
    close(streams->wakeup);
    global_lock_take(&list_lock);
    const bool last = --pool->users == 0;
    while (last && *place != pool)
        place = &(*place)->next;
    if (last)
        *place = pool->next;
    global_lock_drop(&list_lock);
    if (!last)
        return;
    for (int i = 0; i < 2 * MAX_STREAMS; i++)
        if (pool->threads[i % 2][i / 2].started)
            stop(&pool->threads[i % 2][i / 2]);
    free(pool);
}
