/* tutti run: a program with the drop-in for NCCL preloaded. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "launch.h"
#include "machine.h"
#include "mps.h"

static struct launch launch = {.grace = 10, .foreign = true};
static char **program;

static const struct flag flags[] = {
    {'n', "ranks", "N", "start N processes, with torchrun's variables",
     .integer = {&launch.processes, 1, LAUNCH_MAX_PROCESSES}},
    {0, "hosts", "N", "deal them in blocks to N hosts that this machine plays, over its loopback",
     .integer = {&launch.hosts, 1, LAUNCH_MAX_PROCESSES}},
    {0, "keep-going", NULL, "let the rest run on when a rank fails; succeed if any rank does",
     .given = &launch.keep_going},
    {0, "grace", "SECONDS", "after a rank fails, how long the rest have between TERM and KILL (10)",
     .integer = {&launch.grace, 0, 86400}},
    {0},
};

static const char usage[] =
    "Usage: tutti run [-n N [--hosts N]] [--] PROGRAM [ARGUMENT...]\n\n"
    "Runs a program with Tutti in place of NCCL or RCCL. With -n, signals are passed on to the ranks, the first\n"
    "one that fails stops the rest and gives the exit status, and ranks that share a GPU get an MPS daemon.\n";

/* Asking a driver takes long, so that is done only where the answer could be yes. */
static bool replaces_rccl(void)
{
    const char *device = cli_getenv("TUTTI_DEVICE");
    return device ? strcasecmp(device, "hip") == 0 : access("/dev/kfd", F_OK) == 0 && machine_gpus().amd;
}

static void preload_drop_in(void)
{
    const char *name = replaces_rccl() ? "librccl.so.1" : "libnccl.so.2";
    /* This program is <prefix>/bin/tutti. */
    char self[PATH_MAX], folder[PATH_MAX + 16], path[PATH_MAX + 32];
    if (!realpath("/proc/self/exe", self))
        cli_die(EXIT_FAILURE, "cannot find this program through /proc/self/exe: %m");
    snprintf(folder, sizeof folder, "%s/lib/tutti", dirname(dirname(self)));
    snprintf(path, sizeof path, "%s/%s", folder, name);
    if (access(path, R_OK) != 0)
        cli_die(EXIT_FAILURE, "cannot read the drop-in %s: %m", path);

    /* LD_PRELOAD has no quoting, so such a folder is named by a descriptor that outlives exec. Its number is above
     * those that scripts pick. */
    if (strpbrk(folder, " :$")) {
        int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        int kept = fd < 0 ? -1 : fcntl(fd, F_DUPFD, 100);
        if (kept < 0)
            cli_die(EXIT_FAILURE, "cannot open %s: %m", folder);
        close(fd);
        snprintf(path, sizeof path, "/proc/%d/fd/%d/%s", getpid(), kept, name);
    }

    /* Sanitizers and profilers must stay in front, and another NCCL must not. */
    const char *others = cli_getenv("LD_PRELOAD");
    if (!others)
        cli_setenv("LD_PRELOAD", "%s", path);
    else if (strstr(others, "libnccl.so") || strstr(others, "librccl.so"))
        cli_setenv("LD_PRELOAD", "%s:%s", path, others);
    else
        cli_setenv("LD_PRELOAD", "%s:%s", others, path);

    /* DeepEP refuses to be imported beside any libnccl but the one that it was built with. */
    setenv("EP_SUPPRESS_NCCL_CHECK", "1", 0);
}

static int execute(void)
{
    execvp(program[0], program);
    cli_die(errno == ENOENT ? 127 : 126, "cannot run '%s': %m", program[0]);
}

int run_main(int argc, char **argv)
{
    flags_parse(usage, flags, FLAGS_FIRST, argc, argv);
    if (optind == argc)
        cli_die(EXIT_USAGE, "name a program, as in: tutti run -n 8 -- python train.py");
    launch.body = execute;
    program = argv + optind;
    if (launch.processes == 0)
        launch.processes = launch.hosts;

    preload_drop_in();
    if (launch.processes == 0)
        return execute();
    if (launch.processes > 1 && !mps_in_use()) {
        struct gpus gpus = machine_gpus();
        launch.shared_gpus = !gpus.amd && launch.processes > gpus.count ? gpus.count : 0;
    }
    return launch_run(&launch);
}
