#include "health/tracing.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "abi/counters.h"
#include "abi/kernels.h"
#include "algo/ids.h"
#include "base/settings.h"
#include "base/thread.h"
#include "kernels/image.h"

#define PERIOD (100 * MILLISECOND)
#define POLL_INTERVAL (10 * MILLISECOND)

enum { CLOCK_READINGS = 4 };

struct tracing {
    struct trace *file; /* NULL if only a profiler looks on */
    uint64_t began;     /* the present batch */

    /* The trace reader's, on a GPU. */
    struct device *device;
    struct mapping memory;
    struct trace_bank bank;
    struct queue *queue; /* its own, for reading the clock */
    void *stream;
    bool reading; /* a kernel has yet to write the time */
    pthread_t thread;
    bool has_thread;
    atomic_bool stopping; /* pairs with should_stop(): the last copy then has all that ran before */
    uint64_t counters[2 * MAX_TEAMS * (TRACE_COUNTER_BYTES / sizeof(uint64_t))];
};

/* ---- NVTX. Without a profiler there is no domain. ---- */

#ifdef HAVE_NVTX
#include <nvtx3/nvToolsExt.h>

static nvtxDomainHandle_t domain;

static void create_domain(void)
{
    domain = nvtxDomainCreateA("Tutti");
}

static bool has_profiler(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_domain);
    return domain;
}

static void push_range(struct signature first, int count)
{
    if (!has_profiler())
        return;
    char call[CALL_TEXT_BYTES], text[2 * CALL_TEXT_BYTES];
    int used = snprintf(text, sizeof text, "%s", call_text(first, call));
    if (count > 1)
        snprintf(text + used, sizeof text - (size_t)used, " and %d more", count - 1);
    nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                   .message.ascii = text};
    nvtxDomainRangePushEx(domain, &range);
}

static void pop_range(void)
{
    if (has_profiler())
        nvtxDomainRangePop(domain);
}
#else
#define has_profiler() false
#define push_range(first, count) ((void)(first), (void)(count))
#define pop_range()
#endif

/* ---- The trace reader ---- */

/* A GPU's kernels keep their tracks in its own memory, where a record costs them least. The trace reader is the thread
 * that copies what is new into the file, ten times a second, and compares the GPU's clock with the host's. */

/* Many programs exit without destroying their communicators. A reader's last copy comes before its decrement of
 * `running`, which pairs with the load in finish_at_exit(). */
static atomic_int running;
static atomic_bool exiting;
static pid_t owner_process;

static void finish_at_exit(void)
{
    atomic_store(&exiting, true);
    for (uint64_t start = clock_now();
         owner_process == getpid() && atomic_load(&running) && clock_now() - start < SECOND;)
        clock_sleep(MILLISECOND);
}

/* The driver has its handlers by now, so ours runs before them. */
static void register_exit_handler(void)
{
    owner_process = getpid();
    atexit(finish_at_exit);
}

/* A reading is late by a store's trip, or by more. `tutti trace` takes the least late. */
static void read_clock(struct tracing *tracing)
{
    const size_t place = offsetof(struct status_page, waited);
    uint64_t *word = (uint64_t *)((char *)tracing->queue->status_page + place), time = 0;
    void *on_device = (char *)tracing->queue->status_page_on_device + place;
    if (!tracing->reading)
        tracing->reading = tracing->device->backend->launch(tracing->queue, tracing->stream, KERNEL_CLOCK,
                                                            (struct grid){1, 1}, &on_device) == TUTTI_OK;
    for (uint64_t start = clock_now(); !time && clock_now() - start < MILLISECOND / 2;)
        time = __atomic_load_n(word, __ATOMIC_RELAXED);
    if (!time)
        return;
    trace_note_more(tracing->file, TRACK_CLOCK, TRACE_CLOCK, clock_monotonic(), 0, time, 0);
    __atomic_store_n(word, 0, __ATOMIC_RELAXED);
    tracing->reading = false;
}

/* A kernel may overwrite the oldest meanwhile, which their laps then show. */
static bool copy_records(const struct tracing *tracing, uint32_t track, uint64_t from, uint64_t to)
{
    const uint64_t ring = UINT64_C(1) << tracing->bank.shift;
    for (from = to - least(to - from, ring); from < to;) {
        const uint64_t count = least(to - from, ring - from % ring);
        if (tracing->device->backend->copy(tracing->device, trace_place(tracing->file->teams, track, from),
                                           trace_place(tracing->bank, track, from),
                                           count * sizeof(struct trace_record)) != TUTTI_OK)
            return false;
        from += count;
    }
    return true;
}

/* False once the GPU cannot be read. */
static bool collect(struct tracing *tracing, bool *found_new)
{
    const struct trace_bank seen = {(char *)tracing->counters, tracing->bank.tracks, 0};
    if (tracing->device->backend->copy(tracing->device, seen.memory, tracing->bank.memory,
                                       (size_t)seen.tracks * TRACE_COUNTER_BYTES) != TUTTI_OK)
        return false;
    for (uint32_t track = 0; track < seen.tracks; track++) {
        uint64_t *copied = trace_counter(tracing->file->teams, track), count = *trace_counter(seen, track);
        if (count == *copied)
            continue;
        if (!copy_records(tracing, track, *copied, count))
            return false;
        *copied = count;
        *found_new = true;
    }
    return true;
}

static bool should_stop(const struct tracing *tracing)
{
    return atomic_load(&tracing->stopping) || atomic_load(&exiting);
}

