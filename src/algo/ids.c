#include "algo/ids.h"

#include <strings.h>

#define PLAN_NAMES(constant, name) name "-packets", name "-staged",

const char *id_name(int id)
{
    static const char *const names[FIRST_LOADED_ID] = {"mesh-oneshot-packets", "mesh-twoshot-packets",
                                                       "mesh-oneshot-staged", "mesh-twoshot-staged",
                                                       FOR_EACH_GENERATOR(PLAN_NAMES)};
    return id < FIRST_LOADED_ID ? names[id] : id == NVLS_ID ? "nvls" : "a loaded plan";
}

unsigned ids_named(const char *name)
{
    unsigned ids = strcasecmp(name, "mesh") == 0 ? MESH_IDS : 0;
    for (int id = 0; id < FIRST_LOADED_ID; id++)
        if (strcasecmp(name, id_name(id)) == 0 ||
            (id >= FIRST_PLAN_ID && strcasecmp(name, generator_name(id_generator(id))) == 0))
            ids |= 1U << id;
    return ids;
}
