/* The arithmetic of tutti.h on 64-bit words of elements. Every protocol reduces through here, and so gets the same
 * bits. */
#ifndef TUTTI_KERNELS_PRIMS_GPU_ACCUMULATOR_CUH
#define TUTTI_KERNELS_PRIMS_GPU_ACCUMULATOR_CUH

#include "kernels/prims/floats.h"
#include "kernels/prims/team.h"

/* Each vendor supplies, for float and double, sum_of(), product_of(), quotient_of(), lesser_of() and greater_of();
 * root_of(); of_other_lane(), the value of the lane whose number differs by an exclusive or; and the conversions below
 * that its GPUs can do better than kernels/prims/floats.h. */
#ifdef __HIP__
#include "kernels/prims/gpu/amd_floats.cuh"
#else
#include "kernels/prims/gpu/nvidia_floats.cuh"
#endif

#ifndef CONVERTS_FLOAT8
template <int FRACTION_BITS>
DEVICE float2 widen_float8s(uint16_t bits)
{
    return {float8_widen({FRACTION_BITS, false}, bits), float8_widen({FRACTION_BITS, false}, bits >> 8)};
}

template <int FRACTION_BITS>
DEVICE uint32_t narrow_float8s(float2 x)
{
    return float8_narrow({FRACTION_BITS, false}, x.y) << 8 | float8_narrow({FRACTION_BITS, false}, x.x);
}
#endif

/* A type says how a word widens to LANES values, how those combine, and how they narrow again. */

struct Arithmetic32 {
    using Value = float;

    DEVICE float identity(int, int op)
    {
        return op == TUTTI_PROD ? 1.0F : op == TUTTI_MIN || op == TUTTI_MAX ? float_of(FLOAT_NAN) : -0.0F;
    }
    DEVICE float add(float a, float b)
    {
        return sum_of(a, b);
    }
    DEVICE float multiply(float a, float b)
    {
        return product_of(a, b);
    }
    DEVICE float extreme(float a, float b, int, int op)
    {
        return op == TUTTI_MIN ? lesser_of(a, b) : greater_of(a, b);
    }

    /* A power of two has an exact reciprocal. */
    DEVICE float average(float a, int, int n)
    {
        return n & (n - 1) ? quotient_of(a, (float)n) : product_of(a, float_of((254U << 23) - bits_of((float)n)));
    }
};

struct Float32 : Arithmetic32 {
    enum { LANES = 2 };
    DEVICE float2 widen(uint64_t bits, int)
    {
        return {float_of((uint32_t)bits), float_of(bits >> 32)};
    }
    DEVICE uint64_t narrow(float2 x, int)
    {
        return (uint64_t)narrow_float32(x.y) << 32 | narrow_float32(x.x);
    }
};

struct Float16 : Arithmetic32 {
    enum { LANES = 4 };
    DEVICE float2 widen(uint64_t bits, int)
    {
        return widen_float16s((uint32_t)bits);
    }
    DEVICE uint64_t narrow(float2 x, int)
    {
        return narrow_float16s(x);
    }
};

struct Bfloat16 : Arithmetic32 {
    enum { LANES = 4 };
    DEVICE float2 widen(uint64_t bits, int)
    {
        return {float_of((uint32_t)bits << 16), float_of((uint32_t)bits & 0xffff0000U)};
    }
    DEVICE uint64_t narrow(float2 x, int)
    {
        return narrow_bfloat16s(x);
    }
};

template <int FRACTION_BITS>
struct Float8 : Arithmetic32 {
    enum { LANES = 8 };
    DEVICE float2 widen(uint64_t bits, int)
    {
        return widen_float8s<FRACTION_BITS>((uint16_t)bits);
    }
    DEVICE uint64_t narrow(float2 x, int)
    {
        return narrow_float8s<FRACTION_BITS>(x);
    }
};

/* In plain arithmetic on every GPU, so that AMD's run the code that has been tested on NVIDIA's. */
struct Fnuz : Arithmetic32 {
    enum { LANES = 8 };
    DEVICE float8_format format(int type)
    {
        return {type == TUTTI_FLOAT8_E4M3_FNUZ ? 3U : 2U, true};
    }
    DEVICE float2 widen(uint64_t bits, int type)
    {
        return {float8_widen(format(type), (uint32_t)bits), float8_widen(format(type), (uint32_t)bits >> 8)};
    }
    DEVICE uint64_t narrow(float2 x, int type)
    {
        return float8_narrow(format(type), x.y) << 8 | float8_narrow(format(type), x.x);
    }
};

