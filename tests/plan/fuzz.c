/* Any bytes give a plan or an error that names the file. A plan that passes the checker can be written and lowered. */
#include "fuzz.h"

#include <stdlib.h>
#include <string.h>

#include "plan/compile.h"
#include "plan/handle.h"
#include "plan/lower.h"
#include "plan/lower_multicast.h"
#include "plan/read.h"

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* `status` is that of the lowering. */
static void compile(tutti_status status, struct plan *direct)
{
    require(status == TUTTI_OK || status == TUTTI_ERROR_UNSUPPORTED);
    for (int rank = 0; status == TUTTI_OK && rank < direct->ranks; rank++) {
        struct program program;
        void *code = NULL;
        require(plan_compile(direct, rank, &program, &code) == TUTTI_OK);
        free(code);
    }
    plan_clear(direct);
}

static void use(const tutti_plan *plan)
{
    for (tutti_plan_format format = 0; format <= TUTTI_PLAN_SVG; format++) {
        char *text = NULL;
        require(tutti_plan_write(plan, format, &text) == TUTTI_OK);
        free(text);
    }
    struct plan direct = {0};
    if (!plan->declined)
        compile(plan_lower(&plan->plan, &plan->graph, 3, &direct), &direct);
    if (plan->plan.ranks <= MAX_RANKS)
        compile(plan_lower_multicast(&plan->plan, &plan->graph, &direct), &direct);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    struct plan read = {0};
    tutti_plan *plan = NULL;
    if (plan_read("fuzzed", (const char *)data, bytes, &read) == TUTTI_OK && plan_adopt(&read, &plan) == TUTTI_OK)
        use(plan);
    else
        require(strstr(tutti_last_error(), "fuzzed"));
    plan_clear(&read);
    tutti_plan_destroy(plan);
    return 0;
}
