/* The kernels, written once and compiled for each instruction set. `type` and `op` are constants once everything is
 * inlined, so each kernel keeps only its own branches. The including file defines FOLD_TABLE, and:
 *
 *   widen_halves(halves, part)    part 0 or 1 of a vector of float16, as float32; it may split the lanes in any way
 *   narrow_halves(first, second)  the inverse, to nearest even; a NaN comes as F32_NAN and must become 0x7fff
 *   join_words(low, high)         in each 32-bit lane, the low 16 bits of one and the high 16 bits of the other
 *   may_hold_nan(floats)          false only if four vectors of float32 hold no NaN
 */
#include "kernels/prims/cpu/fold_internal.h"
#include "kernels/prims/cpu/fold_vector.h"

/* A block is as many elements as fill the accumulators. */
enum { ACCUMULATORS = 4 };
#define UNROLLED _Pragma("GCC unroll 4")

/* ---- Between elements and accumulators ---- */

/* How many accumulators one vector of elements fills. */
INLINE int parts_of(tutti_type type)
{
    if (type_is_float(type) && type >= TUTTI_FLOAT8_E4M3)
        return 4;
    return type == TUTTI_FLOAT16 || type == TUTTI_BFLOAT16 ? 2 : 1;
}

/* An 8-bit float goes by way of float16. E5M2 is its high byte. E4M3, one place lower, reads as 1/256 of its value. */
INLINE vector widen_float8(tutti_type type, vector elements, int part)
{
    u16s high = part < 2 ? (u16s)elements << 8 : (u16s)elements & 0xff00;
    if (type == TUTTI_FLOAT8_E5M2)
        return widen_halves((vector)high, part % 2);
    u16s nan = (u16s)((high & 0x7f00) == 0x7f00);
    u16s half = ((u16s)((i16s)high >> 1) & 0xbfff) | nan;
    return (vector)((f32s)widen_halves((vector)half, part % 2) * 256);
}

/* Gives the results in the high bytes of 16-bit lanes. */
INLINE u16s narrow_float8(tutti_type type, const vector *wide)
{
    if (type == TUTTI_FLOAT8_E5M2)
        return (u16s)narrow_halves(round_to_format(wide[0], 2, 0x1p-14F, 57344),
                                   round_to_format(wide[1], 2, 0x1p-14F, 57344));
    u16s half = (u16s)narrow_halves((vector)((f32s)round_to_format(wide[0], 3, 0x1p-6F, 448) / 256),
                                    (vector)((f32s)round_to_format(wide[1], 3, 0x1p-6F, 448) / 256));
    return (half & 0x8000) | (half << 1 & 0x7f00);
}

/* The FNUZ types do not fit float16. Part i is byte i of each lane. Their subnormals count in the last place of `unit`.
 * Neither is inlined, since these types are rare on a CPU. */
struct fnuz {
    int fraction_bits;
    float least_normal, largest, unit;
};

INLINE struct fnuz fnuz_of(tutti_type type)
{
    return type == TUTTI_FLOAT8_E4M3_FNUZ ? (struct fnuz){3, 0x1p-7F, 240, 0x1p13F}
                                          : (struct fnuz){2, 0x1p-15F, 57344, 0x1p6F};
}

static __attribute__((noinline)) vector widen_fnuz(tutti_type type, vector elements, int part)
{
    const struct fnuz format = fnuz_of(type);
    const vector byte = elements >> 8 * part & 0xff, code = byte & 0x7f,
                 first_normal = splat(1U << format.fraction_bits);
    const vector subnormal = (vector)((f32s)(code | splat_float(format.unit)) - format.unit);
    const vector normal = ((code - first_normal) << (23 - format.fraction_bits)) + splat_float(format.least_normal);
    return choose((vector)(byte == 0x80), splat(F32_NAN),
                  choose(below(code, first_normal), subnormal, normal) | (byte ^ code) << 24);
}

