/* The collectives, send and receive: each checks its arguments, and then runs or joins the thread's group. */
#include "api/calls.h"

#include <inttypes.h>

#include "algo/plan_set.h"
#include "api/call_options.h"
#include "api/enqueue.h"
#include "api/group.h"
#include "api/norm.h"
#include "api/ops.h"
#include "plan/handle.h"

#define FUNCTION_NAME(constant, name, ...) [constant] = "tutti_" #name,
static const char *const functions[COLLECTIVE_COUNT] = {FOR_EACH_COLLECTIVE(FUNCTION_NAME)};

/* ---- The checks, which complete the call ---- */

#define refuse(call, format, ...) fail(TUTTI_ERROR_ARGUMENT, "%s: " format, functions[(call)->collective], __VA_ARGS__)

/* This rank's bytes in a buffer that the collective uses so. */
static uint64_t extent(const tutti_comm *comm, const struct call *call, int use)
{
    const bool used = (use & BUFFER_ALL) || ((use & BUFFER_ROOT) && call->root == comm->rank);
    return used ? call->bytes * (use & BUFFER_SLICED ? comm->size : 1) : 0;
}

static tutti_status check_buffer(const struct call *call, const char *name, const void *buffer, uint64_t bytes)
{
    name = call_is_p2p(call) ? "buffer" : name;
    if (bytes && !buffer)
        return refuse(call, "%s is NULL", name);
    if (bytes && ((uintptr_t)buffer & (tutti_type_size(call->type) - 1)))
        return refuse(call, "%s is %p, which is not aligned for %s", name, buffer, tutti_type_name(call->type));
    return TUTTI_OK;
}

static tutti_status refuse_overlap(const struct call *call)
{
    return refuse(call, "send (%p) and recv (%p) overlap, but not as a call in place does", (const void *)call->send,
                  (void *)call->recv);
}

static tutti_status check_buffers(const tutti_comm *comm, struct call *call)
{
    const int send = collective_traits_of(call->collective).send, recv = collective_traits_of(call->collective).recv;
    const uint64_t slices = (send | recv) & BUFFER_SLICED ? comm->size : 1, width = tutti_type_size(call->type);
    if (call->count > MAX_BUFFER_BYTES || call->count * width * slices > MAX_BUFFER_BYTES)
        return refuse(call, "count is %zu, which is more than any buffer holds", call->count);
    call->bytes = call->count * width;
    call->send_bytes = extent(comm, call, send);
    call->recv_bytes = extent(comm, call, recv);
    call->send = call->send_bytes ? call->send : NULL;
    call->recv = call->recv_bytes ? call->recv : NULL;
    tutti_status status = check_buffer(call, "send", call->send, call->send_bytes);
    if (status == TUTTI_OK)
        status = check_buffer(call, "recv", call->recv, call->recv_bytes);
    if (status != TUTTI_OK || !bytes_overlap(call->send, call->send_bytes, call->recv, call->recv_bytes))
        return status;
    uint64_t own = comm->rank * call->bytes;
    call->in_place = call->send + (send & BUFFER_SLICED ? own : 0) == call->recv + (recv & BUFFER_SLICED ? own : 0);
    return call->in_place ? TUTTI_OK : refuse_overlap(call);
}

/* Gives the bytes from the buffer's start to the end of its last share. */
static tutti_status check_shares(const tutti_comm *comm, const struct call *call, const char *name, const void *buffer,
                                 struct shares shares, uint64_t *bytes)
{
    if (!shares.counts || !shares.offsets)
        return refuse(call, "%s_%s is NULL", name, shares.counts ? "offsets" : "counts");
    const uint64_t width = tutti_type_size(call->type), most = MAX_BUFFER_BYTES / width;
    for (int rank = 0; rank < comm->size; rank++) {
        size_t count = shares.counts[rank], offset = count ? shares.offsets[rank] : 0;
        if (count > most || offset > most - count)
            return refuse(call, "%s_counts[%d] is %zu and %s_offsets[%d] is %zu, which is past any buffer's end", name,
                          rank, count, name, rank, offset);
        *bytes = greatest(*bytes, (offset + count) * width);
    }
    return check_buffer(call, name, buffer, *bytes);
}

