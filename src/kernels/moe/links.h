/* The links between a source and its forwarders in other domains. A dispatch sends out along them, and a combine back.
 *
 * Each team has a slot of the remote port at each end of each link, and sends a message for each of its tiles. There is
 * always a first, even with no tokens, so that every domain hears from every other (kernels/prims/remote.h). A later
 * message waits for the credit for the one before, which so frees the slots at both ends. */
#ifndef TUTTI_KERNELS_MOE_LINKS_H
#define TUTTI_KERNELS_MOE_LINKS_H

#include "kernels/moe/tile.h"
#include "kernels/prims/remote.h"

/* In place of a link in: the tokens are this rank's own. */
enum { OWN_TOKENS = -1 };

DEVICE uint32_t link_channel(const struct team *team, int link)
{
    return link * team->count + team->index;
}

DEVICE uint32_t send_offset(const struct team *team, const struct moe_arguments *arguments, int link)
{
    return remote_send_slots(&arguments->remote.layout) + link_channel(team, link) * arguments->network.slot_bytes;
}

DEVICE uint32_t receive_offset(const struct team *team, const struct moe_arguments *arguments, int link)
{
    return remote_receive_slots(&arguments->remote.layout, team->sequence) +
           link_channel(team, link) * arguments->network.slot_bytes;
}

DEVICE uint64_t *link_word(const struct team *team, const struct moe_arguments *arguments, int link, bool credit)
{
    struct remote_words *words = arguments->remote.words;
    return &(credit ? words->credits : words->messages)[team->sequence % 2][link_channel(team, link)];
}

/* For the message of that round; or the credit that lets it be sent, which in round 0 it needs none of. */
DEVICE bool link_await(const struct team *team, const struct moe_arguments *arguments, const struct moe_link *links,
                       int link, bool credit, uint32_t round)
{
    return (credit && round == 0) ||
           remote_await(&arguments->remote, call_of(team, &arguments->signature, team->sequence), links[link].rank,
                        link_word(team, arguments, link, credit), token_for(arguments->stamp, team->sequence) + round);
}

/* Its counterpart, after a barrier. */
DEVICE bool link_post(const struct team *team, const struct moe_arguments *arguments, const struct moe_link *links,
                      int link, bool credit, uint32_t round, uint32_t bytes)
{
    const struct moe_link to = links[link];
    const struct transfer transfer = {
        receive_offset(team, arguments, to.index), send_offset(team, arguments, link), bytes,
        remote_offset(arguments->remote.words, link_word(team, arguments, to.index, credit)),
        token_for(arguments->stamp, team->sequence) + round};
    const bool ok = remote_post(&arguments->remote, call_of(team, &arguments->signature, team->sequence), to.rank,
                                credit ? VERB_CREDIT : VERB_TRANSFER, transfer);
    assist_proxy(team->context->state);
    return ok;
}

DEVICE uint32_t link_source(const struct moe_arguments *arguments, int link)
{
    return link == OWN_TOKENS ? (uint32_t)arguments->remote.rank : arguments->network.in[link].rank;
}

/* A forwarder knows it once it has had the dispatch's first message. */
DEVICE uint32_t total_of(const struct team *team, const struct moe_arguments *arguments, int link)
{
    return link == OWN_TOKENS ? arguments->tokens : *sent_by(team, arguments, link_source(arguments, link));
}

DEVICE bool has_round(const struct team *team, const struct moe_arguments *arguments, int link, uint32_t round)
{
    return round == 0 || first_token(team, arguments, round) < total_of(team, arguments, link);
}

#endif
