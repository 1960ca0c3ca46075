/* Tutti: collective communication for GPUs and CPUs.
 *
 * A communicator joins `size` ranks. Every rank makes the same collective calls in the same order, from one thread at
 * a time. On a GPU a call is enqueued on `stream` (a cudaStream_t) and returns without waiting for a peer; it can be
 * captured in a graph. On the CPU a call returns when its work is done, unless `stream` is TUTTI_CPU_STREAM.
 *
 * A call that fails returns a status, and tutti_last_error() says why. After a bad argument the communicator stays
 * usable. A call that fails while it runs fills its output with NaN (all ones for integers), but for input
 * that it would have left unchanged. Later calls then fail
 * at once with the first cause, and touch nothing.
 *
 * Structs that begin with `size` may grow: start them from their _INIT macro. Where Tutti fills one, `size` comes back
 * as the bytes that it filled. Enums may gain values. */
#ifndef TUTTI_H
#define TUTTI_H

#include <stddef.h>
#include <stdint.h>

#include "tutti_base.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TUTTI_VERSION_MAJOR 0
#define TUTTI_VERSION_MINOR 1
#define TUTTI_VERSION_PATCH 0
#define TUTTI_VERSION (TUTTI_VERSION_MAJOR * 10000 + TUTTI_VERSION_MINOR * 100 + TUTTI_VERSION_PATCH)

/* TUTTI_VERSION of the library that is loaded. */
TUTTI_API int tutti_version(void);

/* ---- Communicators ---- */

typedef struct tutti_comm tutti_comm;

/* Names one communicator to be. Make it on one rank, and bring its bytes to the others by any means. */
typedef struct tutti_id {
    unsigned char bytes[128];
} tutti_id;

/* NCCL's behaviour where it differs. The drop-in sets all of these. */
enum {
    /* Unless $TUTTI_TIMEOUT is set, a call waits as long as all peers are running, and repeats its warning. */
    TUTTI_AWAIT_LATE_PEERS = 1,
    /* Calls that only copy must agree in bytes, and not in count and type. All ranks set it, or none. */
    TUTTI_MATCH_BYTES = 2,
    /* A split, shrink or grow blocks unless the parent is non-blocking. `nonblocking` holds only for the child's calls.
     */
    TUTTI_BLOCK_AS_PARENT = 4,
};

typedef struct tutti_options {
    size_t size;
    tutti_backend backend;
    int device;       /* an ordinal, or TUTTI_CURRENT_DEVICE */
    int nonblocking;  /* not 0: the calls that make one return TUTTI_IN_PROGRESS; poll tutti_comm_status() */
    int min_blocks;   /* GPU blocks or CPU threads that a call should use at least; 0 for no bound */
    int max_blocks;   /* and at most */
    int reserved;     /* 0 */
    double timeout;   /* seconds to wait for a peer; 0 for $TUTTI_TIMEOUT */
    const char *name; /* for the log; copied */
    uint64_t flags;   /* of those above */
} tutti_options;

#define TUTTI_OPTIONS_INIT \
    {sizeof(tutti_options), TUTTI_BACKEND_DEFAULT, TUTTI_CURRENT_DEVICE, 0, 0, 0, 0, 0.0, NULL, 0}

/* The process must live until all ranks have joined. Its first call starts a thread that listens for other hosts. */
TUTTI_API tutti_status tutti_id_create(tutti_id *id);

/* Collective. `options` may be NULL, and so may `id` for one rank. Inside a group the call returns at once with the
 * handle, which is usable after the group's end: that is how one thread makes several ranks. A handle that was given
 * out must be destroyed or aborted, even if making it fails later. */
TUTTI_API tutti_status tutti_comm_create(const tutti_id *id, int rank, int size, const tutti_options *options,
                                         tutti_comm **comm);

/* The same, with the id, rank and size that `tutti run`, torchrun, mpirun or srun put in the environment; with no
 * launcher, one rank. With TUTTI_CURRENT_DEVICE, a thread that has not chosen a GPU gets that of its local rank. HIP
 * counts GPU 0 as no choice. */
