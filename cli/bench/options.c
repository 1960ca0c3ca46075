#include "bench/options.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "cli.h"
#include "flags.h"
#include "launch.h"
#include "text.h"

enum { MANY = 1000000000 };

struct options options = {
    .type = TUTTI_FLOAT32,
    .op = TUTTI_SUM,
    .step_bytes = MIB,
    .step_factor = 1,
    .iterations = 20,
    .warm_ups = 1,
    .aggregated = 1,
    .cycles = 1,
    .checks = 1,
    .statistic = TIME_MEAN,
    .hidden = 7168,
    .top_k = 8,
    .hosts = 1,
    .threads = 1,
    .ranks_per_thread = 1,
};

static const char *const type_names[] = {
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "half",
    "float",
    "double",
    "bfloat16",
    "f8e4m3",
    "f8e5m2",
    [TUTTI_INT16] = "int16",
    "uint16",
};

const char *options_type_name(int type)
{
    return type_names[type];
}

const char *options_op_name(int op)
{
    return op == OP_NONE ? "none" : op == OP_MULSUM ? "mulsum" : tutti_op_name(library_op(op));
}

/* One of `count` things, by either of its names, or EVERY. Those without a name cannot be chosen. */
static int read_choice(const struct flag *flag, int count, const char *(*name)(int), const char *(*alias)(int))
{
    struct string accepted = {""};
    for (int i = 0; i < count; i++) {
        if (!name(i))
            continue;
        if (strcasecmp(optarg, name(i)) == 0 || strcasecmp(optarg, alias(i)) == 0)
            return i;
        list_add(&accepted, name(i));
    }
    if (strcasecmp(optarg, "all") != 0)
        flag_refuse(flag, sprint("%s, or all", accepted.text).text);
    return EVERY;
}

static const char *library_type_name(int type)
{
    return tutti_type_name(type);
}

static void read_type(const struct flag *flag)
{
    options.type = read_choice(flag, TUTTI_UINT16 + 1, options_type_name, library_type_name);
}

static const char *reduction_name(int op)
{
    return op == OP_NONE ? NULL : options_op_name(op);
}

static void read_op(const struct flag *flag)
{
    options.op = read_choice(flag, OP_XOR + 1, reduction_name, reduction_name);
}

static void read_root(const struct flag *flag)
{
    char *end;
    const long root = strtol(optarg, &end, 0);
    const bool all = strcasecmp(optarg, "all") == 0;
    if (!all && (end == optarg || *end || root < EVERY || root > INT_MAX))
        flag_refuse(flag, "a rank, or all");
    options.root = all ? EVERY : (int)root;
}

bool options_names_file(const char *algorithm)
{
    return strpbrk(algorithm, "./");
}

static void read_algorithm(const struct flag *flag)
{
    struct string accepted = {""};
    for (int i = 0; (options.algorithm = tutti_algorithm_name(i)); i++) {
        if (strcasecmp(optarg, options.algorithm) == 0 || strcmp(optarg, sprint("%d", i).text) == 0)
            return;
        list_add(&accepted, sprint("%s (%d)", options.algorithm, i).text);
    }
    const char *dash = strrchr(options.algorithm = optarg, '-');
    if (!options_names_file(optarg) &&
        !(dash && (strcasecmp(dash, "-packets") == 0 || strcasecmp(dash, "-staged") == 0)))
        flag_refuse(flag, sprint("%s, or a plan's file", accepted.text).text);
}

/* For a flag of nccl-tests that has no counterpart. Its row gives nccl-tests' default, and the reason. */
static void require_default(const struct flag *flag)
{
    if (strcmp(optarg, flag->value) != 0)
        cli_die(EXIT_USAGE, "-%c (--%s) takes only %s, not '%s': %s", flag->letter, flag->name, flag->value, optarg,
                flag->help);
}

