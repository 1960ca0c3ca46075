#include "bench/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cli.h"

struct report {
    const struct options *options;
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
};

#define TIMESTAMP_FORMAT "%Y-%m-%d %H:%M:%S"

static const char *const place_keys[PLACES] = {"out_of_place", "in_place"};

__attribute__((format(printf, 2, 3))) static void print(const struct report *report, const char *format, ...)
{
    if (report->options->json)
        return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(report->out, format, arguments);
    va_end(arguments);
}

static json_object *append(const struct report *report, const char *list, json_object *value)
{
    return json_append(json_in(report->document, list), value);
}

static void describe_settings(const struct report *report)
{
    const struct options *o = report->options;
    bool multiplies = o->step_factor > 1;
    print(report,
          "# nThread %d nGpus %d minBytes %zu maxBytes %zu step: %zu(%s) warmup iters: %d iters: %d agg iters: %d "
          "validation: %d graph: %d unalign: %d blocking: %d register: %d repeats: %d\n",
          o->threads, o->ranks_per_thread, o->min_bytes, o->max_bytes,
          multiplies ? (size_t)o->step_factor : o->step_bytes, multiplies ? "factor" : "bytes", o->warm_ups,
          o->iterations, o->aggregated, o->checks, o->graph_launches, o->unalign, o->blocking, o->registration,
          o->repeats);

    json_object *settings = json_put(report->document, "settings", json_object_new_object());
    json_put_integer(settings, "nthreads", o->threads);
    json_put_integer(settings, "ngpus", o->ranks_per_thread);
    json_put_integer(settings, "parallel_init", o->parallel_init);
    json_put_integer(settings, "minbytes", (int64_t)o->min_bytes);
    json_put_integer(settings, "maxbytes", (int64_t)o->max_bytes);
    json_put_integer(settings, "stepbytes", (int64_t)o->step_bytes);
    json_put_integer(settings, "stepfactor", o->step_factor);
    json_put_integer(settings, "iters", o->iterations);
    json_put_integer(settings, "warmup_iters", o->warm_ups);
    json_put_integer(settings, "agg_iters", o->aggregated);
    json_put_integer(settings, "cudagraph", o->graph_launches);
    json_put_integer(settings, "blocking", o->blocking);
    json_put_integer(settings, "average", o->statistic);
    json_put_integer(settings, "repeats", o->repeats);
    json_put_integer(settings, "run_cycles", o->cycles);
    json_put_integer(settings, "check", o->checks);
    json_put_integer(settings, "unalign", o->unalign);
    json_put_integer(settings, "local_register", o->registration);
    json_put_integer(settings, "stream_null", o->null_stream);
    json_put_integer(settings, "taper", (int64_t)o->taper);
    json_put_integer(settings, "odd", o->odd);
    json_put_integer(settings, "hosts", o->hosts);
    if (o->collective->kind == TUTTI_ALL_TO_ALL_V)
        json_put_number(settings, "spread", o->spread);
    json_put_text(settings, "kernel_num", o->algorithm ? o->algorithm : tutti_algorithm_name(0));
}

static void describe_ranks(const struct report *report, const struct location *ranks, int count)
{
    print(report, "#\n# Using devices\n");
    for (int i = 0; i < count; i++) {
        const struct shim_identity *device = &ranks[i].device;
        print(report, "#  Rank %2d Group %2d Pid %6d on %10s device %2d [%s] %s\n", i, ranks[i].group, ranks[i].pid,
              ranks[i].host, device->ordinal, device->bus[0] ? device->bus : "host", device->name);
        json_object *rank = append(report, "ranks", json_object_new_object());
        json_put_text(rank, "host", ranks[i].host);
        json_put_integer(rank, "group", ranks[i].group);
        json_put_integer(rank, "pid", ranks[i].pid);
        json_put_integer(rank, "device", device->ordinal);
        json_put_text(rank, "device_name", device->name);
    }
    print(report, "#\n");
}

