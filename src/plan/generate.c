/* The table of generators. The algorithms themselves are in generate/. */
#include "plan/generate.h"

#include "plan/generate/builder.h"

#define SLICED (1 << TUTTI_ALL_GATHER | 1 << TUTTI_REDUCE_SCATTER)
#define ROOTED (1 << TUTTI_BROADCAST | 1 << TUTTI_REDUCE)
#define EXCHANGES (1 << TUTTI_ALL_TO_ALL | 1 << TUTTI_GATHER | 1 << TUTTI_SCATTER)

static const struct {
    const struct generator_functions *functions;
    unsigned collectives;
    bool on_rails;
    int spread;
} generators[GENERATOR_COUNT] = {
    [GENERATOR_RING] = {&ring_functions, 1 << TUTTI_ALL_REDUCE | SLICED | ROOTED, false, 0},
    [GENERATOR_TREE] = {&tree_functions, 1 << TUTTI_ALL_REDUCE, false, 0},
    [GENERATOR_BRUCK] = {&bruck_functions, SLICED | EXCHANGES, false, 0},
    [GENERATOR_PAIRWISE] = {&pairwise_functions, EXCHANGES, false, 0},
    [GENERATOR_RAIL_RING] = {&ring_functions, 1 << TUTTI_ALL_REDUCE | SLICED | 1 << TUTTI_BROADCAST, true, 0},
    [GENERATOR_RAIL_DOUBLING] = {&level_functions, 1 << TUTTI_ALL_REDUCE | ROOTED, true, 0},
    [GENERATOR_RAIL_TREE] = {&level_functions, 1 << TUTTI_ALL_REDUCE | SLICED | ROOTED, true, 1},
    [GENERATOR_RAIL_HALVING] = {&level_functions, 1 << TUTTI_ALL_REDUCE | 1 << TUTTI_REDUCE, true, 2},
    [GENERATOR_RAIL_PAIRWISE] = {&rail_pairwise_functions, EXCHANGES, true, 0},
};

const char *generator_name(enum generator generator)
{
#define GENERATOR_NAME(constant, name) name,
    static const char *const names[] = {FOR_EACH_GENERATOR(GENERATOR_NAME)};
    return names[generator];
}

bool generator_serves(enum generator generator, tutti_collective collective)
{
    return generators[generator].collectives >> collective & 1;
}

bool generator_follows_tree(enum generator generator)
{
    return generators[generator].functions == &level_functions;
}

bool generator_keeps_to_rails(enum generator generator)
{
    return generators[generator].on_rails;
}

bool generator_minds_places(enum generator generator)
{
    return generator != GENERATOR_BRUCK && generator != GENERATOR_PAIRWISE;
}

static struct builder start_builder(const struct recipe *recipe, struct plan *plan)
{
    const struct cluster cluster = recipe->cluster;
    struct builder b = {plan,
                        recipe->collective,
                        cluster,
                        recipe->root,
                        recipe->most_blocks,
                        hierarchy_of(cluster, recipe->part),
                        generators[recipe->generator].spread,
                        .groups = cluster.domains,
                        .rails = INT32_MAX,
                        .blocks = 1};
    for (int domain = 0; domain < cluster.domains; domain++) {
        b.rails = (int)least(b.rails, members(&b, domain));
        b.widest = (int)greatest(b.widest, members(&b, domain));
    }
    for (int domain = 0; domain < cluster.domains; domain++)
        b.slices += (int)divide_up(members(&b, domain), b.rails);
    if (recipe->generator == GENERATOR_RING && cluster.domains > 1)
        b.blocks = (int)least(b.rails, least(recipe->most_blocks, MAX_RINGS));
    if (!generators[recipe->generator].on_rails) {
        b.flat = true;
        b.groups = b.slices = cluster.firsts[cluster.domains];
        b.rails = b.widest = 1;
    }
    return b;
}

tutti_status generate(const struct recipe *recipe, int first, int end, struct plan *plan)
{
    const struct cluster cluster = recipe->cluster;
    struct builder b = start_builder(recipe, plan);
    if (!generators[recipe->generator].functions->room(&b))
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s needs domains of one size", generator_name(recipe->generator));
    struct outline outline = generators[recipe->generator].functions->outline(&b);
    outline.blocks = b.blocks = outline.blocks ? (int)outline.blocks : b.blocks;
    outline.channels = greatest(outline.channels, 1);
    outline.width = greatest(outline.width, 1);
    plan_start_direct(plan, generator_name(recipe->generator), recipe->collective, cluster.firsts[cluster.domains],
                      recipe->root, outline);
    plan->scratch *= b.blocks;
    for (b.rank = first; b.rank < end && !plan->overflowed; b.rank++) {
        for (b.block = 0; b.block < b.blocks; b.block++) {
            b.group = b.flat ? rotated(cluster, b.rank, -b.block) : cluster_domain_of(cluster, b.rank);
            b.member = b.flat ? 0 : b.rank - cluster.firsts[b.group];
            plan_add_block(plan, b.rank, b.block);
            generators[recipe->generator].functions->steps(&b);
        }
    }
    return plan_finish(plan);
}

/* No step has fewer than three entries, so this is within a plan's limits on both steps and operands. */
uint64_t generate_room(struct recipe recipe)
{
    const struct builder b = start_builder(&recipe, NULL);
    const uint64_t bytes = generators[recipe.generator].functions->room(&b);
    return bytes <= 3 * sizeof(struct term) * PLAN_MAX_STEPS ? bytes : 0;
}

/* Among the first three ranks are an inner node of each tree, the middle of a chain, and the root. The first ranks of
 * the second domain and of the last stand for the domains that lack the root. */
tutti_status generate_outline(struct recipe recipe, struct outline *outline)
{
    const int *firsts = recipe.cluster.firsts, domains = recipe.cluster.domains, ranks = firsts[domains];
    const int samples[] = {0, 1, 2, firsts[1], firsts[domains - 1]};
    const bool all_alike = recipe.generator == GENERATOR_RING && !collective_has_root(recipe.collective);
    const int count = all_alike ? 1 : generator_keeps_to_rails(recipe.generator) ? 5 : 3;
    recipe.root = 0;
    *outline = (struct outline){.blocks = 1};
    tutti_status status = generate_room(recipe) ? TUTTI_OK : TUTTI_ERROR_UNSUPPORTED;
    for (int i = 0; status == TUTTI_OK && i < count; i++) {
        struct plan plan = {0};
        const int rank = samples[i] % ranks, *domain = &firsts[cluster_domain_of(recipe.cluster, rank)];
        status = generate(&recipe, rank, rank + 1, &plan);
        *outline = i ? *outline : plan.outline;
        if (status == TUTTI_OK)
            plan_measure(&plan, domain[0], domain[1], outline);
        plan_clear(&plan);
    }

    /* The first ranks may lie too deep in their domain to see this. */
    if (domains > 1 && recipe.generator == GENERATOR_RING)
        outline->remote_sent = greatest(outline->remote_sent, outline->sent / outline->blocks);
    return status;
}
