#include "faults/faults.h"

static uint32_t plain_memory[2 * MOST_PLAYERS * MOST_ELEMENTS];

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

/* A step that is no call of its own makes an all-reduce. */
static tutti_status make_call(struct player *player, tutti_comm *comm, enum step step, size_t count, uint32_t *memory)
{
    size_t room = count * (size_t)player->size;
    player->calls++;
    struct call call = {player->rank,
                        player->size,
                        step,
                        count,
                        (int)(player->calls % (unsigned)player->size),
                        player->calls * (size_t)7919,
                        memory,
                        memory + room};
    for (size_t at = 0; at < room; at++)
        memory[at] = call_input(player->rank, call.start + at);
    tutti_status status = call_issue(&call, comm, NULL);
    if (status == TUTTI_OK)
        call_check(&call, call.recv);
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
