#include "algo/ids.h"

#include <strings.h>

#define VARIANT_NAMES(constant, row, name, staged) {#row "-" name, #row},
#define PLAN_NAMES(constant, name) {name "-packets", name}, {name "-staged", name},

static const struct {
    const char *own, *family;
} names[FIRST_LOADED_ID] = {FOR_EACH_VARIANT(VARIANT_NAMES) FOR_EACH_GENERATOR(PLAN_NAMES)};

const char *id_name(int id)
{
    return id < FIRST_LOADED_ID ? names[id].own : id == NVLS_ID ? "nvls" : id == MOE_ID ? "moe" : "a loaded plan";
}

const char *id_family(int id)
{
    return id < FIRST_LOADED_ID ? names[id].family : "plan";
}

uint64_t ids_named(const char *name)
{
    uint64_t ids = 0;
    for (int id = 0; id < FIRST_LOADED_ID; id++)
        if (strcasecmp(name, names[id].own) == 0 || strcasecmp(name, names[id].family) == 0)
            ids |= UINT64_C(1) << id;
    return ids;
}
