/* The cost model: algorithms report what a launch moves, and one pure function turns that into a time. */
#ifndef TUTTI_ALGO_COST_H
#define TUTTI_ALGO_COST_H

#include "algo/machine.h"
#include "algo/route.h"

/* Bytes are those of the payload. What does not apply is 0. */
struct workload {
    bool staged; /* or as packets */
    int blocks;

    /* Inside the domain. */
    struct traffic ranks[2]; /* the root's, and that of each other rank */
    int peers;               /* that a rank polls */
    bool to_neighbours;      /* a rank sends only to those beside it */
    double far_bytes;        /* that it sends to the other parts */
    uint32_t hops;           /* on the longest path */

    /* Between domains, for one rank. */
    uint32_t remote_hops;
    double remote_bytes, puts; /* these move while the rest does */
    uint64_t remote_tail;      /* and these bytes afterwards, in a launch with no steps */
    uint32_t remote_piece;     /* bytes that a team receives at a time */

    /* Of a program that the kernel interprets. */
    uint32_t steps, signals, depth; /* these are as in struct outline */
    bool is_chain;
    double rounds;
};

double cost_microseconds(const struct domain *domain, const struct workload *workload);

static inline double longer(double a, double b)
{
    return a > b ? a : b;
}

#endif
