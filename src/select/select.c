#include "select/select.h"

#include <float.h>

#include "algo/plan_set.h"
#include "select/tuner.h"

static struct id_range only(int id)
{
    return (struct id_range){id, id + 1};
}

bool select_fastest(const struct policy *policy, const struct machine *machine, const struct call *call,
                    struct id_range ids, struct choice *best)
{
    bool found = false;
    for (int id = ids.first; id < ids.end; id++) {
        struct choice candidate;
        if ((policy && policy_objection(policy, machine, call, id)) || algorithm_try_id(machine, call, id, &candidate))
            continue;
        if (!found || candidate.microseconds < best->microseconds)
            *best = candidate;
        found = true;
    }
    return found;
}

/* ---- The mesh and the plans ---- */

/* Times that are nearly equal would swap places from one size to the next. So sizes are ranked in steps of 1/32 to
 * 1/16, each as its largest. */
static double rank_of(const struct machine *machine, struct call call, const struct choice *choice)
{
    const uint64_t bytes = call.bytes;
    struct choice largest;
    call.bytes = round_up(bytes, UINT64_C(1) << (59 - __builtin_clzll(bytes | 16)));
    if (call.bytes == bytes || call.norm.hidden) /* an epilogue needs whole rows */
        return choice->microseconds;
    return algorithm_try_id(machine, &call, choice->id, &largest) ? DBL_MAX : largest.microseconds;
}

/* With a NULL policy, any of the ids will do. */
static bool fastest_among(const struct policy *policy, const struct machine *machine, const struct call *call,
                          uint64_t ids, struct choice *best)
{
    double least_rank = -1;
    for (int id = 0; id < FIRST_LOADED_ID; id++) {
        struct choice candidate;
        if (!(ids >> id & 1) || !select_fastest(policy, machine, call, only(id), &candidate))
            continue;
        const double rank = rank_of(machine, *call, &candidate);
        if (least_rank < 0 || rank < least_rank) {
            *best = candidate;
            least_rank = rank;
        }
    }
    return least_rank >= 0;
}

/* A sum leaves the tree's order only if NCCL_ALGO asks for that, and not because a protocol has no room. */
static bool fastest_built_in(const struct policy *policy, const struct machine *machine, const struct call *call,
                             struct choice *best)
{
    const uint64_t preferred = policy_preferred(policy, machine, call);
    const bool insists = collective_reduces(call->collective) && machine_has_levels(machine) &&
                         policy_algorithms(policy, machine, call) & preferred;
    return fastest_among(policy, machine, call, preferred, best) ||
           (!insists && fastest_among(policy, machine, call, ~preferred, best));
}

static bool ask_files(const struct policy *policy, const struct machine *machine, const struct call *call,
                      struct choice *best)
{
    for (int first = FIRST_LOADED_ID; first < plan_set_end(machine->plans); first += 2) {
        const int preferred = first + !plan_set_loaded(machine->plans, first)->direct.packets;
        if (select_fastest(policy, machine, call, only(preferred), best) ||
            select_fastest(policy, machine, call, (struct id_range){first, first + 2}, best))
            return true;
    }
    return false;
}

static void ask_table(const struct policy *policy, const struct machine *machine, const struct call *call,
                      struct choice *best)
{
    const int id = table_find(&policy->table, call->collective, larger_buffer(machine, call));
    if (id >= 0 && select_fastest(policy, machine, call, only(id), best))
        best->source = BY_TABLE;
}

/* A net plugin may bring a tuner that nobody asked for. So where there is a tree's order or a rail to keep to, each of
 * NCCL's algorithms stands for the fastest that does. */
