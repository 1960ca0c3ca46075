/* The collectives, send and receive: each checks its arguments, and then runs or joins the thread's group. */
#include <inttypes.h>

#include "algo/nvls.h"
#include "api/enqueue.h"
#include "api/group.h"
#include "base/log.h"
#include "health/health.h"
#include "plan/handle.h"

/* Who uses a buffer, and whether it holds a slice for each rank. */
enum { UNUSED = 0, ALL = 1, ROOT = 2, SLICED = 4 };

static const struct {
    const char *call;
    uint8_t send, recv;
} forms[COLLECTIVE_COUNT] = {
    [TUTTI_ALL_REDUCE] = {"tutti_all_reduce", ALL, ALL},
    [TUTTI_ALL_GATHER] = {"tutti_all_gather", ALL, ALL | SLICED},
    [TUTTI_REDUCE_SCATTER] = {"tutti_reduce_scatter", ALL | SLICED, ALL},
    [TUTTI_BROADCAST] = {"tutti_broadcast", ROOT, ALL},
    [TUTTI_REDUCE] = {"tutti_reduce", ALL, ROOT},
    [TUTTI_GATHER] = {"tutti_gather", ALL, ROOT | SLICED},
    [TUTTI_SCATTER] = {"tutti_scatter", ROOT | SLICED, ALL},
    [TUTTI_ALL_TO_ALL] = {"tutti_all_to_all", ALL | SLICED, ALL | SLICED},
    [TUTTI_ALL_TO_ALL_V] = {"tutti_all_to_all_v", UNUSED, UNUSED},
    [TUTTI_BARRIER] = {"tutti_barrier", UNUSED, UNUSED},
    [TUTTI_SEND] = {"tutti_send", ALL, UNUSED},
    [TUTTI_RECV] = {"tutti_recv", UNUSED, ALL},
};

#define refuse(request, format, ...) \
    fail(TUTTI_ERROR_ARGUMENT, "%s: " format, forms[(request)->collective].call, __VA_ARGS__)

static uint64_t extent(const struct request *request, int form)
{
    bool used = (form & ALL) || ((form & ROOT) && request->root == request->comm->rank);
    return used ? request->bytes * (form & SLICED ? request->comm->size : 1) : 0;
}

static tutti_status check_buffer(const struct request *request, const char *name, const void *buffer, uint64_t bytes)
{
    name = request_is_message(request) ? "buffer" : name;
    if (bytes && !buffer)
        return refuse(request, "%s is NULL", name);
    if (bytes && ((uintptr_t)buffer & (tutti_type_size(request->type) - 1)))
        return refuse(request, "%s is %p, which is not aligned for %s", name, buffer, tutti_type_name(request->type));
    return TUTTI_OK;
}

static tutti_status refuse_overlap(const struct request *request)
{
    return refuse(request, "send (%p) and recv (%p) overlap, but not as a call in place does",
                  (const void *)request->send, (void *)request->recv);
}

static tutti_status check_buffers(struct request *request)
{
    const int send = forms[request->collective].send, recv = forms[request->collective].recv;
    const uint64_t slices = (send | recv) & SLICED ? request->comm->size : 1, width = tutti_type_size(request->type);
    if (request->count > MAX_BUFFER_BYTES || request->count * width * slices > MAX_BUFFER_BYTES)
        return refuse(request, "count is %zu, which is more than any buffer holds", request->count);
    request->bytes = request->count * width;
    request->send_bytes = extent(request, send);
    request->recv_bytes = extent(request, recv);
    request->send = request->send_bytes ? request->send : NULL;
    request->recv = request->recv_bytes ? request->recv : NULL;
    tutti_status status = check_buffer(request, "send", request->send, request->send_bytes);
    if (status == TUTTI_OK)
        status = check_buffer(request, "recv", request->recv, request->recv_bytes);
    if (status != TUTTI_OK || !bytes_overlap(request->send, request->send_bytes, request->recv, request->recv_bytes))
        return status;
    uint64_t own = request->comm->rank * request->bytes;
    request->in_place = request->send + (send & SLICED ? own : 0) == request->recv + (recv & SLICED ? own : 0);
    return request->in_place ? TUTTI_OK : refuse_overlap(request);
}

