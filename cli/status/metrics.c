/* Prints the report's figures in Prometheus's text format. */
#include <string.h>

#include "status/status.h"

static void print_heading(const char *metric, const char *help)
{
    printf("# HELP %s %s\n# TYPE %s gauge\n", metric, help, metric);
}

/* The report's texts have no control characters, and so no newline. */
static void print_label(const char *before, const char *label, const char *value)
{
    printf("%s%s=\"", before, label);
    for (; *value; value++)
        printf(strchr("\"\\", *value) ? "\\%c" : "%c", *value);
    putchar('"');
}

/* A job goes by its largest communicator. */
static void open_sample(const char *metric, json_object *job)
{
    fputs(metric, stdout);
    print_label("{", "job_id", json_object_get_string(json_item_in(job, "communicators", 0)));
}

static void print_verdicts(json_object *report)
{
    const char *metric = "tutti_job_waiting_ranks";
    print_heading(metric, "Ranks that have been waiting for over a second, with the verdict and its culprit.");
    json_object *job;
    for (size_t i = 0; (job = json_item_in(report, "jobs", i)); i++) {
        json_object *verdict = json_in(job, "verdict");
        open_sample(metric, job);
        print_label(",", "verdict", json_text_in(verdict, "kind"));
        print_label(",", "culprit", json_text_in(verdict, "culprit"));
        printf("} %g\n", json_number_in(verdict, "waiting_ranks"));
    }
}

static void print_members(json_object *report, const char *metric, const char *key, const char *help)
{
    print_heading(metric, help);
    json_object *job, *rank;
    for (size_t i = 0; (job = json_item_in(report, "jobs", i)); i++) {
        for (size_t k = 0; (rank = json_item_in(job, "ranks", k)); k++) {
            open_sample(metric, job);
            print_label(",", "rank", json_text_in(rank, "rank"));
            print_label(",", "host", json_text_in(rank, "host"));
            print_label(",", "pid", json_text_in(rank, "pid"));
            printf("} %g\n", json_number_in(rank, key));
        }
    }
}

static void print_waits(json_object *report)
{
    const char *metric = "tutti_wait_seconds";
    print_heading(metric, "How long a rank of a communicator has been in its present wait.");
    json_object *communicator, *rank;
    for (size_t i = 0; (communicator = json_item_in(report, "communicators", i)); i++) {
        for (size_t k = 0; (rank = json_item_in(communicator, "ranks", k)); k++) {
            fputs(metric, stdout);
            print_label("{", "communicator", json_text_in(communicator, "id"));
            print_label(",", "name", json_text_in(communicator, "name"));
            print_label(",", "rank", json_text_in(rank, "rank"));
            printf("} %g\n", json_number_in(rank, "waited_seconds"));
        }
    }
}

void print_metrics(json_object *report)
{
    print_verdicts(report);
    print_members(report, "tutti_rank_waiting_ratio", "waiting_share", "The share of the time lately that it waited.");
    print_members(report, "tutti_rank_kept_waiting_ratio", "kept_waiting_share",
                  "The share of the time lately that the others waited for it.");
    print_members(report, "tutti_rank_slow", "slow", "1 if it is slower than the others.");
    print_waits(report);
}