static void ask_tuner(const struct policy *policy, const struct machine *machine, const struct call *call,
                      struct choice *best)
{
    const uint64_t preferred = policy_preferred(policy, machine, call);
    const bool keeps = machine_has_levels(machine) && preferred != BUILT_IN_IDS && preferred >> best->id & 1;
    float times[FIRST_LOADED_ID];
    int meanings[FIRST_LOADED_ID];
    for (int id = 0; id < FIRST_LOADED_ID; id++) {
        struct choice choice = *best;
        const uint64_t ids =
            keeps && id != best->id ? preferred & (id_is_staged(id) ? STAGED_IDS : ~STAGED_IDS) : UINT64_C(1) << id;
        times[id] = fastest_among(policy, machine, call, ids, &choice) ? (float)choice.microseconds : -1;
        meanings[id] = choice.id;
    }
    struct advice advice = tuner_advise(policy->tuner, call->collective, larger_buffer(machine, call), times, best->id);
    advice.id = meanings[advice.id];
    if (advice.id == best->id && advice.blocks <= 0)
        return;
    struct call advised = *call;
    if (advice.blocks > 0)
        advised.constraints.blocks = least(advice.blocks, MAX_BLOCKS);
    if (select_fastest(policy, machine, &advised, only(advice.id), best))
        best->source = BY_TUNER;
}

/* Where the settings' algorithms cannot serve a call, their protocols may still. */
static bool fall_back(const struct policy *policy, const struct machine *machine, const struct call *call,
                      struct choice *best)
{
    struct policy lenient = *policy;
    lenient.algorithms[call->collective] = BUILT_IN_IDS;
    return fastest_built_in(&lenient, machine, call, best) ||
           fastest_among(NULL, machine, call, policy_preferred(policy, machine, call), best) ||
           fastest_among(NULL, machine, call, BUILT_IN_IDS, best);
}

static bool settings_had_a_say(const struct policy *policy, const struct machine *machine, const struct call *call,
                               const struct choice *best)
{
    return (policy->algorithms[call->collective] & policy->protocols[call->collective]) != BUILT_IN_IDS ||
           (best->algorithm != &mesh_algorithm && policy_objection(policy, machine, call, ONESHOT_STAGED));
}

static bool best_of_ids(const struct policy *policy, const struct machine *machine, const struct call *call,
                        struct choice *best)
{
    const struct id_range forced = call->constraints.forced;
    if (select_fastest(policy, machine, call, forced, best) || select_fastest(NULL, machine, call, forced, best)) {
        best->source = BY_PROGRAM;
        return true;
    }
    bool obeyed = true;
    if (ask_files(policy, machine, call, best)) {
        best->source = BY_FILE;
    } else if ((obeyed = fastest_built_in(policy, machine, call, best))) {
        best->source = settings_had_a_say(policy, machine, call, best) ? BY_SETTINGS : BY_MODEL;
        ask_table(policy, machine, call, best);
        if (policy->tuner)
            ask_tuner(policy, machine, call, best);
    } else if (!fall_back(policy, machine, call, best)) {
        return false;
    }
    best->passed_over = !obeyed || forced.end > forced.first;
    return true;
}

/* ---- NVLS ---- */

/* Why NVLS loses to the best of the others; or NULL, with its choice. It runs a loaded plan that was written for it.
 * Otherwise, unless it is named, it wins the calls that would be staged: packets are quicker for the rest. */
static const char *try_nvls(const struct policy *policy, const struct machine *machine, const struct call *call,
                            const struct choice *rival, struct choice *nvls)
{
    const struct loaded_plan *loaded = rival->loaded && rival->loaded->multicast.step_count ? rival->loaded : NULL;
    *nvls = (struct choice){&nvls_algorithm, loaded, rival->id, rival->source, .passed_over = rival->passed_over};
    nvls->blocks = rival->blocks;
    nvls->microseconds = rival->microseconds;
    const char *obstacle = algorithm_try(machine, call, nvls);
    if (obstacle || loaded || call->constraints.forces_nvls)
        return obstacle;
    if (rival->source > BY_SETTINGS || call->constraints.forced.end)
        return "a plan, a tuner or a table has chosen";
    if (!(policy->nvls_allowed >> call->collective & 1))
        return "NCCL_ALGO leaves it out";
    return !policy->algorithms[call->collective] || id_is_staged(rival->id) ? NULL : "packets are quicker at this size";
}

