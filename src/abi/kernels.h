/* The one table of kernels. From it come their numbers, their names, their entry points on each device, and the units
 * in which a GPU's are compiled. */
#ifndef TUTTI_ABI_KERNELS_H
#define TUTTI_ABI_KERNELS_H

#include "abi/layout.h"
#include "base/types.h"

/* What a kernel knows when it is compiled. */
enum {
    FORM_TEAMS = 1,  /* a block is several teams of TEAM_THREADS, and not one */
    FORM_NARROW = 2, /* at most MAX_BLOCK_TEAMS * PACKET_THREADS threads, so each has more registers */
    FORM_TRACED = 4, /* it has the trace's hooks, which cost a GPU tens of nanoseconds each even while they are off */
    FORM_RAGGED = 8, /* unrolled: it takes slices that are unaligned or cut short too, which costs registers */
    FORM_TABLE = 16, /* its messages are in a table in memory */
    FORM_MULTICAST = 32, /* its plan goes through the switch */
    FORM_ROWS = 64,      /* each piece is a contiguous part of the buffer, cut into slices of its own */
    FORM_STEPS = 128,    /* its teams keep a plan's steps in shared memory, and no struct table */
};

/* X(constant, name, source in kernels/, arguments, variants, form). The kernel is run_<arguments>() on a
 * struct <arguments>_arguments. The build reads these lines, so each row stays on one. */
// clang-format off
#define FOR_EACH_KERNEL_FAMILY(X) \
    X(PACKETS, packets, "mesh/packets.h", packets, EACH_ARITHMETIC, FORM_NARROW | FORM_TRACED) \
    X(BATCH, batch, "mesh/packets.h", batch, ANY_ARITHMETIC, FORM_NARROW | FORM_TRACED) \
    X(STAGED, staged, "mesh/staged.h", direct, EACH_ARITHMETIC, FORM_TEAMS | FORM_TRACED) \
    X(UNROLLED_PACKETS, unrolled_packets, "mesh/packets.h", packets, EACH_UNROLLED, FORM_TRACED) \
    X(UNROLLED_BATCH, unrolled_batch, "mesh/packets.h", batch, EACH_UNROLLED, FORM_TEAMS) \
    X(UNROLLED_STAGED, unrolled_staged, "mesh/staged.h", staged, EACH_UNROLLED, FORM_TEAMS) \
    X(UNROLLED_RAGGED, unrolled_ragged, "mesh/staged.h", staged, EACH_UNROLLED, FORM_TEAMS | FORM_RAGGED) \
    X(UNROLLED_TRACED, unrolled_traced, "mesh/staged.h", staged, EACH_UNROLLED, FORM_TEAMS | FORM_RAGGED | FORM_TRACED) \
    X(UNROLLED_DIRECT, unrolled_direct, "mesh/staged.h", direct, EACH_UNROLLED, FORM_TEAMS | FORM_RAGGED) \
    X(NORM, norm, "norm/norm.h", norm, EACH_NORM_TYPE, FORM_TEAMS) \
    X(NORM_PACKETS, norm_packets, "norm/norm.h", norm_packets, EACH_NORM_TYPE, FORM_NARROW | FORM_TRACED) \
    X(NORM_STAGED, norm_staged, "norm/norm.h", norm_staged, EACH_NORM_TYPE, FORM_TEAMS | FORM_TRACED | FORM_ROWS) \
    X(UNROLLED_NORM_PACKETS, unrolled_norm_packets, "norm/norm.h", norm_packets, EACH_UNROLLED_NORM, 0) \
    X(UNROLLED_NORM_STAGED, unrolled_norm_staged, "norm/norm.h", norm_staged, EACH_UNROLLED_NORM, FORM_TEAMS | FORM_RAGGED | FORM_ROWS) \
    X(PLAN, plan, "plan/executor.h", plan, EACH_ARITHMETIC, FORM_TEAMS | FORM_TRACED | FORM_STEPS) \
    X(NVLS, nvls, "plan/executor.h", plan, EACH_SWITCH_TYPE, FORM_TEAMS | FORM_TRACED | FORM_STEPS | FORM_MULTICAST) \
    X(NVLS_PROBE, nvls_probe, "plan/multicast.h", nvls_probe, ANY_ARITHMETIC, 0) \
    X(MESSAGES, p2p, "p2p/messages.h", messages, ANY_ARITHMETIC, FORM_TEAMS) \
    X(TRACED_MESSAGES, p2p_traced, "p2p/messages.h", messages, ANY_ARITHMETIC, FORM_TEAMS | FORM_TRACED) \
    X(MANY_MESSAGES, p2p_table, "p2p/messages.h", messages, ANY_ARITHMETIC, FORM_TEAMS | FORM_TRACED | FORM_TABLE) \
    X(UPLOAD, p2p_upload, "p2p/messages.h", upload, ANY_ARITHMETIC, 0) \
    X(SMALL_P2P, p2p_small, "p2p/small.h", small_p2p, ANY_ARITHMETIC, FORM_TEAMS) \
    X(MOE, moe, "moe/moe.h", moe, EACH_MOE, FORM_NARROW | FORM_TRACED) \
    X(CLOCK, clock, "prims/trace.h", clock, ANY_ARITHMETIC, 0)

