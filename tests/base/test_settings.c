#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "capture.h"

#include "base/settings.h"

enum { OUT = STDOUT_FILENO, ERR = STDERR_FILENO };

#define WRITE_FILE(path, text) write_file(path, text, sizeof(text) - 1)

static void write_file(const char *path, const char *text, size_t bytes)
{
    FILE *file = fopen(path, "w");
    CHECK(file && fwrite(text, 1, bytes, file) == bytes && fclose(file) == 0);
}

static void defaults_apply_when_unset_or_empty(void)
{
    setenv("TUTTI_DEVICE", "", 1);
    setenv("NCCL_MAX_CTAS", " ", 1);
    CHECK(!setting_text(SETTING_DEVICE));
    CHECK(setting_number(SETTING_TIMEOUT) == 1800);
    CHECK_EQUAL(setting_integer(SETTING_MAX_CTAS), 0);
    CHECK_EQUAL(setting_integer(SETTING_COMM_BLOCKING), -1);
    CHECK_EQUAL(setting_integer(SETTING_GRAPH_MIXING), 1);
    CHECK_EQUAL(setting_integer(SETTING_LOCAL_REGISTER), 1);
    CHECK_MATCHES(tutti_last_warning(), "^$");
}

static void values_are_read_afresh(void)
{
    setenv("TUTTI_DEVICE", "cpu\r", 1);
    const char *first = setting_text(SETTING_DEVICE);
    setenv("TUTTI_DEVICE", "cuda", 1);
    CHECK_MATCHES(setting_text(SETTING_DEVICE), "^cuda$");
    CHECK_MATCHES(first, "^cpu$");
    setenv("TUTTI_TIMEOUT", "0.25", 1);
    CHECK(setting_number(SETTING_TIMEOUT) == 0.25);
    setenv("NCCL_MAX_NCHANNELS", "0x10", 1);
    CHECK_EQUAL(setting_integer(SETTING_MAX_CTAS), 16);
    setenv("NCCL_MAX_CTAS", "4", 1);
    CHECK_EQUAL(setting_integer(SETTING_MAX_CTAS), 4);
}

static void an_unusable_value_is_reported_once(void)
{
    capture_start(ERR);
    const char *const timeouts[] = {"soon", "30s", "-1", "0", "nan", "inf", "1,5"};
    for (size_t i = 0; i < sizeof timeouts / sizeof *timeouts; i++) {
        setenv("TUTTI_TIMEOUT", timeouts[i], 1);
        CHECK(setting_number(SETTING_TIMEOUT) == 1800 && setting_number(SETTING_TIMEOUT) == 1800);
        char expected[128];
        snprintf(expected, sizeof expected, "TUTTI_TIMEOUT=%s (environment): it accepts a number from", timeouts[i]);
        CHECK_EQUAL(count_occurrences(capture_take(ERR), expected), 1);
    }
    setenv("NCCL_MIN_NCHANNELS", "99999999999999999999", 1);
    CHECK_EQUAL(setting_integer(SETTING_MIN_CTAS), 0);
    CHECK_MATCHES(capture_take(ERR), "NCCL_MIN_NCHANNELS=9+ .*an integer from 0 to");
    setenv("NCCL_COMM_BLOCKING", "true", 1);
    CHECK_EQUAL(setting_integer(SETTING_COMM_BLOCKING), -1);
    CHECK_MATCHES(capture_take(ERR), "NCCL_COMM_BLOCKING=true .*0 or 1");
}

static void the_environment_comes_before_the_files(void)
{
    WRITE_FILE(".nccl.conf",
               "NCCL_ALGO=file\nNCCL_PROTO=first\nNCCL_PROTO=second\nNCCL_HOSTID=file\nNCCL_MAX_CTAS=8\n");
    WRITE_FILE(".rccl.conf", "NCCL_PROTO=rccl\nTUTTI_DEVICE=hip\n");
    setenv("NCCL_ALGO", "environment", 1);
    setenv("NCCL_HOSTID", "", 1);
    setenv("NCCL_MAX_NCHANNELS", "2", 1);
    CHECK_MATCHES(setting_text(SETTING_ALGO), "^environment$");
    CHECK_MATCHES(setting_text(SETTING_PROTO), "^first$");
    CHECK_MATCHES(setting_text(SETTING_DEVICE), "^hip$");
    CHECK(!setting_text(SETTING_HOSTID));
    CHECK_EQUAL(setting_integer(SETTING_MAX_CTAS), 2);
}

