/* What the quick kernels (abi/quick_arguments.h) share. WIDTH is the rank count, rounded up to 2, 4 or 8. */
#ifndef TUTTI_KERNELS_MESH_QUICK_CUH
#define TUTTI_KERNELS_MESH_QUICK_CUH

#include "abi/quick_arguments.h"
#include "kernels/prims/call.h"

#define FOR_EACH_RANK(i) _Pragma("unroll") for (int i = 0; i < WIDTH; i++)

DEVICE uint32_t has(uint32_t mask, int rank)
{
    return mask & 1U << rank;
}

/* The same value, but the compiler cannot work out ahead what follows from it, and so keeps less in registers. */
DEVICE uint32_t opaque(uint32_t value)
{
    asm volatile("" : ANY_VALUE(value));
    return value;
}

/* Puts the sum of the ranks' registers in each. */
template <class Type, int WIDTH, int WORDS>
DEVICE void sum_column(const struct quick_work *work, int size, uint64_t (&words)[WIDTH][WORDS], bool averages)
{
    Accumulator<Type, WORDS> sum(work->type, TUTTI_SUM);
    uint64_t result[WORDS];
    sum.finish(0, result);
    FOR_EACH_RANK (i)
        for (int word = 0; word < WORDS; word++)
            words[i][word] = i <= WIDTH / 2 || i < size ? words[i][word] : result[word];
    sum.take(words, WIDTH, nullptr);
    if (RARELY(averages))
        sum.divide(size);
    sum.finish(size, result);
    FOR_EACH_RANK (i)
        for (int word = 0; word < WORDS; word++)
            words[i][word] = result[word];
}

#endif
