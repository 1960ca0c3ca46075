#include "bench/options.h"

#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "launch.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

enum { RANKS = FLAG_LONG_ONLY, HOSTS, ODD, TAPER, VS, REPEATS, JSON, PLOT, FROM, REPORT_ALGORITHM };

static const struct flag flags[] = {
    {RANKS, "ranks", "N", "start N processes"},
    {HOSTS, "hosts", "N", "deal the processes in blocks to N hosts that this machine plays, over its loopback"},
    {'t', "nthreads", "N", "threads in each process (1)"},
    {'g', "ngpus", "N", "ranks that each thread drives (1)"},
    {'p', "parallel_init", "0|1", "1: each thread makes its own communicators (0)"},
    {'b', "minbytes", "SIZE", "smallest size, such as 8, 1K or 3m"},
    {'e', "maxbytes", "SIZE", "largest size"},
    {'i', "stepbytes", "SIZE", "add this to get the next size (1M)"},
    {'f', "stepfactor", "N", "multiply by this instead"},
    {'d', "datatype", "TYPE", "[u]int8|32|64, half, float, double, bfloat16, f8e4m3, f8e5m2 or all (float)"},
    {'o', "op", "OP", "sum, prod, max, min, avg, mulsum or all (sum)"},
    {'r', "root", "RANK", "a rank, or all (0, or that of -k's file)"},
    {'n', "iters", "N", "timed iterations (20)"},
    {'w', "warmup_iters", "N", "iterations before those (1)"},
    {TAPER, "taper", "SIZE", "above this size, time fewer calls, in proportion"},
    {'m', "agg_iters", "N", "calls in each iteration, as one group (1)"},
    {'G', "cudagraph", "N", "capture the iterations in a graph, and time N launches of it (0)"},
    {'z', "blocking", "0..3", "after each iteration 1: wait and barrier, 2: wait, 3: wait and untimed barrier (0)"},
    {'a', "average", "0..3", "report 0: rank 0's time, 1: the mean, 2: the least, 3: the greatest (1)"},
    {REPEATS, "repeats", "N", "report the median of N timings (1; 5 with --vs)"},
    {'N', "run_cycles", "N", "run the sweep N times; 0: until stopped (1)"},
    {'c', "check", "N", "checked runs for each size (1)"},
    {'T', "timeout", "SECONDS", "give up when one step takes longer (0: never)"},
    {'u', "unalign", "N", "start the buffers N elements late (0)"},
    {ODD, "odd", NULL, "take one element off each even count"},
    {'R', "local_register", "0..2", "1: register the buffers, 2: as symmetric windows (0)"},
    {'y', "stream_null", "0|1", "1: run on the GPU's default stream (0)"},
    {'C', "report_cputime", "0|1", "1: show the time that the host takes to issue a call (0)"},
    {'S', "report_timestamps", "0|1", "1: add the date and time to each row (0)"},
    {'M', "memory", "0|1", "1: report the memory that init, the buffers and the calls took (0)"},
    {REPORT_ALGORITHM, "report_algorithm", NULL, "add the algorithm to each row, as --vs does"},
    {'k', "kernel_num", "NAME", "force an algorithm, by name or number, or a plan's file (auto)"},
    {VS, "vs", "PATH", "run this libnccl.so.2 too, interleaved, and print the speed-up"},
    {JSON, "json", NULL, "print JSON instead of the table"},
    {'J', "output_file", "FILE", "write JSON to this file as well"},
    {PLOT, "plot", "FILE.svg", "draw latency and bus bandwidth against size"},
    {FROM, "from", "FILE", "run nothing, and draw --plot from this JSON of an earlier run"},
    {'x', "cta_policy", "0", "Tutti has no CTA policies"},
    {'D', "device_implementation", "0", "the benchmark has no kernels for NCCL's device API"},
    {'V', "device_cta_count", "16", "it is for the kernels of -D; NCCL_MAX_CTAS limits Tutti's"},
    {'I', "per_iter_timing", "0", "iterations are not timed singly; TUTTI_TRACE times every call"},
    {'K', "per_iter_skip", "0", "it is for the timings of -I"},
};

