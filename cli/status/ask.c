/* Finds this user's processes on this host, and carries a survey's messages to them (health/status_format.h). */
#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stddef.h>
#include <string.h>

#include "status/status.h"

/* Shares of the time limit: what is spent on answers, and a silence after which the next wave goes out regardless. */
#define ASKING_SHARE 0.85
#define QUIET_SHARE 0.15

/* ---- Finding ---- */

static bool is_named(int pid, char **names)
{
    bool named = !*names;
    for (; *names; names++)
        named |= strtol(*names, NULL, 10) == pid;
    return named;
}

/* A line ends in the name, with @ for an abstract one. Its flags are 00010000 if it listens. */
static void find_processes(struct inquiry *inquiry, char **names)
{
    FILE *table = fopen("/proc/net/unix", "re");
    if (!table)
        cli_die(EXIT_FAILURE, "cannot read /proc/net/unix: %m");
    const struct string prefix = sprint(" @" STATUS_SOCKET_PREFIX "%u/", geteuid());
    for (char line[512]; fgets(line, sizeof line, table);) {
        const char *name = strstr(line, prefix.text);
        if (!name || !strstr(line, " 00010000 "))
            continue;
        struct process process = {.address.sun_family = AF_UNIX,
                                  .pid = (int)strtol(name + strlen(prefix.text), NULL, 10),
                                  .connection = -1,
                                  .trouble = "does not answer"};
        const size_t length = strcspn(name + 2, "\n");
        if (length >= sizeof process.address.sun_path || !is_named(process.pid, names))
            continue;
        memcpy(process.address.sun_path + 1, name + 2, length);
        process.address_bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
        APPEND(inquiry->processes, process);
    }
    fclose(table);
}

static bool is_stopped(int pid)
{
    const struct string facts = file_text(sprint("/proc/%d/stat", pid).text);
    const char *state = strrchr(facts.text, ')');
    return state && (strncmp(state, ") T", 3) == 0 || strncmp(state, ") t", 3) == 0);
}

/* ---- Asking. Nothing blocks, since any process may be stopped. ---- */

static void hang_up(struct process *process, const char *trouble)
{
    close(process->connection);
    process->connection = -1;
    process->trouble = trouble;
}

static void call_up(struct process *process)
{
    process->connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (process->connection < 0)
        cli_die(EXIT_FAILURE, "cannot open a socket (see ulimit -n): %m");
    struct ucred peer = {.uid = geteuid()};
    socklen_t bytes = sizeof peer;
    if (connect(process->connection, (struct sockaddr *)&process->address, process->address_bytes) != 0 ||
        getsockopt(process->connection, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0 || peer.uid != geteuid()) {
        /* It has ended since it was found, or it is not ours. */
        hang_up(process, peer.uid != geteuid() || errno != EAGAIN ? NULL : process->trouble);
        return;
    }
    process->pid = peer.pid ? peer.pid : process->pid; /* as this namespace numbers it */
    if (is_stopped(process->pid))
        hang_up(process, "is stopped");
}

/* Returns the process that has no room for the next question, or NULL. */
static const struct process *send_questions(struct inquiry *inquiry)
{
    struct status_survey *survey = &inquiry->survey;
    for (; survey->sent < survey->question_count; survey->sent++) {
        const struct process *process = &inquiry->processes.items[survey->questions[survey->sent].origin];
        const struct status_message question = survey_message(survey, survey->sent);
        if (process->connection >= 0 && send(process->connection, &question, sizeof question, MSG_NOSIGNAL) < 0 &&
            errno == EAGAIN)
            return process;
    }
    return NULL;
}

static void receive_answers(struct status_survey *survey, struct process *process)
{
    struct status_message message;
    for (ssize_t bytes; (bytes = recv(process->connection, &message, sizeof message, 0)) >= 0 || errno != EAGAIN;) {
        if (bytes != sizeof message || !survey_take(survey, &message)) {
            hang_up(process, bytes <= 0 ? NULL : "runs another release of Tutti, whose own `tutti status` can read it");
            return;
        }
        process->trouble = message.kind == STATUS_LAST_ANSWER ? NULL : process->trouble;
    }
}

static bool expects_answers(const struct inquiry *inquiry)
{
    const struct status_survey *survey = &inquiry->survey;
    for (size_t i = survey->question_count; i-- > 0;)
        if (!survey->questions[i].is_answered && inquiry->processes.items[survey->questions[i].origin].connection >= 0)
            return true;
    return false;
}

/* Until all have come, none has for `quiet` seconds, or it is `end`. */
static void await_answers(struct inquiry *inquiry, double quiet, double end)
{
    struct process *processes = inquiry->processes.items;
    struct pollfd *polls = cli_alloc(inquiry->processes.count + 1, sizeof *polls);
    while (expects_answers(inquiry)) {
        const struct process *full = send_questions(inquiry);
        for (size_t i = 0; i < inquiry->processes.count; i++)
            polls[i] = (struct pollfd){processes[i].connection, POLLIN | (&processes[i] == full ? POLLOUT : 0), 0};
        const double left = fmin(end - cli_now(), quiet);
        if (left <= 0 || poll(polls, inquiry->processes.count, (int)(left * 1e3) + 1) == 0)
            break;
        for (size_t i = 0; i < inquiry->processes.count; i++)
            if (polls[i].revents)
                receive_answers(&inquiry->survey, &processes[i]);
    }
    free(polls);
}

struct inquiry inquiry_run(char **names, double seconds)
{
    const double end = cli_now() + ASKING_SHARE * seconds;
    struct inquiry inquiry = {0};
    find_processes(&inquiry, names);
    if (*names && !inquiry.processes.count)
        cli_die(EXIT_FAILURE, "no process that is named is this user's and has a communicator");
    for (size_t i = 0; i < inquiry.processes.count; i++) {
        call_up(&inquiry.processes.items[i]);
        survey_ask_process(&inquiry.survey, i);
    }
    for (bool asks_on = true; asks_on || (expects_answers(&inquiry) && cli_now() < end);) {
        await_answers(&inquiry, QUIET_SHARE * seconds, end);
        asks_on = survey_next_wave(&inquiry.survey, false, SIZE_MAX);
    }
    if (inquiry.survey.lacks_memory)
        cli_die(EXIT_FAILURE, "there is no memory for the answers");
    for (struct process *process = inquiry.processes.items; process < inquiry.processes.items + inquiry.processes.count;
         process++)
        if (process->connection >= 0)
            hang_up(process, process->trouble && is_stopped(process->pid) ? "is stopped" : process->trouble);
    return inquiry;
}

void inquiry_free(struct inquiry *inquiry)
{
    survey_clear(&inquiry->survey);
    free(inquiry->processes.items);
}
