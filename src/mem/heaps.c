#include "mem/heaps.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "init/peer_info.h"

struct heap_offer {
    uint64_t bytes; /* 0 if the rank has none */
    struct fabric_handle handle;
};

static void keep_pinned(struct heaps *heaps, int member, struct pinned pinned)
{
    heaps->of[member] = (struct mapping){pinned.on_device, pinned.bytes};
    heaps->on_host[member] = pinned.host;
}

/* A CPU's heaps are host memory on any path. */
static bool lie_on_host(const tutti_comm *comm)
{
    return comm->paths.placement.path == PATH_HOST || !comm_is_asynchronous(comm);
}

/* Pinning gives a file its pages, from the NUMA node that the thread is on. */
static tutti_status pin_near_gpu(tutti_comm *comm, size_t bytes, struct pinned *pinned, int *fd)
{
    cpu_set_t cores;
    const bool moves = comm->paths.gpu >= 0 && sched_getaffinity(0, sizeof cores, &cores) == 0;
    if (moves)
        paths_settle(&comm->paths, pthread_self());
    tutti_status status = pinned_create(comm->device, bytes, pinned, fd);
    if (moves)
        sched_setaffinity(0, sizeof cores, &cores);
    return status;
}

static tutti_status make(tutti_comm *comm, size_t bytes, struct heaps *heaps, struct fabric_handle *handle, int *fd)
{
    struct device *device = comm->device;
    struct mapping *own = &heaps->of[comm->paths.placement.member];
    if (comm->paths.placement.path == PATH_FABRIC)
        return device->backend->create_on_fabric(device, bytes, own, handle);
    if (lie_on_host(comm)) {
        struct pinned pinned = {0};
        tutti_status status = pin_near_gpu(comm, bytes, &pinned, fd);
        keep_pinned(heaps, comm->paths.placement.member, pinned);
        return status;
    }
    tutti_status status = device->backend->create(device, MEMORY_FOR_HEAP, bytes, own);
    if (status == TUTTI_OK && comm->paths.placement.member_count > 1 && !device->backend->export(device, *own, fd))
        status = fail(TUTTI_ERROR_SYSTEM, "rank %d cannot get a descriptor for its heap (see ulimit -n)", comm->rank);
    return status;
}

static tutti_status map(tutti_comm *comm, struct heaps *heaps, int member, const struct heap_offer *offer, int fd)
{
    struct device *device = comm->device;
    if (comm->paths.placement.path == PATH_FABRIC)
        return device->backend->import_from_fabric(device, &offer->handle, offer->bytes, &heaps->of[member]);
    if (!lie_on_host(comm))
        return device->backend->import(device, fd, offer->bytes, &heaps->of[member]);
    struct pinned pinned = {0};
    tutti_status status = pinned_import(device, fd, offer->bytes, &pinned);
    keep_pinned(heaps, member, pinned);
    return status;
}

static bool is_reachable(const tutti_comm *comm, int peer)
{
    const struct backend *backend = comm->device->backend;
    return comm->paths.placement.path != PATH_DIRECT || !backend->reaches ||
           backend->reaches(comm->device, comm->paths.cards[peer].uuid);
}

/* In each step a rank has one descriptor on its way, so that many ranks stay within the kernel's limit on those. */
static tutti_status pass(tutti_comm *comm, struct heaps *heaps, const struct heap_offer *offers, int own_fd,
                         struct deadline deadline, enum heaps_outcome *outcome)
{
    const struct paths *paths = &comm->paths;
    const int count = paths->placement.member_count;
    tutti_status status = TUTTI_OK, mapped = TUTTI_OK;
    for (int step = 1; step < count && status == TUTTI_OK; step++) {
        const int member = (paths->placement.member + count - step) % count,
                  to = paths->placement.neighbours[(paths->placement.member + step) % count];
        int from = paths->placement.neighbours[member], fd = -1;
        char nothing = 0;
        if (own_fd >= 0 &&
            (status = bootstrap_send(comm->bootstrap, to, MAIL_HEAP, &nothing, 1, own_fd, deadline)) == TUTTI_OK)
            status = bootstrap_receive(comm->bootstrap, &from, MAIL_HEAP, &nothing, 1, &fd, deadline);
        if (status == TUTTI_OK && mapped == TUTTI_OK && *outcome == HEAPS_MAPPED) {
            if (is_reachable(comm, from))
                mapped = map(comm, heaps, member, &offers[from], fd);
            else
                *outcome = HEAPS_UNREACHABLE;
        }
        if (fd >= 0)
            close(fd);
    }
    if (status == TUTTI_OK && mapped == TUTTI_ERROR_DEVICE)
        *outcome = HEAPS_REFUSED;
    else if (status == TUTTI_OK && mapped != TUTTI_OK)
        status = bootstrap_agree(comm->bootstrap, mapped, deadline);
    return status;
}

tutti_status heaps_try(tutti_comm *comm, size_t bytes, struct heaps *heaps, struct deadline deadline,
                       enum heaps_outcome *outcome)
{
    const struct paths *paths = &comm->paths;
    struct heap_offer mine = {0}, *offers = calloc(comm->size, sizeof *offers);
    if (!offers)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot list the heaps", comm->rank), deadline);
    int fd = -1;
    tutti_status status = make(comm, bytes, heaps, &mine.handle, &fd);
    const bool refused = status == TUTTI_ERROR_DEVICE && paths->placement.path == PATH_FABRIC;
    mine.bytes = heaps->of[paths->placement.member].bytes;
    status = status == TUTTI_OK || refused ? bootstrap_all_gather(comm->bootstrap, &mine, sizeof mine, offers, deadline)
                                           : bootstrap_agree(comm->bootstrap, status, deadline);
    *outcome = refused ? HEAPS_REFUSED : HEAPS_MAPPED;
    for (int member = 0; member < paths->placement.member_count && !refused; member++)
        if (!offers[paths->placement.neighbours[member]].bytes)
            *outcome = HEAPS_MISSING;
    if (status == TUTTI_OK && *outcome == HEAPS_MAPPED)
        status = pass(comm, heaps, offers, fd, deadline, outcome);
    if (fd >= 0)
        close(fd);
    free(offers);
    return status;
}

tutti_status heaps_share(tutti_comm *comm, size_t bytes, struct heaps *heaps, struct deadline deadline)
{
    enum heaps_outcome outcome = HEAPS_MAPPED;
    tutti_status status = heaps_try(comm, bytes, heaps, deadline, &outcome);
    return status == TUTTI_OK
               ? bootstrap_agree(comm->bootstrap, outcome == HEAPS_REFUSED ? TUTTI_ERROR_DEVICE : TUTTI_OK, deadline)
               : status;
}

void heaps_free(struct device *device, struct heaps *heaps)
{
    for (int member = 0; member < MAX_RANKS; member++) {
        const struct mapping heap = heaps->of[member];
        if (heaps->on_host[member])
            pinned_free(device, (struct pinned){heaps->on_host[member], heap.address, heap.bytes});
        else if (heap.address)
            device->backend->unmap(device, heap);
    }
    *heaps = (struct heaps){0};
}
