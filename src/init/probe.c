#include "init/probe.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi/counters.h"
#include "bootstrap/gather.h"
#include "kernels/image.h"
#include "select/select.h"

enum { PROBE_WORDS = 512, PROBE_BYTES = PROBE_WORDS * sizeof(uint64_t) };

/* A rank's own finding. From REFUSED on, its thread's last error has the details. */
enum finding { SOUND, SILENT, UNREACHABLE, REFUSED, DAMAGED };

static char *own_heap(const tutti_comm *comm)
{
    return comm->heaps.of[comm->paths.placement.member].address;
}

/* ---- Copies ---- */

/* Each sender has a row in the staging region, which holds no flags. */
static char *row(const tutti_comm *comm, int receiver, int sender)
{
    return comm->heaps.of[receiver].address + layout_staging_half(&comm->machine.domain.layout, 0) +
           sender * PROBE_BYTES;
}

static void pattern(const tutti_comm *comm, int sender, uint64_t words[PROBE_WORDS])
{
    for (uint64_t i = 0; i < PROBE_WORDS; i++)
        words[i] =
            (bootstrap_hash(comm->bootstrap) + (uint64_t)sender * PROBE_WORDS + i) * UINT64_C(0x9e3779b97f4a7c15);
}

static tutti_status send_rows(tutti_comm *comm)
{
    const int self = comm->paths.placement.member;
    uint64_t words[PROBE_WORDS];
    pattern(comm, self, words);
    char *own = row(comm, self, self);
    tutti_status status = comm->device->backend->copy(comm->device, own, words, PROBE_BYTES);
    for (int peer = 0; peer < comm->paths.placement.member_count && status == TUTTI_OK; peer++)
        if (peer != self)
            status = comm->device->backend->copy(comm->device, row(comm, peer, self), own, PROBE_BYTES);
    return status;
}

static tutti_status check_rows(tutti_comm *comm, enum finding *finding)
{
    const struct placement *placement = &comm->paths.placement;
    for (int peer = 0; peer < placement->member_count; peer++) {
        uint64_t expected[PROBE_WORDS], got[PROBE_WORDS];
        pattern(comm, peer, expected);
        tutti_status status =
            comm->device->backend->copy(comm->device, got, row(comm, placement->member, peer), PROBE_BYTES);
        if (status != TUTTI_OK)
            return status;
        if (peer != placement->member && memcmp(got, expected, PROBE_BYTES) != 0) {
            (void)fail(TUTTI_ERROR_DEVICE, "what rank %d wrote to rank %d was lost or damaged",
                       placement->neighbours[peer], comm->rank);
            *finding = DAMAGED;
            break;
        }
    }
    return TUTTI_OK;
}

/* ---- Kernels, for paths that Tutti has never run on real hardware: an all-reduce as packets and one staged. Copy
 * engines may get through where a kernel's stores do not. ---- */

/* Counted from when every rank has launched, so a rank that is only late is not taken for a bad link. */
#define PROBE_TIMEOUT (10 * SECOND)

/* The buffers lie in the heap's lanes, which collectives do not use. The first words go as packets. */
enum { WORDS = MESSAGE_GRAIN, PACKET_WORDS = 256 };

/* It has a queue and a state of its own, so that a failure leaves the communicator fit for the next path. */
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
    const struct cluster cluster = paths->placement.cluster;
    const int *first = paths->placement.members + cluster.firsts[domain], *end = first + domain_size(cluster, domain);
    if (!comm_is_asynchronous(comm) || end - first == 1 ||
        (paths->domains[domain].link == LINK_SHARED_GPU && comm->device->backend->kind == TUTTI_BACKEND_CUDA))
        return false;
    /* Only a group can launch for more ranks of one process than it has channels to their GPU. */
    for (const int *rank = first; rank < end; rank++) {
        const struct peer_info *info = &paths->infos[*rank];
        int siblings = 0;
        for (const int *other = first; other < end; other++)
            siblings += share_a_device(info, &paths->infos[*other]) && info->process == paths->infos[*other].process;
        if (siblings > info->channels)
            return false;
    }
    return true;
}

/* The same on all ranks. */
static bool probe_needs_kernels(const tutti_comm *comm)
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

