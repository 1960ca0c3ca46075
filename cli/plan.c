/* tutti plan: proves and shows algorithms. It needs no hardware. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "json.h"
#include "words.h"

enum { JSON = FLAG_LONG_ONLY, SVG, DOMAINS, ROOT, MAX_PLAN_RANKS = 1024 };

static const struct flag flags[] = {
    {JSON, "json", NULL, "check: report as JSON; show: write the form that can be edited and loaded again"},
    {SVG, "svg", NULL, "show: draw it"},
    {'o', "output", "FILE", "show: write there, not to the standard output"},
    {'c', "collective", "NAME", "a built-in algorithm's collective (its first)"},
    {'n', "ranks", "N", "its ranks, in one domain (4)"},
    {DOMAINS, "domains", "N,N...", "or the ranks of each domain"},
    {ROOT, "root", "RANK", "its root (0)"},
};

static const struct syntax syntax = {
    "Usage: tutti plan check [--json] FILE...\n"
    "       tutti plan show [--json | --svg] FILE\n"
    "       tutti plan show [--json | --svg] ALGORITHM [COLLECTIVE] [--ranks N]\n\n"
    "A file is an MSCCL algorithm (XML), an MSCCL++ execution plan (JSON) or what `show --json` writes. `check` exits\n"
    "with 0 only if each computes its collective, stays in bounds, and has no race or deadlock. The built-in "
    "algorithms\n"
    "are ring, tree, bruck, pairwise, rail-ring, rail-tree and rail-doubling.\n",
    flags,
    LENGTH(flags),
    false,
};

struct wishes {
    tutti_plan_format format;
    const char *output, *collective;
    int sizes[MAX_PLAN_RANKS], domains, root;
};

static tutti_status obtain(const char *name, const struct wishes *wishes, tutti_plan **plan)
{
    if (access(name, F_OK) == 0 || strpbrk(name, "./"))
        return tutti_plan_load(name, plan);
    tutti_collective collective = wishes->collective ? word_collective(wishes->collective) : TUTTI_ALL_REDUCE;
    tutti_status status;
    do
        status = tutti_plan_generate(name, collective, wishes->sizes, wishes->domains, wishes->root, plan);
    while (status == TUTTI_ERROR_UNSUPPORTED && !wishes->collective && ++collective <= TUTTI_ALL_TO_ALL);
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

static int check(char **names, int count, const struct wishes *wishes)
{
    const bool as_json = wishes->format == TUTTI_PLAN_JSON;
    json_object *report = json_object_new_array();
    int faulty = 0;
    for (int i = 0; i < count; i++) {
        tutti_plan *plan = NULL;
        tutti_plan_info info = TUTTI_PLAN_INFO_INIT;
        const bool correct = obtain(names[i], wishes, &plan) == TUTTI_OK && tutti_plan_query(plan, &info) == TUTTI_OK;
        json_object *entry = json_append(report, json_object_new_object());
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
    cli_flush();
    return faulty ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int show(const char *name, const struct wishes *wishes)
{
    tutti_plan *plan = NULL;
    char *text = NULL;
    cli_require(obtain(name, wishes, &plan));
    cli_require(tutti_plan_write(plan, wishes->format, &text));
    tutti_plan_destroy(plan);
    if (wishes->output)
        cli_write_file(wishes->output, text);
    else
        fputs(text, stdout);
    cli_flush();
    free(text);
    return EXIT_SUCCESS;
}

int plan_main(int argc, char **argv)
{
    struct wishes wishes = {.sizes = {4}, .domains = 1};
    for (const struct flag *flag; (flag = flags_next(&syntax, argc, argv));) {
        if (flag->key == JSON || flag->key == SVG)
            wishes.format = flag->key == JSON ? TUTTI_PLAN_JSON : TUTTI_PLAN_SVG;
        else if (flag->key == 'o' || flag->key == 'c')
            *(flag->key == 'o' ? &wishes.output : &wishes.collective) = optarg;
        else if (flag->key == ROOT)
            wishes.root = flag_integer(flag, 0, MAX_PLAN_RANKS - 1);
        else
            wishes.domains = flag_sizes(flag, wishes.sizes, flag->key == 'n' ? 1 : MAX_PLAN_RANKS, MAX_PLAN_RANKS);
    }
    char **words = argv + optind;
    const int count = argc - optind;
    if (count >= 2 && strcmp(words[0], "check") == 0)
        return check(words + 1, count - 1, &wishes);
    if (count < 2 || count > 3 || strcmp(words[0], "show") != 0)
        cli_die(EXIT_USAGE, "say what to do, as in: tutti plan check ring.xml, or: tutti plan show ring --ranks 4");
    wishes.collective = count == 3 ? words[2] : wishes.collective;
    return show(words[1], &wishes);
}
