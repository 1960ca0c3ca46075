/* tutti doctor: runs the checks and reports what they found. docs/doctor.md lists the keys of the JSON. */
#include "doctor/doctor.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"

enum { JSON_VERSION = 1, MOST_FINDINGS = 256, OUTPUT_BYTES = 1 << 20 };

static const struct check {
    const char *name;
    void (*run)(void);
} checks[] = {
    {"versions", check_versions},
    {"nccl", check_nccl},
    {"settings", check_settings},
    {"limits", check_limits},
    {"transfers", check_transfers},
    {"pci-tree", check_pci_tree},
    {"iommu", check_iommu},
    {"acs", check_acs},
    {"bar", check_bar},
    {"fine-grain", check_fine_grain},
    {"gpudirect", check_gpudirect},
    {"imex", check_imex},
    {"interfaces", check_interfaces},
    {"adapters", check_adapters},
    {"topology", check_topology},
    {"sweep", check_sweep},
    {"speed", check_speed},
};

enum { FULL_CHECKS = 3 }; /* the last ones */

static const char *const level_names[LEVEL_COUNT] = {"ok", "note", "unchecked", "warning", "problem"};

struct doctor doctor = {.root = "", .seconds = 90};

static struct {
    bool full, json;
    const char *path; /* or NULL */
    json_object *document;
    int counts[LEVEL_COUNT];
} report;

static void read_most_bytes(const struct flag *flag)
{
    if ((doctor.most_bytes = flag_bytes(flag)) < 1024)
        flag_refuse(flag, "a size of at least 1K");
}

static void read_root(const struct flag *flag)
{
    struct stat folder;
    if (stat(doctor.root = optarg, &folder) != 0 || !S_ISDIR(folder.st_mode))
        flag_refuse(flag, "a folder");
}

static const struct flag flags[] = {
    {0, "full", NULL, "run topology, sweep and speed too, and write a report to send us", .given = &report.full},
    {0, "report", "FILE", "write the report here (with --full, tutti-report.json)", .text = &report.path},
    {'e', "maxbytes", "SIZE", "make no larger call in sweep and speed", .read = read_most_bytes},
    {0, "json", NULL, "print JSON in place of the text", .given = &report.json},
    {0, "root", "FOLDER", "read sys, proc and dev from FOLDER, such as a copy of another machine's", .read = read_root},
    {0, "timeout", "SECONDS", "give up on a check that finds nothing for this long (90)",
     .integer = {&doctor.seconds, 1, 86400}},
    {0},
};

/* ---- Running a check ---- */

/* Shared with the check's process. */
static struct findings {
    atomic_int count; /* its store publishes a finding */
    struct finding {
        enum level level;
        struct string text, remedy;
    } list[MOST_FINDINGS];
} *findings;

static int output, attachments;

void add_finding(enum level level, const char *remedy, struct string text)
{
    const int count = findings->count;
    if (count == MOST_FINDINGS) {
        struct finding *last = &findings->list[count - 1];
        *last = (struct finding){level > last->level ? level : last->level, {"Further findings are left out"}, {""}};
        return;
    }
    findings->list[count] = (struct finding){level, text, sprint("%s", remedy ? remedy : "")};
    findings->count = count + 1;
}

int found_so_far(void)
{
    return findings->count;
}

/* A line each. */
void attach(json_object *run)
{
    dprintf(attachments, "%s\n", json_object_to_json_string_ext(run, JSON_C_TO_STRING_PLAIN));
    json_object_put(run);
}

char *output_so_far(void)
{
    char *text = cli_alloc(OUTPUT_BYTES, 1);
    if (pread(output, text, OUTPUT_BYTES - 1, 0) < 0)
        cli_die(EXIT_FAILURE, "cannot read a check's output: %m");
    return text;
}

static _Noreturn void run_in_child(const struct check *check)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    /* The library would empty the log of a job that is running. */
    cli_setenv("NCCL_DEBUG_FILE", "%s", "");
    check->run();
    _exit(EXIT_SUCCESS);
}

static void report_early_end(int status)
{
    char *text = output_so_far(), *last = text;
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));)
        last = *line ? line : last;
    found(LEVEL_PROBLEM, "Look for a driver's complaint in dmesg, and run nvidia-smi.", "The check ended early: %s",
          WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : last);
    free(text);
}

static void report_finding(const struct check *check, const struct finding *finding)
{
    report.counts[finding->level]++;
    json_object *item = json_append_object(json_in(report.document, "findings"));
    json_put_text(item, "check", check->name);
    json_put_text(item, "level", level_names[finding->level]);
    json_put_text(item, "text", finding->text.text);
    json_put_text(item, "remedy", *finding->remedy.text ? finding->remedy.text : NULL);
    if (report.json)
        return;
    printf("%-9s  %-10s  %s\n", level_names[finding->level], check->name, finding->text.text);
    if (*finding->remedy.text)
        printf("%21s  -> %s\n", "", finding->remedy.text);
    fflush(stdout);
}

