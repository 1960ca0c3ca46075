#include "init/connect.h"

#include <stdlib.h>
#include <string.h>

#include "abi/counters.h"
#include "algo/algorithm.h"
#include "algo/plan_set.h"
#include "base/settings.h"
#include "health/health.h"
#include "health/tracing.h"
#include "init/log_lines.h"
#include "init/net_setup.h"
#include "init/nvls_setup.h"
#include "init/peer_info.h"
#include "init/probe.h"
#include "kernels/image.h"
#include "kernels/prims/cpu/fold.h"
#include "mem/windows.h"
#include "plan/store.h"
#include "proxy/remote_port.h"

/* What each rank tells the others. */
struct card {
    int32_t backend, reserved;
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
    paths_settle(&((tutti_comm *)comm)->paths, pthread_self());
}

static bool has_failed(void *comm)
{
    return health_status(((tutti_comm *)comm)->health) != TUTTI_OK;
}

static void on_failure(void *comm, tutti_status status, const char *cause)
{
    health_report(((tutti_comm *)comm)->health, status, cause);
}

struct mem_context comm_mem_context(tutti_comm *comm)
{
    static const enum multicast_mode modes[] = {
        [NVLS_OFF] = MULTICAST_OFF, [NVLS_ON] = MULTICAST_ON, [NVLS_EMULATED] = MULTICAST_EMULATED};
    return (struct mem_context){.device = comm->device,
                                .queue = comm->queue,
                                .bootstrap = comm->bootstrap,
                                .placement = &comm->paths.placement,
                                .remote_port = comm->remote_port,
                                .trace = tracing_file(comm->tracing),
                                .multicast = modes[comm->machine.nvls],
                                .multicast_refusal = comm->nvls && *comm->nvls->reason ? comm->nvls->reason : NULL,
                                .timeout = (uint64_t)(comm->options.timeout * SECOND),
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
static tutti_status prepare(tutti_comm *comm, struct card **infos, struct timings *timings)
{
    comm->mixing = setting_integer(SETTING_GRAPH_MIXING);
    *infos = calloc(comm->size, sizeof **infos);
    tutti_status status = *infos
                              ? selector_create(&comm->machine, comm->size, false, &comm->selector)
                              : fail_system("rank %d cannot allocate its tables of %d ranks", comm->rank, comm->size);
    if (status == TUTTI_OK)
        status = windows_create(&comm->windows);
    end_phase(timings, INIT_ALLOC);
    if (status == TUTTI_OK)
        status = comm->device->backend->open_queue(comm->device, &kernels_image, sizeof(struct state),
                                                   sizeof(struct status_page), &comm->queue);
    end_phase(timings, INIT_KERNELS);
    return status;
}

/* A rank that could not prepare still joins, to tell the others why. */
static tutti_status join(tutti_comm *comm, const tutti_id *id, struct card **infos, struct timings *timings,
                         struct deadline deadline)
{
    tutti_status prepared = prepare(comm, infos, timings);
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

/* ---- The domains' shape. Every rank derives the same one from the same cards. ---- */

static tutti_status exchange_settings(tutti_comm *comm, struct card *infos, struct deadline deadline)
{
    struct card mine = {.backend = comm->device->backend->kind,
                        .min_blocks = comm->options.min_blocks,
                        .max_blocks = comm->options.max_blocks,
                        .digest = selector_digest(comm->selector)};
    tutti_status status = bootstrap_all_gather(comm->bootstrap, &mine, sizeof mine, infos, deadline);
    for (int rank = 1; status == TUTTI_OK && rank < comm->size; rank++) {
        if (infos[rank].backend != infos[0].backend)
            status = fail(TUTTI_ERROR_MISMATCH, "rank %d runs on the %s, but rank 0 does not (see TUTTI_DEVICE)", rank,
                          infos[rank].backend == TUTTI_BACKEND_CPU ? "CPU" : "GPU");
        else
            status = selector_compare(&infos[0].digest, &infos[rank].digest, rank);
    }
    return status;
}

/* Its shape serves for all. */
static int widest_domain(struct cluster cluster)
{
    const int *firsts = cluster.firsts;
    int widest = 0;
    for (int domain = 1; domain < cluster.domains; domain++)
        if (firsts[domain + 1] - firsts[domain] > firsts[widest + 1] - firsts[widest])
            widest = domain;
    return widest;
}

static void shape_domains(tutti_comm *comm, const struct card *infos)
{
    const struct paths *paths = &comm->paths;
    struct domain_limits limits = {.max_blocks = MAX_BLOCKS, .ranks = comm->size};
    for (int rank = 0; rank < comm->size; rank++) {
        limits.min_blocks = (int)greatest(limits.min_blocks, infos[rank].min_blocks);
        if (infos[rank].max_blocks)
            limits.max_blocks = (int)least(limits.max_blocks, infos[rank].max_blocks);
    }
    const struct domain *domain = &comm->machine.domain;
    comm->machine.domain = paths_shape(paths, widest_domain(paths->placement.cluster), limits);
    comm->machine.cluster = paths->placement.cluster;
    comm->remote = (struct remote){.layout = domain->remote, .rank = comm->rank};
    static atomic_uint serials;
    comm->context = (struct context){.state = comm->queue->state,
                                     .layout = domain->layout,
                                     .rank = paths->placement.member,
                                     .size = paths->placement.member_count,
                                     .max_blocks = domain->max_blocks,
                                     .serial = atomic_fetch_add(&serials, 1) + 1};
}

static tutti_status form_domains(tutti_comm *comm, const struct card *infos, struct timings *timings,
                                 struct deadline deadline)
{
    const struct domain *domain = &comm->machine.domain;
    tutti_status status = paths_propose(comm, deadline);
    end_phase(timings, INIT_TOPO);
    for (bool proven = false; status == TUTTI_OK && !proven;) {
        shape_domains(comm, infos);
        proven = comm->size == 1;
        const size_t heap_bytes =
            layout_programs(&domain->layout, comm->context.size) + store_bytes(plan_set_room(&comm->machine));
        if (!proven)
            status = probe_run(comm, domain, heap_bytes, deadline, &proven);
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
    /* A rank that spins keeps a core from another that could work. */
    bool crowded = comm->size * comm->context.max_blocks > comm->device->processors;
    *state = (struct state){.status_page = comm->queue->status_page_on_device,
                            .timeout = (uint64_t)(comm->options.timeout * SECOND),
                            .late_after = health_late_after(comm->health),
                            .spins = crowded ? 4 : 1000,
                            .isa = fold_best_isa()};
    if (comm->remote_port && !comm_is_asynchronous(comm)) {
        state->assist = remote_port_assist;
        state->remote_port = comm->remote_port;
    }
    comm->context.heap = comm->heaps.of[comm->context.rank].address;
    for (int member = 0; member < comm->context.size; member++) {
        state->heaps[member] = comm->heaps.of[member].address;
        state->ranks[member] = comm->paths.placement.neighbours[member];
    }
    for (int block = 0; block < MAX_BLOCKS; block++) {
        state->progress[block].sequence = FIRST_SEQUENCE;
        state->progress[block].owner = comm->context.serial;
        memset(&state->progress[block].round, FIRST_COUNTER_BYTE, sizeof(uint64_t));
    }
    state->tickets[0] = state->tickets[1] = FIRST_TICKET;
    memset(state->sent, FIRST_COUNTER_BYTE, sizeof state->sent);
    memset(state->received, FIRST_COUNTER_BYTE, sizeof state->received);
    tutti_status status = comm->device->backend->copy(comm->device, comm->context.state, state, sizeof *state);
    free(state);
    return status;
}

/* A tuning table may fit the hardware of only some ranks, and a tuner plugin may load on only some. */
static tutti_status agree_on_tuning_sources(tutti_comm *comm, struct deadline deadline)
{
    const struct tuning_sources mine = selector_tuning_sources(comm->selector);
    struct tuning_sources *all = calloc(comm->size, sizeof *all);
    if (!all)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot allocate its tables", comm->rank),
                               deadline);
    tutti_status status = bootstrap_all_gather(comm->bootstrap, &mine, sizeof mine, all, deadline);
    if (status == TUTTI_OK)
        status = selector_keep_tuning_sources(comm->selector, all);
    free(all);
    return status;
}

/* Once the context is final, and the network is open. */
static tutti_status open_algorithms(tutti_comm *comm)
{
    comm->resources = (struct resources){.machine = &comm->machine,
                                         .placement = &comm->paths.placement,
                                         .rank = comm->rank,
                                         .size = comm->size,
                                         .device = comm->device,
                                         .context = comm->context,
                                         .heaps = &comm->heaps,
                                         .regions = windows_regions(comm->windows),
                                         .remote = comm->remote,
                                         .domain_barrier = comm->domain_barrier};
    return algorithms_open(&comm->resources);
}

static tutti_status start(tutti_comm *comm, struct timings *timings, struct deadline deadline)
{
    health_start(comm->health, comm->bootstrap, &comm->paths.placement, &comm->context);
    comm->history = health_history(comm->health);
    comm->tracing = health_tracing(comm->health);
    end_phase(timings, INIT_REST);
    tutti_status status = comm->machine.domain.network ? net_setup_open(comm, deadline) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = write_state(comm);
    if (status == TUTTI_OK)
        status = open_algorithms(comm);
    if (status == TUTTI_OK)
        status = nvls_start(comm, deadline);
    const struct mem_context context = comm_mem_context(comm);
    windows_start(comm->windows, &context);
    end_phase(timings, INIT_CONNECTIONS);
    if (status == TUTTI_OK)
        status = selector_start(comm->selector, comm->device, bootstrap_hash(comm->bootstrap));
    end_phase(timings, INIT_GRAPHS);
    status = status == TUTTI_OK ? agree_on_tuning_sources(comm, deadline)
                                : bootstrap_agree(comm->bootstrap, status, deadline);
    end_phase(timings, INIT_ALLGATHERS);
    return status;
}

tutti_status connect_ranks(tutti_comm *comm, const tutti_id *id, struct deadline deadline)
{
    struct card *infos = NULL;
    struct timings timings = {.phase_start = clock_monotonic()};
    tutti_status status = join(comm, id, &infos, &timings, deadline);
    end_phase(&timings, INIT_BOOTSTRAP);
    if (status == TUTTI_OK) {
        log_init_start(comm);
        status = exchange_settings(comm, infos, deadline);
        end_phase(&timings, INIT_ALLGATHERS);
    }
    if (status == TUTTI_OK)
        status = form_domains(comm, infos, &timings, deadline);
    free(infos);
    if (status == TUTTI_OK)
        status = start(comm, &timings, deadline);
    if (status == TUTTI_OK)
        log_init_complete(comm, timings.seconds);
    return status;
}
