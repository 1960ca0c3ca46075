/* The window of an MoE exchange, and the arguments of its kernels. */
#ifndef TUTTI_ABI_MOE_H
#define TUTTI_ABI_MOE_H

#include "abi/launch.h"
#include "abi/remote.h"

enum {
    MOE_MAX_TOP_K = 64,
    MOE_MAX_GROUPS = 1024, /* experts of a rank, where rows are grouped by them */

    /* A team routes a tile of tokens at a time, which has at most so many, and so many choices of an expert. */
    MOE_TILE_TOKENS = 64,
    MOE_TILE_CHOICES = 512,
};

/* What travels of a token, besides its choices. */
enum { MOE_ROW, MOE_SCALES, MOE_FIELDS };

struct moe_shape {
    uint32_t ranks, local_experts, top_k, max_tokens;
    uint32_t rows;      /* that a rank can receive, in the user's layout */
    uint32_t alignment; /* of each expert's first row */
    uint32_t field_bytes[MOE_FIELDS], result_bytes;
    uint8_t type, by_expert;
};

struct moe_rows {
    uint64_t fields[MOE_FIELDS], ids, weights;
};

/* Offsets in a slot, which holds one exchange. Dense arrays by rank begin with [ranks][max_tokens]. */
struct moe_layout {
    struct moe_rows by_expert; /* first, like the next two, if that is the user's layout */
    uint64_t counts, offsets;
    struct moe_rows by_rank;
    uint64_t output_bytes; /* the user sees the arrays before this, and the next */
    uint64_t results;

    uint64_t taken;  /* a byte for each row by rank: whether it holds a token */
    uint64_t places; /* for each choice by rank, its row by expert */
    uint64_t total;  /* the rows by expert that are in use */

    /* Of this rank's tokens, and of those that it forwards. */
    uint64_t route_ids, route_weights;
    uint64_t sent; /* [ranks][MAX_BLOCKS]: the source's number of tokens, with a copy for each team */

    uint64_t bytes;
};

/* A rank has a link out to one forwarder in each other domain, and a link in from each rank that it forwards for. */
struct moe_link {
    uint16_t rank, index; /* of the other end, and the link's number there */
};

/* A rank's key is its number in this domain, or else this plus the link to its domain. */
enum { MOE_FIRST_LINK_KEY = MAX_RANKS };

/* A dispatch's message is the source's number of tokens, a tile's ids and weights, and the rows that its domain needs.
 */
enum { MOE_MESSAGE_IDS = 16 };

/* Zeros in one domain, where a rank is its own key. */
struct moe_network {
    const int32_t *keys;
    const struct moe_link *out, *in;
    int32_t out_count, in_count;
    uint32_t slot_bytes;              /* of a link, for each team */
    uint32_t header_bytes;            /* before a dispatch's rows */
    uint32_t fields[MOE_FIELDS];      /* offsets in such a row */
    uint32_t row_bytes, result_bytes; /* from one row to the next, in a dispatch and in a combine */
};

/* A dispatch by expert is the first two, and a combine from the user's own memory is the last two. */
enum moe_step { MOE_DISPATCH, MOE_GROUP, MOE_STAGE, MOE_COMBINE };

struct moe_arguments {
    struct context context;
    struct signature signature;
    uint8_t step;
    uint8_t closes; /* 1 in the call's last launch */
    uint8_t weighted;
    uint32_t tokens; /* this rank's */

    /* Team i takes every `strands`-th tile from i % strands on, and of their rows part i / strands. */
    uint32_t tile, strands, parts;

    const char *inputs[MOE_FIELDS]; /* of a combine, the first is the results */
    const int32_t *ids;
    const float *weights;
    uint64_t results; /* where a combine finds this rank's, in its slot */
    char *output;
    struct poison poison;

    struct moe_shape shape;
    struct moe_layout layout;
    struct moe_network network;
    struct remote remote;
    uint64_t stamp;         /* a hash of the signature */
    char *slots[MAX_RANKS]; /* by number in the domain */
};

#endif
