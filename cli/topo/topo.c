/* tutti topo: what is connected to what. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "flags.h"
#include "topo/view.h"

enum { JSON = FLAG_LONG_ONLY, SVG };

static const struct flag flags[] = {
    {JSON, "json", NULL, "print JSON in place of the text"},
    {SVG, "svg", "FILE", "also draw it into FILE; - prints the picture in place of the text"},
};

static const struct syntax syntax = {
    "Usage: tutti topo [--json] [--svg FILE] [FILE...]\n\n"
    "Shows this machine, or files of NCCL's or RCCL's topology XML as one host each: a tree of CPUs, switches,\n"
    "GPUs and adapters, the paths between them, and the domains of GPUs that can share memory.\n"
    "Discovery starts from $NCCL_TOPO_FILE, and $NCCL_TOPO_DUMP_FILE gets the result as XML.\n",
    flags,
    LENGTH(flags),
    false,
};

/* `tutti topo --svg a.xml b.xml` is an easy slip, and would cost the user a.xml. */
static void refuse_to_replace_xml(const char *path)
{
    size_t length = strlen(path);
    if (length >= 4 && strcasecmp(path + length - 4, ".xml") == 0)
        cli_die(EXIT_USAGE, "--svg takes the name of the picture to write, not '%s'; try --svg topo.svg %s", path,
                path);
}

/* The library's log goes to stdout, where it would spoil a document. */
static FILE *take_stdout(void)
{
    int copy = dup(STDOUT_FILENO);
    FILE *out = copy < 0 ? NULL : fdopen(copy, "w");
    if (!out || dup2(STDERR_FILENO, STDOUT_FILENO) < 0)
        cli_die(EXIT_FAILURE, "cannot write to stdout: %m");
    return out;
}

static void finish(FILE *out, const char *name)
{
    if (fflush(out) != 0 || ferror(out) || (out != stdout && fclose(out) != 0))
        cli_die(EXIT_FAILURE, "cannot write to %s: %m", name);
}

static void warn_of_hidden_devices(const struct view *view)
{
    int hidden = 0;
    for (int i = 0; i < view->node_count; i++)
        hidden += view_node(view, i)->hidden;
    if (hidden)
        cli_warn("/sys/bus/pci/devices hides %d of the devices, so their PCIe paths and NUMA nodes are unknown: mount "
                 "/sys in the container, or set NCCL_TOPO_FILE",
                 hidden);
}

int topo_main(int argc, char **argv)
{
    bool json = false;
    const char *svg = NULL;
    for (const struct flag *flag; (flag = flags_next(&syntax, argc, argv));) {
        if (flag->key == JSON)
            json = true;
        else
            refuse_to_replace_xml(svg = optarg);
    }
    bool svg_only = svg && strcmp(svg, "-") == 0;
    if (json && svg_only)
        cli_die(EXIT_USAGE, "--json and --svg - cannot share stdout; give --svg a file");
    FILE *out = json || svg_only ? take_stdout() : stdout;

    tutti_topo *topo;
    if (tutti_topo_create((const char *const *)argv + optind, argc - optind, &topo) != TUTTI_OK)
        cli_die(EXIT_FAILURE, "%s", words("%s", tutti_last_error()).text);
    if (*tutti_last_warning())
        cli_warn("%s", tutti_last_warning());

    struct view view = view_open(topo);
    warn_of_hidden_devices(&view);
    if (svg && !svg_only) {
        FILE *file = fopen(svg, "w");
        if (!file)
            cli_die(EXIT_FAILURE, "cannot write to %s: %m", svg);
        report_svg(&view, file);
        finish(file, svg);
    }
    (svg_only ? report_svg : json ? report_json : report_text)(&view, out);
    finish(out, "stdout");
    view_close(&view);
    tutti_topo_destroy(topo);
    return EXIT_SUCCESS;
}
