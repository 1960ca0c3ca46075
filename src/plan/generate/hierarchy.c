#include "plan/generate/hierarchy.h"

#include "base/arithmetic.h"

/* Equal groups share the work best. Where there are none of these sizes, groups differ by one unit. A change here
 * changes the bits of users' sums. */
static int groups_for(int units)
{
    static const int sizes[] = {8, 7, 9, 6, 10, 5, 11, 12, 4};
    if (units <= 12)
        return 1;
    for (unsigned i = 0; i < sizeof sizes / sizeof *sizes; i++)
        if (units % sizes[i] == 0)
            return units / sizes[i];
    return (int)divide_up(units, sizes[0]);
}

static void add_level(struct hierarchy *tree, int units, int groups)
{
    const int number = tree->count++;
    struct level *level = &tree->levels[number];
    *level = (struct level){units, groups, units, 0};
    for (int group = 0; group < groups; group++) {
        const int size = hierarchy_group_size(tree, number, group);
        level->narrowest = (int)least(level->narrowest, size);
        level->widest = (int)greatest(level->widest, size);
    }
}

struct hierarchy hierarchy_of(struct cluster cluster, int part)
{
    const int ranks = cluster.firsts[cluster.domains];
    part = cluster_part(cluster, part);
    struct hierarchy tree = {cluster, part, .local = part > 1 ? 2 : 1};
    if (part > 1)
        add_level(&tree, ranks, ranks / part);
    add_level(&tree, ranks / part, cluster.domains);
    for (int units = cluster.domains; units > 1; units = groups_for(units))
        add_level(&tree, units, groups_for(units));
    return tree;
}

int hierarchy_first_unit(const struct hierarchy *tree, int level, int group)
{
    if (level == tree->local - 1)
        return tree->cluster.firsts[group] / tree->part;
    return (int)((int64_t)group * tree->levels[level].units / tree->levels[level].groups);
}

int hierarchy_group_size(const struct hierarchy *tree, int level, int group)
{
    return hierarchy_first_unit(tree, level, group + 1) - hierarchy_first_unit(tree, level, group);
}

int hierarchy_ranks_in(const struct hierarchy *tree, int level, int unit)
{
    static const int zeros[MAX_LEVELS];
    return hierarchy_rank(tree, level, unit + 1, zeros) - hierarchy_rank(tree, level, unit, zeros);
}

struct address hierarchy_address(const struct hierarchy *tree, int rank)
{
    struct address address = {{0}, {0}};
    for (int level = 0, unit = rank; level < tree->count; unit = address.groups[level++]) {
        const struct level *shape = &tree->levels[level];
        address.groups[level] = level == tree->local - 1
                                    ? cluster_domain_of(tree->cluster, rank)
                                    : (int)((((int64_t)unit + 1) * shape->groups - 1) / shape->units);
        address.digits[level] = unit - hierarchy_first_unit(tree, level, address.groups[level]);
    }
    return address;
}

int hierarchy_rank(const struct hierarchy *tree, int level, int unit, const int *digits)
{
    while (level--)
        unit = hierarchy_first_unit(tree, level, unit) + digits[level];
    return unit;
}
