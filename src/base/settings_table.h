/* The settings, and the values that they have. Nothing here logs, because the log has settings too. */
#ifndef TUTTI_BASE_SETTINGS_TABLE_H
#define TUTTI_BASE_SETTINGS_TABLE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum setting {
#define SETTING(constant, ...) constant,
#include "base/settings_rows.h"
#undef SETTING
    SETTING_COUNT
};

enum setting_kind { SETTING_IS_TEXT, SETTING_IS_INTEGER, SETTING_IS_NUMBER };

struct setting_row {
    const char *name;
    const char *alias; /* or NULL; where both are set in one place, `name` wins */
    enum setting_kind kind;
    const char *fallback; /* the default */
    double min, max;
    const char *accepted; /* for SETTING_IS_TEXT */
    const char *help;
};

extern const struct setting_row setting_rows[SETTING_COUNT];

/* NCCL's and RCCL's settings that have no effect here. The last row is empty. */
struct idle_settings {
    const char *names; /* separated by spaces; a last * stands for any ending */
    const char *why;
};

extern const struct idle_settings idle_settings[];

/* Writes what a row accepts, such as "0 or 1". */
void setting_describe(const struct setting_row *row, char *text, size_t bytes);

/* A value that some name has had. Kept for good, so that it outlives a setenv() and is complained of only once. */
struct setting_value {
    struct setting_value *next;
    const char *name, *place;
    atomic_bool complained;
    char text[];
};

/* NULL when it is unset or empty. */
struct setting_value *setting_find(enum setting setting);

/* The value without the white space around it, or NULL when it is unset or empty. It is never freed. */
const char *setting_text(enum setting setting);

/* The same for one that names a file or a folder, which /dev/null turns off. */
const char *setting_path(enum setting setting);

/* Writes "NAME=value (place)", where the place is the environment or a conf file's line. False if it is unset. */
bool setting_cite(enum setting setting, char *text, size_t bytes);

/* Reads `[^]a,b` into a bit for each of `names` that it allows. Returns false, with `*bits` made of the other words, if
 * a word is unknown. Unset, it reads the default. */
bool setting_list(enum setting setting, const char *const *names, int count, uint32_t *bits);

/* Writes the warning for an unusable value. True only the first time for each value. */
bool setting_complaint(enum setting setting, char *text, size_t bytes);

#endif
