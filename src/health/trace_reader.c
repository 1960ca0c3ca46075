#include "health/trace_reader.h"
#include "abi/kernels.h"

#include <stdlib.h>
#include <unistd.h>

#include "abi/arguments.h"
#include "base/error.h"
#include "base/thread.h"
#include "kernels/image.h"

#define PERIOD (100 * MILLISECOND)
#define NAP (10 * MILLISECOND)

enum { CLOCK_READINGS = 4 };

struct courier {
    struct device *device;
    struct trace *trace;
    struct mapping memory;
    struct trace_bank bank;
    struct queue *queue; /* its own, for reading the clock */
    void *stream;
    bool reading; /* a kernel has yet to write the time */
    pthread_t thread;
    atomic_bool stopping;
    uint64_t counters[MAX_TEAMS * (TRACE_COUNTER_BYTES / sizeof(uint64_t))];
};

/* Many programs exit without destroying their communicators. */
static atomic_int at_work;
static atomic_bool exiting;
static pid_t employer;

static void finish_at_exit(void)
{
    atomic_store(&exiting, true);
    for (uint64_t start = clock_now(); employer == getpid() && atomic_load(&at_work) && clock_now() - start < SECOND;)
        clock_sleep(MILLISECOND);
}

/* The driver has its handlers by now, so ours runs before them. */
static void watch_for_exit(void)
{
    employer = getpid();
    atexit(finish_at_exit);
}

/* A reading is late by a store's trip, or by more. The reader of the trace takes the least late. */
static void read_clock(struct courier *courier)
{
    const size_t place = offsetof(struct watch, wait.nanoseconds);
    uint64_t *word = (uint64_t *)((char *)courier->queue->watch + place), time = 0;
    void *on_device = (char *)courier->queue->watch_on_device + place;
    if (!courier->reading)
        courier->reading = courier->device->backend->launch(courier->queue, courier->stream, KERNEL_CLOCK,
                                                            (struct grid){1, 1}, &on_device) == TUTTI_OK;
    for (uint64_t start = clock_now(); !time && clock_now() - start < MILLISECOND / 2;)
        time = __atomic_load_n(word, __ATOMIC_RELAXED);
    if (!time)
        return;
    trace_note_more(courier->trace, TRACK_CLOCK, TRACE_CLOCK, clock_monotonic(), 0, time, 0);
    __atomic_store_n(word, 0, __ATOMIC_RELAXED);
    courier->reading = false;
}

/* A kernel may overwrite the oldest meanwhile, which their laps then show. */
static bool copy_records(const struct courier *courier, uint32_t track, uint64_t from, uint64_t to)
{
    const uint64_t ring = UINT64_C(1) << courier->bank.shift;
    for (from = to - least(to - from, ring); from < to;) {
        const uint64_t count = least(to - from, ring - from % ring);
        if (courier->device->backend->copy(courier->device, trace_place(courier->trace->teams, track, from),
                                           trace_place(courier->bank, track, from),
                                           count * sizeof(struct trace_record)) != TUTTI_OK)
            return false;
        from += count;
    }
    return true;
}

/* False once the GPU cannot be read. */
static bool collect(struct courier *courier, bool *news)
{
    const struct trace_bank seen = {(char *)courier->counters, courier->bank.tracks, 0};
    if (courier->device->backend->copy(courier->device, seen.memory, courier->bank.memory,
                                       (size_t)seen.tracks * TRACE_COUNTER_BYTES) != TUTTI_OK)
        return false;
    for (uint32_t track = 0; track < seen.tracks; track++) {
        uint64_t *filed = trace_counter(courier->trace->teams, track), count = *trace_counter(seen, track);
        if (count == *filed)
            continue;
        if (!copy_records(courier, track, *filed, count))
            return false;
        *filed = count;
        *news = true;
    }
    return true;
}

static bool is_dismissed(const struct courier *courier)
{
    return atomic_load(&courier->stopping) || atomic_load(&exiting);
}

static void *run(void *argument)
{
    struct courier *courier = argument;
    for (bool last = false, news = true; collect(courier, &news); news = false) {
        for (int i = 0; news && i < CLOCK_READINGS; i++)
            read_clock(courier);
        if (last)
            break;
        for (uint64_t slept = 0; slept < PERIOD && !(last = is_dismissed(courier)); slept += NAP)
            clock_sleep(NAP);
    }
    atomic_fetch_sub(&at_work, 1);
    return NULL;
}

static void destroy(struct courier *courier)
{
    if (courier->queue)
        courier->device->backend->close_queue(courier->queue);
    if (courier->memory.address)
        courier->device->backend->unmap(courier->device, courier->memory);
    free(courier);
}

static tutti_status equip(struct courier *courier)
{
    struct device *device = courier->device;
    const struct backend *backend = device->backend;
    tutti_status status = backend->create(device, MEMORY_FOR_USER, trace_bank_bytes(courier->bank), &courier->memory);
    courier->bank.memory = courier->memory.address;
    if (status == TUTTI_OK)
        status = backend->fill(device, courier->bank.memory, 0, trace_bank_bytes(courier->bank));
    if (status == TUTTI_OK)
        status =
            backend->open_queue(device, &kernels_image, sizeof(struct state), sizeof(struct watch), &courier->queue);
    return status == TUTTI_OK ? backend->streams->side_stream(courier->queue, &courier->stream) : status;
}

tutti_status courier_start(struct device *device, struct trace *trace, struct courier **courier,
                           struct trace_bank *bank)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_exit);
    struct courier *made = calloc(1, sizeof *made);
    if (!made)
        return fail_system("cannot allocate a courier");
    made->device = device;
    made->trace = trace;
    made->bank = trace->teams;
    atomic_fetch_add(&at_work, 1);
    tutti_status status = equip(made);
    if (status != TUTTI_OK || (status = thread_start(&made->thread, "tutti-courier", run, made)) != TUTTI_OK) {
        atomic_fetch_sub(&at_work, 1);
        destroy(made);
        return status;
    }
    *courier = made;
    *bank = made->bank;
    return TUTTI_OK;
}

void courier_stop(struct courier *courier)
{
    if (!courier)
        return;
    atomic_store(&courier->stopping, true);
    pthread_join(courier->thread, NULL);
    destroy(courier);
}
