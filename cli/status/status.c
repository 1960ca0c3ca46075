/* tutti status: says who holds up this user's jobs, who is slow, and what each rank is doing. */
#include "status/status.h"

#include <inttypes.h>
#include <string.h>

#include "flags.h"

enum { JSON_VERSION = 1, MOST_LINKS = 8, MOST_GROUPS = 8, WATCH_SECONDS = 2 };

static struct {
    int calls, seconds;
    bool all, json, prometheus, watch;
} options = {.calls = 3, .seconds = 2};

static const struct flag flags[] = {
    {'a', "all", NULL, "show every link, every group, and each rank of each communicator", .given = &options.all},
    {0, "calls", "N", "the same, with this many of each rank's last calls, up to 8 (3)",
     .integer = {&options.calls, 0, RECORD_CALLS}, .given = &options.all},
    {0, "timeout", "SECONDS", "wait this long for answers (2)", .integer = {&options.seconds, 1, 3600}},
    {0, "watch", NULL, "ask again every 2 seconds, until interrupted", .given = &options.watch},
    {0, "json", NULL, "print JSON in place of the text", .given = &options.json},
    {0, "prometheus", NULL, "print the figures in Prometheus's text format", .given = &options.prometheus},
    {0},
};

static const char usage[] =
    "Usage: tutti status [FLAG...] [PID...]\n\n"
    "Finds this user's running jobs on this host, or those of the processes that are named. Says for each,\n"
    "on all its hosts, who holds it up or who is slow, and what its ranks are doing.\n";

/* ---- The report ---- */

static json_object *describe_rank(const struct status_record *record)
{
    json_object *entry = json_object_new_object();
    json_put_integer(entry, "rank", record->rank);
    json_put(entry, "job_rank", record->job_rank >= 0 ? json_object_new_int(record->job_rank) : NULL);
    json_put_text(entry, "state", state_name(record->state));
    json_put_text(entry, "summary", record->summary);
    json_put_text(entry, "host", record->process ? record->host : NULL);
    json_put(entry, "pid", record->process ? json_object_new_int(record->process) : NULL);
    json_put_text(entry, "call", *record->call ? record->call : NULL);
    json_object *awaited = json_put_list(entry, "waits_for");
    for (int i = 0; i < record->awaited_count; i++)
        if (!i || record->awaited[i].rank != record->awaited[i - 1].rank)
            json_append(awaited, json_object_new_int(record->awaited[i].rank));
    json_put_number(entry, "waited_seconds", (double)record->waited / 1e9);
    json_object *calls = json_put_list(entry, "last_calls");
    for (int i = 0; i < record->call_count; i++)
        json_append(calls, json_text(record->calls[i]));
    return entry;
}

/* Only a communicator that is being made lacks entries. */
static json_object *describe_communicator(const struct status_survey *survey, const struct status_record *any)
{
    json_object *entry = json_object_new_object(), *ranks = json_object_new_array();
    const char *name = "";
    for (int rank = 0; rank < any->size; rank++) {
        const struct survey_entry *found = survey_find(survey, any->communicator, rank);
        json_append(ranks,
                    describe_rank(found ? &found->record
                                        : &(struct status_record){.rank = rank,
                                                                  .job_rank = -1,
                                                                  .summary = "has not begun to join on this host"}));
        name = *name || !found ? name : found->record.name;
    }
    json_put_text(entry, "id", sprint("%016" PRIx64, any->communicator).text);
    json_put_text(entry, "name", *name ? name : NULL);
    json_put_integer(entry, "size", any->size);
    json_put(entry, "ranks", ranks);
    return entry;
}

static json_object *describe(struct inquiry *inquiry)
{
    struct status_survey *survey = &inquiry->survey;
    json_object *report = json_object_new_object();
    json_put_integer(report, "version", JSON_VERSION);
    jobs_describe(survey, json_put_list(report, "jobs"));
    json_object *list = json_put_list(report, "communicators");
    for (size_t first = 0; first < survey->count; first = survey_communicator_end(survey, first))
        json_append(list, describe_communicator(survey, &survey->entries[first]->record));
    list = json_put_list(report, "silent");
    for (size_t i = 0; i < inquiry->processes.count; i++) {
        const struct process *process = &inquiry->processes.items[i];
        if (!process->trouble)
            continue;
        json_object *entry = json_append_object(list);
        json_put_integer(entry, "pid", process->pid);
        json_put_text(entry, "summary", process->trouble);
    }
    return report;
}

/* ---- As text ---- */

/* Of a list's items, or of their summaries. */
static void print_some(json_object *object, const char *key, size_t most)
{
    const size_t count = json_length_in(object, key), shown = options.all || count <= most ? count : most - 1;
    for (size_t i = 0; i < shown; i++) {
        json_object *item = json_item_in(object, key, i);
        printf("  %s\n", json_in(item, "summary") ? json_text_in(item, "summary") : json_object_get_string(item));
    }
    if (shown < count)
        printf("  and %zu more %s, which --all shows\n", count - shown, key);
}