static __attribute__((noinline)) vector narrow_fnuz(tutti_type type, const vector *wide)
{
    const struct fnuz format = fnuz_of(type);
    const vector least_normal = splat_float(format.least_normal);
    vector elements = {0};
    for (int part = 0; part < 4; part++) {
        const vector magnitude =
            round_to_format(wide[part], format.fraction_bits, format.least_normal, format.largest) & ~F32_SIGN;
        const vector subnormal = (vector)((f32s)magnitude + format.unit) - splat_float(format.unit);
        const vector normal =
            ((magnitude - least_normal) >> (23 - format.fraction_bits)) + (1U << format.fraction_bits);
        const vector code = choose(below(magnitude, least_normal), subnormal, normal);
        const vector sign = (wide[part] & F32_SIGN) >> 24 & below(splat(0), code);
        elements |= choose(below(splat(F32_EXPONENT), magnitude), splat(0x80), code | sign) << 8 * part;
    }
    return elements;
}

/* Rounds up if the dropped bits are over a half, or just a half below an odd number. */
INLINE vector narrow_bfloat16(vector even, vector odd)
{
    u16s kept = (u16s)join_words(even >> 16, odd);
    u16s dropped = (u16s)join_words(even, odd << 16);
    return (vector)(kept - (u16s)((i16s)((dropped | (kept & 1)) ^ 0x8000) > 0));
}

INLINE vector widen(tutti_type type, vector elements, int part)
{
    if (type == TUTTI_BFLOAT16)
        return part ? elements & 0xffff0000 : elements << 16;
    if (type == TUTTI_FLOAT16)
        return widen_halves(elements, part);
    if (type_is_fnuz(type))
        return widen_fnuz(type, elements, part);
    return parts_of(type) == 4 ? widen_float8(type, elements, part) : elements;
}

INLINE vector narrow(tutti_type type, const vector *wide)
{
    if (type == TUTTI_BFLOAT16)
        return narrow_bfloat16(wide[0], wide[1]);
    if (type == TUTTI_FLOAT16)
        return narrow_halves(wide[0], wide[1]);
    if (type_is_fnuz(type))
        return narrow_fnuz(type, wide);
    if (parts_of(type) == 4)
        return (vector)(narrow_float8(type, wide) >> 8 | (narrow_float8(type, wide + 2) & 0xff00));
    return wide[0];
}

/* ---- Arithmetic on accumulators ---- */

/* Signed integers are added and multiplied as unsigned ones, which wrap. */
#define LANEWISE(name, OPERATOR, int8s, int16s, int32s, int64s)                 \
    INLINE vector name(tutti_type type, vector a, vector b)                     \
    {                                                                           \
        return type == TUTTI_INT8      ? (vector)((int8s)a OPERATOR(int8s) b)   \
               : type == TUTTI_UINT8   ? (vector)((u8s)a OPERATOR(u8s) b)       \
               : type == TUTTI_INT16   ? (vector)((int16s)a OPERATOR(int16s) b) \
               : type == TUTTI_UINT16  ? (vector)((u16s)a OPERATOR(u16s) b)     \
               : type == TUTTI_INT32   ? (vector)((int32s)a OPERATOR(int32s) b) \
               : type == TUTTI_UINT32  ? (vector)(a OPERATOR b)                 \
               : type == TUTTI_INT64   ? (vector)((int64s)a OPERATOR(int64s) b) \
               : type == TUTTI_UINT64  ? (vector)((u64s)a OPERATOR(u64s) b)     \
               : type == TUTTI_FLOAT64 ? (vector)((f64s)a OPERATOR(f64s) b)     \
                                       : (vector)((f32s)a OPERATOR(f32s) b);    \
    }
LANEWISE(add, +, u8s, u16s, vector, u64s)
LANEWISE(multiply, *, u8s, u16s, vector, u64s)
LANEWISE(greater, >, i8s, i16s, i32s, i64s)

INLINE vector equal_floats(tutti_type type, vector a, vector b)
{
    return type == TUTTI_FLOAT64 ? (vector)((f64s)a == (f64s)b) : (vector)((f32s)a == (f32s)b);
}

INLINE vector extreme(tutti_type type, bool max, vector a, vector b)
{
    vector b_wins = greater(type, max ? b : a, max ? a : b);
    if (!type_is_float(type))
        return choose(b_wins, b, a);
    vector winner = choose(b_wins | ~equal_floats(type, a, a), b, a);
    /* Equal floats differ at most in the sign of a zero. */
    vector tie = equal_floats(type, a, b);
    return max ? winner & (b | ~tie) : winner | (b & tie);
}

