/* What every launch does first and last, and the signatures that frame every collective. */
#ifndef TUTTI_KERNELS_PRIMS_CALL_H
#define TUTTI_KERNELS_PRIMS_CALL_H

#include "abi/mesh.h"
#include "kernels/prims/moves.h"
#include "kernels/prims/trace.h"

#define NEVER_BEGAN UINT64_MAX /* as a team's `launches` */

/* Like begin_launch(), for a thread that passes no barrier before it shares the answer. */
DEVICE bool read_progress(struct team *team)
{
    const struct progress *progress = &team->context->state->progress[team->block_index];
    team->sequence = progress->sequence;
    team->round = progress->round;
    const uint64_t launches = progress->launches;
    const bool owned = progress->owner == team->context->serial;
    team->launches = owned ? launches : NEVER_BEGAN;
    return !RARELY(!owned);
}

/* False if the communicator has failed or is gone: then nothing may be touched but the user's buffers. The host may
 * disown the state while a replay starts, and still a block's threads must take the same barriers. */
DEVICE bool begin_launch(struct team *team)
{
    const bool disowned = block_any(!read_progress(team));
    team->launches = disowned ? NEVER_BEGAN : team->launches;
    return !RARELY(disowned);
}

/* One block poisons the outputs, once the others have stopped: in place, they could still pass the poison on as data.
 */
DEVICE_COLD bool becomes_poisoner(struct state *state, uint64_t launch, int index, int blocks)
{
    store_release(&state->progress[index].launches, launch); /* pairs with the load below, in another block */
    if (exchange(&state->poisoner, launch) == launch)
        return false;
    uint32_t spins = 0;
    const uint64_t start = wait_clock(state);
    /* The host may disown the state meanwhile, and then the counts mean nothing. */
    for (const struct progress *other = state->progress; other < state->progress + blocks;) {
        if (load_acquire(&other->launches) == launch || peek(&other->owner) == NO_OWNER ||
            wait_clock(state) - start > state->timeout)
            other++;
        else
            pause_between_polls(state, &spins, start);
    }
    ROLLED for (int block = 0; block < MAX_BLOCKS; block++) post(&state->progress[block].owner, NO_OWNER);
    return true;
}

/* Counts the launch, for the blocks that are not in it too. True if this block must poison the outputs. */
DEVICE bool end_launch(const struct team *team, bool ok, uint32_t calls, uint32_t rounds)
{
    struct state *state = team->context->state;
    bool failed = block_any(!ok);
    if (RARELY(failed) && block_any(team->launches == NEVER_BEGAN))
        return team->block_index == 0;
    ROLLED for (int i = team->block_index + team->block_thread * team->blocks; i < team->context->max_blocks;
                i += team->block_threads * team->blocks)
    {
        struct progress *progress = &state->progress[i];
        progress->sequence = team->sequence + calls;
        progress->round = team->round + rounds;
        if (!failed || i != team->block_index)
            post(&progress->launches, team->launches + 1);
    }
    return RARELY(failed) && block_any(team->block_thread == 0 &&
                                       becomes_poisoner(state, team->launches + 1, team->block_index, team->blocks));
}

/* After a call that has succeeded on every thread of the block, and moved no staged rounds. On a GPU it has no jump. */
DEVICE void end_launch_and_exit(const struct team *team)
{
#if ON_GPU
    const int block = team->block_index + team->block_thread * team->blocks;
    struct progress *progress = &team->context->state->progress[block];
    store_word_if(block < team->context->max_blocks, (char *)&progress->sequence, team->sequence + 1);
    store_word_if(block < team->context->max_blocks, (char *)&progress->launches, team->launches + 1);
    end_thread();
#else
    end_launch(team, true, 1, 0);
#endif
}

/* By the block that end_launch() has chosen. `own` is the number of this rank's slice. */
DEVICE void poison_output(const struct team *team, struct poison poison, char *output, int own, uint64_t slice)
{
    const uint64_t before = poison.spares_own ? own * slice : 0, after = poison.spares_own ? before + slice : 0;
    ROLLED for (int part = 0; part < 2; part++)
        fill((char *)((uintptr_t)output + (part ? after : 0)), poison.value, part ? poison.bytes - after : before,
             team->block_thread, team->block_threads);
}

