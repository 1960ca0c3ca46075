#include "comm/connect.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "comm/fault.h"
#include "comm/regions.h"
#include "kernels/cpu/fold.h"
#include "kernels/image.h"

enum { TRIAL_WORDS = 512, TRIAL_BYTES = TRIAL_WORDS * sizeof(uint64_t) };

/* What each rank tells the others. */
struct card {
    int32_t backend, ordinal, processors, channels;
    int32_t process;
    uint64_t maker;
    int32_t min_blocks, max_blocks;
    unsigned char uuid[16];
    uint64_t settings_hash, plans_hash;
};

/* What needs no peer. */
static tutti_status prepare(tutti_comm *comm)
{
    comm->mixing = setting_integer(SETTING_GRAPH_MIXING);
    tutti_status status = chooser_read_settings(&comm->chooser, comm->size);
    if (status == TUTTI_OK)
        status = regions_create(comm, &comm->regions);
    if (status == TUTTI_OK)
        status = comm->device->backend->open_queue(comm->device, &kernels_image, sizeof(struct state),
                                                   sizeof(struct watch), &comm->queue);
    pthread_mutex_lock(&comm->lock);
    comm->watch = comm->queue ? comm->queue->watch : NULL;
    pthread_mutex_unlock(&comm->lock);
    return status;
}

/* A rank that could not prepare still joins, to tell the others why. */
static tutti_status join(tutti_comm *comm, const tutti_id *id, struct deadline deadline)
{
    tutti_status prepared = prepare(comm);
    struct control_events events = fault_events(comm);
    char cause[STATUS_TEXT_BYTES];
    strcpy(cause, tutti_last_error());
    tutti_status status =
        control_join(id, comm->rank, comm->size, prepared == TUTTI_OK ? &events : NULL, deadline, &comm->control);
    if (prepared == TUTTI_OK)
        return status;
    status_repeat(prepared, cause);
    return status == TUTTI_OK ? control_agree(comm->control, prepared, deadline) : prepared;
}

/* ---- The domain's shape. Every rank derives the same one from the same cards. ---- */

static tutti_status swap_cards(tutti_comm *comm, struct card cards[MAX_RANKS], struct deadline deadline)
{
    const struct device *device = comm->device;
    struct card mine = {.backend = device->backend->kind,
                        .ordinal = device->ordinal,
                        .processors = device->processors,
                        .channels = device->channels,
                        .maker = (uint64_t)comm->maker,
                        .process = comm->process,
                        .min_blocks = comm->options.min_blocks,
                        .max_blocks = comm->options.max_blocks,
                        .settings_hash = comm->chooser.settings_hash,
                        .plans_hash = comm->chooser.plans_hash};
    memcpy(mine.uuid, device->uuid, sizeof mine.uuid);
    tutti_status status = control_all_gather(comm->control, &mine, sizeof mine, cards, deadline);
    for (int rank = 1; status == TUTTI_OK && rank < comm->size; rank++) {
        if (cards[rank].backend != cards[0].backend)
            status = fail(TUTTI_ERROR_MISMATCH, "rank %d runs on the %s, but rank 0 does not (see TUTTI_DEVICE)", rank,
                          cards[rank].backend == TUTTI_BACKEND_CPU ? "CPU" : "GPU");
        else if (cards[rank].plans_hash != cards[0].plans_hash)
            status = fail(
                TUTTI_ERROR_MISMATCH,
                "rank %d and rank 0 loaded different plans (see MSCCL_ALGO_DIR, MSCCL_XML_FILES and RCCL_MSCCL_ENABLE)",
                rank);
        else if (cards[rank].settings_hash != cards[0].settings_hash)
            status = fail(TUTTI_ERROR_MISMATCH,
                          "rank %d and rank 0 differ in NCCL_ALGO or NCCL_PROTO, or in NCCL_TUNER_PLUGIN, "
                          "TUTTI_TUNING_FILE, TUTTI_REPRODUCIBLE or one of RCCL_MSCCL*",
                          rank);
    }
    return status;
}

