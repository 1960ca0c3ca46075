/* A communicator's selector: select_algorithm() behind a cache, with the policy, the plans, the tuning table and the
 * tuner plugin that the settings name. It owns those, and borrows the machine. One thread uses it at a time. */
#ifndef TUTTI_SELECT_SELECTOR_H
#define TUTTI_SELECT_SELECTOR_H

#include "algo/ids.h"
#include "algo/machine.h"
#include "bootstrap/bootstrap.h"
#include "device/device.h"

struct selector;
struct call;
struct choice;

/* Reads the settings and their files. A model warns of files that it has no use for. Destroy `*created` in any case;
 * NULL is allowed. */
tutti_status selector_create(struct machine *machine, int ranks, bool is_model, struct selector **created);
void selector_destroy(struct selector *selector);

/* Once the machine is filled in. `device` is NULL for one that is not there. */
tutti_status selector_start(struct selector *selector, const struct device *device, uint64_t comm_hash);

/* ---- Making sure that all ranks choose alike ---- */

enum { SHARED_SETTINGS = 10 };

/* Numbers that stand for the effect of each setting, and for the plans in the settings' files. */
struct selector_digest {
    uint64_t settings[SHARED_SETTINGS], plans;
};

/* Before the start. The second fails, and names the setting, if that rank's differs from rank 0's. */
struct selector_digest selector_digest(const struct selector *selector);
tutti_status selector_compare(const struct selector_digest *first, const struct selector_digest *other, int rank);

/* Collective, after the start. A tuning table may fit the hardware of only some ranks, and a tuner plugin may load on
 * only some, so this drops what any rank lacks. A failure in `status` fails the others, as in bootstrap_agree(). */
tutti_status selector_agree(struct selector *selector, struct bootstrap *bootstrap, tutti_status status,
                            struct deadline deadline);

/* ---- Choosing ---- */

/* False, with a choice of zeros, if nothing can serve the call. */
bool selector_choose(struct selector *selector, const struct call *call, struct choice *choice);

/* From now on the plan serves the sizes that it asks for. */
tutti_status selector_offer_plan(struct selector *selector, const tutti_plan *plan);

const struct policy *selector_policy(const struct selector *selector);

#endif
