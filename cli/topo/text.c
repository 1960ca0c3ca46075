/* The report for a terminal. */
#include <stdlib.h>
#include <string.h>

#include "topo/view.h"

/* Above this, each host gets a matrix of its own. */
enum { WIDEST_MATRIX = 16, RING_LINE = 16 };

static int next_child(const struct view *view, int parent, int after)
{
    for (int i = after + 1; i < view->node_count && view_node(view, i)->parent >= parent; i++)
        if (view_node(view, i)->parent == parent)
            return i;
    return -1;
}

static void print_branch(const struct view *view, FILE *out, int node, const char *indent)
{
    fprintf(out, "%s  %s\n", node_title(view, node).text, node_details(view, node).text);
    for (int child = next_child(view, node, node), next; child >= 0; child = next) {
        next = next_child(view, node, child);
        fprintf(out, "%s%s", indent, next < 0 ? "`- " : "|- ");
        print_branch(view, out, child, sprint("%s%s", indent, next < 0 ? "   " : "|  ").text);
    }
}

static void print_matrix(const struct view *view, FILE *out, int host, bool *seen)
{
    struct matrix matrix = view_matrix(view, host);
    if (matrix.rows) {
        int width =
            (int)strlen(sprint("GPU%d", view->counts[TUTTI_TOPO_GPU] + view->counts[TUTTI_TOPO_ADAPTER]).text) + 1;
        if (host >= 0)
            fprintf(out, "\nPaths in host %d\n%*s", view_node(view, host)->number, width, "");
        else
            fprintf(out, "\nPaths\n%*s", width, "");
        for (int j = 0; j < matrix.columns; j++)
            fprintf(out, "%-*s", width, node_title(view, matrix.nodes[j]).text);
        fprintf(out, " %-*s Cores\n", width + 2, "Nearest");
        for (int i = 0; i < matrix.rows; i++) {
            const tutti_topo_node *gpu = view_node(view, matrix.nodes[i]);
            fprintf(out, "%-*s", width, node_title(view, matrix.nodes[i]).text);
            for (int j = 0; j < matrix.columns; j++) {
                struct path path = view_path(view, matrix.nodes[i], matrix.nodes[j]);
                seen[path.link] = true;
                fprintf(out, "%-*s ", width - 1, path_label(path).text);
            }
            struct string adapter = gpu->adapter < 0 ? sprint("-") : node_title(view, gpu->adapter);
            fprintf(out, " %-*s %s\n", width + 2, adapter.text, *gpu->cores ? gpu->cores : "-");
        }
    }
    free(matrix.nodes);
}

static void print_domain(const struct view *view, FILE *out, int number)
{
    const tutti_topo_domain *domain = tutti_topo_get_domain(view->topo, number);
    fprintf(out, "\nDomain %d: %s\n", number, domain_summary(domain).text);
    if (domain->host_count > 1)
        fprintf(out, "  Clique %s\n", sprint("%s", view_node(view, domain->gpus[0])->clique).text);
    for (int i = 0; i < domain->gpu_count; i++)
        fprintf(out, "%s%s%s", i % RING_LINE ? " " : "  ", node_title(view, domain->gpus[i]).text,
                (i + 1) % RING_LINE && i + 1 < domain->gpu_count ? "" : "\n");
    if (domain->assumed)
        fputs("  " SKELETON_NOTE "\n", out);
}

void report_text(const struct view *view, FILE *out)
{
    const int *hosts = view->by_number[TUTTI_TOPO_HOST];
    for (int i = 0; i < view->counts[TUTTI_TOPO_HOST]; i++)
        print_branch(view, out, hosts[i], "");
    if (!view->counts[TUTTI_TOPO_GPU]) {
        fputs("\nNo GPUs, so no paths and no domains.\n", out);
        return;
    }

    bool seen[LINKS] = {false};
    if (view->counts[TUTTI_TOPO_GPU] <= WIDEST_MATRIX || view->counts[TUTTI_TOPO_HOST] == 1)
        print_matrix(view, out, -1, seen);
    else
        for (int i = 0; i < view->counts[TUTTI_TOPO_HOST]; i++)
            print_matrix(view, out, hosts[i], seen);
    for (int link = TUTTI_TOPO_NVLINK; link < LINKS; link++)
        if (seen[link])
            fprintf(out, "  %s\n", link_legend(link));

    for (int i = 0; i < view->domain_count; i++)
        print_domain(view, out, i);
}
