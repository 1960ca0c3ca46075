/* An id names an algorithm with a protocol, in settings, signatures and traces. The mesh's variants come first. Then
 * each generator, and each plan that a communicator has loaded, has two ids: as packets, and staged. */
#ifndef TUTTI_ALGO_IDS_H
#define TUTTI_ALGO_IDS_H

#include "plan/generate.h"

enum {
    ONESHOT_PACKETS,
    TWOSHOT_PACKETS,
    ONESHOT_STAGED,
    TWOSHOT_STAGED,
    FIRST_PLAN_ID, /* even: from here on, the odd ids are the staged ones */
    FIRST_LOADED_ID = FIRST_PLAN_ID + 2 * GENERATOR_COUNT,
    NVLS_ID = 0xff, /* in signatures, where all loaded plans share the first two of their ids */
};

/* Sets of built-in ids have a bit for each. */
enum {
    MESH_IDS = (1 << FIRST_PLAN_ID) - 1,
    BUILT_IN_IDS = (1 << FIRST_LOADED_ID) - 1,
    STAGED_IDS = 1 << ONESHOT_STAGED | 1 << TWOSHOT_STAGED | (BUILT_IN_IDS & ~MESH_IDS & 0xaaaaaaaa),
};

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

static inline unsigned ids_of(enum generator generator)
{
    return 3U << id_of(generator, false);
}

/* Of a built-in plan. */
static inline enum generator id_generator(int id)
{
    return (id - FIRST_PLAN_ID) / 2;
}

static inline bool id_is_staged(int id)
{
    return id < FIRST_PLAN_ID ? STAGED_IDS >> id & 1 : id % 2;
}

/* A loaded plan's own name comes from choice_name(). */
const char *id_name(int id);

/* The built-in ids that a name stands for, in any letter case: one, a generator's two, or the mesh's. 0 for none. */
unsigned ids_named(const char *name);

#endif
