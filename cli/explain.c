/* tutti explain: which algorithm a call would get, and why. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "json.h"
#include "text.h"
#include "tutti_topo.h"

#define LARGEST_SIZE (UINT64_C(1) << 36)

enum { MOST_RANKS = 1 << 16 };

static struct {
    size_t bytes;
    int ranks, hosts;
    const char *topo;
    bool sized, json;
} options;

static const struct flag flags[] = {
    {'b', "bytes", "SIZE", "of the larger buffer, as in `tutti bench`; with none, the ranges over all sizes",
     .bytes = &options.bytes, .given = &options.sized},
    {'n', "ranks", "N", "in all (8 on each host, or the topology's GPUs)", .integer = {&options.ranks, 1, MOST_RANKS}},
    {0, "hosts", "N", "a cluster of N hosts; with no --topo, of GPUs on NVLink with an adapter each",
     .integer = {&options.hosts, 1, MOST_RANKS}},
    {0, "topo", "FILE", "each host is as this topology XML describes", .text = &options.topo},
    {0, "json", NULL, "print JSON", .given = &options.json},
    {0},
};

static const char usage[] =
    "Usage: tutti explain [COLLECTIVE] [FLAG...]\n\n"
    "Lists each algorithm with its predicted time or why it is ruled out, then the winner and the settings that\n"
    "decided. It is about this machine, unless --hosts or --topo describes others. COLLECTIVE is all_reduce (the\n"
    "default), all_gather, reduce_scatter, broadcast, reduce, gather, scatter or all_to_all.\n";

/* Each part goes to the standard output, or into `json` if there is one. */
struct query {
    tutti_model *model;
    tutti_collective collective;
    json_object *json;
};

static const tutti_verdict *ask(const struct query *query, uint64_t bytes)
{
    const tutti_verdict *verdict = NULL;
    cli_require(tutti_model_explain(query->model, query->collective, bytes, &verdict));
    return verdict;
}

static const char *name_winner(const struct query *query, const tutti_verdict *verdict)
{
    return verdict->winner < 0 ? "none" : tutti_model_get_candidate(query->model, verdict->winner)->algorithm;
}

static void report_machine(const struct query *query)
{
    const tutti_verdict *verdict = ask(query, 1);
    if (!query->json) {
        printf("%s on %d ranks in %d %s domain%s: %s\n\n", tutti_collective_name(query->collective), verdict->ranks,
               verdict->domains, verdict->uniform ? "uniform" : "uneven", verdict->domains > 1 ? "s" : "",
               verdict->hardware);
        return;
    }
    json_put_text(query->json, "collective", tutti_collective_name(query->collective));
    json_put_integer(query->json, "ranks", verdict->ranks);
    json_put_integer(query->json, "domains", verdict->domains);
    json_put(query->json, "uniform", json_object_new_boolean(verdict->uniform));
    json_put_text(query->json, "hardware", verdict->hardware);
}

static void report_candidates(const struct query *query, uint64_t bytes)
{
    const tutti_verdict *verdict = ask(query, bytes);
    json_object *list = query->json ? json_put_list(query->json, "candidates") : NULL;
    if (!list)
        printf("  %-22s %12s %7s\n", "algorithm", "time (us)", "blocks");
    const tutti_candidate *candidate;
    for (int i = 0; (candidate = tutti_model_get_candidate(query->model, i)); i++) {
        if (list) {
            json_object *entry = json_append_object(list);
            json_put_text(entry, "algorithm", candidate->algorithm);
            json_put(entry, "time_us", candidate->blocks ? json_object_new_double(candidate->microseconds) : NULL);
            json_put(entry, "blocks", candidate->blocks ? json_object_new_int(candidate->blocks) : NULL);
            json_put_text(entry, "ruled_out", candidate->ruled_out);
            continue;
        }
        printf("%c %-22s ", i == verdict->winner ? '*' : ' ', candidate->algorithm);
        if (candidate->blocks)
            printf("%12.1f %7d", candidate->microseconds, candidate->blocks);
        else
            printf("%12s %7s", "-", "-");
        printf("%s%s\n", candidate->ruled_out ? "   ruled out: " : "",
               candidate->ruled_out ? candidate->ruled_out : "");
    }
    if (!list) {
        printf("\nWinner at %" PRIu64 " bytes: %s, as %s.\n", bytes, name_winner(query, verdict), verdict->reason);
        return;
    }
    json_put(query->json, "bytes", json_object_new_uint64(bytes));
    json_put_text(query->json, "winner", verdict->winner < 0 ? NULL : name_winner(query, verdict));
    json_put_text(query->json, "reason", verdict->reason);
}

