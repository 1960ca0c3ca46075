/* A call that has been checked, and the launches that calls become. */
#ifndef TUTTI_ALGO_REQUEST_H
#define TUTTI_ALGO_REQUEST_H

#include "abi/kernels.h"
#include "abi/mesh.h"
#include "abi/p2p.h"
#include "abi/switched_arguments.h"
#include "init/comm.h"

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
    int position;                  /* in its group */
    struct schedule schedule;      /* of a collective other than all_to_all_v */
    const tutti_plan *plan;        /* that the user runs, or NULL */
    const struct program *program; /* if the schedule's way is a plan */
};

/* A collective with a count of 0 runs as a barrier does, so that the ranks compare their calls. */
static inline struct question question_of(const struct request *request)
{
    return request->bytes ? (struct question){request->collective, request->bytes, request->root}
                          : (struct question){.collective = TUTTI_BARRIER};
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

/* Whether it must agree with its peers' only in bytes. */
static inline bool request_is_untyped(const struct request *request)
{
    return request->comm->options.flags & TUTTI_MATCH_BYTES && !collective_reduces(request->collective);
}

/* What the kernels compare. */
static inline struct signature request_compared(const struct request *request, int way)
{
    return request_is_untyped(request)
               ? signature_make(request->collective, request->bytes, TUTTI_UINT8, OP_COPY, request->root, way)
               : signature_make(request->collective, request->count, request->type, request->op, request->root, way);
}

/* In place, what the call would have left as it is may be the only copy. */
static inline struct poison request_poison(const struct request *request)
{
    const bool only_sends =
        request->in_place && (request->collective == TUTTI_BROADCAST || request->collective == TUTTI_SCATTER);
    return (struct poison){only_sends ? 0 : request->recv_bytes,
                           request->type >= TUTTI_FLOAT8_E4M3_FNUZ ? FNUZ_POISON : POISON,
                           request->in_place && !only_sends && !collective_reduces(request->collective)};
}

static inline bool bytes_overlap(const char *a, uint64_t a_bytes, const char *b, uint64_t b_bytes)
{
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* Whether it writes what the other call reads or writes. */
static inline bool request_overwrites(const struct request *request, const struct request *other)
{
    return bytes_overlap(request->recv, request->recv_bytes, other->recv, other->recv_bytes) ||
           bytes_overlap(request->recv, request->recv_bytes, other->send, other->send_bytes) ||
           (other->scale_is_address &&
            bytes_overlap(request->recv, request->recv_bytes, (const char *)other->scale, 1));
}

/* Whether the order of two calls matters. */
static inline bool requests_conflict(const struct request *a, const struct request *b)
{
    return request_overwrites(a, b) || request_overwrites(b, a);
}

struct kernel_launch {
    int kernel;
    struct grid grid; /* of no blocks if there is nothing to do */
    double microseconds;
    union {
        struct packets_arguments packets;
        struct batch_arguments batch;
        struct direct_arguments direct;
        struct plan_arguments plan;
        struct messages_arguments messages;
        struct upload_arguments upload;
        struct parcels_arguments parcels;
        struct switched_arguments switched;
    };
};

/* Builds a launch for the first of these collectives, and for those after it that can share it. Returns how many. */
int work_build(const struct request *requests, int count, struct kernel_launch *launch);

/* For a request whose way is a plan: the first finds or installs its program, and the second builds its launch. */
tutti_status programs_prepare(struct request *request);
void programs_build(const struct request *request, struct kernel_launch *launch);

/* Builds the next launch of an all_to_all_v. `*place` starts as 0. True if it is the last, and then `*place` is 0
 * again. */
bool flows_build_all_to_all(const struct request *request, int64_t *place, struct kernel_launch *launch);

/* A group's messages on one communicator. It starts as zeros, but for the first two. */
struct flows {
    const struct request *messages;
    int count;
    struct host_table *table; /* if they do not fit a launch's arguments */
    size_t uploaded;          /* of its entries */
    bool launched;
};

/* Refuses messages to oneself that do not pair up, and makes room for many. Call flows_finish() in any case. */
tutti_status flows_prepare(struct flows *flows);

/* Builds the next launch. False if none is left. */
bool flows_build(struct flows *flows, struct kernel_launch *launch);
void flows_finish(struct flows *flows);

/* Replaces the request's operator, if the user made it, with OP_SCALED_SUM and its scale. */
tutti_status ops_resolve(const char *call, struct request *request);

#endif
