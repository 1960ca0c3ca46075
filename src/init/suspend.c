#include "init/suspend.h"

#include <stdlib.h>

#include "abi/p2p.h"
#include "bootstrap/gather.h"
#include "mem/multicast.h"
#include "proxy/remote_port.h"

/* ---- What is held ---- */

static struct mapping network_slots(const tutti_comm *comm)
{
    return comm->remote_port ? remote_port_view(comm->remote_port)->slots_on_device : (struct mapping){0};
}

struct footprint suspend_measure(const tutti_comm *comm)
{
    const struct backend *backend = comm->device->backend;
    const struct trace_bank trace = comm->resources.context.trace;
    uint64_t large =
        window_on_device(&comm->heaps).bytes + window_on_device(&comm->nvls).bytes + network_slots(comm).bytes;
    for (const struct scratch *scratch = comm->resources.scratch; scratch; scratch = scratch->next)
        large += scratch->mapping.bytes;
    uint64_t fixed = sizeof(struct state);
    if (backend->kind != TUTTI_BACKEND_CPU)
        fixed += trace.memory ? trace_bank_bytes(trace) : 0;
    else if (comm->remote_port)
        fixed += remote_port_view(comm->remote_port)->bytes - network_slots(comm).bytes;
    return backend->vacate ? (struct footprint){fixed, large} : (struct footprint){fixed + large, 0};
}

/* ---- Meeting ---- */

/* Counts are of the pieces of messages, and wrap. */
struct idle_rank {
    uint32_t resumes;
    uint32_t in_flight;       /* to other domains, less those from there that have come: the sum over all is true */
    uint32_t sent[MAX_RANKS]; /* to each member of its domain */
};

static uint32_t sum_of_lanes(const uint64_t counts[MAX_LANES])
{
    uint64_t sum = 0;
    for (int lane = 0; lane < MAX_LANES; lane++)
        sum += counts[lane];
    return (uint32_t)sum;
}

/* The load pairs with the network's store of a label, which follows its piece. */
static uint32_t count_in_flight(const tutti_comm *comm)
{
    if (!comm->remote_port)
        return 0;
    const struct remote_layout *layout = &comm->resources.remote.layout;
    const struct remote_lane *lanes = remote_lane_at(remote_port_view(comm->remote_port)->words_on_host, layout, 0, 0);
    uint64_t count = 0;
    for (const struct remote_lane *lane = lanes; lane < lanes + (layout->ranks << layout->lane_shift); lane++) {
        uint64_t step = lane->received;
        while ((__atomic_load_n(&lane->labels[step % LANE_SLOTS], __ATOMIC_ACQUIRE) & 0xff) == tag_of(step))
            step++;
        count += lane->sent - step;
    }
    return (uint32_t)count;
}

/* Collective. Returns once every rank is idle, and nothing is on its way through the network. The caller frees the
 * result, which is NULL after a failure. */
static struct idle_rank *meet(tutti_comm *comm, struct idle_rank mine, struct deadline deadline, tutti_status *status)
{
    for (;; clock_sleep(MILLISECOND)) {
        mine.in_flight = mine.resumes ? 0 : count_in_flight(comm);
        struct idle_rank *all = gather_all(comm->bootstrap, comm->size, &mine, sizeof mine, deadline, status);
        uint32_t in_flight = 0;
        for (int rank = 0; *status == TUTTI_OK && rank < comm->size; rank++) {
            in_flight += all[rank].in_flight;
            if (all[rank].resumes != all[0].resumes)
                *status = fail(TUTTI_ERROR_MISMATCH, "of rank 0 and rank %d, one suspends and one resumes", rank);
        }
        if (*status == TUTTI_OK && !in_flight)
            return all;
        free(all);
        if (*status != TUTTI_OK)
            return NULL;
        if ((*status = health_status(comm->health)) == TUTTI_OK && deadline_passed(deadline))
            *status =
                fail(TUTTI_ERROR_TIMEOUT, "rank %d cannot suspend: a message is stuck in the network", comm->rank);
    }
}

/* After a timeout the ranks are out of step. */
static tutti_status conclude(tutti_comm *comm, tutti_status status)
{
    if (status == TUTTI_ERROR_TIMEOUT)
        health_fail(comm->health, status, tutti_last_error());
    return status;
}

