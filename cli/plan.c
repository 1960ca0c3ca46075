/* tutti plan: proves and shows algorithms. It needs no hardware. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "json.h"
#include "text.h"

enum { MAX_PLAN_RANKS = 1024 };

static struct {
    tutti_plan_format format;
    const char *output, *collective;
    int sizes[MAX_PLAN_RANKS], domains, root;
} options = {.sizes = {4}, .domains = 1};

static void read_format(const struct flag *flag)
{
    options.format = strcmp(flag->name, "json") == 0 ? TUTTI_PLAN_JSON : TUTTI_PLAN_SVG;
}

static void read_sizes(const struct flag *flag)
{
    const bool is_list = flag->letter != 'n';
    char *end = NULL;
    for (options.domains = 0; options.domains < MAX_PLAN_RANKS && (!end || (is_list && *end == ','));) {
        const long size = strtol(end ? end + 1 : optarg, &end, 10);
        if (size < 1 || size > MAX_PLAN_RANKS)
            break;
        options.sizes[options.domains++] = (int)size;
        if (!*end)
            return;
    }
    flag_refuse(flag,
                sprint("%s from 1 to %d", is_list ? "a list with commas of numbers" : "a number", MAX_PLAN_RANKS).text);
}

static const struct flag flags[] = {
    {0, "json", NULL, "check: report as JSON; show: write the form that can be edited and loaded again",
     .read = read_format},
    {0, "svg", NULL, "show: draw it", .read = read_format},
    {'o', "output", "FILE", "show: write there, not to the standard output", .text = &options.output},
    {'c', "collective", "NAME", "a built-in algorithm's collective (its first)", .text = &options.collective},
    {'n', "ranks", "N", "its ranks, in one domain (4)", .read = read_sizes},
    {0, "domains", "N,N...", "or the ranks of each domain", .read = read_sizes},
    {0, "root", "RANK", "its root (0)", .integer = {&options.root, 0, MAX_PLAN_RANKS - 1}},
    {0},
};

static const char usage[] =
    "Usage: tutti plan check [--json] FILE...\n"
    "       tutti plan show [--json | --svg] FILE\n"
    "       tutti plan show [--json | --svg] ALGORITHM [COLLECTIVE] [--ranks N]\n\n"
    "A file is an MSCCL algorithm (XML), an MSCCL++ execution plan (JSON) or what `show --json` writes. `check` exits\n"
    "with 0 only if each computes its collective, stays in bounds, and has no race or deadlock. The built-in "
    "algorithms\n"
    "are ring, tree, bruck, pairwise, rail-ring, rail-tree, rail-doubling, rail-halving and rail-pairwise.\n";

static tutti_status load_or_generate(const char *name, tutti_plan **plan)
{
    if (access(name, F_OK) == 0 || strpbrk(name, "./"))
        return tutti_plan_load(name, plan);
    tutti_collective collective = options.collective ? parse_collective(options.collective, false) : TUTTI_ALL_REDUCE;
    tutti_status status;
    do
        status = tutti_plan_generate(name, collective, options.sizes, options.domains, options.root, plan);
    while (status == TUTTI_ERROR_UNSUPPORTED && !options.collective && ++collective <= TUTTI_ALL_TO_ALL);
    return status;
}

static void describe(json_object *entry, const tutti_plan_info *info)
{
    json_put_text(entry, "collective", tutti_collective_name(info->collective));
    json_put_integer(entry, "ranks", info->ranks);
    json_put_integer(entry, "blocks", info->blocks);
    json_put_integer(entry, "steps", info->steps);
    json_put(entry, "min_bytes", json_object_new_uint64(info->min_bytes));
    json_put(entry, "max_bytes", json_object_new_uint64(info->max_bytes));
    json_put_text(entry, "declined", info->declined);
}

static int check(char **names, int count)
{
    const bool as_json = options.format == TUTTI_PLAN_JSON;
    json_object *report = json_object_new_array();
    int faulty = 0;
    for (int i = 0; i < count; i++) {
        tutti_plan *plan = NULL;
        tutti_plan_info info = TUTTI_PLAN_INFO_INIT;
        const bool correct = load_or_generate(names[i], &plan) == TUTTI_OK && tutti_plan_query(plan, &info) == TUTTI_OK;
        json_object *entry = json_append_object(report);
        json_put_text(entry, "file", names[i]);
        json_put(entry, "correct", json_object_new_boolean(correct));
        if (correct)
            describe(entry, &info);
        else
            json_put_text(entry, "error", tutti_last_error());
        if (!as_json && correct)
            printf("%s: correct: %s on %d ranks, %d steps in %d blocks%s%s\n", names[i],
                   tutti_collective_name(info.collective), info.ranks, info.steps, info.blocks,
                   info.declined ? "; it will be declined, as " : "", info.declined ? info.declined : "");
        else if (!as_json)
            fprintf(stderr, "%s\n", tutti_last_error());
        faulty += !correct;
        tutti_plan_destroy(plan);
    }
    if (as_json)
        puts(json_format(report));
    json_object_put(report);
    return faulty ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int show(const char *name)
{
    tutti_plan *plan = NULL;
    char *text = NULL;
    cli_require(load_or_generate(name, &plan));
    cli_require(tutti_plan_write(plan, options.format, &text));
    tutti_plan_destroy(plan);
    if (options.output)
        cli_write_file(options.output, text);
    else
        fputs(text, stdout);
    free(text);
    return EXIT_SUCCESS;
}

int plan_main(int argc, char **argv)
{
    flags_parse(usage, flags, FLAGS_ANYWHERE, argc, argv);
    char **arguments = argv + optind;
    const int count = argc - optind;
    if (count >= 2 && strcmp(arguments[0], "check") == 0)
        return check(arguments + 1, count - 1);
    if (count < 2 || count > 3 || strcmp(arguments[0], "show") != 0)
        cli_die(EXIT_USAGE, "say what to do, as in: tutti plan check ring.xml, or: tutti plan show ring --ranks 4");
    options.collective = count == 3 ? arguments[2] : options.collective;
    return show(arguments[1]);
}
