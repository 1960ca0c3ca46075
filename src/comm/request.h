/* A call that has been checked, and the launches that calls become. */
#ifndef TUTTI_COMM_REQUEST_H
#define TUTTI_COMM_REQUEST_H

#include "comm/comm.h"
#include "kernels/quick_arguments.h"
#include "kernels/switched_arguments.h"

/* One side of an all_to_all_v, in elements. */
struct shares {
    const size_t *counts, *offsets;
};

struct request {
    tutti_comm *comm;
    tutti_collective collective;
    const char *send; /* each is NULL if this rank does not use it */
    char *recv;
    size_t count;
    tutti_type type;
    tutti_op op; /* once it is checked, below OP_COUNT */
    int root;    /* or the peer of a message */
    void *stream;
    struct shares sent, received;

    uint64_t bytes; /* of `count` */
    uint64_t send_bytes, recv_bytes;
    bool in_place;
    bool scale_is_address;
    bool switched; /* it goes through the switch, whatever its schedule says */
    uint64_t scale;
    struct schedule schedule;      /* of a collective other than all_to_all_v */
    const tutti_plan *plan;        /* that the user runs, or NULL */
    const struct program *program; /* if the schedule's way is a plan */
};

static inline struct question question_of(const struct request *request)
{
    return (struct question){request->collective, request->bytes, request->root};
}

static inline bool request_is_message(const struct request *request)
{
    return request->collective == TUTTI_SEND || request->collective == TUTTI_RECV;
}

/* For those who describe the call: it has no algorithm. */
static inline struct signature request_signature(const struct request *request)
{
    const bool is_message = request_is_message(request);
    return signature_make(request->collective, is_message ? request->bytes : request->count, request->type, request->op,
                          is_message ? 0 : request->root, 0);
}

struct kernel_launch {
    int kernel;
    struct grid grid; /* of no blocks if there is nothing to do */
    double microseconds;
    union {
        struct packets_arguments packets;
        struct quick_arguments quick;
        struct quick_batch_arguments quick_batch;
        struct quick_staged_arguments quick_staged;
        struct batch_arguments batch;
        struct staged_arguments staged;
        struct plan_arguments plan;
        struct messages_arguments messages;
        struct parcels_arguments parcels;
        struct switched_arguments switched;
    };
};

/* Builds a launch for the first of these collectives, and for those after it that can share it. Returns how many. */
int work_build(const struct request *requests, int count, struct kernel_launch *launch);

/* False, with the launch as it was, if no quick kernel can do the work. */
bool quick_build(const struct request *request, const struct work *work, struct kernel_launch *launch);
bool quick_build_batch(const struct request *requests, const struct work *works, int count,
                       struct kernel_launch *launch);

/* For a request whose way is a plan: the first finds or installs its program, and the second builds its launch. */
tutti_status programs_prepare(struct request *request);
void programs_build(const struct request *request, struct kernel_launch *launch);

/* Builds the next launch of an all_to_all_v. `*place` starts as 0. True if it is the last, and then `*place` is 0
 * again. */
bool flows_build_all_to_all(const struct request *request, int64_t *place, struct kernel_launch *launch);

/* Refuses messages to oneself that do not pair up. */
tutti_status flows_check(const struct request *messages, int count);

/* Builds the next launch of a group's messages. `*place` starts as 0. False if none is left. */
bool flows_build(const struct request *messages, int count, int64_t *place, struct kernel_launch *launch);

/* Replaces the request's operator, if the user made it, with OP_SCALED_SUM and its scale. */
tutti_status ops_resolve(const char *call, struct request *request);

#endif
