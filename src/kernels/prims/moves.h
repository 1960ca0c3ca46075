/* The primitives that move data, which each device supplies. Boxes are aligned to 16 bytes and padded; users' buffers
 * may have any alignment, and no byte outside one is touched. Those that wait return false, on the threads concerned,
 * if the wait was given up. */
#ifndef TUTTI_KERNELS_PRIMS_MOVES_H
#define TUTTI_KERNELS_PRIMS_MOVES_H

#include "kernels/prims/wait.h"

DEVICE uint32_t packet_flag(uint64_t sequence)
{
    return ((uint32_t)sequence & (FLAG_PERIOD - 1)) | FLAG_PERIOD;
}

/* Raw bytes, moved by the whole team. No span is longer than `longest`. A user's side should pass through the caches,
 * and a box's stay there. A CPU does that only when it streams. */
DEVICE void copy_to_boxes(const struct team *team, const struct span *spans, int count, uint32_t longest);
DEVICE void copy_from_boxes(const struct team *team, const struct span *spans, int count, uint32_t longest);
DEVICE void copy_across(const struct team *team, struct span span);

/* The table's drains, and its folding. The route tells a CPU how to treat its caches. `aligned`: every address is a
 * multiple of 16. */
DEVICE void drain_raw(const struct team *team, const struct route *route, uint32_t longest);
GENERIC void fold_raw(const struct team *team, ARITHMETIC arithmetic, const struct route *route, bool aligned);

/* Packets, which carry `flag`. A warp moves up to PACKET_CHUNK bytes. */
DEVICE void pack(const struct team *team, struct span chunk, uint32_t flag);
DEVICE bool unpack(const struct team *team, struct call call, struct span chunk, uint32_t flag);

/* Where the packets of a fold come from and go. */
struct packet_paths {
    const char *own;
    const char *rows; /* of source 0, whose rank is `first_source`; the others follow at `row` bytes */
    uint32_t row;
    int first_source;
    struct peers relays;
    uint32_t relay_offset; /* in their heaps */
};

/* By the whole team. */
GENERIC bool fold_packets(const struct team *team, ARITHMETIC arithmetic, struct call call, struct folding folding,
                          struct packet_paths paths, uint32_t flag);

/* The bytes of packets that hold `payload`, a multiple of one packet's. */
DEVICE uint32_t packed_size(uint32_t payload);

/* memset by `threads` threads, of which this is one. */
DEVICE void fill(char *memory, uint8_t value, uint64_t bytes, int thread, int threads);

#if ON_GPU
#include "kernels/prims/gpu/packets.cuh"
#include "kernels/prims/gpu/raw.cuh"
#else
#include "kernels/prims/cpu/packets.h"
#include "kernels/prims/cpu/raw.h"
#endif

#endif
