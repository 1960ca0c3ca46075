/* How calls are named, and which of them count as the same call. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "abi/plan.h"
#include "health/call_text.h"

/* Cases with one `call` differ only in what the collective ignores, or in the algorithm. */
static void calls_are_the_same_if_the_user_could_not_tell_them_apart(void **state)
{
    (void)state;
    const struct {
        int call;
        struct signature signature;
        const char *text;
    } cases[] = {
        {0, signature_make(TUTTI_ALL_REDUCE, 10, TUTTI_FLOAT32, TUTTI_SUM, 0, 0), "all_reduce(count 10, float32, sum)"},
        {0, signature_make(TUTTI_ALL_REDUCE, 10, TUTTI_FLOAT32, TUTTI_SUM, 3, 1), "all_reduce(count 10, float32, sum)"},
        {1, signature_make(TUTTI_ALL_REDUCE, 11, TUTTI_FLOAT32, TUTTI_SUM, 0, 0), "all_reduce(count 11, float32, sum)"},
        {2, signature_make(TUTTI_ALL_REDUCE, 10, TUTTI_INT32, TUTTI_SUM, 0, 0), "all_reduce(count 10, int32, sum)"},
        {3, signature_make(TUTTI_ALL_REDUCE, 10, TUTTI_INT32, TUTTI_MAX, 0, 0), "all_reduce(count 10, int32, max)"},
        {4, signature_make(TUTTI_BROADCAST, 8, TUTTI_UINT8, OP_COPY, 1, 0), "broadcast(8 bytes, root 1)"},
        {5, signature_make(TUTTI_BROADCAST, 8, TUTTI_UINT8, OP_COPY, 2, 0), "broadcast(8 bytes, root 2)"},
        {6, signature_make(TUTTI_BROADCAST, 8, TUTTI_UINT8, TUTTI_SUM, 2, 0), "broadcast(count 8, uint8, root 2)"},
        {7, signature_make(TUTTI_ALL_TO_ALL_V, 1, TUTTI_INT8, TUTTI_SUM, 0, 0), "all_to_all_v(int8)"},
        {7, signature_make(TUTTI_ALL_TO_ALL_V, 2, TUTTI_INT8, TUTTI_MAX, 0, 0), "all_to_all_v(int8)"},
        {8, signature_make(TUTTI_BARRIER, 0, TUTTI_INT8, TUTTI_SUM, 0, 0), "barrier"},
        {8, signature_make(TUTTI_BARRIER, 0, TUTTI_UINT8, OP_COPY, 0, 0), "barrier"},
        {9, signature_make(TUTTI_SEND, 40, TUTTI_FLOAT32, TUTTI_SUM, 0, 0), "send(count 10, float32)"},
    };
    const size_t count = sizeof cases / sizeof *cases;
    for (size_t i = 0; i < count; i++) {
        char text[CALL_TEXT_BYTES];
        assert_string_equal(call_text(cases[i].signature, text), cases[i].text);
        for (size_t j = 0; j < count; j++)
            assert_int_equal(same_user_call(cases[i].signature, cases[j].signature), cases[i].call == cases[j].call);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(calls_are_the_same_if_the_user_could_not_tell_them_apart)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
