/* Programs that were built against other releases of the structs that begin with `size`. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#undef fail /* base/error.h has its own */
#include "base/sized_struct.h"

/* As they were in the first release. These never change. */
struct first_options {
    size_t size;
    int backend, device, nonblocking, min_blocks, max_blocks, reserved;
    double timeout;
    const char *name;
};

struct first_comm_info {
    size_t size;
    int backend, device, nonblocking, max_blocks, ranks_on_device, prefers_fnuz;
    uint64_t memory, launches;
};

struct first_choice {
    size_t size;
    const char *algorithm;
    double microseconds;
    int blocks, reserved;
};

struct first_plan_info {
    size_t size;
    const char *name, *declined;
    int collective, ranks, root, chunks, blocks, steps;
    uint64_t min_bytes, max_bytes;
};

struct first_moe_options {
    size_t size;
    int experts, top_k, hidden, max_tokens, type, layout, row_bytes, scale_bytes, alignment, slots;
};

struct first_moe_arrays {
    size_t size, rows;
    void *tokens, *scales, *expert_ids, *weights, *counts, *offsets, *results;
};

struct first_call_options {
    size_t size;
    const char *algorithms;
    int min_blocks, max_blocks;
    uint64_t flags;
    void *launch_event;
};

struct first_setting {
    size_t size;
    const char *name, *text, *place;
    double number;
    int is_number, reserved;
};

/* More than any struct will have. */
enum { LONGER = 1024, UNTOUCHED = 0x5a };

/* Zeros, with `size` in front. To touch the byte after them is a crash. Valid until the next call. */
static void *before_a_guard_page(size_t size)
{
    static char *pages;
    const size_t page = (size_t)getpagesize();
    if (!pages) {
        pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        assert_int_equal(mprotect(pages + page, page, PROT_NONE), 0);
    }
    size_t *start = memset(pages + page - size, 0, size);
    *start = size;
    return start;
}

static void a_program_of_the_first_release_works(void **state)
{
    (void)state;
    struct first_options *options = before_a_guard_page(sizeof *options);
    options->backend = TUTTI_BACKEND_CPU;
    options->min_blocks = options->max_blocks = 1;
    options->name = "old";
    tutti_comm *comm;
    assert_int_equal(tutti_comm_create(NULL, 0, 1, (tutti_options *)options, &comm), TUTTI_OK);
    tutti_plan *plan;
    assert_int_equal(tutti_plan_generate("ring", TUTTI_ALL_GATHER, (const int[]){3}, 1, 0, &plan), TUTTI_OK);

    struct first_comm_info *info = before_a_guard_page(sizeof *info);
    assert_int_equal(tutti_comm_query(comm, (tutti_comm_info *)info), TUTTI_OK);
    assert_true(info->size == sizeof *info && info->backend == TUTTI_BACKEND_CPU && info->ranks_on_device == 1);

    struct first_choice *choice = before_a_guard_page(sizeof *choice);
    assert_int_equal(tutti_explain(comm, TUTTI_ALL_REDUCE, 8, TUTTI_INT8, TUTTI_SUM, 0, (tutti_choice *)choice),
                     TUTTI_OK);
    assert_true(choice->size == sizeof *choice && choice->algorithm && choice->blocks == 1);

    struct first_plan_info *facts = before_a_guard_page(sizeof *facts);
    assert_int_equal(tutti_plan_query(plan, (tutti_plan_info *)facts), TUTTI_OK);
    assert_true(facts->size == sizeof *facts && facts->collective == TUTTI_ALL_GATHER && facts->ranks == 3);
    assert_true(facts->max_bytes == UINT64_MAX);
    tutti_plan_destroy(plan);
    tutti_comm_destroy(comm);
}

static void *longer_struct(void)
{
    size_t *given = before_a_guard_page(LONGER);
    memset(given + 1, UNTOUCHED, LONGER - sizeof *given);
    return given;
}

static void check_filled(const void *given, size_t known)
{
    assert_int_equal(struct_size(given), known);
    for (size_t at = known; at < LONGER; at++)
        assert_int_equal(((const char *)given)[at], UNTOUCHED);
}

