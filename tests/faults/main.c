/* test_faults [--full] [PATTERN]: the short form of each test, or the long one. $TEST_SEED draws other trials. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "faults/faults.h"

#include <cmocka.h>

bool run_in_full;
uint64_t first_seed;

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--full") == 0)
            run_in_full = true;
        else
            cmocka_set_test_filter(argv[i]);
    }
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    const char *seed = getenv("TEST_SEED");
    first_seed = seed ? strtoull(seed, NULL, 0) : 0;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_is_killed_at_any_moment),
        cmocka_unit_test(a_rank_is_stopped_at_any_moment),
        cmocka_unit_test(one_request_is_refused),
        cmocka_unit_test(all_requests_are_refused_from_one_on),
        cmocka_unit_test(communicators_come_and_go),
        cmocka_unit_test(a_member_dies_before_it_joins_a_child),
        cmocka_unit_test(a_member_may_leave_once_it_has_made_a_child),
        cmocka_unit_test(an_abort_stops_a_split_that_is_just_beginning),
        cmocka_unit_test(peers_keep_the_regions_of_a_rank_that_failed),
        cmocka_unit_test(a_group_that_gets_no_thread_fails_its_communicators),
        cmocka_unit_test(a_newer_caller_learns_how_much_was_filled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