static const struct flag flags[] = {
    {0, "ranks", "N", "start N processes", .integer = {&options.processes, 1, LAUNCH_MAX_PROCESSES},
     .given = &options.has_count},
    {0, "hosts", "N", "deal the processes in blocks to N hosts that this machine plays, over its loopback",
     .integer = {&options.hosts, 1, LAUNCH_MAX_PROCESSES}},
    {'t', "nthreads", "N", "threads in each process (1)", .integer = {&options.threads, 1, 256},
     .given = &options.has_count},
    {'g', "ngpus", "N", "ranks that each thread drives (1)", .integer = {&options.ranks_per_thread, 1, 256},
     .given = &options.has_count},
    {'p', "parallel_init", "0|1", "1: each thread makes its own communicators (0)",
     .integer = {&options.parallel_init, 0, 1}},
    {'b', "minbytes", "SIZE", "smallest size, such as 8, 1K or 3m", .bytes = &options.min_bytes,
     .given = &options.has_min},
    {'e', "maxbytes", "SIZE", "largest size", .bytes = &options.max_bytes, .given = &options.has_max},
    {'i', "stepbytes", "SIZE", "add this to get the next size (1M)", .bytes = &options.step_bytes,
     .given = &options.has_step},
    {'f', "stepfactor", "N", "multiply by this instead", .integer = {&options.step_factor, 1, 1 << 20},
     .given = &options.has_step},
    {'d', "datatype", "TYPE", "[u]int8|16|32|64, half, float, double, bfloat16, f8e4m3, f8e5m2 or all (float)",
     .read = read_type},
    {'o', "op", "OP", "sum, prod, max, min, avg, mulsum, and, or, xor or all (sum)", .read = read_op},
    {'r', "root", "RANK", "a rank, or all (0, or that of -k's file)", .read = read_root, .given = &options.has_root},
    {'n', "iters", "N", "timed iterations (20)", .integer = {&options.iterations, 1, MANY}},
    {'w', "warmup_iters", "N", "iterations before those (1)", .integer = {&options.warm_ups, 0, MANY}},
    {0, "taper", "SIZE", "above this size, time fewer calls, in proportion", .bytes = &options.taper},
    {'m', "agg_iters", "N", "calls in each iteration, as one group (1)", .integer = {&options.aggregated, 1, 65536}},
    {'G', "cudagraph", "N", "capture the iterations in a graph, and time N launches of it (0)",
     .integer = {&options.graph_launches, 0, MANY}},
    {'z', "blocking", "0..3", "after each iteration 1: wait and barrier, 2: wait, 3: wait and untimed barrier (0)",
     .integer = {&options.blocking, 0, 3}},
    {'a', "average", "0..3", "report 0: rank 0's time, 1: the mean, 2: the least, 3: the greatest (1)",
     .integer = {&options.statistic, 0, 3}},
    {0, "repeats", "N", "report the median of N timings (1; 5 with --vs)", .integer = {&options.repeats, 1, 100000}},
    {'N', "run_cycles", "N", "run the sweep N times; 0: until stopped (1)", .integer = {&options.cycles, 0, MANY}},
    {'c', "check", "N", "checked runs for each size (1)", .integer = {&options.checks, 0, MANY}},
    {'T', "timeout", "SECONDS", "give up when one step takes longer (0: never)",
     .integer = {&options.timeout, 0, MANY}},
    {'u', "unalign", "N", "start the buffers N elements late (0)", .integer = {&options.unalign, 0, 1 << 20}},
    {0, "odd", NULL, "take one element off each even count", .given = &options.odd},
    {'R', "local_register", "0..2", "1: register the buffers, 2: as symmetric windows (0)",
     .integer = {&options.registration, 0, 2}},
    {'y', "stream_null", "0|1", "1: run on the GPU's default stream (0)", .integer = {&options.null_stream, 0, 1}},
    {'C', "report_cputime", "0|1", "1: show the time that the host takes to issue a call (0)",
     .integer = {&options.report_cpu_time, 0, 1}},
    {'S', "report_timestamps", "0|1", "1: add the date and time to each row (0)",
     .integer = {&options.report_timestamps, 0, 1}},
    {'M', "memory", "0|1", "1: report the memory that init, the buffers and the calls took (0)",
     .integer = {&options.report_memory, 0, 1}},
    {0, "report_algorithm", NULL, "add the algorithm to each row, as --vs does", .given = &options.report_algorithm},
    {'k', "kernel_num", "NAME", "force an algorithm, by name or number, or a plan's file (auto)",
     .read = read_algorithm},
    {0, "hidden", "N", "moe and all_reduce_rms_norm: elements in a token (7168)",
     .integer = {&options.hidden, 1, 1 << 20}},
    {0, "top_k", "N", "moe: experts that a token chooses (8)", .integer = {&options.top_k, 1, 1 << 20}},
    {0, "experts", "N", "moe: experts in all (256, or the next multiple of the ranks)",
     .integer = {&options.experts, 1, 1 << 20}},
    {0, "by_expert", NULL, "moe: group the rows by expert", .given = &options.by_expert},
    {0, "vs", "PATH", "run this libnccl.so.2 too, interleaved, and print the speed-up", .text = &options.peer_path},
    {0, "json", NULL, "print JSON instead of the table", .given = &options.json},
    {'J', "output_file", "FILE", "write JSON to this file as well", .text = &options.output_file},
    {0, "plot", "FILE.svg", "draw latency and bus bandwidth against size", .text = &options.plot},
    {0, "from", "FILE", "run nothing, and draw --plot from this JSON of an earlier run", .text = &options.plot_from},
    {'x', "cta_policy", "0", "Tutti has no CTA policies", .read = require_default},
    {'D', "device_implementation", "0", "the benchmark has no kernels for NCCL's device API", .read = require_default},
    {'V', "device_cta_count", "16", "it is for the kernels of -D; NCCL_MAX_CTAS limits Tutti's",
     .read = require_default},
    {'I', "per_iter_timing", "0", "iterations are not timed singly; TUTTI_TRACE times every call",
     .read = require_default},
    {'K', "per_iter_skip", "0", "it is for the timings of -I", .read = require_default},
    {0},
};

