/* The built-in algorithms that are plans, for any number of ranks. */
#ifndef TUTTI_PLAN_GENERATE_H
#define TUTTI_PLAN_GENERATE_H

#include "plan/plan.h"
#include "topo/placement.h"

// clang-format off
#define FOR_EACH_GENERATOR(X)                   \
    X(GENERATOR_RING, "ring")                   \
    X(GENERATOR_TREE, "tree")                   \
    X(GENERATOR_BRUCK, "bruck")                 \
    X(GENERATOR_PAIRWISE, "pairwise")           \
    X(GENERATOR_RAIL_RING, "rail-ring")         \
    X(GENERATOR_RAIL_TREE, "rail-tree")         \
    X(GENERATOR_RAIL_DOUBLING, "rail-doubling") \
    X(GENERATOR_RAIL_HALVING, "rail-halving")   \
    X(GENERATOR_RAIL_PAIRWISE, "rail-pairwise")
// clang-format on

#define GENERATOR_CONSTANT(constant, name) constant,
enum generator { FOR_EACH_GENERATOR(GENERATOR_CONSTANT) GENERATOR_COUNT };

enum { MAX_CLUSTER_RANKS = 1 << 16, MAX_RINGS = 8 };

struct recipe {
    enum generator generator;
    tutti_collective collective;
    struct cluster cluster;
    int root;
    int most_blocks; /* that can run side by side */
    int part;        /* ranks in each of the parts of a domain that is not uniform; or 0 */
};

const char *generator_name(enum generator generator);
bool generator_serves(enum generator generator, tutti_collective collective);

/* Whether it adds in the order of the communicator's reduction tree (generate/hierarchy.h). */
bool generator_follows_tree(enum generator generator);

/* Whether all that it sends between domains stays on its rail. */
bool generator_keeps_to_rails(enum generator generator);

/* False for one that treats all ranks alike, wherever they lie. */
bool generator_minds_places(enum generator generator);

/* Builds the parts of the ranks from `first` up to `end` into a plan of zeros, which the caller clears in any case. The
 * outline lacks its traffic. */
tutti_status generate(const struct recipe *recipe, int first, int end, struct plan *plan);

/* Bytes that hold the different programs of any one rank, for all roots. 0 if one would be too large to build, or if
 * the generator has no form for these domains. */
uint64_t generate_room(struct recipe recipe);

/* The whole outline, from the parts of a few ranks. It does not depend on the root. It fails where there is no room. */
tutti_status generate_outline(struct recipe recipe, struct outline *outline);

#endif
