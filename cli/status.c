/* tutti status: asks this user's processes what their ranks are doing (health/status_format.h). */
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "health/status_format.h"
#include "json.h"
#include "text.h"

enum { JSON_VERSION = 1, MOST_RANKS = 1 << 20, JSON = FLAG_LONG_ONLY, CALLS, TIMEOUT };

static const struct flag flags[] = {
    {CALLS, "calls", "N", "show this many of each rank's last calls, up to 8 (3)"},
    {TIMEOUT, "timeout", "SECONDS", "wait this long for answers: once for this host, once for the others (2)"},
    {JSON, "json", NULL, "print JSON in place of the text"},
};

static const struct syntax syntax = {
    "Usage: tutti status [FLAG...] [PID...]\n\n"
    "Finds this user's running jobs on this host, or those of the processes that are named. Shows for each\n"
    "rank, on other hosts too, the call that it is in, its last calls, and whom it waits for.\n",
    flags,
    LENGTH(flags),
    false,
};

static const char *const state_names[RANK_STATES] = {"silent", "joining", "idle",    "running",    "waiting",
                                                     "failed", "gone",    "stopped", "unreachable"};

/* A process that listens. */
struct process {
    struct sockaddr_un address;
    socklen_t address_bytes;
    int pid;
    const char *trouble; /* NULL once it has answered in full */
};

/* One question that awaits its answers. */
struct line {
    size_t process;
    uint64_t communicator; /* as in struct inquiry */
    int lacking;           /* of that one's ranks */
};

struct heard {
    struct rank_record record;
    size_t process; /* that it came through */
};

struct survey {
    int seconds;
    struct process *processes;
    size_t process_count, process_capacity;
    struct heard *ranks;
    size_t rank_count, rank_capacity;
    struct line *lines;
    struct pollfd *polls; /* one for each line */
    size_t line_count, line_capacity, poll_capacity;
};

/* ---- Finding ---- */

static bool is_named(int pid, char **names)
{
    bool named = !*names;
    for (; *names; names++)
        named |= strtol(*names, NULL, 10) == pid;
    return named;
}

/* A line ends in the name, with @ for an abstract one. Its flags are 00010000 if it listens. */
static void find_processes(struct survey *survey, char **names)
{
    FILE *table = fopen("/proc/net/unix", "re");
    if (!table)
        cli_die(EXIT_FAILURE, "cannot read /proc/net/unix: %m");
    const struct words prefix = words(" @" INQUIRY_PREFIX "%u/", geteuid());
    for (char line[512]; fgets(line, sizeof line, table);) {
        const char *name = strstr(line, prefix.text);
        if (!name || !strstr(line, " 00010000 "))
            continue;
        struct process process = {.address.sun_family = AF_UNIX,
                                  .pid = (int)strtol(name + strlen(prefix.text), NULL, 10),
                                  .trouble = "does not answer"};
        const size_t length = strcspn(name + 2, "\n");
        if (length >= sizeof process.address.sun_path || !is_named(process.pid, names))
            continue;
        memcpy(process.address.sun_path + 1, name + 2, length);
        process.address_bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
        survey->processes =
            cli_grow(survey->processes, survey->process_count, &survey->process_capacity, sizeof process);
        survey->processes[survey->process_count++] = process;
    }
    fclose(table);
}

static bool is_stopped(int pid)
{
    char line[512] = "";
    FILE *file = fopen(words("/proc/%d/stat", pid).text, "re");
    const char *state = file && fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    if (file)
        fclose(file);
    return state && (strncmp(state, ") T", 3) == 0 || strncmp(state, ") t", 3) == 0);
}

/* ---- Asking. Nothing blocks, since any process may be stopped. ---- */

