#include "init/probe.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi/counters.h"
#include "base/log.h"
#include "health/health.h"
#include "init/peer_info.h"
#include "init/probe_kernels.h"

enum { PROBE_WORDS = 512, PROBE_BYTES = PROBE_WORDS * sizeof(uint64_t) };

/* A rank's own finding. From REFUSED on, its thread's last error has the details. */
enum finding { SOUND, SILENT, UNREACHABLE, REFUSED, DAMAGED };

/* ---- Copies ---- */

/* Each sender has a row in the staging region, which holds no flags. */
static char *row(const tutti_comm *comm, const struct layout *layout, int receiver, int sender)
{
    return comm->heaps.of[receiver].address + layout_staging_half(layout, 0) + sender * PROBE_BYTES;
}

static void pattern(const tutti_comm *comm, int sender, uint64_t words[PROBE_WORDS])
{
    for (uint64_t i = 0; i < PROBE_WORDS; i++)
        words[i] =
            (bootstrap_hash(comm->bootstrap) + (uint64_t)sender * PROBE_WORDS + i) * UINT64_C(0x9e3779b97f4a7c15);
}

static tutti_status send_rows(tutti_comm *comm, const struct layout *layout)
{
    const int self = comm->paths.placement.member;
    uint64_t words[PROBE_WORDS];
    pattern(comm, self, words);
    char *own = row(comm, layout, self, self);
    tutti_status status = comm->device->backend->copy(comm->device, own, words, PROBE_BYTES);
    for (int peer = 0; peer < comm->paths.placement.member_count && status == TUTTI_OK; peer++)
        if (peer != self)
            status = comm->device->backend->copy(comm->device, row(comm, layout, peer, self), own, PROBE_BYTES);
    return status;
}

static tutti_status check_rows(tutti_comm *comm, const struct layout *layout, enum finding *finding)
{
    const struct paths *paths = &comm->paths;
    for (int peer = 0; peer < paths->placement.member_count; peer++) {
        uint64_t expected[PROBE_WORDS], got[PROBE_WORDS];
        pattern(comm, peer, expected);
        tutti_status status = comm->device->backend->copy(
            comm->device, got, row(comm, layout, paths->placement.member, peer), PROBE_BYTES);
        if (status != TUTTI_OK)
            return status;
        if (peer != paths->placement.member && memcmp(got, expected, PROBE_BYTES) != 0) {
            (void)fail(TUTTI_ERROR_DEVICE, "what rank %d wrote to rank %d was lost or damaged",
                       paths->placement.neighbours[peer], comm->rank);
            *finding = DAMAGED;
            break;
        }
    }
    return TUTTI_OK;
}

/* ---- Verdicts ---- */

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
static tutti_status judge(tutti_comm *comm, tutti_status status, enum finding finding, struct deadline deadline,
                          bool *proven)
{
    struct paths *paths = &comm->paths;
    uint8_t mine = finding, *findings = status == TUTTI_OK ? malloc(comm->size) : NULL;
    if (!findings)
        return bootstrap_agree(comm->bootstrap, status ? status : fail_system("cannot list the findings"), deadline);
    char details[STATUS_TEXT_BYTES];
    strcpy(details, tutti_last_error());
    status = bootstrap_all_gather(comm->bootstrap, &mine, 1, findings, deadline);
    for (int domain = 0; status == TUTTI_OK && domain < paths->placement.cluster.domains; domain++) {
        const int *first = paths->placement.members + paths->placement.cluster.firsts[domain],
                  *end = paths->placement.members + paths->placement.cluster.firsts[domain + 1], *finder = first;
        while (finder < end && findings[*finder] <= SILENT)
            finder++;
        if (finder == end)
            continue;
        if (*finder == comm->rank)
            explain(comm, finding, details);
        for (const int *rank = first; rank < end; rank++)
            paths_give_up(paths, *rank);
        *proven = false;
    }
    free(findings);
    return status;
}

