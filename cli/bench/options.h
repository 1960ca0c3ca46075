/* What the user asked of `tutti bench`. */
#ifndef TUTTI_CLI_BENCH_OPTIONS_H
#define TUTTI_CLI_BENCH_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>

#include "bench/collective.h"
#include "bench/split.h"
#include "json.h"

/* For type, op and root. */
enum { EVERY = -1 };

/* These have the numbers of their flags' values. */
enum blocking { BLOCK_NEVER, BLOCK_WITH_BARRIER, BLOCK_ALONE, BLOCK_WITH_UNTIMED_BARRIER };
enum statistic { TIME_OF_RANK_0, TIME_MEAN, TIME_MIN, TIME_MAX };
enum registration { REGISTER_NOTHING, REGISTER_LOCAL, REGISTER_WINDOW };

struct options {
    const struct collective *collective;
    int type, op, root;
    bool has_root;

    bool has_min, has_max, has_step;
    size_t min_bytes, max_bytes, step_bytes;
    int step_factor; /* 1 to add step_bytes instead */

    int iterations, warm_ups, aggregated, cycles, checks, repeats, graph_launches;
    size_t taper; /* or 0 */
    int timeout;  /* seconds, or 0 */
    int unalign;  /* elements */
    int null_stream;
    bool odd;
    int blocking, statistic, registration;
    const char *algorithm; /* NULL for the automatic choice */

    int hidden, top_k, experts; /* of moe; the last is 0 if not given */
    bool by_expert;

    bool has_count; /* one of the next three was given */
    int processes;  /* 0 if not given */
    int threads, ranks_per_thread;
    int hosts; /* that the processes play */
    int parallel_init;

    const char *peer_path; /* --vs */
    const char *output_file;
    const char *plot, *plot_from;
    bool json, report_algorithm;
    int report_cpu_time, report_timestamps, report_memory;

    /* From nccl-tests' variables. */
    double min_bandwidth; /* or negative */
    int first_gpu;        /* of every process, or -1 */
    double spread;        /* as in struct problem */
    struct split split;
};

/* Constant once the workers run. */
extern struct options options;

/* Dies on bad input. */
void options_parse(int argc, char **argv);

/* Puts those that bear on the results into the report's JSON, under their flags' names. */
void options_describe(json_object *settings);

/* Fills in the sizes that were not given. */
void options_choose_sizes(bool gpu);

/* The sweep goes from min_bytes while this stays within max_bytes. */
size_t options_next_size(size_t bytes);

/* Whether so many processes on a host would put two ranks on one of its GPUs. */
bool options_share_gpus(int processes, int gpus);

/* As the flags and the table spell them. */
const char *options_type_name(int type);
const char *options_op_name(int op);

/* Whether the value of -k is a plan's file, as no algorithm's name has a dot or a slash. */
bool options_names_file(const char *algorithm);

#endif