/* Flags come around again, so twice in each period every place for packets gets wiped, a slot in each call. */
DEVICE bool is_scrubbing(uint64_t sequence)
{
    return (sequence & (FLAG_PERIOD / 2 - 1)) < CALL_SLOTS;
}

/* By a warp. This rank has finished the last calls that used these places, and no peer starts the next ones without
 * this call's signature. */
DEVICE_COLD void scrub(char *heap, const struct layout *layout, uint64_t sequence, int lane)
{
    fill(heap + layout_small_slot(layout, sequence + MAX_BATCH), 0, layout->small_slot, lane, WARP);
    if (sequence % CALL_SLOTS < 2)
        fill(heap + layout_packet_half(layout, sequence + 1), 0, layout->packet_half, lane, WARP);
    warp_sync();
}

DEVICE struct call_ref call_of(const struct team *team, const struct signature *signature, uint64_t sequence)
{
    struct call_ref call = {team->context, sequence, signature};
    return call;
}

/* What goes with a signature. */
struct header_extras {
    bool any;
    uint64_t scale;
    const struct offer *send, *recv; /* none if `send` is NULL */
    bool deregistered;               /* they were deregistered since a graph captured them */
};

/* The signalling warp of one of the call's teams tells every rank what it is. That includes its own, whose other teams
 * might judge differently whether an offered buffer was deregistered. */
DEVICE void send_header(const struct team *team, struct call_ref call, struct header_extras with)
{
    const struct signature signature = signature_tagged(*call.signature, call.sequence);
    const bool scrubs = is_scrubbing(call.sequence);
    if (RARELY(scrubs))
        scrub(team->context->heap, &team->context->layout, call.sequence, team->lane);
    FOR_EACH_BY_LAST_WARP (team, peer, team->size) {
        struct call_header *call_header = call_header_at(heap_of(team->context, peer), team->rank, call.sequence);
        if (with.any)
            call_header->scale = with.scale;
        if (with.send) {
            call_header->send = with.send->addresses[peer];
            call_header->recv = with.recv->addresses[peer];
        }
        post(&call_header->signature.count, signature.count);
        if (with.any || RARELY(scrubs)) /* pairs with the load in await_signature() */
            store_release(&call_header->signature.what,
                          signature.what | (with.send && !with.deregistered ? SIGNATURE_MAPPED : 0));
        else
            post(&call_header->signature.what, signature.what);
    }
}

DEVICE void send_plain_header(const struct team *team, struct call_ref call, bool leads)
{
    struct header_extras nothing = {false, 0, NULL, NULL, false};
    if (leads && is_signalling_warp(team) && team->size > 1)
        send_header(team, call, nothing);
}

/* Waits until the peer has begun this call, and checks that it is the same call. If it is not, the wait finds out. */
DEVICE bool await_signature(struct call_ref call, int peer, bool acquire)
{
    const struct signature *slot = signature_from(call, peer);
    struct wait wait = {0, 0};
    while (signature_compare(*call.signature, call.sequence, peek_signature(slot)) != SAME_CALL)
        if (!keep_waiting(call, &wait, peer))
            return false;
    if (acquire || RARELY(is_scrubbing(call.sequence)))
        load_acquire(&slot->what);
    return true;
}

/* No team ends a call without this, so no rank runs ahead, and no block takes another call's data for right. */
DEVICE bool check_signatures(const struct team *team, struct call_ref call)
{
    if (team->size > 1) /* a lone rank has no heap */
        prefetch_polls(signature_from(call, 0), sizeof(struct call_header), team->size, team->rank);
    FOR_EACH_BY_LAST_WARP (team, peer, team->size)
        if (peer != team->rank && !await_signature(call, peer, false))
            return false;
    return true;
}

#endif
