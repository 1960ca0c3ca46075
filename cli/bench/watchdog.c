#include "bench/watchdog.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"

enum { SLACK_SECONDS = 2 };

static unsigned limit;
static char complaint[128];

/* Flags that guard no other data. */
static atomic_int stop_signal;
static atomic_bool ending;

void watchdog_exit(void)
{
    int number = stop_signal;
    if (number) {
        signal(number, SIG_DFL);
        raise(number);
    }
    _exit(number ? 128 + number : EXIT_FAILURE);
}

void watchdog_begin_exit(void)
{
    if (!atomic_exchange(&ending, true))
        alarm(SLACK_SECONDS);
}

static void on_stop(int number)
{
    stop_signal = number;
    watchdog_begin_exit();
}

static void on_alarm(int number)
{
    (void)number;
    if (!ending && write(STDERR_FILENO, complaint, strlen(complaint)) < 0)
        _exit(EXIT_FAILURE);
    watchdog_exit();
}

void watchdog_start(int timeout, bool gpu)
{
    /* The slack lets a wait that knows more complain first. */
    limit = timeout ? (unsigned)timeout + SLACK_SECONDS : 0;
    snprintf(complaint, sizeof complaint, "tutti bench: a call has not returned within the %d s of -T\n", timeout);
    signal(SIGALRM, on_alarm);
    static const int stops[] = {SIGHUP, SIGINT, SIGTERM};
    for (int i = 0; gpu && i < LENGTH(stops); i++)
        if (signal(stops[i], on_stop) == SIG_IGN)
            signal(stops[i], SIG_IGN);
    watchdog_progress();
}

void watchdog_progress(void)
{
    if (stop_signal)
        watchdog_exit();
    if (limit && !ending)
        alarm(limit);
}

bool watchdog_told_to_stop(void)
{
    return stop_signal != 0;
}
