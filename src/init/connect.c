#include "init/connect.h"

#include <stdlib.h>
#include <string.h>

#include "abi/counters.h"
#include "algo/algorithm.h"
#include "algo/plan_set.h"
#include "base/settings.h"
#include "bootstrap/gather.h"
#include "health/tracing.h"
#include "init/log_lines.h"
#include "init/net_setup.h"
#include "init/nvls_setup.h"
#include "init/probe.h"
#include "kernels/image.h"
#include "kernels/prims/cpu/fold.h"
#include "mem/windows.h"
#include "plan/store.h"
#include "proxy/remote_port.h"

/* What all ranks must agree on, or make one shape of. */
struct rank_settings {
    int32_t backend, members;
    int32_t min_blocks, max_blocks;
    struct selector_digest digest;
};

struct timings {
    uint64_t phase_start;
    double seconds[INIT_PHASES];
};

static void end_phase(struct timings *timings, enum init_phase phase)
{
    const uint64_t now = clock_monotonic();
    timings->seconds[phase] += (double)(now - timings->phase_start) / SECOND;
    timings->phase_start = now;
}

static const unsigned char *device_uuid(void *comm, int rank)
{
    return ((tutti_comm *)comm)->paths.infos[rank].uuid;
}

static void move_near_device(void *comm)
{
    paths_set_affinity(&((tutti_comm *)comm)->paths, pthread_self());
}

static bool has_failed(void *comm)
{
    return health_status(((tutti_comm *)comm)->health) != TUTTI_OK;
}

static void on_failure(void *comm, tutti_status status, const char *cause)
{
    health_report(((tutti_comm *)comm)->health, status, cause);
}

/* As far as init has come. */
static void fill_mem_context(tutti_comm *comm)
{
    static const enum multicast_mode modes[] = {
        [NVLS_OFF] = MULTICAST_OFF, [NVLS_ON] = MULTICAST_ON, [NVLS_EMULATED] = MULTICAST_EMULATED};
    comm->memory = (struct mem_context){.device = comm->device,
                                        .queue = comm->queue,
                                        .bootstrap = comm->bootstrap,
                                        .placement = &comm->paths.placement,
                                        .remote_port = comm->remote_port,
                                        .trace = tracing_file(comm->tracing),
                                        .multicast = modes[comm->machine.nvls],
                                        .timeout = comm_timeout(comm),
                                        .late_after = health_late_after(comm->health),
                                        .abort = &comm->stop_init,
                                        .generation = comm->generation,
                                        .owner = comm,
                                        .device_uuid = device_uuid,
                                        .move_near_device = comm->paths.gpu >= 0 ? move_near_device : NULL,
                                        .has_failed = has_failed,
                                        .on_failure = on_failure};
}

/* What needs no peer. */
static tutti_status prepare(tutti_comm *comm, struct timings *timings)
{
    comm->mixing = setting_integer(SETTING_GRAPH_MIXING);
    comm->paths = (struct paths){.device = comm->device, .placement = {.rank = comm->rank, .size = comm->size}};
    comm->resources =
        (struct resources){&comm->machine,        &comm->paths.placement,     comm->rank, comm->size, comm->device,
                           .heaps = &comm->heaps, .regions = regions_create()};
    comm->windows = windows_create(&comm->memory, comm->resources.regions);
    comm->targets = (struct targets){
        .context = &comm->memory, .regions = comm->resources.regions, .lock = PTHREAD_MUTEX_INITIALIZER};
    tutti_status status = comm->resources.regions && comm->windows
                              ? selector_create(&comm->machine, comm->size, false, &comm->selector)
                              : fail_system("rank %d cannot allocate its table of windows", comm->rank);
    end_phase(timings, INIT_ALLOC);
    if (status == TUTTI_OK)
        status = comm->device->backend->open_queue(comm->device, &kernels_image, sizeof(struct state),
                                                   sizeof(struct status_page), &comm->queue);
    end_phase(timings, INIT_KERNELS);
    return status;
}