TUTTI_API tutti_status tutti_comm_create_from_env(const tutti_options *options, tutti_comm **comm);

#define TUTTI_NO_COLOR (-1)

/* Collective. Ranks of one colour form a communicator, ordered by key and then by rank; TUTTI_NO_COLOR gets NULL.
 * A child has its parent's device, and with NULL `options` the rest of its options too. */
TUTTI_API tutti_status tutti_comm_split(tutti_comm *comm, int color, int key, const tutti_options *options,
                                        tutti_comm **child);

/* The ranks that this one knows to be lost, in order: those that have exited, were killed, or have destroyed or aborted
 * `comm`; and once a call has timed out, those that are stopped or unreachable. `ranks` has room for the size of
 * `comm`, which may have failed. It does not wait, so another rank may know more. A rank that it has listed stays lost.
 * It fails where tutti_comm_agree_lost() would, so its list too is safe to shrink by. */
TUTTI_API tutti_status tutti_comm_lost(tutti_comm *comm, int *ranks, int *count);

/* Collective among the survivors, which all get the same list, to give to tutti_comm_shrink(). It needs nothing from
 * the lost, and more may die meanwhile. A rank that is silent until the timeout is lost too. It fails on a rank that
 * the others have counted as lost, and where the survivors have no quorum, so at most one set of them carries on. */
TUTTI_API tutti_status tutti_comm_agree_lost(tutti_comm *comm, int *ranks, int *count);

/* A communicator without the `excluded` ranks, which do not call and may be dead. `comm` may have failed. */
TUTTI_API tutti_status tutti_comm_shrink(tutti_comm *comm, const int *excluded, int count, const tutti_options *options,
                                         tutti_comm **child);

/* Names the communicator that `comm` is to grow into. Call it on one rank, which must live until all have joined, and
 * bring the bytes to the newcomers. It serves the next tutti_comm_grow(), whether that succeeds or not. */
TUTTI_API tutti_status tutti_comm_grow_id(tutti_comm *comm, tutti_id *id);

/* Collective. A communicator of `size` ranks, in which those of `comm` keep their numbers; the newcomers join with
 * tutti_comm_create() and the id. `id` may be NULL on all ranks if it is from tutti_comm_grow_id(), and on all but one
 * if it is from tutti_id_create(). `comm` stays usable. In the child, survivors also need a quorum among the ranks that
 * came from `comm`, so that newcomers never carry on beside those. */
TUTTI_API tutti_status tutti_comm_grow(tutti_comm *comm, const tutti_id *id, int size, const tutti_options *options,
                                       tutti_comm **child);

/* Waits for the work enqueued so far, and returns its status. */
TUTTI_API tutti_status tutti_comm_synchronize(tutti_comm *comm);

/* Collective. The first waits for the work so far, and then frees the device's memory that the communicator holds, but
 * for `memory` less `suspendable` of tutti_comm_info. Until the second, calls are refused, and a graph that is replayed
 * only poisons its outputs. Afterwards graphs, registered buffers and messages that were sent are as before. If memory
 * runs out on any rank, all stay suspended, and may try again. In a group, both follow the group's other calls. */
TUTTI_API tutti_status tutti_comm_suspend(tutti_comm *comm);
TUTTI_API tutti_status tutti_comm_resume(tutti_comm *comm);

/* Stops this rank's running work and fails its later calls. Split, shrink and destroy still work. Any thread. */
TUTTI_API tutti_status tutti_comm_revoke(tutti_comm *comm);

/* Waits for this rank's work, then frees the communicator; it needs nothing from the peers. NULL is allowed. */
TUTTI_API tutti_status tutti_comm_destroy(tutti_comm *comm);

/* Stops this rank's work, or the communicator's init, and frees it. Any thread; returns within a second. */
TUTTI_API tutti_status tutti_comm_abort(tutti_comm *comm);

/* TUTTI_OK, TUTTI_IN_PROGRESS, or the first failure, whose cause tutti_last_error() then gives. Cheap; any thread. */
TUTTI_API tutti_status tutti_comm_status(tutti_comm *comm);

