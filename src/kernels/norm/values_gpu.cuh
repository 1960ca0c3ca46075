/* kernels/norm/values.h for GPUs. */
#ifndef TUTTI_KERNELS_NORM_VALUES_GPU_CUH
#define TUTTI_KERNELS_NORM_VALUES_GPU_CUH

#define FOR_EACH_VALUE(v, count) UNROLLED for (int v = 0; v < (count); v++)
#define EACH_VALUE(function, a, b) each_value(a, b, [](float x, float y) { return function(x, y); })

template <class Function>
DEVICE struct values each_value(struct values a, struct values b, Function function)
{
    FOR_EACH_VALUE (v, MOST_VALUES)
        a.at[v] = function(a.at[v], b.at[v]);
    return a;
}

DEVICE struct values all_values(float value)
{
    return {{value, value, value, value, value, value, value, value}};
}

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

GENERIC uint64_t narrow_to_e4m3(ARITHMETIC, int, struct values values)
{
    return InPairs<Float8<3>>::narrow(values.at, TUTTI_FLOAT8_E4M3);
}

GENERIC float sum_of_values(ARITHMETIC, int, struct values values)
{
    UNROLLED for (int half = ARITHMETIC::LANES; half; half /= 2)
    {
        FOR_EACH_VALUE (v, half)
            values.at[v] = sum_of(values.at[v], values.at[half + v]);
    }
    return values.at[0];
}

GENERIC float largest_of_values(ARITHMETIC, int, struct values values)
{
    float largest = 0;
    FOR_EACH_VALUE (v, 2 * ARITHMETIC::LANES)
        largest = greater_of(largest, float_of(bits_of(values.at[v]) & ~FLOAT_SIGN));
    return largest;
}

#endif
