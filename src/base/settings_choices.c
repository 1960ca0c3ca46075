/* Settings in the syntax of NCCL_ALGO. */
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/settings.h"
#include "base/word_list.h"

/* Sets a bit for each of our collectives that the name stands for. NCCL and RCCL have some that stand for none. */
static bool read_collective(struct text_span name, uint32_t *collectives)
{
    *collectives = span_is_among(name, "SendRecv") ? 1U << TUTTI_SEND | 1U << TUTTI_RECV : 0;
    for (tutti_collective collective = 0; (int)collective < COLLECTIVE_COUNT; collective++)
        *collectives |= (uint32_t)span_is_among(name, tutti_collective_name(collective)) << collective;
    return *collectives || span_is_among(name, "AllGatherV, PutSignal, Signal, WaitSignal, AllToAllPivot");
}

bool setting_names_collective(enum setting setting, tutti_collective collective)
{
    const char *text = setting_text(setting);
    for (struct text_span rest = {text, text ? text + strlen(text) : NULL}; rest.start != rest.end;) {
        struct text_span entry = span_take(&rest, ';');
        uint32_t collectives;
        if (read_collective(span_take(&entry, ':'), &collectives) && (collectives >> collective & 1))
            return true;
    }
    return false;
}

static tutti_status refuse_word(const char *name, const char *text, struct text_span word, const char *const *names,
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
        allowed[collective] = word_list_all(count);
    const char *name = setting_rows[setting].name;
    const char *text = setting_text(setting);
    if (!text)
        return TUTTI_OK;
    bool first = true;
    for (struct text_span rest = {text, text + strlen(text)}; rest.start < rest.end;) {
        struct text_span entry = span_take(&rest, ';');
        if (!span_length(entry))
            continue;
        uint32_t collectives = word_list_all(COLLECTIVE_COUNT);
        if (memchr(entry.start, ':', (size_t)span_length(entry))) {
            struct text_span prefix = span_take(&entry, ':');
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
        struct text_span unknown = {NULL, NULL};
        uint32_t bits = word_list_read(entry, names, count, false, &unknown);
        if (unknown.start)
            return refuse_word(name, text, unknown, names, count);
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
            if (collectives >> collective & 1)
                allowed[collective] = bits;
    }
    return TUTTI_OK;
}
