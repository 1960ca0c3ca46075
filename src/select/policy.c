#include "select/policy.h"

#include <assert.h>
#include <stdlib.h>

#include "algo/algorithm.h"
#include "algo/plan_set.h"
#include "base/settings.h"
#include "base/word_list.h"

/* Up to here a slot for every peer is still large enough. The model does not know what forwarding costs a network. */
enum { FEW_RANKS = 128 };

/* ---- Reading ---- */

/* The words of NCCL_ALGO are the ids' names, then their families', and then these others of NCCL, RCCL and MSCCL. */
enum { WORD_PAT, WORD_NVLS, WORD_MSCCL, OTHER_WORDS = 4 };
static const char *const other_words[OTHER_WORDS] = {"PAT", "NVLS", "MSCCL",
                                                     "NVLSTree, CollNet, CollNetDirect, CollNetChain"};
static_assert(2 * FIRST_PLAN_ID + 3 * GENERATOR_COUNT + OTHER_WORDS <= MAX_LIST_WORDS,
              "NCCL_ALGO has a bit for each word: up to two for a variant, and three for a built-in plan");

static uint64_t ids_of_word(const char *word, tutti_collective collective)
{
    if (word != other_words[WORD_PAT])
        return ids_named(word);
    return collective == TUTTI_ALL_GATHER || collective == TUTTI_REDUCE_SCATTER ? ids_of(GENERATOR_BRUCK) : 0;
}

static tutti_status read_algorithms(struct policy *policy, struct machine *machine)
{
    const char *words[MAX_LIST_WORDS];
    int own = FIRST_LOADED_ID;
    for (int id = 0; id < FIRST_LOADED_ID; id++) {
        words[id] = id_name(id);
        if (id == __builtin_ctzll(ids_named(id_family(id))))
            words[own++] = id_family(id);
    }
    memcpy(words + own, other_words, sizeof other_words);
    const int count = own + OTHER_WORDS;
    uint64_t allowed[COLLECTIVE_COUNT];
    tutti_status status = setting_choices(SETTING_ALGO, words, count, allowed);
    for (int collective = 0; status == TUTTI_OK && collective < COLLECTIVE_COUNT; collective++) {
        /* After a ^, the words that were written are those that are missing. */
        const bool inverted = __builtin_popcountll(allowed[collective]) > count / 2;
        uint64_t named = 0;
        for (int i = 0; i < count; i++)
            if ((allowed[collective] >> i & 1) != inverted)
                named |= ids_of_word(words[i], collective);
        policy->nvls_allowed |= (allowed[collective] >> (own + WORD_NVLS) & 1) << collective;
        policy->plans_allowed |= (allowed[collective] >> (own + WORD_MSCCL) & 1) << collective;
        policy->algorithms[collective] = inverted ? BUILT_IN_IDS & ~named : named;
    }

    /* Inference servers set allreduce:tree to get sums that do not depend on the size. */
    if (status == TUTTI_OK && __builtin_popcountll(allowed[TUTTI_ALL_REDUCE]) == 1 &&
        policy->algorithms[TUTTI_ALL_REDUCE] == ids_of(GENERATOR_TREE) &&
        setting_names_collective(SETTING_ALGO, TUTTI_ALL_REDUCE)) {
        policy->algorithms[TUTTI_ALL_REDUCE] = BUILT_IN_IDS;
        machine->one_order = true;
    }
    policy->algorithms[TUTTI_BARRIER] |= policy->algorithms[TUTTI_BARRIER] & MESH_IDS ? 0 : MESH_IDS;
    policy->algorithms[TUTTI_BARRIER] |= ids_of(GENERATOR_RAIL_TREE);
    return status;
}

static tutti_status read_protocols(struct policy *policy)
{
    static const char *const words[] = {"Simple", "LL", "LL128"};
    uint64_t allowed[COLLECTIVE_COUNT];
    tutti_status status = setting_choices(SETTING_PROTO, words, sizeof words / sizeof *words, allowed);
    for (int collective = 0; status == TUTTI_OK && collective < COLLECTIVE_COUNT; collective++)
        policy->protocols[collective] =
            (allowed[collective] & 1 ? STAGED_IDS : 0) | (allowed[collective] > 1 ? BUILT_IN_IDS & ~STAGED_IDS : 0);
    return status;
}

