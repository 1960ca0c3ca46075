/* The kernels get a queue and a state of their own, so that a failure leaves the communicator fit for the next path. */
#include "init/probe_kernels.h"
#include "mem/windows.h"

#include <stdlib.h>
#include <string.h>

#include "init/peer_info.h"
#include "kernels/image.h"
#include "select/select.h"

/* Counted from when every rank has launched, so a rank that is only late is not taken for a bad link. */
#define PROBE_TIMEOUT (10 * SECOND)

/* The buffers lie in the heap's lanes, which collectives do not use. The first words go as packets. */
enum { WORDS = MESSAGE_GRAIN, PACKET_WORDS = 256 };

struct kernel_probe {
    struct machine machine; /* of the domain alone, like the next two */
    int firsts[2];
    struct resources resources;
    struct queue *queue;
    struct state state;
    struct kernel_launch launch;
    uint32_t words[WORDS];
    char *buffer;
};

static bool domain_needs_kernels(const tutti_comm *comm, int domain)
{
    const struct paths *paths = &comm->paths;
    const int *first = paths->placement.members + paths->placement.cluster.firsts[domain],
              *end = paths->placement.members + paths->placement.cluster.firsts[domain + 1];
    if (!comm_is_asynchronous(comm) || end - first == 1 ||
        (paths->domains[domain].link == LINK_SHARED_GPU && comm->device->backend->kind == TUTTI_BACKEND_CUDA))
        return false;
    /* Only a group can launch for more ranks of one process than it has channels to their GPU. */
    for (const int *rank = first; rank < end; rank++) {
        const struct peer_info *card = &paths->infos[*rank];
        int siblings = 0;
        for (const int *other = first; other < end; other++)
            siblings += share_a_device(card, &paths->infos[*other]) && card->process == paths->infos[*other].process;
        if (siblings > card->channels)
            return false;
    }
    return true;
}

bool probe_needs_kernels(const tutti_comm *comm)
{
    for (int domain = 0; domain < comm->paths.placement.cluster.domains; domain++)
        if (domain_needs_kernels(comm, domain))
            return true;
    return false;
}

static uint32_t word_of(int member, uint32_t index)
{
    return ((uint32_t)member * WORDS + index + 1) * UINT32_C(0x9e3779b1);
}

static tutti_status prepare(tutti_comm *comm, const struct domain *shape, struct kernel_probe *probe)
{
    const struct paths *paths = &comm->paths;
    struct device *device = comm->device;
    tutti_status status = device->backend->open_queue(device, &kernels_image, sizeof(struct state),
                                                      sizeof(struct status_page), &probe->queue);
    if (status != TUTTI_OK)
        return status;
    const int rank = paths->placement.member, size = paths->placement.member_count;
    probe->machine = (struct machine){.domain = *shape, .cluster = {1, probe->firsts}};
    probe->machine.domain.size = probe->firsts[1] = size;
    probe->resources = (struct resources){.machine = &probe->machine,
                                          .rank = rank,
                                          .size = size,
                                          .device = device,
                                          .context = {.state = probe->queue->state,
                                                      .heap = comm->heaps.of[rank].address,
                                                      .layout = shape->layout,
                                                      .rank = rank,
                                                      .size = size,
                                                      .max_blocks = shape->max_blocks},
                                          .heaps = &comm->heaps,
                                          .regions = windows_regions(comm->windows)};

    struct state *state = &probe->state;
    state->status_page = probe->queue->status_page_on_device;
    state->timeout = state->late_after = UINT64_MAX;
    for (int member = 0; member < size; member++)
        state->heaps[member] = comm->heaps.of[member].address;
    for (int block = 0; block < MAX_BLOCKS; block++)
        state->progress[block].sequence = CALL_SLOTS;
    for (uint32_t i = 0; i < WORDS; i++)
        probe->words[i] = word_of(rank, i);
    probe->buffer = comm->heaps.of[rank].address + layout_lane_slot(&shape->layout, 0, 0, 0);
    status = device->backend->copy(device, probe->queue->state, state, sizeof *state);
    return status == TUTTI_OK ? device->backend->copy(device, probe->buffer, probe->words, sizeof probe->words)
                              : status;
}

static tutti_status launch_sum(struct kernel_probe *probe, void *stream, size_t first, size_t count,
                               struct id_range ids)
{
    char *buffer = probe->buffer + first * sizeof(uint32_t);
    const uint64_t bytes = count * sizeof(uint32_t);
    struct task task = {.call = {TUTTI_ALL_REDUCE, buffer, buffer, count, TUTTI_UINT32, TUTTI_SUM, .bytes = bytes,
                                 .send_bytes = bytes, .recv_bytes = bytes, .in_place = true}};
    if (!select_fastest(NULL, &probe->machine, &task.call, ids, &task.choice))
        return fail(TUTTI_ERROR_UNSUPPORTED, "the mesh cannot serve a trial all-reduce");
    struct kernel_launch *launch = &probe->launch;
    mesh_algorithm.build(&probe->resources, &task, 1, launch);
    return probe->queue->device->backend->launch(probe->queue, stream, launch->kernel, launch->grid,
                                                 &launch->arguments);
}

