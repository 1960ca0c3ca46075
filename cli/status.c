/* tutti status: asks this user's processes what their ranks are doing (health/status_format.h). */
#include <errno.h>
#include <inttypes.h>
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

enum { JSON_VERSION = 1, MOST_RANKS = 1 << 20 };

static struct {
    int calls, seconds;
    bool json;
} options = {.calls = 3, .seconds = 2};

static const struct flag flags[] = {
    {0, "calls", "N", "show this many of each rank's last calls, up to 8 (3)",
     .integer = {&options.calls, 0, RECORD_CALLS}},
    {0, "timeout", "SECONDS", "wait this long for answers: once for this host, once for the others (2)",
     .integer = {&options.seconds, 1, 3600}},
    {0, "json", NULL, "print JSON in place of the text", .given = &options.json},
    {0},
};

static const char usage[] =
    "Usage: tutti status [FLAG...] [PID...]\n\n"
    "Finds this user's running jobs on this host, or those of the processes that are named. Shows for each\n"
    "rank, on other hosts too, the call that it is in, its last calls, and whom it waits for.\n";

static const char *const state_names[RANK_STATES] = {"silent", "joining", "idle",    "running",    "waiting",
                                                     "failed", "gone",    "stopped", "unreachable"};

/* A process that listens. */
struct process {
    struct sockaddr_un address;
    socklen_t address_bytes;
    int pid;
    const char *trouble; /* NULL once it has answered in full */
};

/* One that awaits its answers. */
struct query {
    size_t process;
    uint64_t communicator; /* as in struct status_request */
    int lacking;           /* of that one's ranks */
};

struct answer {
    struct status_record record;
    size_t process; /* that it came through */
};

