/* Any libnccl.so.2, opened at run time. Its types and operators have Tutti's numbers, and its id has Tutti's size. */
#include "bench/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

enum { NCCL_SUCCESS = 0, NCCL_IN_PROGRESS = 7, NCCL_SCALAR_HOST_IMMEDIATE = 1, NCCL_WIN_COLL_SYMMETRIC = 1 };

/* X(name, result, parameters) */
#define NCCL_FUNCTIONS(X)                                                                                \
    X(GetVersion, int, (int *version))                                                                   \
    X(GetErrorString, const char *, (int result))                                                        \
    X(GetLastError, const char *, (void *comm))                                                          \
    X(GetUniqueId, int, (tutti_id * id))                                                                 \
    X(CommInitRank, int, (void **comm, int ranks, tutti_id id, int rank))                                \
    X(CommDestroy, int, (void *comm))                                                                    \
    X(CommAbort, int, (void *comm))                                                                      \
    X(CommGetAsyncError, int, (void *comm, int *result))                                                 \
    X(GroupStart, int, (void))                                                                           \
    X(GroupEnd, int, (void))                                                                             \
    X(AllReduce, int, (const void *, void *, size_t, int type, int op, void *comm, void *stream))        \
    X(AllGather, int, (const void *, void *, size_t, int type, void *comm, void *stream))                \
    X(ReduceScatter, int, (const void *, void *, size_t, int type, int op, void *comm, void *stream))    \
    X(Broadcast, int, (const void *, void *, size_t, int type, int root, void *comm, void *stream))      \
    X(Reduce, int, (const void *, void *, size_t, int type, int op, int root, void *comm, void *stream)) \
    X(Gather, int, (const void *, void *, size_t, int type, int root, void *comm, void *stream))         \
    X(Scatter, int, (const void *, void *, size_t, int type, int root, void *comm, void *stream))        \
    X(AlltoAll, int, (const void *, void *, size_t, int type, void *comm, void *stream))                 \
    X(Send, int, (const void *, size_t, int type, int peer, void *comm, void *stream))                   \
    X(Recv, int, (void *, size_t, int type, int peer, void *comm, void *stream))                         \
    X(RedOpCreatePreMulSum, int, (int *op, void *scale, int type, int residence, void *comm))            \
    X(RedOpDestroy, int, (int op, void *comm))                                                           \
    X(MemAlloc, int, (void **memory, size_t bytes))                                                      \
    X(MemFree, int, (void *memory))                                                                      \
    X(CommRegister, int, (void *comm, void *memory, size_t bytes, void **handle))                        \
    X(CommDeregister, int, (void *comm, void *handle))                                                   \
    X(CommWindowRegister, int, (void *comm, void *memory, size_t bytes, void **window, int flags))       \
    X(CommWindowDeregister, int, (void *comm, void *window))

#define NCCL_FIELD(name, result, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
static struct {
    NCCL_FUNCTIONS(NCCL_FIELD)
} nccl;

static const char *given_path;

/* Older libraries lack some functions, which matters only to the runs that need them. */
#define CALL(name, ...) require("nccl" #name, nccl.name ? nccl.name(__VA_ARGS__) : lacks("nccl" #name))

static _Noreturn int lacks(const char *function)
{
    cli_die(EXIT_FAILURE, "--vs: %s has no %s, which this run needs", given_path, function);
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
        cli_die(EXIT_FAILURE, "--vs: %s of %s failed: %s", function, given_path, describe(result));
}

static void create_id(tutti_id *id)
{
    CALL(GetUniqueId, id);
}

static void create(const tutti_id *id, int rank, int ranks, const struct device *device, int timeout, void **comm)
{
    (void)timeout;
    device_select(device);
    CALL(CommInitRank, comm, ranks, *id, rank);
}

static void destroy(void *comm)
{
    CALL(CommDestroy, comm);
}

static void abort_comm(void *comm)
{
    CALL(CommAbort, comm);
}

static const char *failure(void *comm)
{
    int result = NCCL_SUCCESS;
    CALL(CommGetAsyncError, comm, &result);
    return result == NCCL_SUCCESS || result == NCCL_IN_PROGRESS ? NULL : describe(result);
}

static void group_start(void)
{
    CALL(GroupStart);
}

static void group_end(void)
{
    CALL(GroupEnd);
}

/* What users write where NCCL has no call: always for uneven counts, and before 2.28 for the other three. */
static void exchange(void *comm, const struct call *c)
{
    size_t size = tutti_type_size(c->type);
    int type = (int)c->type;
    group_start();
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
    group_end();
}

