/* Who runs a kernel. A launch is blocks; a block is teams, which each work through one list of steps; and a team is
 * warps, which each move one chunk of data at a time. On the CPU one thread is all three. The files beside this one are
 * written for a team, in C that CUDA and HIP compile too. */
#ifndef TUTTI_KERNELS_PRIMS_TEAM_H
#define TUTTI_KERNELS_PRIMS_TEAM_H

#include "abi/kernels.h"
#include "abi/p2p.h"

#ifdef __HIP__
#include "kernels/prims/gpu/amd_dialect.cuh"
#define ON_GPU 1
#define ANY_VALUE "+v"
enum { WARP = 64 };
#elif defined(__CUDACC__)
#define ON_GPU 1
#define ANY_VALUE "+r" /* for asm: it changes this register */
enum { WARP = 32 };
#else
#define ON_GPU 0
enum { WARP = 1 };
#endif

#if ON_GPU
#define DEVICE static __device__ __forceinline__
#define DEVICE_COLD DEVICE /* a call would cost the caller more registers than the code does */
/* For a small function that is mostly skipped. A jump over its code would miss NVIDIA's instruction cache. */
#ifdef __HIP__
#define DEVICE_APART DEVICE
#else
#define DEVICE_APART static __device__ __noinline__
#endif
/* For a function that takes an ARITHMETIC: a value whose type is the kernel's arithmetic. */
#define GENERIC                 \
    template <class ARITHMETIC> \
    DEVICE

#define BLOCK_SHARED __shared__

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;
#else
#if !defined(__OPTIMIZE__) || defined(TUTTI_TEST_HOOKS) /* inlining all takes long */
#define DEVICE static inline
#else
#define DEVICE static inline __attribute__((always_inline))
#endif
#define DEVICE_COLD static __attribute__((cold, noinline, unused))
#define DEVICE_APART DEVICE_COLD
#define GENERIC DEVICE
#define BLOCK_SHARED
#define ARITHMETIC int /* unused: the CPU picks its arithmetic for each fold */
#endif

#define RARELY(condition) __builtin_expect(!!(condition), 0)

/* All that a slow wait needs to know. */
struct call_ref {
    const struct context *context;
    uint64_t sequence;
    const struct signature *signature; /* without its tag */
};

struct span {
    const char *from;
    char *to;
    uint32_t bytes;
    int peer;
};

struct folding {
    uint32_t bytes;
    int sources;
    char *out; /* in this rank's buffer, or NULL */
    int type, op;
    bool keeps; /* the peers read `out` next, so it should stay in the cache */
};

/* Shared by a team. One thread for each peer fills in addresses; after a team_sync() all threads move the bytes. */
struct table {
    struct span pushes[MAX_RANKS], drains[MAX_RANKS];
    union {
        struct { /* the mesh's */
            struct folding folding;
            int push_count, drain_count, target_count;
            bool aligned; /* every slice of a direct call begins at a multiple of 16 */
            const char *sources[MAX_RANKS];
            char *targets[MAX_RANKS + 1];
            uint64_t scales[MAX_RANKS];
            const char *mapped[2][MAX_RANKS]; /* the ranks' registered send and receive buffers */
#if !ON_GPU
            char folded[CPU_PACKET_PAYLOAD];
#endif
        };
        struct cursor cursors[MAX_FLOWS]; /* of sends and receives */
    };
};

/* Each thread's own. */
struct team {
    const struct context *context;
    struct table *table, *block_tables;
    int rank, size;
    int thread, threads;             /* in the team */
    int lane, warp, warps;           /* the same again, by warps */
    int index, count;                /* among the launch's teams */
    int block_thread, block_threads; /* in the block */
    int block_index, blocks;
    int barrier; /* a GPU's, for this team */

    /* From the table of kernels, and so constants on a GPU. */
    int form, width;

    /* From the state, as the launch found it. */
    uint64_t sequence, round, launches;
};

/* The last warp has the least data to move, so it sends the headers: its waits overlap the others' work. */
DEVICE bool is_signalling_warp(const struct team *team)
{
    return team->warp == team->warps - 1;
}

