/* The calls of tutti.h that explain a choice without a communicator. They ask the selector that one would have. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "algo/plan_set.h"
#include "api/options.h"
#include "base/error.h"
#include "base/settings.h"
#include "device/multicast_object.h"
#include "init/paths.h"
#include "select/select.h"
#include "select/selector.h"
#include "topo/topo.h"

/* A host that no topology describes. */
enum { ASSUMED_GPUS = 8, ASSUMED_PROCESSORS = 132 };

struct tutti_model {
    struct machine machine;
    struct selector *selector;
    int *firsts;
    tutti_verdict verdict;
    tutti_candidate *candidates;
    int candidate_count;
    char hardware[HARDWARE_BYTES], settings[4096];
};

/* Each host's ranks fill its domains in order. */
static tutti_status place_ranks(tutti_model *model, const tutti_topo *topo, int ranks, int hosts, int *largest)
{
    int domains = 0;
    for (int host = 0; host < hosts; host++) {
        int left = ranks / hosts + (host < ranks % hosts);
        if (left > (topo ? topo->gpu_count : MAX_RANKS))
            return fail(TUTTI_ERROR_ARGUMENT, "%d ranks are too many for one host, which has room for %d", left,
                        topo ? topo->gpu_count : MAX_RANKS);
        for (int i = 0; left > 0; i++, domains++) {
            const int size =
                (int)least(least(left, MAX_RANKS), topo && i < topo->domain_count ? topo->domains[i].gpu_count : left);
            model->firsts[domains + 1] = model->firsts[domains] + size;
            *largest = (int)greatest(*largest, size);
            left -= size;
        }
    }
    model->machine.cluster = (struct cluster){domains, model->firsts};
    return TUTTI_OK;
}

static double adapter_rate_of(const tutti_topo *topo)
{
    const double per_microsecond = 1e3;
    double rate = 0;
    for (int i = 0; topo && i < topo->adapter_count; i++)
        rate += topo_adapter_rate(&topo->nodes[topo->adapters[i]]) * per_microsecond / topo->gpu_count;
    return rate;
}

static tutti_status look_at_machine(struct domain_limits *limits, struct device **device, struct domain_path *path)
{
    tutti_status status = device_open(TUTTI_BACKEND_DEFAULT, TUTTI_CURRENT_DEVICE, 0, device);
    if (status != TUTTI_OK)
        return status;
    limits->processors = (int)greatest((*device)->processors / divide_up(limits->size, (*device)->backend->count()), 1);
    return paths_predict(*device, limits->size, path);
}

/* Ranks that may share no memory reach each other as if each had a host of its own. */
static bool keeps_ranks_apart(const struct device *device, struct domain_path path)
{
    return device && setting_integer(SETTING_SHM_DISABLE) && (!device->backend->streams || path.path == PATH_HOST);
}

/* A communicator would also try a sum. A machine that is not there has a switch if it has NVLink. */
static bool would_have_switch(const struct machine *machine, struct device *device)
{
    if (machine->nvls == NVLS_OFF || machine->cluster.domains > 1 || machine->domain.size == 1)
        return false;
    if (machine->nvls == NVLS_EMULATED)
        return true;
    if (!device)
        return machine->domain.link == LINK_NVLINK;
    const struct multicast_functions *multicast = device->backend->multicast;
    return multicast && !multicast->obstacle(device) && machine->domain.link != LINK_SHARED_GPU &&
           machine->domain.link != LINK_PINNED;
}

static void cite_settings(tutti_model *model)
{
    static const enum setting deciding[] = {
        SETTING_ALGO,         SETTING_PROTO,          SETTING_MIN_CTAS,          SETTING_MAX_CTAS,
        SETTING_REPRODUCIBLE, SETTING_NVLS_ENABLE,    SETTING_CROSS_NIC,         SETTING_TUNER_PLUGIN,
        SETTING_TUNING_FILE,  SETTING_MSCCL_FILES,    SETTING_MSCCL_DIR,         SETTING_MSCCL_ENABLE,
        SETTING_MSCCL_FORCE,  SETTING_MSCCLPP_ENABLE, SETTING_MSCCLPP_THRESHOLD, SETTING_P2P_DISABLE,
        SETTING_P2P_LEVEL,    SETTING_SHM_DISABLE,    SETTING_TOPO_FILE};
    for (size_t i = 0; i < sizeof deciding / sizeof *deciding; i++) {
        char line[512];
        const size_t used = strlen(model->settings);
        if (setting_cite(deciding[i], line, sizeof line))
            snprintf(model->settings + used, sizeof model->settings - used, "%s\n", line);
    }
}