/* A share may be overwritten only by the one that it is traded for. */
static bool shares_collide(const tutti_comm *comm, const struct call *call)
{
    const uint64_t width = tutti_type_size(call->type);
    const struct shares sent = call->sent, received = call->received;
    for (int to = 0; to < comm->size; to++) {
        for (int from = 0; from < comm->size; from++) {
            if (!sent.counts[to] || !received.counts[from])
                continue;
            const char *send = call->send + sent.offsets[to] * width;
            const char *recv = call->recv + received.offsets[from] * width;
            bool traded = to == from && send == recv && sent.counts[to] == received.counts[from];
            if (!traded && bytes_overlap(send, sent.counts[to] * width, recv, received.counts[from] * width))
                return true;
        }
    }
    return false;
}

static tutti_status check_uneven(const tutti_comm *comm, struct call *call)
{
    tutti_status status = check_shares(comm, call, "send", call->send, call->sent, &call->send_bytes);
    if (status == TUTTI_OK)
        status = check_shares(comm, call, "recv", call->recv, call->received, &call->recv_bytes);
    if (status != TUTTI_OK)
        return status;
    int rank = comm->rank;
    if (call->sent.counts[rank] != call->received.counts[rank])
        return refuse(call, "send_counts[%d] is %zu but recv_counts[%d] is %zu, and both are this rank's own share",
                      rank, call->sent.counts[rank], rank, call->received.counts[rank]);
    if (bytes_overlap(call->send, call->send_bytes, call->recv, call->recv_bytes) && shares_collide(comm, call))
        return refuse_overlap(call);
    return TUTTI_OK;
}

static tutti_status check(const tutti_comm *comm, struct call *call)
{
    if (!tutti_type_size(call->type))
        return refuse(call, "type is %d, which is no tutti_type", (int)call->type);
    if (call->root < 0 || call->root >= comm->size)
        return refuse(call, "%s is %d, but the ranks are 0 to %d", call_is_p2p(call) ? "peer" : "root", call->root,
                      comm->size - 1);
    call->untyped = comm->options.flags & TUTTI_MATCH_BYTES && !collective_reduces(call->collective);
    tutti_status status = ops_resolve(comm, functions[call->collective], call);
    if (status != TUTTI_OK)
        return status;
    return collective_is_uneven(call->collective) ? check_uneven(comm, call) : check_buffers(comm, call);
}

/* A plan that the user runs takes the place of what the communicator forces. */
static tutti_status constrain(const tutti_comm *comm, const tutti_plan *plan, struct call *call)
{
    if (plan && call->bytes)
        return plan_set_add(&comm->machine, plan, false, &call->constraints.forced);
    call->constraints = comm->constraints;
    return TUTTI_OK;
}

/* ---- From the call to its launch ---- */

static bool choose(tutti_comm *comm, const struct call *call, struct choice *choice)
{
    if (call_runs_as(call) == call->collective)
        return selector_choose(comm->selector, call, choice);
    const struct call barrier = {.collective = TUTTI_BARRIER, .constraints = call->constraints};
    return selector_choose(comm->selector, &barrier, choice);
}

static tutti_status accept(tutti_comm *comm, const tutti_plan *plan, struct task *task)
{
    struct call *call = &task->call;
    log_info(LOG_COLL,
             "%s: opCount %" PRIx64 " sendbuff %#" PRIxPTR " recvbuff %#" PRIxPTR
             " count %zu datatype %d op %d root %d comm %p [nranks=%d] stream %p",
             collective_log_name(call->collective), comm->calls++, (uintptr_t)call->send, (uintptr_t)call->recv,
             call->count, (int)call->type, call->op, call->root, (void *)comm, comm->size, call->stream);
    tutti_status status = call->is_checked ? TUTTI_OK : check(comm, call);
    if (status != TUTTI_OK || (status = check_stream(comm, functions[call->collective], call->stream)) != TUTTI_OK ||
        (status = health_status(comm->health)) != TUTTI_OK || (status = constrain(comm, plan, call)) != TUTTI_OK)
        return status;
    if (!choose(comm, call, &task->choice))
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s: no algorithm can serve %zu elements on %d ranks",
                    functions[call->collective], call->count, comm->size);
    if (comm->call_options.are_set &&
        (status = call_options_apply(comm, functions[call->collective], task)) != TUTTI_OK)
        return status;
    if (group_is_open())
        return group_add_task(comm, task);
    return batches_run(&(struct batch){comm, task, .collectives = !call_is_p2p(call), .count = 1}, 1);
}

