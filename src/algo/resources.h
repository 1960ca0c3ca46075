/* What one rank's launches are built from. Init owns it, and all that it points to but for the algorithms' own state.
 */
#ifndef TUTTI_ALGO_RESOURCES_H
#define TUTTI_ALGO_RESOURCES_H

#include "abi/arguments.h"
#include "algo/machine.h"
#include "device/device.h"
#include "tutti_device/multicast.h"

struct resources {
    const struct machine *machine;
    const struct placement *placement;
    int rank, size; /* in the communicator */
    struct device *device;
    struct context context;
    const struct mapping *heaps; /* of the domain's ranks */
    struct regions *regions;
    const struct watch *watch; /* the status page, as kernels address it */

    /* Across domains. */
    struct remote remote;
    struct meeting meeting;

    /* If the machine has a switch. */
    char *nvls_rows;
    tutti_multicast multicast;

    /* The algorithms' own, from algorithms_open() until algorithms_close(). They start as zeros. */
    struct program_store *programs;
    struct p2p_tables *tables;
    uint64_t device_bytes; /* that they have allocated */
};

#endif
