/* tutti explain: which algorithm a call would get, and why. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
    "default), all_gather, reduce_scatter, broadcast, reduce, gather, scatter, all_to_all, all_to_all_v, send or "
    "recv.\n";

static tutti_model *model;
static tutti_collective collective = TUTTI_ALL_REDUCE;

/* Each part is both put into the JSON document and, unless that is what was asked for, printed. */
#define print(...) (options.json ? (void)0 : (void)printf(__VA_ARGS__))

static const tutti_verdict *ask(uint64_t bytes)
{
    const tutti_verdict *verdict = NULL;
    cli_require(tutti_model_explain(model, collective, bytes, &verdict));
    return verdict;
}

static const char *name_winner(const tutti_verdict *verdict, const char *otherwise)
{
    return verdict->winner < 0 ? otherwise : tutti_model_get_candidate(model, verdict->winner)->algorithm;
}

static void report_machine(json_object *json, const tutti_verdict *verdict)
{
    print("%s on %d ranks in %d %s domain%s: %s\n\n", tutti_collective_name(collective), verdict->ranks,
          verdict->domains, verdict->uniform ? "uniform" : "uneven", verdict->domains > 1 ? "s" : "",
          verdict->hardware);
    json_put_text(json, "collective", tutti_collective_name(collective));
    json_put_integer(json, "ranks", verdict->ranks);
    json_put_integer(json, "domains", verdict->domains);
    json_put(json, "uniform", json_object_new_boolean(verdict->uniform));
    json_put_text(json, "hardware", verdict->hardware);
}

static void report_candidates(json_object *json, uint64_t bytes)
{
    const tutti_verdict *verdict = ask(bytes);
    json_object *list = json_put_list(json, "candidates");
    print("  %-22s %12s %7s\n", "algorithm", "time (us)", "blocks");
    const tutti_candidate *candidate;
    for (int i = 0; (candidate = tutti_model_get_candidate(model, i)); i++) {
        json_object *entry = json_append_object(list);
        json_put_text(entry, "algorithm", candidate->algorithm);
        json_put(entry, "time_us", candidate->blocks ? json_object_new_double(candidate->microseconds) : NULL);
        json_put(entry, "blocks", candidate->blocks ? json_object_new_int(candidate->blocks) : NULL);
        json_put_text(entry, "ruled_out", candidate->ruled_out);
        print("%c %-22s ", i == verdict->winner ? '*' : ' ', candidate->algorithm);
        candidate->blocks ? print("%12.1f %7d", candidate->microseconds, candidate->blocks)
                          : print("%12s %7s", "-", "-");
        print("%s%s\n", candidate->ruled_out ? "   ruled out: " : "", candidate->ruled_out ? candidate->ruled_out : "");
    }
    print("\nWinner at %" PRIu64 " bytes: %s, as %s.\n", bytes, name_winner(verdict, "none"), verdict->reason);
    json_put(json, "bytes", json_object_new_uint64(bytes));
    json_put_text(json, "winner", name_winner(verdict, NULL));
    json_put_text(json, "reason", verdict->reason);
}

static bool is_won_by(uint64_t bytes, const char *name)
{
    return strcmp(name_winner(ask(bytes), ""), name) == 0;
}

/* The last size from `first` on that has its winner. The model changes its mind only at sizes that lie further apart
 * than these steps. */
static uint64_t end_of_range(uint64_t first)
{
    const struct string winner = sprint("%s", name_winner(ask(first), ""));
    uint64_t low = first, high = first;
    for (; is_won_by(high, winner.text); high += high / 64 + 1) {
        if (high > LARGEST_SIZE)
            return UINT64_MAX;
        low = high;
    }
    while (high - low > 1) {
        const uint64_t middle = low + (high - low) / 2;
        *(is_won_by(middle, winner.text) ? &low : &high) = middle;
    }
    return low;
}

static void report_ranges(json_object *list)
{
    print("  %12s %12s  %-22s %s\n", "from (bytes)", "to", "algorithm", "why");
    for (uint64_t first = 1, last; first; first = last + 1) {
        last = end_of_range(first);
        const tutti_verdict *verdict = ask(first);
        json_object *entry = json_append_object(list);
        json_put(entry, "min_bytes", json_object_new_uint64(first));
        json_put(entry, "max_bytes", last == UINT64_MAX ? NULL : json_object_new_uint64(last));
        json_put_text(entry, "algorithm", name_winner(verdict, NULL));
        json_put_text(entry, "reason", verdict->reason);
        print("  %12" PRIu64 " %12s  %-22s %s\n", first, last == UINT64_MAX ? "any" : json_text_in(entry, "max_bytes"),
              name_winner(verdict, "none"), verdict->reason);
    }
    print("\n");
}

static void report_settings(json_object *list, const char *lines)
{
    print("Settings:%s\n", *lines ? "" : " all have their default values.");
    for (int length; *lines; lines += length + (lines[length] != 0)) {
        length = (int)strcspn(lines, "\n");
        json_append(list, json_text(sprint("%.*s", length, lines).text));
        print("  %.*s\n", length, lines);
    }
}

int explain_main(int argc, char **argv)
{
    flags_parse(usage, flags, FLAGS_ANYWHERE, argc, argv);
    if (argc - optind > 1)
        cli_die(EXIT_USAGE, "name one collective, as in: tutti explain all_reduce --bytes 1M --ranks 8");
    if (optind < argc)
        collective = parse_collective(argv[optind], true);
    tutti_topo *topo = NULL;
    if (options.topo)
        cli_require(tutti_topo_create(&options.topo, 1, &topo));
    cli_require(tutti_model_create(options.ranks, options.hosts, topo, &model));
    tutti_topo_destroy(topo);

    json_object *json = json_object_new_object();
    ask(options.bytes); /* to refuse it before anything is printed */
    report_machine(json, ask(1));
    options.sized ? report_candidates(json, options.bytes) : report_ranges(json_put_list(json, "ranges"));
    report_settings(json_put_list(json, "settings"), ask(1)->settings);
    if (options.json)
        puts(json_format(json));
    json_object_put(json);
    tutti_model_destroy(model);
    return EXIT_SUCCESS;
}
