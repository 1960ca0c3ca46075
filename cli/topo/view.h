/* A topology as the three reports of `tutti topo` need it, and the wording that they share. */
#ifndef TUTTI_CLI_TOPO_VIEW_H
#define TUTTI_CLI_TOPO_VIEW_H

#include <stdbool.h>
#include <stdio.h>

#include "text.h"
#include "tutti_topo.h"

enum { KINDS = TUTTI_TOPO_OTHER + 1, LINKS = TUTTI_TOPO_NETWORK + 1 };

struct view {
    const tutti_topo *topo;
    int node_count, domain_count;
    int counts[KINDS];
    int *by_number[KINDS]; /* nodes */
};

struct view view_open(const tutti_topo *topo);
void view_close(struct view *view);

static inline const tutti_topo_node *view_node(const struct view *view, int node)
{
    return tutti_topo_get_node(view->topo, node);
}

struct path {
    tutti_topo_link link;
    int links, relays;
    double rate;
};

struct path view_path(const struct view *view, int from, int to);

/* A row for each GPU, and a column for each GPU and then each adapter. The caller frees `nodes`. */
struct matrix {
    int rows, columns;
    int *nodes;
};

/* For one host's node, or for all hosts if it is -1. Across hosts it leaves the adapters out. */
struct matrix view_matrix(const struct view *view, int host);

/* "GPU3", and what else there is to say of it. */
struct string node_title(const struct view *view, int index);
struct string node_details(const struct view *view, int index);

/* "NV18", "PIX" and so on; and what the labels of a kind of link mean. */
struct string path_label(struct path path);
const char *link_legend(tutti_topo_link link);

struct string domain_summary(const tutti_topo_domain *domain);

#define SKELETON_NOTE "It is not known where NVLink or xGMI leads, so there may be better paths."

void report_text(const struct view *view, FILE *out);
void report_json(const struct view *view, FILE *out);
void report_svg(const struct view *view, FILE *out);

#endif
