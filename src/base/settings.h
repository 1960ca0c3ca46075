/* Every setting, from the environment and the conf files, by the one table in settings_rows.h. Values are looked up
 * afresh each time, because clients set them after loading us: keep these calls off hot paths. */
#ifndef TUTTI_BASE_SETTINGS_H
#define TUTTI_BASE_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

#include "base/settings_table.h"
#include "base/types.h"

/* The value, or the default. An unusable one gets a warning with the name, the value and what is accepted. */
int64_t setting_integer(enum setting setting);
double setting_number(enum setting setting);

/* By its name or its alias; SETTING_COUNT if there is none. */
enum setting setting_named(const char *name);

/* The value's text, unless that is a secret. */
const char *setting_shown(enum setting setting, const struct setting_value *value);

/* Gives the warning for an unusable value, once for each value. */
void setting_complain(enum setting setting);

/* Once in a process: logs what is set, and warns of TUTTI_ names that mean nothing. */
void settings_review(void);

/* Reads a setting in the syntax of NCCL_ALGO, `[^]a,b[;collective:[^]a,b]...`, where the words are `names`. Bit i of
 * allowed[c] tells whether names[i] is allowed for tutti_collective c. Unset, all are. An unknown word is an error.
 * A name may list several words, with commas, which then share its bit. */
tutti_status setting_choices(enum setting setting, const char *const *names, int count,
                             uint64_t allowed[COLLECTIVE_COUNT]);

/* Whether such a setting has an entry that begins with that collective. */
bool setting_names_collective(enum setting setting, tutti_collective collective);

#endif
