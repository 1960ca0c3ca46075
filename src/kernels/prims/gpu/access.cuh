/* Loads and stores of data: whole and aligned, or "loose", for any address and a buffer's last bytes. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_ACCESS_CUH
#define TUTTI_KERNELS_PRIMS_GPU_ACCESS_CUH

#include "kernels/prims/sync.h"

/* STREAMING marks data that is used once, so that it does not push the slots out of L2. */
enum Caching { KEPT, STREAMING };

template <Caching caching>
DEVICE Pair load_pair(const char *from)
{
    return caching == STREAMING ? tutti_load_pair_streaming(from) : tutti_load_pair(from);
}

template <Caching caching>
DEVICE void store_pair(char *to, Pair pair)
{
    if (caching == STREAMING)
        tutti_store_pair_streaming(to, pair);
    else
        tutti_store_pair(to, pair);
}

/* Up to 8 of the `bytes` that the buffer has left, which are more than 0. */
DEVICE uint64_t load_loose(const char *from, int bytes)
{
    assume_global(from);
    if (((uint32_t)(uintptr_t)from | min(bytes, 8)) % 4 == 0)
        return (uint64_t)(bytes > 4 ? ((const uint32_t *)from)[1] : 0) << 32 | *(const uint32_t *)from;
    uint64_t word = 0;
#pragma unroll 1
    for (int at = min(bytes, 8) - 1; at >= 0; at--)
        word = word << 8 | (uint8_t)from[at];
    return word;
}

DEVICE void store_loose(char *to, uint64_t word, int bytes)
{
    assume_global(to);
    if (((uint32_t)(uintptr_t)to | min(bytes, 8)) % 4 == 0) {
        ((uint32_t *)to)[0] = (uint32_t)word;
        if (bytes > 4)
            ((uint32_t *)to)[1] = (uint32_t)(word >> 32);
        return;
    }
#pragma unroll 1
    for (int at = 0; at < min(bytes, 8); at++, word >>= 8)
        to[at] = (char)word;
}

DEVICE bool is_whole(const char *address, uint32_t bytes, uint32_t grain)
{
    return ((uint32_t)(uintptr_t)address | bytes) % grain == 0;
}

DEVICE Pair load_loose_pair(const char *from, int bytes)
{
    if ((uintptr_t)from % 16 == 0 && bytes >= 16)
        return load_pair<KEPT>(from);
    return {load_loose(from, bytes), bytes > 8 ? load_loose(from + 8, bytes - 8) : 0};
}

DEVICE void store_loose_pair(char *to, Pair pair, int bytes)
{
    if ((uintptr_t)to % 16 == 0 && bytes >= 16)
        return store_pair<KEPT>(to, pair);
    store_loose(to, pair.low, bytes);
    if (bytes > 8)
        store_loose(to + 8, pair.high, bytes - 8);
}

/* The one place where a result reaches the user's buffer. It stores `grain`
 * aligned bytes, a constant; or with a grain of 1, the first 16 of the buffer's last `bytes` at any address. */
DEVICE void store_output(const struct team *, uint32_t wanted, int grain, Caching caching, char *to, Pair data,
                         int bytes)
{
    if (grain == 16 && wanted) {
        caching == KEPT ? store_pair<KEPT>(to, data) : store_pair<STREAMING>(to, data);
    } else if (grain == 8) {
        store_word_if(wanted, to, data.low);
    } else if (grain == 4 && caching == KEPT) {
        store_half_if(wanted, to, (uint32_t)data.low);
    } else if (grain == 4 && wanted) {
        store_half_streaming(to, (uint32_t)data.low);
    } else if (wanted) {
        store_loose_pair(to, data, bytes);
    }
}

#endif