static bool share_a_gpu(const struct card *a, const struct card *b)
{
    return a->backend != TUTTI_BACKEND_CPU && memcmp(a->uuid, b->uuid, sizeof a->uuid) == 0;
}

static int ranks_on_device(const struct card *cards, int size, int rank)
{
    int count = 0;
    for (int other = 0; other < size; other++)
        count += other == rank || share_a_gpu(&cards[rank], &cards[other]);
    return count;
}

static void warn_of_time_slices(const tutti_comm *comm, const struct card *cards)
{
    static atomic_bool warned;
    for (int rank = 0; rank < comm->rank && comm->device->time_sliced; rank++)
        if (share_a_gpu(&cards[rank], &cards[comm->rank]) && cards[rank].process != comm->process &&
            !atomic_exchange(&warned, true))
            log_alert("rank %d and rank %d share a GPU without CUDA MPS, so they take turns and every call lasts "
                      "milliseconds; `tutti run` starts MPS",
                      rank, comm->rank);
}

/* A kernel that waits holds up all that follows it in its channel. One thread's group puts every rank's kernel in
 * before any waits; several threads cannot. */
static tutti_status check_channels(const struct card *cards, int size, int rank)
{
    int siblings = 0, strangers = 0;
    for (const struct card *card = cards; card < cards + size; card++) {
        bool is_sibling = share_a_gpu(card, &cards[rank]) && card->process == cards[rank].process;
        siblings += is_sibling;
        strangers += is_sibling && card->maker != cards[rank].maker;
    }
    if (strangers && siblings > cards[rank].channels)
        return fail(TUTTI_ERROR_USAGE,
                    "rank %d is one of %d threads that share a GPU, but their process has only %d channels to it, so "
                    "their kernels "
                    "could not all run at once; start it with CUDA_DEVICE_MAX_CONNECTIONS=32",
                    rank, siblings, cards[rank].channels);
    return TUTTI_OK;
}

static tutti_status shape_domain(tutti_comm *comm, const struct card *cards)
{
    const bool on_gpu = comm_is_asynchronous(comm);
    struct domain_wishes wishes = {.size = comm->size, .max_blocks = MAX_BLOCKS, .processors = INT32_MAX};
    for (int rank = 0; rank < comm->size; rank++) {
        int sharing = ranks_on_device(cards, comm->size, rank);
        if (on_gpu && sharing > cards[rank].processors)
            return fail(TUTTI_ERROR_USAGE,
                        "rank %d shares its GPU with %d others, but only %d blocks can be resident there at once", rank,
                        sharing - 1, cards[rank].processors);
        tutti_status status = check_channels(cards, comm->size, rank);
        if (status != TUTTI_OK)
            return status;
        wishes.processors = (int)least(wishes.processors, cards[rank].processors / sharing);
        wishes.min_blocks = (int)greatest(wishes.min_blocks, cards[rank].min_blocks);
        if (cards[rank].max_blocks)
            wishes.max_blocks = (int)least(wishes.max_blocks, cards[rank].max_blocks);
    }
    comm->ranks_on_device = ranks_on_device(cards, comm->size, comm->rank);
    wishes.link = !on_gpu ? LINK_HOST_MEMORY : comm->ranks_on_device == comm->size ? LINK_SHARED_GPU : LINK_NVLINK;
    const struct domain *domain = &comm->chooser.domain;
    comm->chooser.domain = cost_shape_domain(wishes);
    comm->context =
        (struct context){comm->queue->state, NULL, domain->layout, comm->rank, comm->size, domain->max_blocks, {0}};
    warn_of_time_slices(comm, cards);
    return chooser_start(&comm->chooser, comm->device, control_hash(comm->control));
}

/* ---- The heaps ---- */