/* ---- The heap's first state ---- */

/* A page fault costs more than a small call. With many ranks, the page tables would cost more still. */
static void touch_heaps(const tutti_comm *comm, const struct layout *layout)
{
    const int count = comm->paths.placement.member_count;
    for (int member = 0; member < count && comm->size <= 16 && count == comm->size; member++)
        for (size_t at = 0; at < layout_programs(layout, count); at += 4 * KIB)
            (void)*(volatile char *)(comm->heaps.of[member].address + at);
}

static tutti_status wipe_heap(tutti_comm *comm, const struct layout *layout)
{
    char *heap = comm->heaps.of[comm->paths.placement.member].address;
    return comm_is_asynchronous(comm)
               ? comm->device->backend->fill(comm->device, heap, 0, layout_staging_half(layout, 0))
               : TUTTI_OK;
}

static tutti_status reset_heap(tutti_comm *comm, const struct layout *layout)
{
    const size_t counters = offsetof(struct heap, rounds);
    tutti_status status = wipe_heap(comm, layout);
    if (status == TUTTI_OK && FIRST_COUNTER_BYTE)
        status =
            comm->device->backend->fill(comm->device, comm->heaps.of[comm->paths.placement.member].address + counters,
                                        FIRST_COUNTER_BYTE, sizeof(struct heap) - counters);
    return status;
}

/* ---- The whole ---- */

static tutti_status try_copies(tutti_comm *comm, const struct layout *layout, enum finding finding,
                               struct deadline deadline, bool *proven)
{
    const bool has_peers = comm->paths.placement.member_count > 1;
    tutti_status status =
        judge(comm, finding == SOUND && has_peers ? send_rows(comm, layout) : TUTTI_OK, finding, deadline, proven);
    if (status != TUTTI_OK || !*proven)
        return status;
    status = has_peers ? check_rows(comm, layout, &finding) : TUTTI_OK;
    if (status == TUTTI_OK && finding == SOUND)
        status = probe_needs_kernels(comm) ? wipe_heap(comm, layout) : reset_heap(comm, layout);
    return judge(comm, status, finding, deadline, proven);
}

static tutti_status try_kernels(tutti_comm *comm, const struct domain *shape, struct deadline deadline, bool *proven)
{
    bool sound = true;
    tutti_status status = probe_run_kernels(comm, shape, deadline, &sound);
    if (status == TUTTI_OK)
        status = judge(comm, TUTTI_OK, sound ? SOUND : DAMAGED, deadline, proven);
    return status == TUTTI_OK && *proven ? bootstrap_agree(comm->bootstrap, reset_heap(comm, &shape->layout), deadline)
                                         : status;
}

tutti_status probe_run(tutti_comm *comm, const struct domain *shape, size_t bytes, struct deadline deadline,
                       bool *proven)
{
    static const enum finding findings[] = {[WINDOW_MAPPED] = SOUND,
                                            [WINDOW_UNREACHABLE] = UNREACHABLE,
                                            [WINDOW_REFUSED] = REFUSED,
                                            [WINDOW_MISSING] = SILENT};
    const struct layout *layout = &shape->layout;
    enum window_outcome outcome = WINDOW_MAPPED;
    const struct mem_context context = comm_mem_context(comm);
    tutti_status status = window_try(&context, bytes, &comm->heaps, deadline, &outcome);
    if (status != TUTTI_OK)
        return status;
    *proven = true;
    status = try_copies(comm, layout, findings[outcome], deadline, proven);
    if (status == TUTTI_OK && *proven && probe_needs_kernels(comm))
        status = try_kernels(comm, shape, deadline, proven);
    if (status == TUTTI_OK && !*proven) {
        window_free(&comm->heaps);
        paths_divide(comm);
    } else if (status == TUTTI_OK && !comm_is_asynchronous(comm)) {
        touch_heaps(comm, layout);
    }
    return status;
}
