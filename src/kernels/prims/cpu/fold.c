/* The choice of kernel, and the cases that all kernels share. */
#include "kernels/prims/cpu/fold.h"

#include <stdatomic.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "kernels/prims/cpu/fold_internal.h"

enum { CACHE_LINE = 64 };

#ifdef __x86_64__
static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

/* __builtin_cpu_supports() would add a constructor, and loading the library must do no work. */
static enum fold_isa detect_isa(void)
{
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    unsigned eax, ebx, ecx, edx, saved_by_os;

    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_F16C))
        return FOLD_PORTABLE;
    __asm__ volatile("xgetbv" : "=a"(saved_by_os), "=d"(edx) : "c"(0));
    if (!has_all(saved_by_os, SAVES_YMM) || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !(ebx & bit_AVX2))
        return FOLD_PORTABLE;
    if (!has_all(saved_by_os, SAVES_ZMM) || !has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ))
        return FOLD_AVX2;
    return FOLD_AVX512;
}
#else
static enum fold_isa detect_isa(void)
{
    return FOLD_PORTABLE;
}
#endif

enum fold_isa fold_best_isa(void)
{
    /* In a virtual machine CPUID takes microseconds. Relaxed, and pairs with nothing: all threads store one value. */
    static _Atomic int known = FOLD_ISA_COUNT;
    int isa = atomic_load_explicit(&known, memory_order_relaxed);
    if (isa == FOLD_ISA_COUNT) {
        isa = detect_isa();
        atomic_store_explicit(&known, isa, memory_order_relaxed);
    }
    return (enum fold_isa)isa;
}

const char *fold_isa_name(enum fold_isa isa)
{
    static const char *const names[FOLD_ISA_COUNT] = {"portable", "avx2", "avx512"};
    return names[isa];
}

fold_function *fold_select(enum fold_isa isa, tutti_type type, int op)
{
    static fold_table *const tables[FOLD_ISA_COUNT] = {
        [FOLD_PORTABLE] = &fold_portable_table,
#ifdef __x86_64__
        [FOLD_AVX2] = &fold_avx2_table,
        [FOLD_AVX512] = &fold_avx512_table,
#endif
    };
    return (*tables[isa])[type][op];
}

void fold_one_source(const struct fold *fold)
{
    for (int d = 0; d < fold->destination_count && fold->bytes; d++)
        if (fold->destinations[d] != fold->sources[0])
            memcpy(fold->destinations[d], fold->sources[0], fold->bytes);
}

void fold_in_default_mode(const struct fold *fold, fold_function *kernel)
{
    uint64_t mode = float_mode_get();
    float_mode_set(FLOAT_MODE_DEFAULT);
    kernel(fold);
    float_mode_set(mode);
}

/* The tail goes through the same kernel, in padded copies, so its bits cannot differ. */
void fold_with_tail(const struct fold *fold, fold_function *kernel, size_t block_bytes)
{
    size_t tail = fold->bytes & (block_bytes - 1);
    size_t whole = fold->bytes - tail;
    struct fold part = *fold;
    if (whole) {
        part.bytes = whole;
        kernel(&part);
    }

    _Alignas(CACHE_LINE) char blocks[fold->source_count][block_bytes];
    const void *sources[fold->source_count];
    void *result = blocks[0];
    memset(blocks, 0, sizeof blocks);
    for (int s = 0; s < fold->source_count; s++)
        sources[s] = memcpy(blocks[s], (const char *)fold->sources[s] + whole, tail);
    part.sources = sources;
    part.destinations = &result;
    part.destination_count = 1;
    part.bytes = block_bytes;
    kernel(&part);
    for (int d = 0; d < fold->destination_count; d++)
        memcpy((char *)fold->destinations[d] + whole, result, tail);
}
