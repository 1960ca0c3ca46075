/* Memory of which each rank of a domain owns a piece and maps all the others', over the domain's path. */
#ifndef TUTTI_MEM_HEAPS_H
#define TUTTI_MEM_HEAPS_H

#include "abi/layout.h"
#include "base/clock.h"
#include "device/device.h"

/* Both are indexed by the ranks' numbers in the domain. */
struct heaps {
    struct mapping of[MAX_RANKS]; /* as kernels address them */
    char *on_host[MAX_RANKS];     /* as threads do, or NULL if they are in a GPU's memory */
};

/* Collective over the whole communicator. `bytes` is rounded up, and may differ between ranks. `heaps` starts as zeros,
 * and is freed in any case. A GPU's memory starts as anything. */
tutti_status heaps_share(tutti_comm *comm, size_t bytes, struct heaps *heaps, struct deadline deadline);
void heaps_free(struct device *device, struct heaps *heaps);

enum heaps_outcome {
    HEAPS_MAPPED,
    HEAPS_UNREACHABLE, /* the driver says that there is no such path */
    HEAPS_REFUSED,     /* it would not make or map one, and the thread's last error says why */
    HEAPS_MISSING,     /* a peer has none */
};

/* The same for a path that may not work. It ends with this rank's own outcome, which the others have yet to learn. */
tutti_status heaps_try(tutti_comm *comm, size_t bytes, struct heaps *heaps, struct deadline deadline,
                       enum heaps_outcome *outcome);

#endif
