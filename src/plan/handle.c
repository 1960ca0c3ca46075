#include "plan/handle.h"

#include <stdlib.h>

#include "base/settings.h"

tutti_status plan_adopt(struct plan *plan, tutti_plan **handle)
{
    tutti_plan *made = calloc(1, sizeof *made);
    tutti_status status = made ? plan_check(plan, &made->graph) : fail_system("cannot allocate a plan");
    if (status != TUTTI_OK) {
        free(made);
        return status;
    }
    made->plan = *plan;
    made->hash = plan_hash(plan);
    made->declined = plan->needs_switch && setting_integer(SETTING_NVLS_ENABLE) != 1
                         ? "it needs switch channels (NVLS), which are used only with NCCL_NVLS_ENABLE=1"
                         : NULL;
    *plan = (struct plan){0};
    *handle = made;
    return TUTTI_OK;
}

void plan_destroy(tutti_plan *plan)
{
    if (!plan)
        return;
    plan_clear(&plan->plan);
    flow_graph_free(&plan->graph);
    free(plan);
}
