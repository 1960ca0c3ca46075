/* tutti tune: times each algorithm with `tutti bench`, and writes down the fastest. It starts no device itself. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "json.h"
#include "machine.h"
#include "words.h"

enum { JSON = FLAG_LONG_ONLY, ANY_ORDER, TABLE_VERSION = 1, MAX_SIZES = 48 };

static const struct flag flags[] = {
    {'n', "ranks", "N", "tune for N ranks (the GPUs, if there are several; else 8 on a GPU, and the cores up to 8)"},
    {'b', "minbytes", "SIZE", "smallest size (1K)"},
    {'e', "maxbytes", "SIZE", "largest size; each is twice the last (64M on GPUs, 16M on the CPU)"},
    {'o', "output", "FILE", "write the table there (tutti-tuning.json)"},
    {ANY_ORDER, "any-order", NULL, "let reductions use plans too, whose rounding depends on the size"},
    {JSON, "json", NULL, "print the table as well"},
};

static const struct syntax syntax = {
    "Usage: tutti tune [COLLECTIVE...] [FLAG...]\n\n"
    "Measures the algorithms on this machine, and writes a table of the fastest for TUTTI_TUNING_FILE. With no\n"
    "COLLECTIVE it measures all. Unless --any-order is given, the table changes no result.\n",
    flags,
    LENGTH(flags),
    false,
};

struct tuning {
    char ranks[16];
    uint64_t smallest, largest;
    bool on_gpu, any_order;
    json_object *table, *choices;
};

struct fastest {
    const char *algorithm;
    double microseconds;
};

static json_object *member(json_object *object, const char *key)
{
    return json_object_object_get(object, key);
}

/* Runs this command with other arguments, and reads what it prints. */
static json_object *run_self(const char *const *arguments)
{
    char self[PATH_MAX];
    int ends[2], status = 0;
    if (!realpath("/proc/self/exe", self) || pipe2(ends, O_CLOEXEC) != 0)
        cli_die(EXIT_FAILURE, "cannot prepare to run `tutti %s`: %m", arguments[1]);
    const pid_t child = fork();
    if (child == 0 && prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && dup2(ends[1], STDOUT_FILENO) >= 0)
        execv(self, (char *const *)arguments);
    if (child <= 0)
        cli_die(EXIT_FAILURE, "cannot run `tutti %s`: %m", arguments[1]);
    close(ends[1]);
    json_object *report = json_object_from_fd(ends[0]);
    close(ends[0]);
    if (waitpid(child, &status, 0) != child || status != 0 || !report)
        cli_die(EXIT_FAILURE, "`tutti %s %s` failed, so no table is written", arguments[1], arguments[2]);
    return report;
}

/* A size that the algorithm cannot serve runs on another, and does not count. */
static void measure(const struct tuning *tuning, tutti_collective collective, const char *algorithm,
                    struct fastest fastest[MAX_SIZES])
{
    char smallest[24], largest[24];
    snprintf(smallest, sizeof smallest, "%" PRIu64, tuning->smallest);
    snprintf(largest, sizeof largest, "%" PRIu64, tuning->largest);
    json_object *report = run_self((const char *const[]){
        "tutti", "bench", collective == TUTTI_ALL_TO_ALL ? "alltoall" : tutti_collective_name(collective), "--json",
        "--ranks", tuning->ranks, "-k", algorithm, "-b", smallest, "-e", largest, "-f", "2", "--repeats", "3",
        tuning->on_gpu ? "-G" : NULL, "2", NULL});
    json_object *rows = member(report, "results");
    for (size_t i = 0; rows && i < json_object_array_length(rows) && i < MAX_SIZES; i++) {
        json_object *row = json_object_array_get_idx(rows, i);
        const double time = json_object_get_double(member(member(row, "out_of_place"), "time_us")) +
                            json_object_get_double(member(member(row, "in_place"), "time_us"));
        if (strcmp(json_object_get_string(member(row, "algorithm")), algorithm) == 0 &&
            (!fastest[i].algorithm || time < fastest[i].microseconds))
            fastest[i] = (struct fastest){algorithm, time};
    }
    json_object_put(report);
}

/* A size between two that were measured goes with the nearer. Those outside them all are left to the cost model. */
static void add_rows(const struct tuning *tuning, tutti_collective collective,
                     const struct fastest fastest[MAX_SIZES + 1])
{
    uint64_t first = (uint64_t)(M_SQRT1_2 * (double)tuning->smallest);
    for (int i = 0; fastest[i].algorithm; i++) {
        if (fastest[i].algorithm == fastest[i + 1].algorithm)
            continue;
        const uint64_t last = (uint64_t)(M_SQRT2 * (double)(tuning->smallest << i));
        json_object *row = json_append(tuning->choices, json_object_new_object());
        json_put_text(row, "collective", tutti_collective_name(collective));
        json_put(row, "min_bytes", json_object_new_uint64(first));
        json_put(row, "max_bytes", json_object_new_uint64(last));
        json_put_text(row, "algorithm", fastest[i].algorithm);
        first = last + 1;
    }
}

