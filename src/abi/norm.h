/* The arguments of the kernels that add a residual to an all-reduce's result, and take its RMSNorm. */
#ifndef TUTTI_ABI_NORM_H
#define TUTTI_ABI_NORM_H

#include "abi/mesh.h"

enum { MAX_HIDDEN = 1 << 15 };

/* As tutti_all_reduce_rms_norm() has them. */
struct norm {
    char *x, *residual;
    const char *weight;
    char *quantized;
    const float *scale;
    float *token_scales;
    uint64_t tokens;
    uint32_t hidden, row_bytes;
    float eps, weight_bias;
    uint32_t type;
    uint32_t aligned; /* 1 if the rows of the first three, and their size, are multiples of 16 */
};

/* After an all-reduce of any kind. */
struct norm_arguments {
    struct context context;
    struct norm norm;
};

/* The work describes one row, and the slots have room for each row's packets in turn. */
struct norm_packets_arguments {
    struct packets_arguments mesh;
    uint32_t packed_slice;
    struct norm norm;
};

/* The work describes `rows` rows, which are what a team moves at a time. */
struct norm_staged_arguments {
    struct staged_arguments mesh;
    uint32_t rows;
    struct norm norm;
};

#endif
