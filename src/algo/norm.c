#include "algo/norm.h"

/* So that the slices of usual rows are equal. */
enum { SLICE_GRAIN = 16, SLOT_GRAIN = 128, WARP_THREADS = 64 };

struct route norm_route(const struct call *call, uint32_t rows, int rank, int size, int hops)
{
    const struct shape shape = {TUTTI_ALL_REDUCE, (uint64_t)rows * call->norm.row_bytes, rank, size, .in_place = true};
    struct route route = route_build(&shape, hops);
    if (hops == 2)
        route.slice = route.send_stride = route.recv_stride = round_up(divide_up(route.total, size), SLICE_GRAIN);
    return route;
}

/* ---- The fused grids ---- */

static int blocks_for(const struct domain *domain, uint64_t tokens)
{
    return (int)clamp(tokens, domain->min_blocks, domain->max_blocks);
}

/* The epilogue stores the residual, and the row once more. */
static double price(const struct domain *domain, const struct call *call, struct workload load, int blocks)
{
    for (int rank = 0; rank < 2; rank++)
        load.ranks[rank].stored += 2.0 * (double)call->bytes;
    load.blocks = blocks;
    return cost_microseconds(domain, &load);
}

/* A block takes a row at a time, with a thread for each packet of a slice and for each few vectors of the row. */
void norm_size_packets(const struct domain *domain, const struct call *call, struct workload load,
                       struct choice *choice)
{
    const struct processor_model *processor = domain_link(domain)->processor;
    const uint64_t tokens = call->norm.tokens, slice = norm_route(call, 1, 0, domain->size, (int)load.hops).slice;
    const uint64_t packets = divide_up(slice, processor->packet_payload);
    const uint64_t packed = round_up(packets * processor->packet_bytes, greatest(SLOT_GRAIN, processor->packet_bytes));
    if (tokens * packed * domain->size * load.hops > domain->layout.packet_half)
        return;
    const uint64_t threads = round_up(greatest(packets, call->norm.row_bytes / 32), WARP_THREADS);
    choice->rows = 1;
    choice->row = tokens * packed;
    choice->piece = slice;
    choice->blocks = blocks_for(domain, tokens);
    choice->threads = (int)clamp(threads, WARP_THREADS, (uint64_t)domain->block_teams * PACKET_THREADS);
    choice->unrolled_threads = clamp(threads, WARP_THREADS, (uint64_t)domain->block_teams * TEAM_THREADS);
    load.hops *= divide_up(tokens, choice->blocks) * divide_up(packets, choice->unrolled_threads);
    choice->microseconds = price(domain, call, load, choice->blocks);
}

/* A piece is as near to the plain call's as whole rows can be. */
void norm_size_staged(const struct domain *domain, const struct call *call, struct workload load, struct choice *choice)
{
    const uint64_t tokens = call->norm.tokens, slices = load.hops == 2 ? domain->size : 1;
    const int blocks = blocks_for(domain, least(tokens, choice->blocks));
    const uint64_t most_rows = greatest(choice->piece * slices / call->norm.row_bytes, 1);
    for (int teams = (int)least(divide_up(tokens, blocks), domain->block_teams); teams; teams--) {
        const uint64_t share = divide_up(tokens, (uint64_t)blocks * teams), pieces = divide_up(share, most_rows);
        const uint32_t rows = divide_up(share, pieces);
        const uint64_t row = round_up(norm_route(call, rows, 0, domain->size, (int)load.hops).slice, SLOT_GRAIN);
        if (row * domain->size * blocks * teams > domain->layout.staging_half)
            continue;
        choice->rows = rows;
        choice->row = choice->piece = row;
        choice->pieces = pieces;
        choice->blocks = blocks;
        choice->teams = teams;
        choice->threads = teams * TEAM_THREADS;
        choice->microseconds = price(domain, call, load, blocks);
        return;
    }
}

/* ---- The kernels ---- */

int norm_kernel_of(const struct call *call)
{
    return call->type == TUTTI_FLOAT16 ? 0 : call->type == TUTTI_BFLOAT16 ? 1 : 2;
}

int norm_unrolled_of(const struct call *call, int size)
{
    const bool serves = call->norm.aligned && call->type != TUTTI_FLOAT32 && size <= MAX_UNROLLED_RANKS;
    return serves ? 3 * norm_kernel_of(call) + (size > 2) + (size > 4) : -1;
}

double norm_microseconds(const struct domain *domain, const struct call *call)
{
    return price(domain, call, (struct workload){.staged = true}, blocks_for(domain, call->norm.tokens));
}

void norm_build(const struct resources *resources, const struct call *call, struct kernel_launch *launch)
{
    const struct domain domain = domain_for(resources->machine, call);
    const int blocks = blocks_for(&domain, call->norm.tokens);
    const int teams = (int)least(divide_up(call->norm.tokens, blocks), domain.block_teams);
    launch->kernel = KERNEL_NORM + norm_kernel_of(call);
    launch->grid = (struct grid){blocks, teams * TEAM_THREADS};
    launch->microseconds = norm_microseconds(&domain, call);
    launch->norm = (struct norm_arguments){resources->context, call->norm};
}