static void a_named_file_replaces_those_at_home(void)
{
    WRITE_FILE(".nccl.conf", "NCCL_ALGO=home\nNCCL_PROTO=home\n");
    WRITE_FILE("named", "NCCL_ALGO=named");
    setenv("NCCL_CONF_FILE", "named", 1);
    CHECK_MATCHES(setting_text(SETTING_ALGO), "^named$");
    CHECK(!setting_text(SETTING_PROTO));
}

static void a_file_reads_as_users_save_it(void)
{
    WRITE_FILE(".nccl.conf", "\xEF\xBB\xBFNCCL_MAX_CTAS = 8 \r\n"
                             "\r\n"
                             "  # NCCL_MIN_CTAS=3\r\n"
                             "\tTUTTI_TIMEOUT\t=\t2.5  # seconds\r"
                             "NCCL_HOSTID=a=b#c\n"
                             "NCCL_ALGO=\"tree;allreduce:ring\" # quoted\n"
                             "NCCL_PROTO= # none\n");
    capture_start(ERR);
    settings_review();
    CHECK_MATCHES(capture_take(ERR), "^$");
    CHECK_EQUAL(setting_integer(SETTING_MAX_CTAS), 8);
    CHECK_EQUAL(setting_integer(SETTING_MIN_CTAS), 0);
    CHECK(setting_number(SETTING_TIMEOUT) == 2.5);
    CHECK_MATCHES(setting_text(SETTING_HOSTID), "^a=b#c$");
    CHECK_MATCHES(setting_text(SETTING_ALGO), "^tree;allreduce:ring$");
    CHECK(!setting_text(SETTING_PROTO));
}

static void faults_in_files_are_reported_with_their_place(void)
{
    WRITE_FILE(".nccl.conf",
               "# one\r\nexport NCCL_ALGO=Ring\r\nNCCL_MAX_CTAS=4M\r\nTUTTI_TIMOUT=1\r\nNCCL_PROTO=LL\r\n");
    WRITE_FILE(".rccl.conf", "\xFF\xFEN\0C\0C\0L\0");
    capture_start(ERR);
    settings_review();
    const char *text = capture_take(ERR);
    CHECK_CONTAINS(text, ".nccl.conf:2: the line is not NAME=VALUE");
    CHECK_MATCHES(text, "NCCL_MAX_CTAS=4M \\([^\n]*nccl.conf:3\\)");
    CHECK_MATCHES(text, "TUTTI_TIMOUT \\([^\n]*nccl.conf:4\\)");
    CHECK_MATCHES(text, "rccl.conf: [^\n]*UTF-16");
    CHECK_MATCHES(setting_text(SETTING_PROTO), "^LL$");
}

static void check_named_file_is_refused(const char *path, const char *reason)
{
    setenv("NCCL_CONF_FILE", path, 1);
    capture_start(ERR);
    settings_review();
    CHECK_MATCHES(capture_take(ERR), reason);
}

static void a_missing_file_is_reported(void)
{
    check_named_file_is_refused("absent", "absent: No such file");
}

static void an_endless_file_is_refused(void)
{
    check_named_file_is_refused("/dev/zero", "/dev/zero: .*larger than 1 MiB");
}

static void the_review_logs_what_is_set(void)
{
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_MIN_NCHANNELS", "2", 1);
    setenv("NCCL_BUFFSIZE", "4096", 1);
    setenv("TUTTI_JOB", "hush", 1);
    setenv("TUTTI_TEST_SEED", "1", 1);
    setenv("TUTTI_DEVISE", "cpu", 1);
    capture_start(OUT);
    capture_start(ERR);
    settings_review();
    settings_review();
    const char *text = capture_take(OUT);
    CHECK_EQUAL(count_occurrences(text, "NCCL INFO NCCL_MIN_NCHANNELS set by environment to 2\n"), 1);
    CHECK_CONTAINS(text, "NCCL_BUFFSIZE set by environment to 4096, which has no effect");
    CHECK(!strstr(text, "hush"));
    CHECK_MATCHES(capture_take(ERR), "^\n[^\n]*no setting TUTTI_DEVISE [^\n]*\n$");
}

static const char *const words[] = {"mesh", "mesh-direct", "Tree", "NVLS"};
enum { MESH = 1, DIRECT = 2, TREE = 4, NVLS = 8, ALL = 15 };

