/* Copies the rows that have come by rank to their places by expert, where they lie in the order of source, token and
 * choice. It is a counting sort. Each team counts all the choices for itself, so that none waits for another, and then
 * places those of one run of rows. */
#ifndef TUTTI_KERNELS_MOE_GROUP_H
#define TUTTI_KERNELS_MOE_GROUP_H

#include "kernels/moe/rows.h"

/* Of a word in the team's shared memory. */
DEVICE void count_one(uint32_t *count)
{
#ifdef __HIP__
    __hip_atomic_fetch_add(count, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
#elif ON_GPU
    atomicAdd(count, 1);
#else
    ++*count;
#endif
}

DEVICE int32_t local_expert(const struct moe_arguments *arguments, int32_t id)
{
    return id == NO_EXPERT ? NO_KEY : id - arguments->remote.rank * (int32_t)arguments->shape.local_experts;
}

/* Leaves each expert's count and first row in the tile, and the row of its first choice from number `first` on. */
DEVICE void count_choices(const struct team *team, const struct moe_arguments *arguments, struct tile *tile,
                          uint32_t first)
{
    enum { IDS = ROW_VECTOR / sizeof(int32_t) }; /* in a load. The array is padded */
    const struct moe_shape *shape = &arguments->shape;
    const uint32_t choices = shape->ranks * shape->max_tokens * shape->top_k;
    FOR_EACH (team, expert, shape->local_experts)
        tile->counts[expert] = tile->next[expert] = 0;
    team_sync(team);
    FOR_EACH (team, load, (choices + IDS - 1) / IDS) {
        const tutti_pair ids = tutti_load_pair(IN_SLOT(int32_t, arguments, team->rank, by_rank.ids) + load * IDS);
        UNROLLED for (int i = 0; i < IDS; i++)
        {
            const uint32_t choice = load * IDS + i;
            const int32_t expert = local_expert(arguments, (int32_t)((i < 2 ? ids.low : ids.high) >> i % 2 * 32));
            if (choice >= choices || expert == NO_KEY)
                continue;
            count_one(&tile->counts[expert]);
            if (choice < first)
                count_one(&tile->next[expert]);
        }
    }
    team_sync(team);
    FOR_EACH (team, expert, shape->local_experts + 1) {
        uint32_t start = 0;
        for (int earlier = 0; earlier < expert; earlier++)
            start += (tile->counts[earlier] + shape->alignment - 1) & -shape->alignment;
        tile->starts[expert] = start;
        if (expert < (int)shape->local_experts)
            tile->next[expert] += start;
    }
    team_sync(team);
}

/* Gives the user the counts, and marks the rows after each expert's as empty. The teams share the last such run. */
DEVICE void publish_groups(const struct team *team, const struct moe_arguments *arguments, const struct tile *tile)
{
    const uint32_t experts = arguments->shape.local_experts, total = tile->starts[experts];
    int32_t *ids = IN_SLOT(int32_t, arguments, team->rank, by_expert.ids);
    float *weights = IN_SLOT(float, arguments, team->rank, by_expert.weights);
    ROLLED for (uint32_t row = total + team->index * team->threads + team->thread; row < arguments->shape.rows;
                row += team->count * team->threads)
    {
        ids[row] = NO_EXPERT;
        weights[row] = 0;
    }
    ROLLED for (uint32_t expert = team->index * team->warps + team->warp; expert < experts;
                expert += team->count * team->warps)
    {
        const uint32_t end = tile->starts[expert] + tile->counts[expert];
        ROLLED for (uint32_t row = end + team->lane; row < tile->starts[expert + 1]; row += WARP)
        {
            ids[row] = NO_EXPERT;
            weights[row] = 0;
        }
    }
    if (team->index != 0)
        return;
    FOR_EACH (team, expert, experts + 1) {
        IN_SLOT(uint32_t, arguments, team->rank, offsets)[expert] = tile->starts[expert];
        *(expert < (int)experts ? IN_SLOT(uint32_t, arguments, team->rank, counts) + expert
                                : IN_SLOT(uint32_t, arguments, team->rank, total)) =
            expert < (int)experts ? tile->counts[expert] : total;
    }
}

/* Here a choice's key is its local expert, and its id in the tile becomes its row. */
DEVICE void group_tile(const struct team *team, const struct moe_arguments *arguments, struct tile *tile, uint32_t row,
                       uint32_t count)
{
    const struct moe_shape *shape = &arguments->shape;
    const int top_k = (int)shape->top_k, choices = (int)count * top_k, own = team->rank;
    const uint32_t first = row * top_k;
    FOR_EACH (team, i, choices) {
        tile->keys[i] = local_expert(arguments, IN_SLOT(int32_t, arguments, own, by_rank.ids)[first + i]);
        tile->weights[i] = IN_SLOT(float, arguments, own, by_rank.weights)[first + i];
    }
    team_sync(team);
    FOR_EACH (team, expert, shape->local_experts) {
        uint32_t next = tile->next[expert];
        for (int i = 0; i < choices; i++)
            if (tile->keys[i] == expert)
                tile->ids[i] = (int32_t)next++;
        tile->next[expert] = next;
    }
    FOR_EACH_BY_LAST (team, token, (int)count) {
        const bool goes = goes_to(tile, top_k, token, ANY_KEY);
        UNROLLED for (int field = 0; field < MOE_FIELDS; field++) tile->own[field][token] =
            goes ? IN_SLOT(char, arguments, own, by_rank.fields[field]) +
                       (uint64_t)(row + token) * shape->field_bytes[field]
                 : NULL;
    }
    team_sync(team);
    FOR_EACH (team, i, choices) {
        const int32_t expert = tile->keys[i], place = expert == NO_KEY ? 0 : tile->ids[i];
        UNROLLED for (int field = 0; field < MOE_FIELDS; field++) tile->others[field][i] =
            expert == NO_KEY
                ? NULL
                : IN_SLOT(char, arguments, own, by_expert.fields[field]) + (uint64_t)place * shape->field_bytes[field];
        if (expert == NO_KEY)
            continue;
        IN_SLOT(int32_t, arguments, own, places)[first + i] = place;
        IN_SLOT(int32_t, arguments, own, by_expert.ids)
        [place] = arguments->remote.rank * (int32_t)shape->local_experts + expert;
        IN_SLOT(float, arguments, own, by_expert.weights)[place] = tile->weights[i];
    }
    team_sync(team);
    scatter_tile(team, arguments, tile, count);
    team_sync(team);
}

DEVICE void group_rows(const struct team *team, const struct moe_arguments *arguments, struct tile *tile)
{
    const uint32_t rows = arguments->shape.ranks * arguments->shape.max_tokens;
    const uint32_t share = (rows + team->count - 1) / team->count;
    const uint32_t first = team->index * share, end = first + up_to(rows, first, share);
    trace_step(team, TRACE_DRAIN, 0);
    count_choices(team, arguments, tile, first * arguments->shape.top_k);
    publish_groups(team, arguments, tile);
    ROLLED for (uint32_t row = first; row < end; row += arguments->tile)
        group_tile(team, arguments, tile, row, up_to(end, row, arguments->tile));
}

#endif
