/* Starts the ranks of one machine as processes with torchrun's variables, and sees all of them to their end. */
#ifndef TUTTI_CLI_LAUNCH_H
#define TUTTI_CLI_LAUNCH_H

#include <stdbool.h>

#include "json.h"

enum { LAUNCH_MAX_PROCESSES = 1024 };

struct launch {
    int processes;
    int hosts;         /* above 1: the ranks are dealt in blocks to this many played hosts */
    int shared_gpus;   /* not 0: the processes share this many GPUs, so they get MPS unless it is in use */
    int grace;         /* seconds between TERM and KILL */
    bool keep_going;   /* a failure stops nobody, and counts only if no rank succeeds */
    bool foreign;      /* a user's program: it may read the terminal, and may fail without a word */
    int (*body)(void); /* runs in each child, and gives its exit status */
};

/* Returns 0, or the status of the first process that failed (128 + a signal). The caller must have one thread and no
 * CUDA. It should exit next: the signals that are passed on stay blocked. */
int launch_run(const struct launch *launch);

/* The played host that a rank is dealt to. */
int launch_host_of(const struct launch *launch, int rank);

/* How many processes the launcher of this one started, or 0 if it has none. */
int launch_inherited_size(void);

/* Runs this program again as `command`, whose words hold no spaces, with stderr on the descriptor `log`. `setting` is
 * as in "NAME=value", or NULL. Returns what it printed, or NULL, and tells whether it gave both that and the status 0.
 */
json_object *launch_self(const char *command, const char *setting, int log, bool *passed);

#endif
