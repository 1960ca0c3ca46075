#include "collectives/reference.h"

#include <math.h>

static const struct format {
    int bits;
    int fraction_bits; /* 0 for an integer */
    bool is_signed;
    uint64_t largest; /* the bits of the largest finite float */
    bool fnuz;        /* its bias is one more, and the bits of -0 are its only NaN */
} formats[NO_TYPE] = {
    [TUTTI_INT8] = {8, 0, true, 0, false},
    [TUTTI_UINT8] = {8, 0, false, 0, false},
    [TUTTI_INT32] = {32, 0, true, 0, false},
    [TUTTI_UINT32] = {32, 0, false, 0, false},
    [TUTTI_INT64] = {64, 0, true, 0, false},
    [TUTTI_UINT64] = {64, 0, false, 0, false},
    [TUTTI_FLOAT16] = {16, 10, true, 0x7bff, false},
    [TUTTI_FLOAT32] = {32, 23, true, 0x7f7fffff, false},
    [TUTTI_FLOAT64] = {64, 52, true, 0x7fefffffffffffff, false},
    [TUTTI_BFLOAT16] = {16, 7, true, 0x7f7f, false},
    [TUTTI_FLOAT8_E4M3] = {8, 3, true, 0x7e, false},
    [TUTTI_FLOAT8_E5M2] = {8, 2, true, 0x7b, false},
    [TUTTI_FLOAT8_E4M3_FNUZ] = {8, 3, true, 0x7f, true},
    [TUTTI_FLOAT8_E5M2_FNUZ] = {8, 2, true, 0x7f, true},
    [TUTTI_INT16] = {16, 0, true, 0, false},
    [TUTTI_UINT16] = {16, 0, false, 0, false},
};

size_t reference_width(tutti_type type)
{
    return (size_t)formats[type].bits / 8;
}

bool reference_is_float(tutti_type type)
{
    return formats[type].fraction_bits;
}

const char *reference_op_name(int op)
{
    static const char *const names[NO_OP] = {"sum", "prod", "max", "min", "avg", "scaled", "scaled_on_device",
                                             "and", "or",   "xor"};
    return names[op];
}

uint64_t mix(uint64_t a, uint64_t b)
{
    uint64_t x = a * 0x9e3779b97f4a7c15 + b + 1;
    for (int round = 0; round < 3; round++)
        x = (x ^ x >> 29) * 0xd1342543de82ef95;
    return x ^ x >> 32;
}

static uint64_t sign_bit(const struct format *f)
{
    return (uint64_t)1 << (f->bits - 1);
}

static uint64_t all_ones(const struct format *f)
{
    return UINT64_MAX >> (64 - f->bits);
}

static int lowest_exponent(const struct format *f)
{
    return 2 - (1 << (f->bits - f->fraction_bits - 2)) - f->fnuz;
}

static double decode(const struct format *f, uint64_t bits)
{
    uint64_t magnitude = bits & (sign_bit(f) - 1), one = (uint64_t)1 << f->fraction_bits;
    int exponent = (int)(magnitude / one);
    double value;
    if (f->fnuz && magnitude == 0 && bits & sign_bit(f))
        value = NAN;
    else if (magnitude > f->largest)
        value = magnitude % one ? NAN : INFINITY;
    else if (exponent == 0)
        value = ldexp((double)magnitude, lowest_exponent(f) - f->fraction_bits);
    else
        value = ldexp((double)(one + magnitude % one), lowest_exponent(f) + exponent - 1 - f->fraction_bits);
    return bits & sign_bit(f) ? -value : value;
}

static uint64_t encode(const struct format *f, double value)
{
    if (isnan(value))
        return f->fnuz ? sign_bit(f) : sign_bit(f) - 1;
    uint64_t magnitude = UINT64_MAX;
    if (isfinite(value)) {
        int exponent = value != 0 && ilogb(value) > lowest_exponent(f) ? ilogb(value) : lowest_exponent(f);
        uint64_t steps = (uint64_t)nearbyint(ldexp(fabs(value), f->fraction_bits - exponent));
        magnitude = ((uint64_t)(exponent - lowest_exponent(f)) << f->fraction_bits) + steps;
    }
    if (magnitude > f->largest)
        magnitude = f->bits == 8 ? f->largest : f->largest + 1;
    return magnitude | (signbit(value) && (magnitude || !f->fnuz) ? sign_bit(f) : 0);
}

/* A double has more than twice a float's digits, so rounding its sum, product or quotient gives the float's own. */
static double accumulate(const struct format *f, double value)
{
    return f->bits == 64 ? value : (float)value;
}

static bool float_below(double a, double b)
{
    return a < b || (a == b && signbit(a) && !signbit(b));
}