static tutti_status launch_sums(struct kernel_probe *probe)
{
    struct queue *queue = probe->queue;
    const struct stream_functions *streams = queue->device->backend->streams;
    void *stream = NULL;
    tutti_status status = streams->side_stream(queue, &stream);
    if (status != TUTTI_OK || (status = streams->begin(queue, stream, 0, false)) != TUTTI_OK)
        return status;
    status = launch_sum(probe, stream, 0, PACKET_WORDS, (struct id_range){ONESHOT_PACKETS, TWOSHOT_PACKETS + 1});
    if (status == TUTTI_OK)
        status = launch_sum(probe, stream, PACKET_WORDS, WORDS - PACKET_WORDS,
                            (struct id_range){TWOSHOT_STAGED, TWOSHOT_STAGED + 1});
    tutti_status ended = streams->end(queue, stream);
    return status != TUTTI_OK ? status : ended;
}

static bool has_lost_a_rank(tutti_comm *comm)
{
    bool lost = false;
    for (int rank = 0; rank < comm->size; rank++)
        lost |= health_has_departed(comm->health, rank);
    return lost;
}

/* Stops the kernels after `patience`, or once a peer is gone. Gives TUTTI_IN_PROGRESS if even then they do not end. */
static tutti_status await_sums(tutti_comm *comm, struct queue *queue, uint64_t patience, struct deadline deadline)
{
    uint64_t *alarm = &((struct status_page *)queue->status_page)->alarm, stopped = 0;
    tutti_status status;
    for (uint64_t start = clock_now(); (status = queue->device->backend->streams->poll(queue)) == TUTTI_IN_PROGRESS;) {
        const bool must_end = deadline_passed(deadline) || deadline_aborted(deadline);
        if (stopped && must_end && clock_now() - stopped > SECOND / 2)
            break;
        if (!stopped && (must_end || clock_now() - start >= patience || has_lost_a_rank(comm))) {
            __atomic_store_n(alarm, ALARM_ABORT, __ATOMIC_RELEASE); /* pairs with the load in look_around() */
            stopped = clock_now();
        }
        clock_sleep(least(20 * MICROSECOND + (clock_now() - start) / 8, 10 * MILLISECOND));
    }
    return status;
}

static tutti_status check_sums(const tutti_comm *comm, struct kernel_probe *probe, bool *sound)
{
    const struct status_page *status_page = probe->queue->status_page;
    tutti_status status = comm->device->backend->copy(comm->device, probe->words, probe->buffer, sizeof probe->words);
    for (uint32_t i = 0; i < WORDS && status == TUTTI_OK && *sound; i++) {
        uint32_t sum = 0;
        for (int member = 0; member < comm->paths.placement.member_count; member++)
            sum += word_of(member, i);
        *sound = probe->words[i] == sum;
    }
    if (!*sound)
        (void)fail(TUTTI_ERROR_DEVICE, "a trial all-reduce on rank %d %s", comm->rank,
                   status_page->fault.kind == FAULT_ABORTED ? "never saw what its peers wrote" : "gave a wrong sum");
    return status;
}

tutti_status probe_run_kernels(tutti_comm *comm, const struct domain *shape, struct deadline deadline, bool *sound)
{
    *sound = true;
    const bool takes_part = domain_needs_kernels(comm, comm->paths.placement.domain);
    struct kernel_probe *probe = aligned_alloc(alignof(struct kernel_probe), sizeof *probe);
    if (!probe)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot allocate its trial", comm->rank), deadline);
    memset(probe, 0, sizeof *probe);
    /* Preparing may wait for the kernels of a process's other ranks, so none has launched before all are through. */
    tutti_status status =
        bootstrap_agree(comm->bootstrap, takes_part ? prepare(comm, shape, probe) : TUTTI_OK, deadline);
    if (status == TUTTI_OK)
        status = bootstrap_agree(comm->bootstrap, takes_part ? launch_sums(probe) : TUTTI_OK, deadline);

    struct queue *queue = probe->queue;
    const uint64_t patience = least(PROBE_TIMEOUT, (uint64_t)(comm->options.timeout * SECOND) / 2);
    tutti_status ran = queue ? await_sums(comm, queue, status == TUTTI_OK ? patience : 0, deadline) : TUTTI_OK;
    if (ran == TUTTI_IN_PROGRESS) {
        /* They may yet run, so their memory must stay. */
        comm->heaps = (struct window){0};
        ran = fail(deadline_aborted(deadline) ? TUTTI_ERROR_ABORTED : TUTTI_ERROR_TIMEOUT,
                   "the trial kernels of rank %d did not get to run; others may be holding its GPU", comm->rank);
    } else if (queue) {
        if (status == TUTTI_OK && ran == TUTTI_OK)
            ran = check_sums(comm, probe, sound);
        comm->device->backend->close_queue(queue);
    }
    free(probe);
    return status == TUTTI_OK && ran != TUTTI_OK ? bootstrap_agree(comm->bootstrap, ran, deadline) : status;
}
