/* The calls of tutti.h that name, force, add and explain a communicator's algorithms. */
#include <strings.h>

#include "algo/algorithm.h"
#include "algo/norm.h"
#include "algo/plan_set.h"
#include "api/norm.h"
#include "base/sized_struct.h"
#include "init/comm.h"

/* Other rows' variants come last, so that a new one changes no number of the mesh or of a plan. */
enum { FIRST_VARIANT = 2, FIRST_GENERATOR = FIRST_VARIANT + MESH_END, FIRST_OTHER = FIRST_GENERATOR + GENERATOR_COUNT };

const char *tutti_algorithm_name(int number)
{
    if (number < 0 || number >= FIRST_VARIANT + FIRST_PLAN_ID + GENERATOR_COUNT)
        return NULL;
    return number < FIRST_VARIANT     ? number ? "mesh" : "auto"
           : number < FIRST_GENERATOR ? id_name(number - FIRST_VARIANT)
           : number < FIRST_OTHER     ? generator_name(number - FIRST_GENERATOR)
                                      : id_name(number - FIRST_OTHER + MESH_END);
}

/* Of loaded plans with one name, the latest counts. */
static struct id_range find_ids(const struct plan_set *plans, const char *name)
{
    const uint64_t built_in = ids_named(name);
    struct id_range ids = {built_in ? __builtin_ctzll(built_in) : 0, built_in ? 64 - __builtin_clzll(built_in) : 0};
    for (int id = FIRST_LOADED_ID; id < plan_set_end(plans); id++) {
        const struct loaded_plan *loaded = plan_set_loaded(plans, id);
        const bool staged = id_is_staged(id);
        if (strcasecmp(name, loaded->direct.name) == 0)
            ids = (struct id_range){id - staged, id - staged + 2};
        else if (strcasecmp(name, loaded->names[staged]) == 0)
            ids = (struct id_range){id, id + 1};
    }
    return ids;
}

tutti_status tutti_comm_set_algorithm(tutti_comm *comm, const char *name)
{
    if (!name)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: name is NULL", __func__);
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return status;
    const struct id_range ids = find_ids(comm->machine.plans, name);
    const bool is_nvls = !ids.end && strcasecmp(name, id_name(NVLS_ID)) == 0;
    if (ids.end || is_nvls || strcasecmp(name, "auto") == 0)
        comm->constraints = (struct constraints){.forced = ids, .forces_nvls = is_nvls};
    else
        status = fail(TUTTI_ERROR_ARGUMENT,
                      "%s: there is no algorithm named '%.200s'; tutti_algorithm_name() lists them", __func__, name);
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
    status = selector_offer_plan(comm->selector, plan);
    comm_leave(comm);
    return status;
}

static tutti_status check_explain(tutti_collective collective, size_t count, tutti_type type,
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
    tutti_status status = check_explain(collective, count, type, choice);
    struct call call = {.collective = collective,
                        .type = type,
                        .op = (unsigned)op < OP_SCALED_SUM ? op : OP_SCALED_SUM,
                        .root = collective_has_root(collective) ? root : 0,
                        .bytes = collective == TUTTI_BARRIER ? 0 : count * tutti_type_size(type)};
    if (status == TUTTI_OK && collective == TUTTI_ALL_REDUCE_RMS_NORM)
        status = norm_shape(__func__, count, (size_t)root, type, &call);
    if (status != TUTTI_OK || (status = comm_enter(comm, __func__)) != TUTTI_OK)
        return status;
    if (call.root < 0 || call.root >= comm->size) {
        status =
            fail(TUTTI_ERROR_ARGUMENT, "%s: root is %d, but the ranks are 0 to %d", __func__, root, comm->size - 1);
        comm_leave(comm);
        return status;
    }
    call.constraints = comm->constraints;
    struct choice best;
    selector_choose(comm->selector, &call, &best);
    if (call_is_messages(&call))
        algorithm_try(&comm->machine, &call, &best);
    if (call_has_norm(&call) && !best.rows)
        best.microseconds += norm_microseconds(&comm->machine.domain, &call);
    const tutti_choice own = {
        .algorithm = choice_name(&best), .microseconds = best.microseconds, .blocks = best.blocks};
    struct_fill(choice, &own);
    comm_leave(comm);
    return TUTTI_OK;
}
