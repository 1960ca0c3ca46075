#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "capture.h"

#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"

enum { OUT = STDOUT_FILENO, ERR = STDERR_FILENO };

#define WHO "[^ .:]+:[0-9]+:[0-9]+ "

static void start(const char *level)
{
    if (level)
        setenv("NCCL_DEBUG", level, 1);
    capture_start(OUT);
    capture_start(ERR);
}

static void a_failure_is_silent_but_remembered(void)
{
    start(NULL);
    CHECK_MATCHES(tutti_last_error(), "^$");
    CHECK_MATCHES(tutti_last_warning(), "^$");
    log_banner("cpu");
    log_info(LOG_INIT, "unseen");
    CHECK_EQUAL(fail(TUTTI_ERROR_USAGE, "rank %d erred", 2), TUTTI_ERROR_USAGE);
    CHECK_MATCHES(tutti_last_error(), "^rank 2 erred$");
    CHECK_MATCHES(tutti_last_warning(), "^rank 2 erred$");
    log_warn("doubtful");
    CHECK_MATCHES(tutti_last_error(), "^rank 2 erred$");
    CHECK_MATCHES(tutti_last_warning(), "^doubtful$");
    CHECK_MATCHES(capture_take(OUT), "^$");
    CHECK_MATCHES(capture_take(ERR), "^$");
}

static void a_failure_may_quote_the_last(void)
{
    errno = ENOENT;
    CHECK_EQUAL(fail_system("cannot open"), TUTTI_ERROR_SYSTEM);
    CHECK_EQUAL(errno, ENOENT);
    (void)fail(TUTTI_ERROR_PEER, "rank 1: %s!", tutti_last_error());
    CHECK_EQUAL(status_repeat(TUTTI_ERROR_TIMEOUT, tutti_last_error()), TUTTI_ERROR_TIMEOUT);
    CHECK_MATCHES(tutti_last_error(), "^rank 1: cannot open: No such file or directory!$");
    (void)fail_system("%*s", 5 * STATUS_TEXT_BYTES, "long");
    CHECK_EQUAL(strlen(tutti_last_error()), STATUS_TEXT_BYTES - 1);
}

static void *fail_elsewhere(void *unused)
{
    (void)fail(TUTTI_ERROR_USAGE, "theirs");
    return unused;
}

static void errors_are_a_threads_and_warnings_the_processes(void)
{
    (void)fail(TUTTI_ERROR_USAGE, "mine");
    pthread_t thread;
    CHECK_EQUAL(thread_start(&thread, "other", fail_elsewhere, NULL), TUTTI_OK);
    pthread_join(thread, NULL);
    CHECK_MATCHES(tutti_last_error(), "^mine$");
    CHECK_MATCHES(tutti_last_warning(), "^theirs$");
}

static void every_status_has_its_own_text(void)
{
    for (int a = -1; a <= TUTTI_ERROR_UNSUPPORTED; a++)
        for (int b = -1; b < a; b++)
            CHECK(strcmp(tutti_status_text((tutti_status)a), tutti_status_text((tutti_status)b)) != 0);
}

static void warn_has_nccls_format(void)
{
    start("warn");
    log_banner("cuda13.0");
    log_banner("cuda13.0");
    CHECK_MATCHES(capture_take(OUT), "^NCCL version 2\\.28\\.9\\+cuda13\\.0 \\(Tutti [0-9]+\\.[0-9]+\\.[0-9]+\\)\n$");
    log_set_device(3);
    log_info(LOG_INIT, "unseen");
    (void)fail(TUTTI_ERROR_USAGE, "100%% %s", "%s");
    CHECK_MATCHES(capture_take(OUT), "^\n\\[[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9]{2}:[0-9]{2}:[0-9]{2}] " WHO
                                     "\\[3] [^ ]*test_log.c:[0-9]+ NCCL WARN 100% %s\n$");
    CHECK_MATCHES(capture_take(ERR), "^$");
}

static void info_follows_the_subsystems(void)
{
    start("INFO");
    log_banner("cpu");
    CHECK_MATCHES(capture_take(OUT), "^" WHO "\\[0] NCCL INFO NCCL version 2.28.9\\+cpu \\(Tutti ");
    log_info(LOG_COLL, "unseen");
    log_info(LOG_COLL | LOG_INIT, "seen");
    CHECK_MATCHES(capture_take(OUT), "^" WHO "\\[0] NCCL INFO seen\n$");
    CHECK(log_wanted(LOG_BOOTSTRAP) && log_wanted(LOG_ENV));

    setenv("NCCL_DEBUG_SUBSYS", "^init, Tuning", 1);
    tutti_log_reload();
    CHECK(!log_wanted(LOG_INIT | LOG_TUNING) && log_wanted(LOG_COLL) && log_wanted(LOG_DESTROY));
    setenv("NCCL_DEBUG_SUBSYS", "ALL", 1);
    tutti_log_reload();
    CHECK(log_wanted(LOG_INIT) && log_wanted(LOG_REG));
    CHECK_MATCHES(capture_take(ERR), "^$");
    setenv("NCCL_DEBUG_SUBSYS", "DESTROY,COL", 1);
    tutti_log_reload();
    CHECK(log_wanted(LOG_DESTROY) && !log_wanted(~(unsigned)LOG_DESTROY));
    CHECK_MATCHES(capture_take(ERR), "NCCL_DEBUG_SUBSYS=DESTROY,COL .*INIT, COLL");
}

