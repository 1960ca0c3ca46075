#include "health/trace_reader.h"
#include "abi/kernels.h"

#include <stdlib.h>
#include <unistd.h>

#include "abi/plan.h"
#include "base/error.h"
#include "base/thread.h"
#include "kernels/image.h"

#define PERIOD (100 * MILLISECOND)
#define POLL_INTERVAL (10 * MILLISECOND)

enum { CLOCK_READINGS = 4 };

struct trace_reader {
    struct device *device;
    struct trace *trace;
    struct mapping memory;
    struct trace_bank bank;
    struct queue *queue; /* its own, for reading the clock */
    void *stream;
    bool reading; /* a kernel has yet to write the time */
    pthread_t thread;
    atomic_bool stopping; /* pairs with should_stop(): the last copy then has all that ran before */
    uint64_t counters[MAX_TEAMS * (TRACE_COUNTER_BYTES / sizeof(uint64_t))];
};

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
static void watch_for_exit(void)
{
    owner_process = getpid();
    atexit(finish_at_exit);
}

/* A reading is late by a store's trip, or by more. `tutti trace` takes the least late. */
static void read_clock(struct trace_reader *reader)
{
    const size_t place = offsetof(struct status_page, wait.nanoseconds);
    uint64_t *word = (uint64_t *)((char *)reader->queue->status_page + place), time = 0;
    void *on_device = (char *)reader->queue->status_page_on_device + place;
    if (!reader->reading)
        reader->reading = reader->device->backend->launch(reader->queue, reader->stream, KERNEL_CLOCK,
                                                          (struct grid){1, 1}, &on_device) == TUTTI_OK;
    for (uint64_t start = clock_now(); !time && clock_now() - start < MILLISECOND / 2;)
        time = __atomic_load_n(word, __ATOMIC_RELAXED);
    if (!time)
        return;
    trace_note_more(reader->trace, TRACK_CLOCK, TRACE_CLOCK, clock_monotonic(), 0, time, 0);
    __atomic_store_n(word, 0, __ATOMIC_RELAXED);
    reader->reading = false;
}

/* A kernel may overwrite the oldest meanwhile, which their laps then show. */
static bool copy_records(const struct trace_reader *reader, uint32_t track, uint64_t from, uint64_t to)
{
    const uint64_t ring = UINT64_C(1) << reader->bank.shift;
    for (from = to - least(to - from, ring); from < to;) {
        const uint64_t count = least(to - from, ring - from % ring);
        if (reader->device->backend->copy(reader->device, trace_place(reader->trace->teams, track, from),
                                          trace_place(reader->bank, track, from),
                                          count * sizeof(struct trace_record)) != TUTTI_OK)
            return false;
        from += count;
    }
    return true;
}

/* False once the GPU cannot be read. */
static bool collect(struct trace_reader *reader, bool *found_new)
{
    const struct trace_bank seen = {(char *)reader->counters, reader->bank.tracks, 0};
    if (reader->device->backend->copy(reader->device, seen.memory, reader->bank.memory,
                                      (size_t)seen.tracks * TRACE_COUNTER_BYTES) != TUTTI_OK)
        return false;
    for (uint32_t track = 0; track < seen.tracks; track++) {
        uint64_t *copied = trace_counter(reader->trace->teams, track), count = *trace_counter(seen, track);
        if (count == *copied)
            continue;
        if (!copy_records(reader, track, *copied, count))
            return false;
        *copied = count;
        *found_new = true;
    }
    return true;
}

static bool should_stop(const struct trace_reader *reader)
{
    return atomic_load(&reader->stopping) || atomic_load(&exiting);
}

static void *run(void *argument)
{
    struct trace_reader *reader = argument;
    for (bool last = false, found_new = true; collect(reader, &found_new); found_new = false) {
        for (int i = 0; found_new && i < CLOCK_READINGS; i++)
            read_clock(reader);
        if (last)
            break;
        for (uint64_t slept = 0; slept < PERIOD && !(last = should_stop(reader)); slept += POLL_INTERVAL)
            clock_sleep(POLL_INTERVAL);
    }
    atomic_fetch_sub(&running, 1);
    return NULL;
}

static void destroy(struct trace_reader *reader)
{
    if (reader->queue)
        reader->device->backend->close_queue(reader->queue);
    if (reader->memory.address)
        reader->device->backend->unmap(reader->device, reader->memory);
    free(reader);
}

static tutti_status allocate(struct trace_reader *reader)
{
    struct device *device = reader->device;
    const struct backend *backend = device->backend;
    tutti_status status = backend->create(device, MEMORY_FOR_USER, trace_bank_bytes(reader->bank), &reader->memory);
    reader->bank.memory = reader->memory.address;
    if (status == TUTTI_OK)
        status = backend->fill(device, reader->bank.memory, 0, trace_bank_bytes(reader->bank));
    if (status == TUTTI_OK)
        status = backend->open_queue(device, &kernels_image, sizeof(struct state), sizeof(struct status_page),
                                     &reader->queue);
    return status == TUTTI_OK ? backend->streams->side_stream(reader->queue, &reader->stream) : status;
}

tutti_status trace_reader_start(struct device *device, struct trace *trace, struct trace_reader **reader,
                                struct trace_bank *bank)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_exit);
    struct trace_reader *made = calloc(1, sizeof *made);
    if (!made)
        return fail_system("cannot allocate a trace reader");
    made->device = device;
    made->trace = trace;
    made->bank = trace->teams;
    atomic_fetch_add(&running, 1);
    tutti_status status = allocate(made);
    if (status != TUTTI_OK || (status = thread_start(&made->thread, "tutti-courier", run, made)) != TUTTI_OK) {
        atomic_fetch_sub(&running, 1);
        destroy(made);
        return status;
    }
    *reader = made;
    *bank = made->bank;
    return TUTTI_OK;
}

void trace_reader_stop(struct trace_reader *reader)
{
    if (!reader)
        return;
    atomic_store(&reader->stopping, true);
    pthread_join(reader->thread, NULL);
    destroy(reader);
}
