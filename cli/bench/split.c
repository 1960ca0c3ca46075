#include "bench/split.h"

#include <ctype.h>
#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli.h"

#define SPACES " \t\n\v\f\r"

/* A process's number has 31 bits, so a larger operand acts as INT_MAX does; but a mask just loses its high bits. */
static bool read_operand(const char *text, int base, struct split *split)
{
    text += strspn(text, SPACES);
    if (base == 0 && strncasecmp(text, "0b", 2) == 0) {
        text += 2;
        base = 2;
    }
    char *end;
    const unsigned long value = strtoul(text, &end, base);
    const bool divides = split->kind == SPLIT_MOD || split->kind == SPLIT_DIV;
    split->operand = divides && value > INT_MAX ? INT_MAX : (int)(value & INT_MAX);
    return isxdigit((unsigned char)*text) && end != text && !end[strspn(end, SPACES)] && (value > 0 || !divides);
}

static bool read_expression(const char *text, struct split *split)
{
    static const char *const spellings[][2] = {
        [SPLIT_AND] = {"AND", "&"}, [SPLIT_OR] = {"OR", "|"}, [SPLIT_MOD] = {"MOD", "%"}, [SPLIT_DIV] = {"DIV", "/"}};
    for (int kind = 0; kind < LENGTH(spellings); kind++) {
        for (int i = 0; i < LENGTH(spellings[kind]); i++) {
            const size_t length = strlen(spellings[kind][i]);
            split->kind = (enum split_operator)kind;
            if (strncasecmp(text, spellings[kind][i], length) == 0)
                return read_operand(text + length, 0, split);
        }
    }
    return false;
}

/* As in nccl-tests, the mask wins, and an empty one is 0. */
struct split split_from_environment(void)
{
    struct split split = {.variable = "NCCL_TESTS_SPLIT_MASK"};
    const char *text = getenv(split.variable);
    if (text && *text && !read_operand(text, 16, &split))
        cli_die(EXIT_USAGE, "%s takes a hexadecimal mask such as 0x7, not '%s'", split.variable, text);
    if (text)
        return split;

    split.variable = "NCCL_TESTS_SPLIT";
    if (!(text = cli_getenv(split.variable)))
        return (struct split){0};
    if (!read_expression(text, &split))
        cli_die(EXIT_USAGE, "%s takes AND or OR and a number, or MOD or DIV and a number above 0, not '%s'",
                split.variable, text);
    return split;
}

static int color_of(const struct split *split, int process)
{
    switch (split->kind) {
    case SPLIT_AND:
        return process & split->operand;
    case SPLIT_OR:
        return process | split->operand;
    case SPLIT_MOD:
        return process % split->operand;
    default:
        return process / split->operand;
    }
}

struct group split_group(const struct split *split, int process, int processes)
{
    struct group group = {.color = color_of(split, process)};
    for (int other = processes - 1; other >= 0; other--) {
        if (color_of(split, other) != group.color)
            continue;
        group.first = other;
        group.index += other < process;
        group.size++;
    }
    return group;
}
