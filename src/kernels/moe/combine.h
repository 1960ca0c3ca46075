/* Combine. A rank's header says where its results lie in its slot, and so that they are ready. A source reads its
 * tokens' rows there, and adds them in rank order. A forwarder does that for its source in its own domain, and sends
 * back a row for each token; those come last in the source's sum, in the order of the domains.
 *
 * A team ends with a barrier with the same team of each peer, so when a rank's kernel ends, nobody reads its slot. */
#ifndef TUTTI_KERNELS_MOE_COMBINE_H
#define TUTTI_KERNELS_MOE_COMBINE_H

#include "kernels/moe/links.h"
#include "kernels/moe/rows.h"
#include "kernels/prims/barrier.h"

/* Copies the rows that are in use from the user's memory to where the peers can read them. */
DEVICE void stage_results(const struct team *team, const struct moe_arguments *arguments)
{
    const struct moe_shape *shape = &arguments->shape;
    const uint32_t rows = shape->by_expert ? *IN_SLOT(uint32_t, arguments, team->rank, total) : shape->rows;
    const uint32_t chunks = (shape->result_bytes + COPY_CHUNK - 1) / COPY_CHUNK, warps = team->count * team->warps;
    trace_step(team, TRACE_PUSH, 0);
    ROLLED for (uint32_t row = 0, chunk = team->warp * team->count + team->index;; chunk += warps)
    {
        row += chunk / chunks;
        chunk %= chunks;
        if (row >= rows)
            return;
        if (!shape->by_expert && !IN_SLOT(uint8_t, arguments, team->rank, taken)[row])
            continue;
        const uint64_t at = (uint64_t)row * shape->result_bytes + chunk * COPY_CHUNK;
        const struct span span = {arguments->inputs[MOE_ROW] + at, IN_SLOT(char, arguments, team->rank, results) + at,
                                  up_to(shape->result_bytes, chunk * COPY_CHUNK, COPY_CHUNK), 0};
        copy_to_slot(team, span);
    }
}

/* A graph may have made the dispatch, so only the kernel can know that the numbers of tokens differ. */
DEVICE bool await_results(const struct team *team, const struct moe_arguments *arguments, struct tile *tile)
{
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    if (team->thread == 0) {
        const uint32_t dispatched = *sent_by(team, arguments, link_source(arguments, OWN_TOKENS));
        if (RARELY(dispatched != arguments->tokens))
            return refuse_input(team, call, FAULT_TOKENS, (uint64_t)dispatched << 32 | arguments->tokens);
    }
    FOR_EACH_BY_LAST_WARP (team, peer, team->size) {
        if (peer != team->rank && !await_signature(call, peer, true))
            return false;
        tile->results[peer] =
            arguments->slots[peer] +
            (peer == team->rank ? arguments->results : call_header_at(team->context->heap, peer, call.sequence)->scale);
    }
    return true;
}

/* Puts a leading choice's row and factor at its place in its token's sum. */
DEVICE void aim_term(const struct team *team, const struct moe_arguments *arguments, struct tile *tile,
                     struct tokens tokens, int choice)
{
    const struct moe_shape *shape = &arguments->shape;
    const int top_k = (int)shape->top_k, token = choice / top_k;
    const int32_t key = tile->keys[choice], link = key - MOE_FIRST_LINK_KEY;
    uint32_t row = first_row(arguments, tokens) + token;
    if (shape->by_expert && link < 0)
        row = IN_SLOT(uint32_t, arguments, key, places)[first_row(arguments, tokens) * top_k + choice];
    int place = token * top_k;
    float weight = tile->weights[choice];
    ROLLED for (int i = token * top_k; i < (token + 1) * top_k; i++)
    {
        const bool same = tile->keys[i] == key;
        place += tile->leads[i] && (tile->keys[i] < key || (same && i < choice));
        weight = same && !tile->leads[i] ? weight + tile->weights[i] : weight;
    }
    tile->factors[place] = arguments->weighted && link < 0 ? weight : 1;
    tile->others[MOE_ROW][place] = link < 0
                                       ? tile->results[key] + (uint64_t)row * shape->result_bytes
                                       : arguments->remote.slots + receive_offset(team, arguments, link) +
                                             rows_before(tile, top_k, token, key) * arguments->network.result_bytes;
}

