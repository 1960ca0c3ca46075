/* Part of tutti_device.h: what differs between NVIDIA GPUs, AMD GPUs and CPUs. Tutti's own kernels are built on it.
 *
 * Words are 64 bits and pairs are two words, each aligned to its size. On a GPU, addresses are of global memory. All
 * ordering is at system scope, so it holds between GPUs and with the host. */
#ifndef TUTTI_DEVICE_PRIMITIVES_H
#define TUTTI_DEVICE_PRIMITIVES_H

/* uint32_t and uint64_t. NVRTC has no <stdint.h>, and its users define those names in several ways. */
typedef unsigned int tutti_u32;
typedef unsigned long tutti_u64;

typedef struct tutti_pair {
    tutti_u64 low, high;
} tutti_pair;

/* TUTTI_INLINE marks a function that kernels call, and TUTTI_KERNEL a kernel. On the CPU that is a plain function. */
#if defined(__HIP__)
#define TUTTI_INLINE static __attribute__((device, always_inline)) inline
#define TUTTI_KERNEL extern "C" __attribute__((global))
#elif defined(__CUDACC__)
#define TUTTI_INLINE static __device__ __forceinline__
#define TUTTI_KERNEL extern "C" __global__
#else
#include <stdbool.h>
#define TUTTI_INLINE static inline __attribute__((always_inline))
#define TUTTI_KERNEL static
#endif

/* ---- Ordering ---- */

/* Atomic, and ordered with nothing else. Of a pair, only each word by itself is atomic. */
TUTTI_INLINE tutti_u64 tutti_load_relaxed(const tutti_u64 *word);
TUTTI_INLINE void tutti_store_relaxed(tutti_u64 *word, tutti_u64 value);
TUTTI_INLINE tutti_pair tutti_load_pair_relaxed(const void *words);
TUTTI_INLINE void tutti_store_pair_relaxed(void *words, tutti_pair pair);

/* What a thread did before the store, and its block before their last barrier, comes before what follows a load that
 * reads the value. */
TUTTI_INLINE void tutti_store_release(tutti_u64 *word, tutti_u64 value);
TUTTI_INLINE tutti_u64 tutti_load_acquire(const tutti_u64 *word);

/* Relaxed, and only on a word that no other device writes. Returns the old value. */
TUTTI_INLINE tutti_u64 tutti_fetch_add(tutti_u64 *word, tutti_u64 value);

/* ---- Wide loads and stores of data. Streaming ones are for what is used once, and spare the caches. ---- */

TUTTI_INLINE tutti_pair tutti_load_pair(const void *from);
TUTTI_INLINE void tutti_store_pair(void *to, tutti_pair pair);
TUTTI_INLINE tutti_pair tutti_load_pair_streaming(const void *from);
TUTTI_INLINE void tutti_store_pair_streaming(void *to, tutti_pair pair);

/* ---- Time ---- */

/* Since some moment. Clocks of different devices do not agree. */
TUTTI_INLINE tutti_u64 tutti_nanoseconds(void);

/* Between two polls of a short wait, and of one that has been slow for `waited` nanoseconds. */
TUTTI_INLINE void tutti_pause(void);
TUTTI_INLINE void tutti_nap(tutti_u64 waited);

/* ---- The grid's first dimension, for kernels that run on any device. A CPU has one block of one thread. ---- */

TUTTI_INLINE tutti_u32 tutti_thread_index(void);
TUTTI_INLINE tutti_u32 tutti_thread_count(void);
TUTTI_INLINE tutti_u32 tutti_block_index(void);
TUTTI_INLINE tutti_u32 tutti_block_count(void);

/* Barriers for the block. The second tells every thread whether all of them passed true. */
TUTTI_INLINE void tutti_block_sync(void);
TUTTI_INLINE bool tutti_block_all(bool value);

#if defined(__HIP__)
#include "on_hip.h"
#elif defined(__CUDACC__)
#include "on_cuda.h"
#else
#include "on_cpu.h"
#endif

/* ---- Packets: 8 bytes of data in a pair, with the flag in each word. A reader that sees the flag in both has the
 * data, so neither side needs a fence. ---- */

TUTTI_INLINE tutti_pair tutti_packet(tutti_u64 payload, tutti_u32 flag)
{
    const tutti_u64 high = (tutti_u64)flag << 32;
    const tutti_pair packet = {high | (tutti_u32)payload, high | payload >> 32};
    return packet;
}

TUTTI_INLINE tutti_u64 tutti_packet_payload(tutti_pair packet)
{
    return packet.high << 32 | (tutti_u32)packet.low;
}

TUTTI_INLINE bool tutti_packet_has_flag(tutti_pair packet, tutti_u32 flag)
{
    return ((tutti_u32)(packet.low >> 32) == flag) & ((tutti_u32)(packet.high >> 32) == flag);
}

#endif