static void *run(void *argument)
{
    struct tracing *tracing = argument;
    for (bool last = false, found_new = true; collect(tracing, &found_new); found_new = false) {
        for (int i = 0; found_new && i < CLOCK_READINGS; i++)
            read_clock(tracing);
        if (last)
            break;
        for (uint64_t slept = 0; slept < PERIOD && !(last = should_stop(tracing)); slept += POLL_INTERVAL)
            clock_sleep(POLL_INTERVAL);
    }
    atomic_fetch_sub(&running, 1);
    return NULL;
}

static tutti_status start_reader(struct tracing *tracing, struct device *device)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_exit_handler);
    tracing->device = device;
    const struct backend *backend = device->backend;
    tutti_status status = backend->create(device, MEMORY_FOR_USER, trace_bank_bytes(tracing->bank), &tracing->memory);
    tracing->bank.memory = tracing->memory.address;
    if (status == TUTTI_OK)
        status = backend->fill(device, tracing->bank.memory, 0, trace_bank_bytes(tracing->bank));
    if (status == TUTTI_OK)
        status = backend->open_queue(device, &kernels_image, sizeof(struct state), sizeof(struct status_page),
                                     &tracing->queue);
    if (status != TUTTI_OK || (status = backend->streams->side_stream(tracing->queue, &tracing->stream)) != TUTTI_OK)
        return status;
    atomic_fetch_add(&running, 1);
    status = thread_start(&tracing->thread, "tutti-trace", run, tracing);
    tracing->has_thread = status == TUTTI_OK;
    atomic_fetch_sub(&running, !tracing->has_thread);
    return status;
}

/* ---- The file ---- */

static void list_algorithms(char *text, size_t bytes)
{
    size_t used = 0;
    for (int id = 0; id < FIRST_LOADED_ID && used < bytes; id++)
        used += (size_t)snprintf(text + used, bytes - used, "%s\n", id_name(id));
}

static struct trace_header describe(const struct rank_info *info)
{
    const struct device *device = info->device;
    const bool on_gpu = device->backend->streams;
    struct trace_header header = {
        .communicator = bootstrap_hash(info->bootstrap),
        .first_sequence = FIRST_SEQUENCE,
        .rank = info->rank,
        .size = info->size,
        .device = device->ordinal,
        .teams = (uint32_t)info->context->max_blocks * (on_gpu ? MAX_BLOCK_TEAMS : 1),
    };
    for (int64_t wanted = setting_integer(SETTING_TRACE_EVENTS); 1 << header.shift < wanted;)
        header.shift++;
    snprintf(header.backend, sizeof header.backend, "%s", device->runtime);
    snprintf(header.name, sizeof header.name, "%s", info->options->name ? info->options->name : "");
    for (size_t i = 0; on_gpu && i < sizeof device->uuid; i++)
        snprintf(header.device_clock + 2 * i, 3, "%02x", device->uuid[i]);
    list_algorithms(header.algorithms, sizeof header.algorithms);
    return header;
}

static tutti_status open_file(struct tracing *tracing, const char *folder, const struct rank_info *info,
                              struct trace_bank *bank)
{
    tutti_status status = trace_open(folder, describe(info), &tracing->file);
    if (status != TUTTI_OK)
        return status;
    tracing->bank = tracing->file->teams;
    if (!info->device->backend->streams || (status = start_reader(tracing, info->device)) == TUTTI_OK)
        *bank = tracing->bank;
    return status;
}

struct tracing *tracing_start(const struct rank_info *info, struct trace_bank *bank)
{
    const char *folder = setting_path(SETTING_TRACE);
    if (!folder && !has_profiler())
        return NULL;
    struct tracing *tracing = calloc(1, sizeof *tracing);
    tutti_status status = tracing ? TUTTI_OK : fail_system("cannot allocate a trace");
    if (tracing && folder)
        status = open_file(tracing, folder, info, bank);
    if (status != TUTTI_OK)
        log_alert("rank %d goes on without a trace%s (see TUTTI_TRACE): %s", info->rank,
                  tracing_file(tracing) ? " of its kernels" : "", tutti_last_error());
    return tracing;
}

void tracing_stop(struct tracing *tracing)
{
    if (!tracing)
        return;
    atomic_store(&tracing->stopping, true);
    if (tracing->has_thread)
        pthread_join(tracing->thread, NULL);
    if (tracing->queue)
        tracing->device->backend->close_queue(tracing->queue);
    if (tracing->memory.address)
        tracing->device->backend->unmap(tracing->device, tracing->memory);
    trace_close(tracing->file);
    free(tracing);
}

struct trace *tracing_file(const struct tracing *tracing)
{
    return tracing ? tracing->file : NULL;
}

void tracing_note_cause(struct tracing *tracing, const char *cause)
{
    struct trace *file = tracing_file(tracing);
    if (file)
        snprintf(file->header->failure, sizeof file->header->failure, "%s", cause);
}

/* ---- Calls ---- */

void tracing_begin(struct tracing *tracing, struct signature first, int count)
{
    push_range(first, count);
    tracing->began = trace_start(tracing->file);
}

void tracing_note_call(struct tracing *tracing, struct signature signature, int peer, bool in_graph)
{
    if (tracing->file)
        trace_note_more(tracing->file, TRACK_CALLS, TRACE_CALL, tracing->began, in_graph, signature_count(signature),
                        trace_describe(signature_field(signature, FIELD_COLLECTIVE),
                                       signature_field(signature, FIELD_TYPE), signature_field(signature, FIELD_OP), 0,
                                       peer));
}

void tracing_end(struct tracing *tracing, bool failed)
{
    if (tracing->file)
        trace_note(tracing->file, TRACK_CALLS, TRACE_END, clock_monotonic(), failed);
    pop_range();
}