DEVICE void aim_combine(const struct team *team, const struct moe_arguments *arguments, struct tile *tile,
                        struct tokens tokens, int link)
{
    const int top_k = (int)arguments->shape.top_k;
    FOR_EACH (team, choice, tokens.count * top_k)
        if (tile->leads[choice])
            aim_term(team, arguments, tile, tokens, choice);
    FOR_EACH_BY_LAST (team, token, (int)tokens.count) {
        int terms = 0;
        ROLLED for (int i = token * top_k; i < (token + 1) * top_k; i++) terms += tile->leads[i];
        tile->terms[token] = (uint8_t)terms;
        tile->own[MOE_ROW][token] =
            link == OWN_TOKENS ? arguments->output + (uint64_t)(tokens.first + token) * arguments->shape.result_bytes
            : terms            ? arguments->remote.slots + send_offset(team, arguments, link) +
                          rows_before(tile, top_k, token, ANY_KEY) * arguments->network.result_bytes
                    : NULL;
    }
}

/* A forwarder sends its sums, unless a peer may have changed what they were made from. A source asks for the next. */
DEVICE bool post_combine(const struct team *team, const struct moe_arguments *arguments, const struct tile *tile,
                         struct tokens tokens, int link, uint32_t round)
{
    const struct moe_network *network = &arguments->network;
    const bool forwards = link != OWN_TOKENS;
    if (forwards && team->size > 1) {
        if (team->thread >= team->threads - team->size)
            fence(); /* pairs with that in withdraw() */
        if (team_any(team, !check_offers(team, call_of(team, &arguments->signature, team->sequence))))
            return false;
    }
    bool ok = true;
    FOR_EACH (team, out, forwards ? 1 : has_round(team, arguments, link, round + 1) ? network->out_count : 0) {
        const uint32_t rows = forwards ? rows_before(tile, (int)arguments->shape.top_k, tokens.count, ANY_KEY) : 0;
        ok = ok && link_post(team, arguments, forwards ? network->in : network->out, forwards ? link : out, !forwards,
                             round + !forwards, rows * network->result_bytes);
    }
    return !team_any(team, !ok);
}

/* All threads get the same answer. `opens`: it is the team's first tile. */
GENERIC bool combine_tile(const struct team *team, ARITHMETIC arithmetic, const struct moe_arguments *arguments,
                          struct tile *tile, int link, uint32_t round, bool opens)
{
    const struct moe_network *network = &arguments->network;
    const bool forwards = link != OWN_TOKENS;
    const struct tokens tokens =
        tokens_in_round(team, arguments, link_source(arguments, link), total_of(team, arguments, link), round);
    const uint32_t first = tokens.count ? first_row(arguments, tokens) * arguments->shape.top_k : 0;
    trace_step(team, TRACE_WAIT, round);
    read_choices(team, arguments, tile, tokens, IN_SLOT(int32_t, arguments, team->rank, route_ids) + first,
                 IN_SLOT(float, arguments, team->rank, route_weights) + first, forwards);
    bool ok = !opens || await_results(team, arguments, tile);
    FOR_EACH (team, out, forwards ? 1 : network->out_count)
        ok = ok &&
             link_await(team, arguments, forwards ? network->in : network->out, forwards ? link : out, forwards, round);
    if (team_any(team, !ok))
        return false;

    trace_step(team, TRACE_FOLD, round);
    mark_leads(team, tile, tokens.count, (int)arguments->shape.top_k, arguments->shape.by_expert);
    team_sync(team);
    aim_combine(team, arguments, tile, tokens, link);
    team_sync(team);
    sum_tile(team, arithmetic, arguments, tile, tokens.count);
    team_sync(team);
    return !network->keys || post_combine(team, arguments, tile, tokens, link, round);
}

/* In a round a team forwards before it sums its own tokens, and forwarding needs only the peers' round before. */
GENERIC bool combine_tokens(const struct team *team, ARITHMETIC arithmetic, const struct moe_arguments *arguments,
                            struct tile *tile)
{
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    const struct header_extras where = {true, arguments->results, NULL, NULL, false};
    if (team->size > 1 && team->index == 0 && is_signalling_warp(team))
        send_header(team, call, where);
    const int last = arguments->network.in_count - 1;
    bool more = true;
    ROLLED for (uint32_t round = 0; more; round++)
    {
        more = false;
        ROLLED for (int link = last; link >= OWN_TOKENS; link--)
        {
            const struct team fresh = refreshed(team);
            if (has_round(team, arguments, link, round) &&
                !combine_tile(&fresh, arithmetic, arguments, tile, link, round, round == 0 && link == last))
                return false;
            more |= has_round(team, arguments, link, round + 1);
        }
    }
    trace_step(team, TRACE_WAIT, 0);
    return team->size == 1 ||
           (!team_any(team, !pass_barrier(team, &arguments->signature, NULL, tile->round + 1, true)) &&
            check_offers(team, call));
}

#endif
