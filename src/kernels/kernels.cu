/* The entry points on a GPU. Profilers' tools take a kernel for communication only if its name begins as NCCL's do. */
#include "kernels/mesh/packets.h"
#include "kernels/mesh/quick_packets.cuh"
#include "kernels/mesh/quick_staged.cuh"
#include "kernels/mesh/staged.h"
#include "kernels/p2p/messages.h"
#include "kernels/p2p/parcels.h"
#include "kernels/plan/executor.h"

enum { MAX_THREADS = MAX_BLOCK_TEAMS * TEAM_THREADS, MAX_PACKET_THREADS = MAX_BLOCK_TEAMS * PACKET_THREADS };

/* With one table, the block is one team. */
template <int TABLES>
DEVICE struct team form_team(const struct context &context)
{
    __shared__ struct table tables[TABLES];
    const int threads = TABLES == 1 ? (int)blockDim.x : TEAM_THREADS;
    const int teams = TABLES == 1 ? 1 : (int)(blockDim.x / TEAM_THREADS);
    const int place = TABLES == 1 ? 0 : (int)(threadIdx.x / TEAM_THREADS);

    struct team team = {};
    team.context = &context;
    team.table = &tables[place];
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
    team.barrier = TABLES == 1 ? 0 : 1 + place; /* 0 is the block's */
    if (TABLES > 1)
        prepare_team_barriers();
    return team;
}

DEVICE struct step_cache *own_step_cache(void)
{
    __shared__ struct step_cache caches[MAX_BLOCK_TEAMS];
    return &caches[threadIdx.x / TEAM_THREADS];
}

/* All arguments begin with a context. They are read where the launch put them. A copy would be in each thread's own
 * memory. */
#ifdef __HIP__
#define PARAMETER(Arguments) Arguments
#define IN_PLACE(Arguments) (*(const Arguments *)__builtin_amdgcn_kernarg_segment_ptr())
#else
#define PARAMETER(Arguments) const __grid_constant__ Arguments parameter
#define IN_PLACE(Arguments) parameter
#endif

#define GPU_KERNEL(name, kind, bounds, tables, hooks, run)                                           \
    extern "C" __global__ void __launch_bounds__(bounds, 1) name(PARAMETER(struct kind##_arguments)) \
    {                                                                                                \
        const struct kind##_arguments &arguments = IN_PLACE(struct kind##_arguments);                \
        struct team team = form_team<tables>((const struct context &)arguments);                     \
        team.hooked = hooks;                                                                         \
        await_previous_kernel();                                                                     \
        run;                                                                                         \
    }

enum Hooks { PLAIN, HOOKED };

/* Twins without hooks would take half as long again to compile. */
#define TYPED_KERNELS(name, Type)                                                               \
    GPU_KERNEL(ncclDevKernel_tutti_packets_##name, packets, MAX_PACKET_THREADS, 1, HOOKED,      \
               run_packets(&team, Type(), &arguments))                                          \
    GPU_KERNEL(ncclDevKernel_tutti_plan_##name, plan, MAX_THREADS, MAX_BLOCK_TEAMS, HOOKED,     \
               run_plan(&team, Type(), &arguments, own_step_cache(), NO_MULTICAST))             \
    GPU_KERNEL(ncclDevKernel_tutti_staged_##name, staged, MAX_THREADS, MAX_BLOCK_TEAMS, HOOKED, \
               run_staged(&team, Type(), &arguments))
FOR_EACH_ARITHMETIC(TYPED_KERNELS)

#define NVLS_KERNEL(name, Type, switch_type)                                                \
    GPU_KERNEL(ncclDevKernel_tutti_nvls_##name, plan, MAX_THREADS, MAX_BLOCK_TEAMS, HOOKED, \
               run_plan(&team, Type(), &arguments, own_step_cache(), switch_type))
FOR_EACH_NVLS(NVLS_KERNEL)

/* That of packets has its hooks off the path of a call that is not traced. */
#define QUICK_KERNELS(name, Type, width)                                                                              \
    GPU_KERNEL(ncclDevKernel_tutti_quick_packets_##name##_##width, quick, MAX_THREADS, 1, HOOKED,                     \
               (run_quick_packets<Type, width>(&team, &arguments)))                                                   \
    GPU_KERNEL(ncclDevKernel_tutti_quick_batch_##name##_##width, quick_batch, MAX_THREADS, MAX_BLOCK_TEAMS, PLAIN,    \
               (run_quick_batch<Type, width>(&team, &arguments)))                                                     \
    GPU_KERNEL(ncclDevKernel_tutti_quick_staged_##name##_##width, quick_staged, MAX_THREADS, MAX_BLOCK_TEAMS, PLAIN,  \
               (run_quick_staged<Type, width, false>(&team, &arguments)))                                             \
    GPU_KERNEL(ncclDevKernel_tutti_quick_ragged_##name##_##width, quick_staged, MAX_THREADS, MAX_BLOCK_TEAMS, PLAIN,  \
               (run_quick_staged<Type, width, true>(&team, &arguments)))                                              \
    GPU_KERNEL(ncclDevKernel_tutti_quick_traced_##name##_##width, quick_staged, MAX_THREADS, MAX_BLOCK_TEAMS, HOOKED, \
               (run_quick_staged<Type, width, false>(&team, &arguments)))                                             \
    GPU_KERNEL(ncclDevKernel_tutti_quick_traced_ragged_##name##_##width, quick_staged, MAX_THREADS, MAX_BLOCK_TEAMS,  \
               HOOKED, (run_quick_staged<Type, width, true>(&team, &arguments)))
FOR_EACH_QUICK(QUICK_KERNELS)

GPU_KERNEL(ncclDevKernel_tutti_batch, batch, MAX_PACKET_THREADS, 1, HOOKED, run_batch(&team, AnyType(), &arguments))
GPU_KERNEL(ncclDevKernel_tutti_messages, messages, MAX_THREADS, MAX_BLOCK_TEAMS, PLAIN,
           run_messages(&team, &arguments, false))
GPU_KERNEL(ncclDevKernel_tutti_messages_traced, messages, MAX_THREADS, MAX_BLOCK_TEAMS, HOOKED,
           run_messages(&team, &arguments, false))
GPU_KERNEL(ncclDevKernel_tutti_messages_many, messages, MAX_THREADS, MAX_BLOCK_TEAMS, HOOKED,
           run_messages(&team, &arguments, true))
GPU_KERNEL(ncclDevKernel_tutti_upload, upload, TEAM_THREADS, 1, PLAIN, run_upload(&team, &arguments))
GPU_KERNEL(ncclDevKernel_tutti_parcels, parcels, MAX_THREADS, MAX_BLOCK_TEAMS, PLAIN, run_parcels(&team, &arguments))
GPU_KERNEL(ncclDevKernel_tutti_nvls_probe, nvls_probe, TEAM_THREADS, 1, PLAIN, run_nvls_probe(&team, &arguments))

extern "C" __global__ void tutti_clock(uint64_t *word)
{
    await_previous_kernel();
    post(word, nanoseconds());
}
