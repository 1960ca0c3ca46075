#include "bench/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cli.h"

static struct {
    FILE *out, *file;
    json_object *document;
    uint64_t rows, wrong;
    double bus_bandwidth_sum;
    uint64_t compared; /* rows that move something */
    double log_speedup_sums[PLACES];
    bool gpu;
    char algorithm[256]; /* of the latest row */
    char timestamp[32];  /* likewise */
    double memory[MEMORY_STAGES];
} report;

#define TIMESTAMP_FORMAT "%Y-%m-%d %H:%M:%S"

static const char *const place_keys[PLACES] = {"out_of_place", "in_place"};

/* Into the table, which JSON replaces. */
#define print(...) (options.json ? (void)0 : (void)fprintf(report.out, __VA_ARGS__))

static void describe_settings(void)
{
    const struct options *o = &options;
    bool multiplies = o->step_factor > 1;
    print("# nThread %d nGpus %d minBytes %zu maxBytes %zu step: %zu(%s) warmup iters: %d iters: %d agg iters: %d "
          "validation: %d graph: %d unalign: %d blocking: %d register: %d repeats: %d\n",
          o->threads, o->ranks_per_thread, o->min_bytes, o->max_bytes,
          multiplies ? (size_t)o->step_factor : o->step_bytes, multiplies ? "factor" : "bytes", o->warm_ups,
          o->iterations, o->aggregated, o->checks, o->graph_launches, o->unalign, o->blocking, o->registration,
          o->repeats);

    options_describe(json_put(report.document, "settings", json_object_new_object()));
}

static void describe_ranks(const struct location *ranks, int count)
{
    print("#\n# Using devices\n");
    for (int i = 0; i < count; i++) {
        const struct shim_identity *device = &ranks[i].device;
        print("#  Rank %2d Group %2d Pid %6d on %10s device %2d [%s] %s\n", i, ranks[i].group, ranks[i].pid,
              ranks[i].host, device->ordinal, device->bus[0] ? device->bus : "host", device->name);
        json_object *rank = json_append_object(json_in(report.document, "ranks"));
        json_put_text(rank, "host", ranks[i].host);
        json_put_integer(rank, "group", ranks[i].group);
        json_put_integer(rank, "pid", ranks[i].pid);
        json_put_integer(rank, "device", device->ordinal);
        json_put_text(rank, "device_name", device->name);
    }
    print("#\n");
}

void report_open(FILE *out, tutti_backend backend, const struct location *ranks, int count)
{
    report.out = out;
    report.document = json_object_new_object();
    report.gpu = backend != TUTTI_BACKEND_CPU;
    setvbuf(report.out, NULL, _IOLBF, 0);
    /* What the file holds is kept until there are new results. */
    if (options.output_file && !(report.file = fopen(options.output_file, "ae")))
        cli_die(EXIT_USAGE, "-J (--output_file): cannot write '%s': %m", options.output_file);
    if (options.plot && !cli_can_write(options.plot))
        cli_die(EXIT_USAGE, "--plot: cannot write '%s': %m", options.plot);

    print("# tutti bench %s\n# Collective test starting: %s_perf\n", library_version(OURS).text,
          options.collective->name);
    json_put_integer(report.document, "version", REPORT_VERSION);
    json_put_text(report.document, "collective", options.collective->name);
    json_put_text(report.document, "backend",
                  backend == TUTTI_BACKEND_CUDA  ? "cuda"
                  : backend == TUTTI_BACKEND_HIP ? "hip"
                                                 : "cpu");
    describe_settings();
    static const char *const lists[] = {"ranks", "notes", "libraries", "results"};
    for (int i = 0; i < LENGTH(lists); i++)
        json_put_list(report.document, lists[i]);
    describe_ranks(ranks, count);
}

void report_add_note(const char *text)
{
    if (!report.out)
        return;
    print("# %s\n", text);
    json_append(json_in(report.document, "notes"), json_text(text));
}

void report_library(int which, double init_seconds, double memory)
{
    const char *path = which == OURS ? NULL : options.peer_path;
    json_object *entry = json_append_object(json_in(report.document, "libraries"));
    json_put_text(entry, "name", library_name(which));
    json_put_text(entry, "version", library_version(which).text);
    json_put_text(entry, "path", path);
    json_put_number(entry, "init_seconds", init_seconds);
    json_put(entry, "memory_per_rank", memory < 0 ? NULL : json_object_new_int64((int64_t)memory));

    print("# %s %s: init %.3f s", library_name(which), library_version(which).text, init_seconds);
    if (memory >= 0)
        print(", %.1f MiB per rank", memory / (1 << 20));
    if (path)
        print(", from %s", json_object_to_json_string_ext(json_in(entry, "path"), JSON_C_TO_STRING_NOSLASHESCAPE));
    print("\n");
}

