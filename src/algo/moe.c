/* MoE dispatch and combine: the layout of their window, the links between domains, and the launches. */
#include "algo/moe.h"

#include <stdlib.h>

#include "algo/algorithm.h"
#include "algo/cost.h"
#include "base/error.h"
#include "plan/plan.h"

enum {
    ARRAY_ALIGNMENT = 256,
    BLOCK_LOAD = 16 << 10, /* bytes to move that are worth one more block */
    MOST_PARTS = 8,
    USUAL_TOP_K = 8, /* for an estimate, which knows no routing */
};

static int blocks_for(const struct domain *domain, uint64_t bytes)
{
    return (int)clamp(divide_up(bytes, BLOCK_LOAD), domain->min_blocks, domain->max_blocks);
}

static uint32_t largest_tile(const struct moe_shape *shape)
{
    return least(MOE_TILE_TOKENS, MOE_TILE_CHOICES / shape->top_k);
}

/* ---- The window ---- */

static uint64_t take(struct moe_layout *layout, uint64_t bytes)
{
    const uint64_t at = layout->bytes;
    layout->bytes += round_up(bytes, ARRAY_ALIGNMENT);
    return at;
}

static void take_rows(const struct moe_shape *shape, struct moe_layout *layout, uint64_t count, uint64_t choices,
                      struct moe_rows *rows)
{
    for (int field = 0; field < MOE_FIELDS; field++)
        rows->fields[field] = take(layout, count * shape->field_bytes[field]);
    rows->ids = take(layout, choices * sizeof(int32_t));
    rows->weights = take(layout, choices * sizeof(float));
}

static void lay_out_slot(const struct moe_shape *shape, struct moe_layout *layout)
{
    const uint64_t tokens = (uint64_t)shape->ranks * shape->max_tokens, choices = tokens * shape->top_k;
    if (shape->by_expert) {
        take_rows(shape, layout, shape->rows, shape->rows, &layout->by_expert);
        layout->counts = take(layout, shape->local_experts * sizeof(int32_t));
        layout->offsets = take(layout, (shape->local_experts + 1) * sizeof(int32_t));
    }
    take_rows(shape, layout, tokens, choices, &layout->by_rank);
    layout->output_bytes = shape->by_expert ? layout->by_rank.fields[MOE_ROW] : layout->bytes;
    layout->results = take(layout, (uint64_t)shape->rows * shape->result_bytes);
    layout->taken = take(layout, tokens);
    layout->places = take(layout, shape->by_expert ? choices * sizeof(int32_t) : 0);
    layout->total = take(layout, sizeof(uint32_t));
    layout->route_ids = take(layout, choices * sizeof(int32_t));
    layout->route_weights = take(layout, choices * sizeof(float));
    layout->sent = take(layout, (uint64_t)shape->ranks * MAX_BLOCKS * sizeof(uint32_t));
}

/* ---- Links. The forwarder of a domain's place p is at place p modulo its own domain's size: on the same rail. ---- */

static int size_of(struct cluster cluster, int domain)
{
    return cluster.firsts[domain + 1] - cluster.firsts[domain];
}

/* No rank has more links out or in than the first of the smallest domain has in. */
static uint64_t most_links(struct cluster cluster)
{
    uint64_t smallest = MAX_RANKS, links = 0;
    for (int domain = 0; domain < cluster.domains; domain++)
        smallest = least(smallest, size_of(cluster, domain));
    for (int domain = 0; domain < cluster.domains; domain++)
        links += divide_up(size_of(cluster, domain), smallest);
    return links - 1;
}

/* Gives up blocks until each has room for a token on every link. */
static const char *lay_out_messages(const struct machine *machine, struct moe *moe)
{
    const struct moe_shape *shape = &moe->shape;
    struct moe_network *network = &moe->network;
    network->fields[MOE_SCALES] = round_up(shape->field_bytes[MOE_ROW], 16);
    network->row_bytes = network->fields[MOE_SCALES] + round_up(shape->field_bytes[MOE_SCALES], 16);
    network->result_bytes = round_up(shape->result_bytes, 16);
    const uint64_t links = most_links(machine->cluster), choices = shape->top_k * (sizeof(int32_t) + sizeof(float));
    const uint64_t token = greatest(network->row_bytes + choices, network->result_bytes);
    const uint64_t spare = 2 * (uint64_t)MOE_MESSAGE_IDS; /* a header's start, and its padding */
    const uint64_t room = least(machine->domain.remote.half / round_up(spare + token, ARRAY_ALIGNMENT), MAX_CHANNELS);
    moe->blocks = (int)least(least(moe->blocks, room / links), shape->max_tokens);
    if (!moe->blocks)
        return "the network's staging memory has no room for a token to each other domain";
    network->slot_bytes = machine->domain.remote.half / (links * moe->blocks) / ARRAY_ALIGNMENT * ARRAY_ALIGNMENT;
    moe->message_tile = least(least((network->slot_bytes - spare) / token, largest_tile(shape)),
                              divide_up(shape->max_tokens, moe->blocks));
    network->header_bytes = round_up(MOE_MESSAGE_IDS + moe->message_tile * choices, 16);
    moe->bytes += shape->ranks * sizeof *network->keys + 2 * links * sizeof *network->out;
    return NULL;
}

