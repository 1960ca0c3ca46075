/* test_faults [--full] [PATTERN]: the short form of each test, or the long one. $TEST_SEED draws other trials. */
#include <setjmp.h>
#include <stdarg.h>

#include "faults/faults.h"

#include <cmocka.h>

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_is_killed_at_any_moment),
        cmocka_unit_test(a_rank_is_stopped_at_any_moment),
        cmocka_unit_test(one_request_is_refused),
        cmocka_unit_test(all_requests_are_refused_from_one_on),
        cmocka_unit_test(a_lack_of_descriptors_is_no_death),
        cmocka_unit_test(communicators_come_and_go),
        cmocka_unit_test(a_member_dies_before_it_joins_a_child),
        cmocka_unit_test(a_member_may_leave_once_it_has_made_a_child),
        cmocka_unit_test(all_hear_of_a_rank_that_has_no_device),
        cmocka_unit_test(an_abort_stops_a_split_that_is_just_beginning),
        cmocka_unit_test(an_abort_ends_a_destroy_that_waits),
        cmocka_unit_test(peers_keep_the_regions_of_a_rank_that_failed),
        cmocka_unit_test(a_group_that_gets_no_thread_fails_its_communicators),
        cmocka_unit_test(a_forked_child_is_refused_and_harms_nothing),
        cmocka_unit_test(a_newer_caller_learns_how_much_was_filled),
        ACROSS(a_rank_is_killed_at_any_moment, "abbc"),
        ACROSS(a_rank_is_stopped_at_any_moment, "abbc"),
        ACROSS(one_request_is_refused, "aba"),
        ACROSS(all_requests_are_refused_from_one_on, "aba"),
        ACROSS(init_raises_the_soft_limit_of_descriptors, "aba"),
        ACROSS(a_lack_of_descriptors_is_no_death, "aba"),
        ACROSS(communicators_come_and_go, "abbc"),
        ACROSS(all_hear_of_a_rank_that_has_no_device, "abc"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
