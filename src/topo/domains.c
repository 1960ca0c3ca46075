/* The proposal of domains. A clique of multi-node NVLink that spans hosts is one, and so are each host's other GPUs. */
#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "topo/build.h"

/* Pairs looked at before the search for a ring settles for its best. It is a count so that all ranks agree. */
enum { SEARCH_BUDGET = 4000000 };

struct ring_search {
    int count;
    float *costs;    /* of each pair */
    float *cheapest; /* of the steps from each GPU */
    bool *used;
    int *ring, *best;
    double best_cost;
    int64_t budget;
};

/* Each kind of path costs far more than the one before, and within a kind a narrow one costs more than two wide. */
static float step_cost(struct topo_path path)
{
    double narrowness = 1 / (1 + path.rate * path.rate / 100);
    if (path.link > TUTTI_TOPO_XGMI)
        return (float)((1 << 3 * (path.link - TUTTI_TOPO_XGMI + 2)) * (1 + narrowness));
    return (float)(path.relays ? 32 + path.relays + narrowness : narrowness);
}

/* Branch and bound, cheapest step first, so the first ring is the greedy one. `bound` is the cost so far, plus the
 * cheapest step from each GPU that has yet to take one. */
static void extend(struct ring_search *search, int length, double bound)
{
    int at = search->ring[length - 1], count = search->count;
    const float *costs = search->costs + (size_t)at * count;
    bound -= search->cheapest[at];
    /* Rounding must not make an equal ring look better. */
    const double margin = 1e-7;
    if (length == count) {
        if (bound + costs[0] < search->best_cost - margin) {
            search->best_cost = bound + costs[0];
            memcpy(search->best, search->ring, count * sizeof *search->ring);
        }
        return;
    }
    for (int tried = -1; search->budget > 0 || search->best_cost == DBL_MAX;) {
        int next = -1;
        for (int i = 0; i < count; i++) {
            bool later = tried < 0 || costs[i] > costs[tried] || (costs[i] == costs[tried] && i > tried);
            if (!search->used[i] && later && (next < 0 || costs[i] < costs[next]))
                next = i;
        }
        search->budget -= count;
        if (next < 0 || bound + costs[next] >= search->best_cost - margin)
            return;
        search->used[next] = true;
        search->ring[length] = next;
        extend(search, length + 1, bound + costs[next]);
        search->used[next] = false;
        tried = next;
    }
}

static void find_ring(const tutti_topo *topo, struct ring_search search, int *gpus)
{
    const int count = search.count;
    double bound = 0;
    for (int a = 0; a < count; a++) {
        search.cheapest[a] = FLT_MAX;
        for (int b = 0; b < count; b++) {
            float cost = search.costs[(size_t)a * count + b] = step_cost(topo_path(topo, gpus[a], gpus[b]));
            if (a != b && cost < search.cheapest[a])
                search.cheapest[a] = cost;
        }
        bound += search.cheapest[a];
    }
    search.used[0] = true;
    extend(&search, 1, bound);
    for (int i = 0; i < count; i++)
        search.ring[i] = gpus[search.best[i]];
    memcpy(gpus, search.ring, count * sizeof *gpus);
}

static bool order_ring(const tutti_topo *topo, int *gpus, int count)
{
    const struct ring_search search = {
        .count = count,
        .costs = calloc((size_t)count * count, sizeof(float)),
        .cheapest = calloc(count, sizeof(float)),
        .used = calloc(count, sizeof(bool)),
        .ring = calloc(count, sizeof(int)),
        .best = calloc(count, sizeof(int)),
        .best_cost = DBL_MAX,
        .budget = SEARCH_BUDGET,
    };
    const bool has_room = search.costs && search.cheapest && search.used && search.ring && search.best;
    if (has_room)
        find_ring(topo, search, gpus);
    free(search.costs);
    free(search.cheapest);
    free(search.used);
    free(search.ring);
    free(search.best);
    return has_room;
}

bool topo_describe(const tutti_topo *topo, int *gpus, int count, tutti_topo_domain *described)
{
    tutti_topo_domain domain = {.gpu_count = count, .gpus = gpus, .link = TUTTI_TOPO_SELF, .uniform = true};
    struct topo_path first = topo_path(topo, gpus[0], gpus[count - 1]);
    for (int a = 0; a < count; a++) {
        domain.host_count += !a || topo->nodes[gpus[a]].host != topo->nodes[gpus[a - 1]].host;
        domain.assumed |= count > 1 && topo->wiring[gpus[a]].links_unknown;
        for (int b = 0; b < a; b++) {
            struct topo_path path = topo_path(topo, gpus[a], gpus[b]);
            if (path.link > domain.link)
                domain.link = path.link;
            if (path.link > TUTTI_TOPO_PCIE_SWITCH || path.relays || path.link != first.link || path.rate != first.rate)
                domain.uniform = false;
        }
    }
    if (!domain.uniform && !order_ring(topo, gpus, count))
        return false;
    for (int i = 0; i < count; i++) {
        double rate = topo_path(topo, gpus[i], gpus[(i + 1) % count]).rate;
        if (!i || rate < domain.ring_rate)
            domain.ring_rate = rate;
    }
    *described = domain;
    return true;
}

static float worst_cost_in_runs(const tutti_topo *topo, const tutti_topo_domain *domain, int run)
{
    float worst = 0;
    for (int a = 0; a < domain->gpu_count; a++) {
        for (int b = a / run * run; b < a; b++) {
            const float cost = step_cost(topo_path(topo, domain->gpus[a], domain->gpus[b]));
            worst = cost > worst ? cost : worst;
        }
    }
    return worst;
}

int topo_part_size(const tutti_topo *topo, const tutti_topo_domain *domain)
{
    const int count = domain->gpu_count;
    for (int run = count / 2; run > 1 && !domain->uniform; run--)
        if (count % run == 0 && worst_cost_in_runs(topo, domain, run) < worst_cost_in_runs(topo, domain, count))
            return run;
    return 1;
}

static bool spans_hosts(const tutti_topo *topo, const tutti_topo_node *gpu)
{
    for (int i = 0; *gpu->clique && i < topo->gpu_count; i++) {
        const tutti_topo_node *other = &topo->nodes[topo->gpus[i]];
        if (other->host != gpu->host && strcmp(other->clique, gpu->clique) == 0)
            return true;
    }
    return false;
}

void domains_build(tutti_topo *topo)
{
    topo->domains = tree_alloc(topo->tree, topo->gpu_count, sizeof *topo->domains);
    int *members = tree_alloc(topo->tree, topo->gpu_count, sizeof *members);
    for (int i = 0; i < topo->gpu_count && !topo->tree->exhausted; i++) {
        const tutti_topo_node *leader = &topo->nodes[topo->gpus[i]];
        if (leader->domain >= 0)
            continue;
        bool fused = spans_hosts(topo, leader);
        int count = 0;
        for (int j = i; j < topo->gpu_count; j++) {
            tutti_topo_node *gpu = &topo->nodes[topo->gpus[j]];
            if (fused ? strcmp(gpu->clique, leader->clique) == 0
                      : gpu->host == leader->host && !spans_hosts(topo, gpu)) {
                gpu->domain = topo->domain_count;
                members[count++] = topo->gpus[j];
            }
        }
        topo->tree->exhausted = !topo_describe(topo, members, count, &topo->domains[topo->domain_count++]);
        members += count;
    }
}
