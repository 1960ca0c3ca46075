#include "faults/faults.h"

static uint32_t plain_memory[2 * MOST_PLAYERS * MOST_ELEMENTS];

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

void player_renew_ids(struct player *player)
{
    for (int i = 0; i < PLAYER_IDS; i++)
        CHECK_EQUAL(tutti_id_create(&player->ids[i]), TUTTI_OK);
    rank_broadcast(player->ids, sizeof player->ids, 0);
}

struct player player_open(double timeout)
{
    struct player player = {.rank = rank_self(), .size = rank_count(), .options = TUTTI_OPTIONS_INIT};
    player.options.backend = TUTTI_BACKEND_CPU;
    player.options.timeout = timeout;
    player_renew_ids(&player);
    return player;
}

tutti_status player_join(struct player *player)
{
    return tutti_comm_create(&player->ids[player->joins++ % PLAYER_IDS], player->rank, player->size, &player->options,
                             &player->comm);
}

/* ---- Calls, with their results ---- */

struct call {
    const struct player *player;
    enum step step;
    size_t count;
    int root;
    uint32_t *send, *recv;
};

static uint32_t input(const struct call *call, int rank, size_t at)
{
    return (uint32_t)(at + 1) * 2654435761U + (uint32_t)rank * 40503U + call->player->calls * 7919U;
}

static uint32_t sum(const struct call *call, size_t at)
{
    uint32_t total = 0;
    for (int rank = 0; rank < call->player->size; rank++)
        total += input(call, rank, at);
    return total;
}

static size_t output_count(const struct call *call)
{
    bool to_root = call->step == (enum step)TUTTI_REDUCE || call->step == (enum step)TUTTI_GATHER;
    if (call->step == (enum step)TUTTI_BARRIER || (to_root && call->player->rank != call->root))
        return 0;
    switch ((int)call->step) {
    case TUTTI_ALL_GATHER:
    case TUTTI_GATHER:
    case TUTTI_ALL_TO_ALL:
    case TUTTI_ALL_TO_ALL_V:
        return call->count * (size_t)call->player->size;
    default:
        return call->count;
    }
}

static uint32_t output(const struct call *call, size_t at)
{
    const struct player *player = call->player;
    size_t own_slice = (size_t)player->rank * call->count;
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
        return input(call, (player->rank + player->size - 1) % player->size, at);
    default:
        return sum(call, at);
    }
}

static tutti_status issue(const struct call *call, tutti_comm *comm)
{
    const int rank = call->player->rank, size = call->player->size, root = call->root;
    const size_t count = call->count;
    const size_t counts[MOST_PLAYERS] = {count, count, count, count};
    const size_t offsets[MOST_PLAYERS] = {0, count, 2 * count, 3 * count};
    const tutti_type type = TUTTI_UINT32;
    uint32_t *send = call->send, *recv = call->recv;
    switch ((int)call->step) {
    case TUTTI_ALL_GATHER:
        return tutti_all_gather(comm, send, recv, count, type, NULL);
    case TUTTI_REDUCE_SCATTER:
        return tutti_reduce_scatter(comm, send, recv, count, type, TUTTI_SUM, NULL);
    case TUTTI_BROADCAST:
        return tutti_broadcast(comm, send, recv, count, type, root, NULL);
    case TUTTI_REDUCE:
        return tutti_reduce(comm, send, recv, count, type, TUTTI_SUM, root, NULL);
    case TUTTI_GATHER:
        return tutti_gather(comm, send, recv, count, type, root, NULL);
    case TUTTI_SCATTER:
        return tutti_scatter(comm, send, recv, count, type, root, NULL);
    case TUTTI_ALL_TO_ALL:
        return tutti_all_to_all(comm, send, recv, count, type, NULL);
    case TUTTI_ALL_TO_ALL_V:
        return tutti_all_to_all_v(comm, send, counts, offsets, recv, counts, offsets, type, NULL);
    case TUTTI_BARRIER:
        return tutti_barrier(comm, NULL);
    case STEP_MESSAGES:
        tutti_group_start();
        tutti_send(comm, send, count, type, (rank + 1) % size, NULL);
        tutti_recv(comm, recv, count, type, (rank + size - 1) % size, NULL);
        return tutti_group_end();
    default:
        return tutti_all_reduce(comm, send, recv, count, type, TUTTI_SUM, NULL);
    }
}

/* A step that is no call of its own makes an all-reduce. */
static tutti_status make_call(struct player *player, tutti_comm *comm, enum step step, size_t count, uint32_t *memory)
{
    size_t room = count * (size_t)player->size;
    struct call call = {player, step, count, (int)(++player->calls % (unsigned)player->size), memory, memory + room};
    for (size_t at = 0; at < room; at++)
        call.send[at] = input(&call, player->rank, at);
    tutti_status status = issue(&call, comm);
    for (size_t at = 0, end = status == TUTTI_OK ? output_count(&call) : 0; at < end; at++)
        if (call.recv[at] != output(&call, at))
            rank_fail("%s succeeded on rank %d, but element %zu of %zu is %u, not %u", step_name(step), player->rank,
                      at, end, call.recv[at], output(&call, at));
    return status;
}

static tutti_status use_registered_memory(struct player *player, size_t count)
{
    size_t bytes = 2 * count * (size_t)player->size * sizeof(uint32_t);
    void *memory = NULL;
    tutti_region *region = NULL;
    tutti_status status = tutti_alloc(TUTTI_BACKEND_CPU, 0, bytes, &memory);
    if (status == TUTTI_OK)
        status = tutti_register(player->comm, memory, bytes, &region);
    if (status == TUTTI_OK)
        status = make_call(player, player->comm, STEP_REGISTER, count, memory);
    if (region)
        CHECK_EQUAL(tutti_deregister(player->comm, region), TUTTI_OK);
    CHECK_EQUAL(tutti_free(memory), TUTTI_OK);
    return status;
}

/* The child keeps the ranks' numbers, so its messages name the same culprit as its parent's would. */
static tutti_status use_child(struct player *player, enum step step, size_t count)
{
    tutti_comm *child = NULL;
    tutti_status status = step == STEP_SPLIT ? tutti_comm_split(player->comm, 0, 0, NULL, &child)
                                             : tutti_comm_shrink(player->comm, NULL, 0, NULL, &child);
    if (status == TUTTI_OK)
        status = make_call(player, child, step, count, plain_memory);
    tutti_comm_destroy(child);
    return status;
}

tutti_status player_step(struct player *player, enum step step, size_t count)
{
    if (step == STEP_REGISTER)
        return use_registered_memory(player, count);
    if (step == STEP_SPLIT || step == STEP_SHRINK)
        return use_child(player, step, count);
    tutti_status status = TUTTI_OK;
    if (step == STEP_CREATE) {
        tutti_comm_destroy(player->comm);
        status = player_join(player);
    }
    return status == TUTTI_OK ? make_call(player, player->comm, step, count, plain_memory) : status;
}