static const struct syntax syntax = {
    "Usage: tutti bench [COLLECTIVE] [FLAG...]\n\n"
    "Times a collective and checks its results, with the flags and the table of nccl-tests. COLLECTIVE is\n"
    "all_reduce (the default), all_gather, reduce_scatter, broadcast, reduce, gather, scatter, alltoall,\n"
    "alltoallv, sendrecv or hypercube. With no launcher and no --ranks, -t or -g, it picks a rank count.\n"
    "With no -b or -e, it sweeps from 1K by a factor of 4, to 256M on GPUs and 64M on the CPU.\n",
    flags,
    LENGTH(flags),
    false,
};

static const char *const type_names[BENCH_TYPES] = {
    "int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2",
};

const char *options_type_name(tutti_type type)
{
    return type_names[type];
}

const char *options_op_name(int op)
{
    return op == OP_NONE ? "none" : op == OP_MULSUM ? "mulsum" : tutti_op_name(op);
}

static int read_type(const struct flag *flag)
{
    char accepted[256] = "";
    for (int type = 0; type < BENCH_TYPES; type++) {
        if (strcasecmp(optarg, type_names[type]) == 0 || strcasecmp(optarg, tutti_type_name(type)) == 0)
            return type;
        flag_list_add(accepted, sizeof accepted, type_names[type]);
    }
    flag_list_add(accepted, sizeof accepted, "or all");
    if (strcasecmp(optarg, "all") != 0)
        flag_refuse(flag, accepted);
    return EVERY;
}

static int read_op(const struct flag *flag)
{
    char accepted[256] = "";
    for (int op = 0; op < BENCH_OPS; op++) {
        if (strcasecmp(optarg, options_op_name(op)) == 0)
            return op;
        flag_list_add(accepted, sizeof accepted, options_op_name(op));
    }
    flag_list_add(accepted, sizeof accepted, "or all");
    if (strcasecmp(optarg, "all") != 0)
        flag_refuse(flag, accepted);
    return EVERY;
}

static int read_root(const struct flag *flag)
{
    if (strcasecmp(optarg, "all") == 0)
        return EVERY;
    char *end;
    long root = strtol(optarg, &end, 0);
    if (end == optarg || *end || root < EVERY || root > INT_MAX)
        flag_refuse(flag, "a rank, or all");
    return (int)root;
}

bool options_names_file(const char *algorithm)
{
    return strpbrk(algorithm, "./");
}

static const char *read_algorithm(const struct flag *flag)
{
    char accepted[512] = "";
    for (int i = 0; tutti_algorithm_name(i); i++) {
        char number[16], entry[64];
        snprintf(number, sizeof number, "%d", i);
        if (strcasecmp(optarg, tutti_algorithm_name(i)) == 0 || strcmp(optarg, number) == 0)
            return tutti_algorithm_name(i);
        snprintf(entry, sizeof entry, "%s (%d)", tutti_algorithm_name(i), i);
        flag_list_add(accepted, sizeof accepted, entry);
    }
    const char *dash = strrchr(optarg, '-');
    if (options_names_file(optarg) || (dash && (strcasecmp(dash, "-packets") == 0 || strcasecmp(dash, "-staged") == 0)))
        return optarg;
    flag_list_add(accepted, sizeof accepted, "or a plan's file");
    flag_refuse(flag, accepted);
}

/* For a flag of nccl-tests that has no counterpart. Its row gives nccl-tests' default, and the reason. */
static void require_default(const struct flag *flag)
{
    if (strcmp(optarg, flag->value) != 0)
        cli_die(EXIT_USAGE, "-%c (--%s) takes only %s, not '%s': %s", flag->key, flag->name, flag->value, optarg,
                flag->help);
}

