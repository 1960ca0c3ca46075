/* Theirs is any libnccl.so.2, opened at run time. Its types and operators have Tutti's numbers, and its id has Tutti's
 * size. */
#include "bench/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

enum { NCCL_SUCCESS = 0, NCCL_IN_PROGRESS = 7, NCCL_SCALAR_HOST_IMMEDIATE = 1, NCCL_WIN_COLL_SYMMETRIC = 1 };

/* X(name, result, parameters) */
#define NCCL_FUNCTIONS(X)                                                                                  \
    X(GetVersion, int, (int *version))                                                                     \
    X(GetErrorString, const char *, (int result))                                                          \
    X(GetLastError, const char *, (void *comm))                                                            \
    X(GetUniqueId, int, (tutti_id * id))                                                                   \
    X(CommInitRank, int, (tutti_comm * *comm, int ranks, tutti_id id, int rank))                           \
    X(CommDestroy, int, (void *comm))                                                                      \
    X(CommAbort, int, (void *comm))                                                                        \
    X(CommGetAsyncError, int, (void *comm, int *result))                                                   \
    X(GroupStart, int, (void))                                                                             \
    X(GroupEnd, int, (void))                                                                               \
    X(AllReduce, int, (const void *, void *, size_t, int type, int op, void *comm, void *stream))          \
    X(AllGather, int, (const void *, void *, size_t, int type, void *comm, void *stream))                  \
    X(ReduceScatter, int, (const void *, void *, size_t, int type, int op, void *comm, void *stream))      \
    X(Broadcast, int, (const void *, void *, size_t, int type, int root, void *comm, void *stream))        \
    X(Reduce, int, (const void *, void *, size_t, int type, int op, int root, void *comm, void *stream))   \
    X(Gather, int, (const void *, void *, size_t, int type, int root, void *comm, void *stream))           \
    X(Scatter, int, (const void *, void *, size_t, int type, int root, void *comm, void *stream))          \
    X(AlltoAll, int, (const void *, void *, size_t, int type, void *comm, void *stream))                   \
    X(Send, int, (const void *, size_t, int type, int peer, void *comm, void *stream))                     \
    X(Recv, int, (void *, size_t, int type, int peer, void *comm, void *stream))                           \
    X(RedOpCreatePreMulSum, int, (tutti_op * op, void *scale, int type, int residence, void *comm))        \
    X(RedOpDestroy, int, (int op, void *comm))                                                             \
    X(MemAlloc, int, (void **memory, size_t bytes))                                                        \
    X(MemFree, int, (void *memory))                                                                        \
    X(CommRegister, int, (void *comm, void *memory, size_t bytes, tutti_region **handle))                  \
    X(CommDeregister, int, (void *comm, void *handle))                                                     \
    X(CommWindowRegister, int, (void *comm, void *memory, size_t bytes, tutti_region **window, int flags)) \
    X(CommWindowDeregister, int, (void *comm, void *window))

#define NCCL_FIELD(name, result, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
static struct {
    NCCL_FUNCTIONS(NCCL_FIELD)
} nccl;

static const char *their_name;
static int their_version;

/* Older libraries lack some functions, which matters only to the runs that need them. */
#define CALL(name, ...) require("nccl" #name, nccl.name ? nccl.name(__VA_ARGS__) : lacks("nccl" #name))

/* Makes our call `ours`, or calls their nccl<name> with the remaining arguments. */
#define EITHER(which, ours, name, ...) ((which) == OURS ? cli_require(ours) : CALL(name, __VA_ARGS__))

static _Noreturn int lacks(const char *function)
{
    cli_die(EXIT_FAILURE, "--vs: %s has no %s, which this run needs", options.peer_path, function);
}

static const char *describe(int result)
{
    static _Thread_local char text[1024];
    const char *cause = nccl.GetLastError ? nccl.GetLastError(NULL) : "";
    snprintf(text, sizeof text, "%s%s%s", nccl.GetErrorString ? nccl.GetErrorString(result) : "an error",
             *cause ? ": " : "", cause);
    return text;
}

static void require(const char *function, int result)
{
    if (result != NCCL_SUCCESS)
        cli_die(EXIT_FAILURE, "--vs: %s of %s failed: %s", function, options.peer_path, describe(result));
}

