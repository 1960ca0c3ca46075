#include "algo/ways.h"

#include <strings.h>

#define WAY_NAMES(constant, name) name "-packets", name "-staged",

const char *way_name(int way)
{
    static const char *const names[] = {FOR_EACH_GENERATOR(WAY_NAMES)};
    return way < FIRST_PLAN_WAY     ? variant_name(way)
           : way < FIRST_LOADED_WAY ? names[way - FIRST_PLAN_WAY]
           : way == NVLS_WAY        ? "nvls"
                                    : "a loaded plan";
}

unsigned ways_named(const char *name)
{
    unsigned ways = strcasecmp(name, "mesh") == 0 ? MESH_WAYS : 0;
    for (int way = 0; way < FIRST_LOADED_WAY; way++)
        if (strcasecmp(name, way_name(way)) == 0 ||
            (way >= FIRST_PLAN_WAY && strcasecmp(name, generator_name(way_generator(way))) == 0))
            ways |= 1U << way;
    return ways;
}
