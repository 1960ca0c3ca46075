/* The calls of tutti.h that name, force, add and explain a communicator's algorithms. */
#include <strings.h>

#include "algo/nvls.h"
#include "algo/request.h"
#include "base/sized_struct.h"

enum { FIRST_VARIANT = 2, FIRST_GENERATOR = FIRST_VARIANT + VARIANT_COUNT };

const char *tutti_algorithm_name(int number)
{
    if (number < 0 || number >= FIRST_GENERATOR + GENERATOR_COUNT)
        return NULL;
    return number < FIRST_VARIANT     ? number ? "mesh" : "auto"
           : number < FIRST_GENERATOR ? variant_name(number - FIRST_VARIANT)
                                      : generator_name(number - FIRST_GENERATOR);
}

/* Of loaded plans with one name, the latest counts. */
static bool find_ways(const struct chooser *chooser, const char *name, struct way_range *ways)
{
    const unsigned built_in = ways_named(name);
    *ways =
        built_in ? (struct way_range){__builtin_ctz(built_in), 32 - __builtin_clz(built_in)} : (struct way_range){0, 0};
    for (int way = FIRST_LOADED_WAY; way < loaded_ways(chooser->loaded_count).first; way++) {
        if (strcasecmp(name, chooser_loaded(chooser, way)->direct.name) == 0)
            *ways = loaded_ways((way - FIRST_LOADED_WAY) / 2);
        else if (strcasecmp(name, chooser_way_name(chooser, way)) == 0)
            *ways = (struct way_range){way, way + 1};
    }
    return ways->end || strcasecmp(name, "auto") == 0 || strcasecmp(name, "nvls") == 0;
}

tutti_status tutti_comm_set_algorithm(tutti_comm *comm, const char *name)
{
    if (!name)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: name is NULL", __func__);
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return status;
    struct way_range ways;
    if (find_ways(&comm->chooser, name, &ways)) {
        comm->chooser.forced = ways;
        comm->chooser.forces_nvls = !ways.end && strcasecmp(name, "nvls") == 0;
        chooser_forget(&comm->chooser);
    } else {
        status = fail(TUTTI_ERROR_ARGUMENT,
                      "%s: there is no algorithm named '%.200s'; tutti_algorithm_name() lists them", __func__, name);
    }
    comm_leave(comm);
    return status;
}

tutti_status tutti_comm_add_plan(tutti_comm *comm, const tutti_plan *plan)
{
    if (!plan)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: plan is NULL", __func__);
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return status;
    int place;
    status = chooser_add_plan(&comm->chooser, plan, true, &place);
    comm_leave(comm);
    return status;
}

static tutti_status check_question(tutti_collective collective, size_t count, tutti_type type,
                                   const tutti_choice *choice)
{
    if (!tutti_collective_name(collective))
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_explain: collective is %d, which is no tutti_collective",
                    (int)collective);
    if (!tutti_type_size(type))
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_explain: type is %d, which is no tutti_type", (int)type);
    if (count > MAX_BUFFER_BYTES / tutti_type_size(type))
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_explain: count is %zu, which is more than any buffer holds", count);
    return struct_check("tutti_explain", "choice", choice);
}

tutti_status tutti_explain(tutti_comm *comm, tutti_collective collective, size_t count, tutti_type type, tutti_op op,
                           int root, tutti_choice *choice)
{
    tutti_status status = check_question(collective, count, type, choice);
    if (status != TUTTI_OK || (status = comm_enter(comm, __func__)) != TUTTI_OK)
        return status;
    root = collective_has_root(collective) ? root : 0;
    if (root < 0 || root >= comm->size) {
        status =
            fail(TUTTI_ERROR_ARGUMENT, "%s: root is %d, but the ranks are 0 to %d", __func__, root, comm->size - 1);
        comm_leave(comm);
        return status;
    }
    uint64_t bytes = collective == TUTTI_BARRIER ? 0 : count * tutti_type_size(type);
    bool as_messages = collective == TUTTI_ALL_TO_ALL_V || collective == TUTTI_SEND || collective == TUTTI_RECV;
    int messages = collective == TUTTI_ALL_TO_ALL_V ? 2 * comm->size : 1;
    const struct domain *domain = &comm->chooser.domain;
    struct schedule schedule =
        as_messages ? cost_of_messages(domain, messages * (int)layout_message(&domain->layout, bytes).lanes,
                                       bytes * divide_up(messages, 2), bytes)
                    : *chooser_pick(&comm->chooser, (struct question){collective, bytes, root});
    if (as_messages)
        schedule.microseconds += cost_of_network(domain, 1, bytes * divide_up(messages, 2));
    tutti_choice own = {.algorithm = chooser_way_name(&comm->chooser, schedule.way),
                        .microseconds = schedule.microseconds,
                        .blocks = schedule.blocks};
    if (!as_messages && schedule.way < FIRST_LOADED_WAY &&
        nvls_takes(&(struct request){comm, collective, .type = type, .op = op, .schedule = schedule}))
        own.algorithm = way_name(NVLS_WAY);
    struct_fill(choice, &own);
    comm_leave(comm);
    return TUTTI_OK;
}
