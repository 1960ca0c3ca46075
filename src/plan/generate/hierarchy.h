/* A communicator's reduction tree, which follows from where its ranks lie and from nothing else.
 *
 * Each level divides its units into groups of consecutive ones, and those groups are the units of the next level. The
 * lowest units are ranks. They form domains, by way of a level of parts if the domains have any. Domains form groups of
 * about 8, and so on up to one group. A group's sum is that of its units in their order, rounded once. */
#ifndef TUTTI_PLAN_GENERATE_HIERARCHY_H
#define TUTTI_PLAN_GENERATE_HIERARCHY_H

#include "topo/placement.h"

enum { MAX_LEVELS = 10 };

struct level {
    int units, groups;
    int narrowest, widest; /* the sizes of its groups */
};

struct hierarchy {
    struct cluster cluster;
    int part;         /* ranks in one, or 1 */
    int count, local; /* levels: all, and those inside a domain */
    struct level levels[MAX_LEVELS];
};

/* At each level: the group that holds a rank, and the place in it of the unit that does. */
struct address {
    int groups[MAX_LEVELS], digits[MAX_LEVELS];
};

/* `part` counts only if it divides every domain. */
struct hierarchy hierarchy_of(struct cluster cluster, int part);

/* The level's number of groups gives its number of units. */
int hierarchy_first_unit(const struct hierarchy *tree, int level, int group);
int hierarchy_group_size(const struct hierarchy *tree, int level, int group);
int hierarchy_ranks_in(const struct hierarchy *tree, int level, int unit);

struct address hierarchy_address(const struct hierarchy *tree, int rank);

/* The rank in a unit that has these digits at the levels below. */
int hierarchy_rank(const struct hierarchy *tree, int level, int unit, const int *digits);

#endif
