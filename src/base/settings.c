#include "base/settings.h"

#include <ctype.h>
#include <locale.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/conf.h"
#include "base/log.h"
#include "base/settings_table.h"

/* A value that some name has had. Kept for good, so that it outlives a setenv() and is complained of only once. */
struct value {
    struct value *next;
    const char *name, *place;
    atomic_bool complained;
    char text[];
};

static const char environment[] = "environment";
static _Atomic(struct value *) values;

static struct value *keep(const char *name, const char *text, const char *place)
{
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    if (!length)
        return NULL;
    /* Pairs with the exchange below, which publishes a filled value. */
    struct value *head = atomic_load(&values);
    for (struct value *old = head; old; old = old->next)
        if (old->name == name && old->place == place && strlen(old->text) == length && !memcmp(old->text, text, length))
            return old;
    struct value *value = calloc(1, sizeof *value + length + 1);
    if (!value)
        return NULL;
    value->name = name;
    value->place = place;
    memcpy(value->text, text, length);
    do
        value->next = head;
    while (!atomic_compare_exchange_weak(&values, &head, value));
    return value;
}

/* As in NCCL, an empty value hides those of lower precedence under the same name. */
static struct value *find_in_files(const char *name)
{
    if (!name || getenv(name))
        return NULL;
    const struct conf_entry *entry = conf_find(name);
    return entry ? keep(name, entry->value, entry->place) : NULL;
}

static struct value *find_in_environment(const char *name)
{
    const char *text = name ? getenv(name) : NULL;
    return text ? keep(name, text, environment) : NULL;
}

static struct value *find(enum setting setting)
{
    const struct setting_row *row = &setting_rows[setting];
    struct value *value = find_in_environment(row->name);
    if (!value)
        value = find_in_environment(row->alias);
    if (!value)
        value = find_in_files(row->name);
    return value ? value : find_in_files(row->alias);
}

const char *setting_text(enum setting setting)
{
    const struct value *value = find(setting);
    return value ? value->text : NULL;
}

const char *setting_path(enum setting setting)
{
    const char *path = setting_text(setting);
    return path && strcmp(path, "/dev/null") == 0 ? NULL : path;
}

bool setting_cite(enum setting setting, char *text, size_t bytes)
{
    const struct value *value = find(setting);
    if (value)
        snprintf(text, bytes, "%s=%.200s (%s)", value->name, value->text, value->place);
    return value;
}

void setting_complain(enum setting setting)
{
    struct value *value = find(setting);
    /* Orders nothing: it only picks one thread to speak. */
    if (!value || atomic_exchange(&value->complained, true))
        return;
    char accepted[256];
    setting_describe(&setting_rows[setting], accepted, sizeof accepted);
    log_alert("Tutti cannot use %s=%.200s (%s): it accepts %s", value->name, value->text, value->place, accepted);
}

static bool parse(enum setting_kind kind, const char *text, double *number)
{
    char *end = NULL;
    if (kind == KIND_INTEGER) {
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

static bool is_known(const char *name)
{
    for (const struct setting_row *row = setting_rows; row < setting_rows + SETTING_COUNT; row++)
        if (strcmp(name, row->name) == 0 || (row->alias && strcmp(name, row->alias) == 0))
            return true;
    return false;
}

static void review_name(const char *name, const char *value, const char *place)
{
    if (is_known(name) || has_prefix(name, "TUTTI_TEST_"))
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
        const struct value *value = find(setting);
        if (value)
            log_info(LOG_ENV, "%s set by %s to %s", value->name, value->place,
                     setting == SETTING_JOB ? "a secret" : value->text);
        if (setting_rows[setting].kind != KIND_TEXT)
            setting_number(setting);
    }
    for (char **variable = environ; variable && *variable; variable++) {
        char name[128];
        size_t length = strcspn(*variable, "=");
        snprintf(name, sizeof name, "%.*s", (int)length, *variable);
        review_name(name, *variable + length + ((*variable)[length] == '='), environment);
    }
    for (const struct conf_entry *entry = conf_entries(); entry; entry = entry->next) {
        if (entry->name)
            review_name(entry->name, entry->value, entry->place);
        else
            log_alert("Tutti skips %s: %s", entry->place, entry->value);
    }
}