/* Gives the bytes from the buffer's start to the end of its last share. */
static tutti_status check_shares(const struct request *request, const char *name, const void *buffer,
                                 struct shares shares, uint64_t *bytes)
{
    if (!shares.counts || !shares.offsets)
        return refuse(request, "%s_%s is NULL", name, shares.counts ? "offsets" : "counts");
    const uint64_t width = tutti_type_size(request->type), most = MAX_BUFFER_BYTES / width;
    for (int rank = 0; rank < request->comm->size; rank++) {
        size_t count = shares.counts[rank], offset = count ? shares.offsets[rank] : 0;
        if (count > most || offset > most - count)
            return refuse(request, "%s_counts[%d] is %zu and %s_offsets[%d] is %zu, which is past any buffer's end",
                          name, rank, count, name, rank, offset);
        *bytes = greatest(*bytes, (offset + count) * width);
    }
    return check_buffer(request, name, buffer, *bytes);
}

/* A share may be overwritten only by the one that it is traded for. */
static bool shares_collide(const struct request *request)
{
    const uint64_t width = tutti_type_size(request->type);
    const struct shares sent = request->sent, received = request->received;
    for (int to = 0; to < request->comm->size; to++) {
        for (int from = 0; from < request->comm->size; from++) {
            if (!sent.counts[to] || !received.counts[from])
                continue;
            const char *send = request->send + sent.offsets[to] * width;
            const char *recv = request->recv + received.offsets[from] * width;
            bool traded = to == from && send == recv && sent.counts[to] == received.counts[from];
            if (!traded && bytes_overlap(send, sent.counts[to] * width, recv, received.counts[from] * width))
                return true;
        }
    }
    return false;
}

static tutti_status check_uneven(struct request *request)
{
    tutti_status status = check_shares(request, "send", request->send, request->sent, &request->send_bytes);
    if (status == TUTTI_OK)
        status = check_shares(request, "recv", request->recv, request->received, &request->recv_bytes);
    if (status != TUTTI_OK)
        return status;
    int rank = request->comm->rank;
    if (request->sent.counts[rank] != request->received.counts[rank])
        return refuse(request, "send_counts[%d] is %zu but recv_counts[%d] is %zu, and both are this rank's own share",
                      rank, request->sent.counts[rank], rank, request->received.counts[rank]);
    if (bytes_overlap(request->send, request->send_bytes, request->recv, request->recv_bytes) &&
        shares_collide(request))
        return refuse_overlap(request);
    return TUTTI_OK;
}

static tutti_status check(struct request *request)
{
    if (!tutti_type_size(request->type))
        return refuse(request, "type is %d, which is no tutti_type", (int)request->type);
    if (request->root < 0 || request->root >= request->comm->size)
        return refuse(request, "%s is %d, but the ranks are 0 to %d", request_is_message(request) ? "peer" : "root",
                      request->root, request->comm->size - 1);
    tutti_status status = ops_resolve(forms[request->collective].call, request);
    if (status != TUTTI_OK)
        return status;
    return request->collective == TUTTI_ALL_TO_ALL_V ? check_uneven(request) : check_buffers(request);
}

static tutti_status choose(struct request *request)
{
    struct chooser *chooser = &request->comm->chooser;
    if (request->plan && request->bytes) {
        int place;
        tutti_status status = chooser_add_plan(chooser, request->plan, false, &place);
        if (status != TUTTI_OK)
            return status;
        chooser_decide(chooser, question_of(request), loaded_ways(place), &request->schedule);
    } else {
        request->schedule = *chooser_pick(chooser, question_of(request));
    }
    if (!request->schedule.blocks)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s: no algorithm can serve %zu elements on %d ranks",
                    forms[request->collective].call, request->count, request->comm->size);
    if (chooser->has_switch && request->bytes && (request->switched = nvls_takes(request))) {
        request->schedule.small = false;
        return TUTTI_OK;
    }
    return request->schedule.way < FIRST_PLAN_WAY ? TUTTI_OK : programs_prepare(request);
}