const char *moe_lay_out(const struct machine *machine, struct moe *moe)
{
    const struct moe_shape *shape = &moe->shape;
    lay_out_slot(shape, &moe->layout);
    moe->bytes = moe->slots * moe->layout.bytes;
    moe->blocks = blocks_for(&machine->domain, (uint64_t)shape->max_tokens * shape->top_k * shape->result_bytes);
    return machine->cluster.domains > 1 ? lay_out_messages(machine, moe) : NULL;
}

static int link_to(int from_domain, int domain)
{
    return domain - (domain > from_domain);
}

/* A forwarder numbers its links in by the sources' domains, and then by their places. */
static struct moe_link link_out(const struct placement *placement, int place, int domain)
{
    const struct cluster cluster = placement->cluster;
    const int size = size_of(cluster, domain), forwarder = place % size;
    int index = place / size;
    for (int earlier = 0; earlier < placement->domain; earlier++)
        index += earlier == domain ? 0 : (size_of(cluster, earlier) + size - 1 - forwarder) / size;
    return (struct moe_link){placement->ring[cluster.firsts[domain] + forwarder], index};
}

/* `links` gets those out, and then those in, whose number this returns. */
static int list_links(const struct placement *placement, int32_t *keys, struct moe_link *links)
{
    const struct cluster cluster = placement->cluster;
    for (int rank = 0; rank < placement->size; rank++) {
        const int member = placement_member(placement, rank);
        keys[rank] =
            member >= 0 ? member : MOE_FIRST_LINK_KEY + link_to(placement->domain, placement->places[rank].domain);
    }
    int place = 0, count = 0;
    while (placement->ring[cluster.firsts[placement->domain] + place] != placement->rank)
        place++;
    for (int domain = 0; domain < cluster.domains; domain++) {
        if (domain == placement->domain)
            continue;
        links[link_to(placement->domain, domain)] = link_out(placement, place, domain);
        for (int at = cluster.firsts[domain] + place; at < cluster.firsts[domain + 1]; at += placement->member_count)
            links[cluster.domains - 1 + count++] =
                (struct moe_link){placement->ring[at], link_to(domain, placement->domain)};
    }
    return count;
}

tutti_status moe_attach(const struct resources *resources, struct moe *moe, const struct window *window)
{
    moe->window = window;
    const uint64_t bytes = moe->bytes - moe->slots * moe->layout.bytes;
    if (!bytes)
        return TUTTI_OK;
    int32_t *keys = calloc(1, bytes), *on_device = (int32_t *)moe_slot(moe, window->member, moe->slots);
    if (!keys)
        return fail_system("rank %d cannot allocate the links of an MoE exchange", resources->rank);
    struct moe_network *network = &moe->network;
    network->keys = on_device;
    network->out_count = resources->placement->cluster.domains - 1;
    network->in_count = list_links(resources->placement, keys, (struct moe_link *)(keys + resources->size));
    network->out = (const struct moe_link *)(on_device + resources->size);
    network->in = network->out + network->out_count;
    const tutti_status status = resources->device->backend->copy(resources->device, on_device, keys, bytes);
    free(keys);
    return status;
}

/* ---- The row ---- */

static const char *supports(const struct machine *machine, const struct call *call, const struct choice *choice)
{
    (void)machine;
    (void)choice;
    return collective_is_moe(call->collective) ? NULL : NO_FORM;
}

/* How many of that many equal places a token's choices reach, on average. */
static double places_reached(int places)
{
    double missed = 1;
    for (int i = 0; i < USUAL_TOP_K; i++)
        missed *= 1 - 1.0 / places;
    return places * (1 - missed);
}

