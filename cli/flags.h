/* A subcommand's flags stand in one table, which gives the parser, the help and the text of refusals. */
#ifndef TUTTI_CLI_FLAGS_H
#define TUTTI_CLI_FLAGS_H

#include <getopt.h>
#include <stdbool.h>

#include "tutti.h"

struct flag {
    char letter; /* or 0 */
    const char *name;
    const char *value; /* its name in the help, or NULL for a flag without one */
    const char *help;

    /* Where the value goes: at most one of these four. */
    struct {
        int *to, least, most;
    } integer;
    size_t *bytes;
    const char **text;
    void (*read)(const struct flag *flag); /* takes it from `optarg` */

    bool *given; /* unless NULL, set if the flag appears */
};

/* With FLAGS_FIRST, what follows the first plain word is not ours. */
enum flag_order { FLAGS_ANYWHERE, FLAGS_FIRST };

/* The table ends with a row of zeros. Leaves the plain words from `optind` on. Serves -h and --help, with `usage` above
 * the flags, and dies on bad input. */
void flags_parse(const char *usage, const struct flag *flags, enum flag_order order, int argc, char **argv);

/* For `read`. Each dies with what is accepted if `optarg` is something else. */
int flag_integer(const struct flag *flag, int least, int most);
size_t flag_bytes(const struct flag *flag);

/* Dies; `accepted` completes "takes ...". */
_Noreturn void flag_refuse(const struct flag *flag, const char *accepted);

/* One that an algorithm can be chosen for, in any letter case and with or without underscores. Dies on another word. */
tutti_collective parse_collective(const char *word, bool or_messages);

#endif
