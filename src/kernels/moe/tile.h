/* A tile: the tokens that a team routes at a time. A token has its own row, and for each choice of an expert at most
 * one other row. The threads take a choice each to work out those addresses, and then the warps move the rows. */
#ifndef TUTTI_KERNELS_MOE_TILE_H
#define TUTTI_KERNELS_MOE_TILE_H

#include "abi/moe.h"
#include "kernels/prims/moves.h"

enum { NO_EXPERT = -1, NO_KEY = -1, ANY_KEY = -2 };

/* Shared by a team. Choice k of the tile's token t is number t * top_k + k. */
struct tile {
    int32_t ids[MOE_TILE_CHOICES];
    float weights[MOE_TILE_CHOICES];
    int32_t keys[MOE_TILE_CHOICES]; /* where the choice goes */
    bool leads[MOE_TILE_CHOICES];   /* it is the one that moves a row, of its token's choices with that key */
    char *own[MOE_FIELDS][MOE_TILE_TOKENS], *others[MOE_FIELDS][MOE_TILE_CHOICES]; /* NULL for no row */
    uint64_t round;      /* as in struct team. Here it takes no registers from the moves */
    uint64_t bad_choice; /* not 0: a token's number, above an id that is no expert's */
    union {
        struct { /* a combine's. A token's other rows are the first `terms` of its choices' places */
            float factors[MOE_TILE_CHOICES];
            uint8_t terms[MOE_TILE_TOKENS];
            char *results[MAX_RANKS];
        };
        struct { /* for grouping, by local expert */
            uint32_t counts[MOE_MAX_GROUPS], starts[MOE_MAX_GROUPS + 1], next[MOE_MAX_GROUPS];
        };
    };
};

/* A tile's place among the tokens of one rank. */
struct tokens {
    uint32_t source;
    uint32_t total; /* that the source has */
    uint32_t first, count;
};

#define IN_SLOT(type, arguments, member, array) ((type *)((arguments)->slots[member] + (arguments)->layout.array))

DEVICE uint32_t first_token(const struct team *team, const struct moe_arguments *arguments, uint32_t round)
{
    return (round * arguments->strands + team->index % arguments->strands) * arguments->tile;
}

DEVICE struct tokens tokens_in_round(const struct team *team, const struct moe_arguments *arguments, uint32_t source,
                                     uint32_t total, uint32_t round)
{
    const uint32_t first = first_token(team, arguments, round);
    const struct tokens tokens = {source, total, first, up_to(total, first, arguments->tile)};
    return tokens;
}

/* Of the tile's first token, in the arrays by rank. */
DEVICE uint32_t first_row(const struct moe_arguments *arguments, struct tokens tokens)
{
    return tokens.source * arguments->shape.max_tokens + tokens.first;
}

DEVICE uint32_t *sent_by(const struct team *team, const struct moe_arguments *arguments, uint32_t source)
{
    return IN_SLOT(uint32_t, arguments, team->rank, sent) + source * MAX_BLOCKS + team->index;
}

/* A forwarder leaves out the choices of other domains. An id that is no expert's is noted, and then skipped. */
DEVICE void read_choices(const struct team *team, const struct moe_arguments *arguments, struct tile *tile,
                         struct tokens tokens, const int32_t *ids, const float *weights, bool forwards)
{
    const struct moe_shape *shape = &arguments->shape;
    FOR_EACH (team, i, tokens.count * shape->top_k) {
        const int32_t id = ids[i];
        const float weight = weights ? weights[i] : 1;
        const uint32_t rank = (uint32_t)id / shape->local_experts;
        const bool valid = rank < shape->ranks;
        if (RARELY(!valid && id != NO_EXPERT))
            tile->bad_choice = (uint64_t)(tokens.first + i / shape->top_k) << 32 | (uint32_t)id;
        const int32_t key = !valid ? NO_KEY : arguments->network.keys ? arguments->network.keys[rank] : (int32_t)rank;
        tile->ids[i] = valid ? id : NO_EXPERT;
        tile->weights[i] = weight;
        tile->keys[i] = forwards && key >= MOE_FIRST_LINK_KEY ? NO_KEY : key;
    }
}

/* Between two barriers. `separate`: each choice in this domain has a row of its own. */
DEVICE void mark_leads(const struct team *team, struct tile *tile, uint32_t count, int top_k, bool separate)
{
    FOR_EACH (team, i, count * top_k) {
        const int32_t key = tile->keys[i];
        bool repeats = false;
        ROLLED for (int earlier = i - i % top_k; earlier < i; earlier++) repeats |= tile->keys[earlier] == key;
        tile->leads[i] = key != NO_KEY && (!repeats || (separate && key < MOE_FIRST_LINK_KEY));
    }
}

DEVICE bool goes_to(const struct tile *tile, int top_k, uint32_t token, int32_t key)
{
    bool goes = false;
    ROLLED for (uint32_t i = token * top_k; i < (token + 1) * top_k; i++) goes |=
        key == ANY_KEY ? tile->keys[i] != NO_KEY : tile->keys[i] == key;
    return goes;
}

/* A message has rows only for the tokens that go its way. */
DEVICE uint32_t rows_before(const struct tile *tile, int top_k, uint32_t token, int32_t key)
{
    uint32_t rows = 0;
    ROLLED for (uint32_t earlier = 0; earlier < token; earlier++) rows += goes_to(tile, top_k, earlier, key);
    return rows;
}

#endif