/* Each gives -1 for NULL. */
TUTTI_API int tutti_comm_rank(const tutti_comm *comm);
TUTTI_API int tutti_comm_size(const tutti_comm *comm);

typedef struct tutti_comm_info {
    size_t size;
    tutti_backend backend;
    int device;
    int nonblocking;
    int max_blocks;       /* the most that a call uses */
    int ranks_on_device;  /* this one included; 1 on the CPU */
    int prefers_fnuz;     /* 1 on a GPU whose software means the FNUZ types by 8-bit floats: AMD's before gfx950 */
    uint64_t memory;      /* bytes of the device's memory that this rank holds now */
    uint64_t launches;    /* kernels launched or captured so far */
    uint64_t flags;       /* those of its options that are in force */
    uint64_t suspendable; /* the bytes that tutti_comm_suspend() frees, or has freed */
    int suspended;
    int reserved;
} tutti_comm_info;

#define TUTTI_COMM_INFO_INIT {sizeof(tutti_comm_info), TUTTI_BACKEND_DEFAULT, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}

TUTTI_API tutti_status tutti_comm_query(tutti_comm *comm, tutti_comm_info *info);

/* ---- Collectives ----
 *
 * Counts are in elements, and buffers need only an element's alignment. A count of 0 moves nothing, but all
 * ranks must make that call too. A buffer that a rank does not use may be NULL. Buffers either lie apart or overlap
 * exactly as "in place" says. */

/* In place: send == recv. */
TUTTI_API tutti_status tutti_all_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                        tutti_op op, void *stream);

/* `recv` holds size * count. In place: send == recv + rank * count. */
TUTTI_API tutti_status tutti_all_gather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                        void *stream);

/* `send` holds size * count. In place: recv == send + rank * count. */
TUTTI_API tutti_status tutti_reduce_scatter(tutti_comm *comm, const void *send, void *recv, size_t count,
                                            tutti_type type, tutti_op op, void *stream);

/* Only the root uses `send`. In place: send == recv. */
TUTTI_API tutti_status tutti_broadcast(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                       int root, void *stream);

/* Only the root uses `recv`. In place: send == recv. */
TUTTI_API tutti_status tutti_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                    tutti_op op, int root, void *stream);

/* The root's `recv` holds size * count. In place: send == recv + root * count. */
TUTTI_API tutti_status tutti_gather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                    int root, void *stream);

/* The root's `send` holds size * count. In place: recv == send + root * count. */
TUTTI_API tutti_status tutti_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                     int root, void *stream);

/* Both buffers hold size * count. In place: send == recv. */
TUTTI_API tutti_status tutti_all_to_all(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                        void *stream);

/* Counts and offsets are host arrays with an entry for each rank, read before the call returns. In place: the same
 * buffer, counts and offsets on both sides. */
TUTTI_API tutti_status tutti_all_to_all_v(tutti_comm *comm, const void *send, const size_t *send_counts,
                                          const size_t *send_offsets, void *recv, const size_t *recv_counts,
                                          const size_t *recv_offsets, tutti_type type, void *stream);

/* The same with counts in the device's memory, which are read when the call runs. They are numbers of rows of `row`
 * elements, and the shares lie side by side from each buffer's start. The call fills `recv_counts`. Counts that are
 * negative, or come to more than their buffer's rows, fail the communicator with TUTTI_ERROR_USAGE. Never in place. */
TUTTI_API tutti_status tutti_all_to_all_v_on_device(tutti_comm *comm, const void *send, size_t send_rows,
                                                    const int64_t *send_counts, void *recv, size_t recv_rows,
                                                    int64_t *recv_counts, size_t row, tutti_type type, void *stream);

/* As tutti_all_gather() and tutti_reduce_scatter(), with counts[r] elements in the slice of rank r. `counts` is a host
 * array, the same on all ranks. The first runs as an all_to_all_v, and the second as a reduce to each rank. */
TUTTI_API tutti_status tutti_all_gather_v(tutti_comm *comm, const void *send, void *recv, const size_t *counts,
                                          tutti_type type, void *stream);
TUTTI_API tutti_status tutti_reduce_scatter_v(tutti_comm *comm, const void *send, void *recv, const size_t *counts,
                                              tutti_type type, tutti_op op, void *stream);

