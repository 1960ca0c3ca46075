#include "bootstrap/process.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/global_lock.h"

/* Linux 5.3 has it, under this number on every architecture that we build for. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

/* Reading /proc costs some twenty times as much as asking a pidfd. */
#define READ_PROC_EVERY (500 * MILLISECOND)

enum { STAT_BYTES = 1024 };

struct process {
    struct process *next;
    int users;
    pid_t pid;
    int pidfd; /* or -1 */
    bool ended;
    uint64_t started; /* without a pidfd, this tells a later process with the same pid apart; 0 if unknown */
    uint64_t next_read;
};

static struct process *processes;

/* A child may close what it inherits, so its own communicators must not share these watches. */
static void forget_in_child(void)
{
    for (; processes; processes = processes->next)
        if (processes->pidfd >= 0)
            close(processes->pidfd);
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);

struct process_id process_self(void)
{
    struct stat space;
    return (struct process_id){getpid(), stat("/proc/self/ns/pid", &space) == 0 ? (uint32_t)space.st_ino : 0};
}

/* Field `number` of /proc/PID/stat, counted as in proc(5) from the ')' that ends the second. */
static const char *stat_field(const char *at, int number)
{
    for (int field = 2; field < number && *at; field++) {
        at += strcspn(at, " ");
        at += strspn(at, " ");
    }
    return at;
}

/* Returns where stat_field() counts from, or NULL. */
static const char *read_stat(pid_t pid, char text[STAT_BYTES])
{
    snprintf(text, STAT_BYTES, "/proc/%d/stat", pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t bytes = fd < 0 ? 0 : read(fd, text, STAT_BYTES - 1);
    if (fd >= 0)
        close(fd);
    text[bytes > 0 ? bytes : 0] = '\0';
    return strrchr(text, ')');
}

static bool has_ended_by_proc(struct process *process)
{
    char text[STAT_BYTES];
    const char *fields = read_stat(process->pid, text);
    if (!fields)
        return kill(process->pid, 0) != 0 && errno == ESRCH;
    uint64_t started = strtoull(stat_field(fields, 22), NULL, 10);
    if (!process->started)
        process->started = started;
    /* A process whose first thread has ended shows as a zombie too. */
    char state = *stat_field(fields, 3);
    bool zombie = (state == 'Z' || state == 'X') && strtol(stat_field(fields, 20), NULL, 10) <= 1;
    return zombie || started != process->started;
}

static bool has_ended(struct process *process)
{
    if (process->ended)
        return true;
    if (process->pidfd >= 0) {
        struct pollfd ask = {.fd = process->pidfd, .events = POLLIN};
        process->ended = poll(&ask, 1, 0) > 0 && ask.revents & POLLIN;
    } else if (process->pid != getpid() && clock_now() >= process->next_read) {
        process->next_read = clock_now() + READ_PROC_EVERY;
        process->ended = has_ended_by_proc(process);
    }
    return process->ended;
}

struct process *process_watch(struct process_id self, struct process_id other)
{
    if (!self.space || other.space != self.space || other.pid <= 0)
        return NULL;
    global_lock_take(&lock);
    struct process *process = processes;
    while (process && (process->pid != other.pid || has_ended(process)))
        process = process->next;
    if (!process && (process = malloc(sizeof *process))) {
        const int pidfd = other.pid == self.pid ? -1 : (int)syscall(SYS_pidfd_open, other.pid, 0);
        *process = (struct process){.next = processes, .pid = other.pid, .pidfd = pidfd};
        processes = process;
    }
    if (process)
        process->users++;
    global_lock_drop(&lock);
    return process;
}

bool process_has_ended(struct process *process)
{
    if (!process)
        return false;
    global_lock_take(&lock);
    bool ended = has_ended(process);
    global_lock_drop(&lock);
    return ended;
}

bool process_is_stopped(struct process *process)
{
    char text[STAT_BYTES];
    const char *fields = process && !process_has_ended(process) ? read_stat(process->pid, text) : NULL;
    return fields && (*stat_field(fields, 3) == 'T' || *stat_field(fields, 3) == 't');
}

void process_release(struct process *process)
{
    if (!process)
        return;
    global_lock_take(&lock);
    if (--process->users == 0) {
        struct process **link = &processes;
        while (*link != process)
            link = &(*link)->next;
        *link = process->next;
        if (process->pidfd >= 0)
            close(process->pidfd);
        free(process);
    }
    global_lock_drop(&lock);
}
