/* An id names an algorithm with a protocol, in settings, signatures and traces. The variants of the rows come first.
 * Then each generator, and each plan that a communicator has loaded, has two ids: as packets, and staged. */
#ifndef TUTTI_ALGO_IDS_H
#define TUTTI_ALGO_IDS_H

#include "plan/generate.h"

/* X(constant, row, name after the row's, whether it is staged). The variants of a row are adjacent. */
// clang-format off
#define FOR_EACH_VARIANT(X)                            \
    X(ONESHOT_PACKETS, mesh, "oneshot-packets", false) \
    X(TWOSHOT_PACKETS, mesh, "twoshot-packets", false) \
    X(ONESHOT_STAGED,  mesh, "oneshot-staged",  true)  \
    X(TWOSHOT_STAGED,  mesh, "twoshot-staged",  true)
// clang-format on

#define VARIANT_CONSTANT(constant, ...) constant,
enum {
    FOR_EACH_VARIANT(VARIANT_CONSTANT) FIRST_PLAN_ID,
    FIRST_LOADED_ID = FIRST_PLAN_ID + 2 * GENERATOR_COUNT,
    MESH_END = TWOSHOT_STAGED + 1,
    NVLS_ID = 0xff, /* in signatures, where all loaded plans share the first two of their ids */
};

/* Sets of built-in ids have a bit for each. select/policy.c asserts that they fit. */
#define MESH_IDS ((UINT64_C(1) << MESH_END) - 1)
#define BUILT_IN_IDS ((UINT64_C(1) << FIRST_LOADED_ID) - 1)
#define STAGED_BIT(constant, row, name, staged) | (uint64_t)(staged) << (constant)
#define STAGED_IDS ((UINT64_C(0xaaaaaaaaaaaaaaaa) << FIRST_PLAN_ID & BUILT_IN_IDS) FOR_EACH_VARIANT(STAGED_BIT))

/* The ids from `first` up to `end`. */
struct id_range {
    uint16_t first, end;
};

/* What the program demands of a call's algorithm. Zeros demand nothing. It has no padding, so memcmp() compares two. */
struct constraints {
    struct id_range forced;
    bool forces_nvls;
    uint8_t blocks; /* as far as the domain's bounds allow */
};

static inline int id_of(enum generator generator, bool staged)
{
    return FIRST_PLAN_ID + 2 * (int)generator + staged;
}

static inline uint64_t ids_of(enum generator generator)
{
    return UINT64_C(3) << id_of(generator, false);
}

static inline uint64_t ids_where(bool (*holds)(enum generator generator))
{
    uint64_t ids = 0;
    for (enum generator generator = 0; generator < GENERATOR_COUNT; generator++)
        ids |= holds(generator) ? ids_of(generator) : 0;
    return ids;
}

/* Of a built-in plan. */
static inline enum generator id_generator(int id)
{
    return (id - FIRST_PLAN_ID) / 2;
}

static inline bool id_is_staged(int id)
{
    return id < FIRST_PLAN_ID ? (STAGED_IDS >> id & 1) != 0 : (id - FIRST_PLAN_ID) % 2;
}

/* A loaded plan's own name comes from choice_name(). */
const char *id_name(int id);

/* The name that it shares with the other ids of its row or generator, as in "mesh" and "ring"; "plan" if loaded. */
const char *id_family(int id);

/* The built-in ids that a name stands for, in any letter case: one, or a family. 0 for none. */
uint64_t ids_named(const char *name);

#endif