/* No rank's stream passes until every rank's has arrived. */
TUTTI_API tutti_status tutti_barrier(tutti_comm *comm, void *stream);

/* Messages between two ranks match in order, and must agree in count and type; a count of 0 is a message too. A send
 * may wait for its receive, so put those that must move together in a group. A send to oneself needs its receive in the
 * same group. */
TUTTI_API tutti_status tutti_send(tutti_comm *comm, const void *buffer, size_t count, tutti_type type, int peer,
                                  void *stream);
TUTTI_API tutti_status tutti_recv(tutti_comm *comm, void *buffer, size_t count, tutti_type type, int peer,
                                  void *stream);

/* ---- All-reduce with RMSNorm ---- */

/* The pointers are to the communicator's memory. */
typedef struct tutti_norm_options {
    size_t size;
    double weight_bias;  /* is added to each weight: 1 for Gemma */
    void *quantized;     /* [tokens, hidden] of E4M3: gets the new `x`, divided by one of the next two */
    const float *scale;  /* one for all tokens, read when the call runs */
    float *token_scales; /* [tokens]: gets each row's largest magnitude over 448, and at least 1 / (448 * 512) */
} tutti_norm_options;

#define TUTTI_NORM_OPTIONS_INIT {sizeof(tutti_norm_options), 0.0, NULL, NULL, NULL}

/* `x` and `residual` are [tokens, hidden], and `weight` is [hidden], all of `type`: float16, bfloat16 or float32.
 * `hidden` is at most 32,768. `residual` gains the sum of `x` over the ranks, with the bits of tutti_all_reduce() and
 * an addition. Then each row of `x` becomes residual / sqrt(mean(residual^2) + eps) * (weight + weight_bias), worked
 * out in float32 and rounded once; it does not depend on the other rows. With a NULL `residual`, the sum takes its
 * place. `options` may be NULL. The ranks need agree only on `tokens`, `hidden` and `type`. */
TUTTI_API tutti_status tutti_all_reduce_rms_norm(tutti_comm *comm, void *x, void *residual, const void *weight,
                                                 size_t tokens, size_t hidden, tutti_type type, float eps,
                                                 const tutti_norm_options *options, void *stream);

/* ---- Mixture of experts ----
 *
 * A dispatch sends each token to the ranks that hold its experts, and a combine sums their results at the token's own
 * rank. Rank r holds the r-th run of experts / size experts. Routing is read when a call runs, so a graph can replay
 * with another each time. An exchange has slots, each for one dispatch and its combines; all ranks name the same. */

typedef struct tutti_moe tutti_moe;

typedef enum tutti_moe_layout {
    TUTTI_MOE_BY_RANK = 0,   /* token t of rank s has row s * max_tokens + t */
    TUTTI_MOE_BY_EXPERT = 1, /* each choice has a row; an expert's are adjacent, by source rank, token and choice */
} tutti_moe_layout;

typedef struct tutti_moe_options {
    size_t size;
    int experts, top_k; /* in all, and for each token */
    int hidden;         /* elements in a row of results */
    int max_tokens;     /* of one rank */
    tutti_type type;    /* of the results: float16, bfloat16 or float32 */
    tutti_moe_layout layout;
    int row_bytes;   /* of a token, which is never interpreted; 0 for those of a row of results */
    int scale_bytes; /* that travel with each token, in an array of their own; or 0 */
    int alignment;   /* by expert: each one's first row is a multiple of this power of two; or 0 */
    int slots;       /* from 1 to 8 */
} tutti_moe_options;

#define TUTTI_MOE_OPTIONS_INIT {sizeof(tutti_moe_options), 0, 0, 0, 0, TUTTI_BFLOAT16, TUTTI_MOE_BY_RANK, 0, 0, 0, 2}

/* Collective, with the same options on all ranks, and not in a group. */
TUTTI_API tutti_status tutti_moe_create(tutti_comm *comm, const tutti_moe_options *options, tutti_moe **moe);

