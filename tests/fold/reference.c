#include "reference.h"

#include <math.h>
#include <stdbool.h>

static const struct format {
    int bits, mantissa_bits, bias;
    uint64_t largest; /* the code of the largest finite value */
    bool has_infinity, saturates;
    bool fnuz; /* the code of -0 is its one NaN */
} formats[TYPE_COUNT] = {
    [TUTTI_FLOAT16] = {16, 10, 15, 0x7bff, true, false, false},
    [TUTTI_BFLOAT16] = {16, 7, 127, 0x7f7f, true, false, false},
    [TUTTI_FLOAT32] = {32, 23, 127, 0x7f7fffff, true, false, false},
    [TUTTI_FLOAT64] = {64, 52, 1023, 0x7fefffffffffffff, true, false, false},
    [TUTTI_FLOAT8_E4M3] = {8, 3, 7, 0x7e, false, true, false},
    [TUTTI_FLOAT8_E5M2] = {8, 2, 15, 0x7b, true, true, false},
    [TUTTI_FLOAT8_E4M3_FNUZ] = {8, 3, 8, 0x7f, false, true, true},
    [TUTTI_FLOAT8_E5M2_FNUZ] = {8, 2, 16, 0x7f, false, true, true},
};

static double decode(const struct format *format, uint64_t element)
{
    uint64_t sign = 1ULL << (format->bits - 1), unit = 1ULL << format->mantissa_bits;
    uint64_t code = element & (sign - 1), fraction = code & (unit - 1);
    int exponent = (int)(code >> format->mantissa_bits);
    double magnitude;
    if (format->fnuz && code == 0 && element & sign)
        magnitude = NAN;
    else if (code > format->largest)
        magnitude = format->has_infinity && code == format->largest + 1 ? INFINITY : NAN;
    else if (exponent == 0)
        magnitude = ldexp((double)fraction, 1 - format->bias - format->mantissa_bits);
    else
        magnitude = ldexp((double)(unit + fraction), exponent - format->bias - format->mantissa_bits);
    return element & sign ? -magnitude : magnitude;
}

static uint64_t encode(const struct format *format, double value)
{
    uint64_t sign = 1ULL << (format->bits - 1);
    uint64_t overflow = format->saturates ? format->largest : format->largest + 1;
    if (isnan(value))
        return format->fnuz ? sign : sign - 1;
    uint64_t code = overflow;
    if (isfinite(value)) {
        int least = 1 - format->bias;
        int exponent = value != 0 && ilogb(value) > least ? ilogb(value) : least;
        uint64_t units = (uint64_t)llrint(ldexp(fabs(value), format->mantissa_bits - exponent));
        code = ((uint64_t)(exponent - least) << format->mantissa_bits) + units;
    }
    return (signbit(value) && (code || !format->fnuz) ? sign : 0) | (code > format->largest ? overflow : code);
}

static double float_step(int op, double a, double b)
{
    if (op != TUTTI_MAX && op != TUTTI_MIN)
        return op == TUTTI_PROD ? a * b : a + b;
    if (isnan(a) || isnan(b))
        return isnan(a) ? b : a;
    bool a_is_less = a < b || (a == b && signbit(a));
    return a_is_less == (op == TUTTI_MIN) ? a : b;
}

/* A double has over twice a float's digits, so one operation in double, then rounded, is that operation in float. */
static double accumulated(const struct format *format, double value)
{
    return format->bits == 64 ? value : (float)value;
}

static uint64_t fold_floats(const struct format *format, int op, const uint64_t *elements, const uint64_t *scales,
                            int count)
{
    double total = 0;
    for (int s = 0; s < count; s++) {
        double value = decode(format, elements[s]);
        if (op == OP_SCALED_SUM)
            value = accumulated(format, value * decode(format, scales[s]));
        total = s == 0 ? value : accumulated(format, float_step(op, total, value));
    }
    return encode(format, op == TUTTI_AVG ? accumulated(format, total / count) : total);
}

static __int128 integer_value(tutti_type type, uint64_t element)
{
    switch (type) {
    case TUTTI_INT8:
        return (int8_t)element;
    case TUTTI_UINT8:
        return (uint8_t)element;
    case TUTTI_INT32:
        return (int32_t)element;
    case TUTTI_UINT32:
        return (uint32_t)element;
    case TUTTI_INT64:
        return (int64_t)element;
    default:
        return element;
    }
}

static uint64_t wrap(tutti_type type, uint64_t value)
{
    return value & UINT64_MAX >> (64 - 8 * tutti_type_size(type));
}

static uint64_t fold_integers(tutti_type type, int op, const uint64_t *elements, const uint64_t *scales, int count)
{
    uint64_t total = op == OP_SCALED_SUM ? elements[0] * scales[0] : elements[0];
    for (int s = 1; s < count; s++) {
        if (op == TUTTI_PROD)
            total *= elements[s];
        else if (op == OP_SCALED_SUM)
            total += elements[s] * scales[s];
        else if (op == TUTTI_SUM || op == TUTTI_AVG)
            total += elements[s];
        else if ((integer_value(type, elements[s]) < integer_value(type, total)) == (op == TUTTI_MIN))
            total = elements[s];
    }
    return wrap(type, op == TUTTI_AVG ? (uint64_t)(integer_value(type, total) / count) : total);
}

uint64_t reference_fold(tutti_type type, int op, const uint64_t *elements, const uint64_t *scales, int count)
{
    if (count == 1 && op != OP_SCALED_SUM)
        return elements[0];
    if (formats[type].bits)
        return fold_floats(&formats[type], op, elements, scales, count);
    return fold_integers(type, op, elements, scales, count);
}

double reference_float(tutti_type type, uint64_t element)
{
    return decode(&formats[type], element);
}

uint64_t reference_element(tutti_type type, double value)
{
    return formats[type].bits ? encode(&formats[type], value) : wrap(type, (uint64_t)llrint(value));
}
