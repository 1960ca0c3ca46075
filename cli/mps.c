#include "mps.h"

#include <ctype.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli.h"

#define CONTROL "nvidia-cuda-mps-control"
#define PIPE_VARIABLE "CUDA_MPS_PIPE_DIRECTORY"

enum { CONTROL_SECONDS = 20 };

static pid_t supervisor;
static int to_supervisor = -1; /* the supervisor acts when this is closed */

bool mps_in_use(void)
{
    return cli_getenv(PIPE_VARIABLE) || access("/tmp/nvidia-mps/control", F_OK) == 0;
}

/* The daemon must not hold our output open, nor inherit the supervisor's blocked signals. Returns 0 or an errno. */
static int spawn_control(char *flag, int input, pid_t *child)
{
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
    int error = posix_spawnp(child, CONTROL, &files, &attributes, (char *[]){CONTROL, flag, NULL}, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    return error;
}

/* Returns NULL, or what went wrong. */
static const char *run_control(char *flag, const char *command)
{
    int input[2], status = 0;
    if (pipe2(input, O_CLOEXEC) != 0 || write(input[1], command, strlen(command)) < 0)
        return "no pipe could be made";
    close(input[1]);
    pid_t child;
    const int error = spawn_control(flag, input[0], &child);
    close(input[0]);
    for (double end = cli_now() + CONTROL_SECONDS; !error && waitpid(child, &status, WNOHANG) == 0; usleep(5000)) {
        if (cli_now() > end) {
            kill(child, SIGKILL);
            return "it does not answer";
        }
    }
    return error ? strerror(error) : status ? "it failed" : NULL;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position)
{
    (void)status, (void)kind, (void)position;
    remove(path);
    return 0;
}

static _Noreturn void supervise(const char *folder, int parent)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
    setsid();
    cli_setenv(PIPE_VARIABLE, "%s", folder);
    cli_setenv("CUDA_MPS_LOG_DIRECTORY", "%s", folder);

    const char *problem = run_control("-d", "");
    if (problem) {
        cli_warn("cannot start " CONTROL " (%s): processes that share a GPU will take turns on it, which is slow",
                 problem);
    } else {
        char byte = 0;
        if (write(parent, &byte, 1) == 1)
            while (read(parent, &byte, 1) > 0)
                continue;
        problem = run_control(NULL, "quit -t 5\n");
        if (problem)
            cli_die(EXIT_FAILURE, "cannot stop the MPS daemon (%s); try: echo quit | " PIPE_VARIABLE "=%s " CONTROL,
                    problem, folder);
    }
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    _exit(EXIT_SUCCESS);
}

void mps_start(char folder[MPS_FOLDER_BYTES])
{
    /* Not $TMPDIR: the sockets inside need a short path on a local disk. */
    snprintf(folder, MPS_FOLDER_BYTES, "/tmp/tutti-mps-XXXXXX");
    if (!mkdtemp(folder)) {
        cli_warn("cannot make a folder in /tmp for MPS (%m): processes that share a GPU will take turns on it");
        folder[0] = '\0';
        return;
    }
    int ends[2];
    supervisor = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? fork() : -1;
    if (supervisor < 0) {
        cli_warn("cannot start a process for MPS: %m");
        rmdir(folder);
        _exit(EXIT_FAILURE);
    }
    if (supervisor == 0) {
        close(ends[0]);
        supervise(folder, ends[1]);
    }
    close(ends[1]);
    to_supervisor = ends[0];
    char started;
    if (read(to_supervisor, &started, 1) != 1) {
        mps_stop();
        folder[0] = '\0';
    }
}

void mps_join(const char *folder, int gpus)
{
    if (!*folder)
        return;
    cli_setenv(PIPE_VARIABLE, "%s", folder);
    /* The daemon has applied this list already, and its clients see what is left numbered from 0. */
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && isdigit((unsigned char)*visible)) {
        cli_setenv("CUDA_VISIBLE_DEVICES", "0");
        for (int i = 1; i < gpus; i++)
            cli_setenv("CUDA_VISIBLE_DEVICES", "%s,%d", getenv("CUDA_VISIBLE_DEVICES"), i);
    }
}

void mps_stop(void)
{
    if (to_supervisor < 0)
        return;
    shutdown(to_supervisor, SHUT_RDWR);
    close(to_supervisor);
    to_supervisor = -1;
    waitpid(supervisor, NULL, 0);
}