/* These share out i = 0 .. count - 1 among the team's threads, or among those of one warp. */
#define FOR_EACH(team, i, count) ROLLED for (int i = (team)->thread; i < (int)(count); i += (team)->threads)
#define IS_WARP(team, which) (WARP == 1 || (team)->warp == (which))
#define FOR_EACH_IN_WARP(team, which, i, count) \
    ROLLED for (int i = IS_WARP(team, which) ? (team)->lane : MAX_RANKS; i < (int)(count); i += WARP)
#define FOR_EACH_BY_LAST_WARP(team, i, count) FOR_EACH_IN_WARP (team, (team)->warps - 1, i, count)

/* The team's last threads take a rank each. On a GPU there are enough of them, and a loop would cost a jump. */
#if ON_GPU
#define FOR_EACH_BY_LAST(team, i, count) if (const int i = (team)->threads - 1 - (team)->thread; i < (count))
#else
#define FOR_EACH_BY_LAST(team, i, count) for (int i = 0; i < (count); i++)
#endif

/* Such loops mostly run once, and a GPU's compiler would spend more on unrolling them than on the work. */
#if ON_GPU
#define ROLLED _Pragma("unroll 1")
#define UNROLLED _Pragma("unroll")
#else
#define ROLLED
#define UNROLLED
#endif

/* The part of one of several spans that a warp moves in one go. */
struct chunk {
    uint32_t span, at;
};

/* Of `spans`, whose inverse spares a GPU the divisions. */
struct spans {
    uint32_t count, inverse;
};

enum { INVERSE_BITS = 15 };

DEVICE struct spans spans_of(int count)
{
    const struct spans spans = {(uint32_t)count, count ? ((1U << INVERSE_BITS) + count - 1) / count : 0};
    return spans;
}

DEVICE struct chunk skip_chunks(struct chunk chunk, uint32_t skipped, struct spans spans, uint32_t chunk_bytes)
{
    uint32_t laps = (chunk.span + skipped) * spans.inverse >> INVERSE_BITS;
    struct chunk next = {chunk.span + skipped - laps * spans.count, chunk.at + laps * chunk_bytes};
    return next;
}

DEVICE struct chunk first_chunk(int warp, struct spans spans, uint32_t longest, uint32_t chunk_bytes)
{
    struct chunk start = {0, spans.count ? 0 : longest};
    return skip_chunks(start, (uint32_t)warp, spans, chunk_bytes);
}

/* Deals the chunks of the spans out to a team's warps, every span's first chunk first. */
#define FOR_EACH_CHUNK(team, each, spans, longest, chunk_bytes)                                                  \
    ROLLED for (struct chunk each = first_chunk((team)->warp, spans, longest, chunk_bytes); each.at < (longest); \
                each = skip_chunks(each, (uint32_t)(team)->warps, spans, chunk_bytes))

/* The same value, but the compiler cannot work out ahead what follows from it, and so keeps less in registers. */
DEVICE uint32_t opaque(uint32_t value)
{
#if ON_GPU
    asm volatile("" : ANY_VALUE(value));
#endif
    return value;
}

/* A copy that the compiler knows nothing about, so that it keeps no addresses in registers from round to round. */
DEVICE struct team refreshed(const struct team *team)
{
    struct team fresh = *team;
#if ON_GPU
    asm volatile("" : ANY_VALUE(fresh.thread), ANY_VALUE(fresh.index), ANY_VALUE(fresh.rank));
    fresh.lane = (int)((unsigned)fresh.thread % WARP);
    fresh.warp = (int)((unsigned)fresh.thread / WARP);
    if (team->form & FORM_TEAMS)
        fresh.table = team->block_tables + opaque(team->block_thread) / TEAM_THREADS;
#endif
    return fresh;
}

DEVICE char *heap_of(const struct context *context, int rank)
{
#if ON_GPU && !defined(__HIP__)
    return (char *)__ldg((const unsigned long long *)&context->state->heaps[rank]);
#else
    return context->state->heaps[rank];
#endif
}

/* `heaps` are those in an unrolled kernel's arguments, where a GPU reads them for free. */
DEVICE char *peer_heap(const struct team *team, char *const *heaps, int rank)
{
    return team->width ? heaps[rank] : heap_of(team->context, rank);
}

DEVICE struct heap *header(char *heap)
{
    return (struct heap *)heap;
}

#endif