struct report *report_open(const struct options *options, FILE *out, tutti_backend backend,
                           const struct location *ranks, int count)
{
    struct report *report = cli_alloc(1, sizeof *report);
    *report = (struct report){.options = options, .out = out, .document = json_object_new_object()};
    report->gpu = backend != TUTTI_BACKEND_CPU;
    setvbuf(report->out, NULL, _IOLBF, 0);
    /* What the file holds is kept until there are new results. */
    if (options->output_file && !(report->file = fopen(options->output_file, "ae")))
        cli_die(EXIT_USAGE, "-J (--output_file): cannot write '%s': %m", options->output_file);
    FILE *plot = options->plot ? fopen(options->plot, "ae") : NULL;
    if (options->plot && (!plot || fclose(plot) != 0))
        cli_die(EXIT_USAGE, "--plot: cannot write '%s': %m", options->plot);

    print(report, "# tutti bench %s\n# Collective test starting: %s_perf\n", library_version(OURS).text,
          options->collective->name);
    json_put_integer(report->document, "version", REPORT_VERSION);
    json_put_text(report->document, "collective", options->collective->name);
    json_put_text(report->document, "backend",
                  backend == TUTTI_BACKEND_CUDA  ? "cuda"
                  : backend == TUTTI_BACKEND_HIP ? "hip"
                                                 : "cpu");
    describe_settings(report);
    static const char *const lists[] = {"ranks", "notes", "libraries", "results"};
    for (int i = 0; i < LENGTH(lists); i++)
        json_put_list(report->document, lists[i]);
    describe_ranks(report, ranks, count);
    return report;
}

void report_note(struct report *report, const char *format, ...)
{
    if (!report)
        return;
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print(report, "# %s\n", text);
    append(report, "notes", json_text(text));
}

void report_library(struct report *report, int which, const char *path, double init_seconds, double memory)
{
    json_object *entry = append(report, "libraries", json_object_new_object());
    json_put_text(entry, "name", library_name(which));
    json_put_text(entry, "version", library_version(which).text);
    json_put_text(entry, "path", path);
    json_put_number(entry, "init_seconds", init_seconds);
    json_put(entry, "memory_per_rank", memory < 0 ? NULL : json_object_new_int64((int64_t)memory));

    print(report, "# %s %s: init %.3f s", library_name(which), library_version(which).text, init_seconds);
    if (memory >= 0)
        print(report, ", %.1f MiB per rank", memory / (1 << 20));
    if (path)
        print(report, ", from %s",
              json_object_to_json_string_ext(json_in(entry, "path"), JSON_C_TO_STRING_NOSLASHESCAPE));
    print(report, "\n");
}

static void print_heading(const struct report *report)
{
    const struct options *options = report->options;
    const bool cpu = options->report_cpu_time;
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
    print(report, "#\n");
    for (int i = 0; i < LENGTH(lines); i++) {
        print(report, "#%51s%33s%33s", lines[i].left, lines[i].place[0], lines[i].place[1]);
        if (options->report_timestamps)
            print(report, "%21s", lines[i].timestamp);
        if (options->report_algorithm)
            print(report, "%22s", lines[i].algorithm);
        if (options->peer_path)
            print(report, "%26s%26s", lines[i].versus[0], lines[i].versus[1]);
        print(report, "\n");
    }
}

/* With as many decimals as fit, up to two. */
static void print_figure(const struct report *report, int width, double value)
{
    int decimals = 2;
    while (decimals >= 0 && snprintf(NULL, 0, "%.*f", decimals, value) > width)
        decimals--;
    if (decimals >= 0)
        print(report, "  %*.*f", width, decimals, value);
    else
        print(report, "  %*.*e", width, width - 6, value);
}

static void print_time(const struct report *report, const struct result *result)
{
    print_figure(report, 7, (report->options->report_cpu_time ? result->cpu_seconds : result->seconds) * 1e6);
}

