#include "party.h"

#include <dirent.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "bootstrap/id.h"
#include "bootstrap/rendezvous.h"

static void run_body(const void *argument)
{
    const struct party *party = argument;
    if (party->hosts)
        setenv("NCCL_HOSTID", (char[]){party->hosts[rank_self()], '\0'}, 1);
    party->body();
}

void party_run(void **state)
{
    const struct party *party = *state;
    unsetenv("NCCL_DEBUG");
    unsetenv("NCCL_HOSTID");
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    ranks_run(
        &(struct ranks){.body = run_body, .count = party->count, .per_process = party->per_process, .argument = party});
}

void check_status(const char *file, int line, tutti_status got, tutti_status expected, const char *pattern)
{
    if (got != expected)
        rank_fail("%s:%d: got '%s', not '%s'; the last error is: %s", file, line, tutti_status_text(got),
                  tutti_status_text(expected), tutti_last_error());
    if (pattern)
        check_matches(file, line, tutti_last_error(), pattern);
}

struct deadline ample(void)
{
    return deadline_after(120 * SECOND, NULL);
}

tutti_id party_id(void)
{
    tutti_id id;
    CHECK_OK(bootstrap_create_id(&id));
    rank_broadcast(&id, sizeof id, 0);
    return id;
}

struct bootstrap *party_join(const struct bootstrap_events *events)
{
    tutti_id id = party_id();
    struct bootstrap *bootstrap = NULL;
    CHECK_OK(bootstrap_join(&id, rank_self(), rank_count(), events, ample(), &bootstrap));
    return bootstrap;
}

void party_check_gather(struct bootstrap *bootstrap, int rank, int size)
{
    uint64_t mine = bootstrap_hash(bootstrap) + (uint64_t)rank;
    uint64_t all[RANKS_MAX];
    CHECK_OK(bootstrap_all_gather(bootstrap, &mine, sizeof mine, all, ample()));
    for (int peer = 0; peer < size; peer++)
        CHECK_EQUAL(all[peer] - bootstrap_hash(bootstrap), peer);
}

void party_await_leader(const tutti_id *id)
{
    struct id_info info;
    CHECK_OK(id_read(id, 0, &info));
    struct local_address address = rendezvous_local_address(&info);
    int connection = -1;
    while (local_connect(&address, &connection) != SOCK_OK)
        rank_sleep(0.001);
    local_close(connection);
}

static bool all_threads_are(int pid, char state)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", pid);
    glob_t found;
    CHECK_EQUAL(glob(pattern, 0, NULL, &found), 0);
    bool all = true;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        FILE *file = fopen(found.gl_pathv[i], "r");
        char now = 0;
        all &= file && fscanf(file, "%*d (%*[^)]) %c", &now) == 1 && now == state;
        if (file)
            fclose(file);
    }
    globfree(&found);
    return all;
}

void party_stop(int pid)
{
    CHECK_EQUAL(kill(pid, SIGSTOP), 0);
    while (!all_threads_are(pid, 'T'))
        rank_sleep(0.001);
}

int party_count_descriptors(void)
{
    DIR *entries = opendir("/proc/self/fd");
    CHECK(entries);
    int count = 0;
    while (readdir(entries))
        count++;
    closedir(entries);
    return count;
}

void party_await_descriptors(int count)
{
    rank_case("waiting to have %d descriptors again", count);
    while (party_count_descriptors() > count)
        rank_sleep(0.005);
}