/* Waits for this rank's calls, and needs nothing from the peers. The communicator may be gone. NULL is allowed. */
TUTTI_API tutti_status tutti_moe_destroy(tutti_moe *moe);

/* A slot's arrays, in the device's memory. They never move, and only this rank's calls on the slot change them. */
typedef struct tutti_moe_arrays {
    size_t size;
    size_t rows;
    void *tokens, *scales; /* dense rows, of which the empty ones hold anything */
    int32_t *expert_ids;   /* top_k for each row by rank, and one by expert; -1 if empty, or another rank's */
    float *weights;        /* likewise, and 0 there */
    int32_t *counts;       /* by expert: the rows of each of this rank's experts */
    int32_t *offsets;      /* and the first row of each, followed by the end of the last, which is aligned too */
    void *results;         /* room for a row of results for each row */
} tutti_moe_arrays;

#define TUTTI_MOE_ARRAYS_INIT {sizeof(tutti_moe_arrays), 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL}

TUTTI_API tutti_status tutti_moe_query(const tutti_moe *moe, int slot, tutti_moe_arrays *arrays);

/* Collective. Fills the slot's arrays. Each rank has its own number of tokens, maybe 0, with top_k ids and weights for
 * each; NULL weights are all 1. An id of -1 skips a choice. Any other that is no expert's fails the communicator, with
 * TUTTI_ERROR_USAGE. */
TUTTI_API tutti_status tutti_moe_dispatch(tutti_moe *moe, int slot, const void *x, const void *scales,
                                          const int32_t *expert_ids, const float *weights, size_t tokens, void *stream);

/* Multiplies each row by its weight first: by rank, that is the sum of the row's weights. All ranks set it, or none. */
enum { TUTTI_MOE_WEIGHTED = 1 };

/* Collective. Row t of `y` becomes the sum of token t's rows of `results` on all ranks, in float32 and in rank order;
 * the sum of each other domain is rounded to the type, and comes last. `tokens` is that of the slot's dispatch.
 * `results` is read in place if it is the slot's `results` or `tokens`, and is otherwise copied to the former. */
TUTTI_API tutti_status tutti_moe_combine(tutti_moe *moe, int slot, const void *results, void *y, size_t tokens,
                                         unsigned flags, void *stream);

/* ---- Groups ----
 *
 * Between start and end, this thread's calls are only noted; the outermost end runs them, and their communicators run
 * side by side. Within one communicator the collectives come first, and then all sends and receives move forward
 * together, however many. Ranks need not group their collectives alike. If a call inside fails, the end fails too, and
 * runs nothing.
 *
 * Where a collective and another call use one buffer, they run in the order given. Where messages do, all sends read
 * before any receive writes, and receives write in the order given; that takes a second copy of those receives, in
 * memory that the communicator keeps. The end refuses what it cannot order: a collective after a message of its own
 * communicator, messages of two communicators, and two communicators that each need the other. */

TUTTI_API tutti_status tutti_group_start(void);
TUTTI_API tutti_status tutti_group_end(void);

/* Ends the group like tutti_group_end(), but runs nothing and predicts its time. */
TUTTI_API tutti_status tutti_group_estimate(double *microseconds);

/* ---- Asynchronous calls on the CPU ---- */

/* As `stream`, it enqueues the call for a thread of the communicator's own, and the buffers must last until it has run.
 * A call with any other stream first waits for those before it. A group is enqueued if all of its calls are. */
#define TUTTI_CPU_STREAM ((void *)-1) // NOLINT(performance-no-int-to-ptr)

/* A number for all that has been enqueued there so far. */
TUTTI_API tutti_status tutti_comm_mark(tutti_comm *comm, uint64_t *mark);

/* Waits for the calls up to a mark, and gives their status, or TUTTI_IN_PROGRESS after `seconds`. A negative time is no
 * limit. Any thread. */
TUTTI_API tutti_status tutti_comm_await(tutti_comm *comm, uint64_t mark, double seconds);

/* ---- Scaled sums ---- */

typedef enum tutti_scale_source {
    TUTTI_SCALE_NOW = 0,       /* `scale` is in host memory, and is copied */
    TUTTI_SCALE_ON_DEVICE = 1, /* `scale` is in the communicator's memory, and is read when a call runs */
} tutti_scale_source;

