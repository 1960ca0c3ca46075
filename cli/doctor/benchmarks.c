/* The checks of --full: they run `tutti bench` on whatever is present, and attach all that it says to the report. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bench/plot.h"
#include "cli.h"
#include "doctor/doctor.h"
#include "launch.h"
#include "machine.h"

#define SEND_IT "Please send us the report of `tutti doctor --full`."

enum { SWEEP_BYTES = 8 << 20, LOG_BYTES = 1 << 16 };

struct outcome {
    struct string command;
    json_object *results; /* NULL if there are none */
    char *log;
    bool passed;
};

/* `setting` is as in "NAME=value", or NULL. */
static struct outcome run(struct string command, const char *setting)
{
    const int log = memfd_create("log", MFD_CLOEXEC);
    struct outcome outcome = {sprint("%s%s%s", setting ? setting : "", setting ? " " : "", command.text),
                              .log = cli_alloc(LOG_BYTES, 1)};
    outcome.results = launch_self(command.text, setting, log, &outcome.passed);
    if (pread(log, outcome.log, LOG_BYTES - 1, 0) < 0)
        cli_die(EXIT_FAILURE, "cannot read the log of `%s`: %m", command.text);
    close(log);
    return outcome;
}

/* Hands the outcome over to the report. */
static void attach_outcome(struct outcome outcome)
{
    json_object *entry = json_object_new_object();
    json_put_text(entry, "command", outcome.command.text);
    json_put(entry, "passed", json_object_new_boolean(outcome.passed));
    json_object *lines = json_put_list(entry, "log");
    for (char *rest = outcome.log, *line; (line = strsep(&rest, "\n"));)
        if (*line)
            json_append(lines, json_text(line));
    json_put(entry, "results", outcome.results);
    attach(entry);
    free(outcome.log);
}

static struct string first_line(const char *text)
{
    text += strspn(text, "\n");
    return sprint("%.*s", (int)strcspn(text, "\n"), text);
}

/* Returns whether there are results to speak of. A path that fails its probe only warns, and the next one serves.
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
    return run(sprint("tutti bench %s -T %d --json", arguments, doctor.seconds / 3 + 1), setting);
}

void check_topology(void)
{
    struct outcome outcome = run(sprint("tutti topo --json"), NULL);
    if (judge(&outcome))
        found(LEVEL_OK, NULL, "The report has what is connected to what");
    attach_outcome(outcome);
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
            bench(sprint("%s -b 1K -e %zu -f 20 -n 1 -w 0", sweeps[i].arguments, largest).text, sweeps[i].setting);
        if (judge(&outcome))
            found(LEVEL_OK, NULL, "%s: no wrong element in %zu cases, on %zu ranks", sweeps[i].what,
                  json_length_in(outcome.results, "results"), json_length_in(outcome.results, "ranks"));
        attach_outcome(outcome);
    }
}

static void report_speed(const char *collective, json_object *results)
{
    json_object *first = json_item_in(results, "results", 0), *rank = json_item_in(results, "ranks", 0);
    json_object *last = json_item_in(results, "results", json_length_in(results, "results") - 1);
    const bool shared = strstr(json_text_in(results, "notes"), NOTE_SHARED_GPU);
    found(LEVEL_OK, NULL, "%s, %zu ranks on %s%s: %.1f us for %s, and a bus bandwidth of %.1f GB/s for %s", collective,
          json_length_in(results, "ranks"), shared ? "one " : "", json_text_in(rank, "device_name"),
          json_number_in(json_in(first, "out_of_place"), "time_us"), format_bytes(json_number_in(first, "size")).text,
          json_number_in(json_in(last, "out_of_place"), "busbw"), format_bytes(json_number_in(last, "size")).text);
}

void check_speed(void)
{
    static const char *const collectives[] = {"all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv"};
    const struct string sizes =
        doctor.most_bytes ? sprint(" -b 1K -e %zu -f 4", doctor.most_bytes) : (struct string){""};
    for (int i = 0; i < LENGTH(collectives); i++) {
        /* The first run's log tells which paths init chose. */
        struct outcome outcome =
            bench(sprint("%s%s -w 5 -G 5 --repeats 3", collectives[i], sizes.text).text, i ? NULL : "NCCL_DEBUG=INFO");
        if (judge(&outcome))
            report_speed(collectives[i], outcome.results);
        attach_outcome(outcome);
    }
}