/* For `bytes` of tokens on each rank, routed evenly, by rank, and with the results in the window. */
static const char *estimate(const struct machine *machine, const struct call *call, struct choice *choice)
{
    const int domains = machine->cluster.domains;
    const double bytes = (double)call->bytes, moved = bytes * places_reached(machine_ranks(machine));
    const struct traffic each = call->collective == TUTTI_MOE_DISPATCH ? (struct traffic){moved, bytes, 0, 0}
                                                                       : (struct traffic){0, moved, bytes, moved};
    choice->id = MOE_ID;
    choice->blocks = blocks_for(&machine->domain, call->bytes * USUAL_TOP_K);
    const struct workload workload = {
        .staged = true,
        .blocks = choice->blocks,
        .ranks = {each, each},
        .peers = machine->domain.size - 1,
        .hops = machine->domain.size > 1,
        .remote_hops = domains > 1,
        .remote_bytes = bytes * places_reached(domains) * (domains - 1) / domains,
        .puts = (double)choice->blocks * (domains - 1),
    };
    choice->microseconds = cost_microseconds(&machine->domain, &workload);
    return NULL;
}

/* In one domain the teams get equal tiles, and share a row if there are more of them than tokens. */
static void divide_work(const struct moe *moe, struct moe_arguments *arguments)
{
    const uint64_t tokens = greatest(arguments->tokens, 1), largest = largest_tile(&moe->shape);
    const bool is_free = !moe->message_tile && arguments->step != MOE_GROUP;
    arguments->parts = is_free ? clamp(moe->blocks / tokens, 1, MOST_PARTS) : 1;
    arguments->strands = moe->blocks / arguments->parts;
    const uint64_t share = divide_up(tokens, arguments->strands);
    arguments->tile = is_free                        ? divide_up(share, divide_up(share, largest))
                      : arguments->step == MOE_GROUP ? largest
                                                     : moe->message_tile;
}

static int kernel_of(const struct moe_arguments *arguments)
{
    const int type = arguments->shape.type;
    return KERNEL_MOE + (arguments->step != MOE_COMBINE ? 0
                         : type == TUTTI_FLOAT16        ? 1
                         : type == TUTTI_FLOAT32        ? 2
                                                        : 3);
}

static int build(struct resources *resources, struct task *tasks, int count, struct kernel_launch *launch)
{
    (void)count;
    const struct call *call = &tasks->call;
    const struct moe *moe = call->moe.exchange;
    const char *slot = moe_slot(moe, moe->window->member, call->moe.slot);
    const bool dispatches = call->collective == TUTTI_MOE_DISPATCH;
    const bool in_tokens = call->send == slot + moe_output(moe)->fields[MOE_ROW];
    const bool stages = !dispatches && !in_tokens && call->send != slot + moe->layout.results;
    const int first = dispatches ? MOE_DISPATCH : stages ? MOE_STAGE : MOE_COMBINE;
    const int last = !dispatches ? MOE_COMBINE : moe->shape.by_expert ? MOE_GROUP : MOE_DISPATCH;
    const int step = first + (int)tasks->progress++;
    const struct signature signature = call_compared(call, MOE_ID);
    struct moe_arguments *arguments = &launch->moe;
    *arguments = (struct moe_arguments){
        .context = resources->context,
        .signature = signature,
        .step = step,
        .closes = step == last,
        .weighted = call->op == OP_SCALED_SUM,
        .tokens = call->moe.tokens,
        .inputs = {call->send, call->moe.scales},
        .ids = call->moe.ids,
        .weights = call->moe.weights,
        .results = in_tokens ? moe_output(moe)->fields[MOE_ROW] : moe->layout.results,
        .output = call->recv,
        .poison = call_poison(call),
        .shape = moe->shape,
        .layout = moe->layout,
        .network = moe->network,
        .remote = resources->remote,
        .stamp = hash_mix(hash_mix(0, signature.what), signature.count),
    };
    for (int member = 0; member < moe->window->member_count; member++)
        arguments->slots[member] = moe_slot(moe, member, call->moe.slot);
    divide_work(moe, arguments);
    launch->kernel = kernel_of(arguments);
    launch->grid = (struct grid){moe->blocks, resources->machine->domain.block_teams * PACKET_THREADS};
    launch->microseconds = step == last ? tasks->choice.microseconds : 0;
    return step == last;
}

const struct algorithm moe_algorithm = {.supports = supports, .estimate = estimate, .build = build, .log_name = "moe"};
