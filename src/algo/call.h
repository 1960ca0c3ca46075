/* A call: what the user asked for. The API fills it in while it checks the arguments, and it never changes afterwards.
 * The buffers and the arrays of shares stay the caller's. */
#ifndef TUTTI_ALGO_CALL_H
#define TUTTI_ALGO_CALL_H

#include "abi/norm.h"
#include "abi/plan.h"
#include "algo/ids.h"

/* One side of an all_to_all_v, in elements. */
struct shares {
    const size_t *counts, *offsets;
};

/* What an MoE call has besides its rows. */
struct moe_call {
    const struct moe *exchange;
    const char *scales;
    const int32_t *ids;
    const float *weights;
    uint32_t tokens;
    int slot;
};

struct call {
    tutti_collective collective;
    const char *send; /* each is NULL if this rank does not use it */
    char *recv;
    size_t count;
    tutti_type type;
    tutti_op op; /* below OP_COUNT */
    int root;    /* or the peer of a send or a receive */
    void *stream;
    struct shares sent, received;

    uint64_t bytes; /* of `count` */
    uint64_t send_bytes, recv_bytes;
    uint64_t scale; /* of OP_SCALED_SUM: the element, or its address */
    bool scale_is_address;
    bool in_place;
    bool untyped;    /* it must agree with its peers' only in bytes */
    bool is_checked; /* it came complete, from the file of its own function */
    struct constraints constraints;
    struct norm norm; /* an all-reduce's epilogue, unless its `hidden` is 0 */
    struct moe_call moe;

    /* In place of the shares, as in struct device_shares. */
    const int64_t *device_counts[2];
    uint64_t row_bytes;
};

/* Whether an epilogue has anything to do. */
static inline bool call_has_norm(const struct call *call)
{
    return call->norm.tokens;
}

static inline bool call_is_p2p(const struct call *call)
{
    return collective_is_p2p(call->collective);
}

/* Whether it runs as sends and receives. */
static inline bool call_is_messages(const struct call *call)
{
    return call_is_p2p(call) || collective_is_uneven(call->collective);
}

/* A collective with a count of 0 runs as a barrier does, so that the ranks compare their calls. */
static inline tutti_collective call_runs_as(const struct call *call)
{
    return call->bytes || call_is_messages(call) ? call->collective : TUTTI_BARRIER;
}

/* The type that its kernel computes in. */
static inline tutti_type call_kernel_type(const struct call *call)
{
    return !collective_reduces(call->collective) ? TUTTI_UINT32 : op_is_bitwise(call->op) ? TUTTI_UINT8 : call->type;
}

static inline struct signature call_as_made(const struct call *call, int id)
{
    return call->norm.hidden ? signature_make(TUTTI_ALL_REDUCE_RMS_NORM, call->count, call->type, call->op,
                                              (int)call->norm.hidden, id)
                             : signature_make(call->collective, call->count, call->type, call->op, call->root, id);
}

/* For those who describe the call: it has no algorithm. */
static inline struct signature call_signature(const struct call *call)
{
    return call_is_p2p(call) ? signature_make(call->collective, call->bytes, call->type, call->op, 0, 0)
                             : call_as_made(call, 0);
}

/* What the kernels compare. */
static inline struct signature call_compared(const struct call *call, int id)
{
    return call->untyped ? signature_make(call->collective, call->bytes, TUTTI_UINT8, OP_COPY, call->root, id)
                         : call_as_made(call, id);
}

/* In place, what the call would have left as it is may be the only copy. */
static inline struct poison call_poison(const struct call *call)
{
    const bool only_sends = call->in_place && collective_traits_of(call->collective).send & BUFFER_ROOT;
    return (struct poison){only_sends ? 0 : call->recv_bytes, type_is_fnuz(call->type) ? FNUZ_POISON : POISON,
                           call->in_place && !only_sends && !collective_reduces(call->collective)};
}

static inline bool bytes_overlap(const char *a, uint64_t a_bytes, const char *b, uint64_t b_bytes)
{
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* ---- The memory that a call uses ---- */

struct buffer {
    const char *start;
    uint64_t bytes;
    bool is_written;
};

enum { CALL_BUFFERS = 6 };

static inline bool buffers_conflict(struct buffer a, struct buffer b)
{
    return (a.is_written || b.is_written) && a.start && b.start && bytes_overlap(a.start, a.bytes, b.start, b.bytes);
}

static inline int norm_buffers(const struct norm *norm, struct buffer buffers[CALL_BUFFERS])
{
    buffers[0] = (struct buffer){norm->x, norm->tokens * norm->row_bytes, true};
    buffers[1] = (struct buffer){norm->residual, norm->tokens * norm->row_bytes, true};
    buffers[2] = (struct buffer){norm->quantized, norm->tokens * norm->hidden, true};
    buffers[3] = (struct buffer){(const char *)norm->token_scales, norm->tokens * sizeof(float), true};
    buffers[4] = (struct buffer){norm->weight, norm->row_bytes, false};
    buffers[5] = (struct buffer){(const char *)norm->scale, sizeof(float), false};
    return CALL_BUFFERS;
}

/* Returns how many there are. */
static inline int call_buffers(const struct call *call, struct buffer buffers[CALL_BUFFERS])
{
    if (call_has_norm(call))
        return norm_buffers(&call->norm, buffers);
    buffers[0] = (struct buffer){call->recv, call->recv_bytes, true};
    buffers[1] = (struct buffer){call->send, call->send_bytes, false};
    buffers[2] = (struct buffer){(const char *)call->scale, 1, false};
    return 2 + call->scale_is_address;
}

/* Whether it writes what the other call, which has no epilogue either, reads or writes. */
static inline bool call_overwrites(const struct call *call, const struct call *other)
{
    return bytes_overlap(call->recv, call->recv_bytes, other->recv, other->recv_bytes) ||
           bytes_overlap(call->recv, call->recv_bytes, other->send, other->send_bytes) ||
           (other->scale_is_address && bytes_overlap(call->recv, call->recv_bytes, (const char *)other->scale, 1));
}

/* Whether the order of two calls matters. */
static inline bool calls_conflict(const struct call *a, const struct call *b)
{
    if (!call_has_norm(a) && !call_has_norm(b))
        return call_overwrites(a, b) || call_overwrites(b, a);
    struct buffer of_a[CALL_BUFFERS], of_b[CALL_BUFFERS];
    const int a_count = call_buffers(a, of_a), b_count = call_buffers(b, of_b);
    for (int i = 0; i < a_count; i++)
        for (int j = 0; j < b_count; j++)
            if (buffers_conflict(of_a[i], of_b[j]))
                return true;
    return false;
}

#endif