static tutti_status make_heap(tutti_comm *comm, int *fd)
{
    struct device *device = comm->device;
    const struct layout *layout = &comm->context.layout;
    struct mapping *heap = &comm->heaps[comm->rank];
    tutti_status status = device->backend->create(device, MEMORY_FOR_HEAP, layout_bytes(layout, comm->size), heap);
    if (status == TUTTI_OK && comm_is_asynchronous(comm))
        status = device->backend->fill(device, heap->address, 0, layout_staging_half(layout, 0));
    if (status == TUTTI_OK && FIRST_COUNTER_BYTE)
        status = device->backend->fill(device, heap->address + offsetof(struct heap, rounds), FIRST_COUNTER_BYTE,
                                       sizeof(struct heap) - offsetof(struct heap, rounds));
    if (status == TUTTI_OK && !device->backend->export(device, *heap, fd))
        status = fail(TUTTI_ERROR_SYSTEM, "rank %d cannot get a descriptor for its heap (see ulimit -n)", comm->rank);
    return status;
}

/* In each step a rank has one descriptor on its way, so that many ranks stay within the kernel's limit on those. */
static tutti_status pass_heaps(tutti_comm *comm, int own_fd, struct deadline deadline)
{
    tutti_status status = TUTTI_OK, mapped = TUTTI_OK;
    for (int step = 1; step < comm->size && status == TUTTI_OK; step++) {
        int from = (comm->rank + comm->size - step) % comm->size, fd = -1;
        uint64_t bytes = comm->heaps[comm->rank].bytes;
        status = control_send(comm->control, (comm->rank + step) % comm->size, MAIL_HEAP, &bytes, sizeof bytes, own_fd,
                              deadline);
        if (status == TUTTI_OK)
            status = control_receive(comm->control, &from, MAIL_HEAP, &bytes, sizeof bytes, &fd, deadline);
        if (status == TUTTI_OK && mapped == TUTTI_OK)
            mapped = comm->device->backend->import(comm->device, fd, bytes, &comm->heaps[from]);
        if (fd >= 0)
            close(fd);
    }
    return status != TUTTI_OK ? status : mapped;
}

/* Each sender has a row in the staging region, which holds no flags. */
static char *trial_row(const tutti_comm *comm, int receiver, int sender)
{
    return comm->heaps[receiver].address + layout_staging_half(&comm->context.layout, 0) + sender * TRIAL_BYTES;
}

static void trial_pattern(const tutti_comm *comm, int sender, uint64_t words[TRIAL_WORDS])
{
    for (uint64_t i = 0; i < TRIAL_WORDS; i++)
        words[i] = (control_hash(comm->control) + (uint64_t)sender * TRIAL_WORDS + i) * UINT64_C(0x9e3779b97f4a7c15);
}

static tutti_status send_trial(tutti_comm *comm)
{
    uint64_t words[TRIAL_WORDS];
    trial_pattern(comm, comm->rank, words);
    char *own = trial_row(comm, comm->rank, comm->rank);
    tutti_status status = comm->device->backend->copy(comm->device, own, words, TRIAL_BYTES);
    for (int peer = 0; peer < comm->size && status == TUTTI_OK; peer++)
        if (peer != comm->rank)
            status = comm->device->backend->copy(comm->device, trial_row(comm, peer, comm->rank), own, TRIAL_BYTES);
    return status;
}

static tutti_status check_trial(tutti_comm *comm)
{
    tutti_status status = TUTTI_OK;
    for (int peer = 0; peer < comm->size && status == TUTTI_OK; peer++) {
        uint64_t expected[TRIAL_WORDS], got[TRIAL_WORDS];
        trial_pattern(comm, peer, expected);
        status = comm->device->backend->copy(comm->device, got, trial_row(comm, comm->rank, peer), TRIAL_BYTES);
        if (status == TUTTI_OK && memcmp(got, expected, TRIAL_BYTES) != 0)
            status = fail(TUTTI_ERROR_DEVICE,
                          "what rank %d wrote to rank %d was lost or damaged; the usual cause is an IOMMU or PCIe ACS",
                          peer, comm->rank);
    }
    return status;
}

