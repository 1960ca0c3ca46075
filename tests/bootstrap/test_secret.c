/* The key file, and who can join a job that has no copied id. */
#include <glob.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launched.h"

#include "bootstrap/job_secret.h"
#include "bootstrap/rendezvous.h"

#define KEY "0123456789abcdef0123456789abcdef"

enum { OTHER_USER = 54321 };

static struct secret read_secret(void)
{
    struct secret secret;
    CHECK_OK(job_secret(&secret));
    return secret;
}

static void write_key_file(const char *text, mode_t mode)
{
    FILE *file = fopen(".tutti_key", "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0 && chmod(".tutti_key", mode) == 0);
}

/* ---- The file ---- */

static void ranks_that_start_at_once_make_one_private_key(void)
{
    launched_clear();
    struct secret last = {{0}};
    for (int round = 0; round < 5; round++) {
        const char *home = launched_make_folder();
        setenv("HOME", home, 1);
        umask(0);
        struct secret mine = read_secret(), first = mine;
        rank_broadcast(&first, sizeof first, 0);
        CHECK(secret_equals(mine, first) && !secret_equals(mine, last));
        last = mine;
        rank_barrier();
        glob_t found;
        struct stat file;
        CHECK(chdir(home) == 0 && glob(".tutti*", 0, NULL, &found) == 0 && found.gl_pathc == 1);
        CHECK(stat(".tutti_key", &file) == 0 && (file.st_mode & 0777) == 0600);
        globfree(&found);
        launched_remove_folder(home);
    }
}

static void an_editors_marks_do_not_change_the_key(void)
{
    setenv("TUTTI_JOB", KEY, 1);
    struct secret given = read_secret();
    CHECK(access(".tutti_key", F_OK) != 0);
    unsetenv("TUTTI_JOB");
    const char *const texts[] = {KEY, KEY "\n", "\xEF\xBB\xBF" KEY "\r\n", KEY " \r\n\r\n\n"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        write_key_file(texts[i], 0400 | (i % 2) * 0200);
        CHECK(secret_equals(read_secret(), given));
        CHECK_EQUAL(unlink(".tutti_key"), 0);
    }
    write_key_file(KEY "0", 0600);
    CHECK(!secret_equals(read_secret(), given));
}

static void a_key_that_is_no_secret_is_refused(void)
{
    struct secret secret;
    write_key_file(KEY, 0640);
    CHECK_FAILS(job_secret(&secret), TUTTI_ERROR_USAGE, "/.tutti_key has mode 640.*mode 600");
    write_key_file(KEY, 0602);
    CHECK_FAILS(job_secret(&secret), TUTTI_ERROR_USAGE, "mode 602");
    write_key_file("\xEF\xBB\xBF"
                   "0123456789abcde\r\n\r\n",
                   0600);
    CHECK_FAILS(job_secret(&secret), TUTTI_ERROR_USAGE, "/.tutti_key must hold 16 to");
    write_key_file("", 0600);
    CHECK_FAILS(job_secret(&secret), TUTTI_ERROR_USAGE, "must hold");
    CHECK(unlink(".tutti_key") == 0 && mkfifo(".tutti_key", 0600) == 0);
    CHECK_FAILS(job_secret(&secret), TUTTI_ERROR_USAGE, "must hold");
}

static void with_no_home_the_key_is_in_tmpdir(void)
{
    char path[64];
    snprintf(path, sizeof path, ".tutti_key-%u", geteuid());
    launched_set("HOME=absent TMPDIR=.");
    struct secret secret = read_secret();
    CHECK(secret_equals(secret, read_secret()));
    CHECK(rename(path, "elsewhere") == 0 && symlink("elsewhere", path) == 0);
    CHECK_FAILS(job_secret(&secret), TUTTI_ERROR_SYSTEM, "symbolic links");
    launched_set("TMPDIR=absent");
    CHECK_FAILS(job_secret(&secret), TUTTI_ERROR_SYSTEM, "TUTTI_JOB .*HOME or TMPDIR.* absent/.tutti_key");
}

static void another_users_key_is_never_taken(void)
{
    launched_set("TMPDIR=.");
    write_key_file(KEY, 0600);
    struct secret theirs = read_secret();
    CHECK(chown(".tutti_key", OTHER_USER, 0) == 0 && chown(".", OTHER_USER, 0) == 0);
    CHECK(!secret_equals(read_secret(), theirs));
    CHECK_EQUAL(unlink(".tutti_key"), 0);
    read_secret();
    CHECK(access(".tutti_key", F_OK) != 0);
    CHECK_EQUAL(chown(".tutti_key-0", OTHER_USER, 0), 0);
    CHECK_FAILS(job_secret(&theirs), TUTTI_ERROR_USAGE, "belongs to user 54321");
}

/* ---- Joining ---- */

/* A host leader drops a connection that says nothing of use, once it has begun to wait for ranks. */
static void await_working_leader(const tutti_id *id)
{
    struct id_info info;
    CHECK_OK(id_read(id, 0, &info));
    party_await_leader(id);
    struct local_address address = rendezvous_local_address(&info);
    int connection = -1;
    CHECK_EQUAL(local_connect(&address, &connection), SOCK_OK);
    CHECK_EQUAL(write(connection, "", 1), 1);
    CHECK_EQUAL(poll(&(struct pollfd){connection, POLLIN, 0}, 1, -1), 1);
    local_close(connection);
}

/* Collective. Process 2 has another home, and comes as rank 1 while rank 0 waits. The real rank 1 comes after it. */
static void turn_away_another_home(const char *variables, const char *pattern)
{
    launched_clear();
    const char *folder = launched_make_folder();
    char home[64];
    snprintf(home, sizeof home, "%s/%d", folder, rank_self() / 2);
    mkdir(home, 0700);
    launched_set("%s HOME=%s RANK=%d WORLD_SIZE=2", variables, home, rank_self() > 0);
    struct launch launch;
    struct bootstrap *bootstrap = NULL;
    CHECK_OK(bootstrap_from_environment(&launch));
    tutti_id first = launch.id;
    rank_broadcast(&first, sizeof first, 0);
    atomic_bool *has_failed = rank_shared();
    if (rank_self() == 2) {
        await_working_leader(&first);
        CHECK_FAILS(bootstrap_join(&launch.id, 1, 2, NULL, ample(), &bootstrap), TUTTI_ERROR_USAGE, pattern);
        CHECK_MATCHES(tutti_last_error(), "TUTTI_JOB .*~/.tutti_key");
        *has_failed = true;
    } else {
        while (rank_self() == 1 && !*has_failed)
            rank_sleep(0.002);
        CHECK_OK(bootstrap_join(&launch.id, launch.rank, 2, NULL, ample(), &bootstrap));
        party_check_gather(bootstrap, launch.rank, 2);
    }
    launched_remove_folder(folder);
    bootstrap_leave(bootstrap, "left");
}

static void a_fixed_port_admits_only_the_same_key(void)
{
    char variables[64];
    snprintf(variables, sizeof variables, "NCCL_COMM_ID=127.0.0.1:%d", launched_port());
    turn_away_another_home(variables, "^rank 1 cannot join rank 0: .*without this job's secret");
}

static void one_host_admits_only_the_same_key(void)
{
    char variables[64];
    snprintf(variables, sizeof variables, "MASTER_ADDR=localhost MASTER_PORT=%d", launched_port());
    turn_away_another_home(variables, "^rank 1 has another secret than process [0-9]+");
}

/* ---- Two users ---- */

static void become_two_users(void)
{
    if (rank_self() % 2)
        CHECK_EQUAL(seteuid(OTHER_USER), 0);
}

/* The leak checker must be able to look at the process. */
static void become_root(void)
{
    CHECK_EQUAL(seteuid(0), 0);
    prctl(PR_SET_DUMPABLE, 1);
}

static void each_user_counts_as_a_host(void)
{
    become_two_users();
    struct bootstrap *bootstrap = party_join(NULL);
    for (int rank = 0; rank < rank_count(); rank++)
        CHECK_EQUAL(bootstrap_host(bootstrap, rank), rank % 2);
    party_check_gather(bootstrap, rank_self(), rank_count());
    rank_barrier();
    bootstrap_leave(bootstrap, "left");
    launched_clear();
    int port = launched_port();
    launched_set("RANK=%d WORLD_SIZE=%d MASTER_ADDR=127.0.0.1 MASTER_PORT=%d TUTTI_JOB=%s", rank_self(), rank_count(),
                 port - 1000, launched_secret());
    CHECK_EQUAL(launched_meet(), 2);
    become_root();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PARTY_TEST(ranks_that_start_at_once_make_one_private_key, 12, 1),
        ISOLATED_TEST(an_editors_marks_do_not_change_the_key),
        ISOLATED_TEST(a_key_that_is_no_secret_is_refused),
        ISOLATED_TEST(with_no_home_the_key_is_in_tmpdir),
        HOSTS_TEST(a_fixed_port_admits_only_the_same_key, "aba"),
        PARTY_TEST(one_host_admits_only_the_same_key, 3, 1),
    };
    const struct CMUnitTest as_root[] = {
        ISOLATED_TEST(another_users_key_is_never_taken),
        PARTY_TEST(each_user_counts_as_a_host, 4, 1),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    if (geteuid() == 0 && seteuid(OTHER_USER) == 0) {
        become_root();
        return failures + cmocka_run_group_tests(as_root, NULL, NULL);
    }
    printf("Skipped the tests that need to change user\n");
    return failures;
}