static void an_unknown_level_is_reported(void)
{
    start("VERBOSE");
    CHECK(!log_wanted(LOG_INIT));
    CHECK_MATCHES(capture_take(ERR), "NCCL_DEBUG=VERBOSE .*WARN, INFO");
}

static void timestamps_follow_their_settings(void)
{
    setenv("NCCL_DEBUG_TIMESTAMP_FORMAT", "%s.%3f_%%4f_%9f_", 1);
    setenv("NCCL_DEBUG_TIMESTAMP_LEVELS", "^WARN", 1);
    start("TRACE");
    log_info(LOG_INIT, "text");
    CHECK_MATCHES(capture_take(OUT), "^[0-9]{10}\\.[0-9]{3} %4f [0-9]{9} " WHO "\\[0] NCCL INFO text\n$");
    log_warn("text");
    CHECK_MATCHES(capture_take(OUT), "^\n" WHO "\\[0] ");
}

static void an_alert_reaches_stderr_once(void)
{
    start(NULL);
    log_alert("late");
    CHECK_EQUAL(count_occurrences(capture_take(ERR), "NCCL WARN late\n"), 1);
    CHECK_MATCHES(capture_take(OUT), "^$");

    setenv("NCCL_DEBUG", "WARN", 1);
    tutti_log_reload();
    log_alert("late");
    CHECK_EQUAL(count_occurrences(capture_take(ERR), "late"), 1);
    CHECK_EQUAL(count_occurrences(capture_take(OUT), "late"), 1);

    fputs("earlier\n", stderr);
    setenv("NCCL_DEBUG_FILE", "/dev/stderr", 1);
    tutti_log_reload();
    log_alert("late");
    CHECK_MATCHES(capture_take(ERR), "^earlier\n\n[^\n]* late\n$");

    unsetenv("NCCL_DEBUG_FILE");
    tutti_log_reload();
    dup2(ERR, OUT);
    log_alert("late");
    CHECK_EQUAL(count_occurrences(capture_take(ERR), "late"), 1);
}

static void the_file_is_named_and_emptied_once(void)
{
    char host[128] = "";
    gethostname(host, sizeof host - 1);
    char path[256];
    snprintf(path, sizeof path, "log.%.*s.%d.%%x%%", (int)strcspn(host, "."), host, getpid());
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    CHECK_EQUAL(write(fd, "stale\n", 6), 6);
    setenv("NCCL_DEBUG_FILE", "log.%h.%p.%x%", 1);
    start("INFO");
    log_info(LOG_INIT, "one");
    tutti_log_reload();
    log_info(LOG_INIT, "two");
    CHECK_MATCHES(capture_take(fd), "^[^\n]* one\n[^\n]* two\n$");
    CHECK_MATCHES(capture_take(OUT), "^$");
    close(fd);
}

static void a_file_that_cannot_be_written_is_reported(void)
{
    setenv("NCCL_DEBUG_FILE", "missing/log", 1);
    start("INFO");
    log_info(LOG_INIT, "kept");
    CHECK_MATCHES(capture_take(ERR), "NCCL_DEBUG_FILE=missing/log .*No such file");
    CHECK_CONTAINS(capture_take(OUT), "NCCL INFO kept");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(a_failure_is_silent_but_remembered),
        ISOLATED_TEST(a_failure_may_quote_the_last),
        ISOLATED_TEST(errors_are_a_threads_and_warnings_the_processes),
        ISOLATED_TEST(every_status_has_its_own_text),
        ISOLATED_TEST(warn_has_nccls_format),
        ISOLATED_TEST(info_follows_the_subsystems),
        ISOLATED_TEST(an_unknown_level_is_reported),
        ISOLATED_TEST(timestamps_follow_their_settings),
        ISOLATED_TEST(an_alert_reaches_stderr_once),
        ISOLATED_TEST(the_file_is_named_and_emptied_once),
        ISOLATED_TEST(a_file_that_cannot_be_written_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
