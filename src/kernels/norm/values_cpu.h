/* kernels/norm/values.h for the CPU, in the compiler's vectors. */
#ifndef TUTTI_KERNELS_NORM_VALUES_CPU_H
#define TUTTI_KERNELS_NORM_VALUES_CPU_H

typedef uint32_t four_words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t four_signed __attribute__((vector_size(VECTOR_BYTES)));

#define values_in(arithmetic, type) ((type) == TUTTI_FLOAT32 ? MOST_VALUES / 2 : MOST_VALUES)
#define sum_of(a, b) ((a) + (b))
#define product_of(a, b) ((a) * (b))
#define quotient_of(a, b) ((a) / (b))
#define root_of __builtin_sqrtf
#define of_other_lane(value, distance) (value)
#define EACH_VALUE(function, a, b) ((struct values){function((a).first, (b).first), function((a).second, (b).second)})

DEVICE float greater_of(float a, float b)
{
    return b > a ? b : a;
}

DEVICE struct values all_values(float value)
{
    return (struct values){{value, value, value, value}, {value, value, value, value}};
}

/* ---- Conversions, as in kernels/prims/floats.h ---- */

DEVICE four_words pick_words(four_signed mask, four_words yes, four_words no)
{
    return (yes & (four_words)mask) | (no & ~(four_words)mask);
}

DEVICE four_words all_words(uint32_t word)
{
    return (four_words){word, word, word, word};
}

/* Of the low halves. Put in a float32's place, a finite float16 differs from its value by a power of two. */
DEVICE four_floats widen_float16s(four_words halves)
{
    const four_words magnitude = (halves & 0x7fff) << 13, finite = (four_words)((four_floats)magnitude * 0x1p112F);
    return (four_floats)(finite | ((four_words)((four_signed)magnitude >= 0x7c00 << 13) & FLOAT_INFINITY) |
                         (halves & 0x8000) << 16);
}

DEVICE four_words narrow_float16s(four_floats values)
{
    const four_words magnitude = (four_words)values & ~FLOAT_SIGN, least_normal = all_words(bits_of(0x1p-14F));
    const four_words clamped = pick_words((four_floats)magnitude < 65536, magnitude, all_words(bits_of(65536)));
    const four_words binade = pick_words((four_floats)clamped < 0x1p-14F, least_normal, clamped & FLOAT_INFINITY);
    const four_words shifter = binade + (13 << 23);
    const four_words half =
        (four_words)((four_floats)clamped + (four_floats)shifter) - shifter + ((binade - least_normal) >> 13);
    return pick_words((four_signed)magnitude > (int32_t)FLOAT_INFINITY, all_words(FLOAT_NAN >> 16),
                      half | ((four_words)values & FLOAT_SIGN) >> 16);
}

/* With `rounds`, a bfloat16 in the high half of each. */
DEVICE four_words narrow_float32s(four_floats values, bool rounds)
{
    const four_words bits = (four_words)values;
    return pick_words((four_signed)(bits & ~FLOAT_SIGN) > (int32_t)FLOAT_INFINITY, all_words(FLOAT_NAN),
                      rounds ? bits + 0x7fff + (bits >> 16 & 1) : bits);
}

GENERIC struct values widen_vector(ARITHMETIC arithmetic, int type, tutti_pair vector)
{
    (void)arithmetic;
    four_words bits;
    memcpy(&bits, &vector, sizeof bits);
    return type == TUTTI_FLOAT32   ? (struct values){(four_floats)bits, {0}}
           : type == TUTTI_FLOAT16 ? (struct values){widen_float16s(bits), widen_float16s(bits >> 16)}
                                   : (struct values){(four_floats)(bits << 16), (four_floats)(bits & 0xffff0000U)};
}

GENERIC tutti_pair narrow_vector(ARITHMETIC arithmetic, int type, struct values values)
{
    (void)arithmetic;
    const four_words bits =
        type == TUTTI_FLOAT32 ? narrow_float32s(values.first, false)
        : type == TUTTI_FLOAT16
            ? narrow_float16s(values.first) | narrow_float16s(values.second) << 16
            : narrow_float32s(values.first, true) >> 16 | (narrow_float32s(values.second, true) & 0xffff0000U);
    tutti_pair vector;
    memcpy(&vector, &bits, sizeof bits);
    return vector;
}

GENERIC uint64_t narrow_to_e4m3(ARITHMETIC arithmetic, int type, struct values values)
{
    (void)arithmetic;
    uint64_t word = 0;
    for (int i = 0; i < values_in(arithmetic, type); i++) {
        const float value = type == TUTTI_FLOAT32 ? values.first[i]
                            : i % 2               ? values.second[i / 2]
                                                  : values.first[i / 2];
        word |= (uint64_t)float8_narrow((struct float8_format){3, false}, value) << 8 * i;
    }
    return word;
}

/* ---- Reductions ---- */

GENERIC float sum_of_values(ARITHMETIC arithmetic, int type, struct values values)
{
    (void)arithmetic;
    const four_floats four = type == TUTTI_FLOAT32 ? values.first : values.first + values.second;
    return (four[0] + four[2]) + (four[1] + four[3]);
}

GENERIC float largest_of_values(ARITHMETIC arithmetic, int type, struct values values)
{
    (void)arithmetic;
    float largest = 0;
    for (int i = 0; i < values_in(arithmetic, type); i++)
        largest = greater_of(largest, __builtin_fabsf(i < 4 ? values.first[i] : values.second[i - 4]));
    return largest;
}

/* ---- Any address. As on a GPU, `bytes` are those that the buffer has left ---- */

DEVICE_COLD tutti_pair load_last_pair(const char *from, int bytes)
{
    tutti_pair pair = {0, 0};
    memcpy(&pair, from, bytes);
    return pair;
}

DEVICE_COLD void store_last_pair(char *to, tutti_pair pair, int bytes)
{
    memcpy(to, &pair, bytes);
}

DEVICE tutti_pair load_loose_pair(const char *from, int bytes)
{
    return bytes >= VECTOR_BYTES ? tutti_load_pair(from) : load_last_pair(from, bytes);
}

DEVICE void store_loose_pair(char *to, tutti_pair pair, int bytes)
{
    bytes >= VECTOR_BYTES ? tutti_store_pair(to, pair) : store_last_pair(to, pair, bytes);
}

DEVICE void store_loose(char *to, uint64_t word, int bytes)
{
    memcpy(to, &word, bytes);
}

#endif
