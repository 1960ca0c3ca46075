/* The rows that CUDA's back end and HIP's have alike: queues, and keeping one communicator's launches in order. The
 * including file first defines enter() and leave(), which begin and end a device scope, GPU_CALL() for the
 * functions that both vendors have under one name, and GPU_ADD_DEPENDENCIES. It supplies the primitives below.
 *
 * One event stands for a queue's latest launch. An eager launch records it, and waits for it first unless the stream is
 * the same as last time. A graph begins by waiting for it and ends by recording it. We never see a replay, so once
 * there has been a graph, every eager launch waits.
 *
 * Queues are pooled and never freed: freeing would wait for other communicators' kernels, and graphs may outlive us.
 * A graph does not hold its queue. A user object could do that, but costs every replay up to 45 us. */
#ifndef TUTTI_DEVICE_GPU_BACKEND_H
#define TUTTI_DEVICE_GPU_BACKEND_H

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/arithmetic.h"
#include "device/gpu.h"

enum { QUEUES_AT_ONCE = 16, OPEN_CAPTURES = 4 };

struct gpu_capture {
    uint64_t id;
    void *last;   /* the node of the queue's latest kernel in it */
    void *record; /* hangs on `last`, off the stream's path */
};

struct gpu_queue {
    struct queue queue;
    struct gpu_queue *next;
    atomic_bool taken;
    void *latest, *link; /* events */
    void *side;          /* a stream */

    bool launched, captured;
    struct gpu_capture captures[OPEN_CAPTURES];
    unsigned captures_seen;
    struct gpu_capture *open; /* between begin and end, if the launches go into a graph */
};

static struct gpu_queue *gpu_queue_of(struct queue *queue)
{
    return (struct gpu_queue *)queue;
}

/* ---- The primitives ---- */

/* Of an entry of the image. `*module` is the previous entry's, and is replaced if this one begins another. */
static tutti_status load_kernel(struct device *device, const struct image *image, int entry, void **module,
                                void **kernel);

static tutti_status alloc_state(void **state, size_t bytes);
static void free_state(void *state);

static tutti_status create_stream(void **stream);
static tutti_status create_event(void **event);
static tutti_status query_event(void *event); /* TUTTI_IN_PROGRESS until it has happened */

/* After eager launches, for a vendor whose launches do not record the event themselves. */
static tutti_status record_launches(void *event, void *stream);

/* Unlike a handle, an id is never used again. It is 0 if the vendor has none. */
static tutti_status identify_stream(void *stream, unsigned long long *id);

/* Both vendors number these alike. */
enum capturing { NOT_CAPTURING, CAPTURING, CAPTURE_BROKEN };
static tutti_status find_capture(void *stream, enum capturing *capturing, uint64_t *id);

/* A capture's graph, and the nodes that the stream's next one will follow. */
struct frontier {
    void *graph;
    void *const *ends;
    size_t count;
};

static tutti_status find_frontier(void *stream, struct frontier *frontier);

/* A node that waits for the event as it stands at each replay. */
static tutti_status capture_wait(void *stream, void *event);

/* ---- The pool ---- */

/* All at once: getting a kernel loads it, which later, beside a waiting kernel, might never end. */
static tutti_status load_image(struct device *device, const struct image *image)
{
    void *module = NULL, **kernels = calloc((size_t)image->count, sizeof *kernels);
    tutti_status status = kernels ? TUTTI_OK : fail_system("cannot load the kernels");
    for (int i = 0; i < image->count && status == TUTTI_OK; i++)
        status = load_kernel(device, image, i, &module, &kernels[i]);
    if (status == TUTTI_OK)
        gpu_of(device)->kernels = kernels;
    else
        free(kernels);
    return status;
}

/* The status pages are our own, pinned: the driver's would vanish under our threads when the device is reset. They are
 * shared, so that a fork does not move them. */
