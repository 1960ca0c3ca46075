/* Calls on 32-bit words, whose results follow from a formula. */
#include <stdlib.h>

#include "faults/faults.h"

uint64_t draw(uint64_t *seed, uint64_t bound)
{
    uint64_t mixed = *seed += UINT64_C(0x9e3779b97f4a7c15);
    for (int round = 0; round < 2; round++)
        mixed = (mixed ^ mixed >> 31) * UINT64_C(0xd1342543de82ef95);
    return (mixed >> 24) % bound;
}

const char *step_name(enum step step)
{
    static const char *const names[] = {"messages", "register", "split", "shrink", "create"};
    return step < STEP_MESSAGES ? tutti_collective_name((tutti_collective)step) : names[step - STEP_MESSAGES];
}

void play_hosts(const char *hosts)
{
    if (hosts)
        setenv("NCCL_HOSTID", (char[]){hosts[rank_self()], '\0'}, 1);
    else
        unsetenv("NCCL_HOSTID");
}

uint32_t call_input(int rank, size_t place)
{
    return (uint32_t)(place + 1) * 2654435761U + (uint32_t)rank * 40503U;
}

static uint32_t input(const struct call *call, int rank, size_t at)
{
    return call_input(rank, call->start + at);
}

static uint32_t sum(const struct call *call, size_t at)
{
    uint32_t total = 0;
    for (int rank = 0; rank < call->size; rank++)
        total += input(call, rank, at);
    return total;
}

size_t call_output_count(const struct call *call)
{
    bool to_root = call->step == (enum step)TUTTI_REDUCE || call->step == (enum step)TUTTI_GATHER;
    if (call->step == (enum step)TUTTI_BARRIER || (to_root && call->rank != call->root))
        return 0;
    switch ((int)call->step) {
    case TUTTI_ALL_GATHER:
    case TUTTI_GATHER:
    case TUTTI_ALL_TO_ALL:
    case TUTTI_ALL_TO_ALL_V:
        return call->count * (size_t)call->size;
    default:
        return call->count;
    }
}

static uint32_t output(const struct call *call, size_t at)
{
    size_t own_slice = (size_t)call->rank * call->count;
    switch ((int)call->step) {
    case TUTTI_ALL_GATHER:
    case TUTTI_GATHER:
        return input(call, (int)(at / call->count), at % call->count);
    case TUTTI_REDUCE_SCATTER:
        return sum(call, own_slice + at);
    case TUTTI_BROADCAST:
        return input(call, call->root, at);
    case TUTTI_SCATTER:
        return input(call, call->root, own_slice + at);
    case TUTTI_ALL_TO_ALL:
    case TUTTI_ALL_TO_ALL_V:
        return input(call, (int)(at / call->count), own_slice + at % call->count);
    case STEP_MESSAGES:
        return input(call, (call->rank + call->size - 1) % call->size, at);
    default:
        return sum(call, at);
    }
}

tutti_status call_issue(const struct call *call, tutti_comm *comm, void *stream)
{
    const int rank = call->rank, size = call->size, root = call->root;
    const size_t count = call->count;
    const size_t counts[MOST_PLAYERS] = {count, count, count, count};
    const size_t offsets[MOST_PLAYERS] = {0, count, 2 * count, 3 * count};
    const tutti_type type = TUTTI_UINT32;
    uint32_t *send = call->send, *recv = call->recv;
    switch ((int)call->step) {
    case TUTTI_ALL_GATHER:
        return tutti_all_gather(comm, send, recv, count, type, stream);
    case TUTTI_REDUCE_SCATTER:
        return tutti_reduce_scatter(comm, send, recv, count, type, TUTTI_SUM, stream);
    case TUTTI_BROADCAST:
        return tutti_broadcast(comm, send, recv, count, type, root, stream);
    case TUTTI_REDUCE:
        return tutti_reduce(comm, send, recv, count, type, TUTTI_SUM, root, stream);
    case TUTTI_GATHER:
        return tutti_gather(comm, send, recv, count, type, root, stream);
    case TUTTI_SCATTER:
        return tutti_scatter(comm, send, recv, count, type, root, stream);
    case TUTTI_ALL_TO_ALL:
        return tutti_all_to_all(comm, send, recv, count, type, stream);
    case TUTTI_ALL_TO_ALL_V:
        return tutti_all_to_all_v(comm, send, counts, offsets, recv, counts, offsets, type, stream);
    case TUTTI_BARRIER:
        return tutti_barrier(comm, stream);
    case STEP_MESSAGES:
        tutti_group_start();
        tutti_send(comm, send, count, type, (rank + 1) % size, stream);
        tutti_recv(comm, recv, count, type, (rank + size - 1) % size, stream);
        return tutti_group_end();
    default:
        return tutti_all_reduce(comm, send, recv, count, type, TUTTI_SUM, stream);
    }
}

void call_check(const struct call *call, const uint32_t *got)
{
    for (size_t at = 0, end = call_output_count(call); at < end; at++)
        if (got[at] != output(call, at))
            rank_fail("%s succeeded on rank %d, but element %zu of %zu is %u, not %u", step_name(call->step),
                      call->rank, at, end, got[at], output(call, at));
}