/* The narrow floats convert two at a time. */
template <class Two>
struct InPairs : Two {
    DEVICE void widen(uint64_t word, int type, float (&x)[Two::LANES])
    {
#pragma unroll
        for (int i = 0; i < Two::LANES; i += 2) {
            float2 two = Two::widen(word >> i * (64 / Two::LANES), type);
            x[i] = two.x;
            x[i + 1] = two.y;
        }
    }
    DEVICE uint64_t narrow(const float (&x)[Two::LANES], int type)
    {
        uint64_t word = 0;
#pragma unroll
        for (int i = 0; i < Two::LANES; i += 2)
            word |= Two::narrow({x[i], x[i + 1]}, type) << i * (64 / Two::LANES);
        return word;
    }
};

struct Float64 {
    using Value = double;
    enum { LANES = 1 };
    DEVICE void widen(uint64_t word, int, double (&x)[1])
    {
        x[0] = __longlong_as_double((int64_t)word);
    }
    DEVICE uint64_t narrow(const double (&x)[1], int)
    {
        const double value = x[0];
        return value != value ? INT64_MAX : __double_as_longlong(value);
    }
    DEVICE double identity(int type, int op)
    {
        return Arithmetic32::identity(type, op);
    }
    DEVICE double add(double a, double b)
    {
        return sum_of(a, b);
    }
    DEVICE double multiply(double a, double b)
    {
        return product_of(a, b);
    }
    DEVICE double extreme(double a, double b, int, int op)
    {
        return op == TUTTI_MIN ? lesser_of(a, b) : greater_of(a, b);
    }
    DEVICE double average(double a, int, int n)
    {
        return quotient_of(a, (double)n);
    }
};

/* Signed and unsigned share the code: they differ only in their order and their division. Integers of 16 bits use the
 * even lanes of those of 8, which saves a kernel in each family. */
template <class Wide, int BITS>
struct Integer {
    using Value = Wide;
    enum { LANES = 64 / BITS };

    DEVICE bool takes_two_lanes(int type)
    {
        return BITS == 8 && type >= TUTTI_INT16;
    }
    DEVICE Wide mask(int type)
    {
        return takes_two_lanes(type) ? UINT16_MAX : (Wide)(UINT64_MAX >> (64 - BITS));
    }
    DEVICE Wide sign(int type)
    {
        const bool is_signed = type == TUTTI_INT8 || type == TUTTI_INT16 || type == TUTTI_INT32 || type == TUTTI_INT64;
        return is_signed ? mask(type) / 2 + 1 : 0;
    }
    /* After an exclusive or with this, the value that wins is the least. */
    DEVICE Wide order(int type, int op)
    {
        return sign(type) ^ (op == TUTTI_MAX ? mask(type) : 0);
    }

    DEVICE void widen(uint64_t word, int type, Wide (&x)[LANES])
    {
#pragma unroll
        for (int i = 0; i < LANES; i++)
            x[i] = (Wide)(word >> i * BITS) & mask(type);
    }
    DEVICE uint64_t narrow(const Wide (&x)[LANES], int type)
    {
        uint64_t word = 0;
#pragma unroll
        for (int i = 0; i < LANES; i++)
            word |= (uint64_t)(x[i] & (i % 2 && takes_two_lanes(type) ? 0 : mask(type))) << i * BITS;
        return word;
    }
    DEVICE Wide identity(int type, int op)
    {
        if (BITS == 8 && op == TUTTI_AND)
            return mask(type);
        return op == TUTTI_MIN || op == TUTTI_MAX ? order(type, op) ^ mask(type) : op == TUTTI_PROD;
    }
    DEVICE Wide add(Wide a, Wide b)
    {
        return a + b;
    }
    DEVICE Wide multiply(Wide a, Wide b)
    {
        return a * b;
    }
    /* Also the bitwise operators, which then need no copy of the accumulator's loop. */
    DEVICE Wide extreme(Wide a, Wide b, int type, int op)
    {
        if (BITS == 8 && op_is_bitwise(op))
            return (op == TUTTI_XOR ? 0 : a & b) | (op == TUTTI_AND ? 0 : a ^ b);
        return (b ^ order(type, op)) < (a ^ order(type, op)) ? b : a;
    }
    DEVICE Wide average(Wide a, int type, int n)
    {
        bool negative = a & sign(type);
        Wide quotient = ((negative ? -a : a) & mask(type)) / (Wide)n;
        return negative ? -quotient : quotient;
    }
};

