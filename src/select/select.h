/* Which algorithm runs a call: a pure function of the call, the machine and the policy, so all ranks agree.
 *
 * The first of these that can serve the call decides, and the cost model picks among what it leaves: the call's
 * constraints; a loaded plan; a tuner plugin; a tuning table; the settings; and last, anything at all. */
#ifndef TUTTI_SELECT_SELECT_H
#define TUTTI_SELECT_SELECT_H

#include "algo/algorithm.h"
#include "select/policy.h"

/* False if nothing can serve the call. Sends, receives and all_to_all_v get only their row: it sizes and prices a
 * launch from all the messages that share it. */
bool select_algorithm(const struct policy *policy, const struct machine *machine, const struct call *call,
                      struct choice *best);

/* The fastest of these ids that the policy allows; with a NULL policy, of them all. False, with `best` as it was, if
 * none can serve the call. */
bool select_fastest(const struct policy *policy, const struct machine *machine, const struct call *call,
                    struct id_range ids, struct choice *best);

/* Sets the verdict's winner and reason, and lists a candidate for each id and perhaps one for NVLS. Returns how many.
 */
int select_explain(const struct policy *policy, const struct machine *machine, const struct call *call,
                   tutti_verdict *verdict, tutti_candidate *candidates);

#endif
