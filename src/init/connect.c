#include "init/connect.h"

#include <stdlib.h>
#include <string.h>

#include "algo/algorithm.h"
#include "algo/plan_set.h"
#include "base/settings.h"
#include "health/fault.h"
#include "health/tracing.h"
#include "init/log_lines.h"
#include "init/net_setup.h"
#include "init/nvls_setup.h"
#include "init/probe.h"
#include "kernels/image.h"
#include "kernels/prims/cpu/fold.h"
#include "mem/regions.h"
#include "plan/store.h"
#include "proxy/dock.h"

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

/* What needs no peer. */
static tutti_status prepare(tutti_comm *comm, struct card **cards, struct timings *timings)
{
    struct departure *departures = calloc(comm->size, sizeof *departures);
    comm->mixing = setting_integer(SETTING_GRAPH_MIXING);
    *cards = calloc(comm->size, sizeof **cards);
    tutti_status status = departures && *cards
                              ? selector_create(&comm->machine, comm->size, false, &comm->selector)
                              : fail_system("rank %d cannot allocate its tables of %d ranks", comm->rank, comm->size);
    if (status == TUTTI_OK)
        status = regions_create(comm, &comm->regions);
    end_phase(timings, INIT_ALLOC);
    if (status == TUTTI_OK)
        status = comm->device->backend->open_queue(comm->device, &kernels_image, sizeof(struct state),
                                                   sizeof(struct watch), &comm->queue);
    end_phase(timings, INIT_KERNELS);
    pthread_mutex_lock(&comm->lock);
    comm->departures = departures;
    comm->watch = comm->queue ? comm->queue->watch : NULL;
    pthread_mutex_unlock(&comm->lock);
    if (status == TUTTI_OK)
        lateness_tick(comm);
    return status;
}

/* A rank that could not prepare still joins, to tell the others why. */
static tutti_status join(tutti_comm *comm, const tutti_id *id, struct card **cards, struct timings *timings,
                         struct deadline deadline)
{
    tutti_status prepared = prepare(comm, cards, timings);
    struct bootstrap_events events = fault_events(comm);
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

static tutti_status swap_cards(tutti_comm *comm, struct card *cards, struct deadline deadline)
{
    struct card mine = {.backend = comm->device->backend->kind,
                        .min_blocks = comm->options.min_blocks,
                        .max_blocks = comm->options.max_blocks,
                        .digest = selector_digest(comm->selector)};
    tutti_status status = bootstrap_all_gather(comm->bootstrap, &mine, sizeof mine, cards, deadline);
    for (int rank = 1; status == TUTTI_OK && rank < comm->size; rank++) {
        if (cards[rank].backend != cards[0].backend)
            status = fail(TUTTI_ERROR_MISMATCH, "rank %d runs on the %s, but rank 0 does not (see TUTTI_DEVICE)", rank,
                          cards[rank].backend == TUTTI_BACKEND_CPU ? "CPU" : "GPU");
        else
            status = selector_compare(&cards[0].digest, &cards[rank].digest, rank);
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

static void shape_domains(tutti_comm *comm, const struct card *cards)
{
    const struct paths *paths = &comm->paths;
    struct domain_wishes wishes = {.max_blocks = MAX_BLOCKS, .ranks = comm->size};
    for (int rank = 0; rank < comm->size; rank++) {
        wishes.min_blocks = (int)greatest(wishes.min_blocks, cards[rank].min_blocks);
        if (cards[rank].max_blocks)
            wishes.max_blocks = (int)least(wishes.max_blocks, cards[rank].max_blocks);
    }
    const struct domain *domain = &comm->machine.domain;
    comm->machine.domain = paths_shape(paths, widest_domain(paths->placement.cluster), wishes);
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

static tutti_status form_domains(tutti_comm *comm, const struct card *cards, struct timings *timings,
                                 struct deadline deadline)
{
    const struct domain *domain = &comm->machine.domain;
    tutti_status status = paths_propose(comm, deadline);
    end_phase(timings, INIT_TOPO);
    for (bool proven = false; status == TUTTI_OK && !proven;) {
        shape_domains(comm, cards);
        proven = comm->size == 1;
        const size_t heap_bytes =
            layout_programs(&domain->layout, comm->context.size) + store_bytes(plan_set_room(&comm->machine));
        if (!proven)
            status = trial_run(comm, domain, heap_bytes, deadline, &proven);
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
    *state = (struct state){.watch = comm->queue->watch_on_device,
                            .timeout = (uint64_t)(comm->options.timeout * SECOND),
                            .late_after = lateness_threshold(comm),
                            .spins = crowded ? 4 : 1000,
                            .isa = fold_best_isa()};
    if (comm->dock && !comm_is_asynchronous(comm)) {
        state->assist = dock_assist;
        state->dock = comm->dock;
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
static tutti_status agree_on_advisers(tutti_comm *comm, struct deadline deadline)
{
    const struct advisers mine = selector_advisers(comm->selector);
    struct advisers *all = calloc(comm->size, sizeof *all);
    if (!all)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot allocate its tables", comm->rank),
                               deadline);
    tutti_status status = bootstrap_all_gather(comm->bootstrap, &mine, sizeof mine, all, deadline);
    if (status == TUTTI_OK)
        status = selector_keep_advisers(comm->selector, all);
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
                                         .heaps = comm->heaps.of,
                                         .regions = comm->regions,
                                         .watch = comm->queue->watch_on_device,
                                         .remote = comm->remote,
                                         .meeting = comm->meeting};
    return algorithms_open(&comm->resources);
}

static tutti_status start(tutti_comm *comm, struct timings *timings, struct deadline deadline)
{
    fault_seat(comm);
    tracing_start(comm);
    end_phase(timings, INIT_REST);
    tutti_status status = comm->machine.domain.network ? docking_open(comm, deadline) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = write_state(comm);
    if (status == TUTTI_OK)
        status = open_algorithms(comm);
    if (status == TUTTI_OK)
        status = nvls_start(comm, deadline);
    end_phase(timings, INIT_CONNECTIONS);
    if (status == TUTTI_OK)
        status = selector_start(comm->selector, comm->device, bootstrap_hash(comm->bootstrap));
    end_phase(timings, INIT_GRAPHS);
    status =
        status == TUTTI_OK ? agree_on_advisers(comm, deadline) : bootstrap_agree(comm->bootstrap, status, deadline);
    end_phase(timings, INIT_ALLGATHERS);
    return status;
}

tutti_status connect_ranks(tutti_comm *comm, const tutti_id *id, struct deadline deadline)
{
    struct card *cards = NULL;
    struct timings timings = {.phase_start = clock_monotonic()};
    tutti_status status = join(comm, id, &cards, &timings, deadline);
    end_phase(&timings, INIT_BOOTSTRAP);
    if (status == TUTTI_OK) {
        log_init_start(comm);
        status = swap_cards(comm, cards, deadline);
        end_phase(&timings, INIT_ALLGATHERS);
    }
    if (status == TUTTI_OK)
        status = form_domains(comm, cards, &timings, deadline);
    free(cards);
    if (status == TUTTI_OK)
        status = start(comm, &timings, deadline);
    if (status == TUTTI_OK)
        log_init_complete(comm, timings.seconds);
    return status;
}
