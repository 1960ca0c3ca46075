/* tutti trace: merges a job's trace files, and prints the summary. */
#include "trace/trace.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"

enum { MOST_CALL_ROWS = 12, MOST_RANK_ROWS = 16 };

static const char *output;
static int teams = 4;
static bool json;

static void read_teams(const struct flag *flag)
{
    teams = strcmp(optarg, "all") == 0 ? INT_MAX : flag_integer(flag, 0, INT_MAX);
}

static const struct flag flags[] = {
    {'o', "output", "FILE", "write the Chrome trace here (FOLDER/trace.json)", .text = &output},
    {0, "teams", "N|all", "show this many of each rank's teams in it; the summary counts all (4)", .read = read_teams},
    {0, "json", NULL, "print the summary as JSON", .given = &json},
    {0},
};

static const char usage[] =
    "Usage: tutti trace [FLAG...] FOLDER\n\n"
    "Merges what a job wrote under TUTTI_TRACE=FOLDER into one Chrome trace, which ui.perfetto.dev opens.\n"
    "Prints where the time went, which rank kept the others waiting, and what is missing.\n";

static struct string time_in(json_object *object, const char *key)
{
    return format_time(json_number_in(object, key) * 1e3);
}

static double total_time(json_object *list)
{
    double total = 0;
    for (size_t i = 0; i < json_object_array_length(list); i++)
        total += json_number_in(json_object_array_get_idx(list, i), "time_us");
    return total > 0 ? total : 1;
}

static void print_calls(json_object *calls, bool has_all)
{
    const size_t count = json_object_array_length(calls);
    const double total = total_time(calls);
    printf("\n  %-15s %22s  %-21s %7s %10s %10s %7s %8s\n", "call", "count", "algorithm", "calls", "each", "in all",
           has_all ? "share" : "of kept", "waiting");
    for (size_t i = 0; i < count && i < MOST_CALL_ROWS; i++) {
        json_object *call = json_object_array_get_idx(calls, i);
        const double time = json_number_in(call, "time_us"), made = json_number_in(call, "calls");
        const char *type = json_text_in(call, "type");
        printf("  %-15s %22s  %-21s %7.6g %10s %10s %6.0f%% %7.0f%%\n", json_text_in(call, "name"),
               *type ? sprint("%s %s", json_text_in(call, "count"), type).text : "", json_text_in(call, "algorithm"),
               made, format_time(time / made * 1e3).text, time_in(call, "time_us").text, 100 * time / total,
               time > 0 ? 100 * json_number_in(call, "waiting_us") / time : 0);
    }
    if (count > MOST_CALL_ROWS)
        printf("  and %zu more, which --json lists\n", count - MOST_CALL_ROWS);
}

static void print_work(json_object *communicator)
{
    json_object *steps = json_in(communicator, "steps");
    struct string list = {""};
    for (size_t i = 0; i < json_object_array_length(steps); i++) {
        json_object *step = json_object_array_get_idx(steps, i);
        const double share = json_number_in(step, "time_us") / total_time(steps);
        list_add(&list, sprint("%s %.0f%%", json_text_in(step, "name"), 100 * share).text);
    }
    if (*list.text)
        printf("\n  Inside the kernels: %s\n", list.text);
    json_object *work;
    for (size_t i = 0; (work = json_item_in(communicator, "proxy", i)); i++) {
        const double spans = json_number_in(work, "spans");
        printf("  Proxies, %s: %.0f times, %s in all, %s each\n", json_text_in(work, "name"), spans,
               format_bytes(json_number_in(work, "bytes")).text,
               format_time(json_number_in(work, "time_us") / spans * 1e3).text);
    }
}

static int by_blame(const void *first, const void *second)
{
    const double a = json_number_in(*(json_object *const *)first, "kept_waiting_us");
    const double b = json_number_in(*(json_object *const *)second, "kept_waiting_us");
    return (a < b) - (a > b);
}

static void print_ranks(json_object *ranks)
{
    json_object_array_sort(ranks, by_blame);
    printf("\n  %5s %8s %10s %10s %14s  %s\n", "rank", "calls", "in calls", "came last", "others waited", "where");
    for (size_t i = 0; i < json_object_array_length(ranks) && i < MOST_RANK_ROWS; i++) {
        json_object *rank = json_object_array_get_idx(ranks, i);
        printf("  %5s %8s %10s %10s %14s  %s, process %s\n", json_text_in(rank, "rank"), json_text_in(rank, "calls"),
               time_in(rank, "time_us").text, json_text_in(rank, "last"), time_in(rank, "kept_waiting_us").text,
               json_text_in(rank, "host"), json_text_in(rank, "pid"));
    }
    json_object *first = json_object_array_get_idx(ranks, 0);
    if (json_number_in(first, "kept_waiting_us") > 0)
        printf("\n  The others waited longest for rank %s: %s each\n", json_text_in(first, "rank"),
               time_in(first, "kept_waiting_us").text);
}

static void print_sentences(const char *heading, json_object *sentences)
{
    for (size_t i = 0; i < json_object_array_length(sentences); i++)
        printf("%s  %s\n%s", i ? "" : heading, json_object_get_string(json_object_array_get_idx(sentences, i)),
               i + 1 == json_object_array_length(sentences) ? "\n" : "");
}

static void print_summary(json_object *summary)
{
    print_sentences("Missing:\n", json_in(summary, "missing"));
    json_object *communicator;
    for (size_t i = 0; (communicator = json_item_in(summary, "communicators", i)); i++) {
        json_object *calls = json_in(communicator, "calls");
        const char *name = json_text_in(communicator, "name");
        printf("Communicator %s%s%s: size %s, on %s%s\n", json_text_in(communicator, "id"), *name ? " " : "", name,
               json_text_in(communicator, "size"), json_text_in(communicator, "backend"),
               json_object_array_length(calls) ? "" : ", with no finished call");
        if (json_object_array_length(calls))
            print_calls(calls, !json_number_in(communicator, "dropped_collectives"));
        print_work(communicator);
        if (json_object_array_length(calls))
            print_ranks(json_in(communicator, "ranks"));
        putchar('\n');
    }
    print_sentences("Clocks:\n", json_in(summary, "clocks"));
    printf("Wrote %s; ui.perfetto.dev opens it\n", json_text_in(summary, "output"));
}

int trace_main(int argc, char **argv)
{
    flags_parse(usage, flags, FLAGS_ANYWHERE, argc, argv);
    if (argc - optind != 1)
        cli_die(EXIT_USAGE, "name one folder, the one that TUTTI_TRACE named");
    struct job job = job_open(argv[optind]);
    char usual[PATH_MAX + 16];
    snprintf(usual, sizeof usual, "%s/trace.json", argv[optind]);
    const char *path = output ? output : usual;
    if (strstr(path, TRACE_SUFFIX) && strcmp(strrchr(path, '.'), TRACE_SUFFIX) == 0)
        cli_die(EXIT_USAGE, "-o (--output) would write JSON over a rank's trace, '%s'", path);

    job_align(&job);
    /* In a folder that others may write to, what has the usual name may be their file, or a link to one of ours. */
    if (path == usual)
        unlink(usual);
    job_write_chrome(&job, path, path == usual, teams);
    json_object *summary = job_sum_up(&job);
    json_put_text(summary, "output", path);
    if (json)
        puts(json_format(summary));
    else
        print_summary(summary);
    json_object_put(summary);
    job_close(&job);
    return EXIT_SUCCESS;
}
