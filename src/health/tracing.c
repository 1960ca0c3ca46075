#include "health/tracing.h"

#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/settings.h"
#include "base/trace.h"
#include "health/fault.h"
#include "health/trace_reader.h"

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

static void push_range(const struct batch *batch)
{
    if (!has_profiler())
        return;
    char call[CALL_TEXT_BYTES], text[2 * CALL_TEXT_BYTES];
    int used = snprintf(text, sizeof text, "%s", fault_describe(call_signature(&batch->tasks->call), call));
    if (batch->count > 1)
        snprintf(text + used, sizeof text - (size_t)used, " and %d more", batch->count - 1);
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
#define push_range(batch)
#define pop_range()
#endif

/* ---- The file ---- */

static void list_algorithms(char *text, size_t bytes)
{
    size_t used = 0;
    for (int way = 0; way < FIRST_LOADED_ID && used < bytes; way++)
        used += (size_t)snprintf(text + used, bytes - used, "%s\n", id_name(way));
}

static struct trace_header describe(const tutti_comm *comm)
{
    const struct device *device = comm->device;
    const bool on_gpu = comm_is_asynchronous(comm);
    struct trace_header header = {
        .communicator = bootstrap_hash(comm->bootstrap),
        .first_sequence = FIRST_SEQUENCE,
        .rank = comm->rank,
        .size = comm->size,
        .device = device->ordinal,
        .teams = (uint32_t)comm->context.max_blocks * (on_gpu ? MAX_BLOCK_TEAMS : 1),
    };
    for (int64_t wanted = setting_integer(SETTING_TRACE_EVENTS); 1 << header.shift < wanted;)
        header.shift++;
    snprintf(header.backend, sizeof header.backend, "%s", device->runtime);
    snprintf(header.name, sizeof header.name, "%s", comm->options.name ? comm->options.name : "");
    for (size_t i = 0; on_gpu && i < sizeof device->uuid; i++)
        snprintf(header.device_clock + 2 * i, 3, "%02x", device->uuid[i]);
    list_algorithms(header.algorithms, sizeof header.algorithms);
    return header;
}

/* Any thread may record a failure at any time, so the trace comes and goes under the lock. */
static void set_trace(tutti_comm *comm, struct trace *trace)
{
    pthread_mutex_lock(&comm->lock);
    comm->trace = trace;
    tracing_note_cause(comm);
    pthread_mutex_unlock(&comm->lock);
}

void tracing_start(tutti_comm *comm)
{
    const char *folder = setting_path(SETTING_TRACE);
    struct trace *trace = NULL;
    tutti_status status = folder ? trace_open(folder, describe(comm), &trace) : TUTTI_OK;
    if (trace)
        set_trace(comm, trace);
    if (comm->trace && comm_is_asynchronous(comm))
        status = courier_start(comm->device, comm->trace, &comm->courier, &comm->context.trace);
    else if (comm->trace)
        comm->context.trace = comm->trace->teams;
    if (status != TUTTI_OK)
        log_alert("rank %d goes on without a trace%s (see TUTTI_TRACE): %s", comm->rank,
                  comm->trace ? " of its kernels" : "", tutti_last_error());
    comm->is_shown = has_profiler() || comm->trace;
}

void tracing_stop(tutti_comm *comm)
{
    courier_stop(comm->courier);
    struct trace *trace = comm->trace;
    if (trace)
        set_trace(comm, NULL);
    trace_close(trace);
}

void tracing_note_cause(const tutti_comm *comm)
{
    if (comm->trace)
        snprintf(comm->trace->header->failure, sizeof comm->trace->header->failure, "%s", comm->cause);
}

void tracing_begin(const struct batch *batch)
{
    push_range(batch);
    struct trace *trace = batch->comm->trace;
    const uint64_t now = trace_start(trace);
    for (int i = 0; trace && i < batch->count; i++) {
        const struct call *call = &batch->tasks[i].call;
        trace_note_more(trace, TRACK_CALLS, TRACE_CALL, now, batch->capture != 0,
                        call_is_p2p(call) ? call->bytes : call->count,
                        trace_describe(call->collective, call->type, call->op, 0, call->root));
    }
}

void tracing_end(const struct batch *batch)
{
    if (batch->comm->trace)
        trace_note(batch->comm->trace, TRACK_CALLS, TRACE_END, clock_monotonic(), batch->status != TUTTI_OK);
    pop_range();
}
