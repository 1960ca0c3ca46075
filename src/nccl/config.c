/* ncclConfig_t, which has grown with NCCL's releases: the caller's `size` and `version` say which fields it has. */
#include <stdbool.h>
#include <string.h>

#include "front.h"

static bool is_set(int field)
{
    return field != NCCL_CONFIG_UNDEF_INT;
}

static ncclConfig_t known_fields(const ncclConfig_t *given)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.magic = 0;
    memcpy(&config, given, given->size < sizeof config ? given->size : sizeof config);
    if (config.version < NCCL_VERSION(2, 14, 0))
        config.blocking = NCCL_CONFIG_UNDEF_INT;
    if (config.version < NCCL_VERSION(2, 17, 0))
        config.minCTAs = config.maxCTAs = NCCL_CONFIG_UNDEF_INT;
    return config;
}

static ncclResult_t check(const char *call, const ncclConfig_t *config)
{
    if (config->magic != NCCL_API_MAGIC)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: config was not started from NCCL_CONFIG_INITIALIZER", call);
    if (is_set(config->blocking) && config->blocking != 0 && config->blocking != 1)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: config.blocking is %d; it must be 0 or 1", call, config->blocking);
    return ncclSuccess;
}

ncclResult_t front_blocks(const char *call, int min_ctas, int max_ctas, int *min_blocks, int *max_blocks)
{
    if (is_set(min_ctas) && min_ctas < 1)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: config.minCTAs is %d; it must be at least 1", call, min_ctas);
    if (is_set(max_ctas) && max_ctas < 1)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: config.maxCTAs is %d; it must be at least 1", call, max_ctas);
    if (is_set(max_ctas) && min_ctas > max_ctas)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: config.minCTAs is %d, which is above maxCTAs, %d", call, min_ctas,
                          max_ctas);
    *min_blocks = is_set(min_ctas) ? min_ctas : 0;
    *max_blocks = is_set(max_ctas) ? max_ctas : 0;
    return ncclSuccess;
}

ncclResult_t front_options(const char *call, const ncclConfig_t *config, tutti_options *options)
{
    *options = (tutti_options)TUTTI_OPTIONS_INIT;
    options->flags = TUTTI_AWAIT_LATE_PEERS | TUTTI_MATCH_BYTES | TUTTI_BLOCK_AS_PARENT;
    if (!config)
        return ncclSuccess;
    ncclConfig_t known = known_fields(config);
    ncclResult_t result = check(call, &known);
    if (result != ncclSuccess)
        return result;
    options->nonblocking = known.blocking == 0;
    options->name = known.commName;
    return front_blocks(call, known.minCTAs, known.maxCTAs, &options->min_blocks, &options->max_blocks);
}
