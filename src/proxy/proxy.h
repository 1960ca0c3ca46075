/* The proxy does for kernels what they cannot do themselves. Each device of a process has up to two threads for that,
 * which run while they have a client. The network thread's clients never wait, and never call the GPU's driver: such a
 * call could queue behind a kernel that waits for the network. The copy thread makes those calls for port channels, and
 * no collective depends on it.
 *
 * A kernel cannot wake a thread. So while some client says that kernels may post work, its thread polls: at first
 * without a pause, and then between naps that are a small part of the time for which it has been idle. Otherwise it
 * sleeps. */
#ifndef TUTTI_PROXY_PROXY_H
#define TUTTI_PROXY_PROXY_H

#include <pthread.h>

#include "device/device.h"

/* What must end the proxy's sleep, for one client. */
struct proxy_sleep {
    bool polls;           /* a kernel may post work at any time */
    int descriptor;       /* becomes readable; or -1 */
    uint64_t nanoseconds; /* pass; may be UINT64_MAX */
};

/* Its functions are called on one of the proxy's threads. */
struct proxy_client {
    void *user;
    bool calls_driver;                               /* so it gets the copy thread */
    bool (*progress)(void *user);                    /* returns whether anything moved */
    struct proxy_sleep (*prepare_sleep)(void *user); /* asked before the proxy sleeps */

    /* The proxy's. */
    struct proxy *proxy;
    struct proxy_client *next;
};

/* The client stays the caller's, and must not move until it is detached. */
tutti_status proxy_attach(struct device *device, struct proxy_client *client);

/* Afterwards its functions are not called. It waits for the thread's present pass, and so on the copy thread for
 * the driver. One that is not attached is allowed. Not from the proxy's threads. */
void proxy_detach(struct proxy_client *client);

pthread_t proxy_thread(const struct proxy_client *client);

/* Call it from any thread, after a sequentially consistent store that changes what `prepare_sleep` says. It is one load
 * unless the proxy is asleep. */
void proxy_wake(struct proxy_client *client);

#endif
