/* Pairwise exchange: all-to-all, gather and scatter, with every slice sent straight to its rank. */
#include "plan/generate/builder.h"

/* Across a network, so many turns' slices are on their way at once. */
static int turns_at_once(const struct builder *b)
{
    return b->cluster.domains > 1 ? 64 : 1;
}

/* In turn t, the ranks whose numbers add up to t exchange. A gather or a scatter keeps only the root's exchanges, on
 * channels that do not depend on the root. */
static void exchange(const struct builder *b, int turn, bool sending)
{
    const tutti_collective collective = b->collective;
    const int peer = wrap(turn - b->rank, b->groups);
    const bool alone = peer == b->rank;
    if ((alone && !sending) ||
        (collective != TUTTI_ALL_TO_ALL && b->root != ((collective == TUTTI_GATHER) == sending ? peer : b->rank)))
        return;
    const int channel = collective == TUTTI_ALL_TO_ALL ? turn : peer == b->root ? b->rank : peer;
    begin(b, 0, 1);
    sending ? take(b, PLACE_INPUT, input_is_sliced(collective) ? peer : 0) : receive(b, peer, channel);
    sending && !alone ? send(b, peer, channel) : store(b, PLACE_OUTPUT, output_is_sliced(collective) ? peer : 0);
}

/* A slice is sent before it is overwritten, so this works in place. */
static void pairwise(const struct builder *b)
{
    for (int first = 0; first < b->groups; first += turns_at_once(b))
        for (int sending = 1; sending >= 0; sending--)
            for (int turn = first; turn < (int)least(first + turns_at_once(b), b->groups); turn++)
                exchange(b, turn, sending);
}

static struct outline pairwise_outline(const struct builder *b)
{
    const bool exchanges = b->collective == TUTTI_ALL_TO_ALL, remote = b->cluster.domains > 1;
    const uint32_t hops = exchanges ? divide_up(b->groups - 1, turns_at_once(b)) : 1;
    return (struct outline){.chunks = 1,
                            .channels = b->groups,
                            .depth = 1,
                            .hops = hops,
                            .remote_hops = remote ? hops : 0,
                            .spreads = true};
}

/* A root is this rank, another of its domain, or any other. */
static uint64_t pairwise_room(const struct builder *b)
{
    if (b->collective == TUTTI_ALL_TO_ALL)
        return room_for(b, 6 * (uint64_t)b->groups);
    return room_for(b, 3 * (uint64_t)b->groups) + least(b->groups, MAX_RANKS) * room_for(b, 3);
}

const struct generator_functions pairwise_functions = {pairwise, pairwise_outline, pairwise_room};
