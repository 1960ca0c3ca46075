/* tutti tune: times each algorithm with `tutti bench`, and writes down the fastest. It starts no device itself. */
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "json.h"
#include "launch.h"
#include "machine.h"
#include "text.h"

enum { TABLE_VERSION = 1, MAX_SIZES = 48 };

static struct {
    int ranks;
    size_t smallest, largest;
    const char *path;
    bool any_order, json, on_gpu;
} options = {.smallest = 1024, .path = "tutti-tuning.json"};

static const struct flag flags[] = {
    {'n', "ranks", "N", "tune for N ranks (the GPUs, if there are several; else 8 on a GPU, and the cores up to 8)",
     .integer = {&options.ranks, 2, 72}},
    {'b', "minbytes", "SIZE", "smallest size (1K)", .bytes = &options.smallest},
    {'e', "maxbytes", "SIZE", "largest size; each is twice the last (64M on GPUs, 16M on the CPU)",
     .bytes = &options.largest},
    {'o', "output", "FILE", "write the table there (tutti-tuning.json)", .text = &options.path},
    {0, "any-order", NULL, "let reductions use any algorithm, so that rounding may depend on the size",
     .given = &options.any_order},
    {0, "json", NULL, "print the table as well", .given = &options.json},
    {0},
};

static const char usage[] =
    "Usage: tutti tune [COLLECTIVE...] [FLAG...]\n\n"
    "Measures the algorithms on this machine, and writes a table of the fastest for TUTTI_TUNING_FILE. With no\n"
    "COLLECTIVE it measures all. Unless --any-order is given, the table changes no result.\n";

struct fastest {
    const char *algorithm;
    double microseconds;
};

static json_object *run(struct string command)
{
    bool passed;
    json_object *report = launch_self(command.text, NULL, STDERR_FILENO, &passed);
    if (!passed)
        cli_die(EXIT_FAILURE, "`%s` failed, so no table is written", command.text);
    return report;
}

/* A size that the algorithm cannot serve runs on another, and does not count. */
static void measure(tutti_collective collective, const char *algorithm, struct fastest fastest[MAX_SIZES])
{
    json_object *row, *report = run(sprint("tutti bench %s --json --ranks %d -k %s -b %zu -e %zu -f 2 --repeats 3%s",
                                           tutti_collective_name(collective), options.ranks, algorithm,
                                           options.smallest, options.largest, options.on_gpu ? " -G 2" : ""));
    for (size_t i = 0; i < MAX_SIZES && (row = json_item_in(report, "results", i)); i++) {
        const double time = json_number_in(json_in(row, "out_of_place"), "time_us") +
                            json_number_in(json_in(row, "in_place"), "time_us");
        if (strcmp(json_text_in(row, "algorithm"), algorithm) == 0 &&
            (!fastest[i].algorithm || time < fastest[i].microseconds))
            fastest[i] = (struct fastest){algorithm, time};
    }
    json_object_put(report);
}

/* A size between two that were measured goes with the nearer. Those outside them all are left to the cost model. */
static void add_rows(json_object *choices, tutti_collective collective, const struct fastest fastest[MAX_SIZES + 1])
{
    uint64_t first = (uint64_t)(M_SQRT1_2 * (double)options.smallest);
    for (int i = 0; fastest[i].algorithm; i++) {
        if (fastest[i].algorithm == fastest[i + 1].algorithm)
            continue;
        const uint64_t last = (uint64_t)(M_SQRT2 * (double)(options.smallest << i));
        json_object *row = json_append_object(choices);
        json_put_text(row, "collective", tutti_collective_name(collective));
        json_put(row, "min_bytes", json_object_new_uint64(first));
        json_put(row, "max_bytes", json_object_new_uint64(last));
        json_put_text(row, "algorithm", fastest[i].algorithm);
        first = last + 1;
    }
}

static void tune(json_object *table, json_object *choices, tutti_collective collective, int number, int count)
{
    const char *name = tutti_collective_name(collective);
    const bool reduces =
        collective == TUTTI_ALL_REDUCE || collective == TUTTI_REDUCE_SCATTER || collective == TUTTI_REDUCE;
    json_object *candidate, *explained = run(sprint("tutti explain %s --json --ranks %d -b 1K", name, options.ranks));
    json_put(table, "hardware", json_object_get(json_in(explained, "hardware")));

    struct fastest fastest[MAX_SIZES + 1] = {0};
    for (size_t i = 0; (candidate = json_item_in(explained, "candidates", i)); i++) {
        const char *algorithm = json_text_in(candidate, "algorithm");
        /* Whatever has a time can be forced. In one domain, the plans on rails only repeat the mesh's copies. */
        if (!json_in(candidate, "time_us") || (!reduces && strncmp(algorithm, "rail", 4) == 0))
            continue;
        fprintf(stderr, "[%d/%d] %s: timing %s\n", number, count, name, algorithm);
        measure(collective, algorithm, fastest);
    }
    if (!fastest[0].algorithm)
        cli_die(EXIT_FAILURE, "no algorithm that a table can name ran %s, so no table is written", name);
    add_rows(choices, collective, fastest);
    json_object_put(explained);
}

int tune_main(int argc, char **argv)
{
    flags_parse(usage, flags, FLAGS_ANYWHERE, argc, argv);
    const char *path = options.path;
    for (int i = optind; i < argc; i++)
        parse_collective(argv[i], false);
    const int gpus = machine_gpus().count, cores = machine_cores();
    if (!options.ranks)
        options.ranks = gpus > 1 ? gpus : gpus || cores > 8 ? 8 : cores > 1 ? cores : 2;
    options.on_gpu = gpus;
    options.largest = options.largest ? options.largest : (gpus ? 64U : 16U) << 20;
    if (!options.smallest || options.smallest > options.largest)
        cli_die(EXIT_USAGE, "--minbytes must be from 1 to --maxbytes");

    if (!cli_can_write(path))
        cli_die(EXIT_FAILURE, "cannot write %s: %m", path);

    /* Plans from files and the switch are not ours to rank, and the log would get into the reports. */
    cli_setenv("RCCL_MSCCL_ENABLE", "0");
    cli_setenv("NCCL_NVLS_ENABLE", "0");
    cli_setenv("TUTTI_TUNING_FILE", "%s", "");
    cli_setenv("NCCL_DEBUG", "NONE");
    if (!options.any_order)
        cli_setenv("TUTTI_REPRODUCIBLE", "1");
    json_object *table = json_object_new_object(), *choices = json_object_new_array();
    json_put_integer(table, "tutti_tuning", TABLE_VERSION);
    json_put_integer(table, "ranks", options.ranks);
    const int count = optind < argc ? argc - optind : TUTTI_ALL_TO_ALL + 1;
    for (int i = 0; i < count; i++)
        tune(table, choices, optind < argc ? parse_collective(argv[optind + i], false) : (tutti_collective)i, i + 1,
             count);
    json_put(table, "choices", choices);

    json_save(table, path);
    char whole[PATH_MAX];
    if (options.json)
        puts(json_format(table));
    else
        printf("Wrote %s. To use it, set TUTTI_TUNING_FILE=%s\n", path, realpath(path, whole) ? whole : path);
    json_object_put(table);
    return EXIT_SUCCESS;
}