static void run_check(const struct check *check)
{
    /* New memory each time, since a process that is stuck in a driver may outlive its check. */
    findings = mmap(NULL, sizeof *findings, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    output = memfd_create("tutti-doctor", MFD_CLOEXEC);
    pid_t child = findings != MAP_FAILED && output >= 0 ? fork() : -1;
    if (child < 0)
        cli_die(EXIT_FAILURE, "cannot start a process for a check: %m");
    if (child == 0)
        run_in_child(check);
    int status = 0, seen = 0;
    pid_t ended = 0;
    for (double end = cli_now() + doctor.seconds; !(ended = waitpid(child, &status, WNOHANG)) && cli_now() < end;) {
        usleep(1000);
        for (; seen < findings->count; seen++) {
            end = cli_now() + doctor.seconds;
            report_finding(check, &findings->list[seen]);
        }
    }
    if (!ended) {
        kill(child, SIGKILL);
        found(LEVEL_PROBLEM, "A driver may be stuck: look in dmesg. On a slow machine, raise --timeout.",
              "The check did not finish within %d s", doctor.seconds);
    } else if (status != 0) {
        report_early_end(status);
    }
    for (; seen < findings->count; seen++)
        report_finding(check, &findings->list[seen]);
    close(output);
    munmap(findings, sizeof *findings);
}

/* ---- The command ---- */

static void read_arguments(int argc, char **argv, bool wanted[])
{
    struct string names = {""};
    for (int i = 0; i < LENGTH(checks); i++)
        list_add(&names, checks[i].name);
    char help[1024];
    snprintf(help, sizeof help,
             "Usage: tutti doctor [FLAG...] [CHECK...]\n\n"
             "Looks for what breaks jobs on this machine, and gives the remedy for each finding. It changes nothing\n"
             "and needs no root. It exits with 1 if it finds a problem.\n\nThe checks:\n  %.512s\n",
             names.text);
    flags_parse(help, flags, FLAGS_ANYWHERE, argc, argv);
    if (report.full && !report.path)
        report.path = "tutti-report.json";
    for (int i = 0; i < LENGTH(checks); i++)
        wanted[i] = i < LENGTH(checks) - FULL_CHECKS ? optind == argc : report.full;
    for (int word = optind; word < argc; word++) {
        int i = 0;
        while (i < LENGTH(checks) && strcmp(argv[word], checks[i].name) != 0)
            i++;
        if (i == LENGTH(checks))
            cli_die(EXIT_USAGE, "there is no check '%s'; the checks are %s", argv[word], names.text);
        wanted[i] = true;
    }
}

static void add_attachments(json_object *document)
{
    json_object *runs = json_put_list(document, "runs");
    FILE *file = fdopen(attachments, "r");
    if (!file || fseek(file, 0, SEEK_SET) != 0)
        cli_die(EXIT_FAILURE, "cannot read what the checks attached: %m");
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, file) > 0;)
        json_append(runs, json_tokener_parse(line));
    free(line);
    fclose(file);
}

int doctor_main(int argc, char **argv)
{
    signal(SIGCHLD, SIG_DFL); /* if it came ignored, a check's exit status would be lost */
    bool wanted[LENGTH(checks)];
    read_arguments(argc, argv, wanted);
    if (report.path && !cli_can_write(report.path))
        cli_die(EXIT_FAILURE, "cannot write the report '%s': %m; --report names another file", report.path);
    attachments = memfd_create("tutti-doctor", MFD_CLOEXEC);
    report.document = json_object_new_object();
    json_put_integer(report.document, "version", JSON_VERSION);
    json_put_list(report.document, "findings");
    for (int i = 0; i < LENGTH(checks); i++)
        if (wanted[i])
            run_check(&checks[i]);
    add_attachments(report.document);

    if (report.path)
        json_save(report.document, report.path);
    if (report.json)
        puts(json_format(report.document));
    else
        printf("\nProblems: %d. Warnings: %d. Not checked: %d.\n", report.counts[LEVEL_PROBLEM],
               report.counts[LEVEL_WARNING], report.counts[LEVEL_UNCHECKED]);
    if (report.path && !report.json)
        printf("The report is %s. It names this host, its addresses and your settings.\n",
               sprint("%s", report.path).text);
    json_object_put(report.document);
    return report.counts[LEVEL_PROBLEM] ? EXIT_FAILURE : EXIT_SUCCESS;
}
