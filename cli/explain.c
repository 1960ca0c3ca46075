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
#include "words.h"

#define LARGEST_SIZE (UINT64_C(1) << 36)

enum { HOSTS = FLAG_LONG_ONLY, TOPO, JSON, MOST_RANKS = 1 << 16 };

static const struct flag flags[] = {
    {'b', "bytes", "SIZE", "of the larger buffer, as in `tutti bench`; with none, the ranges over all sizes"},
    {'n', "ranks", "N", "in all (8 on each host, or the topology's GPUs)"},
    {HOSTS, "hosts", "N", "a cluster of N hosts; with no --topo, of GPUs on NVLink with an adapter each"},
    {TOPO, "topo", "FILE", "each host is as this topology XML describes"},
    {JSON, "json", NULL, "print JSON"},
};

static const struct syntax syntax = {
    "Usage: tutti explain [COLLECTIVE] [FLAG...]\n\n"
    "Lists each algorithm with its predicted time or why it is ruled out, then the winner and the settings that\n"
    "decided. It is about this machine, unless --hosts or --topo describes others. COLLECTIVE is all_reduce (the\n"
    "default), all_gather, reduce_scatter, broadcast, reduce, gather, scatter or all_to_all.\n",
    flags,
    LENGTH(flags),
    false,
};

/* Each part goes to the standard output, or into `json` if there is one. */
struct subject {
    tutti_model *model;
    tutti_collective collective;
    json_object *json;
};

static const tutti_verdict *ask(const struct subject *subject, uint64_t bytes)
{
    const tutti_verdict *verdict = NULL;
    cli_require(tutti_model_explain(subject->model, subject->collective, bytes, &verdict));
    return verdict;
}

static const char *name_winner(const struct subject *subject, const tutti_verdict *verdict)
{
    return verdict->winner < 0 ? "none" : tutti_model_get_candidate(subject->model, verdict->winner)->algorithm;
}

static void tell_machine(const struct subject *subject)
{
    const tutti_verdict *verdict = ask(subject, 1);
    if (!subject->json) {
        printf("%s on %d ranks in %d %s domain%s: %s\n\n", tutti_collective_name(subject->collective), verdict->ranks,
               verdict->domains, verdict->uniform ? "uniform" : "uneven", verdict->domains > 1 ? "s" : "",
               verdict->hardware);
        return;
    }
    json_put_text(subject->json, "collective", tutti_collective_name(subject->collective));
    json_put_integer(subject->json, "ranks", verdict->ranks);
    json_put_integer(subject->json, "domains", verdict->domains);
    json_put(subject->json, "uniform", json_object_new_boolean(verdict->uniform));
    json_put_text(subject->json, "hardware", verdict->hardware);
}