static const char usage[] =
    "Usage: tutti bench [COLLECTIVE] [FLAG...]\n\n"
    "Times a collective and checks its results, with the flags and the table of nccl-tests. COLLECTIVE is\n"
    "all_reduce (the default), all_gather, reduce_scatter, broadcast, reduce, gather, scatter, alltoall,\n"
    "alltoallv, sendrecv, hypercube, all_reduce_rms_norm or moe.\n"
    "With no launcher and no --ranks, -t or -g, it picks a rank count.\n"
    "With no -b or -e, it sweeps from 1K by a factor of 4, to 256M on GPUs and 64M on the CPU.\n";

static double read_variable(const char *name, double unset, double least, double most, bool whole, const char *accepted)
{
    const char *text = cli_getenv(name);
    if (!text)
        return unset;
    char *end;
    const double value = strtod(text, &end);
    if (*end || !(value >= least && value <= most) || (whole && value != floor(value)))
        cli_die(EXIT_USAGE, "%s takes %s, not '%s'", name, accepted, text);
    return value;
}

static void read_variables(void)
{
    options.min_bandwidth = read_variable("NCCL_TESTS_MIN_BW", -1, 0, DBL_MAX, false, "a bandwidth in GB/s");
    options.first_gpu = (int)read_variable("NCCL_TESTS_DEVICE", -1, -1, INT16_MAX, true, "the number of a GPU");
    options.split = split_from_environment();
    if (options.collective->kind != TUTTI_ALL_TO_ALL_V)
        return;
    options.spread = read_variable("NCCL_TESTS_ALLTOALLV_SPREAD", 1, 0, 1, false, "a number from 0 to 1");
    read_variable("NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY", 0, 0, 0, true, "only 0, as there are no figures for each rank");
    static const char *const of_matrix[] = {"NCCL_TESTS_ALLTOALLV_MATRIX_FILE", "NCCL_TESTS_ALLTOALLV_MATRIX_SCALE"};
    for (int i = 0; i < LENGTH(of_matrix); i++)
        if (getenv(of_matrix[i]))
            cli_die(EXIT_USAGE, "%s is set, but the benchmark reads no traffic matrix: unset it", of_matrix[i]);
}

