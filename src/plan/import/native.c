/* Our own form, which plan/write.c writes and docs/plans.md describes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plan/import/formats.h"

/* A misspelt key would otherwise drop part of a step without a word. */
static void allow_keys(struct document *d, const struct json *object, const char *keys)
{
    for (uint32_t i = 0; object && i < object->count; i += 2) {
        const char *key = object->items[i].text;
        char word[32];
        snprintf(word, sizeof word, " %s ", key);
        if (!strstr(keys, word))
            document_fail_at(d, object, key, "\"%.40s\" is unknown; the keys here are:%s", key, keys);
    }
}

static bool get_flag(struct document *d, const struct json *object, const char *key, bool absent)
{
    return has_key(object, key) ? get_boolean(d, object, key) : absent;
}

/* "place[index]", and then "@rank" unless that is the step's own. */
static bool parse_operand(const char *text, struct plan_operand *operand)
{
    const size_t length = strcspn(text, "[");
    for (operand->place = 0;
         strlen(place_name(operand->place)) != length || strncmp(text, place_name(operand->place), length) != 0;)
        if (++operand->place == PLACE_COUNT)
            return false;
    const char *digits = text + length + (text[length] != 0);
    char *end;
    unsigned long number = strtoul(digits, &end, 10);
    operand->index = number;
    if (end == digits || number > UINT32_MAX || *end != ']')
        return false;
    if (*++end != '@')
        return !*end && operand->place != PLACE_STEP;
    digits = end + 1;
    number = strtoul(digits, &end, 10);
    operand->rank = (int)number;
    return end != digits && !*end && number <= INT32_MAX;
}

static void read_operands(struct document *d, struct plan *plan, const struct json *step, int rank, bool sources)
{
    const struct json *list = get_array_if_any(d, step, sources ? "from" : "to");
    for (size_t i = 0; i < count_items(d, list); i++) {
        const struct json *item = get_item(d, list, i, json_type_string);
        const char *text = item ? item->text : NULL;
        struct plan_operand operand = {.rank = rank};
        if (text && parse_operand(text, &operand))
            plan_add_operand(plan, sources, operand.place, operand.rank, operand.index);
        else if (text)
            document_fail(d, step, "\"%.60s\" is no operand, such as \"input[3]\" or \"channel[0]@1\"", text);
    }
}

static void read_block(struct document *d, struct plan *plan, const struct json *block)
{
    allow_keys(d, block, " rank id steps comment ");
    const int rank = (int)get_number(d, block, "rank", 0, plan->ranks - 1);
    plan_add_block(plan, rank, (int)get_number_or(d, block, "id", PLAN_MAX_STEPS, 0));
    const struct json *steps = get_value(d, block, "steps", json_type_array);
    for (size_t i = 0; i < count_items(d, steps); i++) {
        const struct json *step = get_item(d, steps, i, json_type_object);
        allow_keys(d, step, " from to count relaxed loose syncs comment ");
        plan_add_step(plan, (struct plan_step){.count = get_number_or(d, step, "count", PLAN_MAX_CHUNKS, 1),
                                               .number = i,
                                               .line = line_of(step),
                                               .flags = get_flag(d, step, "relaxed", false) * STEP_RELAXED |
                                                        get_flag(d, step, "loose", false) * STEP_LOOSE |
                                                        get_flag(d, step, "syncs", false) * STEP_SYNCS});
        read_operands(d, plan, step, rank, true);
        read_operands(d, plan, step, rank, false);
    }
}

void import_native(struct document *d, struct plan *plan)
{
    const struct json *root = d->root;
    const uint64_t version = get_number(d, root, "tutti_plan", 1, INT32_MAX);
    if (version > PLAN_FORM_VERSION)
        document_fail_at(d, root, "tutti_plan", "it has version %d of the form, and this release reads up to %d",
                         (int)version, PLAN_FORM_VERSION);
    allow_keys(d, root,
               " tutti_plan collective ranks root chunks scratch slots in_place out_of_place packets needs_switch "
               "min_bytes max_bytes blocks comment ");
    const char *collective = get_text(d, root, "collective");
    if ((plan->collective = collective_named(collective)) == NO_COLLECTIVE)
        document_fail_at(d, root, "collective", "\"%.40s\" is no collective that a plan can serve", collective);
    plan->ranks = (int)get_number(d, root, "ranks", 1, PLAN_MAX_RANKS);
    if (has_key(root, "root") && collective_has_root(plan->collective))
        plan->root = (int)get_number(d, root, "root", 0, plan->ranks - 1);
    plan->chunks = get_number(d, root, "chunks", 1, PLAN_MAX_CHUNKS);
    plan->scratch = get_number_or(d, root, "scratch", PLAN_MAX_CHUNKS, 0);
    plan->slots = has_key(root, "slots") ? get_number(d, root, "slots", 1, PLAN_MAX_STEPS) : CHANNEL_SLOTS;
    plan->in_place = get_flag(d, root, "in_place", false);
    plan->out_of_place = get_flag(d, root, "out_of_place", true);
    plan->packets = get_flag(d, root, "packets", false);
    plan->needs_switch = get_flag(d, root, "needs_switch", false);
    plan->min_bytes = get_number_or(d, root, "min_bytes", UINT64_MAX, 0);
    plan->max_bytes = get_number_or(d, root, "max_bytes", UINT64_MAX, UINT64_MAX);
    const struct json *blocks = get_value(d, root, "blocks", json_type_array);
    for (size_t i = 0; i < count_items(d, blocks); i++)
        read_block(d, plan, get_item(d, blocks, i, json_type_object));
}
