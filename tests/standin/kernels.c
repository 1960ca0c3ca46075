/* Our kernels, from their one source, with a thread for each team of a GPU's grid. They use the CPU's primitives, on
 * packets of a GPU's size: 8 bytes of flag, and then 8 of payload. */
#include <string.h>

#include "abi/layout.h"
#include "device/cpu/thread_pool.h"
#include "standin/core.h"

#define CPU_PACKET_BYTES GPU_PACKET_BYTES
#define CPU_PACKET_PAYLOAD GPU_PACKET_PAYLOAD

#include "kernels/prims/moves.h"

/* On the CPU a block is one thread, and here it is several. */
struct block {
    pthread_barrier_t barrier;
    bool votes[MAX_BLOCK_TEAMS];
    int teams;
};

static _Thread_local struct block *own_block;
static _Thread_local int own_place;

static bool any_in_block(bool value)
{
    own_block->votes[own_place] = value;
    pthread_barrier_wait(&own_block->barrier);
    for (int i = 0; i < own_block->teams; i++)
        value |= own_block->votes[i];
    pthread_barrier_wait(&own_block->barrier);
    return value;
}

static void fill_by_first(char *memory, uint8_t value, uint64_t bytes, int thread, int threads)
{
    if (thread == 0)
        fill(memory, value, bytes, thread, threads);
}

#define block_any any_in_block
#define fill fill_by_first

#include "kernels/mesh/packets.h"
#include "kernels/mesh/staged.h"
#include "kernels/p2p/messages.h"
#include "kernels/p2p/parcels.h"
#include "kernels/plan/executor.h"
#include "standin/quick.h"

struct standin_kernel {
    const char *prefix;
    size_t argument_bytes;
    bool has_teams;
    void (*play)(struct team *team, const void *arguments);
};

#define PLAY(name, run)                                            \
    static void play_##name(struct team *team, const void *memory) \
    {                                                              \
        const struct name##_arguments *arguments = memory;         \
        run;                                                       \
    }
PLAY(quick, run_quick_packets(team, arguments))
PLAY(quick_batch, run_quick_batch(team, arguments))
PLAY(quick_staged, run_quick_staged(team, arguments))
PLAY(packets, run_packets(team, 0, arguments))
PLAY(staged, run_staged(team, 0, arguments))
PLAY(plan, run_plan_on_cpu(team, arguments))
PLAY(nvls_probe, run_nvls_probe(team, arguments))
PLAY(batch, run_batch(team, 0, arguments))
PLAY(messages, run_messages(team, arguments, arguments->table))
PLAY(upload, run_upload(team, arguments))
PLAY(parcels, run_parcels(team, arguments))

#define KERNEL(name, has_teams) {"ncclDevKernel_tutti_" #name, sizeof(struct name##_arguments), has_teams, play_##name}
static const struct standin_kernel kernels[] = {
    KERNEL(quick_batch, true),
    KERNEL(quick_staged, true),
    {"ncclDevKernel_tutti_quick_traced", sizeof(struct quick_staged_arguments), true, play_quick_staged},
    {"ncclDevKernel_tutti_quick_ragged", sizeof(struct quick_staged_arguments), true, play_quick_staged},
    KERNEL(quick, false),
    KERNEL(packets, false),
    KERNEL(staged, true),
    KERNEL(plan, true),
    KERNEL(batch, false),
    KERNEL(messages, true),
    KERNEL(upload, false),
    KERNEL(parcels, true),
    KERNEL(nvls_probe, false),
    {"ncclDevKernel_tutti_nvls", sizeof(struct plan_arguments), true, play_plan},
    {"tutti_clock", sizeof(uint64_t *), false, NULL},
    {"", 0, false, NULL},
};

const struct standin_kernel *standin_kernel_named(const char *name)
{
    const struct standin_kernel *kernel = kernels;
    while (strncmp(name, kernel->prefix, strlen(kernel->prefix)) != 0)
        kernel++;
    return kernel;
}

size_t kernel_argument_bytes(const struct standin_kernel *kernel)
{
    return kernel->argument_bytes;
}

struct launch {
    const struct job *job;
    struct block *blocks;
};

static void play_team(const void *argument, int index, int count)
{
    const struct launch *launch = argument;
    const struct context *context = (const struct context *)launch->job->arguments;
    const int teams = launch->blocks->teams;
    own_block = &launch->blocks[index / teams];
    own_place = index % teams;
    struct table table;
    struct team team = {.context = context,
                        .table = &table,
                        .rank = context->rank,
                        .size = context->size,
                        .threads = 1,
                        .warps = 1,
                        .index = index,
                        .count = count,
                        .block_thread = own_place,
                        .block_threads = teams,
                        .block_index = index / teams,
                        .blocks = launch->job->blocks};
    launch->job->kernel->play(&team, context);
}

/* A kernel whose communicator has failed leaves the heaps alone. */
static bool reaches_its_memory(int ordinal, const struct context *context)
{
    LOCKED;
    const struct state *state = context->state;
    if (!is_addressable(ordinal, state, sizeof *state) || !is_addressable(ordinal, state->watch, sizeof *state->watch))
        return false;
    for (int rank = 0; rank < context->size && rank < MAX_RANKS && state->progress[0].owner == context->serial; rank++)
        if (state->heaps[rank] && !is_addressable(ordinal, state->heaps[rank], 1))
            return false;
    return true;
}

bool kernel_run(const struct job *job)
{
    if (!job->kernel->play) {
        post(*(uint64_t *const *)job->arguments, nanoseconds());
        return true;
    }
    if (job->blocks > MAX_BLOCKS || !reaches_its_memory(job->context->ordinal, (const struct context *)job->arguments))
        return false;
    const int teams = job->kernel->has_teams ? job->threads / TEAM_THREADS : 1;
    struct block blocks[MAX_BLOCKS];
    for (int i = 0; i < job->blocks; i++) {
        pthread_barrier_init(&blocks[i].barrier, NULL, teams);
        blocks[i].teams = teams;
    }
    const bool ran = thread_pool_run(play_team, &(struct launch){job, blocks}, job->blocks * teams) == TUTTI_OK;
    for (int i = 0; i < job->blocks; i++)
        pthread_barrier_destroy(&blocks[i].barrier);
    return ran;
}