/* An operator for this communicator and type: the sum of each rank's values times that rank's scale, which is one
 * element of the type. The products are rounded to the accumulator, not to the type. Local. */
TUTTI_API tutti_status tutti_op_create_scaled_sum(tutti_comm *comm, const void *scale, tutti_type type,
                                                  tutti_scale_source source, tutti_op *op);

/* Calls already made with the operator are unaffected. */
TUTTI_API tutti_status tutti_op_destroy(tutti_comm *comm, tutti_op op);

/* ---- Registered buffers ---- */

typedef struct tutti_region tutti_region;

/* Lets the peers map this memory. A large collective whose buffers are registered on every rank skips staging. Local,
 * and effective at once, in a group too. Memory that cannot be shared (that of tutti_alloc() can) gives TUTTI_OK and a
 * NULL region: calls on it are staged as before. */
TUTTI_API tutti_status tutti_register(tutti_comm *comm, void *memory, size_t bytes, tutti_region **region);

/* NULL is allowed. Destroying the communicator deregisters what is left. */
TUTTI_API tutti_status tutti_deregister(tutti_comm *comm, tutti_region *region);

/* ---- One-sided calls ----
 *
 * They run in stream order with the communicator's other calls, and launch no kernel. A graph that holds one must not
 * be replayed after the end of its window or its communicator. In a group, puts and signals come before all other
 * calls, and waits after them. */

typedef struct tutti_window tutti_window;

/* Collective. Registers each rank's memory, of any size, as tutti_register() does, and lets the peers put into it. If
 * that of any rank cannot be shared, all get TUTTI_OK and NULL. In a group, `*window` is set at the end. */
TUTTI_API tutti_status tutti_window_register(tutti_comm *comm, void *memory, size_t bytes, tutti_window **window);

/* Local, once no peer will put there. It waits for nothing, and this rank's own puts still run. NULL is allowed. */
TUTTI_API tutti_status tutti_window_deregister(tutti_comm *comm, tutti_window *window);

/* Copies any memory of the communicator's device into the peer's window, and then signals. The stream goes on once
 * `from` may be changed. Puts that overlap may land in either order, unless the peer has waited between them. */
TUTTI_API tutti_status tutti_put(tutti_comm *comm, const void *from, size_t bytes, int peer, tutti_window *window,
                                 size_t offset, void *stream);

/* Adds 1 to the peer's count of this rank's signals. The communicator must have had a window. */
TUTTI_API tutti_status tutti_signal(tutti_comm *comm, int peer, void *stream);

/* Waits for `count` more signals of the peer, and so for its puts before them. If the peer is gone or late, or the
 * communicator fails, the wait ends and the window stays as it is: ask for the status before trusting it. */
TUTTI_API tutti_status tutti_wait(tutti_comm *comm, int peer, int count, void *stream);

/* ---- Algorithms ---- */

typedef enum tutti_collective {
    TUTTI_ALL_REDUCE = 0,
    TUTTI_ALL_GATHER = 1,
    TUTTI_REDUCE_SCATTER = 2,
    TUTTI_BROADCAST = 3,
    TUTTI_REDUCE = 4,
    TUTTI_GATHER = 5,
    TUTTI_SCATTER = 6,
    TUTTI_ALL_TO_ALL = 7,
    TUTTI_ALL_TO_ALL_V = 8,
    TUTTI_BARRIER = 9,
    TUTTI_SEND = 10,
    TUTTI_RECV = 11,
    TUTTI_ALL_REDUCE_RMS_NORM = 12,
    TUTTI_MOE_DISPATCH = 13,
    TUTTI_MOE_COMBINE = 14,
} tutti_collective;

/* "all_reduce" and so on, or NULL past the last. */
TUTTI_API const char *tutti_collective_name(tutti_collective collective);

/* The names that tutti_comm_set_algorithm() takes, or NULL past the last. Number 0 is "auto". */
TUTTI_API const char *tutti_algorithm_name(int number);