struct survey {
    LIST(struct process) processes;
    LIST(struct answer) ranks;
    LIST(struct query) queries;
    LIST(struct pollfd) polls; /* one for each query */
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
    const struct string prefix = sprint(" @" STATUS_SOCKET_PREFIX "%u/", geteuid());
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
        APPEND(survey->processes, process);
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

static void ask(struct survey *survey, struct query query)
{
    struct process *process = &survey->processes.items[query.process];
    const struct status_request status_request = {STATUS_VERSION, query.communicator};
    const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        cli_die(EXIT_FAILURE, "cannot open a socket (see ulimit -n): %m");
    struct ucred peer = {.uid = geteuid()};
    socklen_t bytes = sizeof peer;
    if (connect(fd, (struct sockaddr *)&process->address, process->address_bytes) != 0 ||
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0 || peer.uid != geteuid() ||
        send(fd, &status_request, sizeof status_request, MSG_NOSIGNAL) < 0) {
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
    APPEND(survey->polls, ((struct pollfd){fd, POLLIN, 0}));
    APPEND(survey->queries, query);
}

static bool is_valid(const struct status_record *record)
{
    return record->version == STATUS_VERSION && record->size <= MOST_RANKS && record->rank >= 0 &&
           record->rank < record->size && record->state > RANK_ASKED && record->state < RANK_STATES &&
           (unsigned)record->awaited_count <= RECORD_AWAITED && (unsigned)record->call_count <= RECORD_CALLS;
}

static bool has_answered(const struct survey *survey, const struct status_record *record)
{
    for (size_t i = 0; i < survey->ranks.count; i++)
        if (survey->ranks.items[i].record.communicator == record->communicator &&
            survey->ranks.items[i].record.rank == record->rank)
            return true;
    return false;
}

/* A communicator's number changes once it is made, so a rank that was joining may answer again under the new one. */
static struct answer *as_it_joined(const struct survey *survey, const struct status_record *record)
{
    for (size_t i = 0; i < survey->ranks.count; i++) {
        const struct status_record *earlier = &survey->ranks.items[i].record;
        if (earlier->state == RANK_JOINING && earlier->process == record->process && earlier->rank == record->rank &&
            earlier->size == record->size && strncmp(earlier->host, record->host, sizeof record->host) == 0)
            return &survey->ranks.items[i];
    }
    return NULL;
}

/* False once the query has no more to say. */
static bool receive_answer(struct survey *survey, struct query *query, int fd)
{
    struct process *process = &survey->processes.items[query->process];
    struct answer answer = {.process = query->process};
    const ssize_t bytes = recv(fd, &answer.record, sizeof answer.record, 0);
    if (bytes <= 0) {
        process->trouble = NULL;
        return false;
    }
    if (bytes != sizeof answer.record || !is_valid(&answer.record)) {
        process->trouble = "runs another release of Tutti, whose own `tutti status` can read it";
        return false;
    }
    if (query->communicator && has_answered(survey, &answer.record))
        return true;
    struct answer *place = query->communicator ? as_it_joined(survey, &answer.record) : NULL;
    if (place)
        *place = answer;
    else
        APPEND(survey->ranks, answer);
    return !query->communicator || --query->lacking > 0;
}

static int by_communicator(const void *first, const void *second)
{
    const struct status_record *a = first, *b = second;
    if (a->communicator != b->communicator)
        return a->communicator < b->communicator ? -1 : 1;
    return a->rank - b->rank;
}

static void await_answers(struct survey *survey)
{
    const double end = cli_now() + options.seconds;
    while (survey->queries.count) {
        const double left = end - cli_now();
        if (left > 0 && poll(survey->polls.items, survey->queries.count, (int)(left * 1e3) + 1) < 0)
            continue;
        for (size_t i = survey->queries.count; i-- > 0;) {
            if (left > 0 && (!survey->polls.items[i].revents ||
                             receive_answer(survey, &survey->queries.items[i], survey->polls.items[i].fd)))
                continue;
            close(survey->polls.items[i].fd);
            survey->polls.items[i] = survey->polls.items[--survey->polls.count];
            survey->queries.items[i] = survey->queries.items[--survey->queries.count];
        }
    }
    if (survey->ranks.count)
        qsort(survey->ranks.items, survey->ranks.count, sizeof *survey->ranks.items, by_communicator);
}

/* Past the last rank of that one's communicator. */
static size_t communicator_end(const struct survey *survey, size_t first)
{
    size_t end = first;
    while (end < survey->ranks.count &&
           survey->ranks.items[end].record.communicator == survey->ranks.items[first].record.communicator)
        end++;
    return end;
}

/* Ranks that have yet to meet cannot ask each other. */
static void ask_for_the_rest(struct survey *survey)
{
    for (size_t first = 0; first < survey->ranks.count; first = communicator_end(survey, first)) {
        const struct answer *answer = &survey->ranks.items[first];
        const int lacking = answer->record.size - (int)(communicator_end(survey, first) - first);
        if (lacking > 0 && answer->record.state != RANK_JOINING)
            ask(survey, (struct query){answer->process, answer->record.communicator, lacking});
    }
}

/* ---- Reporting ---- */

#define FIELD_TEXT(field) sprint("%.*s", (int)sizeof(field), field).text

static json_object *describe_rank(const struct status_record *record)
{
    json_object *entry = json_object_new_object();
    json_put_integer(entry, "rank", record->rank);
    json_put_text(entry, "state", state_names[record->state]);
    json_put_text(entry, "summary", FIELD_TEXT(record->summary));
    json_put_text(entry, "host", record->process ? FIELD_TEXT(record->host) : NULL);
    json_put(entry, "pid", record->process ? json_object_new_int(record->process) : NULL);
    json_put_text(entry, "call", *record->call ? FIELD_TEXT(record->call) : NULL);
    json_object *awaited = json_put_list(entry, "waits_for");
    for (int i = 0; i < record->awaited_count; i++)
        json_append(awaited, json_object_new_int(record->awaited[i]));
    json_put_number(entry, "waited_seconds", (double)record->waited / 1e9);
    json_object *calls = json_put_list(entry, "last_calls");
    for (int i = 0; i < record->call_count; i++)
        json_append(calls, json_text(FIELD_TEXT(record->calls[i])));
    return entry;
}

static json_object *describe_communicator(const struct answer *first, const struct answer *end)
{
    const struct status_record *any = &first->record;
    json_object *entry = json_object_new_object(), *ranks = json_object_new_array();
    struct string name = {""};
    for (int rank = 0; rank < any->size || first < end; rank++) {
        struct status_record silent = {.rank = rank, .summary = "does not answer"};
        if (any->state == RANK_JOINING)
            strcpy(silent.summary, "has not begun to join on this host");
        if (first == end || first->record.rank != rank)
            json_append(ranks, describe_rank(&silent));
        for (; first < end && first->record.rank == rank; first++) {
            json_append(ranks, describe_rank(&first->record));
            name = *name.text ? name : sprint("%s", FIELD_TEXT(first->record.name));
        }
    }
    json_put_text(entry, "id", sprint("%016" PRIx64, any->communicator).text);
    json_put_text(entry, "name", *name.text ? name.text : NULL);
    json_put_integer(entry, "size", any->size);
    json_put(entry, "ranks", ranks);
    return entry;
}

static json_object *describe(const struct survey *survey)
{
    json_object *report = json_object_new_object();
    json_put_integer(report, "version", JSON_VERSION);
    json_object *list = json_put_list(report, "communicators");
    for (size_t first = 0; first < survey->ranks.count; first = communicator_end(survey, first))
        json_append(list, describe_communicator(&survey->ranks.items[first],
                                                &survey->ranks.items[communicator_end(survey, first)]));
    list = json_put_list(report, "silent");
    for (size_t i = 0; i < survey->processes.count; i++) {
        const struct process *process = &survey->processes.items[i];
        if (!process->trouble)
            continue;
        json_object *entry = json_append_object(list);
        json_put_integer(entry, "pid", process->pid);
        json_put_text(entry, "summary", is_stopped(process->pid) ? "is stopped" : process->trouble);
    }
    return report;
}

static void print_rank(json_object *rank)
{
    printf("  rank %s", json_text_in(rank, "rank"));
    if (*json_text_in(rank, "pid"))
        printf(" (%s, process %s)", json_text_in(rank, "host"), json_text_in(rank, "pid"));
    printf(" %s\n", json_text_in(rank, "summary"));
    for (size_t i = 0; i < json_length_in(rank, "last_calls") && i < (size_t)options.calls; i++)
        printf("      %-6s %s\n", i ? "" : "last:", json_object_get_string(json_item_in(rank, "last_calls", i)));
}

static void print_report(json_object *report)
{
    const bool has_communicators = json_length_in(report, "communicators");
    json_object *item;
    for (size_t i = 0; (item = json_item_in(report, "communicators", i)); i++) {
        const char *name = json_text_in(item, "name");
        printf("%sCommunicator %s%s%s: size %s\n", i ? "\n" : "", json_text_in(item, "id"), *name ? " " : "", name,
               json_text_in(item, "size"));
        for (size_t rank = 0; rank < json_length_in(item, "ranks"); rank++)
            print_rank(json_item_in(item, "ranks", rank));
    }
    for (size_t i = 0; (item = json_item_in(report, "silent", i)); i++)
        printf("%sProcess %s %s\n", i || !has_communicators ? "" : "\n", json_text_in(item, "pid"),
               json_text_in(item, "summary"));
    if (!has_communicators && !json_length_in(report, "silent"))
        puts("No process of this user has a communicator here. A job in a container is seen only from inside it.");
}

int status_main(int argc, char **argv)
{
    struct survey survey = {0};
    flags_parse(usage, flags, FLAGS_ANYWHERE, argc, argv);
    for (char **name = argv + optind; *name; name++)
        if (!**name || (*name)[strspn(*name, "0123456789")])
            cli_die(EXIT_USAGE, "a process is named by its number, not '%s'", *name);
    find_processes(&survey, argv + optind);
    if (optind < argc && !survey.processes.count)
        cli_die(EXIT_FAILURE, "no process that is named is this user's and has a communicator");
    for (size_t i = 0; i < survey.processes.count; i++)
        ask(&survey, (struct query){.process = i});
    await_answers(&survey);
    ask_for_the_rest(&survey);
    await_answers(&survey);

    json_object *report = describe(&survey);
    if (options.json)
        puts(json_format(report));
    else
        print_report(report);
    json_object_put(report);
    free(survey.processes.items);
    free(survey.ranks.items);
    free(survey.queries.items);
    free(survey.polls.items);
    return EXIT_SUCCESS;
}
