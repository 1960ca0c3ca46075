/* The primitives that move data, which each device supplies. Slots are aligned to 16 bytes and padded; users' buffers
 * may have any alignment, and no byte outside one is touched. Those that wait return false, on the threads concerned,
 * if the wait was given up. On a GPU, all that they write to a user's buffer goes through store_output(). */
#ifndef TUTTI_KERNELS_PRIMS_MOVES_INTERFACE_H
#define TUTTI_KERNELS_PRIMS_MOVES_INTERFACE_H

#include "kernels/prims/wait.h"

/* How many ranks' data a thread holds at once. */
enum { GROUP = MAX_UNROLLED_RANKS };

#define FOR_EACH_IN_GROUP(team, i) UNROLLED for (int i = 0; i < GROUP; i++) if (!(team)->width || i < (team)->width)

DEVICE uint32_t packet_flag(uint64_t sequence)
{
    return ((uint32_t)sequence & (FLAG_PERIOD - 1)) | FLAG_PERIOD;
}

/* ---- Raw bytes. A user's side should pass through the caches, and a slot's stay there. ---- */

/* What a CPU should know: the output is too large for its caches; this core writes the source next. */
enum { HINT_STREAMS = 1, HINT_REUSES = 2 };

/* By a warp, up to COPY_CHUNK bytes. */
DEVICE void copy_to_slot(const struct team *team, struct span chunk);
DEVICE void copy_to_output(const struct team *team, struct span chunk, int hints);

/* The table's folding, by the whole team. `aligned`: every address is a multiple of 16. */
GENERIC void fold_raw(const struct team *team, ARITHMETIC arithmetic, bool aligned, int hints);

/* memset by `threads` threads, of which this is one. */
DEVICE void fill(char *memory, uint8_t value, uint64_t bytes, int thread, int threads);

/* ---- Packets, which carry `flag` ---- */

/* By a warp, up to PACKET_CHUNK bytes. */
DEVICE void pack(const struct team *team, struct span chunk, uint32_t flag);
DEVICE bool unpack(const struct team *team, struct call_ref call, struct span chunk, uint32_t flag);

/* The bytes of packets that hold `payload`, a multiple of one packet's. */
DEVICE uint32_t packed_size(uint32_t payload);

/* By one thread, a packet at a time. A `Payload` stands for up to PAYLOAD bytes: on a GPU it is a register, and on the
 * CPU their address. Addresses and sizes are multiples of `grain`, a constant. Each does nothing unless it is wanted.
 *
 *   Payload load_payload_if(wanted, grain, from, bytes)
 *   void    store_payload_if(wanted, grain, team, to, payload, bytes)
 *   void    claim_packet(to, bytes)                  it will be posted there soon
 *   Packet  packet_of(payload, flag)
 *   void    post_packet_if(wanted, to, packet)
 *   void    poll_packet_if(wanted, from, &packet)
 *   bool    has_flag(packet, flag)
 *   Payload payload_of(packet)
 *
 * A fold of payloads, of which those that were not wanted count as nothing in a copy:
 *
 *   FOLDER(name, arithmetic, type, op);              declares one
 *   void    fold_payloads(team, &name, payloads, first, count)
 *   Payload folded_payload(team, &name, bytes)
 *   WITH_TYPE(arithmetic, type, expression)          narrows a kernel's `arithmetic` to the call's, in the expression
 *
 * And for the unrolled kernels, the sum or average of all ranks' at once, which replaces each:
 *
 *   void    sum_payloads(team, arithmetic, type, averages, payloads, bytes)
 *   void    sum_words(team, arithmetic, type, averages, words, count)    `count` 64-bit words of each rank */

#endif
