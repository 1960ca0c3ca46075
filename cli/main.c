#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "text.h"

static const struct {
    const char *name, *summary;
    int (*main)(int argc, char **argv);
} commands[] = {
    {"bench", "Time a collective and check its results", bench_main},
    {"doctor", "Look for what breaks jobs, with remedies", doctor_main},
    {"explain", "Say which algorithm a call would get, and why", explain_main},
    {"plan", "Prove an algorithm correct, or show it", plan_main},
    {"run", "Run a program with Tutti in place of NCCL", run_main},
    {"status", "Show what each rank of a running job is doing", status_main},
    {"topo", "Show what is connected to what", topo_main},
    {"trace", "Merge a job's trace, and say where the time went", trace_main},
    {"tune", "Measure the algorithms here, and write a table of the fastest", tune_main},
};

static void print_help(FILE *out)
{
    fputs("Usage: tutti COMMAND [ARGUMENT...]\n"
          "       tutti --version\n\nCommands:\n",
          out);
    for (int i = 0; i < LENGTH(commands); i++)
        fprintf(out, "  %-8s %s\n", commands[i].name, commands[i].summary);
    fputs("\n'tutti COMMAND --help' describes one.\n", out);
}

int main(int argc, char **argv)
{
    setlocale(LC_CTYPE, "C.UTF-8"); /* for sprint() */
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        print_help(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("tutti %s\n", format_version(tutti_version()).text);
        return EXIT_SUCCESS;
    }
    for (int i = 0; i < LENGTH(commands); i++) {
        if (strcmp(argv[1], commands[i].name) == 0) {
            cli_set_command(commands[i].name);
            const int status = commands[i].main(argc - 1, argv + 1);
            cli_flush(stdout, "stdout");
            return status;
        }
    }
    cli_die(EXIT_USAGE, "there is no command '%s'; 'tutti --help' lists them", argv[1]);
}
