/* Ends a benchmark that is stuck or told to stop. A process that dies while its kernel runs can wedge the other clients
 * of MPS, so whoever waits for a GPU gets a moment to notice and abort its work; an alarm ends everyone else. */
#ifndef TUTTI_CLI_BENCH_WATCHDOG_H
#define TUTTI_CLI_BENCH_WATCHDOG_H

#include <stdbool.h>

/* `timeout` is that of -T, or 0. */
void watchdog_start(int timeout, bool gpu);

/* A step is done, so the timeout starts again. Ends the process if it was told to stop. */
void watchdog_progress(void);

bool watchdog_told_to_stop(void);

/* Gives the caller a few seconds to clean up, after which the process ends anyway. */
void watchdog_begin_exit(void);

/* Ends the process: by the signal that it got, if any. */
_Noreturn void watchdog_exit(void);

#endif
