/* What the settings say of the choice of algorithm. The selector owns it, and adds the tuning table and the tuner. */
#ifndef TUTTI_SELECT_POLICY_H
#define TUTTI_SELECT_POLICY_H

#include "algo/call.h"
#include "select/table.h"

struct policy {
    uint64_t algorithms[COLLECTIVE_COUNT], protocols[COLLECTIVE_COUNT]; /* a bit for each built-in id */
    uint16_t nvls_allowed, plans_allowed;                               /* by NCCL_ALGO: a bit for each collective */
    uint64_t mesh_limit; /* it serves larger buffers only if nothing else can */
    bool mesh_is_off, plans_first;
    int cross_rails; /* NCCL_CROSS_NIC */
    struct tuning_table table;
    struct tuner *tuner; /* or NULL */
};

/* Into a policy of zeros. It also sets the machine's `nvls` and `one_order`. */
tutti_status policy_read(struct policy *policy, struct machine *machine);

/* Why an algorithm that can run the call is not to, unless it is forced; or NULL. */
const char *policy_objection(const struct policy *policy, const struct machine *machine, const struct call *call,
                             int id);

/* The built-in ids that go before the others, whatever their times: for a reduction those that keep the machine's
 * order, and otherwise the mesh in a uniform domain, and those that keep to their rails across domains. */
uint64_t policy_preferred(const struct policy *policy, const struct machine *machine, const struct call *call);

/* The ids that NCCL_ALGO leaves to the call. */
uint64_t policy_algorithms(const struct policy *policy, const struct machine *machine, const struct call *call);

/* The size by which settings, plans, tables and tuners go. */
static inline uint64_t larger_buffer(const struct machine *machine, const struct call *call)
{
    return call->bytes * slices_of(call->collective, machine_ranks(machine));
}

#endif