/* A family's variants, as K(suffix, arithmetic, width, ...). A GPU has too few registers for one kernel that can do all
 * arithmetic. Signed and unsigned integers share theirs, as do those of 8 and 16 bits and the FNUZ types. A copy is a
 * sum of one int32. */
#define ANY_ARITHMETIC(K, ...) K(, AnyType, 0, __VA_ARGS__)
#define EACH_SWITCH_TYPE(K, ...)                  \
    K(_int32, Words, 0, __VA_ARGS__)              \
    K(_int64, Longs, 0, __VA_ARGS__)              \
    K(_float16, InPairs<Float16>, 0, __VA_ARGS__) \
    K(_float32, InPairs<Float32>, 0, __VA_ARGS__) \
    K(_float64, Float64, 0, __VA_ARGS__)          \
    K(_bfloat16, InPairs<Bfloat16>, 0, __VA_ARGS__)
#define EACH_ARITHMETIC(K, ...)                  \
    K(_int8, Bytes, 0, __VA_ARGS__)              \
    EACH_SWITCH_TYPE(K, __VA_ARGS__)             \
    K(_e4m3, InPairs<Float8<3>>, 0, __VA_ARGS__) \
    K(_e5m2, InPairs<Float8<2>>, 0, __VA_ARGS__) \
    K(_fnuz, InPairs<Fnuz>, 0, __VA_ARGS__)
#define EACH_MOE(K, ...)                          \
    K(_copy, Words, 0, __VA_ARGS__)               \
    K(_float16, InPairs<Float16>, 0, __VA_ARGS__) \
    K(_float32, InPairs<Float32>, 0, __VA_ARGS__) \
    K(_bfloat16, InPairs<Bfloat16>, 0, __VA_ARGS__)

/* Sums and copies with a register for each rank. Each width serves the rank counts above the last. */
#define EACH_WIDTH(K, suffix, Type, ...) \
    K(suffix##_2, Type, 2, __VA_ARGS__) K(suffix##_4, Type, 4, __VA_ARGS__) K(suffix##_8, Type, 8, __VA_ARGS__)
#define EACH_UNROLLED(K, ...)                              \
    EACH_WIDTH(K, _int32, Words, __VA_ARGS__)              \
    EACH_WIDTH(K, _float16, InPairs<Float16>, __VA_ARGS__) \
    EACH_WIDTH(K, _float32, InPairs<Float32>, __VA_ARGS__) \
    EACH_WIDTH(K, _bfloat16, InPairs<Bfloat16>, __VA_ARGS__)

#define EACH_NORM_TYPE(K, ...)                      \
    K(_float16, InPairs<Float16>, 0, __VA_ARGS__)   \
    K(_bfloat16, InPairs<Bfloat16>, 0, __VA_ARGS__) \
    K(_float32, InPairs<Float32>, 0, __VA_ARGS__)
#define EACH_UNROLLED_NORM(K, ...) \
    EACH_WIDTH(K, _float16, InPairs<Float16>, __VA_ARGS__) EACH_WIDTH(K, _bfloat16, InPairs<Bfloat16>, __VA_ARGS__)
// clang-format on

/* The type's place in EACH_ARITHMETIC. */
SHARED_FUNCTION int arithmetic_of(int type)
{
    if (type >= TUTTI_INT16)
        return 0;
    return type <= TUTTI_UINT64 ? type / 2 : type - TUTTI_FLOAT16 + 3 - (type == TUTTI_FLOAT8_E5M2_FNUZ);
}

/* The place in EACH_UNROLLED, or -1. */
SHARED_FUNCTION int unrolled_of(int type, int size)
{
    const int kind = type == TUTTI_INT32 || type == TUTTI_UINT32 ? 0
                     : type == TUTTI_FLOAT16                     ? 1
                     : type == TUTTI_FLOAT32                     ? 2
                     : type == TUTTI_BFLOAT16                    ? 3
                                                                 : -1;
    return kind < 0 || size > MAX_UNROLLED_RANKS ? -1 : 3 * kind + (size > 2) + (size > 4);
}

/* Profilers' tools take a kernel for communication only if its name begins as NCCL's do. */
#define KERNEL_SYMBOL(name, suffix) ncclDevKernel_tutti_##name##suffix
#define KERNEL_NAME(name, suffix) "ncclDevKernel_tutti_" #name #suffix

/* A kernel's number is its family's, plus its variant's place. */
#define COUNT_VARIANT(...) +1 // NOLINT(bugprone-macro-parentheses): a term of a sum
#define NUMBER_FAMILY(constant, name, source, arguments, variants, form) \
    KERNEL_##constant, KERNEL_##constant##_LAST = KERNEL_##constant variants(COUNT_VARIANT, ) - 1,
enum kernel { FOR_EACH_KERNEL_FAMILY(NUMBER_FAMILY) KERNEL_COUNT };

struct clock_arguments {
    uint64_t *word; /* for the device's time */
};

#endif
