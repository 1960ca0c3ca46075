/* The uneven collectives that are made of others: all-gather, reduce-scatter, and the all-to-all whose counts are on
 * the device. */
#include <stdlib.h>

#include "api/calls.h"
#include "api/group.h"
#include "init/comm.h"

#define refuse(format, ...) group_note(fail(TUTTI_ERROR_ARGUMENT, "%s: " format, function, __VA_ARGS__))

/* Gives the communicator's rank and size. */
static tutti_status check_call(const char *function, tutti_comm *comm, tutti_type type, int *rank, int *size)
{
    const tutti_status status = comm_enter(comm, function);
    if (status != TUTTI_OK)
        return group_note(status);
    *rank = comm->rank;
    *size = comm->size;
    comm_leave(comm);
    return tutti_type_size(type) ? TUTTI_OK : refuse("type is %d, which is no tutti_type", (int)type);
}

static tutti_status check_buffer(const char *function, const char *name, const void *buffer, uint64_t bytes,
                                 size_t alignment)
{
    if (bytes && !buffer)
        return refuse("%s is NULL", name);
    if (bytes && (uintptr_t)buffer % alignment)
        return refuse("%s is %p, which is not aligned to its elements", name, buffer);
    return TUTTI_OK;
}

/* One buffer has every rank's slice, side by side, and the other has this rank's. */
struct sliced {
    const char *whole_name, *part_name;
    const char *whole, *part;
    int rank, size;
    bool in_place;
};

static tutti_status check_sliced(const char *function, tutti_comm *comm, const size_t *counts, tutti_type type,
                                 struct sliced *call)
{
    tutti_status status = check_call(function, comm, type, &call->rank, &call->size);
    if (status != TUTTI_OK || !counts)
        return status != TUTTI_OK ? status : refuse("%s is NULL", "counts");
    const uint64_t width = tutti_type_size(type);
    uint64_t total = 0, own = 0;
    for (int rank = 0; rank < call->size; total += counts[rank++] * width) {
        if (counts[rank] > (MAX_BUFFER_BYTES - total) / width)
            return refuse("counts[%d] is %zu, which is past any buffer's end", rank, counts[rank]);
        own = rank == call->rank ? total : own;
    }
    const uint64_t bytes = counts[call->rank] * width;
    if ((status = check_buffer(function, call->whole_name, call->whole, total, width)) != TUTTI_OK ||
        (status = check_buffer(function, call->part_name, call->part, bytes, width)) != TUTTI_OK)
        return status;
    call->in_place = bytes_overlap(call->whole, total, call->part, bytes);
    if (call->in_place && call->part != call->whole + own)
        return refuse("%s (%p) and %s (%p) overlap, but not as a call in place does", call->part_name,
                      (const void *)call->part, call->whole_name, (const void *)call->whole);
    return TUTTI_OK;
}

tutti_status tutti_all_gather_v(tutti_comm *comm, const void *send, void *recv, const size_t *counts, tutti_type type,
                                void *stream)
{
    struct sliced call = {"recv", "send", recv, .part = send};
    tutti_status status = check_sliced(__func__, comm, counts, type, &call);
    if (status != TUTTI_OK)
        return status;
    const size_t size = (size_t)call.size;
    size_t *sent = calloc(4 * size, sizeof *sent);
    if (!sent)
        return group_note(fail_system("cannot allocate the counts of an all_gather_v"));
    size_t *sent_at = sent + size, *received = sent_at + size, *received_at = received + size;
    for (size_t rank = 0, offset = 0; rank < size; offset += counts[rank++]) {
        const bool is_there = call.in_place && rank == (size_t)call.rank;
        sent[rank] = is_there ? 0 : counts[call.rank];
        received[rank] = is_there ? 0 : counts[rank];
        received_at[rank] = offset;
    }
    status = tutti_all_to_all_v(comm, send, sent, sent_at, recv, received, received_at, type, stream);
    free(sent);
    return status;
}

/* A call that fails in a group fails its end, with its own cause. */
tutti_status tutti_reduce_scatter_v(tutti_comm *comm, const void *send, void *recv, const size_t *counts,
                                    tutti_type type, tutti_op op, void *stream)
{
    struct sliced call = {"send", "recv", send, .part = recv};
    tutti_status status = check_sliced(__func__, comm, counts, type, &call);
    if (status != TUTTI_OK || (status = tutti_group_start()) != TUTTI_OK)
        return status;
    uintptr_t slice = (uintptr_t)send;
    for (int root = 0; root < call.size && status == TUTTI_OK; slice += counts[root++] * tutti_type_size(type))
        status = tutti_reduce(comm, (const void *)slice, recv, counts[root], type, op, root, stream);
    const tutti_status ended = tutti_group_end();
    return status != TUTTI_OK ? status : ended;
}

static tutti_status check_rows(const char *function, const char *name, const void *buffer, size_t rows,
                               uint64_t row_bytes, tutti_type type)
{
    if (rows > MAX_BUFFER_BYTES / row_bytes)
        return refuse("%s_rows is %zu, which is more than any buffer holds", name, rows);
    return check_buffer(function, name, buffer, rows * row_bytes, tutti_type_size(type));
}

tutti_status tutti_all_to_all_v_on_device(tutti_comm *comm, const void *send, size_t send_rows,
                                          const int64_t *send_counts, void *recv, size_t recv_rows,
                                          int64_t *recv_counts, size_t row, tutti_type type, void *stream)
{
    const char *function = __func__;
    int rank = 0, size = 0;
    tutti_status status = check_call(function, comm, type, &rank, &size);
    if (status != TUTTI_OK)
        return status;
    if (!row || row > MAX_BUFFER_BYTES / tutti_type_size(type))
        return refuse("row is %zu, but it must be at least 1 and fit a buffer", row);
    const uint64_t row_bytes = row * tutti_type_size(type), count_bytes = size * sizeof *send_counts;
    if ((status = check_rows(function, "send", send, send_rows, row_bytes, type)) != TUTTI_OK ||
        (status = check_rows(function, "recv", recv, recv_rows, row_bytes, type)) != TUTTI_OK ||
        (status = check_buffer(function, "send_counts", send_counts, count_bytes, sizeof(int64_t))) != TUTTI_OK ||
        (status = check_buffer(function, "recv_counts", recv_counts, count_bytes, sizeof(int64_t))) != TUTTI_OK)
        return status;
    struct task task = {.call = {TUTTI_ALL_TO_ALL_V, send, recv, .type = type, .stream = stream,
                                 .send_bytes = send_rows * row_bytes, .recv_bytes = recv_rows * row_bytes,
                                 .is_checked = true, .device_counts = {recv_counts, send_counts},
                                 .row_bytes = row_bytes}};
    const struct call counts = {.send = (const char *)send_counts,
                                .recv = (char *)recv_counts,
                                .send_bytes = count_bytes,
                                .recv_bytes = count_bytes};
    if (bytes_overlap(send, task.call.send_bytes, recv, task.call.recv_bytes) ||
        bytes_overlap(counts.send, count_bytes, counts.recv, count_bytes) || calls_conflict(&task.call, &counts))
        return refuse("%s must lie apart from each other and from the inputs", "recv and recv_counts");
    if ((status = tutti_group_start()) != TUTTI_OK)
        return status;
    if ((status = tutti_all_to_all(comm, send_counts, recv_counts, 1, TUTTI_INT64, stream)) == TUTTI_OK)
        status = call_submit(comm, &task);
    const tutti_status ended = tutti_group_end();
    return status != TUTTI_OK ? status : ended;
}