/* Forces an algorithm, named in any letter case, on later calls; all ranks must force the same one. A call that it
 * cannot serve runs on the automatic choice. It also takes a loaded plan's name, and any that tutti_explain() gives.
 * A forced algorithm may reduce in an order of its own; under TUTTI_REPRODUCIBLE=1 reductions then pass it over. */
TUTTI_API tutti_status tutti_comm_set_algorithm(tutti_comm *comm, const char *name);

enum { TUTTI_MAY_FALL_BACK = 1 };

typedef struct tutti_call_options {
    size_t size;
    /* The built-in algorithms that may run a collective, with commas between them; or after a ^, those that may not.
     * NULL allows all. A call that none can serve is a bad argument, unless it may fall back to the usual choice. */
    const char *algorithms;
    int min_blocks, max_blocks; /* of a collective, as far as the communicator's own bounds allow; 0 for no bound */
    uint64_t flags;             /* TUTTI_MAY_FALL_BACK, or 0 */
    void *launch_event;         /* a GPU's event, which is recorded just before the call's launch; or NULL */
} tutti_call_options;

#define TUTTI_CALL_OPTIONS_INIT {sizeof(tutti_call_options), NULL, 0, 0, 0, NULL}

/* The options of the calls that follow, until NULL ends them. A call in a group keeps those that it was made with.
 * Local and cheap, but all ranks must give a call the same ones. They come before the settings and a forced algorithm,
 * except that under TUTTI_REPRODUCIBLE=1 no other order of sums can be had. */
TUTTI_API tutti_status tutti_comm_set_call_options(tutti_comm *comm, const tutti_call_options *options);

typedef struct tutti_choice {
    size_t size;
    const char *algorithm; /* valid as long as the communicator */
    double microseconds;   /* predicted */
    int blocks;
    int reserved;
} tutti_choice;

#define TUTTI_CHOICE_INIT {sizeof(tutti_choice), NULL, 0.0, 0, 0}

/* How such a call would run on ordinary buffers. It ignores `op` and `root` if the collective has none; for
 * TUTTI_ALL_REDUCE_RMS_NORM, `count` is in tokens and `root` is the hidden size. Local. */
TUTTI_API tutti_status tutti_explain(tutti_comm *comm, tutti_collective collective, size_t count, tutti_type type,
                                     tutti_op op, int root, tutti_choice *choice);

/* ---- Plans ----
 *
 * A plan is an algorithm as data. One exists only once it is proven to compute its collective, stay in bounds, and have
 * no race or deadlock. It never changes, so any thread may use it. */

typedef struct tutti_plan tutti_plan;

/* Reads MSCCL's XML, MSCCL++'s JSON or Tutti's own form. A faulty file gives TUTTI_ERROR_USAGE, with its line and the
 * cause; one whose collective has no definition, such as "custom", gives TUTTI_ERROR_UNSUPPORTED. */
TUTTI_API tutti_status tutti_plan_load(const char *path, tutti_plan **plan);

/* A built-in algorithm such as "ring", for domains of these sizes; their ranks follow each other. */
TUTTI_API tutti_status tutti_plan_generate(const char *algorithm, tutti_collective collective, const int *domain_sizes,
                                           int domains, int root, tutti_plan **plan);

/* Communicators keep what they need of it. NULL is allowed. */
TUTTI_API void tutti_plan_destroy(tutti_plan *plan);

typedef struct tutti_plan_info {
    size_t size;
    const char *name;     /* that of its file, without the folder; valid as long as the plan */
    const char *declined; /* why it cannot run although it is correct, or NULL */
    tutti_collective collective;
    int ranks, root;
    int chunks;                    /* into which it cuts a call's count */
    int blocks, steps;             /* of all ranks together */
    uint64_t min_bytes, max_bytes; /* the sizes of the larger buffer that it asks to serve, inclusive */
} tutti_plan_info;

#define TUTTI_PLAN_INFO_INIT {sizeof(tutti_plan_info), NULL, NULL, TUTTI_ALL_REDUCE, 0, 0, 0, 0, 0, 0, 0}

TUTTI_API tutti_status tutti_plan_query(const tutti_plan *plan, tutti_plan_info *info);

