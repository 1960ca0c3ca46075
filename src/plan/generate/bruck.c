/* Bruck's algorithms, which treat all ranks alike. */
#include <stdlib.h>

#include "plan/generate/builder.h"

/* ---- The logarithmic all-gather, and its reverse ---- */

/* A step's source or target: a buffer, or a channel to `peer`. */
struct side {
    enum plan_place place;
    int peer;
};

/* Moves the slices from `first` on, in two steps if they wrap. With `added`, those are reduced into them. One step's
 * slices hold different numbers of ranks, so all that a reduce-scatter keeps after stage s count as 2^(s + 1). */
static void move_slices(const struct builder *b, int first, int count, int stage, struct side from,
                        const enum plan_place *added, struct side to)
{
    for (int run; count > 0; first += run, count -= run) {
        first = wrap(first, b->groups);
        run = (int)least(count, b->groups - first);
        plan_add_step(b->plan,
                      (struct plan_step){.count = run, .ranks = added || to.place == PLACE_SCRATCH ? 2 << stage : 0});
        from.place == PLACE_CHANNEL ? receive(b, from.peer, stage) : take(b, from.place, first);
        if (added) {
            plan_holding(b->plan, 1 << stage);
            take(b, *added, first);
            plan_holding(b->plan, 1 << stage);
        }
        if (added && to.place == PLACE_OUTPUT)
            complete(b);
        to.place == PLACE_CHANNEL ? send(b, to.peer, stage)
                                  : store(b, to.place, added && to.place == PLACE_OUTPUT ? 0 : first);
    }
}

static struct side peer_at(const struct builder *b, int distance)
{
    return (struct side){PLACE_CHANNEL, wrap(b->rank + distance, b->groups)};
}

/* Before the stage of distance d, rank r has the slices r to r + d - 1, and it gets the next d from rank r + d. */
static void bruck_in_stages(const struct builder *b)
{
    const struct side input = {PLACE_INPUT, 0}, output = {PLACE_OUTPUT, 0}, scratch = {PLACE_SCRATCH, 0};
    const bool gathers = b->collective == TUTTI_ALL_GATHER;
    const int stages = (int)log2_up(b->groups), rank = b->rank;
    if (gathers || !stages) {
        begin(b, 0, 1);
        take(b, PLACE_INPUT, 0);
        store(b, PLACE_OUTPUT, rank);
    }
    for (int i = 0; i < stages; i++) {
        const int d = 1 << (gathers ? i : stages - 1 - i), count = (int)least(d, b->groups - d);
        const struct side held = gathers ? output : i ? scratch : input;
        if (gathers) {
            move_slices(b, rank, count, i, held, NULL, peer_at(b, -d));
            move_slices(b, rank + d, count, i, peer_at(b, d), NULL, output);
        } else {
            move_slices(b, rank + d, count, i, held, NULL, peer_at(b, d));
            move_slices(b, rank + count, d - count, i, input, NULL, scratch);
            move_slices(b, rank, count, i, peer_at(b, -d), &held.place, d > 1 ? scratch : output);
        }
    }
}

/* ---- All-to-all in two hops. A slice goes the short way around the ranks, by a distance of two digits: first
 * by the high one, and then by the low one. So a rank has about 3 sqrt(n) peers, and not n. A gather or a scatter keeps
 * only the root's slices. ---- */

static bool exchanges(const struct builder *b)
{
    return b->collective != TUTTI_ALL_GATHER && b->collective != TUTTI_REDUCE_SCATTER;
}

static int radix_of(const struct builder *b)
{
    return square_root_up(b->groups / 2 + 1);
}

/* There is a channel for each direction, place and digit. */
static int channel_for(int hop, int radix)
{
    return (hop < 0 ? 2 * radix : 0) + (abs(hop) < radix ? abs(hop) : radix + abs(hop) / radix);
}

enum role { SENDER, FORWARDER, RECEIVER };

static void pass_slice(const struct builder *b, int distance, int radix, enum role role)
{
    const tutti_collective collective = b->collective;
    const int low = distance % radix, high = distance - low;
    const int source = wrap(b->rank - (role == SENDER ? 0 : role == FORWARDER ? high : distance), b->groups);
    const int target = wrap(source + distance, b->groups);
    if ((role == FORWARDER && !(high && low)) || (role == RECEIVER && !distance) ||
        (collective != TUTTI_ALL_TO_ALL && b->root != (collective == TUTTI_GATHER ? target : source)))
        return;
    const int in = role == RECEIVER && low ? low : high, out = role == SENDER && high ? high : low;
    begin(b, 0, 1);
    role == SENDER ? take(b, PLACE_INPUT, input_is_sliced(collective) ? target : 0)
                   : receive(b, peer_at(b, -in).peer, channel_for(in, radix));
    role == RECEIVER || !distance ? store(b, PLACE_OUTPUT, output_is_sliced(collective) ? source : 0)
                                  : send(b, peer_at(b, out).peer, channel_for(out, radix));
}

/* In a turn no two distances share a digit, so no channel carries two slices. It has each distance in both directions,
 * so a slice is sent before it is overwritten, and this works in place. */
static void bruck_in_two_hops(const struct builder *b)
{
    const int radix = radix_of(b);
    for (int turn = 0; turn < radix; turn++) {
        for (enum role role = SENDER; role <= RECEIVER; role++) {
            for (int digit = 0; digit < radix; digit++) {
                const int distance = digit * radix + (digit + turn) % radix;
                if (2 * distance <= b->groups)
                    pass_slice(b, distance, radix, role);
                if (distance && 2 * distance < b->groups)
                    pass_slice(b, -distance, radix, role);
            }
        }
    }
}

static void bruck(const struct builder *b)
{
    (exchanges(b) ? bruck_in_two_hops : bruck_in_stages)(b);
}

/* With a root, a rank is that root; or forwards for it; or moves one slice on one channel, to the root or another. */
static uint64_t bruck_room(const struct builder *b)
{
    const uint64_t radix = radix_of(b), ranks = b->groups;
    if (!exchanges(b))
        return room_for(b, 20 * log2_up(b->groups) + 3);
    if (b->collective == TUTTI_ALL_TO_ALL)
        return room_for(b, 9 * ranks);
    return room_for(b, 3 * ranks) + 2 * radix * room_for(b, 3 * radix) + 8 * radix * room_for(b, 3);
}

static struct outline bruck_outline(const struct builder *b)
{
    if (exchanges(b)) {
        const int radix = radix_of(b), hops = b->collective == TUTTI_ALL_TO_ALL ? 2 * radix : radix + 1;
        return (struct outline){.chunks = 1,
                                .channels = 4 * radix,
                                .depth = radix,
                                .hops = hops,
                                .remote_hops = b->cluster.domains > 1 ? hops : 0,
                                .spreads = true};
    }
    return (struct outline){
        .chunks = 1,
        .scratch = b->collective == TUTTI_REDUCE_SCATTER && b->groups > 2 ? b->groups : 0,
        .channels = log2_up(b->groups),
        .depth = 2,
        .width = b->groups / 2,
        .hops = log2_up(b->groups),
        .remote_hops = b->cluster.domains > 1 ? log2_up(b->groups) : 0,
        .spreads = true,
    };
}

const struct generator_functions bruck_functions = {bruck, bruck_outline, bruck_room};
