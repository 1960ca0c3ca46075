#include "plan/compile.h"

#include <stdlib.h>
#include <string.h>

/* Of one channel in one direction. Barriers count as the messages of channel 0. */
struct traffic_count {
    uint16_t messages, peer;
};

/* False if the operand breaks the outline's promises. */
static bool make_term(const struct plan *plan, const struct plan_step *step, uint32_t k, struct traffic_count *counts,
                      struct term *term)
{
    const struct outline *outline = &plan->outline;
    const struct plan_operand operand = plan->operands[step->first + k];
    *term = (struct term){operand.index / (operand.place <= PLACE_OUTPUT ? plan->chunks : outline->blocks), step->part,
                          .place = operand.place, .peer = operand.rank, .is_target = k >= step->sources};
    const bool holds_several = step->sources > 1 || plan->operands[step->first].ranks > 1;
    term->is_partial = term->is_target ? holds_several && !(step->flags & STEP_COMPLETES) : operand.ranks > 1;
    if (operand.place < PLACE_CHANNEL)
        return step->count == 1 || plan->chunks == 1 || (plan->multicast && operand.place == PLACE_SCRATCH);
    if (term->index >= outline->channels || step->count > outline->width)
        return false;
    struct traffic_count *count = &counts[2 * term->index + term->is_target];
    const bool same_peer = !count->messages || count->peer == term->peer;
    count->peer = term->peer;
    term->message = count->messages++;
    return same_peer && count->messages <= outline->depth;
}

/* See average_exponent(). A plain copy leaves its data as it is, however many ranks that holds. */
static void set_halvings(const struct plan *plan, const struct plan_step *step, struct instruction *instruction,
                         struct term *terms)
{
    const struct plan_operand *sources = &plan->operands[step->first];
    uint32_t ranks = step->ranks;
    for (uint32_t k = 0; !step->ranks && k < step->sources; k++)
        ranks += sources[k].ranks;
    for (uint32_t k = 0; k < step->sources; k++) {
        terms[k].halvings = average_exponent(ranks) - average_exponent(sources[k].ranks);
        instruction->halves |= terms[k].halvings > 0;
    }
}

static bool compile_block(const struct plan *plan, const struct plan_block *block, struct instruction *instructions,
                          struct term *terms)
{
    struct traffic_count counts[2 * (MAX_CHANNELS + MAX_RANKS)]; /* see outline_slot_channels() */
    memset(counts, 0, 2 * plan->outline.channels * sizeof *counts);
    uint32_t count = 0;
    for (uint32_t i = 0, joined = 0; i < block->count; i++) {
        const struct plan_step *step = &plan->steps[block->first + i];
        instructions[i] = (struct instruction){count,
                                               step->part,
                                               step->count,
                                               .behind = joined < i ? count - instructions[joined].first : 0,
                                               .sources = step->sources,
                                               .targets = step->targets,
                                               .completes = (step->flags & STEP_COMPLETES) != 0};
        for (; !(step->flags & STEP_DEFERS) && joined <= i; joined++)
            instructions[joined].ahead = i - joined;
        for (uint32_t k = 0; k < step->sources + step->targets; k++, count++) {
            if (k >= MAX_TERMS || !make_term(plan, step, k, counts, &terms[count]))
                return false;
            instructions[i].reads_input |= terms[count].place == PLACE_INPUT;
            instructions[i].writes_output |= terms[count].place == PLACE_OUTPUT;
            instructions[i].uses_switch |= plan->multicast && terms[count].peer == EVERY_RANK;
            /* A step inside the window keeps part 0, which is the longest, so its chunks may be of any parts. */
            if (plan->multicast && terms[count].place <= PLACE_OUTPUT)
                instructions[i].part = terms[count].part = plan->operands[step->first + k].index % plan->chunks;
        }
        set_halvings(plan, step, &instructions[i], &terms[instructions[i].first]);
    }
    instructions[block->count].first = count;
    for (struct term *term = terms; term < terms + count; term++)
        term->messages = term->place >= PLACE_CHANNEL ? counts[2 * term->index + term->is_target].messages : 0;
    return true;
}

tutti_status plan_compile(const struct plan *direct, int rank, struct program *program, void **code)
{
    const struct plan_block *blocks = plan_find_block(direct, rank, 0);
    *program = (struct program){.blocks = direct->outline.blocks, .instructions = 1};
    for (const struct plan_block *block = blocks; block < blocks + program->blocks; block++) {
        uint32_t terms = 0;
        for (uint32_t i = block->first; i < block->first + block->count; i++)
            terms += direct->steps[i].sources + direct->steps[i].targets;
        program->instructions = greatest(program->instructions, block->count + 1);
        program->terms = greatest(program->terms, terms);
    }
    struct instruction *instructions = *code = calloc(1, program_bytes(*program));
    if (!instructions)
        return fail_system("cannot allocate the program of %s", direct->name);
    struct term *terms = (struct term *)(instructions + program->blocks * program->instructions);
    for (uint32_t i = 0; i < program->blocks; i++)
        if (!compile_block(direct, &blocks[i], instructions + i * program->instructions, terms + i * program->terms))
            return fail(TUTTI_ERROR_INTERNAL, "block %u of rank %d in %s does not fit its outline", i, rank,
                        direct->name);
    return TUTTI_OK;
}

static void map_term(const struct rank_map *map, struct instruction *step, struct term *term)
{
    const bool sliced = term->place == PLACE_INPUT ? input_is_sliced(map->collective)
                                                   : term->place == PLACE_OUTPUT && output_is_sliced(map->collective);
    if (sliced && map->ranks)
        term->index = map->ranks[term->index];
    if (term->place != PLACE_CHANNEL)
        return;
    const int rank = map->ranks ? map->ranks[term->peer] : term->peer;
    const int member = map->member(map->context, rank);
    term->is_root = member < 0 && collective_has_root(map->collective) && rank == map->root;
    term->peer = member >= 0 ? member : term->is_root ? 0 : rank;
    if (member < 0) {
        term->place = PLACE_REMOTE;
        term->index -= map->local_channels;
        step->remote_sources |= !term->is_target;
        step->remote_targets |= term->is_target;
    }
}

struct program program_map_ranks(const struct rank_map *map, struct program program, void *code)
{
    struct instruction *instructions = code;
    struct term *terms = (struct term *)(instructions + program.blocks * program.instructions);
    for (uint32_t block = 0; block < program.blocks; block++)
        for (struct instruction *step = instructions + block * program.instructions; step->sources; step++)
            for (int k = 0; k < step->sources + step->targets; k++)
                map_term(map, step, &terms[block * program.terms + step->first + k]);
    program.root = map->root;
    return program;
}
