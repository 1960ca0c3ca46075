/* The checks of --full: they run `tutti bench` on whatever is present, and attach all that it says to the report. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli.h"
#include "doctor/doctor.h"
#include "machine.h"

#define SEND_IT "Please send us the report of `tutti doctor --full`."

enum { MOST_WORDS = 32, SWEEP_BYTES = 8 << 20, LOG_BYTES = 1 << 16 };

struct outcome {
    struct words command;
    json_object *results; /* NULL if there are none */
    char *log;
    bool passed;
};

static _Noreturn void become_command(struct words command, const char *setting, int out, int log)
{
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(out, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    if (setting)
        putenv((char *)setting);
    char *arguments[MOST_WORDS + 1] = {NULL}, *rest = command.text;
    for (int i = 0; i < MOST_WORDS && rest; i++)
        arguments[i] = strsep(&rest, " ");
    execv("/proc/self/exe", arguments);
    cli_die(EXIT_FAILURE, "cannot run itself again: %m");
}

/* `setting` is as in "NAME=value", or NULL. */
static struct outcome run(struct words command, const char *setting)
{
    const int out = memfd_create("results", MFD_CLOEXEC), log = memfd_create("log", MFD_CLOEXEC);
    const pid_t child = out >= 0 && log >= 0 ? fork() : -1;
    if (child == 0)
        become_command(command, setting, out, log);
    int status = 0;
    struct outcome outcome = {words("%s%s%s", setting ? setting : "", setting ? " " : "", command.text),
                              .log = cli_alloc(LOG_BYTES, 1)};
    if (child < 0 || waitpid(child, &status, 0) < 0 || pread(log, outcome.log, LOG_BYTES - 1, 0) < 0)
        cli_die(EXIT_FAILURE, "cannot run %s: %m", command.text);
    lseek(out, 0, SEEK_SET);
    outcome.results = json_object_from_fd(out);
    outcome.passed = status == 0 && outcome.results;
    close(out);
    close(log);
    return outcome;
}

/* Hands the outcome over to the report. */
static void file_away(struct outcome outcome)
{
    json_object *entry = json_object_new_object();
    json_put_text(entry, "command", outcome.command.text);
    json_put(entry, "passed", json_object_new_boolean(outcome.passed));
    json_object *lines = json_put(entry, "log", json_object_new_array());
    for (char *rest = outcome.log, *line; (line = strsep(&rest, "\n"));)
        if (*line)
            json_append(lines, json_text(line));
    json_put(entry, "results", outcome.results);
    attach(entry);
    free(outcome.log);
}

static struct words first_line(const char *text)
{
    text += strspn(text, "\n");
    return words("%.*s", (int)strcspn(text, "\n"), text);
}

/* Returns whether there are results to speak of. A path that fails its trial only warns, and the next one serves.
 * So does NVLS, which we ask for whether or not there is a switch. */
static bool judge(const struct outcome *outcome)
{
    const char *warning = strstr(outcome->log, "NCCL WARN "), *complaint = strstr(outcome->log, "tutti bench: ");
    if (!outcome->passed)
        found(LEVEL_PROBLEM, SEND_IT, "`%s` failed: %s", outcome->command.text,
              first_line(complaint ? complaint : outcome->log).text);
    else if (warning)
        found(strstr(warning, "asks for NVLS") ? LEVEL_NOTE : LEVEL_WARNING,
              "Look the message up in docs/troubleshooting.md.", "`%s` warns: %s", outcome->command.text,
              first_line(warning + strlen("NCCL WARN ")).text);
    return outcome->passed;
}

static struct outcome bench(const char *arguments, const char *setting)
{
    return run(words("tutti bench %s -T %d --json", arguments, doctor.seconds / 3 + 1), setting);
}

static size_t length_of(json_object *results, const char *list)
{
    json_object *found_list = json_object_object_get(results, list);
    return json_object_is_type(found_list, json_type_array) ? json_object_array_length(found_list) : 0;
}

void check_topology(void)
{
    struct outcome outcome = run(words("tutti topo --json"), NULL);
    if (judge(&outcome))
        found(LEVEL_OK, NULL, "The report has what is connected to what");
    file_away(outcome);
}

void check_sweep(void)
{
    static const struct {
        const char *what, *arguments, *setting;
    } sweeps[] = {
        {"all_reduce of every type and operator", "all_reduce -d all -o all", NULL},
        {"reduce_scatter of every type", "reduce_scatter -d all -o avg", NULL},
        {"reduce", "reduce -r all", NULL},
        {"broadcast", "broadcast -r all", NULL},
        {"all_gather", "all_gather", NULL},
        {"gather", "gather -r 1", NULL},
        {"scatter", "scatter -r 1", NULL},
        {"all_to_all", "alltoall", NULL},
        {"all_to_all_v", "alltoallv", NULL},
        {"send and recv", "sendrecv", NULL},
        {"Odd counts off alignment", "all_reduce -d all --odd -u 1", NULL},
        {"Groups, in graphs on a GPU", "all_reduce -m 4 -G 2", NULL},
        {"Registered buffers", "all_reduce -R 1", NULL},
        {"The ring", "all_reduce -k ring", NULL},
        {"The tree", "all_reduce -k tree", NULL},
        {"Two played hosts", "all_reduce --hosts 2", "NCCL_NET=Socket"},
        {"all_reduce with NVLS asked for", "all_reduce -d all", "NCCL_NVLS_ENABLE=1"},
    };
    const struct gpus gpus = machine_gpus();
    const bool may_have_a_switch = gpus.count > 1 && !gpus.amd;
    const size_t largest = doctor.most_bytes && doctor.most_bytes < SWEEP_BYTES ? doctor.most_bytes : SWEEP_BYTES;
    for (int i = 0; i < LENGTH(sweeps) - !may_have_a_switch; i++) {
        struct outcome outcome =
            bench(words("%s -b 1K -e %zu -f 20 -n 1 -w 0", sweeps[i].arguments, largest).text, sweeps[i].setting);
        if (judge(&outcome))
            found(LEVEL_OK, NULL, "%s: no wrong element in %zu cases, on %zu ranks", sweeps[i].what,
                  length_of(outcome.results, "results"), length_of(outcome.results, "ranks"));
        file_away(outcome);
    }
}

static void report_speed(const char *collective, json_object *results)
{
    json_object *rows = json_object_object_get(results, "results"), *first = json_object_array_get_idx(rows, 0);
    json_object *last = json_object_array_get_idx(rows, length_of(results, "results") - 1);
    json_object *rank = json_object_array_get_idx(json_object_object_get(results, "ranks"), 0);
    const bool shared = strstr(json_text_in(results, "notes"), "share a GPU");
    found(LEVEL_OK, NULL, "%s, %zu ranks on %s%s: %.1f us for %s, and a bus bandwidth of %.1f GB/s for %s", collective,
          length_of(results, "ranks"), shared ? "one " : "", json_text_in(rank, "device_name"),
          json_number_in(json_object_object_get(first, "out_of_place"), "time_us"),
          word_bytes(json_number_in(first, "size")).text,
          json_number_in(json_object_object_get(last, "out_of_place"), "busbw"),
          word_bytes(json_number_in(last, "size")).text);
}

void check_speed(void)
{
    static const char *const collectives[] = {"all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv"};
    const struct words sizes = doctor.most_bytes ? words(" -b 1K -e %zu -f 4", doctor.most_bytes) : (struct words){""};
    for (int i = 0; i < LENGTH(collectives); i++) {
        /* The first run's log tells which paths init chose. */
        struct outcome outcome =
            bench(words("%s%s -w 5 -G 5 --repeats 3", collectives[i], sizes.text).text, i ? NULL : "NCCL_DEBUG=INFO");
        if (judge(&outcome))
            report_speed(collectives[i], outcome.results);
        file_away(outcome);
    }
}
