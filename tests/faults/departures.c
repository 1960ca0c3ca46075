/* What a communicator keeps of a peer that has left. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "health/health.h"

static void a_long_host_name_is_kept_whole(void **state)
{
    (void)state;
    static struct status_page page;
    const char *how = "exited or was killed (process 1234567 on ip-10-200-100-100.eu-central-1.compute.internal)";
    static const struct backend without_streams;
    struct device device = {.backend = &without_streams};
    const tutti_options options = {0};
    struct queue queue = {.status_page = &page};
    struct health *health;
    struct bootstrap_events events;
    assert_int_equal(health_create(&device, &options, "a test", (struct health_callbacks){0}, &health), TUTTI_OK);
    health_list(health, &(tutti_id){0}, 0, 2, 0);
    assert_int_equal(health_prepare(health, &queue, &events), TUTTI_OK);
    assert_null(health_how_left(health, 1));

    events.gone(events.user, 1, how);
    assert_true(health_has_departed(health, 1));
    assert_string_equal(health_how_left(health, 1), how);

    health_unlist(health);
    health_close(health);
    health_free(health);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_long_host_name_is_kept_whole)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
