/* tutti doctor: runs the checks and reports what they found. docs/troubleshooting.md lists the keys of the JSON. */
#include "doctor/doctor.h"

#include <json-c/json.h>
#include <signal.h>
#include <stdarg.h>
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
    {"iommu", check_iommu},
    {"acs", check_acs},
    {"bar", check_bar},
    {"fine-grain", check_fine_grain},
    {"gpudirect", check_gpudirect},
    {"imex", check_imex},
    {"interfaces", check_interfaces},
    {"adapters", check_adapters},
};

static const char *const level_names[LEVEL_COUNT] = {"ok", "note", "unchecked", "warning", "problem"};

enum { JSON = FLAG_LONG_ONLY, ROOT, TIMEOUT };

static const struct flag flags[] = {
    {JSON, "json", NULL, "print JSON in place of the text"},
    {ROOT, "root", "FOLDER", "read sys, proc and dev from FOLDER, such as a copy of another machine's"},
    {TIMEOUT, "timeout", "SECONDS", "give up on a check that takes longer (90)"},
};

struct doctor doctor = {.root = "", .seconds = 90};

/* ---- Running a check ---- */

/* Shared with the check's process. */
static struct findings {
    atomic_int count; /* its store publishes a finding */
    struct finding {
        enum level level;
        struct words text, remedy;
    } list[MOST_FINDINGS];
} *findings;

static int output;

void found(enum level level, const char *remedy, const char *format, ...)
{
    struct words text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.text, sizeof text.text, format, arguments);
    va_end(arguments);
    int count = findings->count;
    if (count == MOST_FINDINGS) {
        struct finding *last = &findings->list[count - 1];
        *last = (struct finding){level > last->level ? level : last->level, {"Further findings are left out"}, {""}};
        return;
    }
    findings->list[count] = (struct finding){level, words("%s", text.text), words("%s", remedy ? remedy : "")};
    findings->count = count + 1;
}

int found_so_far(void)
{
    return findings->count;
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
    int status = 0;
    pid_t ended = 0;
    for (double end = cli_now() + doctor.seconds; !(ended = waitpid(child, &status, WNOHANG)) && cli_now() < end;)
        usleep(1000);
    if (!ended) {
        kill(child, SIGKILL);
        found(LEVEL_PROBLEM, "A driver may be stuck: look in dmesg. On a slow machine, raise --timeout.",
              "The check did not finish within %d s", doctor.seconds);
    } else if (status != 0) {
        report_early_end(status);
    }
    close(output);
}

/* ---- The report ---- */

static void print_finding(const char *check, const struct finding *finding)
{
    printf("%-9s  %-10s  %s\n", level_names[finding->level], check, finding->text.text);
    if (*finding->remedy.text)
        printf("%21s  -> %s\n", "", finding->remedy.text);
}

static void list_finding(json_object *list, const char *check, const struct finding *finding)
{
    json_object *item = json_object_new_object();
    json_object_object_add(item, "check", json_object_new_string(check));
    json_object_object_add(item, "level", json_object_new_string(level_names[finding->level]));
    json_object_object_add(item, "text", json_object_new_string(finding->text.text));
    json_object_object_add(item, "remedy", *finding->remedy.text ? json_object_new_string(finding->remedy.text) : NULL);
    json_object_array_add(list, item);
}

/* Takes over the list. */
static void print_json(json_object *list)
{
    json_object *report = json_object_new_object();
    json_object_object_add(report, "version", json_object_new_int(JSON_VERSION));
    json_object_object_add(report, "findings", list);
    puts(json_object_to_json_string_ext(report, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_NOSLASHESCAPE));
    json_object_put(report);
}

/* Returns whether the report is JSON. */
static bool read_arguments(int argc, char **argv, bool wanted[])
{
    struct words names = {""};
    for (int i = 0; i < LENGTH(checks); i++)
        list_add(&names, checks[i].name);
    char help[1024];
    snprintf(help, sizeof help,
             "Usage: tutti doctor [FLAG...] [CHECK...]\n\n"
             "Looks for what breaks jobs on this machine, and gives the remedy for each finding. It changes nothing\n"
             "and needs no root. It exits with 1 if it finds a problem.\n\nThe checks:\n  %.512s\n",
             names.text);
    const struct syntax syntax = {help, flags, LENGTH(flags), false};
    bool json = false;
    for (const struct flag *flag; (flag = flags_next(&syntax, argc, argv));) {
        struct stat folder;
        if (flag->key == JSON)
            json = true;
        else if (flag->key == TIMEOUT)
            doctor.seconds = flag_integer(flag, 1, 86400);
        else if (stat(doctor.root = optarg, &folder) != 0 || !S_ISDIR(folder.st_mode))
            flag_refuse(flag, "a folder");
    }
    for (int i = 0; i < LENGTH(checks); i++)
        wanted[i] = optind == argc;
    for (int word = optind; word < argc; word++) {
        int i = 0;
        while (i < LENGTH(checks) && strcmp(argv[word], checks[i].name) != 0)
            i++;
        if (i == LENGTH(checks))
            cli_die(EXIT_USAGE, "there is no check '%s'; the checks are %s", argv[word], names.text);
        wanted[i] = true;
    }
    return json;
}

int doctor_main(int argc, char **argv)
{
    signal(SIGCHLD, SIG_DFL); /* if it came ignored, a check's exit status would be lost */
    bool wanted[LENGTH(checks)];
    json_object *list = read_arguments(argc, argv, wanted) ? json_object_new_array() : NULL;
    int counts[LEVEL_COUNT] = {0};
    for (int i = 0; i < LENGTH(checks); i++) {
        if (!wanted[i])
            continue;
        fflush(stdout);
        run_check(&checks[i]);
        for (const struct finding *finding = findings->list; finding < findings->list + findings->count; finding++) {
            counts[finding->level]++;
            if (list)
                list_finding(list, checks[i].name, finding);
            else
                print_finding(checks[i].name, finding);
        }
        munmap(findings, sizeof *findings);
    }
    if (list)
        print_json(list);
    else
        printf("\nProblems: %d. Warnings: %d. Not checked: %d.\n", counts[LEVEL_PROBLEM], counts[LEVEL_WARNING],
               counts[LEVEL_UNCHECKED]);
    if (fflush(stdout) != 0 || ferror(stdout))
        cli_die(EXIT_FAILURE, "cannot write to stdout: %m");
    return counts[LEVEL_PROBLEM] ? EXIT_FAILURE : EXIT_SUCCESS;
}