static void tell_candidates(const struct subject *subject, uint64_t bytes)
{
    const tutti_verdict *verdict = ask(subject, bytes);
    json_object *list = subject->json ? json_put(subject->json, "candidates", json_object_new_array()) : NULL;
    if (!list)
        printf("  %-22s %12s %7s\n", "algorithm", "time (us)", "blocks");
    const tutti_candidate *candidate;
    for (int i = 0; (candidate = tutti_model_get_candidate(subject->model, i)); i++) {
        if (list) {
            json_object *entry = json_append(list, json_object_new_object());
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
        printf("\nWinner at %" PRIu64 " bytes: %s, as %s.\n", bytes, name_winner(subject, verdict), verdict->reason);
        return;
    }
    json_put(subject->json, "bytes", json_object_new_uint64(bytes));
    json_put_text(subject->json, "winner", verdict->winner < 0 ? NULL : name_winner(subject, verdict));
    json_put_text(subject->json, "reason", verdict->reason);
}

/* The last size from `first` on that has its winner. A range of under 1/64 of its sizes may be passed over. */
static uint64_t end_of_range(const struct subject *subject, uint64_t first)
{
    const int winner = ask(subject, first)->winner;
    uint64_t low = first, high = first;
    for (; ask(subject, high)->winner == winner; high += high / 64 + 1) {
        if (high > LARGEST_SIZE)
            return UINT64_MAX;
        low = high;
    }
    while (high - low > 1) {
        const uint64_t middle = low + (high - low) / 2;
        *(ask(subject, middle)->winner == winner ? &low : &high) = middle;
    }
    return low;
}

static void tell_ranges(const struct subject *subject)
{
    json_object *list = subject->json ? json_put(subject->json, "ranges", json_object_new_array()) : NULL;
    if (!list)
        printf("  %12s %12s  %-22s %s\n", "from (bytes)", "to", "algorithm", "why");
    for (uint64_t first = 1, last; first; first = last + 1) {
        last = end_of_range(subject, first);
        const tutti_verdict *verdict = ask(subject, first);
        if (list) {
            json_object *entry = json_append(list, json_object_new_object());
            json_put(entry, "min_bytes", json_object_new_uint64(first));
            json_put(entry, "max_bytes", last == UINT64_MAX ? NULL : json_object_new_uint64(last));
            json_put_text(entry, "algorithm", verdict->winner < 0 ? NULL : name_winner(subject, verdict));
            json_put_text(entry, "reason", verdict->reason);
            continue;
        }
        char end[24] = "any";
        if (last != UINT64_MAX)
            snprintf(end, sizeof end, "%" PRIu64, last);
        printf("  %12" PRIu64 " %12s  %-22s %s\n", first, end, name_winner(subject, verdict), verdict->reason);
    }
    if (!list)
        putchar('\n');
}

static void tell_settings(const struct subject *subject)
{
    const char *lines = ask(subject, 1)->settings;
    json_object *list = subject->json ? json_put(subject->json, "settings", json_object_new_array()) : NULL;
    if (!list)
        puts(*lines ? "Settings:" : "Settings: all have their default values.");
    for (int length; *lines; lines += length + (lines[length] != 0)) {
        length = (int)strcspn(lines, "\n");
        if (list)
            json_append(list, json_text(words("%.*s", length, lines).text));
        else
            printf("  %.*s\n", length, lines);
    }
}

int explain_main(int argc, char **argv)
{
    struct subject subject = {0};
    const char *topo_file = NULL;
    bool sized = false, as_json = false;
    uint64_t bytes = 0;
    int ranks = 0, hosts = 0;
    for (const struct flag *flag; (flag = flags_next(&syntax, argc, argv));) {
        sized |= flag->key == 'b';
        as_json |= flag->key == JSON;
        if (flag->key == 'b')
            bytes = flag_bytes(flag);
        else if (flag->key == TOPO)
            topo_file = optarg;
        else if (flag->key != JSON)
            *(flag->key == HOSTS ? &hosts : &ranks) = flag_integer(flag, 1, MOST_RANKS);
    }
    if (argc - optind > 1)
        cli_die(EXIT_USAGE, "name one collective, as in: tutti explain all_reduce --bytes 1M --ranks 8");
    subject.collective = optind < argc ? word_collective(argv[optind]) : TUTTI_ALL_REDUCE;

    tutti_topo *topo = NULL;
    if (topo_file)
        cli_require(tutti_topo_create(&topo_file, 1, &topo));
    cli_require(tutti_model_create(ranks, hosts, topo, &subject.model));
    tutti_topo_destroy(topo);
    ask(&subject, bytes);
    subject.json = as_json ? json_object_new_object() : NULL;
    tell_machine(&subject);
    sized ? tell_candidates(&subject, bytes) : tell_ranges(&subject);
    tell_settings(&subject);
    if (as_json)
        puts(json_format(subject.json));
    json_object_put(subject.json);
    tutti_model_destroy(subject.model);
    cli_flush();
    return EXIT_SUCCESS;
}