static tutti_status prepare(tutti_comm *comm, struct kernel_probe *probe)
{
    const struct paths *paths = &comm->paths;
    struct device *device = comm->device;
    tutti_status status = device->backend->open_queue(device, &kernels_image, sizeof(struct state),
                                                      sizeof(struct status_page), &probe->queue);
    if (status != TUTTI_OK)
        return status;
    const int rank = paths->placement.member, size = paths->placement.member_count;
    probe->machine = (struct machine){.domain = comm->machine.domain, .cluster = {1, probe->firsts}};
    probe->machine.domain.size = probe->firsts[1] = size;
    probe->resources = (struct resources){&probe->machine,
                                          .rank = rank,
                                          .size = size,
                                          .device = device,
                                          .context = comm->resources.context,
                                          .heaps = &comm->heaps,
                                          .regions = comm->resources.regions};
    probe->resources.context.state = probe->queue->state;
    probe->resources.context.heap = own_heap(comm);
    probe->resources.context.serial = 0;

    struct state *state = &probe->state;
    state->status_page = probe->queue->status_page_on_device;
    state->timeout = state->late_after = UINT64_MAX;
    for (int member = 0; member < size; member++)
        state->heaps[member] = comm->heaps.of[member].address;
    for (int block = 0; block < MAX_BLOCKS; block++)
        state->progress[block].sequence = CALL_SLOTS;
    for (uint32_t i = 0; i < WORDS; i++)
        probe->words[i] = word_of(rank, i);
    probe->buffer = own_heap(comm) + layout_lane_slot(&comm->machine.domain.layout, 0, 0, 0);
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

/* Stops the kernels after `timeout`, or once a peer is gone. Gives TUTTI_IN_PROGRESS if even then they do not end. */
static tutti_status await_sums(tutti_comm *comm, struct queue *queue, uint64_t timeout, struct deadline deadline)
{
    uint64_t *alarm = &((struct status_page *)queue->status_page)->alarm, stopped = 0;
    tutti_status status;
    for (uint64_t start = clock_now(); (status = queue->device->backend->streams->poll(queue)) == TUTTI_IN_PROGRESS;) {
        const bool must_end = deadline_passed(deadline) || deadline_aborted(deadline);
        if (stopped && must_end && clock_now() - stopped > SECOND / 2)
            break;
        if (!stopped && (must_end || clock_now() - start >= timeout || has_lost_a_rank(comm))) {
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

/* Collective, on heaps of zeros, which it leaves dirty. A failure has been agreed on. If the domain's sums were wrong
 * or did not end, `*sound` is false, and the thread's last error says so. */
static tutti_status run_kernels(tutti_comm *comm, struct deadline deadline, bool *sound)
{
    const bool takes_part = domain_needs_kernels(comm, comm->paths.placement.domain);
    struct kernel_probe *probe = aligned_alloc(alignof(struct kernel_probe), sizeof *probe);
    if (!probe)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot allocate its probe", comm->rank), deadline);
    memset(probe, 0, sizeof *probe);
    /* Preparing may wait for the kernels of a process's other ranks, so none has launched before all are through. */
    tutti_status status = bootstrap_agree(comm->bootstrap, takes_part ? prepare(comm, probe) : TUTTI_OK, deadline);
    if (status == TUTTI_OK)
        status = bootstrap_agree(comm->bootstrap, takes_part ? launch_sums(probe) : TUTTI_OK, deadline);

    struct queue *queue = probe->queue;
    const uint64_t timeout = least(PROBE_TIMEOUT, comm_timeout(comm) / 2);
    tutti_status ran = queue ? await_sums(comm, queue, status == TUTTI_OK ? timeout : 0, deadline) : TUTTI_OK;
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

/* ---- Findings ---- */

static const char *likely_cause(enum path path, enum finding finding)
{
    if (path == PATH_FABRIC)
        return "Multi-node NVLink needs the nvidia-imex service, and a channel in /dev/nvidia-caps-imex-channels; "
               "NCCL_MNNVL_ENABLE=0 skips this path";
    if (path == PATH_HOST)
        return "The usual cause is an IOMMU (see `tutti doctor`); NCCL_SHM_DISABLE=1 skips this path";
    return finding == REFUSED
               ? "The usual cause is MIG, or a container or cgroup that hides that GPU; NCCL_P2P_DISABLE=1 skips this "
                 "path"
               : "The usual cause is an IOMMU or PCIe ACS (see `tutti doctor`); NCCL_P2P_DISABLE=1 skips this path";
}

/* A job makes many communicators, so only the first warning of a kind is forced on its user. */
static void explain(const tutti_comm *comm, enum finding finding, const char *details)
{
    static atomic_bool told[PATH_COUNT][DAMAGED + 1];
    const enum path path = comm->paths.placement.path;
    const bool may_stage = path == PATH_DIRECT && comm->paths.infos[comm->rank].open_paths >> PATH_HOST & 1;
    const char *next = may_stage ? "host memory" : "the network";
    if (finding == UNREACHABLE) {
        log_info(LOG_INIT | LOG_P2P, "The GPU of rank %d has no peer access to another's, so data goes through %s",
                 comm->rank, next);
        return;
    }
    char refusal[STATUS_TEXT_BYTES + 64];
    snprintf(refusal, sizeof refusal, "rank %d cannot %s (%s)", comm->rank,
             path == PATH_FABRIC ? "share memory across hosts" : "map another GPU's memory", details);
    log_write_warning(__FILE__, __LINE__, !atomic_exchange(&told[path][finding], true),
                      "%s, so data goes through %s, which is slower. %s", finding == REFUSED ? refusal : details, next,
                      likely_cause(path, finding));
}

/* Collective. Each domain in which a rank has found a fault gives up its path, and the first such rank says why. */
static tutti_status agree_on_findings(tutti_comm *comm, tutti_status status, enum finding finding,
                                      struct deadline deadline, bool *proven)
{
    const struct cluster cluster = comm->machine.cluster;
    char details[STATUS_TEXT_BYTES];
    strcpy(details, tutti_last_error());
    uint8_t mine = finding, *findings = gather_all(comm->bootstrap, comm->size, &mine, 1, deadline, &status);
    for (int domain = 0; findings && domain < cluster.domains; domain++) {
        const int *first = comm->paths.placement.members + cluster.firsts[domain];
        const int *end = first + domain_size(cluster, domain), *finder = first;
        while (finder < end && findings[*finder] <= SILENT)
            finder++;
        if (finder == end)
            continue;
        if (*finder == comm->rank)
            explain(comm, finding, details);
        for (const int *rank = first; rank < end; rank++)
            paths_give_up(&comm->paths, *rank);
        *proven = false;
    }
    free(findings);
    return status;
}

/* ---- The heap's first state ---- */

/* A page fault costs more than a small call. With many ranks, the page tables would cost more still. */
static void touch_heaps(const tutti_comm *comm)
{
    const int count = comm->paths.placement.member_count;
    for (int member = 0; member < count && comm->size <= 16 && count == comm->size; member++)
        for (size_t at = 0; at < layout_programs(&comm->machine.domain.layout, count); at += 4 * KIB)
            (void)*(volatile char *)(comm->heaps.of[member].address + at);
}

/* To zeros for the probe's kernels, or with the first counters for the first call. */
static tutti_status reset_heap(tutti_comm *comm, bool for_probe)
{
    struct device *device = comm->device;
    const size_t counters = offsetof(struct heap, rounds), flags = layout_staging_half(&comm->machine.domain.layout, 0);
    tutti_status status =
        comm_is_asynchronous(comm) ? device->backend->fill(device, own_heap(comm), 0, flags) : TUTTI_OK;
    if (status == TUTTI_OK && FIRST_COUNTER_BYTE && !for_probe)
        status = device->backend->fill(device, own_heap(comm) + counters, FIRST_COUNTER_BYTE,
                                       sizeof(struct heap) - counters);
    return status;
}

/* ---- The whole ---- */

static tutti_status try_copies(tutti_comm *comm, enum finding finding, struct deadline deadline, bool *proven)
{
    const bool has_peers = comm->paths.placement.member_count > 1;
    tutti_status status =
        agree_on_findings(comm, finding == SOUND && has_peers ? send_rows(comm) : TUTTI_OK, finding, deadline, proven);
    if (status != TUTTI_OK || !*proven)
        return status;
    status = has_peers ? check_rows(comm, &finding) : TUTTI_OK;
    if (status == TUTTI_OK && finding == SOUND)
        status = reset_heap(comm, probe_needs_kernels(comm));
    return agree_on_findings(comm, status, finding, deadline, proven);
}

static tutti_status try_kernels(tutti_comm *comm, struct deadline deadline, bool *proven)
{
    bool sound = true;
    tutti_status status = run_kernels(comm, deadline, &sound);
    if (status == TUTTI_OK)
        status = agree_on_findings(comm, TUTTI_OK, sound ? SOUND : DAMAGED, deadline, proven);
    return status == TUTTI_OK && *proven ? bootstrap_agree(comm->bootstrap, reset_heap(comm, false), deadline) : status;
}

tutti_status probe_run(tutti_comm *comm, size_t bytes, struct deadline deadline, bool *proven)
{
    static const enum finding findings[] = {[WINDOW_MAPPED] = SOUND,
                                            [WINDOW_UNREACHABLE] = UNREACHABLE,
                                            [WINDOW_REFUSED] = REFUSED,
                                            [WINDOW_MISSING] = SILENT};
    enum window_outcome outcome = WINDOW_MAPPED;
    tutti_status status = window_try(&comm->memory, bytes, &comm->heaps, deadline, &outcome);
    if (status != TUTTI_OK)
        return status;
    *proven = true;
    status = try_copies(comm, findings[outcome], deadline, proven);
    if (status == TUTTI_OK && *proven && probe_needs_kernels(comm))
        status = try_kernels(comm, deadline, proven);
    if (status == TUTTI_OK && !*proven) {
        window_free(&comm->heaps);
        paths_divide(&comm->paths);
    } else if (status == TUTTI_OK && !comm_is_asynchronous(comm)) {
        touch_heaps(comm);
    }
    return status;
}