static tutti_status accept(struct request *request)
{
    tutti_comm *comm = request->comm;
    log_info(LOG_COLL,
             "%s: opCount %" PRIx64 " sendbuff %#" PRIxPTR " recvbuff %#" PRIxPTR
             " count %zu datatype %d op %d root %d comm %p [nranks=%d] stream %p",
             collective_log_name(request->collective), comm->calls++, (uintptr_t)request->send,
             (uintptr_t)request->recv, request->count, (int)request->type, request->op, request->root, (void *)comm,
             comm->size, request->stream);
    tutti_status status = check(request);
    if (status != TUTTI_OK || (status = health_status(comm->health)) != TUTTI_OK)
        return status;
    if ((request->collective <= TUTTI_ALL_TO_ALL || request->collective == TUTTI_BARRIER) &&
        (status = choose(request)) != TUTTI_OK)
        return status;
    if (group_is_open())
        return group_add_request(request);
    struct job job = {comm, request, .collectives = !request_is_message(request), .count = 1};
    return jobs_run(&job, 1);
}

static tutti_status submit(struct request *request)
{
    tutti_status status = comm_enter(request->comm, forms[request->collective].call);
    if (status == TUTTI_OK) {
        status = accept(request);
        comm_leave(request->comm);
    }
    return status == TUTTI_OK ? status : group_note(status);
}

tutti_status tutti_all_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                              tutti_op op, void *stream)
{
    return submit(&(struct request){comm, TUTTI_ALL_REDUCE, send, recv, count, type, op, .stream = stream});
}

tutti_status tutti_all_gather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                              void *stream)
{
    return submit(&(struct request){comm, TUTTI_ALL_GATHER, send, recv, count, type, .stream = stream});
}

tutti_status tutti_reduce_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                  tutti_op op, void *stream)
{
    return submit(&(struct request){comm, TUTTI_REDUCE_SCATTER, send, recv, count, type, op, .stream = stream});
}

tutti_status tutti_broadcast(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                             void *stream)
{
    return submit(&(struct request){comm, TUTTI_BROADCAST, send, recv, count, type, .root = root, .stream = stream});
}

tutti_status tutti_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                          int root, void *stream)
{
    return submit(&(struct request){comm, TUTTI_REDUCE, send, recv, count, type, op, root, .stream = stream});
}

tutti_status tutti_gather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                          void *stream)
{
    return submit(&(struct request){comm, TUTTI_GATHER, send, recv, count, type, .root = root, .stream = stream});
}

tutti_status tutti_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                           void *stream)
{
    return submit(&(struct request){comm, TUTTI_SCATTER, send, recv, count, type, .root = root, .stream = stream});
}

tutti_status tutti_all_to_all(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                              void *stream)
{
    return submit(&(struct request){comm, TUTTI_ALL_TO_ALL, send, recv, count, type, .stream = stream});
}

tutti_status tutti_all_to_all_v(tutti_comm *comm, const void *send, const size_t *send_counts,
                                const size_t *send_offsets, void *recv, const size_t *recv_counts,
                                const size_t *recv_offsets, tutti_type type, void *stream)
{
    return submit(&(struct request){comm, TUTTI_ALL_TO_ALL_V, send, recv, .type = type, .stream = stream,
                                    .sent = {send_counts, send_offsets}, .received = {recv_counts, recv_offsets}});
}

tutti_status tutti_barrier(tutti_comm *comm, void *stream)
{
    return submit(&(struct request){comm, TUTTI_BARRIER, .stream = stream});
}

tutti_status tutti_send(tutti_comm *comm, const void *buffer, size_t count, tutti_type type, int peer, void *stream)
{
    return submit(&(struct request){comm, TUTTI_SEND, buffer, NULL, count, type, .root = peer, .stream = stream});
}

tutti_status tutti_recv(tutti_comm *comm, void *buffer, size_t count, tutti_type type, int peer, void *stream)
{
    return submit(&(struct request){comm, TUTTI_RECV, NULL, buffer, count, type, .root = peer, .stream = stream});
}

tutti_status tutti_plan_run(tutti_comm *comm, const tutti_plan *plan, const void *send, void *recv, size_t count,
                            tutti_type type, tutti_op op, int root, void *stream)
{
    if (!plan)
        return group_note(fail(TUTTI_ERROR_ARGUMENT, "%s: plan is NULL", __func__));
    const tutti_collective collective = plan->plan.collective;
    return submit(&(struct request){comm, collective, send, recv, count, type, collective_reduces(collective) ? op : 0,
                                    collective_has_root(collective) ? root : 0, stream, .plan = plan});
}