/* The last size from `first` on that has its winner. A range of under 1/64 of its sizes may be passed over. */
static uint64_t end_of_range(const struct query *query, uint64_t first)
{
    const int winner = ask(query, first)->winner;
    uint64_t low = first, high = first;
    for (; ask(query, high)->winner == winner; high += high / 64 + 1) {
        if (high > LARGEST_SIZE)
            return UINT64_MAX;
        low = high;
    }
    while (high - low > 1) {
        const uint64_t middle = low + (high - low) / 2;
        *(ask(query, middle)->winner == winner ? &low : &high) = middle;
    }
    return low;
}

static void report_ranges(const struct query *query)
{
    json_object *list = query->json ? json_put_list(query->json, "ranges") : NULL;
    if (!list)
        printf("  %12s %12s  %-22s %s\n", "from (bytes)", "to", "algorithm", "why");
    for (uint64_t first = 1, last; first; first = last + 1) {
        last = end_of_range(query, first);
        const tutti_verdict *verdict = ask(query, first);
        if (list) {
            json_object *entry = json_append_object(list);
            json_put(entry, "min_bytes", json_object_new_uint64(first));
            json_put(entry, "max_bytes", last == UINT64_MAX ? NULL : json_object_new_uint64(last));
            json_put_text(entry, "algorithm", verdict->winner < 0 ? NULL : name_winner(query, verdict));
            json_put_text(entry, "reason", verdict->reason);
            continue;
        }
        const struct string end = last == UINT64_MAX ? sprint("any") : sprint("%" PRIu64, last);
        printf("  %12" PRIu64 " %12s  %-22s %s\n", first, end.text, name_winner(query, verdict), verdict->reason);
    }
    if (!list)
        putchar('\n');
}

static void report_settings(const struct query *query)
{
    const char *lines = ask(query, 1)->settings;
    json_object *list = query->json ? json_put_list(query->json, "settings") : NULL;
    if (!list)
        puts(*lines ? "Settings:" : "Settings: all have their default values.");
    for (int length; *lines; lines += length + (lines[length] != 0)) {
        length = (int)strcspn(lines, "\n");
        if (list)
            json_append(list, json_text(sprint("%.*s", length, lines).text));
        else
            printf("  %.*s\n", length, lines);
    }
}

int explain_main(int argc, char **argv)
{
    flags_parse(usage, flags, argc, argv);
    if (argc - optind > 1)
        cli_die(EXIT_USAGE, "name one collective, as in: tutti explain all_reduce --bytes 1M --ranks 8");
    struct query query = {.collective = optind < argc ? parse_collective(argv[optind]) : TUTTI_ALL_REDUCE};
    tutti_topo *topo = NULL;
    if (options.topo)
        cli_require(tutti_topo_create(&options.topo, 1, &topo));
    cli_require(tutti_model_create(options.ranks, options.hosts, topo, &query.model));
    tutti_topo_destroy(topo);
    ask(&query, options.bytes);

    query.json = options.json ? json_object_new_object() : NULL;
    report_machine(&query);
    options.sized ? report_candidates(&query, options.bytes) : report_ranges(&query);
    report_settings(&query);
    if (options.json)
        puts(json_format(query.json));
    json_object_put(query.json);
    tutti_model_destroy(query.model);
    cli_flush();
    return EXIT_SUCCESS;
}
