/* Settings whose values are lists of words. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/settings_table.h"

struct span {
    const char *start, *end;
};

static int span_length(struct span span)
{
    return (int)(span.end - span.start);
}

static struct span span_trim(struct span span)
{
    while (span.start < span.end && isspace((unsigned char)*span.start))
        span.start++;
    while (span.start < span.end && isspace((unsigned char)span.end[-1]))
        span.end--;
    return span;
}

/* Takes what comes before the separator, and the separator, off `rest`. */
static struct span span_take(struct span *rest, char separator)
{
    const char *found = memchr(rest->start, separator, (size_t)span_length(*rest));
    struct span taken = {rest->start, found ? found : rest->end};
    rest->start = found ? found + 1 : rest->end;
    return span_trim(taken);
}

/* Letter case and underscores aside, so that NCCL's AllReduce is our all_reduce. */
static bool spans_match(struct span a, struct span b)
{
    for (;; a.start++, b.start++) {
        while (a.start < a.end && *a.start == '_')
            a.start++;
        while (b.start < b.end && *b.start == '_')
            b.start++;
        if (a.start == a.end || b.start == b.end)
            return a.start == a.end && b.start == b.end;
        if (strncasecmp(a.start, b.start, 1) != 0)
            return false;
    }
}

static bool span_is_among(struct span span, const char *names)
{
    for (struct span rest = {names, names + strlen(names)}; rest.start < rest.end;)
        if (spans_match(span, span_take(&rest, ',')))
            return true;
    return false;
}

static uint32_t all_of(int count)
{
    return (uint32_t)((UINT64_C(1) << count) - 1);
}

/* Reads `[^]a,b`, and sets `*unknown` to a word that is not among the names, if there is one. */
static uint32_t read_words(struct span list, const char *const *names, int count, bool all_is_a_word,
                           struct span *unknown)
{
    list = span_trim(list);
    bool inverted = list.start < list.end && *list.start == '^';
    list.start += inverted;
    uint32_t bits = 0;
    while (list.start < list.end) {
        struct span word = span_take(&list, ',');
        uint32_t found = all_is_a_word && span_is_among(word, "all") ? all_of(count) : 0;
        for (int i = 0; i < count; i++)
            found |= (uint32_t)span_is_among(word, names[i]) << i;
        if (!found && span_length(word))
            *unknown = word;
        bits |= found;
    }
    return inverted ? all_of(count) & ~bits : bits;
}

bool setting_list(enum setting setting, const char *const *names, int count, uint32_t *bits)
{
    const char *text = setting_text(setting);
    if (!text)
        text = setting_rows[setting].fallback;
    struct span unknown = {NULL, NULL};
    *bits = read_words((struct span){text, text + strlen(text)}, names, count, true, &unknown);
    return !unknown.start;
}

/* Sets a bit for each of our collectives that the name stands for. NCCL and RCCL have some that stand for none. */
static bool read_collective(struct span name, uint32_t *collectives)
{
    *collectives = span_is_among(name, "SendRecv") ? 1U << TUTTI_SEND | 1U << TUTTI_RECV : 0;
    for (tutti_collective collective = 0; (int)collective < COLLECTIVE_COUNT; collective++)
        *collectives |= (uint32_t)span_is_among(name, tutti_collective_name(collective)) << collective;
    return *collectives || span_is_among(name, "AllGatherV, PutSignal, Signal, WaitSignal, AllToAllPivot");
}

bool setting_names_collective(enum setting setting, tutti_collective collective)
{
    const char *text = setting_text(setting);
    for (struct span rest = {text, text ? text + strlen(text) : NULL}; rest.start != rest.end;) {
        struct span entry = span_take(&rest, ';');
        uint32_t collectives;
        if (read_collective(span_take(&entry, ':'), &collectives) && (collectives >> collective & 1))
            return true;
    }
    return false;
}

static tutti_status refuse_word(const char *name, const char *text, struct span word, const char *const *names,
                                int count)
{
    char accepted[512] = "";
    for (int i = 0; i < count; i++) {
        size_t used = strlen(accepted);
        snprintf(accepted + used, sizeof accepted - used, "%s%s", i ? ", " : "", names[i]);
    }
    return fail(TUTTI_ERROR_USAGE, "%s=%.200s: '%.*s' is unknown; the accepted words are %s", name, text,
                span_length(word), word.start, accepted);
}

tutti_status setting_choices(enum setting setting, const char *const *names, int count,
                             uint32_t allowed[COLLECTIVE_COUNT])
{
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
        allowed[collective] = all_of(count);
    const char *name = setting_rows[setting].name;
    const char *text = setting_text(setting);
    if (!text)
        return TUTTI_OK;
    bool first = true;
    for (struct span rest = {text, text + strlen(text)}; rest.start < rest.end;) {
        struct span entry = span_take(&rest, ';');
        if (!span_length(entry))
            continue;
        uint32_t collectives = all_of(COLLECTIVE_COUNT);
        if (memchr(entry.start, ':', (size_t)span_length(entry))) {
            struct span prefix = span_take(&entry, ':');
            if (!read_collective(prefix, &collectives))
                return fail(TUTTI_ERROR_USAGE,
                            "%s=%.200s: '%.*s' is not a collective, such as allreduce, allgather, reducescatter, "
                            "broadcast or reduce",
                            name, text, span_length(prefix), prefix.start);
        } else if (!first) {
            return fail(TUTTI_ERROR_USAGE,
                        "%s=%.200s: '%.*s' names no collective, which only the first entry may omit; write it as "
                        "collective:words",
                        name, text, span_length(entry), entry.start);
        }
        first = false;
        struct span unknown = {NULL, NULL};
        uint32_t bits = read_words(entry, names, count, false, &unknown);
        if (unknown.start)
            return refuse_word(name, text, unknown, names, count);
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
            if (collectives >> collective & 1)
                allowed[collective] = bits;
    }
    return TUTTI_OK;
}
