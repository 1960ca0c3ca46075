/* tutti topo: what is connected to what. */
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "flags.h"
#include "topo/view.h"

static bool json;
static const char *svg;

/* `tutti topo --svg a.xml b.xml` is an easy slip, and would cost the user a.xml. */
static void read_svg(const struct flag *flag)
{
    const char *ending = strrchr(svg = optarg, '.');
    if (ending && strcasecmp(ending, ".xml") == 0)
        cli_die(EXIT_USAGE, "--%s takes the name of the picture to write, not '%s'; try --svg topo.svg %s", flag->name,
                svg, svg);
}

static const struct flag flags[] = {
    {0, "json", NULL, "print JSON in place of the text", .given = &json},
    {0, "svg", "FILE", "also draw it into FILE; - prints the picture in place of the text", .read = read_svg},
    {0},
};

static const char usage[] =
    "Usage: tutti topo [--json] [--svg FILE] [FILE...]\n\n"
    "Shows this machine, or files of NCCL's or RCCL's topology XML as one host each: a tree of CPUs, switches,\n"
    "GPUs and adapters, the paths between them, and the domains of GPUs that can share memory.\n"
    "Discovery starts from $NCCL_TOPO_FILE, and $NCCL_TOPO_DUMP_FILE gets the result as XML.\n";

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
    flags_parse(usage, flags, FLAGS_ANYWHERE, argc, argv);
    bool svg_only = svg && strcmp(svg, "-") == 0;
    if (json && svg_only)
        cli_die(EXIT_USAGE, "--json and --svg - cannot share stdout; give --svg a file");
    FILE *out = json || svg_only ? cli_claim_stdout(true) : stdout;

    tutti_topo *topo;
    if (tutti_topo_create((const char *const *)argv + optind, argc - optind, &topo) != TUTTI_OK)
        cli_die(EXIT_FAILURE, "%s", sprint("%s", tutti_last_error()).text);
    if (*tutti_last_warning())
        cli_warn("%s", tutti_last_warning());

    struct view view = view_open(topo);
    warn_of_hidden_devices(&view);
    if (svg && !svg_only) {
        FILE *file = fopen(svg, "w");
        if (!file)
            cli_die(EXIT_FAILURE, "cannot write to %s: %m", svg);
        report_svg(&view, file);
        cli_flush(file, svg);
    }
    (svg_only ? report_svg : json ? report_json : report_text)(&view, out);
    cli_flush(out, "stdout");
    view_close(&view);
    tutti_topo_destroy(topo);
    return EXIT_SUCCESS;
}
