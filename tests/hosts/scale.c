/* One rank of scripts/measure-scale: it joins, all-reduces, and rank 0 says what the most demanding rank holds. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "tutti.h"

enum { COUNT = 1024 };

static void require(tutti_status status)
{
    if (status != TUTTI_OK) {
        fprintf(stderr, "%s\n", tutti_last_error());
        exit(EXIT_FAILURE);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int count_sockets(void)
{
    glob_t found = {0};
    glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &found);
    int count = 0;
    struct stat file;
    for (size_t i = 0; i < found.gl_pathc; i++)
        count += stat(found.gl_pathv[i], &file) == 0 && S_ISSOCK(file.st_mode);
    globfree(&found);
    return count;
}

/* With each shared page divided among those that have touched it. */
static double resident_mib(void)
{
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    double kib = 0;
    for (char line[256]; file && fgets(line, sizeof line, file);)
        if (strncmp(line, "Pss:", 4) == 0)
            kib = strtod(line + 4, NULL);
    if (file)
        fclose(file);
    return kib / 1024;
}

int main(void)
{
    const double start = now();
    tutti_comm *comm = NULL;
    require(tutti_comm_create_from_env(NULL, &comm));
    const double joined = now();
    const int size = tutti_comm_size(comm);
    int values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = tutti_comm_rank(comm) + i;
    require(tutti_all_reduce(comm, values, values, COUNT, TUTTI_INT32, TUTTI_SUM, NULL));
    const double reduced = now();
    for (int i = 0; i < COUNT; i++)
        if (values[i] != size * (size - 1) / 2 + size * i)
            return EXIT_FAILURE;

    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    require(tutti_comm_query(comm, &info));
    double most[] = {-start, joined, reduced, count_sockets(), (double)info.memory / (1 << 20), resident_mib()};
    require(tutti_all_reduce(comm, most, most, 6, TUTTI_FLOAT64, TUTTI_MAX, NULL));
    if (tutti_comm_rank(comm) == 0)
        printf("%6.2f %10.2f %8.0f %9.1f %13.1f", most[1] + most[0], most[2] + most[0], most[3], most[4], most[5]);
    tutti_comm_destroy(comm);
    return EXIT_SUCCESS;
}