static void a_program_of_a_later_release_keeps_the_fields_that_we_lack(void **state)
{
    (void)state;
    tutti_options *options = before_a_guard_page(LONGER);
    options->backend = TUTTI_BACKEND_CPU;
    tutti_comm *comm;
    assert_int_equal(tutti_comm_create(NULL, 0, 1, options, &comm), TUTTI_OK);
    tutti_plan *plan;
    assert_int_equal(tutti_plan_generate("ring", TUTTI_ALL_GATHER, (const int[]){3}, 1, 0, &plan), TUTTI_OK);
    void *given;
    assert_int_equal(tutti_comm_query(comm, given = longer_struct()), TUTTI_OK);
    check_filled(given, sizeof(tutti_comm_info));
    assert_int_equal(tutti_explain(comm, TUTTI_BARRIER, 0, TUTTI_INT8, TUTTI_SUM, 0, given = longer_struct()),
                     TUTTI_OK);
    check_filled(given, sizeof(tutti_choice));
    assert_int_equal(tutti_plan_query(plan, given = longer_struct()), TUTTI_OK);
    check_filled(given, sizeof(tutti_plan_info));
    tutti_plan_destroy(plan);
    tutti_comm_destroy(comm);
}

/* The library's side after a struct has grown, which the real ones may not have done yet. */
static void a_struct_that_has_grown_is_read_and_filled_as_far_as_the_caller_has_it(void **state)
{
    (void)state;
    struct {
        size_t size;
        double old, added;
    } own = {sizeof own, 0, 7};
    struct {
        size_t size;
        double old;
    } *given = before_a_guard_page(sizeof *given);
    given->old = 2;
    assert_int_equal(struct_read_bytes("call", "given", given, sizeof *given, &own, sizeof own), TUTTI_OK);
    assert_true(own.size == sizeof own && own.old == 2 && own.added == 7);
    own.old = 3;
    struct_fill(given, &own);
    assert_true(given->size == sizeof *given && given->old == 3);
    const size_t wrong[] = {0, sizeof *given - 8, sizeof *given + 1, SIZE_MAX - 7};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        given->size = wrong[i];
        assert_int_equal(struct_read_bytes("call", "given", given, sizeof *given, &own, sizeof own),
                         TUTTI_ERROR_ARGUMENT);
    }
}

#if __GNUC__ >= 11
#define clear_padding(pointer) __builtin_clear_padding(pointer)
#else
#define clear_padding(pointer) skip()
#endif

static bool has_padding(const char *type, const void *filled, size_t size)
{
    const bool has = memchr(filled, 0, size);
    if (has)
        print_error("%s has padding; fill it with a reserved field\n", type);
    return has;
}

/* An older library refuses any byte that it does not know unless it is 0, and padding may hold anything. */
#define CHECK_MAY_GROW(type, first, init)                                   \
    do {                                                                    \
        static const type fresh = init;                                     \
        assert_int_equal(FIRST_RELEASE_SIZE(&fresh), sizeof(struct first)); \
        for (size_t at = sizeof(struct first); at < sizeof fresh; at++)     \
            assert_int_equal(((const char *)&fresh)[at], 0);                \
        type filled;                                                        \
        memset(&filled, 1, sizeof filled);                                  \
        clear_padding(&filled);                                             \
        assert_false(has_padding(#type, &filled, sizeof filled));           \
    } while (0)

static void added_fields_start_as_zero_and_leave_no_padding(void **state)
{
    (void)state;
    CHECK_MAY_GROW(tutti_options, first_options, TUTTI_OPTIONS_INIT);
    CHECK_MAY_GROW(tutti_comm_info, first_comm_info, TUTTI_COMM_INFO_INIT);
    CHECK_MAY_GROW(tutti_moe_options, first_moe_options, TUTTI_MOE_OPTIONS_INIT);
    CHECK_MAY_GROW(tutti_moe_arrays, first_moe_arrays, TUTTI_MOE_ARRAYS_INIT);
    CHECK_MAY_GROW(tutti_choice, first_choice, TUTTI_CHOICE_INIT);
    CHECK_MAY_GROW(tutti_call_options, first_call_options, TUTTI_CALL_OPTIONS_INIT);
    CHECK_MAY_GROW(tutti_setting, first_setting, TUTTI_SETTING_INIT);
    CHECK_MAY_GROW(tutti_plan_info, first_plan_info, TUTTI_PLAN_INFO_INIT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_program_of_the_first_release_works),
        cmocka_unit_test(a_program_of_a_later_release_keeps_the_fields_that_we_lack),
        cmocka_unit_test(a_struct_that_has_grown_is_read_and_filled_as_far_as_the_caller_has_it),
        cmocka_unit_test(added_fields_start_as_zero_and_leave_no_padding),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