static void print_heading(void)
{
    const bool cpu = options.report_cpu_time;
    const char *ours = cpu ? "cputime   algbw   busbw  #wrong" : "time   algbw   busbw  #wrong";
    const char *theirs = cpu ? "cputime  #wrong  speedup" : "time  #wrong  speedup";
    const struct {
        const char *left, *place[PLACES], *timestamp, *algorithm, *versus[PLACES];
    } lines[] = {
        {"", {"out-of-place       ", "in-place         "}, "", "", {"vs out-of-place    ", "vs in-place      "}},
        {"size         count      type   redop    root", {ours, ours}, "timestamp", "algorithm", {theirs, theirs}},
        {"(B)    (elements)                          ",
         {"(us)  (GB/s)  (GB/s)        ", "(us)  (GB/s)  (GB/s)        "},
         TIMESTAMP_FORMAT,
         "",
         {"(us)                 ", "(us)                 "}},
    };
    print("#\n");
    for (int i = 0; i < LENGTH(lines); i++) {
        print("#%51s%33s%33s", lines[i].left, lines[i].place[0], lines[i].place[1]);
        if (options.report_timestamps)
            print("%21s", lines[i].timestamp);
        if (options.report_algorithm)
            print("%22s", lines[i].algorithm);
        if (options.peer_path)
            print("%26s%26s", lines[i].versus[0], lines[i].versus[1]);
        print("\n");
    }
}

/* With as many decimals as fit, up to two. */
static void print_figure(int width, double value)
{
    int decimals = 2;
    while (decimals >= 0 && snprintf(NULL, 0, "%.*f", decimals, value) > width)
        decimals--;
    if (decimals >= 0)
        print("  %*.*f", width, decimals, value);
    else
        print("  %*.*e", width, width - 6, value);
}

static void print_time(const struct result *result)
{
    print_figure(7, (options.report_cpu_time ? result->cpu_seconds : result->seconds) * 1e6);
}

static void print_wrong(const struct result *result)
{
    if (result->checked)
        print("  %6" PRIu64, result->wrong);
    else
        print("  %6s", "N/A");
}

static double bandwidth(double bytes, const struct result *result)
{
    return bytes == 0 ? 0 : bytes / result->seconds * 1e-9;
}

static double speedup(const struct row *row, int place)
{
    return row->results[place][THEIRS].seconds / row->results[place][OURS].seconds;
}

/* Tools that read nccl-tests' table want 13 fields in a row, and skip comments. */
static void print_change_of_algorithm(const struct row *row)
{
    if (options.report_algorithm || strcmp(row->algorithm, report.algorithm) == 0)
        return;
    snprintf(report.algorithm, sizeof report.algorithm, "%s", row->algorithm);
    print("# Algorithm from the next row on (%s): %s\n", options_type_name(row->problem->type), row->algorithm);
}

static void print_row(const struct row *row)
{
    const struct problem *problem = row->problem;
    print("%12zu  %12zu  %8s  %6s  %6d", problem->span * tutti_type_size(problem->type), problem->count,
          options_type_name(problem->type), options_op_name(problem->op), problem->root);
    for (int place = 0; place < PLACES; place++) {
        const struct result *ours = &row->results[place][OURS];
        print_time(ours);
        print_figure(6, bandwidth(problem_algorithm_bytes(problem), ours));
        print_figure(6, bandwidth(problem_bus_bytes(problem), ours));
        print_wrong(ours);
    }
    if (options.report_timestamps)
        print("%21s", report.timestamp);
    if (options.report_algorithm)
        print("  %20s", row->algorithm);
    for (int place = 0; options.peer_path && place < PLACES; place++) {
        print_time(&row->results[place][THEIRS]);
        print_wrong(&row->results[place][THEIRS]);
        print_figure(7, speedup(row, place));
    }
    print("\n");
}

static json_object *describe_result(const struct problem *problem, const struct result *result)
{
    json_object *entry = json_object_new_object();
    json_put_number(entry, "time_us", result->seconds * 1e6);
    if (options.report_cpu_time)
        json_put_number(entry, "cpu_time_us", result->cpu_seconds * 1e6);
    json_put_number(entry, "algbw", bandwidth(problem_algorithm_bytes(problem), result));
    json_put_number(entry, "busbw", bandwidth(problem_bus_bytes(problem), result));
    json_put(entry, "wrong", result->checked ? json_object_new_int64((int64_t)result->wrong) : NULL);
    return entry;
}

