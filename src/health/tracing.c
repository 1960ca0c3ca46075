#include "health/tracing.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi/counters.h"
#include "algo/ids.h"
#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "health/call_text.h"
#include "health/trace_reader.h"

struct tracing {
    struct trace *file;          /* NULL if only a profiler looks on */
    struct trace_reader *reader; /* on a GPU */
    uint64_t began;              /* the present batch */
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

/* ---- The file ---- */

static void list_algorithms(char *text, size_t bytes)
{
    size_t used = 0;
    for (int way = 0; way < FIRST_LOADED_ID && used < bytes; way++)
        used += (size_t)snprintf(text + used, bytes - used, "%s\n", id_name(way));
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
    const tutti_status status = trace_open(folder, describe(info), &tracing->file);
    if (status != TUTTI_OK)
        return status;
    if (info->device->backend->streams)
        return trace_reader_start(info->device, tracing->file, &tracing->reader, bank);
    *bank = tracing->file->teams;
    return TUTTI_OK;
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
    trace_reader_stop(tracing->reader);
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
