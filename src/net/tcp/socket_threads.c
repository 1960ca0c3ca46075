#include "net/tcp/socket_threads.h"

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

struct tcp_stream {
    struct tcp_stream *next;
    struct socket_thread *thread;
    bool outgoing;
    int socket;
    struct net_piece *first, *last;
    atomic_int error; /* stored before `endpoint_sleeps` is read, as a finished piece is */
};

struct socket_thread {
    struct socket_threads *pool;
    pthread_t id;
    bool started;
    int poller, wakeup;
    pthread_mutex_t lock; /* for what follows, and for the streams' sockets and queues */
    pthread_cond_t released;
    struct tcp_stream *streams;
    struct tcp_stream *held; /* the one that it is moving, without the lock */
    bool asleep, has_work, stopping;
};

struct socket_threads {
    int per_direction, wakeup;
    unsigned turns[2];
    atomic_bool endpoint_sleeps;
    struct socket_thread threads[];
};

/* Eventfds and streams are edge-triggered, so an eventfd is never read, and a stream with nothing to do wakes nobody
 * twice. */
static bool status_page(int poller, int fd, uint32_t events)
{
    return epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){events | EPOLLET, {.ptr = NULL}}) == 0;
}

/* ---- A socket thread ---- */

/* Returns whether anything moved. It is entered and left with the lock. */
static bool serve(struct socket_thread *thread, struct tcp_stream *stream)
{
    struct net_piece *piece = stream->first;
    if (!piece || stream->socket < 0 || tcp_stream_error(stream))
        return false;
    thread->held = stream;
    pthread_mutex_unlock(&thread->lock);
    char *data = piece->data + piece->moved;
    const size_t left = piece->header.bytes - piece->moved;
    const ssize_t moved = stream->outgoing ? send(stream->socket, data, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                           : recv(stream->socket, data, left, MSG_DONTWAIT);
    const int error = moved > 0 ? 0 : moved == 0 ? TCP_STREAM_CLOSED : errno;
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
    /* Pairs with socket_threads_prepare_sleep(): either that thread sees this piece, or we see that it sleeps. */
    if (atomic_exchange(&thread->pool->endpoint_sleeps, false))
        eventfd_write(thread->pool->wakeup, 1);
    return true;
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

/* ---- The endpoint's thread ---- */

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
    thread->started = thread->wakeup >= 0 && status_page(thread->poller, thread->wakeup, EPOLLIN) &&
                      thread_start(&thread->id, "tutti-socket", work, thread) == TUTTI_OK;
    const int error = errno;
    if (!thread->started && thread->poller >= 0)
        close(thread->poller);
    if (!thread->started && thread->wakeup >= 0)
        close(thread->wakeup);
    errno = error;
    return thread->started;
}

struct socket_threads *socket_threads_open(int threads, int poller)
{
    struct socket_threads *pool = calloc(1, sizeof *pool + 2 * threads * sizeof *pool->threads);
    if (!pool)
        return NULL;
    pool->per_direction = threads;
    for (int i = 0; i < 2 * threads; i++)
        pool->threads[i] =
            (struct socket_thread){pool, .lock = PTHREAD_MUTEX_INITIALIZER, .released = PTHREAD_COND_INITIALIZER};
    pool->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (pool->wakeup >= 0 && status_page(poller, pool->wakeup, EPOLLIN))
        return pool;
    socket_threads_close(pool);
    return NULL;
}

void socket_threads_close(struct socket_threads *pool)
{
    if (!pool)
        return;
    for (struct socket_thread *thread = pool->threads; thread < pool->threads + 2 * pool->per_direction; thread++) {
        if (!thread->started)
            continue;
        pthread_mutex_lock(&thread->lock);
        thread->stopping = true;
        unlock_and_wake(thread);
        pthread_join(thread->id, NULL);
        close(thread->poller);
        close(thread->wakeup);
    }
    if (pool->wakeup >= 0)
        close(pool->wakeup);
    free(pool);
}

void socket_threads_prepare_sleep(struct socket_threads *pool)
{
    atomic_store(&pool->endpoint_sleeps, true);
}

struct tcp_stream *tcp_stream_open(struct socket_threads *pool, bool outgoing)
{
    struct socket_thread *thread =
        &pool->threads[outgoing * pool->per_direction + pool->turns[outgoing]++ % pool->per_direction];
    struct tcp_stream *stream = thread->started || start(thread) ? calloc(1, sizeof *stream) : NULL;
    if (!stream)
        return NULL;
    pthread_mutex_lock(&thread->lock);
    *stream = (struct tcp_stream){.next = thread->streams, .thread = thread, .outgoing = outgoing, .socket = -1};
    thread->streams = stream;
    pthread_mutex_unlock(&thread->lock);
    return stream;
}

bool tcp_stream_attach(struct tcp_stream *stream, int socket)
{
    if (stream->socket >= 0)
        return false;
    if (!status_page(stream->thread->poller, socket, stream->outgoing ? EPOLLOUT : EPOLLIN))
        atomic_store(&stream->error, errno);
    pthread_mutex_lock(&stream->thread->lock);
    stream->socket = socket;
    unlock_and_wake(stream->thread);
    return true;
}

bool tcp_stream_is_attached(const struct tcp_stream *stream)
{
    return stream->socket >= 0;
}

void tcp_stream_add(struct tcp_stream *stream, struct net_piece *piece)
{
    piece->moved = 0;
    pthread_mutex_lock(&stream->thread->lock);
    *(stream->first ? &stream->last->next_in_stream : &stream->first) = piece;
    stream->last = piece;
    unlock_and_wake(stream->thread);
}

int tcp_stream_error(const struct tcp_stream *stream)
{
    return atomic_load(&stream->error);
}

void tcp_stream_close(struct tcp_stream *stream)
{
    if (!stream)
        return;
    struct socket_thread *thread = stream->thread;
    pthread_mutex_lock(&thread->lock);
    atomic_store(&stream->error, ECANCELED);
    while (thread->held == stream)
        pthread_cond_wait(&thread->released, &thread->lock);
    struct tcp_stream **place = &thread->streams;
    while (*place != stream)
        place = &(*place)->next;
    *place = stream->next;
    pthread_mutex_unlock(&thread->lock);
    sock_close(stream->socket);
    free(stream);
}
