/* What a communicator takes from its process, and that it gives it all back. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "collectives/call.h"

enum { MAX_DESCRIPTOR = 1024 };

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    CHECK(folder);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* The bytes of this process's mappings whose line in /proc holds `part`. */
static size_t mapped_bytes(const char *part)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    size_t bytes = 0;
    for (char line[1024], *dash; fgets(line, sizeof line, maps);) {
        size_t start = strtoull(line, &dash, 16);
        bytes += strstr(line, part) ? strtoull(dash + 1, NULL, 16) - start : 0;
    }
    fclose(maps);
    return bytes;
}

struct usage {
    int descriptors, threads;
    size_t shared_bytes;
};

static struct usage measure(void)
{
    return (struct usage){count_entries("/proc/self/fd"), count_entries("/proc/self/task"),
                          backend_is_gpu() ? 0 : mapped_bytes(" rw-s ")};
}

static void run_a_life(struct team *team, bool abort)
{
    team_reconnect(team);
    call_check(team, call_all_reduce(300007));
    tutti_comm *child;
    CHECK_OK(tutti_comm_split(team->comm, 0, 0, NULL, &child));
    rank_barrier();
    CHECK_OK(tutti_comm_destroy(child));
    CHECK_OK((abort ? tutti_comm_abort : tutti_comm_destroy)(team_swap(team, NULL)));
    rank_barrier();
}

static void descriptors_threads_and_mappings_come_back(struct team *team)
{
    run_a_life(team, false);
    struct usage before = measure(), after;
    for (int life = 0; life < 4; life++)
        run_a_life(team, life % 2);
    /* An abort may free later, and a joined thread may still be listed. */
    for (double deadline = rank_clock() + team->options.timeout; rank_clock() < deadline; rank_sleep(0.01)) {
        after = measure();
        if (after.descriptors <= before.descriptors && after.threads <= before.threads &&
            after.shared_bytes <= before.shared_bytes)
            return;
    }
    after = measure();
    rank_error("descriptors went from %d to %d, threads from %d to %d, and shared bytes from %zu to %zu",
               before.descriptors, after.descriptors, before.threads, after.threads, before.shared_bytes,
               after.shared_bytes);
}

static void descriptors_close_on_exec_and_none_is_in_dev_shm(struct team *team)
{
    bool inherited[MAX_DESCRIPTOR];
    for (int fd = 0; fd < MAX_DESCRIPTOR; fd++)
        inherited[fd] = fcntl(fd, F_GETFD) >= 0;
    void *memory;
    tutti_region *region;
    team_reconnect(team);
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_CPU, 0, MIB, &memory));
    CHECK_OK(tutti_register(team->comm, memory, MIB, &region));
    check_usable(team);

    CHECK_EQUAL(mapped_bytes("/dev/shm"), 0);
    for (int fd = 0; fd < MAX_DESCRIPTOR; fd++) {
        char path[32], target[256] = "";
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        if (inherited[fd] || readlink(path, target, sizeof target - 1) < 0)
            continue;
        if (strstr(target, "/dev/shm") || !(fcntl(fd, F_GETFD) & FD_CLOEXEC))
            rank_error("descriptor %d, %s, is in /dev/shm or stays open on exec", fd, target);
    }
    CHECK_OK(tutti_deregister(team->comm, region));
    CHECK_OK(tutti_free(memory));
}

/* The first communicator pays for loading the kernels, so the second is measured. */
static void a_rank_holds_at_most_96_mib(struct team *team)
{
    size_t limit = team->size == 1 ? 2 * MIB : 96 * MIB;
    check_usable(team);
    struct team other;
    team_open(&other, team, NULL);
    rank_barrier();
    double before = backend_is_gpu() ? -(double)backend_free_bytes() : (double)mapped_bytes(" rw-s ");
    team_reconnect(&other);
    call_check(&other, call_all_reduce(1000003));
    rank_barrier();
    double after = backend_is_gpu() ? -(double)backend_free_bytes() : (double)mapped_bytes(" rw-s ");
    rank_barrier();

    double measured = (after - before) / (backend_is_gpu() ? team_info(team).ranks_on_device : team->size);
    size_t reported = team_info(&other).memory;
    if (reported > limit || measured > (double)limit || (team->size > 1 && reported == 0))
        rank_error("it reports %zu bytes and took %.0f; the limit is %zu", reported, measured, limit);
    team_close(&other);
}

const struct test resources_tests[] = {
    {TEST(descriptors_threads_and_mappings_come_back), .ranks = {3}, .hosts = "aab", .no_comm = true, .min_blocks = 2},
    {TEST(descriptors_close_on_exec_and_none_is_in_dev_shm), .ranks = {3}, .no_comm = true, .fresh = true,
     .only = TUTTI_BACKEND_CPU},
    {TEST(a_rank_holds_at_most_96_mib), .ranks = {1, 2, 8}, .meshes = true},
    {0},
};
