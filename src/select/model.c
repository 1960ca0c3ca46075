/* The calls of tutti.h that explain a choice without a communicator. They ask the chooser that one would have. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "device/multicast_object.h"
#include "init/comm.h"
#include "init/options.h"
#include "topo/topo.h"

/* A host that no topology describes. */
enum { ASSUMED_GPUS = 8, ASSUMED_PROCESSORS = 132 };

struct tutti_model {
    struct chooser chooser;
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
    model->chooser.cluster = (struct cluster){domains, model->firsts};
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

static tutti_status look_at_machine(struct domain_wishes *wishes, struct device **device, struct domain_path *path)
{
    tutti_status status = device_open(TUTTI_BACKEND_DEFAULT, TUTTI_CURRENT_DEVICE, 0, device);
    if (status != TUTTI_OK)
        return status;
    wishes->processors = (int)greatest((*device)->processors / divide_up(wishes->size, (*device)->backend->count()), 1);
    return paths_foresee(*device, wishes->size, path);
}

/* Ranks that may share no memory reach each other as if each had a host of its own. */
static bool keeps_ranks_apart(const struct device *device, struct domain_path path)
{
    return device && setting_integer(SETTING_SHM_DISABLE) && (!device->backend->streams || path.path == PATH_HOST);
}

/* A communicator would also try a sum. A machine that is not there has a switch if it has NVLink. */
static bool would_have_switch(const struct chooser *chooser, struct device *device)
{
    if (chooser->nvls == NVLS_OFF || chooser->cluster.domains > 1 || chooser->domain.size == 1)
        return false;
    if (chooser->nvls == NVLS_EMULATED)
        return true;
    if (!device)
        return chooser->domain.link == LINK_NVLINK;
    const struct multicast_functions *multicast = device->backend->multicast;
    return multicast && !multicast->obstacle(device) && chooser->domain.link != LINK_SHARED_GPU &&
           chooser->domain.link != LINK_PINNED;
}

static void cite_settings(tutti_model *model)
{
    static const enum setting deciding[] = {SETTING_ALGO,           SETTING_PROTO,
                                            SETTING_MIN_CTAS,       SETTING_MAX_CTAS,
                                            SETTING_REPRODUCIBLE,   SETTING_NVLS_ENABLE,
                                            SETTING_TUNER_PLUGIN,   SETTING_TUNING_FILE,
                                            SETTING_MSCCL_FILES,    SETTING_MSCCL_DIR,
                                            SETTING_MSCCL_ENABLE,   SETTING_MSCCL_FORCE,
                                            SETTING_MSCCLPP_ENABLE, SETTING_MSCCLPP_THRESHOLD,
                                            SETTING_P2P_DISABLE,    SETTING_P2P_LEVEL,
                                            SETTING_SHM_DISABLE,    SETTING_TOPO_FILE};
    for (size_t i = 0; i < sizeof deciding / sizeof *deciding; i++) {
        char line[512];
        const size_t used = strlen(model->settings);
        if (setting_cite(deciding[i], line, sizeof line))
            snprintf(model->settings + used, sizeof model->settings - used, "%s\n", line);
    }
}

static tutti_status build(tutti_model *model, const tutti_topo *topo, int ranks, int hosts)
{
    struct chooser *chooser = &model->chooser;
    tutti_options options;
    tutti_status status = options_resolve("tutti_model_create", NULL, &options);
    struct domain_path path = topo ? paths_of_topology(topo->domains) : (struct domain_path){.link = LINK_NVLINK};
    struct domain_wishes wishes = {
        path.link,          0,
        options.min_blocks, options.max_blocks ? (int)least(options.max_blocks, MAX_BLOCKS) : MAX_BLOCKS,
        ASSUMED_PROCESSORS, ranks};
    struct device *device = NULL;
    if (status == TUTTI_OK)
        status = place_ranks(model, topo, ranks, hosts ? hosts : 1, &wishes.size);
    if (status == TUTTI_OK && !topo && !hosts)
        status = look_at_machine(&wishes, &device, &path);
    const bool apart = status == TUTTI_OK && ranks > 1 && keeps_ranks_apart(device, path);
    if (apart) {
        wishes.size = 1;
        status = place_ranks(model, NULL, ranks, ranks, &wishes.size);
    }
    chooser->is_model = true;
    if (status == TUTTI_OK)
        status = chooser_read_settings(chooser, ranks);
    if (status != TUTTI_OK)
        return status;
    wishes.link = path.link;
    chooser->domain = cost_shape_domain(wishes);
    chooser->domain.uneven = path.uneven;
    chooser->domain.port_rate = path.port_rate;
    chooser->domain.adapter_rate = adapter_rate_of(topo);
    chooser->domain.network = apart ? NETWORK_TCP : chooser->domain.network;
    chooser->has_switch = would_have_switch(chooser, device);
    if ((status = chooser_start(chooser, device, 0)) != TUTTI_OK)
        return status;
    describe_hardware(&chooser->domain, device, model->hardware);
    cite_settings(model);
    model->verdict = (tutti_verdict){model->hardware, model->settings, .ranks = ranks,
                                     .domains = chooser->cluster.domains, .uniform = !chooser->domain.uneven};
    model->candidates = calloc(loaded_ways(chooser->loaded_count).first + 1, sizeof *model->candidates);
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
    chooser_close(&model->chooser);
    free(model->firsts);
    free(model->candidates);
    free(model);
}

static const char *word_reason(const struct chooser *chooser, const struct schedule *best)
{
    static const char *const reasons[] = {
        [BY_MODEL] = "it is predicted to be the fastest",
        [BY_SETTINGS] = "it is predicted to be the fastest of those that the settings allow",
        [BY_TABLE] = "the tuning table has it as the fastest",
        [BY_TUNER] = "the tuner plugin chose it",
        [BY_FILE] = "it is the first loaded plan that asks for this size",
    };
    if (best->passed_over)
        return "nothing that the settings allow can serve the call, so the choice is automatic";
    if (best->reason == BY_MODEL && best->way < FIRST_PLAN_WAY && !chooser->domain.uneven)
        return "the mesh goes first in a uniform domain, and this is predicted to be its fastest form";
    return reasons[best->reason];
}

/* It has no model of its own, so its time is that of the way that it would replace. */
static void weigh_switch(tutti_model *model, tutti_collective collective, const struct schedule *best)
{
    const char *ruled_out = chooser_objection_to_switch(&model->chooser, collective, best);
    if (!ruled_out) {
        model->verdict.winner = model->candidate_count;
        model->verdict.reason =
            "NCCL_NVLS_ENABLE gives it the sums and copies that would be staged, or that NCCL_ALGO leaves to it";
    }
    model->candidates[model->candidate_count++] = (tutti_candidate){
        way_name(NVLS_WAY), ruled_out, ruled_out ? 0 : best->microseconds, ruled_out ? 0 : best->blocks};
}

tutti_status tutti_model_explain(tutti_model *model, tutti_collective collective, uint64_t bytes,
                                 const tutti_verdict **verdict)
{
    if (!model || !verdict || (unsigned)collective >= CHOSEN_COLLECTIVES || bytes > MAX_BUFFER_BYTES)
        return fail(TUTTI_ERROR_ARGUMENT,
                    "%s: it needs a model, a collective up to all_to_all, a size that a buffer can have, and a place "
                    "for the verdict",
                    __func__);
    struct chooser *chooser = &model->chooser;
    const struct question question = {collective, divide_up(bytes, slices_of(collective, chooser_ranks(chooser))), 0};
    struct schedule best;
    const bool found = chooser_decide(chooser, question, (struct way_range){0, 0}, &best);
    model->verdict.winner = found ? best.way : -1;
    model->verdict.reason = found ? word_reason(chooser, &best) : "nothing can serve the call";
    model->candidate_count = loaded_ways(chooser->loaded_count).first;
    for (int way = 0; way < model->candidate_count; way++) {
        struct schedule schedule = {0};
        const char *ruled_out = chooser_try(chooser, question, way, &schedule);
        if (way == model->verdict.winner)
            schedule = best;
        else if (!ruled_out)
            ruled_out = chooser_objection(chooser, question, way);
        model->candidates[way] =
            (tutti_candidate){chooser_way_name(chooser, way), ruled_out, schedule.microseconds, schedule.blocks};
    }
    if (found && chooser->nvls != NVLS_OFF)
        weigh_switch(model, collective, &best);
    *verdict = &model->verdict;
    return TUTTI_OK;
}

const tutti_candidate *tutti_model_get_candidate(const tutti_model *model, int number)
{
    return model && number >= 0 && number < model->candidate_count ? &model->candidates[number] : NULL;
}