bool select_algorithm(const struct policy *policy, const struct machine *machine, const struct call *call,
                      struct choice *best)
{
    if (call_is_messages(call)) {
        *best = (struct choice){.algorithm = &p2p_algorithm};
        return true;
    }
    struct choice nvls;
    if (!best_of_ids(policy, machine, call, best))
        return false;
    if (!try_nvls(policy, machine, call, best, &nvls))
        *best = nvls;
    return true;
}

/* ---- The same, in words ---- */

static const char *format_reason(const struct policy *policy, const struct machine *machine, const struct call *call,
                                 const struct choice *best)
{
    static const char *const reasons[] = {
        [BY_MODEL] = "it is predicted to be the fastest",
        [BY_SETTINGS] = "it is predicted to be the fastest of those that the settings allow",
        [BY_TABLE] = "the tuning table has it as the fastest",
        [BY_TUNER] = "the tuner plugin chose it",
        [BY_FILE] = "it is the first loaded plan that asks for this size",
        [BY_PROGRAM] = "the program forced it",
    };
    if (best->passed_over)
        return "nothing that the settings allow can serve the call, so the choice is automatic";
    if (best->source == BY_MODEL && best->algorithm == &mesh_algorithm && !machine->domain.uneven)
        return "the mesh goes first in a uniform domain, and this is predicted to be its fastest form";
    const uint64_t preferred = policy_preferred(policy, machine, call);
    if (best->source == BY_MODEL && preferred != BUILT_IN_IDS && preferred >> best->id & 1)
        return collective_reduces(call->collective)
                   ? "it is predicted to be the fastest of those that add in the fixed order"
                   : "it is predicted to be the fastest of those that keep to their rails";
    return reasons[best->source];
}

int select_explain(const struct policy *policy, const struct machine *machine, const struct call *call,
                   tutti_verdict *verdict, tutti_candidate *candidates)
{
    struct choice best, choice;
    if (call_is_messages(call)) {
        select_algorithm(policy, machine, call, &best);
        algorithm_try(machine, call, &best);
        candidates[0] = (tutti_candidate){choice_name(&best), NULL, best.microseconds, best.blocks};
        verdict->winner = 0;
        verdict->reason = "messages go straight to their peers, as packets if they are small enough";
        return 1;
    }
    const bool found = best_of_ids(policy, machine, call, &best);
    const int ids = plan_set_end(machine->plans);
    verdict->winner = found ? best.id : -1;
    verdict->reason = found ? format_reason(policy, machine, call, &best) : "nothing can serve the call";
    for (int id = 0; id < ids; id++) {
        const char *ruled_out = algorithm_try_id(machine, call, id, &choice);
        if (found && id == best.id)
            choice = best;
        else if (!ruled_out)
            ruled_out = policy_objection(policy, machine, call, id);
        candidates[id] = (tutti_candidate){choice_name(&choice), ruled_out, choice.microseconds, choice.blocks};
    }
    if (!found || machine->nvls == NVLS_OFF)
        return ids;

    /* A loaded plan keeps its name in the switch, so this candidate stands for the built-in programs alone. */
    best.loaded = NULL;
    const char *ruled_out = try_nvls(policy, machine, call, &best, &choice);
    candidates[ids] = (tutti_candidate){id_name(NVLS_ID), ruled_out, ruled_out ? 0 : choice.microseconds,
                                        ruled_out ? 0 : choice.blocks};
    if (!ruled_out) {
        verdict->winner = ids;
        verdict->reason =
            "NCCL_NVLS_ENABLE gives it the sums and copies that would be staged, or that NCCL_ALGO leaves to it";
    }
    return ids + 1;
}