static void print_wrong(const struct report *report, const struct result *result)
{
    if (result->checked)
        print(report, "  %6" PRIu64, result->wrong);
    else
        print(report, "  %6s", "N/A");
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
static void print_change_of_algorithm(struct report *report, const struct row *row)
{
    if (report->options->report_algorithm || strcmp(row->algorithm, report->algorithm) == 0)
        return;
    snprintf(report->algorithm, sizeof report->algorithm, "%s", row->algorithm);
    print(report, "# Algorithm from the next row on (%s): %s\n", options_type_name(row->problem->type), row->algorithm);
}

static void print_row(const struct report *report, const struct row *row)
{
    const struct problem *problem = row->problem;
    print(report, "%12zu  %12zu  %8s  %6s  %6d", problem->span * tutti_type_size(problem->type), problem->count,
          options_type_name(problem->type), options_op_name(problem->op), problem->root);
    for (int place = 0; place < PLACES; place++) {
        const struct result *ours = &row->results[place][OURS];
        print_time(report, ours);
        print_figure(report, 6, bandwidth(problem_algorithm_bytes(problem), ours));
        print_figure(report, 6, bandwidth(problem_bus_bytes(problem), ours));
        print_wrong(report, ours);
    }
    if (report->options->report_timestamps)
        print(report, "%21s", report->timestamp);
    if (report->options->report_algorithm)
        print(report, "  %20s", row->algorithm);
    for (int place = 0; report->options->peer_path && place < PLACES; place++) {
        print_time(report, &row->results[place][THEIRS]);
        print_wrong(report, &row->results[place][THEIRS]);
        print_figure(report, 7, speedup(row, place));
    }
    print(report, "\n");
}

static json_object *describe_result(const struct report *report, const struct problem *problem,
                                    const struct result *result)
{
    json_object *entry = json_object_new_object();
    json_put_number(entry, "time_us", result->seconds * 1e6);
    if (report->options->report_cpu_time)
        json_put_number(entry, "cpu_time_us", result->cpu_seconds * 1e6);
    json_put_number(entry, "algbw", bandwidth(problem_algorithm_bytes(problem), result));
    json_put_number(entry, "busbw", bandwidth(problem_bus_bytes(problem), result));
    json_put(entry, "wrong", result->checked ? json_object_new_int64((int64_t)result->wrong) : NULL);
    return entry;
}

static void describe_row(const struct report *report, const struct row *row)
{
    const struct problem *problem = row->problem;
    json_object *entry = append(report, "results", json_object_new_object());
    json_put_integer(entry, "size", (int64_t)(problem->span * tutti_type_size(problem->type)));
    json_put_integer(entry, "count", (int64_t)problem->count);
    json_put_text(entry, "type", options_type_name(problem->type));
    json_put_text(entry, "op", options_op_name(problem->op));
    json_put_integer(entry, "root", problem->root);
    json_put_text(entry, "algorithm", row->algorithm);
    if (report->options->report_timestamps)
        json_put_text(entry, "timestamp", report->timestamp);
    for (int place = 0; place < PLACES; place++) {
        json_object *ours =
            json_put(entry, place_keys[place], describe_result(report, problem, &row->results[place][OURS]));
        if (report->options->peer_path) {
            json_put(ours, "vs", describe_result(report, problem, &row->results[place][THEIRS]));
            json_put_number(ours, "speedup", speedup(row, place));
        }
    }
}

void report_row(struct report *report, const struct row *row)
{
    const struct options *options = report->options;
    if (report->rows++ == 0)
        print_heading(report);
    struct tm local;
    strftime(report->timestamp, sizeof report->timestamp, TIMESTAMP_FORMAT, localtime_r(&(time_t){time(NULL)}, &local));
    print_change_of_algorithm(report, row);
    print_row(report, row);
    if (options->json || options->output_file || options->plot)
        describe_row(report, row);

    bool compared = options->peer_path && row->problem->span > 0;
    report->compared += compared;
    for (int place = 0; place < PLACES; place++) {
        report->wrong += row->results[place][OURS].wrong + row->results[place][THEIRS].wrong;
        report->bus_bandwidth_sum += bandwidth(problem_bus_bytes(row->problem), &row->results[place][OURS]);
        if (compared)
            report->log_speedup_sums[place] += log(speedup(row, place));
    }
}

void report_memory(struct report *report, const double bytes[MEMORY_STAGES])
{
    memcpy(report->memory, bytes, sizeof report->memory);
}

/* As nccl-tests does: three digits, and units that are powers of 1024. */
static void print_bytes(const struct report *report, double bytes)
{
    static const char *const units[] = {"B", "KB", "MB", "GB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < LENGTH(units) - 1; unit++)
        bytes /= 1024;
    print(report, "%.*f %s", (bytes < 10) + (bytes < 100), bytes, units[unit]);
}

static void sum_up_memory(const struct report *report)
{
    static const struct {
        const char *label, *key;
    } stages[MEMORY_STAGES] = {
        {"Initialization", "initialization"}, {"User-Allocated", "user_allocated"}, {"Collective", "collective"}};
    json_object *entry = json_put(report->document, "memory", json_object_new_object());
    double total = 0;
    print(report, "# %-20s : ", report->gpu ? "GPU memory usage" : "Host memory usage");
    for (int stage = 0; stage < MEMORY_STAGES; stage++) {
        json_put_integer(entry, stages[stage].key, (int64_t)report->memory[stage]);
        total += report->memory[stage];
        print(report, "%s ", stages[stage].label);
        print_bytes(report, report->memory[stage]);
        print(report, " | ");
    }
    print(report, "Total  ");
    print_bytes(report, total);
    print(report, "\n");
}

static void sum_up_speedups(const struct report *report)
{
    json_object *entry = json_put(report->document, "speedup", json_object_new_object());
    double means[PLACES];
    for (int place = 0; place < PLACES; place++) {
        means[place] = exp(report->log_speedup_sums[place] / (double)report->compared);
        json_put_number(entry, place_keys[place], means[place]);
    }
    print(report, "# Speed-up (geometric mean) : %.3f out of place, %.3f in place\n", means[OUT_OF_PLACE],
          means[IN_PLACE]);
}

static bool sum_up(const struct report *report)
{
    const struct options *options = report->options;
    double average = report->bus_bandwidth_sum / (double)(PLACES * report->rows);
    bool right = report->wrong == 0, fast = average >= 0.9 * options->min_bandwidth;
    const char *verdict = fast ? "OK" : "FAILED";
    print(report, "# Out of bounds values : %" PRIu64 " %s\n", report->wrong, right ? "OK" : "FAILED");
    print(report, "# Avg bus bandwidth    : %g %s\n", average, options->min_bandwidth < 0 ? "" : verdict);
    json_put_integer(report->document, "wrong", (int64_t)report->wrong);
    json_put_number(report->document, "avg_busbw", average);
    if (report->compared)
        sum_up_speedups(report);
    print(report, "#\n# Collective test concluded: %s_perf\n", options->collective->name);
    if (options->report_memory)
        sum_up_memory(report);
    json_put(report->document, "ok", json_object_new_boolean(right && fast));
    return right && fast;
}

bool report_close(struct report *report)
{
    bool passed = sum_up(report);
    if (report->options->json)
        fprintf(report->out, "%s\n", json_format(report->document));
    if (ferror(report->out) | fclose(report->out))
        cli_die(EXIT_FAILURE, "cannot write to the standard output: %m");
    if (report->file) {
        json_save(report->document, report->options->output_file);
        fclose(report->file);
    }
    if (report->options->plot)
        plot_draw(report->document, "the results", report->options->plot);
    json_object_put(report->document);
    free(report);
    return passed;
}