static enum nvls_wish read_nvls(void)
{
    if (setting_integer(SETTING_NVLS_ENABLE) != 1)
        return NVLS_OFF;
#ifdef TUTTI_NVLS_EMULATION
    if (getenv("TUTTI_TEST_NVLS"))
        return NVLS_EMULATED;
#endif
    return NVLS_ON;
}

tutti_status policy_read(struct policy *policy, struct machine *machine)
{
    const int64_t threshold = setting_integer(SETTING_MSCCLPP_THRESHOLD);
    policy->mesh_limit = threshold < 0 ? UINT64_MAX : (uint64_t)threshold;
    policy->mesh_is_off = !setting_integer(SETTING_MSCCLPP_ENABLE);
    policy->plans_first = setting_integer(SETTING_MSCCL_FORCE);
    policy->cross_rails = (int)setting_integer(SETTING_CROSS_NIC);
    machine->one_order = setting_integer(SETTING_REPRODUCIBLE);
    machine->nvls = read_nvls();
    const tutti_status status = read_algorithms(policy, machine);
    return status == TUTTI_OK ? read_protocols(policy) : status;
}

/* ---- Preferences and objections ---- */

/* Over sockets a rail means little, unless the user says that it does. */
uint64_t policy_preferred(const struct policy *policy, const struct machine *machine, const struct call *call)
{
    if (collective_reduces(call->collective))
        return ids_in_order(machine);
    if (machine->cluster.domains == 1)
        return machine->domain.uneven ? BUILT_IN_IDS : (UINT64_C(1) << FIRST_PLAN_ID) - 1;
    const bool has_rails =
        policy->cross_rails == 0 || (policy->cross_rails == 2 && machine->domain.network == NETWORK_RDMA);
    return has_rails && machine->domain.size > 1 ? ids_where(generator_keeps_to_rails) : BUILT_IN_IDS;
}

/* Across domains, NCCL's Tree is a tree of domains. */
uint64_t policy_algorithms(const struct policy *policy, const struct machine *machine, const struct call *call)
{
    const uint64_t ids = policy->algorithms[call->collective], tree = ids_of(GENERATOR_TREE);
    const uint64_t levels = ids_where(generator_follows_tree);
    return machine->cluster.domains > 1 && (ids & tree) == tree && !(ids & levels) ? ids | levels : ids;
}

static const char *object_to_loaded(const struct policy *policy, const struct machine *machine, const struct call *call,
                                    int id)
{
    const struct loaded_plan *loaded = plan_set_loaded(machine->plans, id);
    const uint64_t bytes = larger_buffer(machine, call);
    if (!loaded->offered)
        return "it runs only when it is asked for";
    if (bytes < loaded->direct.min_bytes || bytes > loaded->direct.max_bytes)
        return "the size is outside its file's range";
    if (!(policy->plans_allowed >> call->collective & 1) && !policy->plans_first)
        return "NCCL_ALGO leaves it out";
    return NULL;
}

const char *policy_objection(const struct policy *policy, const struct machine *machine, const struct call *call,
                             int id)
{
    const uint64_t algorithms = policy_algorithms(policy, machine, call);
    if (!(policy->protocols[call->collective] & (id_is_staged(id) ? STAGED_IDS : ~STAGED_IDS)))
        return "NCCL_PROTO leaves it out";
    if (id < FIRST_LOADED_ID && !(algorithms >> id & 1))
        return "NCCL_ALGO leaves it out";
    if (id < MESH_END && (policy->mesh_is_off || larger_buffer(machine, call) > policy->mesh_limit))
        return policy->mesh_is_off ? "RCCL_MSCCLPP_ENABLE is 0" : "the size is above RCCL_MSCCLPP_THRESHOLD";
    if (id >= FIRST_LOADED_ID)
        return object_to_loaded(policy, machine, call, id);
    if ((ids_of(GENERATOR_BRUCK) >> id & 1) && generator_serves(GENERATOR_PAIRWISE, call->collective) &&
        (algorithms & ids_of(GENERATOR_PAIRWISE)) && machine_ranks(machine) <= FEW_RANKS)
        return "with so few ranks pairwise goes first, as it sends each slice only once";
    return NULL;
}
