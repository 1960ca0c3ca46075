#include "api/call_options.h"

#include <stdio.h>
#include <strings.h>

#include "api/group.h"
#include "base/sized_struct.h"
#include "base/word_list.h"

/* In a set of algorithms, these follow the built-in ids. */
#define LOADED_PLANS (UINT64_C(1) << FIRST_LOADED_ID)
#define NVLS (LOADED_PLANS << 1)

/* ---- Reading ---- */

static tutti_status read_excluded(const char *call, const char *list, uint64_t *excluded)
{
    struct text_span rest = span_trim(span_of(list));
    const bool inverted = !span_length(rest) || *rest.start == '^';
    uint64_t named = 0;
    for (rest.start += span_length(rest) && inverted; span_length(rest);) {
        const struct text_span word = span_take(&rest, ',');
        char name[64];
        snprintf(name, sizeof name, "%.*s", span_length(word), word.start);
        const uint64_t ids = strcasecmp(name, id_name(NVLS_ID)) == 0 ? NVLS : ids_named(name);
        if (!ids)
            return fail(TUTTI_ERROR_ARGUMENT,
                        "%s: there is no built-in algorithm named '%s'; tutti_algorithm_name() lists them", call, name);
        named |= ids;
    }
    *excluded = inverted ? named : ~named;
    return TUTTI_OK;
}

static tutti_status read_options(const char *call, const tutti_call_options *given, struct call_options *read)
{
    tutti_call_options options = TUTTI_CALL_OPTIONS_INIT;
    const tutti_status status = given ? struct_read(call, "options", given, &options) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    if (options.min_blocks < 0 || options.max_blocks < 0 ||
        (options.max_blocks && options.max_blocks < options.min_blocks))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: min_blocks is %d and max_blocks is %d; each must be 0, or in that order",
                    call, options.min_blocks, options.max_blocks);
    if (options.flags & ~(uint64_t)TUTTI_MAY_FALL_BACK)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s: options.flags is %#llx, which needs a later Tutti", call,
                    (unsigned long long)options.flags);
    *read = (struct call_options){.are_set = given != NULL,
                                  .may_fall_back = options.flags & TUTTI_MAY_FALL_BACK,
                                  .min_blocks = (int)least(options.min_blocks, MAX_BLOCKS),
                                  .max_blocks = options.max_blocks ? options.max_blocks : MAX_BLOCKS,
                                  .event = options.launch_event};
    return options.algorithms ? read_excluded(call, options.algorithms, &read->excluded) : TUTTI_OK;
}

tutti_status tutti_comm_set_call_options(tutti_comm *comm, const tutti_call_options *options)
{
    struct call_options read;
    tutti_status status = read_options(__func__, options, &read);
    if (status != TUTTI_OK || (status = comm_enter(comm, __func__)) != TUTTI_OK)
        return group_note(status);
    comm->call_options = read;
    comm_leave(comm);
    return TUTTI_OK;
}

/* ---- Choosing ---- */

static bool is_excluded(const struct choice *choice, uint64_t excluded)
{
    return excluded & (choice->algorithm == &nvls_algorithm ? NVLS
                       : choice->loaded                     ? LOADED_PLANS
                                                            : UINT64_C(1) << choice->id);
}

/* True if it has become the task's: it must be allowed, and beat an earlier one that was `found`. */
static bool try_forcing(tutti_comm *comm, uint64_t excluded, struct constraints constraints, bool found,
                        struct task *task)
{
    struct call call = task->call;
    struct choice choice;
    call.constraints = constraints;
    if (!selector_choose(comm->selector, &call, &choice) || is_excluded(&choice, excluded) ||
        (found && choice.microseconds >= task->choice.microseconds))
        return false;
    task->call.constraints = constraints;
    task->choice = choice;
    return true;
}

/* The selector forces a range of ids, so it is asked for each range of those that are allowed. */
static bool choose_without(tutti_comm *comm, uint64_t excluded, struct task *task)
{
    bool found =
        !(excluded & NVLS) && try_forcing(comm, excluded, (struct constraints){.forces_nvls = true}, false, task);
    for (int first = 0, end = 0; first < FIRST_LOADED_ID; first = ++end) {
        while (end < FIRST_LOADED_ID && !(excluded >> end & 1))
            end++;
        if (end > first)
            found |= try_forcing(comm, excluded, (struct constraints){.forced = {first, end}}, found, task);
    }
    return found;
}

/* A sum keeps the machine's order if the options allow that. */
static bool choose_allowed(tutti_comm *comm, struct task *task)
{
    const uint64_t excluded = comm->call_options.excluded;
    return (collective_reduces(task->call.collective) &&
            choose_without(comm, excluded | ~ids_in_order(&comm->machine), task)) ||
           choose_without(comm, excluded, task);
}

/* A choice has one grid for the looped kernel, and perhaps one for the unrolled. Gives 0 if both are within bounds. */
static int bound_passed(const struct call_options *options, const struct choice *choice)
{
    const int unrolled = choice->unrolled_blocks ? choice->unrolled_blocks : choice->blocks;
    if ((int)greatest(choice->blocks, unrolled) > options->max_blocks)
        return options->max_blocks;
    return (int)least(choice->blocks, unrolled) < options->min_blocks ? options->min_blocks : 0;
}

tutti_status call_options_apply(tutti_comm *comm, const char *name, struct task *task)
{
    const struct call_options *options = &comm->call_options;
    struct call *call = &task->call;
    task->launch_event = options->event;
    if (call_is_messages(call) || !call->bytes)
        return TUTTI_OK;
    bool obeys = !is_excluded(&task->choice, options->excluded) || comm->size == 1 || choose_allowed(comm, task);
    struct call bounded = *call;
    struct choice choice;
    bounded.constraints.blocks = bound_passed(options, &task->choice);
    /* Other blocks must not bring in an algorithm that is excluded. */
    if (options->excluded && obeys && task->choice.algorithm != &nvls_algorithm)
        bounded.constraints.forced = (struct id_range){task->choice.id, task->choice.id + 1};
    if (bounded.constraints.blocks && selector_choose(comm->selector, &bounded, &choice)) {
        *call = bounded;
        task->choice = choice;
        obeys = !is_excluded(&choice, options->excluded) || comm->size == 1;
    }
    if (obeys || options->may_fall_back)
        return TUTTI_OK;
    return fail(TUTTI_ERROR_ARGUMENT, "%s: no algorithm that the call's options allow can serve %zu of %s%s", name,
                call->count, tutti_type_name(call->type),
                comm->machine.one_order && collective_reduces(call->collective) ? " with sums that are reproducible"
                                                                                : "");
}
