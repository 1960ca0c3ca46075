/* NVLS: sums and stores in NVSwitch. Its order of summing is its own, and it has never run on a switch, so it is used
 * only with NCCL_NVLS_ENABLE=1, and only after a checked sum has gone through it at init. */
#ifndef TUTTI_ALGO_NVLS_H
#define TUTTI_ALGO_NVLS_H

#include "abi/switched_arguments.h"
#include "init/comm.h"

struct request;
struct kernel_launch;

struct nvls {
    bool proven;
    char reason[STATUS_TEXT_BYTES]; /* why not */
    struct window rows;             /* of kernels/plan/switched.h */
    tutti_multicast multicast;
};

/* ---- Setting up (nvls_setup.c) ---- */

/* Collective, at init, before the chooser starts. Unless it is asked for, it does nothing and comm->nvls stays NULL.
 * Where it cannot be had, it says why and succeeds. */
tutti_status nvls_start(tutti_comm *comm, struct deadline deadline);
void nvls_stop(tutti_comm *comm);

/* ---- Calls (nvls.c) ---- */

/* Whether the switch runs this call, in place of the way in its schedule. All ranks get the same answer. */
bool nvls_takes(const struct request *request);
void nvls_build(const struct request *request, struct kernel_launch *launch);

#endif
