/* What each rank tells the others of its device and its place. For paths*.c and trial*.c. */
#ifndef TUTTI_INIT_PEER_INFO_H
#define TUTTI_INIT_PEER_INFO_H

#include <string.h>

#include "init/comm.h"

struct peer_info {
    int32_t host, process;
    uint64_t creator, bus;
    int32_t ordinal, processors, channels;
    int32_t asks_for_survey, insists_on_fabric; /* by its settings */
    uint32_t open_paths;                        /* a bit for each that the rank may still try */
    unsigned char uuid[16];
};

/* What a rank reads in its host's topology, of all the ranks there. Zeros where it could not. */
struct survey {
    uint64_t clique; /* a hash */
    double port_rate, adapter_rate;
    int32_t seat; /* of its GPU in their ring */
    int32_t link; /* an enum link_kind between separate GPUs */
    int32_t uneven;
    uint32_t closed_paths;
};

/* On the CPU, all do. */
static inline bool share_a_device(const struct peer_info *a, const struct peer_info *b)
{
    return memcmp(a->uuid, b->uuid, sizeof a->uuid) == 0;
}

/* Counts the ranks on each GPU, and refuses more than can run at once (paths_sharing.c). */
tutti_status paths_check_sharing(tutti_comm *comm);

/* Collective. Fills the surveys where the topology can matter, and closes the paths that it rules out (paths_survey.c).
 */
tutti_status paths_survey(tutti_comm *comm, struct deadline deadline);

/* GPUs that no topology describes are taken to have their maker's own links. */
static inline enum link_kind assumed_link(const struct device *device)
{
    return device->backend->kind == TUTTI_BACKEND_CUDA ? LINK_NVLINK : LINK_XGMI;
}

#endif
