/* The report as a picture: the tree on the left, and the path matrix above the domains on the right. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "topo/view.h"

enum { MARGIN = 24, ROW = 22, INDENT = 22, BADGE = 62, CELL = 40, MATRIX_WIDTH = 1280, MAX_CHORDS_GPUS = 16 };

/* Of 12-pixel monospace, which viewers draw about 0.6 of its size wide. */
#define LETTER 7.3

static const char *const node_colours[KINDS] = {
    [TUTTI_TOPO_HOST] = "#cfd6de", [TUTTI_TOPO_CPU] = "#f6d9a8",     [TUTTI_TOPO_SWITCH] = "#e6e8eb",
    [TUTTI_TOPO_GPU] = "#a8dbb4",  [TUTTI_TOPO_ADAPTER] = "#b3d4f5", [TUTTI_TOPO_OTHER] = "#f3f4f5",
};

static const char *const link_colours[LINKS] = {
    [TUTTI_TOPO_SELF] = "#f3f4f5",        [TUTTI_TOPO_NVLINK] = "#62bd7d",    [TUTTI_TOPO_XGMI] = "#4fbdb4",
    [TUTTI_TOPO_PCIE_SWITCH] = "#7db5ec", [TUTTI_TOPO_PCIE_TREE] = "#c0dbf6", [TUTTI_TOPO_HOST_BRIDGE] = "#f7dc8f",
    [TUTTI_TOPO_CROSS_NUMA] = "#f2b190",  [TUTTI_TOPO_NETWORK] = "#d3c8e4",
};

/* It grows to hold what is drawn. */
struct canvas {
    const struct view *view;
    FILE *out;
    double width, height;
};

static void reach(struct canvas *canvas, double x, double y)
{
    canvas->width = fmax(canvas->width, x);
    canvas->height = fmax(canvas->height, y);
}

/* `style` is a class: "" starts at x, "mid" is centred on it, and so on. `y` is the middle of the line. */
static void text(struct canvas *canvas, double x, double y, const char *style, const char *words)
{
    print_svg_text(canvas->out, x, y + 4, style, words);
    double share = strstr(style, "mid") ? 0.5 : strstr(style, "end") ? 0 : 1;
    reach(canvas, x + share * LETTER * (double)strlen(words), y + ROW / 2.0);
}

static void box(struct canvas *canvas, double x, double y, double width, double height, const char *colour, bool pale)
{
    fprintf(canvas->out, "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" rx=\"2\" fill=\"%s\"%s/>\n", x, y,
            width, height, colour, pale ? " fill-opacity=\"0.35\"" : "");
    reach(canvas, x + width, y + height);
}

static void draw_tree(struct canvas *canvas)
{
    const struct view *view = canvas->view;
    double *lefts = cli_alloc(view->node_count, sizeof *lefts);
    text(canvas, MARGIN, MARGIN, "head", "Tree");
    for (int i = 0; i < view->node_count; i++) {
        const tutti_topo_node *node = view_node(view, i);
        double x = lefts[i] = node->parent < 0 ? MARGIN : lefts[node->parent] + INDENT, y = MARGIN + ROW * (i + 1.5);
        if (node->parent >= 0)
            fprintf(canvas->out, "<path class=\"wire\" d=\"M%.1f %.1fV%.1fH%.1f\"/>\n", x - INDENT / 2.0,
                    MARGIN + ROW * (node->parent + 1.5) + 9, y, x);
        box(canvas, x, y - 9, BADGE, 18, node_colours[node->kind], false);
        text(canvas, x + BADGE / 2.0, y, "mid", node_title(view, i).text);
        struct string details = node_details(view, i);
        if (node->adapter >= 0)
            details = sprint("%s  nearest %s", details.text, node_title(view, node->adapter).text);
        text(canvas, x + BADGE + 8, y, "dim", details.text);
    }
    free(lefts);
}

/* Cells too small for a label merge with their equal neighbours. */
static void draw_row(struct canvas *canvas, const struct matrix *matrix, int row, double x, double y, double cell,
                     bool *seen)
{
    bool labelled = cell == CELL;
    double height = labelled ? ROW : cell, gap = labelled ? 2 : cell / 10;
    for (int j = 0, run; j < matrix->columns; j += run) {
        struct path path = view_path(canvas->view, matrix->nodes[row], matrix->nodes[j]);
        for (run = 1; !labelled && j + run < matrix->columns; run++) {
            struct path next = view_path(canvas->view, matrix->nodes[row], matrix->nodes[j + run]);
            if (next.link != path.link || !next.relays != !path.relays)
                break;
        }
        seen[path.link] = true;
        box(canvas, x + j * cell, y, run * cell - gap, height - gap, link_colours[path.link], path.relays);
        if (labelled)
            text(canvas, x + (j + 0.5) * cell - 1, y + height / 2 - 1, "mid small", path_label(path).text);
    }
}

