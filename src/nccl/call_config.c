/* The collectives that take an ncclCollConfig_t. Each sets the communicator's call options around the plain one. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "front.h"

enum { LIST_BYTES = 1024 };

/* NCCL's names by their beginnings, of which the first that matches counts. Any other word is one of Tutti's. */
static const struct {
    const char *beginning, *ours;
    bool only_to_allow;
} algorithms[] = {
    {"ring_simple", "ring-staged", false},
    {"ring_ll", "ring-packets", false},
    {"tree_simple", "tree-staged", false},
    {"tree_ll", "tree-packets", false},
    {"pat", "bruck", false},
    {"nvlstree", NULL, false},
    {"nvls", "nvls", false},
    {"collnet", NULL, false},
    /* Programs exclude NCCL's symmetric kernels for reasons that the mesh does not give. */
    {"symk", "mesh", true},
};

/* NULL if it stands for none of Tutti's. */
static const char *translate_word(const char *word, bool excludes)
{
    word += strncasecmp(word, "genk_", 5) == 0 ? 5 : 0;
    for (size_t i = 0; i < sizeof algorithms / sizeof *algorithms; i++)
        if (strncasecmp(word, algorithms[i].beginning, strlen(algorithms[i].beginning)) == 0)
            return excludes && algorithms[i].only_to_allow ? NULL : algorithms[i].ours;
    return word;
}

static ncclResult_t translate_list(const char *call, const ncclCollConfig_t *config, char list[LIST_BYTES])
{
    char words[LIST_BYTES / 4], *rest;
    if (snprintf(words, sizeof words, "%s", config->algSelection) >= (int)sizeof words)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: config.algSelection has more than %zu characters", call,
                          sizeof words - 1);
    const bool excludes = words[strspn(words, " ")] == '^';
    int length = snprintf(list, LIST_BYTES, "%s", excludes ? "^" : ""), count = 0;
    for (const char *word = strtok_r(words, "^, ", &rest); word; word = strtok_r(NULL, ", ", &rest), count++)
        if ((word = translate_word(word, excludes)))
            length += snprintf(list + length, LIST_BYTES - length, "%s%s", length > excludes ? "," : "", word);
    if (count && !length && config->forceAlgSelection)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: Tutti has none of the algorithms in config.algSelection, \"%s\"",
                          call, config->algSelection);
    return ncclSuccess;
}

static ncclResult_t set_options(const char *call, ncclComm_t comm, const ncclCollConfig_t *given)
{
    if (!given)
        return ncclSuccess;
    if (given->magic != NCCL_API_MAGIC)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: config was not started from NCCL_COLLCONFIG_INITIALIZER", call);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    memcpy(&config, given, given->size < sizeof config ? given->size : sizeof config);
    if (config.forceAlgSelection != 0 && config.forceAlgSelection != 1 &&
        config.forceAlgSelection != NCCL_CONFIG_UNDEF_INT)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: config.forceAlgSelection is %d; it must be 0 or 1", call,
                          config.forceAlgSelection);
    char list[LIST_BYTES] = "";
    tutti_call_options options = TUTTI_CALL_OPTIONS_INIT;
    options.algorithms = list;
    options.flags = config.forceAlgSelection ? 0 : TUTTI_MAY_FALL_BACK;
    options.launch_event = config.launchCompletionEvent;
    ncclResult_t result = front_blocks(call, config.minCTAs, config.maxCTAs, &options.min_blocks, &options.max_blocks);
    if (result == ncclSuccess && config.algSelection)
        result = translate_list(call, &config, list);
    return result == ncclSuccess ? front_result(tutti_comm_set_call_options(front_comm(comm), &options)) : result;
}

#define UNPACK(...) __VA_ARGS__

/* `parameters` and `arguments` are those that come between the type and the communicator. */
#define DEFINE(name, parameters, arguments)                                                                          \
    ncclResult_t name##Config(const void *send, void *recv, size_t count, ncclDataType_t type,                       \
                              UNPACK parameters ncclComm_t comm, NCCL_STREAM stream, const ncclCollConfig_t *config) \
    {                                                                                                                \
        ncclResult_t result = set_options(__func__, comm, config);                                                   \
        if (result != ncclSuccess)                                                                                   \
            return result;                                                                                           \
        result = p##name(send, recv, count, type, UNPACK arguments comm, stream);                                    \
        if (config)                                                                                                  \
            (void)tutti_comm_set_call_options(front_comm(comm), NULL);                                               \
        return result;                                                                                               \
    }                                                                                                                \
    FRONT_TWIN(name##Config)

DEFINE(ncclAllReduce, (ncclRedOp_t op, ), (op, ));
DEFINE(ncclReduceScatter, (ncclRedOp_t op, ), (op, ));
DEFINE(ncclReduce, (ncclRedOp_t op, int root, ), (op, root, ));
DEFINE(ncclAllGather, (), ());
DEFINE(ncclAlltoAll, (), ());
DEFINE(ncclBroadcast, (int root, ), (root, ));
DEFINE(ncclGather, (int root, ), (root, ));
DEFINE(ncclScatter, (int root, ), (root, ));
