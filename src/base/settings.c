#include "base/settings.h"

#include <locale.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/conf.h"
#include "base/error.h"
#include "base/word_list.h"

void setting_complain(enum setting setting)
{
    char complaint[LOG_TEXT_BYTES];
    if (setting_complaint(setting, complaint, sizeof complaint))
        log_alert("%s", complaint);
}

static bool parse(enum setting_kind kind, const char *text, double *number)
{
    char *end = NULL;
    if (kind == SETTING_IS_INTEGER) {
        *number = (double)strtoll(text, &end, 0);
    } else {
        /* The program's own locale may write 0,5. glibc has the C locale built in, so this cannot fail. */
        locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
        *number = strtod_l(text, &end, plain);
        freelocale(plain);
    }
    return *end == '\0';
}

double setting_number(enum setting setting)
{
    const struct setting_row *row = &setting_rows[setting];
    const char *text = setting_text(setting);
    double number = 0;
    if (text && parse(row->kind, text, &number) && number >= row->min && number <= row->max)
        return number;
    setting_complain(setting);
    parse(row->kind, row->fallback, &number);
    return number;
}

int64_t setting_integer(enum setting setting)
{
    return (int64_t)setting_number(setting);
}

static bool has_prefix(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

enum setting setting_named(const char *name)
{
    for (const struct setting_row *row = setting_rows; row < setting_rows + SETTING_COUNT; row++)
        if (strcmp(name, row->name) == 0 || (row->alias && strcmp(name, row->alias) == 0))
            return (enum setting)(row - setting_rows);
    return SETTING_COUNT;
}

const char *setting_shown(enum setting setting, const struct setting_value *value)
{
    return setting == SETTING_JOB ? "a secret" : value->text;
}

static void review_name(const char *name, const char *value, const char *place)
{
    if (setting_named(name) != SETTING_COUNT || has_prefix(name, "TUTTI_TEST_"))
        return;
    if (has_prefix(name, "TUTTI_"))
        log_alert("Tutti has no setting %s (%s); docs/settings.md lists those that it has", name, place);
    else if (has_prefix(name, "NCCL_") || has_prefix(name, "RCCL_"))
        log_info(LOG_ENV, "%s set by %s to %s, which has no effect in Tutti", name, place, value);
}

void settings_review(void)
{
    /* Orders nothing: it only picks one thread to speak. */
    static atomic_bool reviewed;
    if (atomic_exchange(&reviewed, true))
        return;
    for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
        const struct setting_value *value = setting_find(setting);
        if (value)
            log_info(LOG_ENV, "%s set by %s to %s", value->name, value->place, setting_shown(setting, value));
        if (setting_rows[setting].kind != SETTING_IS_TEXT)
            setting_number(setting);
    }
    for (char **variable = environ; variable && *variable; variable++) {
        char name[128];
        size_t length = strcspn(*variable, "=");
        snprintf(name, sizeof name, "%.*s", (int)length, *variable);
        review_name(name, *variable + length + ((*variable)[length] == '='), "environment");
    }
    for (const struct conf_entry *entry = conf_entries(); entry; entry = entry->next) {
        if (entry->name)
            review_name(entry->name, entry->value, entry->place);
        else
            log_alert("Tutti skips %s: %s", entry->place, entry->value);
    }
}

/* ---- Settings in the syntax of NCCL_ALGO ---- */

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
    for (struct text_span rest = span_of(setting_text(setting)); rest.start != rest.end;) {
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
    char accepted[STATUS_TEXT_BYTES] = "";
    for (int i = 0; i < count; i++) {
        size_t used = strlen(accepted);
        snprintf(accepted + used, sizeof accepted - used, "%s%s", i ? ", " : "", names[i]);
    }
    return fail(TUTTI_ERROR_USAGE, "%s=%.200s: '%.*s' is unknown; the accepted words are %s", name, text,
                span_length(word), word.start, accepted);
}

tutti_status setting_choices(enum setting setting, const char *const *names, int count,
                             uint64_t allowed[COLLECTIVE_COUNT])
{
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
        allowed[collective] = word_list_all(count);
    const char *name = setting_rows[setting].name;
    const char *text = setting_text(setting);
    bool first = true;
    for (struct text_span rest = span_of(text); rest.start != rest.end;) {
        struct text_span entry = span_take(&rest, ';');
        if (!span_length(entry))
            continue;
        uint32_t collectives = (uint32_t)word_list_all(COLLECTIVE_COUNT);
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
        uint64_t bits = word_list_read(entry, names, count, false, &unknown);
        if (unknown.start)
            return refuse_word(name, text, unknown, names, count);
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
            if (collectives >> collective & 1)
                allowed[collective] = bits;
    }
    return TUTTI_OK;
}
