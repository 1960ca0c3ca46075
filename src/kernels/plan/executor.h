/* The plan executor. A team runs one block of the plan on its own piece of every chunk, with the same team of each
 * peer; then it runs the block again on its next piece. Teams never wait for each other, so while one waits for a peer
 * the others keep the links busy, and a plan runs on any grid that has a team for each of its blocks. Such a set
 * of teams is an instance of the plan.
 *
 * Staged, a step waits for its messages and for room, moves its data, and signals, or lets a later step do that under
 * the same fence. As packets, there is one round, every message has a slot to itself, and the data is its own signal;
 * but what goes to or comes from another domain is always raw, with a signal. In a multicast plan a step only moves its
 * data, or is a barrier. */
#ifndef TUTTI_KERNELS_PLAN_EXECUTOR_H
#define TUTTI_KERNELS_PLAN_EXECUTOR_H

#include "abi/plan.h"
#include "kernels/plan/channel.h"
#include "kernels/plan/moves.h"
#include "kernels/plan/multicast.h"
#include "kernels/prims/open_call.h"

enum { CACHED_STEPS = 64, CACHED_OPERANDS = 256 };
static_assert((int)CACHED_OPERANDS >= (int)MAX_TERMS && (int)CACHED_STEPS >= (int)MAX_JOINED_STEPS,
              "steps that signal together must fit the cache");

/* Where a team stands. */
struct step_position {
    uint32_t round, step, term;
};

/* Shared by a team: the next steps, with their addresses worked out, so that a step costs no trip to memory. */
struct step_cache {
    struct instruction steps[CACHED_STEPS];
    struct operand operands[CACHED_OPERANDS];
    uint64_t scale;
    struct step_position at; /* of the first step. Here it takes no registers from the moves */
};

DEVICE uint64_t offset_in_chunk(const struct team *team, const struct plan_arguments *arguments, uint32_t round)
{
    const uint32_t instance =
        arguments->program.blocks > 1 ? team->index / arguments->program.blocks : (uint32_t)team->index;
    return ((uint64_t)round * arguments->instances + instance) * arguments->piece;
}

DEVICE struct operand resolve_term(const struct team *team, const struct plan_arguments *arguments, struct term term,
                                   uint32_t round, int switch_type)
{
    const struct layout *layout = &team->context->layout;
    const uint32_t staging = layout_staging_half(layout, team->round);
    struct operand operand = {NULL, round * term.messages + term.message, term.halvings, 0, 0, 0, 0, 0, 0};
    operand.is_wide = term.is_partial & arguments->widens;
    operand.channel = team->index * arguments->channels + term.index;
    operand.peer = term.is_root ? arguments->program.root : term.peer;
    operand.place = term.place;
    operand.is_target = term.is_target;
    if (term.place <= PLACE_OUTPUT) {
        operand.address = (char *)((uintptr_t)(term.place == PLACE_INPUT ? arguments->send : arguments->recv) +
                                   term.index * arguments->slice + term.part * arguments->chunk +
                                   offset_in_chunk(team, arguments, round));
    } else if (term.place == PLACE_SCRATCH) {
        char *scratch = switch_type == NO_MULTICAST ? team->context->heap + staging + arguments->scratch_offset
                        : term.peer == EVERY_RANK   ? arguments->window
                                                    : arguments->multicast.routes[term.peer].data;
        operand.address = scratch + (team->index * arguments->scratch + term.index) * arguments->piece;
    } else if (switch_type == NO_MULTICAST) {
        const uint32_t region = arguments->packets ? layout_packet_half(layout, team->sequence) : staging;
        const uint32_t slot = arguments->packets ? operand.message : operand.message % CHANNEL_SLOTS;
        const struct remote *remote = &arguments->remote;
        char *slots = term.place == PLACE_REMOTE
                          ? remote->slots + (term.is_target ? remote_send_slots(&remote->layout)
                                                            : remote_receive_slots(&remote->layout, team->sequence))
                          : (term.is_target ? heap_of(team->context, term.peer) : team->context->heap) + region;
        operand.address = slots + (operand.channel * arguments->slots + slot) * arguments->slot_bytes;
        /* An instance may have no piece in the last round. A credit that nobody awaits could land in a later call. */
        const uint32_t rounds =
            arguments->rounds - (offset_in_chunk(team, arguments, arguments->rounds - 1) >= arguments->chunk);
        operand.is_reused = !arguments->packets && (uint32_t)operand.message + CHANNEL_SLOTS < rounds * term.messages;
    }
    return operand;
}

