/* From a checked plan that uses the switch to a multicast plan. */
#ifndef TUTTI_PLAN_LOWER_MULTICAST_H
#define TUTTI_PLAN_LOWER_MULTICAST_H

#include "plan/check.h"

/* The result has the plan's own steps on data, on copies of its buffers in the multicast window. Barriers replace its
 * signals and packets. It is checked in its turn. A plan that cannot run so gives TUTTI_ERROR_UNSUPPORTED, with the
 * reason as the last error. The caller clears `lowered` in any case. */
tutti_status plan_lower_multicast(const struct plan *plan, const struct flow_graph *graph, struct plan *lowered);

#endif
