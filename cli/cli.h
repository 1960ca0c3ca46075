/* What all subcommands share. The command, unlike the library, ends the process where it finds a fault. */
#ifndef TUTTI_CLI_CLI_H
#define TUTTI_CLI_CLI_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tutti.h"

enum { EXIT_USAGE = 2 };

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

/* The subcommands. argv[0] is the subcommand's name; the result is the exit status. */
int bench_main(int argc, char **argv);
int explain_main(int argc, char **argv);
int tune_main(int argc, char **argv);
int plan_main(int argc, char **argv);
int doctor_main(int argc, char **argv);
int run_main(int argc, char **argv);
int status_main(int argc, char **argv);
int topo_main(int argc, char **argv);
int trace_main(int argc, char **argv);

/* Messages begin with "tutti NAME: ". */
void cli_set_command(const char *name);
__attribute__((format(printf, 1, 2))) void cli_warn(const char *format, ...);

/* Exit handlers could wait for a kernel, or pull state from under another thread. */
#define cli_die(status, ...) (cli_warn(__VA_ARGS__), _exit(status))

/* Dies with the library's last error, unless the status is TUTTI_OK. */
void cli_require(tutti_status status);

/* Zeroed memory for free(); never NULL. */
void *cli_alloc(size_t count, size_t size);

/* An array that grows. It starts as zeros, and its owner frees `items`. */
#define LIST(type)              \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }
#define APPEND(list, item)                                                                        \
    ((list).items = cli_grow((list).items, (list).count, &(list).capacity, sizeof *(list).items), \
     (list).items[(list).count++] = (item))

/* Returns the list, with room for one more after its `count` items. */
void *cli_grow(void *items, size_t count, size_t *capacity, size_t size);

/* Dies on failure, and a file that was there then stays as it was. */
void cli_write_file(const char *path, const char *text);

/* For failing early: tries the file, and leaves it as it was. Sets errno if it is false. */
bool cli_can_write(const char *path);

/* Dies if the stream has not taken all that was printed to it. */
void cli_flush(FILE *out, const char *name);

/* NULL if it is unset or empty. */
const char *cli_getenv(const char *name);
__attribute__((format(printf, 2, 3))) void cli_setenv(const char *name, const char *format, ...);

/* Monotonic seconds. */
double cli_now(void);

/* Returns a stream for the standard output, and if `alone`, sends all else that is printed there to stderr. Libraries
 * log to the standard output, where they would spoil a document. */
FILE *cli_claim_stdout(bool alone);

#endif
