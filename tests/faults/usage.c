#include <glob.h>
#include <stdio.h>
#include <string.h>

#include "faults/faults.h"

static int count_lines(const char *path, const char *part)
{
    FILE *file = fopen(path, "re");
    int count = 0;
    for (char line[1024]; file && fgets(line, sizeof line, file);)
        count += strstr(line, part) != NULL;
    if (file)
        fclose(file);
    return count;
}

struct usage usage_now(void)
{
    struct usage usage = {.shared_mappings = count_lines("/proc/self/maps", " rw-s ")};
    glob_t found;
    CHECK_EQUAL(glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &found), 0);
    usage.descriptors = (int)found.gl_pathc;
    globfree(&found);
    /* Workers belong to the process, and stay for the next communicator. */
    CHECK_EQUAL(glob("/proc/self/task/*/comm", GLOB_NOSORT, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        usage.threads += !count_lines(found.gl_pathv[i], "tutti-worker");
    globfree(&found);
    return usage;
}

/* An abort may free later, and a joined thread may still be listed. */
void usage_check(struct usage before)
{
    for (double deadline = rank_clock() + 20;; rank_sleep(0.001)) {
        struct usage now = usage_now();
        if (now.descriptors <= before.descriptors && now.threads <= before.threads &&
            now.shared_mappings <= before.shared_mappings)
            return;
        if (rank_clock() > deadline)
            rank_fail("descriptors went from %d to %d, threads from %d to %d, and shared mappings from %d to %d",
                      before.descriptors, now.descriptors, before.threads, now.threads, before.shared_mappings,
                      now.shared_mappings);
    }
}
