/* The host's part of one-sided calls: it counts signals, hands puts to the network, and waits until either is done or a
 * fault ends the wait. Counts stay on the host, so graph replays and eager calls can mix.
 *
 * On the CPU the caller's thread carries out a request. A GPU's stream writes one into host memory and waits for an
 * answer there, which takes no kernel, and the proxy's network thread carries it out. A communicator's calls run one
 * after another, so it has one request at a time. */
#ifndef TUTTI_HEALTH_SIGNALS_H
#define TUTTI_HEALTH_SIGNALS_H

#include "health/health.h"
#include "mem/targets.h"

struct signals;

/* A put is to another domain. It may come with a signal. */
enum { REQUEST_PUT = 1, REQUEST_SIGNAL = 2, REQUEST_WAIT = 4 };

struct signal_request {
    unsigned verbs;
    int peer;
    uint32_t count; /* of the signals that a wait takes */
    struct net_place from, to;
    uint64_t bytes;
};

/* It borrows both, and the targets must have had a window. `*opened` is to be closed in any case, once the
 * communicator's work has ended. Closing NULL is allowed. */
tutti_status signals_open(struct targets *targets, struct health *health, struct signals **opened);
void signals_close(struct signals *signals);

/* On a GPU it comes between the queue's begin() and end(). A fault in carrying it out goes to the health. */
tutti_status signals_submit(struct signals *signals, struct signal_request request, void *stream, bool captured);

#endif
