/* Our kernels, from their one source, with a thread for each team of a GPU's grid. They use the CPU's primitives, on
 * packets of a GPU's size: 8 bytes of flag, and then 8 of payload. */
#include <stdlib.h>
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

#include "kernels/all.h"

struct standin_kernel {
    const char *name;
    size_t argument_bytes;
    int form, width;
    void (*play)(struct team *team, const void *arguments);
};

/* One function serves all forms and widths, which on a GPU are constants. */
#define PLAY(kind)                                                    \
    static void play_##kind(struct team *team, const void *arguments) \
    {                                                                 \
        run_##kind(team, 0, arguments);                               \
    }
PLAY(packets)
PLAY(batch)
PLAY(staged)
PLAY(direct)
PLAY(norm)
PLAY(norm_packets)
PLAY(norm_staged)
PLAY(plan)
PLAY(nvls_probe)
PLAY(messages)
PLAY(upload)
PLAY(small_p2p)
PLAY(moe)
PLAY(clock)

#define KERNEL(suffix, Type, width, name, kind, form) \
    {KERNEL_NAME(name, suffix), sizeof(struct kind##_arguments), form, width, play_##kind},
#define FAMILY(constant, name, source, kind, variants, form) variants(KERNEL, name, kind, form)
static const struct standin_kernel kernels[KERNEL_COUNT] = {FOR_EACH_KERNEL_FAMILY(FAMILY)};

const struct standin_kernel *standin_kernel_named(const char *name)
{
    for (const struct standin_kernel *kernel = kernels; kernel < kernels + KERNEL_COUNT; kernel++)
        if (strcmp(name, kernel->name) == 0)
            return kernel;
    abort();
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
                        .blocks = launch->job->blocks,
                        .form = launch->job->kernel->form,
                        .width = launch->job->kernel->width};
    launch->job->kernel->play(&team, context);
}

/* A kernel whose communicator has failed leaves the heaps alone. */
static bool reaches_its_memory(int ordinal, const struct context *context)
{
    LOCKED;
    const struct state *state = context->state;
    if (!is_addressable(ordinal, state, sizeof *state) ||
        !is_addressable(ordinal, state->status_page, sizeof *state->status_page))
        return false;
    for (int rank = 0; rank < context->size && rank < MAX_RANKS && state->progress[0].owner == context->serial; rank++)
        if (state->heaps[rank] && !is_addressable(ordinal, state->heaps[rank], 1))
            return false;
    return true;
}

bool kernel_run(const struct job *job)
{
    if (job->kernel->play == play_clock) {
        play_clock(NULL, job->arguments);
        return true;
    }
    if (job->blocks > MAX_BLOCKS || !reaches_its_memory(job->context->ordinal, (const struct context *)job->arguments))
        return false;
    const int teams = job->kernel->form & FORM_TEAMS ? job->threads / TEAM_THREADS : 1;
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
