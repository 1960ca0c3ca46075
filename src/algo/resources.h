/* What one rank's launches are built from. Init owns it, and all that it points to but for the algorithms' own state.
 */
#ifndef TUTTI_ALGO_RESOURCES_H
#define TUTTI_ALGO_RESOURCES_H

#include "abi/plan.h"
#include "algo/machine.h"
#include "device/device.h"
#include "tutti_device/multicast.h"

/* Device memory of an algorithm's that holds nothing between calls, so that suspending may free what is behind it. */
struct scratch {
    struct scratch *next;
    struct mapping mapping;
};

struct resources {
    const struct machine *machine;
    const struct placement *placement;
    int rank, size; /* in the communicator */
    struct device *device;
    struct context context;
    const struct window *heaps;
    struct regions *regions;

    /* Across domains. */
    struct remote remote;
    struct domain_barrier domain_barrier;

    /* If the machine has a switch. */
    char *nvls_window;
    tutti_multicast multicast;

    /* The algorithms' own, from algorithms_open() until algorithms_close(). They start as zeros. */
    struct program_store *programs;
    struct p2p_tables *tables;
    struct scratch *_Atomic scratch; /* a query may walk it while a call on TUTTI_CPU_STREAM adds to it */
};

#endif
