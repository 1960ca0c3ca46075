#include "proxy/proxy.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"
#include "sock/poll_set.h"

/* It polls without a pause until it has been idle this long. After that a nap is this share of the idle time, which is
 * also the most that it adds to the time between two calls. */
#define SPIN (2 * MILLISECOND)
#define NAP_SHARE 256
#define LONGEST_NAP (4 * MILLISECOND)

struct proxy {
    struct proxy *next;
    struct device *device;
    bool calls_driver;
    int users; /* under the list's lock */
    pthread_t thread;
    int wakeup; /* an eventfd */
    atomic_bool asleep, stopping;
    atomic_int waiters; /* threads that want the lock, which the proxy would take straight back; orders nothing */

    pthread_mutex_t lock; /* for the rest */
    struct proxy_client *clients;

    struct poll_set polls; /* the thread's */
};

static struct proxy *proxies;

static void forget_proxies(void)
{
    proxies = NULL;
}

static struct global_lock list_lock = GLOBAL_LOCK_INIT(forget_proxies);

/* ---- The thread ---- */

static bool serve_clients(struct proxy *proxy)
{
    bool moved = false;
    for (struct proxy_client *client = proxy->clients; client; client = client->next)
        moved |= client->progress(client->user);
    return moved;
}

static struct proxy_sleep ask_clients(struct proxy *proxy)
{
    poll_set_clear(&proxy->polls);
    poll_set_add(&proxy->polls, &(struct pollfd){proxy->wakeup, POLLIN, 0}, 1);
    struct proxy_sleep all = {false, -1, UINT64_MAX};
    for (struct proxy_client *client = proxy->clients; client; client = client->next) {
        const struct proxy_sleep sleep = client->prepare_sleep(client->user);
        poll_set_add(&proxy->polls, &(struct pollfd){sleep.descriptor, POLLIN, 0}, sleep.descriptor >= 0);
        all.polls |= sleep.polls;
        all.nanoseconds = least(all.nanoseconds, sleep.nanoseconds);
    }
    return all;
}

/* Takes the lock held, and drops it. Returns whether kernels have, or have just got, something to post. The store
 * pairs with proxy_wake(): either that sees it, or the clients tell of the new work. */
static bool nap(struct proxy *proxy, uint64_t idle)
{
    atomic_store(&proxy->asleep, true);
    const struct proxy_sleep all = ask_clients(proxy);
    pthread_mutex_unlock(&proxy->lock);
    const uint64_t length = !all.polls ? SECOND : idle < SPIN ? 0 : least(idle / NAP_SHARE, LONGEST_NAP);
    eventfd_t wakeups = 0;
    if (length)
        poll_set_wait(&proxy->polls, least(length, all.nanoseconds));
    if (length && poll_set_ready(&proxy->polls, 0, 1))
        eventfd_read(proxy->wakeup, &wakeups);
    atomic_store(&proxy->asleep, false);
    return wakeups || !length;
}

static void *run(void *argument)
{
    struct proxy *proxy = argument;
    const struct device_scope scope = device_select(proxy->device);
    log_set_device(proxy->device->ordinal);
    prctl(PR_SET_TIMERSLACK, MICROSECOND);
    bool spins = false;
    for (uint64_t busy_at = clock_now(); !atomic_load(&proxy->stopping);) {
        pthread_mutex_lock(&proxy->lock);
        const bool moved = serve_clients(proxy);
        const uint64_t now = clock_now();
        busy_at = moved ? now : busy_at;
        if (moved || (spins && now - busy_at < SPIN)) {
            pthread_mutex_unlock(&proxy->lock);
            if (!moved)
                sched_yield();
        } else if ((spins = nap(proxy, now - busy_at))) {
            busy_at = clock_now();
        }
        while (atomic_load(&proxy->waiters))
            sched_yield();
    }
    device_unselect(proxy->device, scope);
    return NULL;
}

/* ---- Other threads ---- */

static void lock_clients(struct proxy *proxy)
{
    atomic_fetch_add(&proxy->waiters, 1);
    pthread_mutex_lock(&proxy->lock);
    atomic_fetch_sub(&proxy->waiters, 1);
}

static void unlock_and_wake(struct proxy *proxy)
{
    eventfd_write(proxy->wakeup, 1);
    pthread_mutex_unlock(&proxy->lock);
}

static void free_proxy(struct proxy *proxy)
{
    if (proxy->wakeup >= 0)
        close(proxy->wakeup);
    pthread_mutex_destroy(&proxy->lock);
    free(proxy->polls.all);
    free(proxy);
}

/* With the list's lock held. */
static tutti_status start(struct device *device, bool calls_driver, struct proxy **started)
{
    struct proxy *proxy = malloc(sizeof *proxy);
    if (!proxy)
        return fail_system("cannot allocate a proxy");
    *proxy = (struct proxy){proxies, device, calls_driver, .wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    pthread_mutex_init(&proxy->lock, NULL);
    const tutti_status status =
        proxy->wakeup < 0 ? fail_system("cannot make a descriptor for the proxy")
                          : thread_start(&proxy->thread, calls_driver ? "tutti-copy" : "tutti-proxy", run, proxy);
    if (status == TUTTI_OK)
        *started = proxies = proxy;
    else
        free_proxy(proxy);
    return status;
}

tutti_status proxy_attach(struct device *device, struct proxy_client *client)
{
    global_lock_take(&list_lock);
    struct proxy *proxy = proxies;
    while (proxy && (proxy->device != device || proxy->calls_driver != client->calls_driver))
        proxy = proxy->next;
    const tutti_status status = proxy ? TUTTI_OK : start(device, client->calls_driver, &proxy);
    if (proxy)
        proxy->users++;
    global_lock_drop(&list_lock);
    if (!proxy)
        return status;

    lock_clients(proxy);
    client->proxy = proxy;
    client->next = proxy->clients;
    proxy->clients = client;
    unlock_and_wake(proxy);
    return TUTTI_OK;
}

/* True if that was its last user, which has taken it off the list. */
static bool release(struct proxy *proxy)
{
    global_lock_take(&list_lock);
    const bool last = --proxy->users == 0;
    for (struct proxy **link = &proxies; last && *link; link = &(*link)->next) {
        if (*link == proxy) {
            *link = proxy->next;
            break;
        }
    }
    global_lock_drop(&list_lock);
    return last;
}

void proxy_detach(struct proxy_client *client)
{
    struct proxy *proxy = client->proxy;
    if (!proxy)
        return;
    lock_clients(proxy);
    struct proxy_client **link = &proxy->clients;
    while (*link != client)
        link = &(*link)->next;
    *link = client->next;
    client->proxy = NULL;
    unlock_and_wake(proxy);
    if (!release(proxy))
        return;
    atomic_store(&proxy->stopping, true);
    eventfd_write(proxy->wakeup, 1);
    pthread_join(proxy->thread, NULL);
    free_proxy(proxy);
}

pthread_t proxy_thread(const struct proxy_client *client)
{
    return client->proxy->thread;
}

void proxy_wake(struct proxy_client *client)
{
    struct proxy *proxy = client->proxy;
    if (atomic_load(&proxy->asleep) && atomic_exchange(&proxy->asleep, false))
        eventfd_write(proxy->wakeup, 1);
}