/* A block's unused terms are zeros, which give a harmless operand. */
DEVICE void fill_cache(const struct team *team, const struct plan_arguments *arguments, struct step_cache *cache,
                       struct step_position at, int switch_type)
{
    const struct program *program = &arguments->program;
    const uint32_t block = program->blocks > 1 ? team->index % program->blocks : 0;
    const struct instruction *instructions = (const struct instruction *)(team->context->heap + program->offset);
    const struct term *terms = (const struct term *)(instructions + program->blocks * program->instructions);
    if (team->thread == 0)
        cache->at = at;
    FOR_EACH (team, i, least(program->terms - at.term, CACHED_OPERANDS))
        cache->operands[i] =
            resolve_term(team, arguments, terms[block * program->terms + at.term + i], at.round, switch_type);
    ROLLED for (uint32_t i = team->threads - 1 - team->thread; i < CACHED_STEPS && at.step + i < program->instructions;
                i += team->threads) cache->steps[i] = instructions[block * program->instructions + at.step + i];
}

/* An integer average is a sum until its last step. */
DEVICE int op_of(const struct plan_arguments *arguments, const struct instruction *step, int switch_type)
{
    if (switch_type != NO_MULTICAST)
        return step->sources == 1 ? (int)OP_COPY : (int)TUTTI_SUM;
    if (arguments->op == OP_SCALED_SUM && step->reads_input)
        return OP_SCALED_SUM;
    if (arguments->op == OP_FLOAT_AVG && step->halves)
        return step->completes ? OP_FLOAT_AVG : OP_PARTIAL_AVG;
    if (step->sources == 1)
        return OP_COPY;
    return arguments->op == OP_SCALED_SUM || (arguments->op == TUTTI_AVG && !step->completes) ? TUTTI_SUM
                                                                                              : arguments->op;
}

/* Nothing leaves the domain before the domain's signatures are checked. */
DEVICE bool await_step(const struct team *team, const struct plan_arguments *arguments, struct move move, bool checks)
{
    bool ok = !checks || check_signatures(team, call_of(team, &arguments->signature, team->sequence));
    FOR_EACH (team, i, move.sources + move.targets)
        ok = ok && channel_await(team, arguments, &move.operands[i]);
    return !team_any(team, !ok);
}

/* Steps between two barriers are independent. So no warp waits for another, and each step starts on another warp. */
GENERIC bool run_multicast_step(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                                struct move move, uint32_t number)
{
    if (move.operands->place == PLACE_SIGNAL) {
        trace_step(team, TRACE_WAIT, number);
        return multicast_barrier(team, arguments, move.operands->message);
    }
    struct team rotated = *team;
    rotated.warp = (int)((team->warp + number) % team->warps);
    trace_step(team, TRACE_MOVE, number);
    move_raw(&rotated, arithmetic, arguments, move, NULL);
    return true;
}

/* The first warp waits and the last one signals, so that a signal's fence overlaps the next step's wait. */
GENERIC bool run_step(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                      const struct step_cache *cache, const struct instruction *step, int switch_type)
{
    const struct step_position at = cache->at;
    const uint64_t start = step->part * arguments->chunk, offset = offset_in_chunk(team, arguments, at.round);
    const struct move move = {
        &cache->operands[step->first - at.term],
        step->sources,
        step->targets,
        up_to(least(start + arguments->chunk, arguments->slice), start + offset, arguments->piece),
        step->count,
        op_of(arguments, step, switch_type),
        switch_type,
        switch_type != NO_MULTICAST && step->uses_switch,
        switch_type != NO_MULTICAST && !step->reads_input && !step->writes_output};
    const uint32_t number = at.step + (uint32_t)(step - cache->steps);
    if (switch_type != NO_MULTICAST)
        return run_multicast_step(team, arithmetic, arguments, move, number);
    if (!arguments->packets || step->remote_sources || step->remote_targets) {
        trace_step(team, TRACE_WAIT, number);
        if (!await_step(team, arguments, move, step->remote_targets && at.round == 0))
            return false;
    }
    trace_step(team, TRACE_MOVE, number);
    if (arguments->packets) {
        if (team_any(team, !move_packed(team, arithmetic, arguments, move, &cache->scale)))
            return false;
    } else {
        move_raw(team, arithmetic, arguments, move, &cache->scale);
        team_sync(team);
    }
    if (arguments->packets ? !step->remote_targets : step->ahead)
        return true;

    /* A signal that cannot be posted has failed the communicator, which remote_end() finds. An earlier step's size is
     * not known here, so its whole piece goes. */
    const uint32_t bytes = move.bytes ? (step->count - 1) * arguments->piece + move.bytes : 0;
    const int behind = arguments->packets ? 0 : step->behind;
    ROLLED for (int i = team->threads - 1 - team->thread - behind; i < step->sources + step->targets;
                i += team->threads)
        channel_signal(team, arguments, &move.operands[i], i < 0 ? arguments->piece : bytes);
    if (step->remote_targets || (behind && arguments->remote.words))
        assist_proxy(team->context->state);
    return true;
}