/* A page fault costs more than a small call. With many ranks, the page tables would cost more still. */
static void touch_heaps(const tutti_comm *comm)
{
    for (int rank = 0; rank < comm->size && comm->size <= 16; rank++)
        for (size_t at = 0; at < layout_programs(&comm->context.layout, comm->size); at += 4 * KIB)
            (void)*(volatile char *)(comm->heaps[rank].address + at);
}

static tutti_status share_heaps(tutti_comm *comm, struct deadline deadline)
{
    int fd = -1;
    tutti_status status = control_agree(comm->control, make_heap(comm, &fd), deadline);
    if (status == TUTTI_OK) {
        status = pass_heaps(comm, fd, deadline);
        status = control_agree(comm->control, status == TUTTI_OK ? send_trial(comm) : status, deadline);
    }
    if (fd >= 0)
        close(fd);
    if (status == TUTTI_OK && !comm_is_asynchronous(comm))
        touch_heaps(comm);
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
                            .late_after = LATE_AFTER,
                            .spins = crowded ? 4 : 1000,
                            .isa = fold_best_isa()};
    comm->context.heap = comm->heaps[comm->rank].address;
    for (int rank = 0; rank < comm->size; rank++)
        state->heaps[rank] = comm->heaps[rank].address;
    for (int block = 0; block < MAX_BLOCKS; block++) {
        state->progress[block].sequence = FIRST_SEQUENCE;
        memset(&state->progress[block].round, FIRST_COUNTER_BYTE, sizeof(uint64_t));
    }
    memset(state->sent, FIRST_COUNTER_BYTE, sizeof state->sent);
    memset(state->received, FIRST_COUNTER_BYTE, sizeof state->received);
    tutti_status status = comm->device->backend->copy(comm->device, comm->context.state, state, sizeof *state);
    free(state);
    return status;
}

static void log_domain(const tutti_comm *comm, const struct card *cards)
{
    const struct domain *domain = &comm->chooser.domain;
    log_info(LOG_INIT, "comm %p rank %d nRanks %d nNodes 1 localRanks %d localRank %d MNNVL 0", (const void *)comm,
             comm->rank, comm->size, comm->size, comm->rank);
    for (int peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank)
            log_info(LOG_INIT | LOG_P2P, "Channel 00/0 : %d[%d] -> %d[%d] via %s", comm->rank,
                     cards[comm->rank].ordinal, peer, cards[peer].ordinal,
                     comm_is_asynchronous(comm) ? "P2P/CUMEM" : "SHM/direct");
    log_info(LOG_INIT | LOG_TUNING, "Mesh over %s: %d to %d blocks of %d teams, a heap of %zu MiB",
             link_name(domain->link), domain->min_blocks, domain->max_blocks, domain->block_teams,
             comm->heaps[comm->rank].bytes >> 20);
}

tutti_status connect_ranks(tutti_comm *comm, const tutti_id *id, struct deadline deadline)
{
    struct card cards[MAX_RANKS];
    tutti_status status = join(comm, id, deadline);
    if (status != TUTTI_OK)
        return status;
    double joined = deadline_waited(deadline);
    comm_log(comm, comm->made_by, "Init START");
    status = swap_cards(comm, cards, deadline);
    if (status == TUTTI_OK)
        status = shape_domain(comm, cards);
    if (status == TUTTI_OK && comm->size > 1)
        status = share_heaps(comm, deadline);
    if (status != TUTTI_OK)
        return status;
    status = comm->size > 1 ? check_trial(comm) : TUTTI_OK;
    status = control_agree(comm->control, status == TUTTI_OK ? write_state(comm) : status, deadline);
    if (status != TUTTI_OK)
        return status;
    log_domain(comm, cards);
    comm_log(comm, comm->made_by, "Init COMPLETE");
    log_info(LOG_INIT | LOG_PROFILE,
             "Init timings - %s: rank %d nranks %d total %.3f (bootstrap %.3f, connections %.3f)", comm->made_by,
             comm->rank, comm->size, deadline_waited(deadline), joined, deadline_waited(deadline) - joined);
    return TUTTI_OK;
}
