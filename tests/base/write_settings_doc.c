/* Prints docs/settings.md. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings_table.h"

static const char opening[] =
    "<!-- Generated from src/base/settings_rows.h by the build target settings_doc. -->\n"
    "# Settings\n"
    "\n"
    "Tutti needs no setting. It has a few of its own, and honours those of NCCL's that mean something here.\n"
    "\n"
    "## Where they come from\n"
    "\n"
    "The first of these that sets a name wins:\n"
    "\n"
    "1. The environment.\n"
    "2. The file that `NCCL_CONF_FILE` names; without it, `~/.nccl.conf` and then `~/.rccl.conf`.\n"
    "3. `/etc/nccl.conf` and then `/etc/rccl.conf`.\n"
    "\n"
    "A file has a `NAME=VALUE` on each line, and within it the first line for a name wins. Blank lines, `#` comments,\n"
    "spaces around `=`, quotes around a value, CRLF and a UTF-8 BOM are all fine. Any other line gets a warning. The\n"
    "files are read once, up to 1 MiB each. Unlike NCCL, Tutti does not copy them into the environment.\n"
    "\n"
    "| Kind of value | Syntax |\n"
    "|---|---|\n"
    "| Empty | The default, whatever a later file says |\n"
    "| Integer | Decimal, `0x` hex or `0` octal, with no suffix |\n"
    "| List | `a,b`, or `^a,b` for all but these, in any letter case |\n"
    "| List of choices | A list, then `;collective:list` for each collective that differs, as in "
    "`mesh;allreduce:^mesh-oneshot-staged`. The first list may be left out |\n"
    "\n"
    "A value that cannot be used gets a warning on stderr, and the default applies; in a list, the other words do. In\n"
    "`NCCL_ALGO`, `NCCL_PROTO` and `TUTTI_DEVICE` it is an error. An unknown name that begins with `TUTTI_` gets a\n"
    "warning too. `NCCL_DEBUG=INFO` logs each setting that is set, and where.\n";

static void print_row(const struct setting_row *row)
{
    char accepted[256];
    setting_describe(row, accepted, sizeof accepted);
    printf("| `%s`", row->name);
    if (row->alias)
        printf(", or `%s`", row->alias);
    bool unset = !row->fallback || (row->kind != SETTING_IS_TEXT && strtod(row->fallback, NULL) < row->min);
    printf(" | %s | ", accepted);
    printf(unset ? "unset" : "`%s`", row->fallback);
    printf(" | %s |\n", row->help);
}

static const char *const titles[] = {"Tutti's own", "NCCL's", "RCCL's and MSCCL's"};

static int section_of(const char *name)
{
    return strncmp(name, "TUTTI_", 6) == 0 ? 0 : strncmp(name, "NCCL_", 5) == 0 ? 1 : 2;
}

static void print_rows(int section)
{
    printf("\n## %s\n\n| Name | Accepts | Default | Meaning |\n|---|---|---|---|\n", titles[section]);
    for (int setting = 0; setting < SETTING_COUNT; setting++)
        if (section_of(setting_rows[setting].name) == section)
            print_row(&setting_rows[setting]);
}

static void print_idle_settings(void)
{
    printf("\n## Settings that have no effect\n\nNo other `NCCL_` or `RCCL_` name has an effect, and none is an error. "
           "These are the common ones.\n\n| Names | Why |\n|---|---|\n");
    for (const struct idle_settings *row = idle_settings; row->names; row++) {
        printf("| `");
        for (const char *at = row->names; *at; at++)
            printf(*at == ' ' ? "`, `" : "%c", *at);
        printf("` | %s |\n", row->why);
    }
}

int main(void)
{
    fputs(opening, stdout);
    for (int section = 0; section < (int)(sizeof titles / sizeof *titles); section++)
        print_rows(section);
    print_idle_settings();
    return 0;
}