/* A rank that could not prepare still joins, to tell the others why. */
static tutti_status join(tutti_comm *comm, const tutti_id *id, struct timings *timings, struct deadline deadline)
{
    tutti_status prepared = prepare(comm, timings);
    struct bootstrap_events events;
    if (prepared == TUTTI_OK)
        prepared = health_prepare(comm->health, comm->queue, &events);
    char cause[STATUS_TEXT_BYTES];
    strcpy(cause, tutti_last_error());
    tutti_status status =
        bootstrap_join(id, comm->rank, comm->size, prepared == TUTTI_OK ? &events : NULL, deadline, &comm->bootstrap);
    if (prepared == TUTTI_OK)
        return status;
    status_repeat(prepared, cause);
    return status == TUTTI_OK ? bootstrap_agree(comm->bootstrap, prepared, deadline) : prepared;
}

/* ---- The domains' shape. Every rank derives the same one from the same settings. ---- */

/* Narrows the limits to those that every rank asks for. */
static tutti_status exchange_settings(tutti_comm *comm, struct domain_limits *limits, struct deadline deadline)
{
    const struct rank_settings mine = {comm->device->backend->kind, comm->members, comm->options.min_blocks,
                                       comm->options.max_blocks, selector_digest(comm->selector)};
    tutti_status status = TUTTI_OK;
    struct rank_settings *all = gather_all(comm->bootstrap, comm->size, &mine, sizeof mine, deadline, &status);
    for (int rank = 0; status == TUTTI_OK && rank < comm->size; rank++) {
        if (all[rank].backend != all[0].backend)
            status = fail(TUTTI_ERROR_MISMATCH, "rank %d runs on the %s, but rank 0 does not (see TUTTI_DEVICE)", rank,
                          all[rank].backend == TUTTI_BACKEND_CPU ? "CPU" : "GPU");
        else
            status = selector_compare(&all[0].digest, &all[rank].digest, rank);
        limits->min_blocks = (int)greatest(limits->min_blocks, all[rank].min_blocks);
        if (all[rank].max_blocks)
            limits->max_blocks = (int)least(limits->max_blocks, all[rank].max_blocks);
    }
    if (status == TUTTI_OK)
        bootstrap_note_growth(comm->bootstrap, all[0].members);
    free(all);
    return status;
}

/* The shape of the largest serves for all. */
static void shape_domains(tutti_comm *comm, struct domain_limits limits)
{
    const struct paths *paths = &comm->paths;
    const struct cluster cluster = comm->machine.cluster = paths->placement.cluster;
    int largest = 0;
    for (int domain = 1; domain < cluster.domains; domain++)
        if (domain_size(cluster, domain) > domain_size(cluster, largest))
            largest = domain;
    const struct domain *domain = &comm->machine.domain;
    comm->machine.domain = paths_shape(paths, largest, limits);
    comm->resources.remote = (struct remote){.layout = domain->remote, .rank = comm->rank};
    static atomic_uint serials;
    comm->resources.context = (struct context){.state = comm->queue->state,
                                               .layout = domain->layout,
                                               .rank = paths->placement.member,
                                               .size = paths->placement.member_count,
                                               .max_blocks = domain->max_blocks,
                                               .serial = atomic_fetch_add(&serials, 1) + 1};
}

static tutti_status form_domains(tutti_comm *comm, struct domain_limits limits, struct timings *timings,
                                 struct deadline deadline)
{
    const struct domain *domain = &comm->machine.domain;
    tutti_status status = paths_propose(&comm->paths, comm->bootstrap, comm->creator, deadline);
    fill_mem_context(comm);
    end_phase(timings, INIT_TOPO);
    for (bool proven = false; status == TUTTI_OK && !proven;) {
        shape_domains(comm, limits);
        proven = comm->size == 1;
        const size_t heap_bytes =
            layout_programs(&domain->layout, comm->resources.context.size) + store_bytes(plan_set_room(&comm->machine));
        if (!proven)
            status = probe_run(comm, heap_bytes, deadline, &proven);
    }
    end_phase(timings, INIT_CONNECTIONS);
    return status;
}