/* `plan` is NULL unless the user runs one. */
static tutti_status submit(tutti_comm *comm, const tutti_plan *plan, struct task *task)
{
    tutti_status status = comm_enter(comm, functions[task->call.collective]);
    if (status == TUTTI_OK) {
        status = accept(comm, plan, task);
        comm_leave(comm);
    }
    return status == TUTTI_OK ? status : group_note(status);
}

tutti_status call_submit(tutti_comm *comm, struct task *task)
{
    return submit(comm, NULL, task);
}

#define TASK(...) (&(struct task){.call = {__VA_ARGS__}})

tutti_status tutti_all_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                              tutti_op op, void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_ALL_REDUCE, send, recv, count, type, op, .stream = stream));
}

tutti_status tutti_all_reduce_rms_norm(tutti_comm *comm, void *x, void *residual, const void *weight, size_t tokens,
                                       size_t hidden, tutti_type type, float eps, const tutti_norm_options *options,
                                       void *stream)
{
    struct task *task = TASK(.send = x, .recv = x, .stream = stream, .norm = {x, residual, weight, .eps = eps});
    tutti_status status = norm_shape(__func__, tokens, hidden, type, &task->call);
    if (status == TUTTI_OK)
        status = norm_complete(__func__, options, &task->call);
    return status == TUTTI_OK ? submit(comm, NULL, task) : group_note(status);
}

tutti_status tutti_all_gather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                              void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_ALL_GATHER, send, recv, count, type, .stream = stream));
}

tutti_status tutti_reduce_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                  tutti_op op, void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_REDUCE_SCATTER, send, recv, count, type, op, .stream = stream));
}

tutti_status tutti_broadcast(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                             void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_BROADCAST, send, recv, count, type, .root = root, .stream = stream));
}

tutti_status tutti_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                          int root, void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_REDUCE, send, recv, count, type, op, root, .stream = stream));
}

tutti_status tutti_gather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                          void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_GATHER, send, recv, count, type, .root = root, .stream = stream));
}

tutti_status tutti_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                           void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_SCATTER, send, recv, count, type, .root = root, .stream = stream));
}

tutti_status tutti_all_to_all(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                              void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_ALL_TO_ALL, send, recv, count, type, .stream = stream));
}

tutti_status tutti_all_to_all_v(tutti_comm *comm, const void *send, const size_t *send_counts,
                                const size_t *send_offsets, void *recv, const size_t *recv_counts,
                                const size_t *recv_offsets, tutti_type type, void *stream)
{
    return submit(comm, NULL,
                  TASK(TUTTI_ALL_TO_ALL_V, send, recv, .type = type, .stream = stream,
                       .sent = {send_counts, send_offsets}, .received = {recv_counts, recv_offsets}));
}

tutti_status tutti_barrier(tutti_comm *comm, void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_BARRIER, .stream = stream));
}

tutti_status tutti_send(tutti_comm *comm, const void *buffer, size_t count, tutti_type type, int peer, void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_SEND, buffer, NULL, count, type, .root = peer, .stream = stream));
}

tutti_status tutti_recv(tutti_comm *comm, void *buffer, size_t count, tutti_type type, int peer, void *stream)
{
    return submit(comm, NULL, TASK(TUTTI_RECV, NULL, buffer, count, type, .root = peer, .stream = stream));
}

tutti_status tutti_plan_run(tutti_comm *comm, const tutti_plan *plan, const void *send, void *recv, size_t count,
                            tutti_type type, tutti_op op, int root, void *stream)
{
    if (!plan)
        return group_note(fail(TUTTI_ERROR_ARGUMENT, "%s: plan is NULL", __func__));
    const tutti_collective collective = plan->plan.collective;
    return submit(comm, plan,
                  TASK(collective, send, recv, count, type, collective_reduces(collective) ? op : 0,
                       collective_has_root(collective) ? root : 0, .stream = stream));
}