/* Returns its lower edge. */
static double draw_matrix(struct canvas *canvas, double left)
{
    const struct view *view = canvas->view;
    struct matrix matrix = view_matrix(view, -1);
    bool labelled = matrix.columns * CELL <= MATRIX_WIDTH, seen[LINKS] = {false};
    double cell = labelled ? CELL : 0.6 * MATRIX_WIDTH / matrix.columns, height = labelled ? ROW : cell;
    int stride = labelled ? 1 : 4 * (int)ceil(CELL * 1.2 / cell / 4);
    double x = left + 56, y = MARGIN + 2 * ROW;
    text(canvas, left, MARGIN, "head", "Paths");
    for (int j = 0; j < matrix.columns; j += stride)
        text(canvas, x + (j + 0.5) * cell, y - ROW / 2.0, "mid small", node_title(view, matrix.nodes[j]).text);
    for (int i = 0; i < matrix.rows; i++, y += height) {
        if (i % stride == 0)
            text(canvas, x - 8, y + height / 2 - 1, "end small", node_title(view, matrix.nodes[i]).text);
        draw_row(canvas, &matrix, i, x, y, cell, seen);
    }
    free(matrix.nodes);
    for (int link = TUTTI_TOPO_NVLINK; link < LINKS; link++) {
        if (seen[link]) {
            y += ROW - 2;
            box(canvas, x, y - 6, 12, 12, link_colours[link], false);
            text(canvas, x + 20, y, "dim", link_legend(link));
        }
    }
    return y + ROW;
}

struct point {
    double x, y;
};

static struct point on_circle(struct point centre, double radius, int place, int count)
{
    double angle = 2 * M_PI * place / count;
    return (struct point){centre.x + radius * sin(angle), centre.y - radius * cos(angle)};
}

/* The GPUs in their ring. Thin chords are the direct links that it does not use. Returns the lower edge. */
static double draw_domain(struct canvas *canvas, int number, double left, double top)
{
    const struct view *view = canvas->view;
    const tutti_topo_domain *domain = tutti_topo_get_domain(view->topo, number);
    int count = domain->gpu_count;
    text(canvas, left, top, "head", sprint("Domain %d: %s", number, domain_summary(domain).text).text);
    if (domain->host_count > 1)
        text(canvas, left, top += ROW, "dim", sprint("Clique %s", view_node(view, domain->gpus[0])->clique).text);
    if (domain->assumed)
        text(canvas, left, top += ROW, "dim", SKELETON_NOTE);

    double dot = count > MAX_CHORDS_GPUS ? 11 : 14, radius = count == 1 ? 0 : fmax(70, count * (dot + 3) / M_PI * 1.1);
    struct point centre = {left + 56 + dot + radius, top + ROW + dot + radius};
    for (int a = 0; a < count; a++) {
        for (int b = a + 1; b < count; b++) {
            bool in_ring = b == a + 1 || b - a == count - 1;
            if (!in_ring && count > MAX_CHORDS_GPUS)
                continue;
            struct path path = view_path(view, domain->gpus[a], domain->gpus[b]);
            struct point from = on_circle(centre, radius, a, count), to = on_circle(centre, radius, b, count);
            if (in_ring || (path.links && !path.relays))
                fprintf(canvas->out, "<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\" stroke-width=\"%d\"%s/>\n", from.x,
                        from.y, to.x, to.y, link_colours[path.link], in_ring ? 5 : 1,
                        path.relays ? " stroke-dasharray=\"4\"" : "");
        }
    }
    for (int i = 0; i < count; i++) {
        struct point at = on_circle(centre, radius, i, count);
        fprintf(canvas->out, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"%.0f\" fill=\"%s\" stroke=\"#fff\"/>\n", at.x, at.y,
                dot, node_colours[TUTTI_TOPO_GPU]);
        text(canvas, at.x, at.y, "mid small", sprint("%d", view_node(view, domain->gpus[i])->number).text);
    }
    reach(canvas, centre.x + radius + dot, centre.y + radius + dot);
    return centre.y + radius + dot + ROW;
}

void report_svg(const struct view *view, FILE *out)
{
    /* The header states the size, which is known last. */
    char *body;
    size_t length;
    struct canvas canvas = {.view = view, .out = open_memstream(&body, &length)};
    if (!canvas.out)
        cli_die(EXIT_FAILURE, "out of memory for the picture");
    draw_tree(&canvas);
    double left = canvas.width + 2 * MARGIN;
    if (view->counts[TUTTI_TOPO_GPU]) {
        double top = draw_matrix(&canvas, left);
        for (int i = 0; i < view->domain_count; i++)
            top = draw_domain(&canvas, i, left, top + ROW / 2.0);
    } else {
        text(&canvas, left, MARGIN, "head", "No GPUs, so no paths and no domains");
    }
    if (fclose(canvas.out) != 0)
        cli_die(EXIT_FAILURE, "out of memory for the picture");

    double width = canvas.width + MARGIN, height = canvas.height + MARGIN;
    fprintf(out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%.0f\" height=\"%.0f\" viewBox=\"0 0 %.0f %.0f\" "
            "xml:space=\"preserve\">\n"
            "<title>Topology</title>\n"
            "<style>text{font-family:monospace;font-size:12px;fill:#1c2128;white-space:pre} .head{font-weight:bold} "
            ".dim{fill:#57606a} .small{font-size:11px} .mid{text-anchor:middle} .end{text-anchor:end} "
            ".wire{fill:none;stroke:#a5adb6}</style>\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n%s</svg>\n",
            width, height, width, height, body);
    free(body);
}