using Bytes = Integer<uint32_t, 8>;
using Words = Integer<uint32_t, 32>;
using Longs = Integer<uint64_t, 64>;

/* Calls `run` with a value of the struct for `type`: the kernel's own, unless that can be any. */
struct AnyType {
};

template <class Type, class Run>
DEVICE bool with_type(Type arithmetic, int, Run run)
{
    return run(arithmetic);
}

template <class Run>
DEVICE bool with_type(AnyType, int type, Run run)
{
    int index = 0;
#define TRY_TYPE(suffix, Type, ...) arithmetic_of(type) == index++ ? run(Type()):
    return EACH_ARITHMETIC(TRY_TYPE, ) false;
}

/* Reduces WORDS words of each source. */
template <class Type, int WORDS>
struct Accumulator {
    using Value = typename Type::Value;
    Value values[WORDS][Type::LANES] = {};
    const int type, op;

    __device__ __forceinline__ Accumulator(int type, int op) : type(type), op(op)
    {
        each([&](Value, int, int) { return Type::identity(type, op); });
    }

    /* Folds in the first `count` of these sources, in order. */
    template <int SOURCES>
    __device__ __forceinline__ void take(const uint64_t (&words)[SOURCES][WORDS], int count, const uint64_t *scales)
    {
        if (op == TUTTI_SUM || op == TUTTI_AVG || op == OP_COPY)
            apply(words, count, [](Value a, Value x, int) { return Type::add(a, x); });
        else if (op == TUTTI_PROD)
            apply(words, count, [](Value a, Value x, int) { return Type::multiply(a, x); });
        else if (op != OP_SCALED_SUM)
            apply(words, count, [&](Value a, Value x, int) { return Type::extreme(a, x, type, op); });
        else
            apply(words, count, [&](Value a, Value x, int source) {
                Value scale[Type::LANES];
                Type::widen(scales[source], type, scale);
                return Type::add(a, Type::multiply(x, scale[0]));
            });
    }

    __device__ __forceinline__ void divide(int sources)
    {
        each([&](Value a, int, int) { return Type::average(a, type, sources); });
    }

    __device__ __forceinline__ void finish(int sources, uint64_t (&result)[WORDS])
    {
        if (op == TUTTI_AVG)
            divide(sources);
#pragma unroll
        for (int word = 0; word < WORDS; word++)
            result[word] = Type::narrow(values[word], type);
    }

    /* All at once, for a sum or an average. */
    template <int SOURCES>
    DEVICE void sum(const uint64_t (&words)[SOURCES][WORDS], bool averages, int type, uint64_t (&result)[WORDS])
    {
        Accumulator accumulator(type, TUTTI_SUM);
        accumulator.take(words, SOURCES, nullptr);
        if (averages)
            accumulator.divide(SOURCES);
        accumulator.finish(SOURCES, result);
    }

  private:
    template <class Update>
    __device__ __forceinline__ void each(Update update)
    {
#pragma unroll
        for (int word = 0; word < WORDS; word++)
#pragma unroll
            for (int lane = 0; lane < Type::LANES; lane++)
                values[word][lane] = update(values[word][lane], word, lane);
    }

    template <int SOURCES, class Combine>
    __device__ __forceinline__ void apply(const uint64_t (&words)[SOURCES][WORDS], int count, Combine combine)
    {
#pragma unroll
        for (int source = 0; source < SOURCES; source++) {
            if (source >= count)
                break;
            each([&](Value a, int word, int lane) {
                Value x[Type::LANES];
                Type::widen(words[source][word], type, x);
                return combine(a, x[lane], source);
            });
        }
    }
};

#endif
