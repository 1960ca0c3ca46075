/* The reference judges the library, so it is itself held to values worked out from the formats' definitions. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collectives/reference.h"

static void known_results(void **state)
{
    (void)state;
    static const struct {
        tutti_type type;
        int op, count;
        uint64_t values[3], result;
    } cases[] = {
        {TUTTI_FLOAT16, TUTTI_SUM, 2, {0x6800, 0x3c00}, 0x6800},         /* 2048 + 1 ties to even */
        {TUTTI_FLOAT16, TUTTI_SUM, 2, {0x6801, 0x3c00}, 0x6802},         /* and so does 2050 + 1 */
        {TUTTI_FLOAT16, TUTTI_SUM, 3, {0x6800, 0x3c00, 0x3c00}, 0x6801}, /* one rounding */
        {TUTTI_FLOAT16, TUTTI_SUM, 2, {0x7bff, 0x4c00}, 0x7c00},         /* 65504 + 16 overflows */
        {TUTTI_FLOAT16, TUTTI_AVG, 2, {0x7bff, 0x7bff}, 0x7bff},
        {TUTTI_FLOAT16, TUTTI_SUM, 2, {0x03ff, 0x0001}, 0x0400},
        {TUTTI_FLOAT16, TUTTI_SUM, 1, {0xfe01}, 0xfe01},
        {TUTTI_BFLOAT16, TUTTI_PROD, 2, {0x4040, 0xc000}, 0xc0c0},
        {TUTTI_BFLOAT16, TUTTI_SUM, 2, {0x7f80, 0xff80}, 0x7fff},
        {TUTTI_FLOAT32, TUTTI_SUM, 3, {0x4b800000, 0x3f800000, 0xcb800000}, 0}, /* 2^24 + 1 - 2^24 */
        {TUTTI_FLOAT32, TUTTI_SUM, 2, {0x80000000, 0x80000000}, 0x80000000},
        {TUTTI_FLOAT32, TUTTI_MIN, 3, {0xffc00001, 0, 0x80000000}, 0x80000000},
        {TUTTI_FLOAT32, TUTTI_MAX, 3, {0x80000000, 0, 0x7fc00000}, 0},
        {TUTTI_FLOAT64, TUTTI_AVG, 3, {0x3ff0000000000000, 0, 0}, 0x3fd5555555555555},
        {TUTTI_FLOAT8_E4M3, TUTTI_SUM, 2, {0x78, 0x78}, 0x7e}, /* 256 + 256 saturates at 448 */
        {TUTTI_FLOAT8_E4M3, TUTTI_SUM, 2, {0xff, 0x38}, 0x7f},
        {TUTTI_FLOAT8_E5M2, TUTTI_SUM, 2, {0xfc, 0x3c}, 0xfb},
        {TUTTI_FLOAT8_E4M3_FNUZ, TUTTI_SUM, 2, {0x40, 0x40}, 0x48}, /* 1 + 1 */
        {TUTTI_FLOAT8_E4M3_FNUZ, TUTTI_PROD, 2, {0xc0, 0}, 0},      /* it has no -0 */
        {TUTTI_FLOAT8_E5M2_FNUZ, TUTTI_SUM, 2, {0x80, 0x40}, 0x80},
        {TUTTI_FLOAT8_E5M2_FNUZ, TUTTI_PROD, 2, {0x44, 0x48}, 0x4c}, /* 2 * 4 */
        {TUTTI_INT8, TUTTI_AVG, 2, {0xfb, 0x02}, 0xff},              /* -3 / 2 */
        {TUTTI_INT8, TUTTI_MAX, 2, {0x80, 0x7f}, 0x7f},
        {TUTTI_UINT8, TUTTI_AVG, 2, {200, 100}, 22},
        {TUTTI_UINT64, TUTTI_MIN, 2, {UINT64_MAX, 5}, 5},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_int_equal(reference_reduce(cases[i].type, cases[i].op, cases[i].values, NULL, cases[i].count),
                         cases[i].result);
}

static void scaled_products_are_not_rounded_to_the_type(void **state)
{
    (void)state;
    const uint64_t values[] = {0x7bff, 0xfbff}, scales[] = {0x4200, 0x4000}; /* 3 * 65504 - 2 * 65504 */
    assert_int_equal(reference_reduce(TUTTI_FLOAT16, SCALED_NOW, values, scales, 2), 0x7bff);
}

/* Sums of a few E4M3 values are exact in float32, so no values can show their order. */
static void the_values_show_the_order_of_a_sum(void **state)
{
    (void)state;
    for (tutti_type type = TUTTI_FLOAT16; type <= TUTTI_FLOAT8_E5M2; type++) {
        int differences = 0;
        for (uint64_t column = 0; column < 1000; column++) {
            uint64_t in_order[3], rotated[3];
            for (int rank = 0; rank < 3; rank++)
                in_order[rank] = rotated[(rank + 1) % 3] = reference_value(type, rank, column);
            differences += reference_reduce(type, TUTTI_SUM, in_order, NULL, 3) !=
                           reference_reduce(type, TUTTI_SUM, rotated, NULL, 3);
        }
        assert_true(differences >= 5 || type == TUTTI_FLOAT8_E4M3);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_results),
        cmocka_unit_test(scaled_products_are_not_rounded_to_the_type),
        cmocka_unit_test(the_values_show_the_order_of_a_sum),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