typedef enum tutti_plan_format {
    TUTTI_PLAN_TEXT = 0,
    TUTTI_PLAN_JSON = 1, /* Tutti's own form, which tutti_plan_load() reads */
    TUTTI_PLAN_SVG = 2,
} tutti_plan_format;

/* The caller passes `*text` to free(). */
TUTTI_API tutti_status tutti_plan_write(const tutti_plan *plan, tutti_plan_format format, char **text);

/* From now on the plan runs the calls in its range of sizes, unless an earlier plan does; forced by its name, it runs
 * any size. Local, but all ranks must add the same plans. One that is declined gives TUTTI_ERROR_UNSUPPORTED. */
TUTTI_API tutti_status tutti_comm_add_plan(tutti_comm *comm, const tutti_plan *plan);

/* One call of the plan's collective, run by the plan. It ignores `op` and `root` if that has none. */
TUTTI_API tutti_status tutti_plan_run(tutti_comm *comm, const tutti_plan *plan, const void *send, void *recv,
                                      size_t count, tutti_type type, tutti_op op, int root, void *stream);

/* ---- Explaining without a communicator ---- */

typedef struct tutti_model tutti_model;
struct tutti_topo; /* of tutti_topo.h */

/* Chooses as a communicator of `ranks` ranks would, under the present settings. With no `hosts` and no `topo` they are
 * on this machine, if they fit one domain. Otherwise each host is as `topo` says, or has GPUs on NVLink with an adapter
 * each. With no `ranks`, each host has 8, or one for each of the topology's GPUs. */
TUTTI_API tutti_status tutti_model_create(int ranks, int hosts, const struct tutti_topo *topo, tutti_model **model);
TUTTI_API void tutti_model_destroy(tutti_model *model);

/* The model owns these two, which may grow. They are valid until it is asked again. */
typedef struct tutti_verdict {
    const char *hardware;
    const char *settings; /* a line for each one that is set and bears on the choice, with where it was set */
    const char *reason;
    int winner; /* a candidate, or -1 */
    int ranks, domains, uniform;
} tutti_verdict;

typedef struct tutti_candidate {
    const char *algorithm;
    const char *ruled_out; /* why, or NULL */
    double microseconds;
    int blocks; /* 0 if it cannot serve the call; then it has no time */
} tutti_candidate;

/* `bytes` is the size of the call's larger buffer, or of each message. A norm is of bfloat16, in rows of 8,192. */
TUTTI_API tutti_status tutti_model_explain(tutti_model *model, tutti_collective collective, uint64_t bytes,
                                           const tutti_verdict **verdict);

/* Of the latest explanation, numbered from 0. NULL past the last. */
TUTTI_API const tutti_candidate *tutti_model_get_candidate(const tutti_model *model, int number);

/* ---- Settings ---- */

/* Its strings last as long as the process. */
typedef struct tutti_setting {
    size_t size;
    const char *name;  /* the main one, if it has two */
    const char *text;  /* as it is set now; or else its default, which may be "". A secret is left out */
    const char *place; /* "environment" or a conf file's line; NULL if it is not set */
    double number;     /* the value in force, if it is a number */
    int is_number;
    int reserved;
} tutti_setting;

#define TUTTI_SETTING_INIT {sizeof(tutti_setting), NULL, NULL, NULL, 0.0, 0, 0}

/* The settings that have an effect, or NULL past the last. A communicator reads them anew when it is made. */
TUTTI_API const char *tutti_setting_name(int number);
TUTTI_API tutti_status tutti_setting_query(const char *name, tutti_setting *setting);

/* ---- For libraries that wrap Tutti ---- */

/* Treats `message` as the cause of a failed call of Tutti's own: it is logged, becomes the last error, and fails this
 * thread's open group. Returns `status`. With TUTTI_OK it is only a warning. */
TUTTI_API tutti_status tutti_report(tutti_status status, const char *message);

/* Reads the log's settings (NCCL_DEBUG and its kin) again. */
TUTTI_API void tutti_log_reload(void);

#ifdef __cplusplus
}
#endif

#endif
