/* The entry points on a GPU. The build makes a unit of each row of abi/kernels.h, which gives it to GPU_FAMILY(). */
#ifndef TUTTI_KERNELS_ENTRY_CUH
#define TUTTI_KERNELS_ENTRY_CUH

#include "kernels/prims/moves.h"

template <int FORM, int WIDTH>
DEVICE struct team form_team(const struct context &context)
{
    constexpr bool TEAMS = FORM & FORM_TEAMS;
    __shared__ struct table tables[TEAMS && !(FORM & FORM_STEPS) ? MAX_BLOCK_TEAMS : 1];
    const int threads = TEAMS ? TEAM_THREADS : (int)blockDim.x;
    const int teams = TEAMS ? (int)(blockDim.x / TEAM_THREADS) : 1;
    const int place = TEAMS ? (int)(threadIdx.x / TEAM_THREADS) : 0;

    struct team team = {};
    team.context = &context;
    team.table = FORM & FORM_STEPS ? nullptr : &tables[place];
    team.block_tables = tables;
    team.rank = context.rank;
    team.size = context.size;
    team.thread = (int)threadIdx.x - place * threads;
    team.threads = threads;
    team.lane = (int)(threadIdx.x % WARP);
    team.warp = (int)((unsigned)team.thread / WARP);
    team.warps = (int)((unsigned)threads / WARP);
    team.index = (int)blockIdx.x * teams + place;
    team.count = (int)gridDim.x * teams;
    team.block_thread = (int)threadIdx.x;
    team.block_threads = (int)blockDim.x;
    team.block_index = (int)blockIdx.x;
    team.blocks = (int)gridDim.x;
    team.barrier = TEAMS ? 1 + place : 0; /* 0 is the block's */
    team.form = FORM;
    team.width = WIDTH;
    if (TEAMS)
        prepare_team_barriers();
    return team;
}

/* The arguments are read where the launch put them. A copy would be in each thread's own memory. */
#ifdef __HIP__
#define TRAP __builtin_trap
#define PARAMETER(Arguments) Arguments
#define IN_PLACE(Arguments) (*(const Arguments *)__builtin_amdgcn_kernarg_segment_ptr())
#else
#define TRAP __trap
#define PARAMETER(Arguments) const __grid_constant__ Arguments parameter
#define IN_PLACE(Arguments) parameter
#endif

/* A third of a large family's variants, which rotate through the types and widths from one family to the next. The
 * compiler still checks the source of the others. */
DEVICE constexpr bool is_among_few(int first, int last, int place)
{
    return last - first < 2 || (first + place + (first + place) / 3) % 3 == 0;
}

#ifdef TUTTI_FEW_KERNELS
#define IS_COMPILED(constant) is_among_few(KERNEL_##constant, KERNEL_##constant##_LAST, __COUNTER__)
#else
#define IS_COMPILED(constant) true
#endif

#define GPU_KERNEL(suffix, Type, width, constant, name, kind, form)                       \
    extern "C" __global__ void __launch_bounds__(                                         \
        MAX_BLOCK_TEAMS *((form) & FORM_NARROW ? PACKET_THREADS : TEAM_THREADS), 1)       \
        KERNEL_SYMBOL(name, suffix)(PARAMETER(struct kind##_arguments))                   \
    {                                                                                     \
        constexpr bool is_compiled = IS_COMPILED(constant);                               \
        if (!is_compiled)                                                                 \
            TRAP();                                                                       \
        else {                                                                            \
            const struct kind##_arguments &arguments = IN_PLACE(struct kind##_arguments); \
            struct team team = form_team<form, width>((const struct context &)arguments); \
            await_previous_kernel();                                                      \
            run_##kind(&team, Type(), &arguments);                                        \
        }                                                                                 \
    }

#define GPU_FAMILY(constant, name, source, kind, variants, form) variants(GPU_KERNEL, constant, name, kind, form)

#endif
