/* The executor's credits. One that nobody waits for may still be on the network two calls later, and would then
 * overwrite another peer's credit in the same word. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "kernels/plan/executor.h"

enum { INSTANCES = 3, PIECE = 16 };

static void check_instance(const struct plan_arguments *arguments, int instance, uint16_t messages)
{
    const struct team team = {.context = &arguments->context, .index = instance};
    struct term term = {.messages = messages, .place = PLACE_REMOTE};
    uint32_t given = 0, awaited = 0;
    for (uint32_t round = 0; offset_in_chunk(&team, arguments, round) < arguments->chunk; round++) {
        for (term.message = 0; term.message < messages; term.message++) {
            const struct operand operand = resolve_term(&team, arguments, term, round, NO_MULTICAST);
            given += operand.is_reused;
            awaited += operand.message >= CHANNEL_SLOTS;
        }
    }
    assert_int_equal(given, awaited);
}

static void every_credit_is_awaited(void **state)
{
    (void)state;
    static char slots[CHANNEL_SLOTS];
    struct plan_arguments arguments = {.instances = INSTANCES, .piece = PIECE, .remote.slots = slots};
    for (arguments.chunk = 1; arguments.chunk <= 5 * INSTANCES * PIECE; arguments.chunk++) {
        arguments.rounds = divide_up(arguments.chunk, INSTANCES * PIECE);
        for (int instance = 0; instance < INSTANCES; instance++)
            for (uint16_t messages = 1; messages <= 3; messages++)
                check_instance(&arguments, instance, messages);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_credit_is_awaited)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
