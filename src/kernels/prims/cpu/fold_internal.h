/* Between fold.c and the kernels of each instruction set. */
#ifndef TUTTI_KERNELS_PRIMS_CPU_FOLD_INTERNAL_H
#define TUTTI_KERNELS_PRIMS_CPU_FOLD_INTERNAL_H

#include "kernels/prims/cpu/fold_function.h"

typedef fold_function *const fold_table[TYPE_COUNT][OP_COUNT];
extern fold_table fold_portable_table, fold_avx2_table, fold_avx512_table;

/* A kernel handles only whole blocks of two or more sources, in the default floating-point mode. It hands any other
 * call to one of these, which calls it back on those terms. `block_bytes` is a power of two. */
void fold_one_source(const struct fold *fold);
void fold_in_default_mode(const struct fold *fold, fold_function *kernel);
void fold_with_tail(const struct fold *fold, fold_function *kernel, size_t block_bytes);

/* The thread's floating-point mode. By default it rounds to nearest even, keeps subnormals and traps on nothing. */
#if defined(__x86_64__)
enum { FLOAT_MODE_DEFAULT = 0x1f80, FLOAT_MODE_FLAGS = 0x3f };

static inline uint64_t float_mode_get(void)
{
    return __builtin_ia32_stmxcsr();
}

static inline void float_mode_set(uint64_t mode)
{
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#elif defined(__aarch64__)
enum { FLOAT_MODE_DEFAULT = 0, FLOAT_MODE_FLAGS = 0 };

static inline uint64_t float_mode_get(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void float_mode_set(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#error "Tutti runs on x86-64 and AArch64"
#endif

static inline bool float_mode_is_default(void)
{
    return (float_mode_get() & ~(uint64_t)FLOAT_MODE_FLAGS) == FLOAT_MODE_DEFAULT;
}

#endif