/* ---- The kernels' state ---- */

static tutti_status write_state(tutti_comm *comm)
{
    struct state *state = aligned_alloc(alignof(struct state), sizeof *state);
    if (!state)
        return fail_system("rank %d cannot allocate its state", comm->rank);
    struct context *context = &comm->resources.context;
    /* A rank that spins keeps a core from another that could work. */
    bool crowded = comm->size * context->max_blocks > comm->device->processors;
    *state = (struct state){.status_page = comm->queue->status_page_on_device,
                            .timeout = comm_timeout(comm),
                            .late_after = health_late_after(comm->health),
                            .spins = crowded ? 4 : 1000,
                            .isa = fold_best_isa()};
    if (comm->remote_port && !comm_is_asynchronous(comm)) {
        state->assist = remote_port_assist;
        state->remote_port = comm->remote_port;
    }
    context->heap = comm->heaps.of[context->rank].address;
    for (int member = 0; member < context->size; member++) {
        state->heaps[member] = comm->heaps.of[member].address;
        state->ranks[member] = comm->paths.placement.neighbours[member];
    }
    for (int block = 0; block < MAX_BLOCKS; block++) {
        state->progress[block].sequence = FIRST_SEQUENCE;
        state->progress[block].owner = context->serial;
        memset(&state->progress[block].round, FIRST_COUNTER_BYTE, sizeof(uint64_t));
    }
    state->tickets[0] = state->tickets[1] = FIRST_TICKET;
    memset(state->sent, FIRST_COUNTER_BYTE, sizeof state->sent);
    memset(state->received, FIRST_COUNTER_BYTE, sizeof state->received);
    tutti_status status = comm->device->backend->copy(comm->device, context->state, state, sizeof *state);
    free(state);
    return status;
}

static tutti_status start(tutti_comm *comm, struct timings *timings, struct deadline deadline)
{
    health_start(comm->health, comm->bootstrap, &comm->paths.placement, &comm->resources.context);
    comm->history = health_history(comm->health);
    comm->tracing = health_tracing(comm->health);
    end_phase(timings, INIT_REST);
    tutti_status status = comm->machine.domain.network ? net_setup_open(comm, deadline) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = write_state(comm);
    if (status == TUTTI_OK)
        status = algorithms_open(&comm->resources);
    fill_mem_context(comm);
    if (status == TUTTI_OK)
        status = nvls_setup(comm, deadline);
    regions_start(comm->resources.regions, &comm->memory);
    end_phase(timings, INIT_CONNECTIONS);
    if (status == TUTTI_OK)
        status = selector_start(comm->selector, comm->device, bootstrap_hash(comm->bootstrap));
    end_phase(timings, INIT_GRAPHS);
    status = selector_agree(comm->selector, comm->bootstrap, status, deadline);
    end_phase(timings, INIT_ALLGATHERS);
    return status;
}

tutti_status connect_ranks(tutti_comm *comm, const tutti_id *id, struct deadline deadline)
{
    struct domain_limits limits = {.max_blocks = MAX_BLOCKS, .ranks = comm->size};
    struct timings timings = {.phase_start = clock_monotonic()};
    tutti_status status = join(comm, id, &timings, deadline);
    end_phase(&timings, INIT_BOOTSTRAP);
    if (status == TUTTI_OK) {
        log_init_start(comm);
        status = exchange_settings(comm, &limits, deadline);
        end_phase(&timings, INIT_ALLGATHERS);
    }
    struct net_plugin *plugin = status == TUTTI_OK ? net_setup_hold_plugin(comm) : NULL;
    if (status == TUTTI_OK)
        status = form_domains(comm, limits, &timings, deadline);
    if (status == TUTTI_OK)
        status = start(comm, &timings, deadline);
    net_setup_release_plugin(comm, plugin);
    if (status == TUTTI_OK)
        log_init_complete(comm, timings.seconds);
    return status;
}