void library_load(void)
{
    /* A bare name would be searched for, and could find another file. */
    char full[PATH_MAX];
    if (!realpath(options.peer_path, full))
        cli_die(EXIT_USAGE, "--vs: cannot find %s: %m", options.peer_path);
    /* NCCL calls some of its own exported functions, and must not reach those of a drop-in that is preloaded. */
    const int binding = dlsym(RTLD_DEFAULT, "ncclGetVersion") ? RTLD_DEEPBIND : 0;
    void *handle = dlopen(full, RTLD_NOW | RTLD_NOLOAD);
    if (!handle && !(handle = dlopen(full, RTLD_NOW | RTLD_LOCAL | binding)))
        cli_die(EXIT_USAGE, "--vs takes the path of a libnccl.so.2: %s", dlerror());
#define NCCL_FIND(name, result, parameters) nccl.name = (__typeof__(nccl.name))dlsym(handle, "nccl" #name);
    NCCL_FUNCTIONS(NCCL_FIND)
    /* Another library may be behind these functions, as in benchmarks/mpi_peer.c. */
    their_name = dlsym(handle, "tutti_peer_name");
    CALL(GetVersion, &their_version);
}

const char *library_name(int which)
{
    return which == OURS ? "Tutti" : their_name ? their_name : "NCCL";
}

struct string library_version(int which)
{
    return format_version(which == OURS ? tutti_version() : their_version);
}

/* ---- Communicators ---- */

void library_create_id(int which, tutti_id *id)
{
    EITHER(which, tutti_id_create(id), GetUniqueId, id);
}

void library_create(int which, const tutti_id *id, int rank, int ranks, const struct shim *device, tutti_comm **comm)
{
    tutti_options own = TUTTI_OPTIONS_INIT;
    own.backend = device->backend;
    own.device = device->identity.ordinal;
    own.timeout = options.timeout;
    own.name = "bench";
    shim_select(device);
    EITHER(which, tutti_comm_create(id, rank, ranks, &own, comm), CommInitRank, comm, ranks, *id, rank);
}

void library_destroy(int which, tutti_comm *comm)
{
    EITHER(which, tutti_comm_destroy(comm), CommDestroy, comm);
}

void library_abort(int which, tutti_comm *comm)
{
    which == OURS ? (void)tutti_comm_abort(comm) : CALL(CommAbort, comm);
}

const char *library_failure(int which, tutti_comm *comm)
{
    if (which == OURS)
        return tutti_comm_status(comm) == TUTTI_OK ? NULL : tutti_last_error();
    int result = NCCL_SUCCESS;
    CALL(CommGetAsyncError, comm, &result);
    return result == NCCL_SUCCESS || result == NCCL_IN_PROGRESS ? NULL : describe(result);
}

/* ---- Calls ---- */

void library_group_start(int which)
{
    which == OURS ? cli_require(tutti_group_start()) : CALL(GroupStart);
}

void library_group_end(int which)
{
    which == OURS ? cli_require(tutti_group_end()) : CALL(GroupEnd);
}

/* What users write where NCCL has no call: always for uneven counts, and before 2.28 for the other three. */
static void exchange(void *comm, const struct call *c)
{
    size_t size = tutti_type_size(c->type);
    int type = (int)c->type;
    CALL(GroupStart);
    for (int peer = 0; peer < c->ranks; peer++) {
        size_t part = (size_t)peer * c->count * size;
        if (c->kind == TUTTI_GATHER) {
            if (peer == c->peer)
                CALL(Send, c->send, c->count, type, peer, comm, c->stream);
            if (c->rank == c->peer)
                CALL(Recv, c->recv + part, c->count, type, peer, comm, c->stream);
        } else if (c->kind == TUTTI_SCATTER) {
            if (c->rank == c->peer)
                CALL(Send, c->send + part, c->count, type, peer, comm, c->stream);
            if (peer == c->peer)
                CALL(Recv, c->recv, c->count, type, peer, comm, c->stream);
        } else {
            if (c->send_counts[peer])
                CALL(Send, c->send + c->send_offsets[peer] * size, c->send_counts[peer], type, peer, comm, c->stream);
            if (c->recv_counts[peer])
                CALL(Recv, c->recv + c->recv_offsets[peer] * size, c->recv_counts[peer], type, peer, comm, c->stream);
        }
    }
    CALL(GroupEnd);
}

