/* A vector of 16 bytes as float32 values, on each device. `type` is a constant: float16, bfloat16 or float32. */
#ifndef TUTTI_KERNELS_NORM_VALUES_H
#define TUTTI_KERNELS_NORM_VALUES_H

#include "kernels/prims/floats.h"
#include "kernels/prims/moves.h"

enum { VECTOR_BYTES = sizeof(tutti_pair), MOST_VALUES = VECTOR_BYTES / 2 };

/* Those that a vector lacks are 0. */
struct values {
    float at[MOST_VALUES];
};

#define FOR_EACH_VALUE(v, count) UNROLLED for (int v = 0; v < (count); v++)

#if ON_GPU

#define WITH_CONSTANT_TYPE(type, function, team, arithmetic, ...) function(team, arithmetic, 0, __VA_ARGS__)

GENERIC int values_in(ARITHMETIC, int)
{
    return 2 * ARITHMETIC::LANES;
}

GENERIC struct values widen_vector(ARITHMETIC, int type, Pair vector)
{
    struct values values = {};
    float low[ARITHMETIC::LANES], high[ARITHMETIC::LANES];
    ARITHMETIC::widen(vector.low, type, low);
    ARITHMETIC::widen(vector.high, type, high);
    UNROLLED for (int i = 0; i < ARITHMETIC::LANES; i++)
    {
        values.at[i] = low[i];
        values.at[ARITHMETIC::LANES + i] = high[i];
    }
    return values;
}

GENERIC Pair narrow_vector(ARITHMETIC, int type, struct values values)
{
    float low[ARITHMETIC::LANES], high[ARITHMETIC::LANES];
    UNROLLED for (int i = 0; i < ARITHMETIC::LANES; i++)
    {
        low[i] = values.at[i];
        high[i] = values.at[ARITHMETIC::LANES + i];
    }
    return {ARITHMETIC::narrow(low, type), ARITHMETIC::narrow(high, type)};
}

DEVICE uint64_t narrow_to_e4m3(struct values values)
{
    return InPairs<Float8<3>>::narrow(values.at, TUTTI_FLOAT8_E4M3);
}

#else

#define WITH_CONSTANT_TYPE(type, function, team, arithmetic, ...)                        \
    ((type) == TUTTI_BFLOAT16  ? function(team, arithmetic, TUTTI_BFLOAT16, __VA_ARGS__) \
     : (type) == TUTTI_FLOAT16 ? function(team, arithmetic, TUTTI_FLOAT16, __VA_ARGS__)  \
                               : function(team, arithmetic, TUTTI_FLOAT32, __VA_ARGS__))

#define sum_of(a, b) ((a) + (b))
#define product_of(a, b) ((a) * (b))
#define quotient_of(a, b) ((a) / (b))
#define root_of __builtin_sqrtf
#define of_other_lane(value, distance) (value)

DEVICE float greater_of(float a, float b)
{
    return b > a ? b : a;
}

union vector_bits {
    tutti_pair pair;
    uint16_t halves[MOST_VALUES];
    uint32_t words[MOST_VALUES / 2];
};

#define values_in(arithmetic, type) ((type) == TUTTI_FLOAT32 ? MOST_VALUES / 2 : MOST_VALUES)

GENERIC struct values widen_vector(ARITHMETIC arithmetic, int type, tutti_pair vector)
{
    (void)arithmetic;
    const union vector_bits bits = {vector};
    struct values values = {{0}};
    for (int i = 0; i < values_in(arithmetic, type); i++)
        values.at[i] = type == TUTTI_FLOAT16
                           ? float16_widen(bits.halves[i])
                           : float_of(type == TUTTI_FLOAT32 ? bits.words[i] : (uint32_t)bits.halves[i] << 16);
    return values;
}

GENERIC tutti_pair narrow_vector(ARITHMETIC arithmetic, int type, struct values values)
{
    (void)arithmetic;
    union vector_bits bits;
    for (int i = 0; i < values_in(arithmetic, type); i++) {
        const float value = values.at[i];
        if (type == TUTTI_FLOAT32)
            bits.words[i] = value != value ? FLOAT_NAN : bits_of(value);
        else
            bits.halves[i] = (uint16_t)(type == TUTTI_FLOAT16 ? float16_narrow(value) : bfloat16_narrow(value));
    }
    return bits.pair;
}

DEVICE uint64_t narrow_to_e4m3(struct values values)
{
    uint64_t word = 0;
    for (int i = 0; i < MOST_VALUES; i++)
        word |= (uint64_t)float8_narrow((struct float8_format){3, false}, values.at[i]) << 8 * i;
    return word;
}

/* As on a GPU, `bytes` are those that the buffer has left. */
DEVICE tutti_pair load_loose_pair(const char *from, int bytes)
{
    tutti_pair pair = {0, 0};
    bytes >= VECTOR_BYTES ? memcpy(&pair, from, VECTOR_BYTES) : memcpy(&pair, from, bytes);
    return pair;
}

DEVICE void store_loose_pair(char *to, tutti_pair pair, int bytes)
{
    bytes >= VECTOR_BYTES ? memcpy(to, &pair, VECTOR_BYTES) : memcpy(to, &pair, bytes);
}

DEVICE void store_loose(char *to, uint64_t word, int bytes)
{
    memcpy(to, &word, bytes);
}

#endif

#endif
