#include "launch.h"

#include <inttypes.h>
#include <limits.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bootstrap/launchers.h"
#include "cli.h"
#include "mps.h"
#include "text.h"

/* Each rank leads a process group, so that a signal reaches what it has started too. */
struct rank {
    pid_t pid;
    bool running;
    bool group_alive; /* once false, the number may be someone else's */
};

struct job {
    const struct launch *launch;
    struct rank *ranks;
    int started;
    int status; /* of the first failure */
    int spared; /* that of the first failure which stopped nobody */
    bool any_success;
    double kill_at; /* set by the first failure */
};

int launch_inherited_size(void)
{
    const struct launcher *launcher = launcher_find();
    if (!launcher)
        return 0;
    /* Where the size is missing or bad, tutti_comm_create_from_env() says so. */
    long size = launcher->size ? strtol(launcher_variable(launcher->size), NULL, 10) : 1;
    return size > 0 && size <= INT_MAX ? (int)size : 1;
}

/* Returns the socket, or -1. While it is open the kernel gives the port to nobody, but a rank can listen there. */
static int reserve_port(int *port)
{
    struct sockaddr_in address = {AF_INET, htons((uint16_t)*port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    if (bind(fd, (struct sockaddr *)&address, sizeof address) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) != 0) {
        close(fd);
        return -1;
    }
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    *port = ntohs(address.sin_port);
    return fd;
}

/* Sets MASTER_PORT. Across hosts, rank 0 listens 1000 above it: returns that reservation. */
static int choose_port(void)
{
    for (int tries = 0; tries < 100; tries++) {
        int port = 0, fd = reserve_port(&port), above = port + 1000;
        if (fd < 0)
            break;
        close(fd);
        cli_setenv("MASTER_PORT", "%d", port);
        fd = above <= UINT16_MAX ? reserve_port(&above) : -1;
        if (fd >= 0)
            return fd;
    }
    cli_die(EXIT_FAILURE, "cannot find a free port on 127.0.0.1: %m");
}

/* The first hosts take the ranks that are left over. */
static int first_rank_of(const struct launch *launch, int host)
{
    int over = launch->processes % MAX(1, launch->hosts);
    return host * (launch->processes / MAX(1, launch->hosts)) + MIN(host, over);
}

int launch_host_of(const struct launch *launch, int rank)
{
    int host = 0;
    while (first_rank_of(launch, host + 1) <= rank)
        host++;
    return host;
}

static void set_rank_variables(const struct launch *launch, int rank)
{
    int host = launch_host_of(launch, rank);
    cli_setenv("RANK", "%d", rank);
    cli_setenv("ROLE_RANK", "%d", rank);
    cli_setenv("LOCAL_RANK", "%d", rank - first_rank_of(launch, host));
    cli_setenv("LOCAL_WORLD_SIZE", "%d", first_rank_of(launch, host + 1) - first_rank_of(launch, host));
    cli_setenv("GROUP_RANK", "%d", host);
    if (launch->hosts > 1)
        cli_setenv("NCCL_HOSTID", "host%d", host);
}

static void set_job_variables(int processes, int hosts)
{
    uint64_t token[2];
    if (getrandom(token, sizeof token, 0) != sizeof token)
        cli_die(EXIT_FAILURE, "cannot get random bytes: %m");
    cli_setenv("TUTTI_JOB", "%016" PRIx64 "%016" PRIx64, token[0], token[1]);
    cli_setenv("MASTER_ADDR", "127.0.0.1");
    cli_setenv("WORLD_SIZE", "%d", processes);
    cli_setenv("ROLE_WORLD_SIZE", "%d", processes);
    cli_setenv("ROLE_NAME", "default");
    cli_setenv("GROUP_WORLD_SIZE", "%d", hosts);
    cli_setenv("TORCHELASTIC_RUN_ID", "none");
    cli_setenv("TORCHELASTIC_RESTART_COUNT", "0");
    cli_setenv("TORCHELASTIC_MAX_RESTARTS", "0");
    /* We serve no store, so PyTorch's rank 0 must. */
    cli_setenv("TORCHELASTIC_USE_AGENT_STORE", "False");
    if (processes > 1)
        setenv("OMP_NUM_THREADS", "1", 0);
    if (hosts > 1)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

static _Noreturn void become_rank(const struct launch *launch, int rank, pid_t parent, const sigset_t *mask)
{
    /* Only a session of its own lets a background group read the terminal. But Linux may schedule each session
     * apart, which would change the timings of ranks that yield to each other. */
    if (launch->foreign)
        setsid();
    else
        setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    set_rank_variables(launch, rank);
    sigprocmask(SIG_SETMASK, mask, NULL);
    exit(launch->body());
}

static void signal_ranks(const struct job *job, int number)
{
    for (int i = 0; i < job->started; i++) {
        const struct rank *rank = &job->ranks[i];
        /* A rank that was forked a moment ago has no group yet. */
        if (rank->group_alive && kill(-rank->pid, number) != 0 && rank->running)
            kill(rank->pid, number);
    }
}

static void stop_job(struct job *job, int status)
{
    job->status = status;
    job->kill_at = cli_now() + job->launch->grace;
    signal_ranks(job, SIGTERM);
}

static void note_exit(struct job *job, pid_t pid, int status)
{
    for (int i = 0; i < job->started; i++) {
        if (job->ranks[i].pid != pid || !job->ranks[i].running)
            continue;
        job->ranks[i].running = false;
        job->any_success |= status == 0;
        if (status == 0 || job->status != 0)
            return;
        if (WIFSIGNALED(status))
            cli_warn("rank %d was ended by signal %d (%s)", i, WTERMSIG(status), strsignal(WTERMSIG(status)));
        else if (job->launch->foreign)
            cli_warn("rank %d exited with status %d", i, WEXITSTATUS(status));
        int code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        if (!job->launch->keep_going)
            stop_job(job, code);
        else if (!job->spared)
            job->spared = code;
    }
}

/* Takes `first` first: the others may have failed only because of it. */
static void reap(struct job *job, pid_t first)
{
    int status;
    if (first > 0 && waitpid(first, &status, WNOHANG) == first)
        note_exit(job, first, status);
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        note_exit(job, pid, status);
    for (int i = 0; i < job->started; i++) {
        struct rank *rank = &job->ranks[i];
        siginfo_t unused;
        if (!rank->running && rank->group_alive)
            rank->group_alive = waitid(P_PGID, (id_t)rank->pid, &unused, WEXITED | WNOHANG | WNOWAIT) == 0;
    }
}

/* A job that succeeds may leave processes in the background; one that fails may not. */
static bool is_over(const struct job *job)
{
    for (int i = 0; i < job->started; i++)
        if (job->status ? job->ranks[i].group_alive : job->ranks[i].running)
            return false;
    return true;
}

static void supervise(struct job *job, const sigset_t *signals)
{
    while (!is_over(job)) {
        siginfo_t info;
        int number = sigtimedwait(signals, &info, job->status ? &(struct timespec){.tv_nsec = 50000000} : NULL);
        if (number == SIGTSTP) {
            signal_ranks(job, SIGSTOP);
            raise(SIGSTOP);
        } else if (number > 0 && number != SIGCHLD) {
            signal_ranks(job, number);
        }
        reap(job, number == SIGCHLD ? info.si_pid : 0);
        if (job->status && cli_now() >= job->kill_at)
            signal_ranks(job, SIGKILL);
    }
}

int launch_run(const struct launch *launch)
{
    if (launch->hosts > launch->processes)
        cli_die(EXIT_USAGE, "--hosts is %d, but there are only %d processes", launch->hosts, launch->processes);
    set_job_variables(launch->processes, MAX(1, launch->hosts));
    int reservation = choose_port();
    if (launch->shared_gpus && !mps_in_use()) {
        char folder[MPS_FOLDER_BYTES];
        mps_start(folder);
        mps_join(folder, launch->shared_gpus);
    }

    static const int watched[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT};
    sigset_t signals, before;
    sigemptyset(&signals);
    for (int i = 0; i < LENGTH(watched); i++)
        sigaddset(&signals, watched[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &before);
    /* What a rank leaves behind becomes our child, so we can tell when its group is empty. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    struct rank ranks[LAUNCH_MAX_PROCESSES];
    struct job job = {.launch = launch, .ranks = ranks};
    pid_t self = getpid();
    while (job.started < launch->processes && job.status == 0) {
        pid_t pid = fork();
        if (pid == 0) {
            close(reservation);
            become_rank(launch, job.started, self, &before);
        }
        if (pid > 0) {
            ranks[job.started++] = (struct rank){.pid = pid, .running = true, .group_alive = true};
        } else {
            cli_warn("cannot start rank %d: %m", job.started);
            stop_job(&job, EXIT_FAILURE);
        }
    }
    supervise(&job, &signals);
    mps_stop();
    close(reservation);
    return job.status || job.any_success ? job.status : job.spared;
}

json_object *launch_self(const char *command, const char *setting, int log, bool *passed)
{
    char self[PATH_MAX], *arguments[32] = {NULL};
    const int out = memfd_create("results", MFD_CLOEXEC);
    const pid_t child = out >= 0 && realpath("/proc/self/exe", self) ? fork() : -1;
    if (child == 0) {
        struct string copy = sprint("%s", command);
        char *rest = copy.text;
        for (int i = 0; i < LENGTH(arguments) - 1 && rest; i++)
            arguments[i] = strsep(&rest, " ");
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        if (dup2(out, STDOUT_FILENO) >= 0 && dup2(log, STDERR_FILENO) >= 0 && (!setting || !putenv((char *)setting)))
            execv(self, arguments);
    }
    int status = 0;
    if (child <= 0 || waitpid(child, &status, 0) < 0 || lseek(out, 0, SEEK_SET) < 0)
        cli_die(EXIT_FAILURE, "cannot run `%s`: %m", command);
    json_object *results = json_object_from_fd(out);
    close(out);
    *passed = status == 0 && results;
    return results;
}