static void read_flag(struct options *options, const struct flag *flag)
{
    enum { MANY = 1000000000 };
    // clang-format off
    switch (flag->key) {
    case RANKS:   options->processes = flag_integer(flag, 1, LAUNCH_MAX_PROCESSES); break;
    case HOSTS:   options->hosts = flag_integer(flag, 1, LAUNCH_MAX_PROCESSES); break;
    case ODD:     options->odd = true; break;
    case TAPER:   options->taper = flag_bytes(flag); break;
    case PLOT:    options->plot = optarg; break;
    case FROM:    options->plot_from = optarg; break;
    case 't':     options->threads = flag_integer(flag, 1, 256); break;
    case 'g':     options->ranks_per_thread = flag_integer(flag, 1, 256); break;
    case 'p':     options->parallel_init = flag_integer(flag, 0, 1); break;
    case 'b':     options->min_bytes = flag_bytes(flag); break;
    case 'e':     options->max_bytes = flag_bytes(flag); break;
    case 'i':     options->step_bytes = flag_bytes(flag); break;
    case 'f':     options->step_factor = flag_integer(flag, 1, 1 << 20); break;
    case 'd':     options->type = read_type(flag); break;
    case 'o':     options->op = read_op(flag); break;
    case 'r':     options->root = read_root(flag); options->has_root = true; break;
    case 'n':     options->iterations = flag_integer(flag, 1, MANY); break;
    case 'w':     options->warm_ups = flag_integer(flag, 0, MANY); break;
    case 'm':     options->aggregated = flag_integer(flag, 1, 65536); break;
    case 'G':     options->graph_launches = flag_integer(flag, 0, MANY); break;
    case 'z':     options->blocking = flag_integer(flag, 0, 3); break;
    case 'a':     options->statistic = flag_integer(flag, 0, 3); break;
    case REPEATS: options->repeats = flag_integer(flag, 1, 100000); break;
    case 'N':     options->cycles = flag_integer(flag, 0, MANY); break;
    case 'c':     options->checks = flag_integer(flag, 0, MANY); break;
    case 'T':     options->timeout = flag_integer(flag, 0, MANY); break;
    case 'u':     options->unalign = flag_integer(flag, 0, 1 << 20); break;
    case 'R':     options->registration = flag_integer(flag, 0, 2); break;
    case 'k':     options->algorithm = read_algorithm(flag); break;
    case VS:      options->peer_path = optarg; break;
    case 'J':     options->output_file = optarg; break;
    case JSON:    options->json = true; break;
    case 'y':     options->null_stream = flag_integer(flag, 0, 1); break;
    case 'C':     options->report_cpu_time = flag_integer(flag, 0, 1); break;
    case 'S':     options->report_timestamps = flag_integer(flag, 0, 1); break;
    case 'M':     options->report_memory = flag_integer(flag, 0, 1); break;
    case REPORT_ALGORITHM: options->report_algorithm = true; break;
    default:      require_default(flag); break;
    }
    // clang-format on
    options->has_count |= flag->key == RANKS || flag->key == 't' || flag->key == 'g';
    options->has_min |= flag->key == 'b';
    options->has_max |= flag->key == 'e';
    options->has_step |= flag->key == 'i' || flag->key == 'f';
}

static bool is_bandwidth(double value)
{
    return isfinite(value) && value >= 0;
}

static bool is_gpu_number(double value)
{
    return value >= -1 && value <= INT16_MAX && value == floor(value);
}

static bool is_fraction(double value)
{
    return value >= 0 && value <= 1;
}

static bool is_zero(double value)
{
    return value == 0;
}

static double read_variable(const char *name, double unset, bool (*is_valid)(double), const char *accepted)
{
    const char *text = getenv(name);
    if (!text || !*text)
        return unset;
    char *end;
    double value = strtod(text, &end);
    if (*end || !is_valid(value))
        cli_die(EXIT_USAGE, "%s takes %s, not '%s'", name, accepted, text);
    return value;
}