static void run(void *comm, const struct call *c)
{
    int type = (int)c->type;
    if (c->kind == TUTTI_ALL_REDUCE)
        CALL(AllReduce, c->send, c->recv, c->count, type, c->op, comm, c->stream);
    else if (c->kind == TUTTI_ALL_GATHER)
        CALL(AllGather, c->send, c->recv, c->count, type, comm, c->stream);
    else if (c->kind == TUTTI_REDUCE_SCATTER)
        CALL(ReduceScatter, c->send, c->recv, c->count, type, c->op, comm, c->stream);
    else if (c->kind == TUTTI_BROADCAST)
        CALL(Broadcast, c->send, c->recv, c->count, type, c->peer, comm, c->stream);
    else if (c->kind == TUTTI_REDUCE)
        CALL(Reduce, c->send, c->recv, c->count, type, c->op, c->peer, comm, c->stream);
    else if (c->kind == TUTTI_GATHER && nccl.Gather)
        CALL(Gather, c->send, c->recv, c->count, type, c->peer, comm, c->stream);
    else if (c->kind == TUTTI_SCATTER && nccl.Scatter)
        CALL(Scatter, c->send, c->recv, c->count, type, c->peer, comm, c->stream);
    else if (c->kind == TUTTI_ALL_TO_ALL && nccl.AlltoAll)
        CALL(AlltoAll, c->send, c->recv, c->count, type, comm, c->stream);
    else if (c->kind == TUTTI_SEND)
        CALL(Send, c->send, c->count, type, c->peer, comm, c->stream);
    else if (c->kind == TUTTI_RECV)
        CALL(Recv, c->recv, c->count, type, c->peer, comm, c->stream);
    else
        exchange(comm, c);
}

static int create_scaled_sum(void *comm, void *scale, tutti_type type)
{
    int op = 0;
    CALL(RedOpCreatePreMulSum, &op, scale, (int)type, NCCL_SCALAR_HOST_IMMEDIATE, comm);
    return op;
}

static void destroy_op(void *comm, int op)
{
    CALL(RedOpDestroy, op, comm);
}

static void *alloc(const struct device *device, size_t bytes)
{
    void *memory = NULL;
    device_select(device);
    CALL(MemAlloc, &memory, bytes);
    return memory;
}

static void free_memory(void *memory)
{
    CALL(MemFree, memory);
}

static void enrol(void *comm, enum registration how, void *memory, size_t bytes, void **handle)
{
    if (how == REGISTER_WINDOW)
        CALL(CommWindowRegister, comm, memory, bytes, handle, NCCL_WIN_COLL_SYMMETRIC);
    else
        CALL(CommRegister, comm, memory, bytes, handle);
}

static void withdraw(void *comm, enum registration how, void *handle)
{
    if (how == REGISTER_WINDOW)
        CALL(CommWindowDeregister, comm, handle);
    else
        CALL(CommDeregister, comm, handle);
}

static void *open_library(const char *path)
{
    /* A bare name would be searched for, and could find another file. */
    char full[PATH_MAX];
    if (!realpath(path, full))
        cli_die(EXIT_USAGE, "--vs: cannot find %s: %m", path);
    void *handle = dlopen(full, RTLD_NOW | RTLD_NOLOAD);
    if (handle)
        return handle;
    /* NCCL calls some of its own exported functions, and must not reach those of a drop-in that is preloaded. */
    int binding = dlsym(RTLD_DEFAULT, "ncclGetVersion") ? RTLD_DEEPBIND : 0;
    handle = dlopen(full, RTLD_NOW | RTLD_LOCAL | binding);
    if (!handle)
        cli_die(EXIT_USAGE, "--vs takes the path of a libnccl.so.2: %s", dlerror());
    return handle;
}

const struct library *library_nccl(const char *path)
{
    static struct library library = {
        .name = "NCCL",
        .create_id = create_id,
        .create = create,
        .destroy = destroy,
        .abort = abort_comm,
        .failure = failure,
        .group_start = group_start,
        .group_end = group_end,
        .run = run,
        .create_scaled_sum = create_scaled_sum,
        .destroy_op = destroy_op,
        .alloc = alloc,
        .free = free_memory,
        .enrol = enrol,
        .withdraw = withdraw,
    };
    given_path = path;
    void *handle = open_library(path);
#define NCCL_FIND(name, result, parameters) nccl.name = (__typeof__(nccl.name))dlsym(handle, "nccl" #name);
    NCCL_FUNCTIONS(NCCL_FIND)

    /* Another library may be behind these functions, as in benchmarks/mpi_peer.c. */
    const char *name = dlsym(handle, "tutti_peer_name");
    library.name = name ? name : library.name;
    int version = 0;
    CALL(GetVersion, &version);
    snprintf(library.version, sizeof library.version, "%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
    return &library;
}