static void ask(struct survey *survey, struct line line)
{
    struct process *process = &survey->processes[line.process];
    const struct inquiry inquiry = {INQUIRY_VERSION, line.communicator};
    const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        cli_die(EXIT_FAILURE, "cannot open a socket (see ulimit -n): %m");
    struct ucred peer = {.uid = geteuid()};
    socklen_t bytes = sizeof peer;
    if (connect(fd, (struct sockaddr *)&process->address, process->address_bytes) != 0 ||
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0 || peer.uid != geteuid() ||
        send(fd, &inquiry, sizeof inquiry, MSG_NOSIGNAL) < 0) {
        /* It has ended since it was found, or it is not ours. */
        process->trouble = peer.uid != geteuid() || errno != EAGAIN ? NULL : process->trouble;
        close(fd);
        return;
    }
    process->pid = peer.pid ? peer.pid : process->pid; /* as this namespace numbers it */
    if (is_stopped(process->pid)) {
        process->trouble = "is stopped";
        close(fd);
        return;
    }
    survey->lines = cli_grow(survey->lines, survey->line_count, &survey->line_capacity, sizeof line);
    survey->polls = cli_grow(survey->polls, survey->line_count, &survey->poll_capacity, sizeof *survey->polls);
    survey->polls[survey->line_count] = (struct pollfd){fd, POLLIN, 0};
    survey->lines[survey->line_count++] = line;
}

static bool is_sound(const struct rank_record *record)
{
    return record->version == INQUIRY_VERSION && record->size <= MOST_RANKS && record->rank >= 0 &&
           record->rank < record->size && record->state > RANK_ASKED && record->state < RANK_STATES &&
           (unsigned)record->awaited_count <= RECORD_AWAITED && (unsigned)record->call_count <= RECORD_CALLS;
}

static bool was_heard(const struct survey *survey, const struct rank_record *record)
{
    for (size_t i = 0; i < survey->rank_count; i++)
        if (survey->ranks[i].record.communicator == record->communicator &&
            survey->ranks[i].record.rank == record->rank)
            return true;
    return false;
}

/* A communicator's number changes once it is made, so a rank that was joining may answer again under the new one. */
static struct heard *as_it_joined(const struct survey *survey, const struct rank_record *record)
{
    for (size_t i = 0; i < survey->rank_count; i++) {
        const struct rank_record *earlier = &survey->ranks[i].record;
        if (earlier->state == RANK_JOINING && earlier->process == record->process && earlier->rank == record->rank &&
            earlier->size == record->size && strncmp(earlier->host, record->host, sizeof record->host) == 0)
            return &survey->ranks[i];
    }
    return NULL;
}

/* False once the line has no more to say. */
static bool listen_to(struct survey *survey, struct line *line, int fd)
{
    struct process *process = &survey->processes[line->process];
    struct heard heard = {.process = line->process};
    const ssize_t bytes = recv(fd, &heard.record, sizeof heard.record, 0);
    if (bytes <= 0) {
        process->trouble = NULL;
        return false;
    }
    if (bytes != sizeof heard.record || !is_sound(&heard.record)) {
        process->trouble = "runs another release of Tutti, whose own `tutti status` can read it";
        return false;
    }
    if (line->communicator && was_heard(survey, &heard.record))
        return true;
    struct heard *place = line->communicator ? as_it_joined(survey, &heard.record) : NULL;
    if (!place) {
        survey->ranks = cli_grow(survey->ranks, survey->rank_count, &survey->rank_capacity, sizeof heard);
        place = &survey->ranks[survey->rank_count++];
    }
    *place = heard;
    return !line->communicator || --line->lacking > 0;
}

static int by_communicator(const void *first, const void *second)
{
    const struct rank_record *a = first, *b = second;
    if (a->communicator != b->communicator)
        return a->communicator < b->communicator ? -1 : 1;
    return a->rank - b->rank;
}