static uint64_t reduce_floats(const struct format *f, int op, const uint64_t *values, const uint64_t *scales, int count)
{
    double result = 0;
    for (int i = 0; i < count; i++) {
        double value = decode(f, values[i]);
        if (reference_is_scaled(op))
            value = accumulate(f, value * decode(f, scales[i]));
        if (i == 0)
            result = value;
        else if (op == TUTTI_MAX)
            result = isnan(result) || float_below(result, value) ? value : result;
        else if (op == TUTTI_MIN)
            result = isnan(result) || float_below(value, result) ? value : result;
        else
            result = accumulate(f, op == TUTTI_PROD ? result * value : result + value);
    }
    return encode(f, op == TUTTI_AVG ? accumulate(f, result / count) : result);
}

static uint64_t reduce_integers(const struct format *f, int op, const uint64_t *values, const uint64_t *scales,
                                int count)
{
    uint64_t sign = f->is_signed ? sign_bit(f) : 0, result = 0;
    for (int i = 0; i < count; i++) {
        uint64_t value = reference_is_scaled(op) ? values[i] * scales[i] : values[i];
        if (i == 0)
            result = value;
        else if (op == TUTTI_MAX)
            result = (value ^ sign) > (result ^ sign) ? value : result;
        else if (op == TUTTI_MIN)
            result = (value ^ sign) < (result ^ sign) ? value : result;
        else if (op >= BITWISE_AND)
            result = op == BITWISE_AND ? result & value : op == BITWISE_OR ? result | value : result ^ value;
        else
            result = op == TUTTI_PROD ? result * value : result + value;
    }
    result &= all_ones(f);
    if (op == TUTTI_AVG)
        result = result & sign ? -((-result & all_ones(f)) / (uint64_t)count) : result / (uint64_t)count;
    return result & all_ones(f);
}

uint64_t reference_reduce(tutti_type type, int op, const uint64_t *values, const uint64_t *scales, int count)
{
    if (count == 1 && !reference_is_scaled(op))
        return values[0];
    const struct format *f = &formats[type];
    return (f->fraction_bits ? reduce_floats : reduce_integers)(f, op, values, scales, count);
}

double reference_float(tutti_type type, uint64_t element)
{
    return decode(&formats[type], element);
}

uint64_t reference_element(tutti_type type, double value)
{
    const struct format *f = &formats[type];
    return f->fraction_bits ? encode(f, value) : (uint64_t)llrint(value) & all_ones(f);
}

bool reference_is_poison(tutti_type type, uint64_t bits)
{
    const struct format *f = &formats[type];
    return f->fraction_bits ? isnan(decode(f, bits)) : bits == all_ones(f);
}

/* Of either sign, between 1/4 and 4, with a full fraction. */
static uint64_t moderate_float(const struct format *f, uint64_t random)
{
    uint64_t fraction = random & (((uint64_t)1 << f->fraction_bits) - 1);
    return encode(f, ldexp(random >> 63 ? -1 : 1, (int)(random >> 61 & 3) - 2)) | fraction;
}

static uint64_t float_value(const struct format *f, int rank, uint64_t kind, uint64_t random)
{
    uint64_t sign = random >> 63 ? sign_bit(f) : 0, normal = (uint64_t)1 << f->fraction_bits;
    uint64_t nan = sign_bit(f) - 1;
    const uint64_t special[] = {0, 1, normal - 1, normal, f->largest, f->largest + 1, nan, nan - 1};
    switch (kind % 16) {
    case 0:
    case 1:
    case 2:
        return random & all_ones(f);
    case 3:
        return sign | special[random % 8];
    case 4: /* one special value on all ranks */
        return sign | special[kind / 16 % 8];
    case 5: /* one rank's special value among plain ones */
        return (kind / 16 + (uint64_t)rank) % 4 ? moderate_float(f, random) : sign | special[random % 8];
    case 6:
        return sign_bit(f);
    case 7:
        return sign | random % (2 * normal);
    case 8:
    case 9: /* what is added while the large value stands is lost */
        return random >> 32 & 1 ? sign | (f->largest - normal) : sign | (1 + random % normal);
    default:
        return moderate_float(f, random);
    }
}

static uint64_t integer_value(const struct format *f, uint64_t kind, uint64_t random)
{
    const uint64_t special[] = {0, 1, all_ones(f), sign_bit(f), sign_bit(f) - 1};
    switch (kind % 4) {
    case 0:
        return special[random % 5];
    case 1:
        return (random % 23 - 11) & all_ones(f);
    case 2: /* a product of odd numbers does not wrap to 0 */
        return (random | 1) & all_ones(f);
    default:
        return random & all_ones(f);
    }
}

uint64_t reference_value(tutti_type type, int rank, uint64_t column)
{
    const struct format *f = &formats[type];
    uint64_t kind = mix(column, type), random = mix(kind, (uint64_t)rank);
    return f->fraction_bits ? float_value(f, rank, kind, random) : integer_value(f, kind, random);
}

uint64_t reference_scale(tutti_type type, int rank)
{
    const struct format *f = &formats[type];
    uint64_t random = mix(type + 1000, (uint64_t)rank);
    return f->fraction_bits ? moderate_float(f, random) : (random | 1) & all_ones(f);
}