/* With all that signal together with it. */
DEVICE bool is_cached(const struct step_cache *cache, const struct instruction *step)
{
    if (step == cache->steps + CACHED_STEPS || !step->sources || step - cache->steps + step->ahead >= CACHED_STEPS)
        return false;
    step += step->ahead;
    return step->first + step->sources + step->targets <= cache->at.term + CACHED_OPERANDS;
}

GENERIC bool run_rounds(const struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments,
                        struct step_cache *cache, int switch_type)
{
    if (RARELY(arguments->op == OP_SCALED_SUM) && team->thread == 0)
        cache->scale = arguments->scale_is_address ? read_scale((const char *)arguments->scale, arguments->type)
                                                   : arguments->scale;
    for (struct step_position at = {0, 0, 0}; offset_in_chunk(team, arguments, at.round) < arguments->chunk;) {
        const struct team before = refreshed(team);
        fill_cache(&before, arguments, cache, at, switch_type);
        team_sync(team);
        const struct instruction *step = cache->steps;
        for (; is_cached(cache, step); step++) {
            const struct team fresh = refreshed(team);
            if (!run_step(&fresh, arithmetic, arguments, cache, step, switch_type))
                return false;
        }
        at = cache->at;
        if (step < cache->steps + CACHED_STEPS && !step->sources) {
            at.round++;
            at.step = at.term = 0;
        } else {
            at.step += (uint32_t)(step - cache->steps);
            at.term = step[-1].first + step[-1].sources + step[-1].targets;
        }
        team_sync(team);
    }
    return true;
}

GENERIC void run_plan(struct team *team, ARITHMETIC arithmetic, const struct plan_arguments *arguments)
{
    BLOCK_SHARED struct step_cache caches[ON_GPU ? MAX_BLOCK_TEAMS : 1];
    struct step_cache *cache = &caches[ON_GPU ? (unsigned)team->block_thread / TEAM_THREADS : 0];
    const int switch_type = team->form & FORM_MULTICAST ? switch_type_of(arithmetic, arguments) : (int)NO_MULTICAST;
    if (!ON_GPU) /* for the compiler's analysis, which cannot see that every block has a step */
        cache->steps[0].sources = 0;
    bool ok = begin_launch(team);
    const struct call_ref call = call_of(team, &arguments->signature, team->sequence);
    const bool has_remote = switch_type == NO_MULTICAST && ok && arguments->remote.words;
    if (has_remote)
        remote_begin(team, &arguments->remote, call, true);
    if (ok) {
        send_plain_header(team, call, team->index == 0);
        trace_call(team, call);
    }
    const bool has_domain_barrier = switch_type == NO_MULTICAST && arguments->domain_barrier.stages && team->index == 0;
    const bool idle = (uint32_t)team->index >= arguments->instances * arguments->program.blocks;
    ok = ok && (!has_domain_barrier || enter_domain_barrier(team, arguments, call)) &&
         (idle || run_rounds(team, arithmetic, arguments, cache, switch_type)) && check_signatures(team, call) &&
         (!has_domain_barrier || team->thread != 0 || leave_domain_barrier(team, arguments, call));
    if (has_remote)
        ok = remote_end(team, &arguments->remote, call, ok, 1);
    if (end_launch(team, ok, 1, arguments->messages | 1)) /* an odd count swaps the staging halves */
        poison_output(team, arguments->poison, arguments->recv, arguments->remote.rank, arguments->slice);
    trace_end(team, ok);
}

#endif
