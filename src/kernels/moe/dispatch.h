/* Dispatch. Token t of rank s has row [s][t] on every rank, so a sender needs no counts and no atomics, and the order
 * never varies. A rank pushes each row once to each rank of its domain that has one of its experts, and once to its
 * forwarder in each such other domain, which does the same there.
 *
 * Nobody writes to a peer's slot before that peer has begun the call, and so has finished with the slot's last
 * contents; and nobody begins a tile once a peer has failed and withdrawn its slot. A team ends with a barrier with the
 * same team of each peer, so when a rank's kernel ends, all has come. */
#ifndef TUTTI_KERNELS_MOE_DISPATCH_H
#define TUTTI_KERNELS_MOE_DISPATCH_H

#include "kernels/moe/links.h"
#include "kernels/moe/rows.h"
#include "kernels/prims/barrier.h"

DEVICE int32_t *ids_in_message(char *message)
{
    return (int32_t *)(message + MOE_MESSAGE_IDS);
}

DEVICE float *weights_in_message(const struct moe_arguments *arguments, char *message)
{
    return (float *)ids_in_message(message) + arguments->tile * arguments->shape.top_k;
}

DEVICE uint32_t offset_in_message(const struct moe_arguments *arguments, uint32_t row, int field)
{
    return arguments->network.header_bytes + row * arguments->network.row_bytes + arguments->network.fields[field];
}

/* `message` is NULL for this rank's own tokens. */
DEVICE void aim_dispatch(const struct team *team, const struct moe_arguments *arguments, struct tile *tile,
                         struct tokens tokens, char *message)
{
    const int top_k = (int)arguments->shape.top_k;
    FOR_EACH (team, i, tokens.count * top_k) {
        const uint32_t token = i / top_k;
        const int32_t key = tile->keys[i], link = key - MOE_FIRST_LINK_KEY;
        const uint32_t row = link >= 0 ? rows_before(tile, top_k, token, key) : first_row(arguments, tokens) + token;
        UNROLLED for (int field = 0; field < MOE_FIELDS; field++) tile->others[field][i] =
            !tile->leads[i] ? NULL
            : link >= 0     ? arguments->remote.slots + send_offset(team, arguments, link) +
                              offset_in_message(arguments, row, field)
                        : IN_SLOT(char, arguments, key, by_rank.fields[field]) +
                              (uint64_t)row * arguments->shape.field_bytes[field];
    }
    FOR_EACH_BY_LAST (team, token, (int)tokens.count) {
        const bool goes = goes_to(tile, top_k, token, ANY_KEY);
        const uint32_t row = message ? rows_before(tile, top_k, token, ANY_KEY) : tokens.first + token;
        UNROLLED for (int field = 0; field < MOE_FIELDS; field++) tile->own[field][token] =
            !goes ? NULL
            : message
                ? message + offset_in_message(arguments, row, field)
                : (char *)((uintptr_t)arguments->inputs[field] + (uint64_t)row * arguments->shape.field_bytes[field]);
    }
}

/* Gives each rank of the domain the choices that are its own, and keeps all of them for the combine. */
DEVICE void publish_choices(const struct team *team, const struct moe_arguments *arguments, const struct tile *tile,
                            struct tokens tokens)
{
    const int top_k = (int)arguments->shape.top_k, choices = (int)tokens.count * top_k;
    const uint32_t row = first_row(arguments, tokens), first = row * top_k;
    FOR_EACH (team, both, choices * team->size) {
        const int member = both / choices, i = both % choices;
        const bool takes = tile->keys[i] == member;
        IN_SLOT(int32_t, arguments, member, by_rank.ids)[first + i] = takes ? tile->ids[i] : NO_EXPERT;
        IN_SLOT(float, arguments, member, by_rank.weights)[first + i] = takes ? tile->weights[i] : 0;
        if (i % top_k == 0)
            IN_SLOT(uint8_t, arguments, member, taken)[row + i / top_k] = goes_to(tile, top_k, i / top_k, member);
        if (member == team->rank) {
            IN_SLOT(int32_t, arguments, member, route_ids)[first + i] = tile->ids[i];
            IN_SLOT(float, arguments, member, route_weights)[first + i] = tile->weights[i];
        }
    }
}

/* Marks the rows past the source's last token as empty. Each team has a share of them, and each warp a rank. */
DEVICE void publish_empty_rows(const struct team *team, const struct moe_arguments *arguments, struct tokens tokens)
{
    const struct moe_shape *shape = &arguments->shape;
    const uint32_t share = (shape->max_tokens - tokens.total + team->count - 1) / team->count;
    const uint32_t first = tokens.total + team->index * share, rows = up_to(shape->max_tokens, first, share);
    const struct moe_layout *layout = &arguments->layout;
    ROLLED for (int i = team->warp; i < (rows ? 3 * team->size : 0); i += team->warps)
    {
        const int array = i % 3;
        const uint64_t offset = array == 0 ? layout->by_rank.ids : array == 1 ? layout->by_rank.weights : layout->taken;
        const uint64_t row_bytes = array < 2 ? shape->top_k * sizeof(int32_t) : 1;
        fill(arguments->slots[i / 3] + offset + (tokens.source * shape->max_tokens + first) * row_bytes,
             array == 0 ? (uint8_t)NO_EXPERT : 0, rows * row_bytes, team->lane, WARP);
    }
}