static void describe_row(const struct row *row)
{
    const struct problem *problem = row->problem;
    json_object *entry = json_append_object(json_in(report.document, "results"));
    json_put_integer(entry, "size", (int64_t)(problem->span * tutti_type_size(problem->type)));
    json_put_integer(entry, "count", (int64_t)problem->count);
    json_put_text(entry, "type", options_type_name(problem->type));
    json_put_text(entry, "op", options_op_name(problem->op));
    json_put_integer(entry, "root", problem->root);
    json_put_text(entry, "algorithm", row->algorithm);
    if (options.report_timestamps)
        json_put_text(entry, "timestamp", report.timestamp);
    for (int place = 0; place < PLACES; place++) {
        json_object *ours = json_put(entry, place_keys[place], describe_result(problem, &row->results[place][OURS]));
        if (options.peer_path) {
            json_put(ours, "vs", describe_result(problem, &row->results[place][THEIRS]));
            json_put_number(ours, "speedup", speedup(row, place));
        }
    }
}

void report_row(const struct row *row)
{
    if (report.rows++ == 0)
        print_heading();
    struct tm local;
    strftime(report.timestamp, sizeof report.timestamp, TIMESTAMP_FORMAT, localtime_r(&(time_t){time(NULL)}, &local));
    print_change_of_algorithm(row);
    print_row(row);
    if (options.json || options.output_file || options.plot)
        describe_row(row);

    bool compared = options.peer_path && row->problem->span > 0;
    report.compared += compared;
    for (int place = 0; place < PLACES; place++) {
        report.wrong += row->results[place][OURS].wrong + row->results[place][THEIRS].wrong;
        report.bus_bandwidth_sum += bandwidth(problem_bus_bytes(row->problem), &row->results[place][OURS]);
        if (compared)
            report.log_speedup_sums[place] += log(speedup(row, place));
    }
}

void report_memory(const double bytes[MEMORY_STAGES])
{
    memcpy(report.memory, bytes, sizeof report.memory);
}

/* As nccl-tests does: three digits, and units that are powers of 1024. */
static struct string format_memory(double bytes)
{
    static const char *const units[] = {"B", "KB", "MB", "GB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < LENGTH(units) - 1; unit++)
        bytes /= 1024;
    return sprint("%.*f %s", (bytes < 10) + (bytes < 100), bytes, units[unit]);
}

static void sum_up_memory(void)
{
    static const struct {
        const char *label, *key;
    } stages[MEMORY_STAGES] = {
        {"Initialization", "initialization"}, {"User-Allocated", "user_allocated"}, {"Collective", "collective"}};
    json_object *entry = json_put(report.document, "memory", json_object_new_object());
    double total = 0;
    print("# %-20s : ", report.gpu ? "GPU memory usage" : "Host memory usage");
    for (int stage = 0; stage < MEMORY_STAGES; stage++) {
        json_put_integer(entry, stages[stage].key, (int64_t)report.memory[stage]);
        total += report.memory[stage];
        print("%s %s | ", stages[stage].label, format_memory(report.memory[stage]).text);
    }
    print("Total  %s\n", format_memory(total).text);
}

static void sum_up_speedups(void)
{
    json_object *entry = json_put(report.document, "speedup", json_object_new_object());
    double means[PLACES];
    for (int place = 0; place < PLACES; place++) {
        means[place] = exp(report.log_speedup_sums[place] / (double)report.compared);
        json_put_number(entry, place_keys[place], means[place]);
    }
    print("# Speed-up (geometric mean) : %.3f out of place, %.3f in place\n", means[OUT_OF_PLACE], means[IN_PLACE]);
}

static bool sum_up(void)
{
    double average = report.bus_bandwidth_sum / (double)(PLACES * report.rows);
    bool right = report.wrong == 0, fast = average >= 0.9 * options.min_bandwidth;
    const char *verdict = fast ? "OK" : "FAILED";
    print("# Out of bounds values : %" PRIu64 " %s\n", report.wrong, right ? "OK" : "FAILED");
    print("# Avg bus bandwidth    : %g %s\n", average, options.min_bandwidth < 0 ? "" : verdict);
    json_put_integer(report.document, "wrong", (int64_t)report.wrong);
    json_put_number(report.document, "avg_busbw", average);
    if (report.compared)
        sum_up_speedups();
    print("#\n# Collective test concluded: %s_perf\n", options.collective->name);
    if (options.report_memory)
        sum_up_memory();
    json_put(report.document, "ok", json_object_new_boolean(right && fast));
    return right && fast;
}

bool report_close(void)
{
    bool passed = sum_up();
    if (options.json)
        fprintf(report.out, "%s\n", json_format(report.document));
    cli_flush(report.out, "the standard output");
    if (report.file) {
        json_save(report.document, options.output_file);
        fclose(report.file);
    }
    if (options.plot)
        plot_draw(report.document, "the results", options.plot);
    json_object_put(report.document);
    return passed;
}