INLINE vector combine(tutti_type type, int op, vector a, vector b)
{
    if (op_is_bitwise(op))
        return op == TUTTI_AND ? a & b : op == TUTTI_OR ? a | b : a ^ b;
    if (op == TUTTI_MAX || op == TUTTI_MIN)
        return extreme(type, op == TUTTI_MAX, a, b);
    return op == TUTTI_PROD ? multiply(type, a, b) : add(type, a, b);
}

/* For a byte, multiplying by a 16-bit reciprocal that is rounded up gives the exact quotient. */
static vector divide_bytes(bool is_signed, vector bytes, int count)
{
    u8s negative = is_signed ? (u8s)((i8s)bytes < 0) : (u8s){0};
    vector magnitudes = (vector)(((u8s)bytes ^ negative) - negative);
    vector quotients = {0};
    UNROLLED
    for (int shift = 0; shift < 32; shift += 8)
        quotients |= (magnitudes >> shift & 0xff) * (65536U / count + 1) >> 16 << shift;
    return (vector)(((u8s)quotients ^ negative) - negative);
}

static __attribute__((noinline)) vector divide_integers(tutti_type type, vector sum, int count)
{
    /* The count may not fit 16 bits, so each half of a 32-bit lane is divided in the whole. */
    switch (type) {
    case TUTTI_INT16:
        return join_words((vector)(((i32s)(sum << 16) >> 16) / count), (vector)(((i32s)sum >> 16) / count) << 16);
    case TUTTI_UINT16:
        return join_words((sum & 0xffff) / (uint32_t)count, (sum >> 16) / (uint32_t)count << 16);
    case TUTTI_INT32:
        return (vector)((i32s)sum / count);
    case TUTTI_UINT32:
        return sum / (uint32_t)count;
    case TUTTI_INT64:
        return (vector)((i64s)sum / (int64_t)count);
    case TUTTI_UINT64:
        return (vector)((u64s)sum / (uint64_t)count);
    default:
        return divide_bytes(type == TUTTI_INT8, sum, count);
    }
}

INLINE vector divide(tutti_type type, vector sum, const struct fold *fold)
{
    if (!type_is_float(type))
        return divide_integers(type, sum, fold->divisor);
    const double divisor = fold->weights ? fold->weights[fold->source_count] : fold->divisor;
    return type == TUTTI_FLOAT64 ? (vector)((f64s)sum / divisor) : (vector)((f32s)sum / (float)divisor);
}

INLINE vector weigh(tutti_type type, vector value, double weight)
{
    return type == TUTTI_FLOAT64 ? (vector)((f64s)value * weight) : (vector)((f32s)value * (float)weight);
}

/* A bfloat16 NaN gets no low bits, which would round it up to -0. */
INLINE vector unify_nans(tutti_type type, vector value)
{
    vector nan = type == TUTTI_FLOAT64 ? (vector)((u64s){0} + INT64_MAX)
                                       : splat(type == TUTTI_BFLOAT16 ? F32_NAN & 0xffff0000 : F32_NAN);
    return choose(equal_floats(type, value, value), value, nan);
}

/* ---- The loop ---- */

INLINE vector widen_scale(tutti_type type, size_t size, uint64_t scale)
{
    vector elements = size == 1   ? (vector)((u8s){0} + (uint8_t)scale)
                      : size == 2 ? (vector)((u16s){0} + (uint16_t)scale)
                      : size == 4 ? splat((uint32_t)scale)
                                  : (vector)((u64s){0} + scale);
    return widen(type, elements, 0);
}

INLINE void load_block(tutti_type type, size_t size, int op, const struct fold *fold, int source, size_t offset,
                       vector block[ACCUMULATORS])
{
    const unaligned_vector *elements = (const unaligned_vector *)((const char *)fold->sources[source] + offset);
    UNROLLED
    for (int i = 0; i < ACCUMULATORS; i++) {
        block[i] = widen(type, elements[i / parts_of(type)], i % parts_of(type));
        if (op == OP_SCALED_SUM)
            block[i] = multiply(type, block[i], widen_scale(type, size, fold->scales[source]));
        if (op == TUTTI_AVG && type_is_float(type) && fold->weights)
            block[i] = weigh(type, block[i], fold->weights[source]);
    }
}