static void refuse_conflicts(void)
{
    if (options.has_min && options.has_max && options.min_bytes > options.max_bytes)
        cli_die(EXIT_USAGE, "-b (--minbytes) is %zu, which is more than the %zu of -e (--maxbytes)", options.min_bytes,
                options.max_bytes);
    if (options.step_factor == 1 && options.step_bytes == 0)
        cli_die(EXIT_USAGE, "-i (--stepbytes) takes at least 1 byte, not '0', unless -f gives a factor");
    if (options.cycles == 0 && (options.json || options.output_file || options.plot))
        cli_die(EXIT_USAGE,
                "-N (--run_cycles) 0 never ends, and JSON and plots are written at the end: give a number of cycles");
    const char *ending = options.plot ? strrchr(basename(options.plot), '.') : NULL;
    if (ending && strcasecmp(ending, ".svg") != 0)
        cli_die(EXIT_USAGE, "--plot writes SVG, so its file should not end in '%s'", ending);
    if (options.null_stream && options.graph_launches)
        cli_die(EXIT_USAGE, "-G (--cudagraph) cannot capture the default stream of -y (--stream_null)");
    const bool are_integers = options.type != EVERY && strstr(options_type_name(options.type), "int");
    if (options.collective->traits & REDUCES && options.op >= OP_AND && !are_integers)
        cli_die(EXIT_USAGE, "-o (--op) is '%s', so -d (--datatype) must be an integer type",
                options_op_name(options.op));
    if (options.collective->traits & IN_TOKENS &&
        (options.peer_path || options.ranks_per_thread > 1 || options.type == EVERY))
        cli_die(EXIT_USAGE, "%s takes one type of -d (--datatype), and neither --vs nor -g (--ngpus)",
                options.collective->name);
    if (options.collective->traits & NORMALIZES && options.op != TUTTI_SUM)
        cli_die(EXIT_USAGE, "all_reduce_rms_norm takes only sum for -o (--op)");
    if (options.experts && options.experts < options.top_k)
        cli_die(EXIT_USAGE, "--top_k is %d, which is more than the %d of --experts", options.top_k, options.experts);
    if (options.plot_from && !options.plot)
        cli_die(EXIT_USAGE, "--from only draws: name the picture with --plot");
    if (options.peer_path && access(options.peer_path, R_OK) != 0)
        cli_die(EXIT_USAGE, "--vs takes the path of a libnccl.so.2, and '%s' cannot be read: %m", options.peer_path);
}

void options_parse(int argc, char **argv)
{
    flags_parse(usage, flags, FLAGS_ANYWHERE, argc, argv);
    if (argc - optind > 1)
        cli_die(EXIT_USAGE, "name one collective, not both '%s' and '%s'", argv[optind], argv[optind + 1]);
    options.collective = collective_find(optind < argc ? argv[optind] : "all_reduce");
    if (options.repeats == 0)
        options.repeats = options.peer_path ? 5 : 1;
    options.report_algorithm |= options.peer_path != NULL;
    read_variables();
    refuse_conflicts();
}

void options_describe(json_object *settings)
{
    static const char names[] =
        " nthreads ngpus parallel_init minbytes maxbytes stepbytes stepfactor iters warmup_iters agg_iters cudagraph "
        "blocking average repeats run_cycles check unalign local_register stream_null taper hosts ";
    for (const struct flag *flag = flags; flag->name; flag++)
        if (strstr(names, sprint(" %s ", flag->name).text))
            json_put_integer(settings, flag->name, flag->bytes ? (int64_t)*flag->bytes : *flag->integer.to);
    json_put_integer(settings, "odd", options.odd);
    if (options.collective->kind == TUTTI_ALL_TO_ALL_V)
        json_put_number(settings, "spread", options.spread);
    if (options.collective->traits & IN_TOKENS)
        json_put_integer(settings, "hidden", options.hidden);
    if (options.collective->traits & ROUND_TRIP) {
        json_put_integer(settings, "top_k", options.top_k);
        json_put_integer(settings, "experts", options.experts);
        json_put_integer(settings, "by_expert", options.by_expert);
    }
    json_put_text(settings, "kernel_num", options.algorithm ? options.algorithm : tutti_algorithm_name(0));
}

void options_choose_sizes(bool gpu)
{
    const size_t usual = 32 * MIB; /* nccl-tests' default for both ends */
    if (!options.has_min && !options.has_max) {
        options.min_bytes = KIB;
        options.max_bytes = (gpu ? 256 : 64) * MIB;
        if (options.collective->traits & IN_TOKENS) {
            options.min_bytes = 2 * (size_t)options.hidden * tutti_type_size(options.type);
            options.max_bytes = options.min_bytes * (gpu ? 1024 : 64);
        }
        if (!options.has_step)
            options.step_factor = 4;
    } else if (!options.has_min) {
        options.min_bytes = options.max_bytes < usual ? options.max_bytes : usual;
    } else if (!options.has_max) {
        options.max_bytes = options.min_bytes > usual ? options.min_bytes : usual;
    }
}

bool options_share_gpus(int processes, int gpus)
{
    return processes * options.threads * options.ranks_per_thread > gpus || (options.first_gpu >= 0 && processes > 1);
}

size_t options_next_size(size_t bytes)
{
    if (options.step_factor == 1)
        return bytes + options.step_bytes;
    return bytes == 0 ? 1 : bytes * (size_t)options.step_factor;
}