static tutti_status build(tutti_model *model, const tutti_topo *topo, int ranks, int hosts)
{
    struct machine *machine = &model->machine;
    tutti_options options;
    tutti_status status = options_resolve("tutti_model_create", NULL, &options);
    struct domain_path path = topo ? paths_of_topology(topo, topo->domains) : (struct domain_path){.link = LINK_NVLINK};
    struct domain_limits limits = {
        path.link,          0,
        options.min_blocks, options.max_blocks ? (int)least(options.max_blocks, MAX_BLOCKS) : MAX_BLOCKS,
        ASSUMED_PROCESSORS, ranks};
    struct device *device = NULL;
    if (status == TUTTI_OK)
        status = place_ranks(model, topo, ranks, hosts ? hosts : 1, &limits.size);
    if (status == TUTTI_OK && !topo && !hosts)
        status = look_at_machine(&limits, &device, &path);
    const bool apart = status == TUTTI_OK && ranks > 1 && keeps_ranks_apart(device, path);
    if (apart) {
        limits.size = 1;
        status = place_ranks(model, NULL, ranks, ranks, &limits.size);
    }
    if (status == TUTTI_OK)
        status = selector_create(machine, ranks, true, &model->selector);
    if (status != TUTTI_OK)
        return status;
    limits.link = path.link;
    machine->domain = domain_shape(limits);
    machine->domain.uneven = path.uneven;
    machine->domain.part = cluster_part(machine->cluster, path.part);
    machine->domain.port_rate = path.port_rate;
    machine->domain.adapter_rate = adapter_rate_of(topo);
    machine->domain.network = apart ? NETWORK_TCP : machine->domain.network;
    machine->has_switch = would_have_switch(machine, device);
    if ((status = selector_start(model->selector, device, 0)) != TUTTI_OK)
        return status;
    table_name_hardware(&machine->domain, device, model->hardware);
    cite_settings(model);
    model->verdict = (tutti_verdict){model->hardware, model->settings, .ranks = ranks,
                                     .domains = machine->cluster.domains, .uniform = !machine->domain.uneven};
    model->candidates = calloc(plan_set_end(machine->plans) + 1, sizeof *model->candidates);
    return model->candidates ? TUTTI_OK : fail_system("cannot allocate a model");
}

tutti_status tutti_model_create(int ranks, int hosts, const struct tutti_topo *topo, tutti_model **model)
{
    if (!model)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: model is NULL", __func__);
    if (topo && !topo->domain_count)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: the topology has no GPU", __func__);
    const int64_t per_host = topo ? topo->gpu_count : ASSUMED_GPUS,
                  all = ranks ? ranks : per_host * (hosts ? hosts : 1);
    if (hosts < 0 || all < 1 || all < hosts || all > MAX_CLUSTER_RANKS)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: each host needs a rank, and there can be at most %d ranks", __func__,
                    MAX_CLUSTER_RANKS);
    if (!hosts && all > (topo ? per_host : MAX_RANKS))
        hosts = (int)divide_up(all, per_host);
    tutti_model *made = calloc(1, sizeof *made);
    tutti_status status = made && (made->firsts = calloc(all + 1, sizeof(int)))
                              ? build(made, topo, (int)all, hosts)
                              : fail_system("cannot allocate a model");
    if (status == TUTTI_OK)
        *model = made;
    else
        tutti_model_destroy(made);
    return status;
}

void tutti_model_destroy(tutti_model *model)
{
    if (!model)
        return;
    selector_destroy(model->selector);
    free(model->firsts);
    free(model->candidates);
    free(model);
}

tutti_status tutti_model_explain(tutti_model *model, tutti_collective collective, uint64_t bytes,
                                 const tutti_verdict **verdict)
{
    if (!model || !verdict || !tutti_collective_name(collective) || collective == TUTTI_BARRIER ||
        bytes > MAX_BUFFER_BYTES)
        return fail(TUTTI_ERROR_ARGUMENT,
                    "%s: it needs a model, a collective that moves data, a size that a buffer can have, and a place "
                    "for the verdict",
                    __func__);
    const struct call call = {.collective = collective,
                              .type = TUTTI_FLOAT32,
                              .op = TUTTI_SUM,
                              .bytes = divide_up(bytes, slices_of(collective, machine_ranks(&model->machine)))};
    model->candidate_count =
        select_explain(selector_policy(model->selector), &model->machine, &call, &model->verdict, model->candidates);
    *verdict = &model->verdict;
    return TUTTI_OK;
}

const tutti_candidate *tutti_model_get_candidate(const tutti_model *model, int number)
{
    return model && number >= 0 && number < model->candidate_count ? &model->candidates[number] : NULL;
}
