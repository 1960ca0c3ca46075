#include "net/crew.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/thread.h"
#include "sock/tcp.h"

/* Pieces come in runs, with gaps while a kernel reduces, and a thread that sleeps through those is late for each. */
#define LINGER (500 * MICROSECOND)

struct lane {
    struct lane *next;
    struct hand *hand;
    bool outgoing;
    int socket;
    struct piece *first, *last;
    atomic_int error;
};

struct hand {
    struct crew *crew;
    pthread_t thread;
    bool started;
    int poller, bell;
    pthread_mutex_t lock; /* for what follows, and for the lanes' sockets and queues */
    pthread_cond_t released;
    struct lane *lanes;
    struct lane *held; /* the one that it is moving, without the lock */
    bool asleep, has_news, dismissed;
};

struct crew {
    int threads, bell;
    unsigned turns[2];
    atomic_bool resting;
    struct hand hands[];
};

/* Bells and lanes are edge-triggered, so a bell is never read, and a lane with nothing to do wakes nobody twice. */
static bool watch(int poller, int fd, uint32_t events)
{
    return epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){events | EPOLLET, {.ptr = NULL}}) == 0;
}

/* ---- A hand's thread ---- */

/* Returns whether anything moved. It is entered and left with the lock. */
static bool serve(struct hand *hand, struct lane *lane)
{
    struct piece *piece = lane->first;
    if (!piece || lane->socket < 0 || lane_error(lane))
        return false;
    hand->held = lane;
    pthread_mutex_unlock(&hand->lock);
    char *data = piece->data + piece->moved;
    const size_t left = piece->notice.bytes - piece->moved;
    const ssize_t moved = lane->outgoing ? send(lane->socket, data, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                         : recv(lane->socket, data, left, MSG_DONTWAIT);
    const int error = moved > 0 ? 0 : moved == 0 ? LANE_CLOSED : errno;
    pthread_mutex_lock(&hand->lock);
    hand->held = NULL;
    pthread_cond_signal(&hand->released);
    if (error == EAGAIN)
        return false;
    if (error) {
        atomic_store(&lane->error, error);
    } else if ((size_t)moved < left) {
        piece->moved += moved;
        return true;
    } else {
        lane->first = piece->next_in_lane;
        piece_finish(piece);
    }
    /* Pairs with crew_rest(): either that thread sees the news, or we see that it rests. */
    if (atomic_exchange(&hand->crew->resting, false))
        eventfd_write(hand->crew->bell, 1);
    return true;
}

static void *work(void *argument)
{
    struct hand *hand = argument;
    uint64_t last_moved = 0;
    pthread_mutex_lock(&hand->lock);
    while (!hand->dismissed) {
        bool moved = false;
        hand->asleep = hand->has_news = false;
        for (struct lane *lane = hand->lanes; lane; lane = lane->next)
            moved |= serve(hand, lane);
        if (moved)
            last_moved = clock_now();
        const bool sleeps = hand->asleep = !moved && !hand->has_news && clock_now() - last_moved > LINGER;
        pthread_mutex_unlock(&hand->lock);
        struct epoll_event events[MAX_LANES];
        if (sleeps)
            epoll_wait(hand->poller, events, MAX_LANES, -1);
        else if (!moved)
            sched_yield();
        pthread_mutex_lock(&hand->lock);
    }
    pthread_mutex_unlock(&hand->lock);
    return NULL;
}

/* ---- The endpoint's thread ---- */

static void unlock_with_news(struct hand *hand)
{
    const bool rings = hand->asleep;
    hand->asleep = false;
    hand->has_news = true;
    pthread_mutex_unlock(&hand->lock);
    if (rings)
        eventfd_write(hand->bell, 1);
}

static bool start(struct hand *hand)
{
    hand->poller = epoll_create1(EPOLL_CLOEXEC);
    hand->bell = hand->poller < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    hand->started = hand->bell >= 0 && watch(hand->poller, hand->bell, EPOLLIN) &&
                    thread_start(&hand->thread, "tutti-socket", work, hand) == TUTTI_OK;
    const int error = errno;
    if (!hand->started && hand->poller >= 0)
        close(hand->poller);
    if (!hand->started && hand->bell >= 0)
        close(hand->bell);
    errno = error;
    return hand->started;
}

struct crew *crew_open(int threads, int poller)
{
    struct crew *crew = calloc(1, sizeof *crew + 2 * threads * sizeof *crew->hands);
    if (!crew)
        return NULL;
    crew->threads = threads;
    for (int i = 0; i < 2 * threads; i++)
        crew->hands[i] = (struct hand){crew, .lock = PTHREAD_MUTEX_INITIALIZER, .released = PTHREAD_COND_INITIALIZER};
    crew->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (crew->bell >= 0 && watch(poller, crew->bell, EPOLLIN))
        return crew;
    crew_close(crew);
    return NULL;
}

void crew_close(struct crew *crew)
{
    if (!crew)
        return;
    for (struct hand *hand = crew->hands; hand < crew->hands + 2 * crew->threads; hand++) {
        if (!hand->started)
            continue;
        pthread_mutex_lock(&hand->lock);
        hand->dismissed = true;
        unlock_with_news(hand);
        pthread_join(hand->thread, NULL);
        close(hand->poller);
        close(hand->bell);
    }
    if (crew->bell >= 0)
        close(crew->bell);
    free(crew);
}

void crew_rest(struct crew *crew)
{
    atomic_store(&crew->resting, true);
}

struct lane *lane_open(struct crew *crew, bool outgoing)
{
    struct hand *hand = &crew->hands[outgoing * crew->threads + crew->turns[outgoing]++ % crew->threads];
    struct lane *lane = hand->started || start(hand) ? calloc(1, sizeof *lane) : NULL;
    if (!lane)
        return NULL;
    pthread_mutex_lock(&hand->lock);
    *lane = (struct lane){.next = hand->lanes, .hand = hand, .outgoing = outgoing, .socket = -1};
    hand->lanes = lane;
    pthread_mutex_unlock(&hand->lock);
    return lane;
}

bool lane_attach(struct lane *lane, int socket)
{
    if (lane->socket >= 0)
        return false;
    if (!watch(lane->hand->poller, socket, lane->outgoing ? EPOLLOUT : EPOLLIN))
        atomic_store(&lane->error, errno);
    pthread_mutex_lock(&lane->hand->lock);
    lane->socket = socket;
    unlock_with_news(lane->hand);
    return true;
}

bool lane_is_attached(const struct lane *lane)
{
    return lane->socket >= 0;
}

void lane_add(struct lane *lane, struct piece *piece)
{
    piece->moved = 0;
    pthread_mutex_lock(&lane->hand->lock);
    *(lane->first ? &lane->last->next_in_lane : &lane->first) = piece;
    lane->last = piece;
    unlock_with_news(lane->hand);
}

int lane_error(const struct lane *lane)
{
    return atomic_load(&lane->error);
}

void lane_close(struct lane *lane)
{
    if (!lane)
        return;
    struct hand *hand = lane->hand;
    pthread_mutex_lock(&hand->lock);
    atomic_store(&lane->error, ECANCELED);
    while (hand->held == lane)
        pthread_cond_wait(&hand->released, &hand->lock);
    struct lane **place = &hand->lanes;
    while (*place != lane)
        place = &(*place)->next;
    *place = lane->next;
    pthread_mutex_unlock(&hand->lock);
    tcp_close(lane->socket);
    free(lane);
}