INLINE void store_block(tutti_type type, const struct fold *fold, size_t offset, vector block[ACCUMULATORS])
{
    if (type == TUTTI_FLOAT64 || (type_is_float(type) && __builtin_expect(may_hold_nan(block), false))) {
        UNROLLED
        for (int i = 0; i < ACCUMULATORS; i++)
            block[i] = unify_nans(type, block[i]);
    }
    int vectors = ACCUMULATORS / parts_of(type);
    UNROLLED
    for (int i = 0; i < vectors; i++)
        block[i] = narrow(type, &block[(ptrdiff_t)i * parts_of(type)]);
    int d = 0;
    do {
        unaligned_vector *elements = (unaligned_vector *)((char *)fold->destinations[d] + offset);
        UNROLLED
        for (int i = 0; i < vectors; i++)
            elements[i] = block[i];
    } while (++d < fold->destination_count);
}

INLINE void fold_block(tutti_type type, size_t size, int op, const struct fold *fold, size_t offset)
{
    vector total[ACCUMULATORS], next[ACCUMULATORS];
    load_block(type, size, op, fold, 0, offset, total);
    for (int s = 1; s < fold->source_count; s++) {
        load_block(type, size, op, fold, s, offset, next);
        UNROLLED
        for (int i = 0; i < ACCUMULATORS; i++)
            total[i] = combine(type, op, total[i], next[i]);
    }
    if (op == TUTTI_AVG) {
        UNROLLED
        for (int i = 0; i < ACCUMULATORS; i++)
            total[i] = divide(type, total[i], fold);
    }
    store_block(type, fold, offset, total);
}

INLINE void fold_all(tutti_type type, size_t size, int op, const struct fold *call, fold_function *self)
{
    /* A copy stays in registers: for all the compiler knows, any store could change the original. */
    const struct fold fold = *call;
    size_t block_bytes = sizeof(vector) * ACCUMULATORS / parts_of(type);
    if (op != OP_SCALED_SUM && fold.source_count < 2 && !fold.weights)
        fold_one_source(call);
    else if (type_is_float(type) && !float_mode_is_default())
        fold_in_default_mode(call, self);
    else if (fold.bytes % block_bytes)
        fold_with_tail(call, self, block_bytes);
    else
        for (size_t offset = 0; offset < fold.bytes; offset += block_bytes)
            fold_block(type, size, op, &fold, offset);
}

#define FOR_EACH_OP(X, type, name, size)   \
    X(type, size, TUTTI_SUM, sum_##name)   \
    X(type, size, TUTTI_PROD, prod_##name) \
    X(type, size, TUTTI_MAX, max_##name)   \
    X(type, size, TUTTI_MIN, min_##name)   \
    X(type, size, TUTTI_AVG, avg_##name)   \
    X(type, size, OP_SCALED_SUM, scaled_sum_##name)

#define KERNEL(type, size, op, kernel)          \
    static void kernel(const struct fold *fold) \
    {                                           \
        fold_all(type, size, op, fold, kernel); \
    }
#define KERNELS(type, name, size) FOR_EACH_OP(KERNEL, type, name, size)
FOR_EACH_TYPE(KERNELS)

#define FOR_EACH_BITWISE_OP(X)              \
    X(TUTTI_UINT8, 1, TUTTI_AND, and_bytes) \
    X(TUTTI_UINT8, 1, TUTTI_OR, or_bytes)   \
    X(TUTTI_UINT8, 1, TUTTI_XOR, xor_bytes)
FOR_EACH_BITWISE_OP(KERNEL)

#define ENTRY(type, size, op, kernel) [type][op] = (kernel),
#define ENTRIES(type, name, size) FOR_EACH_OP(ENTRY, type, name, size)
fold_table FOLD_TABLE = {FOR_EACH_TYPE(ENTRIES) FOR_EACH_BITWISE_OP(ENTRY)};
