/* RMSNorm as the epilogue of an all-reduce. The mesh fuses it wherever whole rows fit its slots. */
#ifndef TUTTI_ALGO_NORM_H
#define TUTTI_ALGO_NORM_H

#include "algo/algorithm.h"
#include "algo/cost.h"

/* Each takes the choice for the call without the epilogue, and changes it to the fused one if there is room. */
void norm_size_packets(const struct domain *domain, const struct call *call, struct workload load,
                       struct choice *choice);
void norm_size_staged(const struct domain *domain, const struct call *call, struct workload load,
                      struct choice *choice);

/* The route of that many rows. */
struct route norm_route(const struct call *call, uint32_t rows, int rank, int size, int hops);

/* The place in EACH_NORM_TYPE, and that in EACH_UNROLLED_NORM or -1. */
int norm_kernel_of(const struct call *call);
int norm_unrolled_of(const struct call *call, int size);

/* The launch that follows an all-reduce which has not fused it, and its time. */
void norm_build(const struct resources *resources, const struct call *call, struct kernel_launch *launch);
double norm_microseconds(const struct domain *domain, const struct call *call);

#endif
