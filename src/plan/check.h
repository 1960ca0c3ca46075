/* The checker. It runs a plan on symbols in place of numbers, and so proves for every input that the plan stays in
 * bounds, cannot deadlock, has no race, and leaves its collective's result in the output. In a multicast plan it
 * also proves that a barrier lies between any two steps that conflict, and on both sides of each access to a peer's
 * window. */
#ifndef TUTTI_PLAN_CHECK_H
#define TUTTI_PLAN_CHECK_H

#include "plan/plan.h"

/* What one rank holds at some time: a chunk of its input (no sources), a copy of another rank's value (one), or a
 * reduction of its own values. Values are numbered from 1, each after its sources. */
struct flow_value {
    int rank;
    uint32_t chunk;          /* of the inputs */
    uint32_t first, sources; /* in the graph's `sources` */
    int lowest, members;     /* of the ranks whose inputs it holds */
    uint32_t set;            /* those ranks, if there are several: its place among the checker's sets */
    uint32_t copies, next;   /* its latest copy on another rank; and, of a copy, the one before */
};

/* How the plan's results come about. The first values are the inputs, rank by rank. */
struct flow_graph {
    struct flow_value *values;
    uint32_t *sources;
    uint32_t *outputs; /* the value in each chunk of each rank's output, or 0 for a rank that has none */
    uint32_t count;
};

/* Finds the root, if it is unknown. Gives TUTTI_ERROR_USAGE with the first fault, or TUTTI_ERROR_UNSUPPORTED for a
 * sound plan whose collective has no definition. `graph` may be NULL; after a success the caller frees it. */
tutti_status plan_check(struct plan *plan, struct flow_graph *graph);

/* Proves that every result of a plan is added as the first result of `model` is: the same partial sums, each with the
 * same addends in the same order. The two may be of different collectives. Gives TUTTI_ERROR_USAGE if not. */
tutti_status plan_check_order(const struct plan *plan, const struct flow_graph *graph, const struct flow_graph *model);

void flow_graph_free(struct flow_graph *graph);

#endif