static tutti_status grow_pool(struct device *device, struct gpu_queue **pool, size_t state_bytes, size_t status_bytes)
{
    state_bytes = round_up(state_bytes, 256);
    status_bytes = round_up(status_bytes, 256);
    const size_t pinned = QUEUES_AT_ONCE * status_bytes;
    struct gpu_queue *queues = calloc(QUEUES_AT_ONCE, sizeof *queues);
    char *pages = queues ? mmap(NULL, pinned, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
    if (pages == MAP_FAILED) {
        free(queues);
        return fail_system("cannot allocate a communicator's queue");
    }
    void *states = NULL;
    char *on_device = NULL;
    tutti_status status = alloc_state(&states, QUEUES_AT_ONCE * state_bytes);
    if (status == TUTTI_OK && (status = device->backend->pin(device, pages, pinned, &on_device)) != TUTTI_OK)
        free_state(states);
    if (status != TUTTI_OK) {
        munmap(pages, pinned);
        free(queues);
        return status;
    }
    for (int i = 0; i < QUEUES_AT_ONCE; i++) {
        queues[i].queue = (struct queue){device, (char *)states + i * state_bytes, pages + i * status_bytes,
                                         on_device + i * status_bytes, 0};
        queues[i].next = i + 1 < QUEUES_AT_ONCE ? &queues[i + 1] : *pool;
    }
    *pool = queues;
    return TUTTI_OK;
}

/* In a relaxed scope, with the pool's lock held. */
static tutti_status take_queue(struct device *device, struct gpu_queue **pool, size_t state_bytes, size_t status_bytes,
                               struct queue **taken)
{
    struct gpu_queue *queue = *pool;
    while (queue && atomic_load(&queue->taken)) /* pairs with close_queue() */
        queue = queue->next;
    tutti_status status = queue ? TUTTI_OK : grow_pool(device, pool, state_bytes, status_bytes);
    if (status != TUTTI_OK)
        return status;
    queue = queue ? queue : *pool;
    if (!queue->latest)
        status = create_event(&queue->latest);
    if (status == TUTTI_OK && !queue->link)
        status = create_event(&queue->link);
    if (status == TUTTI_OK)
        status = device->backend->fill(device, queue->queue.state, 0, state_bytes);
    if (status != TUTTI_OK)
        return status;
    memset(queue->queue.status_page, 0, status_bytes);
    memset(queue->captures, 0, sizeof queue->captures);
    queue->launched = queue->captured = false;
    atomic_store(&queue->taken, true);
    *taken = &queue->queue;
    return TUTTI_OK;
}

static tutti_status open_queue(struct device *device, const struct image *image, size_t state_bytes,
                               size_t status_bytes, struct queue **queue)
{
    struct gpu *gpu = gpu_of(device);
    struct device_scope scope = enter(device, true);
    pthread_mutex_lock(&gpu->lock);
    tutti_status status = gpu->kernels ? TUTTI_OK : load_image(device, image);
    if (status == TUTTI_OK)
        status = take_queue(device, &gpu->queues, state_bytes, status_bytes, queue);
    pthread_mutex_unlock(&gpu->lock);
    return leave(scope, status);
}

static void close_queue(struct queue *queue)
{
    atomic_store(&gpu_queue_of(queue)->taken, false);
}

/* ---- Captures ---- */

/* Within one graph, the queue's kernels form a chain, whichever streams they were captured on. */
static tutti_status follow(void *stream, void *last)
{
    struct frontier frontier = {0};
    tutti_status status = find_frontier(stream, &frontier);
    for (size_t i = 0; i < frontier.count; i++)
        if (frontier.ends[i] == last)
            return status;
    return status == TUTTI_OK
               ? GPU_CALL(StreamUpdateCaptureDependencies, stream, (void *)&last, 1, GPU_ADD_DEPENDENCIES)
               : status;
}

static tutti_status begin_in_graph(struct gpu_queue *queue, void *stream, uint64_t id, bool mixing)
{
    for (queue->open = queue->captures; queue->open < queue->captures + OPEN_CAPTURES; queue->open++)
        if (queue->open->id == id)
            return queue->open->last ? follow(stream, queue->open->last) : TUTTI_OK;

    queue->open = &queue->captures[queue->captures_seen++ % OPEN_CAPTURES];
    *queue->open = (struct gpu_capture){.id = id};
    queue->captured = mixing;
    return mixing ? capture_wait(stream, queue->latest) : TUTTI_OK;
}

static tutti_status end_in_graph(struct gpu_queue *queue, void *stream)
{
    struct gpu_capture *capture = queue->open;
    struct frontier frontier = {0};
    tutti_status status = find_frontier(stream, &frontier);
    if (status != TUTTI_OK || frontier.count != 1)
        return status;
    void *last = frontier.ends[0], *record = &capture->record;
    if (!capture->record)
        status = GPU_CALL(GraphAddEventRecordNode, record, frontier.graph, (void *)&last, 1, queue->latest);
    else if ((status = GPU_CALL(GraphRemoveDependencies, frontier.graph, (void *)&capture->last, record, 1)) ==
             TUTTI_OK)
        status = GPU_CALL(GraphAddDependencies, frontier.graph, (void *)&last, record, 1);
    capture->last = last;
    return status;
}

/* ---- Streams ---- */

static tutti_status capture_of(struct queue *queue, void *stream, uint64_t *capture)
{
    enum capturing capturing = NOT_CAPTURING;
    uint64_t id = 0;
    struct device_scope scope = enter(queue->device, false);
    tutti_status status = find_capture(stream, &capturing, &id);
    if (capturing == CAPTURE_BROKEN)
        status = fail(TUTTI_ERROR_USAGE, "the capture of stream %p was broken by an earlier error", stream);
    *capture = capturing == CAPTURING ? id + 1 : 0;
    return leave(scope, status);
}

static tutti_status begin_eagerly(struct gpu_queue *queue, void *stream)
{
    unsigned long long id = 0;
    tutti_status status = identify_stream(stream, &id);
    if (status == TUTTI_OK && (queue->captured || (queue->launched && (!id || id != queue->queue.stream_id))))
        status = GPU_CALL(StreamWaitEvent, stream, queue->latest, 0);
    queue->open = NULL;
    queue->queue.stream_id = id;
    queue->launched = true;
    return status;
}

static tutti_status begin(struct queue *queue, void *stream, uint64_t capture, bool mixing)
{
    struct device_scope scope = enter(queue->device, false);
    return leave(scope, capture ? begin_in_graph(gpu_queue_of(queue), stream, capture, mixing)
                                : begin_eagerly(gpu_queue_of(queue), stream));
}

static tutti_status end(struct queue *queue, void *stream)
{
    struct gpu_queue *own = gpu_queue_of(queue);
    struct device_scope scope = enter(queue->device, false);
    return leave(scope, own->open ? end_in_graph(own, stream) : record_launches(own->latest, stream));
}

static tutti_status link_streams(struct queue *queue, void *earlier, void *later)
{
    struct device_scope scope = enter(queue->device, false);
    tutti_status status = GPU_CALL(EventRecord, gpu_queue_of(queue)->link, earlier);
    return leave(scope, status == TUTTI_OK ? GPU_CALL(StreamWaitEvent, later, gpu_queue_of(queue)->link, 0) : status);
}

static tutti_status record_event(struct device *device, void *event, void *stream)
{
    struct device_scope scope = enter(device, false);
    return leave(scope, GPU_CALL(EventRecord, event, stream));
}

static tutti_status side_stream(struct queue *queue, void **stream)
{
    struct gpu_queue *own = gpu_queue_of(queue);
    struct device_scope scope = enter(queue->device, true);
    tutti_status status = own->side ? TUTTI_OK : create_stream(&own->side);
    *stream = own->side;
    return leave(scope, status);
}

static tutti_status poll_queue(struct queue *queue)
{
    struct device_scope scope = enter(queue->device, true);
    return leave(scope, query_event(gpu_queue_of(queue)->latest));
}

#endif