static void await_answers(struct survey *survey)
{
    const double end = cli_now() + survey->seconds;
    while (survey->line_count) {
        const double left = end - cli_now();
        if (left > 0 && poll(survey->polls, survey->line_count, (int)(left * 1e3) + 1) < 0)
            continue;
        for (size_t i = survey->line_count; i-- > 0;) {
            if (left > 0 && (!survey->polls[i].revents || listen_to(survey, &survey->lines[i], survey->polls[i].fd)))
                continue;
            close(survey->polls[i].fd);
            survey->polls[i] = survey->polls[--survey->line_count];
            survey->lines[i] = survey->lines[survey->line_count];
        }
    }
    if (survey->rank_count)
        qsort(survey->ranks, survey->rank_count, sizeof *survey->ranks, by_communicator);
}

/* Past the last rank of that one's communicator. */
static size_t communicator_end(const struct survey *survey, size_t first)
{
    size_t end = first;
    while (end < survey->rank_count &&
           survey->ranks[end].record.communicator == survey->ranks[first].record.communicator)
        end++;
    return end;
}

/* Ranks that have yet to meet cannot ask each other. */
static void ask_for_the_rest(struct survey *survey)
{
    for (size_t first = 0; first < survey->rank_count; first = communicator_end(survey, first)) {
        const struct heard *heard = &survey->ranks[first];
        const int lacking = heard->record.size - (int)(communicator_end(survey, first) - first);
        if (lacking > 0 && heard->record.state != RANK_JOINING)
            ask(survey, (struct line){heard->process, heard->record.communicator, lacking});
    }
}

/* ---- Telling ---- */

#define FIELD_TEXT(field) words("%.*s", (int)sizeof(field), field).text

static json_object *describe_rank(const struct rank_record *record)
{
    json_object *entry = json_object_new_object();
    json_put_integer(entry, "rank", record->rank);
    json_put_text(entry, "state", state_names[record->state]);
    json_put_text(entry, "summary", FIELD_TEXT(record->summary));
    json_put_text(entry, "host", record->process ? FIELD_TEXT(record->host) : NULL);
    json_put(entry, "pid", record->process ? json_object_new_int(record->process) : NULL);
    json_put_text(entry, "call", *record->call ? FIELD_TEXT(record->call) : NULL);
    json_object *awaited = json_put(entry, "waits_for", json_object_new_array());
    for (int i = 0; i < record->awaited_count; i++)
        json_append(awaited, json_object_new_int(record->awaited[i]));
    json_put_number(entry, "waited_seconds", (double)record->waited / 1e9);
    json_object *calls = json_put(entry, "last_calls", json_object_new_array());
    for (int i = 0; i < record->call_count; i++)
        json_append(calls, json_text(FIELD_TEXT(record->calls[i])));
    return entry;
}

static json_object *describe_communicator(const struct heard *first, const struct heard *end)
{
    const struct rank_record *any = &first->record;
    json_object *entry = json_object_new_object(), *ranks = json_object_new_array();
    struct words name = {""};
    for (int rank = 0; rank < any->size || first < end; rank++) {
        struct rank_record silent = {.rank = rank, .summary = "does not answer"};
        if (any->state == RANK_JOINING)
            strcpy(silent.summary, "has not begun to join on this host");
        if (first == end || first->record.rank != rank)
            json_append(ranks, describe_rank(&silent));
        for (; first < end && first->record.rank == rank; first++) {
            json_append(ranks, describe_rank(&first->record));
            name = *name.text ? name : words("%s", FIELD_TEXT(first->record.name));
        }
    }
    json_put_text(entry, "id", words("%016" PRIx64, any->communicator).text);
    json_put_text(entry, "name", *name.text ? name.text : NULL);
    json_put_integer(entry, "size", any->size);
    json_put(entry, "ranks", ranks);
    return entry;
}