/* ---- Suspending ---- */

/* Between calls, packets and staged pieces mean nothing, and zeros are what their slots began as. */
static tutti_status keep_heap(const tutti_comm *comm, const struct state *state, const struct idle_rank *all,
                              struct snapshot *heap)
{
    const struct placement *placement = &comm->paths.placement;
    const struct layout *layout = &comm->resources.context.layout;
    tutti_status status = snapshot_keep(heap, 0, sizeof(struct heap));
    for (int member = 0; member < placement->member_count && status == TUTTI_OK; member++) {
        if (all[placement->neighbours[member]].sent[placement->member] == sum_of_lanes(state->received[member]))
            continue;
        status =
            snapshot_keep(heap, layout_packet_slot(layout, member, 0, 0), layout_packet_slot(layout, member + 1, 0, 0));
        if (status == TUTTI_OK)
            status =
                snapshot_keep(heap, layout_lane_slot(layout, member, 0, 0), layout_lane_slot(layout, member + 1, 0, 0));
    }
    const size_t programs = layout_programs(layout, placement->member_count);
    return status == TUTTI_OK ? snapshot_keep(heap, programs, heap->of.bytes) : status;
}

/* Of the network's slots, only those that hold a message. */
static tutti_status keep_slots(const tutti_comm *comm, struct snapshot *slots)
{
    const struct remote_layout *layout = &comm->resources.remote.layout;
    tutti_status status = TUTTI_OK;
    for (int rank = 0; comm->remote_port && rank < comm->size && status == TUTTI_OK; rank++) {
        const struct remote_lane *lane =
            remote_lane_at(remote_port_view(comm->remote_port)->words_on_host, layout, rank, 0);
        if ((lane->labels[lane->received % LANE_SLOTS] & 0xff) == tag_of(lane->received))
            status = snapshot_keep(slots, remote_lane_slot(layout, false, rank, 0),
                                   remote_lane_slot(layout, false, rank + 1, 0));
    }
    return status;
}

static tutti_status take_snapshots(tutti_comm *comm, const struct state *state, const struct idle_rank *all)
{
    struct suspension *kept = &comm->suspension;
    kept->heap = (struct snapshot){comm->device, window_on_device(&comm->heaps), NULL};
    kept->nvls = (struct snapshot){comm->device, window_on_device(&comm->nvls), NULL};
    kept->slots = (struct snapshot){comm->device, network_slots(comm), NULL};
    tutti_status status = keep_heap(comm, state, all, &kept->heap);
    if (status == TUTTI_OK)
        status = snapshot_keep(&kept->nvls, MULTICAST_WINDOW_BYTES, comm->nvls.bytes);
    return status == TUTTI_OK ? keep_slots(comm, &kept->slots) : status;
}

/* A graph that is replayed on a state that is not its own touches only the user's buffers, and poisons its output. */
static tutti_status set_owner(tutti_comm *comm, uint64_t owner)
{
    struct device *device = comm->device;
    struct progress progress[MAX_BLOCKS], *on_device = comm->resources.context.state->progress;
    tutti_status status = device->backend->copy(device, progress, on_device, sizeof progress);
    for (int block = 0; block < MAX_BLOCKS; block++)
        progress[block].owner = owner;
    if (status == TUTTI_OK)
        status = device->backend->copy(device, on_device, progress, sizeof progress);
    if (status != TUTTI_OK)
        health_fail(comm->health, status, tutti_last_error());
    return status;
}

/* What is vacant already stays so. */
static void vacate_all(tutti_comm *comm)
{
    struct device *device = comm->device;
    window_vacate(&comm->heaps);
    window_vacate(&comm->nvls);
    for (const struct scratch *scratch = comm->resources.scratch; scratch; scratch = scratch->next)
        device->backend->vacate(device, scratch->mapping);
    if (comm->remote_port)
        remote_port_withdraw_slots(comm->remote_port);
    if (network_slots(comm).bytes)
        device->backend->vacate(device, network_slots(comm));
}

