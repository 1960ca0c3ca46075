/* Inputs, and the results that they must give, worked out without any library under test.
 *
 * Values are pseudo-random by rank and position, and repeat with a long prime period, so filling a buffer is copying
 * and checking one is comparing. Each checked call starts at another phase of the period, which exposes stale data.
 * Reductions are exact in any order and any precision from the type's own up; only floating averages are rounded. */
#ifndef TUTTI_CLI_BENCH_PATTERN_H
#define TUTTI_CLI_BENCH_PATTERN_H

#include <stdint.h>

#include "bench/collective.h"
#include "shim.h"

/* No right result is made of this byte. */
enum { PATTERN_POISON = 0xff };

struct pattern;

/* One rank's view, for the problem's type, operator and rank count. The caller destroys it. */
struct pattern *pattern_create(const struct problem *problem, int rank);
void pattern_destroy(struct pattern *pattern);

/* The rank's factor for OP_MULSUM: one element, at the start of the result's bytes. */
uint64_t pattern_scale(const struct pattern *pattern);

/* Writes the rank's input for call number `serial`, in stream order. */
void pattern_fill(const struct pattern *pattern, uint64_t serial, const struct shim *device, char *input, size_t count);

struct mismatch {
    uint64_t count;
    const char *first; /* where the first one is, and its bits */
    uint64_t found, expected;
};

/* Adds the piece's wrong elements to `mismatch`. */
void pattern_check(const struct pattern *pattern, uint64_t serial, const struct shim *device, const char *output,
                   const struct piece *piece, struct mismatch *mismatch);

#endif