static json_object *describe(const struct survey *survey)
{
    json_object *report = json_object_new_object();
    json_put_integer(report, "version", JSON_VERSION);
    json_object *list = json_put(report, "communicators", json_object_new_array());
    for (size_t first = 0; first < survey->rank_count; first = communicator_end(survey, first))
        json_append(list,
                    describe_communicator(&survey->ranks[first], &survey->ranks[communicator_end(survey, first)]));
    list = json_put(report, "silent", json_object_new_array());
    for (size_t i = 0; i < survey->process_count; i++) {
        const struct process *process = &survey->processes[i];
        if (!process->trouble)
            continue;
        json_object *entry = json_append(list, json_object_new_object());
        json_put_integer(entry, "pid", process->pid);
        json_put_text(entry, "summary", is_stopped(process->pid) ? "is stopped" : process->trouble);
    }
    return report;
}

static void print_rank(json_object *rank, int most_calls)
{
    printf("  rank %s", json_text_in(rank, "rank"));
    if (*json_text_in(rank, "pid"))
        printf(" (%s, process %s)", json_text_in(rank, "host"), json_text_in(rank, "pid"));
    printf(" %s\n", json_text_in(rank, "summary"));
    json_object *calls = json_object_object_get(rank, "last_calls");
    for (size_t i = 0; i < json_object_array_length(calls) && i < (size_t)most_calls; i++)
        printf("      %-6s %s\n", i ? "" : "last:", json_object_get_string(json_object_array_get_idx(calls, i)));
}

static void print_report(json_object *report, int most_calls)
{
    json_object *communicators = json_object_object_get(report, "communicators");
    json_object *silent = json_object_object_get(report, "silent");
    for (size_t i = 0; i < json_object_array_length(communicators); i++) {
        json_object *communicator = json_object_array_get_idx(communicators, i);
        json_object *ranks = json_object_object_get(communicator, "ranks");
        const char *name = json_text_in(communicator, "name");
        printf("%sCommunicator %s%s%s: size %s\n", i ? "\n" : "", json_text_in(communicator, "id"), *name ? " " : "",
               name, json_text_in(communicator, "size"));
        for (size_t rank = 0; rank < json_object_array_length(ranks); rank++)
            print_rank(json_object_array_get_idx(ranks, rank), most_calls);
    }
    for (size_t i = 0; i < json_object_array_length(silent); i++) {
        json_object *process = json_object_array_get_idx(silent, i);
        printf("%sProcess %s %s\n", i || !json_object_array_length(communicators) ? "" : "\n",
               json_text_in(process, "pid"), json_text_in(process, "summary"));
    }
    if (!json_object_array_length(communicators) && !json_object_array_length(silent))
        puts("No process of this user has a communicator here. A job in a container is seen only from inside it.");
}

int status_main(int argc, char **argv)
{
    struct survey survey = {.seconds = 2};
    int most_calls = 3;
    bool json = false;
    for (const struct flag *flag; (flag = flags_next(&syntax, argc, argv));) {
        most_calls = flag->key == CALLS ? flag_integer(flag, 0, RECORD_CALLS) : most_calls;
        survey.seconds = flag->key == TIMEOUT ? flag_integer(flag, 1, 3600) : survey.seconds;
        json |= flag->key == JSON;
    }
    for (char **name = argv + optind; *name; name++)
        if (!**name || (*name)[strspn(*name, "0123456789")])
            cli_die(EXIT_USAGE, "a process is named by its number, not '%s'", *name);
    find_processes(&survey, argv + optind);
    if (optind < argc && !survey.process_count)
        cli_die(EXIT_FAILURE, "no process that is named is this user's and has a communicator");
    for (size_t i = 0; i < survey.process_count; i++)
        ask(&survey, (struct line){.process = i});
    await_answers(&survey);
    ask_for_the_rest(&survey);
    await_answers(&survey);

    json_object *report = describe(&survey);
    if (json)
        puts(json_format(report));
    else
        print_report(report, most_calls);
    json_object_put(report);
    free(survey.processes);
    free(survey.ranks);
    free(survey.lines);
    free(survey.polls);
    cli_flush();
    return EXIT_SUCCESS;
}
