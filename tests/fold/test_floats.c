/* kernels/prims/floats.h, which GPUs run, against the formats' definitions. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "collectives/reference_arithmetic.h"
#include "kernels/norm/values.h"

static struct float8_format format_of(tutti_type type)
{
    return (struct float8_format){type == TUTTI_FLOAT8_E4M3 || type == TUTTI_FLOAT8_E4M3_FNUZ ? 3 : 2,
                                  type >= TUTTI_FLOAT8_E4M3_FNUZ};
}

static void every_byte_widens(void **state)
{
    (void)state;
    for (tutti_type type = TUTTI_FLOAT8_E4M3; type <= TUTTI_FLOAT8_E5M2_FNUZ; type++) {
        for (uint32_t byte = 0; byte < 256; byte++) {
            const float expected = (float)reference_float(type, byte);
            assert_int_equal(bits_of(float8_widen(format_of(type), byte | 0xa5c3e100)),
                             isnan(expected) ? FLOAT_NAN : bits_of(expected));
        }
    }
}

/* Every value of these formats, and every tie between two, has its low 15 bits clear. So this takes them all, with the
 * floats on either side. */
static void every_tie_and_its_neighbours_narrow(void **state)
{
    (void)state;
    for (uint32_t high = 0; high < 1 << 17; high++) {
        for (uint32_t near = 0; near < 3; near++) {
            const float value = float_of((high << 15) + near - 1);
            assert_int_equal(bfloat16_narrow(value), reference_element(TUTTI_BFLOAT16, value));
            for (tutti_type type = TUTTI_FLOAT8_E4M3; type <= TUTTI_FLOAT8_E5M2_FNUZ; type++)
                assert_int_equal(float8_narrow(format_of(type), value), reference_element(type, value));
        }
    }
}

/* The same for the norm's float16 on the CPU, whose ties have 12 low bits clear. */
static void every_float16_widens_and_every_tie_narrows(void **state)
{
    (void)state;
    for (uint32_t half = 0; half < 1 << 16; half++) {
        const float expected = (float)reference_float(TUTTI_FLOAT16, half),
                    widened = widen_float16s(all_words(half))[0];
        assert_true(isnan(expected) ? isnan(widened) : bits_of(widened) == bits_of(expected));
    }
    for (uint32_t near = 0; near < 3 << 20; near++) {
        const float value = float_of((near / 3 << 12) + near % 3 - 1);
        assert_int_equal(narrow_float16s(all_values(value).first)[0], reference_element(TUTTI_FLOAT16, value));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_byte_widens),
        cmocka_unit_test(every_tie_and_its_neighbours_narrow),
        cmocka_unit_test(every_float16_widens_and_every_tie_narrows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