void library_run(int which, tutti_comm *comm, const struct call *call)
{
    const void *send = call->send;
    void *recv = call->recv, *stream = call->stream;
    const size_t count = call->count;
    const tutti_type type = call->type;
    const int op = call->op, peer = call->peer;
    const tutti_collective kind = call->kind;
/* Both libraries take the same arguments, but the communicator in another place. */
#define RUN(ours, theirs, ...) EITHER(which, ours(comm, __VA_ARGS__, stream), theirs, __VA_ARGS__, comm, stream)
    if (kind == TUTTI_ALL_REDUCE)
        RUN(tutti_all_reduce, AllReduce, send, recv, count, type, op);
    else if (kind == TUTTI_ALL_GATHER)
        RUN(tutti_all_gather, AllGather, send, recv, count, type);
    else if (kind == TUTTI_REDUCE_SCATTER)
        RUN(tutti_reduce_scatter, ReduceScatter, send, recv, count, type, op);
    else if (kind == TUTTI_BROADCAST)
        RUN(tutti_broadcast, Broadcast, send, recv, count, type, peer);
    else if (kind == TUTTI_REDUCE)
        RUN(tutti_reduce, Reduce, send, recv, count, type, op, peer);
    else if (kind == TUTTI_SEND)
        RUN(tutti_send, Send, send, count, type, peer);
    else if (kind == TUTTI_RECV)
        RUN(tutti_recv, Recv, recv, count, type, peer);
    else if (kind == TUTTI_GATHER && (which == OURS || nccl.Gather))
        RUN(tutti_gather, Gather, send, recv, count, type, peer);
    else if (kind == TUTTI_SCATTER && (which == OURS || nccl.Scatter))
        RUN(tutti_scatter, Scatter, send, recv, count, type, peer);
    else if (kind == TUTTI_ALL_TO_ALL && (which == OURS || nccl.AlltoAll))
        RUN(tutti_all_to_all, AlltoAll, send, recv, count, type);
    else if (which == OURS)
        cli_require(tutti_all_to_all_v(comm, send, call->send_counts, call->send_offsets, recv, call->recv_counts,
                                       call->recv_offsets, type, stream));
    else
        exchange(comm, call);
}

int library_create_scaled_sum(int which, tutti_comm *comm, void *scale, tutti_type type)
{
    tutti_op op = TUTTI_SUM;
    EITHER(which, tutti_op_create_scaled_sum(comm, scale, type, TUTTI_SCALE_NOW, &op), RedOpCreatePreMulSum, &op, scale,
           (int)type, NCCL_SCALAR_HOST_IMMEDIATE, comm);
    return op;
}

void library_destroy_op(int which, tutti_comm *comm, int op)
{
    EITHER(which, tutti_op_destroy(comm, op), RedOpDestroy, op, comm);
}

/* ---- Memory. Tutti has one kind of registration. ---- */

void *library_alloc(int which, const struct shim *device, size_t bytes)
{
    void *memory = NULL;
    shim_select(device);
    EITHER(which, tutti_alloc(device->backend, device->identity.ordinal, bytes, &memory), MemAlloc, &memory, bytes);
    return memory;
}

void library_free(int which, void *memory)
{
    EITHER(which, tutti_free(memory), MemFree, memory);
}

void library_register(int which, tutti_comm *comm, void *memory, size_t bytes, tutti_region **handle)
{
    if (which == THEIRS && options.registration == REGISTER_WINDOW)
        CALL(CommWindowRegister, comm, memory, bytes, handle, NCCL_WIN_COLL_SYMMETRIC);
    else
        EITHER(which, tutti_register(comm, memory, bytes, handle), CommRegister, comm, memory, bytes, handle);
}

void library_deregister(int which, tutti_comm *comm, tutti_region *handle)
{
    if (which == THEIRS && options.registration == REGISTER_WINDOW)
        CALL(CommWindowDeregister, comm, handle);
    else
        EITHER(which, tutti_deregister(comm, handle), CommDeregister, comm, handle);
}