/* Collective. */
static tutti_status prepare(tutti_comm *comm, tutti_status status, struct deadline deadline)
{
    struct device *device = comm->device;
    struct idle_rank mine = {0};
    struct state *state = aligned_alloc(alignof(struct state), sizeof *state);
    if (status == TUTTI_OK)
        status = state ? device->backend->copy(device, state, comm->resources.context.state, sizeof *state)
                       : fail_system("rank %d cannot allocate a copy of its state", comm->rank);
    for (int member = 0; state && status == TUTTI_OK && member < MAX_RANKS; member++)
        mine.sent[member] = sum_of_lanes(state->sent[member]);
    struct idle_rank *all = meet(comm, mine, deadline, &status);
    if (all && state && device->backend->vacate)
        status = bootstrap_agree(comm->bootstrap, take_snapshots(comm, state, all), deadline);
    free(all);
    free(state);
    return status;
}

tutti_status suspend_begin(tutti_comm *comm, tutti_status status)
{
    const struct deadline deadline = deadline_after(comm_timeout(comm), &comm->stop_init);
    if ((status = prepare(comm, status, deadline)) != TUTTI_OK) {
        suspension_free(&comm->suspension);
        return conclude(comm, status);
    }
    comm->suspension.is_on = true;
    health_close_heap(comm->health);
    status = set_owner(comm, NO_OWNER);
    if (status == TUTTI_OK && comm->device->backend->vacate)
        vacate_all(comm);
    /* A heap is free only once the last peer has let go of it. */
    status = bootstrap_agree(comm->bootstrap, status, deadline);
    if (status != TUTTI_OK)
        health_fail(comm->health, status, tutti_last_error());
    return status;
}

/* ---- Resuming ---- */

static tutti_status refill(struct device *device, enum memory_use use, struct mapping vacant)
{
    if (!vacant.bytes || !device->backend->remap)
        return TUTTI_OK;
    struct mapping fresh;
    tutti_status status = device->backend->create(device, use, vacant.bytes, &fresh);
    if (status != TUTTI_OK)
        return status;
    status = device->backend->remap(device, fresh, vacant);
    device->backend->unmap(device, fresh);
    return status;
}

/* What needs no peer. */
static tutti_status restore(tutti_comm *comm)
{
    const struct suspension *kept = &comm->suspension;
    tutti_status status = refill(comm->device, MEMORY_FOR_HEAP, network_slots(comm));
    for (const struct scratch *scratch = comm->resources.scratch; scratch && status == TUTTI_OK;
         scratch = scratch->next)
        status = refill(comm->device, MEMORY_FOR_USER, scratch->mapping);
    const struct snapshot *const snapshots[] = {&kept->heap, &kept->nvls, &kept->slots};
    for (int i = 0; i < 3 && status == TUTTI_OK; i++)
        status = snapshot_restore(snapshots[i]);
    return status == TUTTI_OK && comm->remote_port ? remote_port_publish_slots(comm->remote_port, kept->resumes)
                                                   : status;
}

/* Collective. */
static tutti_status refill_all(tutti_comm *comm, struct deadline deadline)
{
    comm->suspension.resumes++;
    tutti_status status = window_refill(&comm->memory, &comm->heaps, deadline);
    if (status == TUTTI_OK)
        status = window_refill(&comm->memory, &comm->nvls, deadline);
    if (status == TUTTI_OK)
        status = multicast_rebind(&comm->memory, &comm->nvls, deadline);
    if (status == TUTTI_OK)
        status = bootstrap_agree(comm->bootstrap, restore(comm), deadline);
    if (status != TUTTI_OK)
        vacate_all(comm);
    return status;
}

tutti_status suspend_end(tutti_comm *comm, tutti_status status)
{
    const struct deadline deadline = deadline_after(comm_timeout(comm), &comm->stop_init);
    free(meet(comm, (struct idle_rank){.resumes = true}, deadline, &status));
    if (status == TUTTI_OK && comm->device->backend->vacate)
        status = refill_all(comm, deadline);
    if (status != TUTTI_OK)
        return conclude(comm, status);
    suspension_free(&comm->suspension);
    comm->suspension.is_on = false;
    health_open_heap(comm->health);
    return set_owner(comm, comm->resources.context.serial);
}