static void check_choices(const char *text, uint32_t all_reduce, uint32_t reduce, uint32_t recv)
{
    rank_case("NCCL_ALGO=%s", text);
    setenv("NCCL_ALGO", text, 1);
    uint64_t allowed[COLLECTIVE_COUNT];
    CHECK_EQUAL(setting_choices(SETTING_ALGO, words, 4, allowed), TUTTI_OK);
    CHECK_EQUAL(allowed[TUTTI_ALL_REDUCE], all_reduce);
    CHECK_EQUAL(allowed[TUTTI_REDUCE], reduce);
    CHECK_EQUAL(allowed[TUTTI_RECV], recv);
}

static void choices_follow_nccls_syntax(void)
{
    check_choices("", ALL, ALL, ALL);
    check_choices("MESH", MESH, MESH, MESH);
    check_choices("^NVLS", ALL - NVLS, ALL - NVLS, ALL - NVLS);
    check_choices("allreduce:tree", TREE, ALL, ALL);
    check_choices("mesh-direct, tree; All_Reduce : ^mesh,nvls ;reduce:nvls;", DIRECT | TREE, NVLS, DIRECT | TREE);
    check_choices("SendRecv:tree;AllGatherV:mesh", ALL, ALL, TREE);
}

static void each_of_64_words_has_a_bit(void)
{
    const char *many[64];
    for (int i = 0; i < 64; i++)
        many[i] = i == 32 ? "middle" : i == 63 ? "last" : "other";
    setenv("NCCL_ALGO", "middle,last;reduce:^last", 1);
    uint64_t allowed[COLLECTIVE_COUNT];
    CHECK_EQUAL(setting_choices(SETTING_ALGO, many, 64, allowed), TUTTI_OK);
    CHECK(allowed[TUTTI_ALL_REDUCE] == UINT64_C(0x8000000100000000));
    CHECK(allowed[TUTTI_REDUCE] == UINT64_MAX >> 1);
}

static void check_refusal(const char *text, const char *pattern)
{
    setenv("NCCL_ALGO", text, 1);
    uint64_t allowed[COLLECTIVE_COUNT];
    CHECK_EQUAL(setting_choices(SETTING_ALGO, words, 4, allowed), TUTTI_ERROR_USAGE);
    CHECK_MATCHES(tutti_last_error(), pattern);
}

static void bad_choices_are_errors(void)
{
    check_refusal("tree,mes", "^NCCL_ALGO=tree,mes: 'mes' .*mesh, mesh-direct, Tree, NVLS$");
    check_refusal("alreduce:tree", "'alreduce' is not a collective");
    check_refusal("allreduce:tree;mesh", "'mesh' names no collective");
}

static void what_frameworks_set_draws_no_warning(void)
{
    static char settings[][32] = {
        "NCCL_MIN_NCHANNELS=1",   "NCCL_MAX_NCHANNELS=1",     "NCCL_NTHREADS=1",     "NCCL_SOCKET_NTHREADS=1",
        "NCCL_LAUNCH_MODE=GROUP", "NCCL_COLLNET_ENABLE=0",    "NCCL_NVLS_ENABLE=0",  "NCCL_P2P_NET_DISABLE=1",
        "NCCL_PROTO=Simple",      "NCCL_ALGO=allreduce:tree", "NCCL_CUMEM_ENABLE=0", "NCCL_ASYNC_ERROR_HANDLING=1",
    };
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        putenv(settings[i]);
    settings_review();
    CHECK_EQUAL(setting_integer(SETTING_MAX_CTAS), 1);
    CHECK_MATCHES(tutti_last_warning(), "^$");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(defaults_apply_when_unset_or_empty),
        ISOLATED_TEST(values_are_read_afresh),
        ISOLATED_TEST(an_unusable_value_is_reported_once),
        ISOLATED_TEST(the_environment_comes_before_the_files),
        ISOLATED_TEST(a_named_file_replaces_those_at_home),
        ISOLATED_TEST(a_file_reads_as_users_save_it),
        ISOLATED_TEST(faults_in_files_are_reported_with_their_place),
        ISOLATED_TEST(a_missing_file_is_reported),
        ISOLATED_TEST(an_endless_file_is_refused),
        ISOLATED_TEST(the_review_logs_what_is_set),
        ISOLATED_TEST(choices_follow_nccls_syntax),
        ISOLATED_TEST(each_of_64_words_has_a_bit),
        ISOLATED_TEST(bad_choices_are_errors),
        ISOLATED_TEST(what_frameworks_set_draws_no_warning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
