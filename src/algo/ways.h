/* A way is an algorithm with a protocol. The mesh's variants come first; then each generator, and each plan that a
 * communicator has loaded, has two ways: as packets, and staged. */
#ifndef TUTTI_ALGO_WAYS_H
#define TUTTI_ALGO_WAYS_H

#include "algo/cost.h"
#include "plan/generate.h"

enum {
    FIRST_PLAN_WAY = VARIANT_COUNT,
    FIRST_LOADED_WAY = FIRST_PLAN_WAY + 2 * GENERATOR_COUNT,
    NVLS_WAY = 0xff, /* only in signatures: algo/nvls.c takes calls over from the other ways */

    /* Sets of built-in ways have a bit for each. */
    MESH_WAYS = ALL_VARIANTS,
    BUILT_IN_WAYS = (1 << FIRST_LOADED_WAY) - 1,
    STAGED_WAYS = STAGED_VARIANTS | (BUILT_IN_WAYS & ~MESH_WAYS & 0xaaaaaaaa),
};

static inline int way_of(enum generator generator, bool staged)
{
    return FIRST_PLAN_WAY + 2 * (int)generator + staged;
}

static inline unsigned ways_of(enum generator generator)
{
    return 3U << way_of(generator, false);
}

/* Of a plan's way. */
static inline enum generator way_generator(int way)
{
    return (way - FIRST_PLAN_WAY) / 2;
}

static inline bool way_is_staged(int way)
{
    return way < FIRST_PLAN_WAY ? variant_is_staged(way) : way % 2;
}

/* A loaded plan's own name is its communicator's to give. */
const char *way_name(int way);

/* The built-in ways that a name stands for, in any letter case: one, a generator's two, or the mesh's. 0 for none. */
unsigned ways_named(const char *name);

#endif