DEVICE void write_headers(const struct team *team, const struct moe_arguments *arguments, const struct tile *tile,
                          struct tokens tokens)
{
    ROLLED for (int link = team->warp; link < arguments->network.out_count; link += team->warps)
    {
        char *message = arguments->remote.slots + send_offset(team, arguments, link);
        if (team->lane == 0)
            *(uint32_t *)message = tokens.total;
        ROLLED for (uint32_t i = team->lane; i < tokens.count * arguments->shape.top_k; i += WARP)
        {
            ids_in_message(message)[i] = tile->ids[i];
            weights_in_message(arguments, message)[i] = tile->weights[i];
        }
    }
}

/* A source sends its messages, and a forwarder asks for the next. */
DEVICE bool post_dispatch(const struct team *team, const struct moe_arguments *arguments, const struct tile *tile,
                          struct tokens tokens, int link, uint32_t round)
{
    const struct moe_network *network = &arguments->network;
    const bool forwards = link != OWN_TOKENS;
    bool ok = true;
    FOR_EACH (team, out, forwards ? has_round(team, arguments, link, round + 1) : network->out_count) {
        const uint32_t rows = rows_before(tile, (int)arguments->shape.top_k, tokens.count, MOE_FIRST_LINK_KEY + out);
        ok = ok && link_post(team, arguments, forwards ? network->in : network->out, forwards ? link : out, forwards,
                             round + forwards, forwards ? 0 : offset_in_message(arguments, rows, MOE_ROW));
    }
    return !team_any(team, !ok);
}

/* All threads get the same answer. */
DEVICE bool dispatch_tile(const struct team *team, const struct moe_arguments *arguments, struct tile *tile, int link,
                          uint32_t round)
{
    const struct moe_network *network = &arguments->network;
    const bool forwards = link != OWN_TOKENS;
    char *message = forwards ? arguments->remote.slots + receive_offset(team, arguments, link) : NULL;
    trace_step(team, TRACE_WAIT, round);
    if (forwards && team_any(team, team->thread == 0 && !link_await(team, arguments, network->in, link, false, round)))
        return false;
    const struct tokens tokens = tokens_in_round(team, arguments, link_source(arguments, link),
                                                 forwards ? *(const uint32_t *)message : arguments->tokens, round);
    const uint32_t first = tokens.count ? tokens.first * arguments->shape.top_k : 0;
    if (tokens.count)
        read_choices(team, arguments, tile, tokens, forwards ? ids_in_message(message) : arguments->ids + first,
                     forwards             ? weights_in_message(arguments, message)
                     : arguments->weights ? arguments->weights + first
                                          : NULL,
                     forwards);
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    bool ok = (forwards || round > 0 || check_signatures(team, call)) && (team->size == 1 || check_offers(team, call));
    FOR_EACH (team, out, forwards ? 0 : network->out_count)
        ok = ok && link_await(team, arguments, network->out, out, true, round);
    if (team_any(team, !ok))
        return false;

    trace_step(team, TRACE_PUSH, round);
    mark_leads(team, tile, tokens.count, (int)arguments->shape.top_k, false);
    if (round == 0 && team->thread == 0)
        *sent_by(team, arguments, tokens.source) = tokens.total;
    team_sync(team);
    aim_dispatch(team, arguments, tile, tokens, message);
    team_sync(team);
    scatter_tile(team, arguments, tile, tokens.count);
    if (team->index < (int)arguments->strands)
        publish_choices(team, arguments, tile, tokens);
    if (round == 0)
        publish_empty_rows(team, arguments, tokens);
    if (!forwards)
        write_headers(team, arguments, tile, tokens);
    team_sync(team);
    return !network->keys || post_dispatch(team, arguments, tile, tokens, link, round);
}

/* In a round a team sends before it receives, and what it sends needs only the peers' round before. */
DEVICE bool dispatch_tokens(const struct team *team, const struct moe_arguments *arguments, struct tile *tile)
{
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    send_plain_header(team, call, team->index == 0);
    bool more = true;
    ROLLED for (uint32_t round = 0; more; round++)
    {
        more = false;
        ROLLED for (int link = OWN_TOKENS; link < arguments->network.in_count; link++)
        {
            const struct team fresh = refreshed(team);
            if (has_round(team, arguments, link, round) && !dispatch_tile(&fresh, arguments, tile, link, round))
                return false;
            more |= has_round(team, arguments, link, round + 1);
        }
    }
    trace_step(team, TRACE_WAIT, 0);
    return team->size == 1 || pass_barrier(team, &arguments->signature, NULL, tile->round + 1, false);
}

#endif