static void tune(const struct tuning *tuning, tutti_collective collective, int number, int count)
{
    const char *name = tutti_collective_name(collective);
    const bool reduces =
        collective == TUTTI_ALL_REDUCE || collective == TUTTI_REDUCE_SCATTER || collective == TUTTI_REDUCE;
    json_object *explained =
        run_self((const char *const[]){"tutti", "explain", name, "--json", "--ranks", tuning->ranks, "-b", "1K", NULL});
    json_put(tuning->table, "hardware", json_object_get(member(explained, "hardware")));
    json_object *candidates = member(explained, "candidates");
    struct fastest fastest[MAX_SIZES + 1] = {0};
    for (size_t i = 0; i < json_object_array_length(candidates); i++) {
        json_object *candidate = json_object_array_get_idx(candidates, i);
        const char *algorithm = json_object_get_string(member(candidate, "algorithm"));
        /* Whatever has a time can be forced. In one domain, the plans on rails only repeat the mesh. */
        if (!member(candidate, "time_us") || strncmp(algorithm, "rail", 4) == 0 ||
            (reduces && !tuning->any_order && strncmp(algorithm, "mesh", 4) != 0))
            continue;
        fprintf(stderr, "[%d/%d] %s: timing %s\n", number, count, name, algorithm);
        measure(tuning, collective, algorithm, fastest);
    }
    if (!fastest[0].algorithm)
        cli_die(EXIT_FAILURE, "no algorithm that a table can name ran %s, so no table is written", name);
    add_rows(tuning, collective, fastest);
    json_object_put(explained);
}

int tune_main(int argc, char **argv)
{
    struct tuning tuning = {.smallest = 1024};
    const char *path = "tutti-tuning.json";
    bool prints = false;
    int ranks = 0;
    for (const struct flag *flag; (flag = flags_next(&syntax, argc, argv));) {
        prints |= flag->key == JSON;
        tuning.any_order |= flag->key == ANY_ORDER;
        if (flag->key == 'n')
            ranks = flag_integer(flag, 2, 72);
        else if (flag->key == 'o')
            path = optarg;
        else if (flag->key == 'b' || flag->key == 'e')
            *(flag->key == 'b' ? &tuning.smallest : &tuning.largest) = flag_bytes(flag);
    }
    for (int i = optind; i < argc; i++)
        word_collective(argv[i]);
    const int gpus = machine_gpus().count, cores = machine_cores();
    ranks = ranks ? ranks : gpus > 1 ? gpus : gpus || cores > 8 ? 8 : cores > 1 ? cores : 2;
    tuning.on_gpu = gpus;
    tuning.largest = tuning.largest ? tuning.largest : (gpus ? 64U : 16U) << 20;
    if (!tuning.smallest || tuning.smallest > tuning.largest)
        cli_die(EXIT_USAGE, "--minbytes must be from 1 to --maxbytes");
    snprintf(tuning.ranks, sizeof tuning.ranks, "%d", ranks);

    /* Find out now if it cannot be written, but keep an old table until there is a new one. */
    const bool existed = access(path, F_OK) == 0;
    const int trial = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (trial < 0 || close(trial) != 0 || (!existed && unlink(path) != 0))
        cli_die(EXIT_FAILURE, "cannot write %s: %m", path);

    /* Plans from files and the switch are not ours to rank, and the log would get into the reports. */
    cli_setenv("RCCL_MSCCL_ENABLE", "0");
    cli_setenv("NCCL_NVLS_ENABLE", "0");
    cli_setenv("TUTTI_TUNING_FILE", "%s", "");
    cli_setenv("NCCL_DEBUG", "NONE");
    tuning.table = json_object_new_object();
    tuning.choices = json_object_new_array();
    json_put_integer(tuning.table, "tutti_tuning", TABLE_VERSION);
    json_put_integer(tuning.table, "ranks", ranks);
    const int count = optind < argc ? argc - optind : TUTTI_ALL_TO_ALL + 1;
    for (int i = 0; i < count; i++)
        tune(&tuning, optind < argc ? word_collective(argv[optind + i]) : (tutti_collective)i, i + 1, count);
    json_put(tuning.table, "choices", tuning.choices);

    json_save(tuning.table, path);
    char whole[PATH_MAX];
    if (prints)
        puts(json_format(tuning.table));
    else
        printf("Wrote %s. To use it, set TUTTI_TUNING_FILE=%s\n", path, realpath(path, whole) ? whole : path);
    json_object_put(tuning.table);
    cli_flush();
    return EXIT_SUCCESS;
}