static void read_variables(struct options *options)
{
    options->min_bandwidth = read_variable("NCCL_TESTS_MIN_BW", -1, is_bandwidth, "a bandwidth in GB/s");
    options->first_gpu = (int)read_variable("NCCL_TESTS_DEVICE", -1, is_gpu_number, "the number of a GPU");
    options->split = split_from_environment();
    if (options->collective->kind != TUTTI_ALL_TO_ALL_V)
        return;
    options->spread = read_variable("NCCL_TESTS_ALLTOALLV_SPREAD", 1, is_fraction, "a number from 0 to 1");
    read_variable("NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY", 0, is_zero, "only 0, as there are no figures for each rank");
    static const char *const of_matrix[] = {"NCCL_TESTS_ALLTOALLV_MATRIX_FILE", "NCCL_TESTS_ALLTOALLV_MATRIX_SCALE"};
    for (int i = 0; i < LENGTH(of_matrix); i++)
        if (getenv(of_matrix[i]))
            cli_die(EXIT_USAGE, "%s is set, but the benchmark reads no traffic matrix: unset it", of_matrix[i]);
}

static void refuse_conflicts(const struct options *options)
{
    if (options->has_min && options->has_max && options->min_bytes > options->max_bytes)
        cli_die(EXIT_USAGE, "-b (--minbytes) is %zu, which is more than the %zu of -e (--maxbytes)", options->min_bytes,
                options->max_bytes);
    if (options->step_factor == 1 && options->step_bytes == 0)
        cli_die(EXIT_USAGE, "-i (--stepbytes) takes at least 1 byte, not '0', unless -f gives a factor");
    if (options->cycles == 0 && (options->json || options->output_file || options->plot))
        cli_die(EXIT_USAGE,
                "-N (--run_cycles) 0 never ends, and JSON and plots are written at the end: give a number of cycles");
    const char *ending = options->plot ? strrchr(basename(options->plot), '.') : NULL;
    if (ending && strcasecmp(ending, ".svg") != 0)
        cli_die(EXIT_USAGE, "--plot writes SVG, so its file should not end in '%s'", ending);
    if (options->null_stream && options->graph_launches)
        cli_die(EXIT_USAGE, "-G (--cudagraph) cannot capture the default stream of -y (--stream_null)");
    if (options->plot_from && !options->plot)
        cli_die(EXIT_USAGE, "--from only draws: name the picture with --plot");
    if (options->peer_path && access(options->peer_path, R_OK) != 0)
        cli_die(EXIT_USAGE, "--vs takes the path of a libnccl.so.2, and '%s' cannot be read: %m", options->peer_path);
}

void options_parse(struct options *options, int argc, char **argv)
{
    *options = (struct options){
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
        .hosts = 1,
        .threads = 1,
        .ranks_per_thread = 1,
    };
    for (const struct flag *flag; (flag = flags_next(&syntax, argc, argv));)
        read_flag(options, flag);
    if (argc - optind > 1)
        cli_die(EXIT_USAGE, "name one collective, not both '%s' and '%s'", argv[optind], argv[optind + 1]);
    options->collective = collective_find(optind < argc ? argv[optind] : "all_reduce");
    if (options->repeats == 0)
        options->repeats = options->peer_path ? 5 : 1;
    options->report_algorithm |= options->peer_path != NULL;
    read_variables(options);
    refuse_conflicts(options);
}

void options_choose_sizes(struct options *options, bool gpu)
{
    const size_t usual = 32 * MIB; /* nccl-tests' default for both ends */
    if (!options->has_min && !options->has_max) {
        options->min_bytes = KIB;
        options->max_bytes = (gpu ? 256 : 64) * MIB;
        if (!options->has_step)
            options->step_factor = 4;
    } else if (!options->has_min) {
        options->min_bytes = options->max_bytes < usual ? options->max_bytes : usual;
    } else if (!options->has_max) {
        options->max_bytes = options->min_bytes > usual ? options->min_bytes : usual;
    }
}

bool options_share_gpus(const struct options *options, int processes, int gpus)
{
    return processes * options->threads * options->ranks_per_thread > gpus ||
           (options->first_gpu >= 0 && processes > 1);
}

size_t options_next_size(const struct options *options, size_t bytes)
{
    if (options->step_factor == 1)
        return bytes + options->step_bytes;
    return bytes == 0 ? 1 : bytes * (size_t)options->step_factor;
}
