#include "bench/moe.h"

#include <stdlib.h>
#include <sys/param.h>

#include "cli.h"

enum { USUAL_EXPERTS = 256 };

struct moe_layer {
    const struct shim *device;
    tutti_moe *moe;
    size_t tokens;
    int32_t *ids; /* the weights follow them */
    void *rows;
};

/* Each token shuffles as many experts to the front as it chooses. */
static void route(const tutti_moe_options *shape, int rank, int32_t *ids, float *weights)
{
    int32_t *experts = cli_alloc((size_t)shape->experts, sizeof *experts);
    for (int i = 0; i < shape->experts; i++)
        experts[i] = i;
    unsigned short state[3] = {(unsigned short)rank};
    for (int i = 0; i < shape->max_tokens * shape->top_k; i++) {
        const int k = i % shape->top_k, pick = k + (int)(nrand48(state) % (shape->experts - k));
        ids[i] = experts[pick];
        experts[pick] = experts[k];
        experts[k] = ids[i];
        weights[i] = k == i / shape->top_k % shape->top_k;
    }
    free(experts);
}

struct moe_layer *moe_open(tutti_comm *comm, const struct shim *device, const struct call *call)
{
    struct moe_layer *layer = cli_alloc(1, sizeof *layer);
    *layer = (struct moe_layer){device, .tokens = call->count / (size_t)options.hidden};
    tutti_moe_options shape = TUTTI_MOE_OPTIONS_INIT;
    shape.experts = options.experts ? options.experts : roundup(USUAL_EXPERTS, call->ranks);
    shape.top_k = options.top_k;
    shape.hidden = options.hidden;
    shape.max_tokens = (int)MIN(MAX(layer->tokens, 1), INT32_MAX);
    shape.type = call->type;
    shape.layout = options.by_expert ? TUTTI_MOE_BY_EXPERT : TUTTI_MOE_BY_RANK;
    shape.slots = 1;
    tutti_moe_arrays arrays = TUTTI_MOE_ARRAYS_INIT;
    cli_require(tutti_moe_create(comm, &shape, &layer->moe));
    cli_require(tutti_moe_query(layer->moe, 0, &arrays));
    layer->rows = arrays.tokens;

    const size_t choices = (size_t)shape.max_tokens * (size_t)shape.top_k, bytes = 2 * choices * sizeof(int32_t);
    int32_t *routing = cli_alloc(bytes, 1);
    route(&shape, call->rank, routing, (float *)(routing + choices));
    if (!(layer->ids = shim_alloc(device, bytes)))
        cli_die(EXIT_FAILURE, "rank %d has no room for its routing: lower -e", call->rank);
    shim_copy(device, layer->ids, routing, bytes);
    shim_wait(device);
    free(routing);
    return layer;
}

void moe_run(const struct call *call)
{
    const struct moe_layer *layer = call->moe;
    const float *weights = (const float *)(layer->ids + layer->tokens * (size_t)options.top_k);
    cli_require(tutti_moe_dispatch(layer->moe, 0, call->send, NULL, layer->ids, weights, layer->tokens, call->stream));
    cli_require(
        tutti_moe_combine(layer->moe, 0, layer->rows, call->recv, layer->tokens, TUTTI_MOE_WEIGHTED, call->stream));
}

void moe_close(struct moe_layer *layer)
{
    if (!layer)
        return;
    cli_require(tutti_moe_destroy(layer->moe));
    shim_free(layer->device, layer->ids);
    free(layer);
}