static void print_slow(json_object *job)
{
    LIST(int) slow = {0};
    json_object *rank, *slowest = NULL;
    for (size_t i = 0; (rank = json_item_in(job, "ranks", i)); i++) {
        if (!json_number_in(rank, "slow"))
            continue;
        APPEND(slow, (int)json_number_in(rank, "rank"));
        if (!slowest || json_number_in(rank, "kept_waiting_share") > json_number_in(slowest, "kept_waiting_share"))
            slowest = rank;
    }
    const double lately = json_number_in(job, "lately_seconds");
    if (slowest)
        printf("Slow: %s. The others waited for rank %s (%s, process %s) for %.0f%% of the last %.0f s.\n",
               format_rank_ranges(slow.items, slow.count).text, json_text_in(slowest, "rank"),
               json_text_in(slowest, "host"), json_text_in(slowest, "pid"),
               100 * json_number_in(slowest, "kept_waiting_share"), lately);
    else if (lately > 0)
        printf("Slow: nobody, in the last %.0f s.\n", lately);
    free(slow.items);
}

static void print_job(json_object *job)
{
    json_object *verdict = json_in(job, "verdict"), *rank;
    printf("Verdict: %s.\n", json_text_in(verdict, "text"));
    print_some(verdict, "links", MOST_LINKS);
    if (strcmp(json_text_in(verdict, "kind"), "healthy") == 0)
        print_slow(job);
    const size_t ranks = json_length_in(job, "ranks"), communicators = json_length_in(job, "communicators");
    printf("\nThe job has %zu rank%s in %zu communicator%s:\n", ranks, ranks == 1 ? "" : "s", communicators,
           communicators == 1 ? "" : "s");
    print_some(job, "groups", MOST_GROUPS);
    if (options.all)
        printf("\n  %5s %8s %14s\n", "rank", "waited", "others waited");
    for (size_t i = 0; options.all && (rank = json_item_in(job, "ranks", i)); i++)
        printf("  %5s %7.0f%% %13.0f%%\n", json_text_in(rank, "rank"), 100 * json_number_in(rank, "waiting_share"),
               100 * json_number_in(rank, "kept_waiting_share"));
}

static void print_communicator(json_object *communicator)
{
    const char *name = json_text_in(communicator, "name");
    printf("\nCommunicator %s%s%s: size %s\n", json_text_in(communicator, "id"), *name ? " " : "", name,
           json_text_in(communicator, "size"));
    json_object *rank;
    for (size_t k = 0; (rank = json_item_in(communicator, "ranks", k)); k++) {
        printf("  rank %s", json_text_in(rank, "rank"));
        if (*json_text_in(rank, "pid"))
            printf(" (%s, process %s)", json_text_in(rank, "host"), json_text_in(rank, "pid"));
        printf(" %s\n", json_text_in(rank, "summary"));
        for (size_t i = 0; i < json_length_in(rank, "last_calls") && i < (size_t)options.calls; i++)
            printf("      %-6s %s\n", i ? "" : "last:", json_object_get_string(json_item_in(rank, "last_calls", i)));
    }
}

static void print_report(json_object *report)
{
    const bool has_jobs = json_length_in(report, "jobs");
    json_object *item;
    for (size_t i = 0; (item = json_item_in(report, "jobs", i)); i++) {
        fputs(i ? "\n" : "", stdout);
        print_job(item);
    }
    for (size_t i = 0; options.all && (item = json_item_in(report, "communicators", i)); i++)
        print_communicator(item);
    for (size_t i = 0; (item = json_item_in(report, "silent", i)); i++)
        printf("%sProcess %s %s\n", i || !has_jobs ? "" : "\n", json_text_in(item, "pid"),
               json_text_in(item, "summary"));
    if (!has_jobs && !json_length_in(report, "silent"))
        puts("No process of this user has a communicator here. A job in a container is seen only from inside it.");
}

static void report_once(char **names)
{
    struct inquiry inquiry = inquiry_run(names, options.seconds);
    json_object *report = describe(&inquiry);
    if (options.watch && isatty(STDOUT_FILENO))
        fputs("\033[H\033[2J", stdout);
    if (options.json)
        puts(json_format(report));
    else
        (options.prometheus ? print_metrics : print_report)(report);
    json_object_put(report);
    inquiry_free(&inquiry);
}

int status_main(int argc, char **argv)
{
    flags_parse(usage, flags, FLAGS_ANYWHERE, argc, argv);
    if (options.json && options.prometheus)
        cli_die(EXIT_USAGE, "choose --json or --prometheus");
    for (char **name = argv + optind; *name; name++)
        if (!**name || (*name)[strspn(*name, "0123456789")])
            cli_die(EXIT_USAGE, "a process is named by its number, not '%s'", *name);
    for (report_once(argv + optind); options.watch; report_once(argv + optind)) {
        putchar('\n');
        cli_flush(stdout, "the standard output");
        sleep(WATCH_SECONDS);
    }
    return EXIT_SUCCESS;
}
