/* Capturing streams into graphs, and launching those. Branches run side by side. */
#include <stdlib.h>

#include "standin/core.h"

struct standin_node {
    struct job job;
    struct list after;
    struct task *task; /* during a launch */
    bool seen;
};

struct standin_graph {
    struct standin_graph *next_open;
    int holders;
    struct list nodes;
    struct task *latest; /* launch */

    /* Of its capture. */
    uint64_t id;
    enum standin_capture_mode mode;
    pthread_t thread;
    bool broken;
    struct list streams; /* the first began it */
};

_Thread_local enum standin_capture_mode standin_capture_mode;

static struct standin_graph *open_graphs;

int break_capture(struct standin_graph *graph, int result)
{
    graph->broken = true;
    return result;
}

int check_captures(void)
{
    int result = STANDIN_OK;
    for (struct standin_graph *graph = open_graphs; graph && standin_capture_mode != STANDIN_RELAXED;
         graph = graph->next_open)
        if (pthread_equal(graph->thread, pthread_self())
                ? graph->mode != STANDIN_RELAXED
                : graph->mode == STANDIN_GLOBAL && standin_capture_mode == STANDIN_GLOBAL)
            result = break_capture(graph, STANDIN_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

static void add_all(struct list *list, void *const *items, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!list_has(list, items[i]))
            list_add(list, items[i]);
}

static struct standin_node *add_node(struct standin_graph *graph, const struct job *job, void *const *after,
                                     size_t count)
{
    struct standin_node *node = grab(sizeof *node);
    node->job = *job;
    add_all(&node->after, after, count);
    list_add(&graph->nodes, node);
    return node;
}

/* ---- Capturing ---- */

static void enter_capture(struct standin_stream *stream, struct standin_graph *graph)
{
    stream->graph = graph;
    list_add(&graph->streams, stream);
}

int standin_begin_capture(struct standin_stream *stream, enum standin_capture_mode mode)
{
    static uint64_t captures;
    LOCKED;
    int result = resolve(&stream);
    if (result || stream->graph)
        return result ? result : STANDIN_ILLEGAL_STATE;
    if (stream == stream->context->legacy)
        return STANDIN_STREAM_CAPTURE_UNSUPPORTED;
    struct standin_graph *graph = grab(sizeof *graph);
    *graph = (struct standin_graph){open_graphs, 1, .id = ++captures, .mode = mode, .thread = pthread_self()};
    open_graphs = graph;
    enter_capture(stream, graph);
    return STANDIN_OK;
}

int capture_job(struct standin_stream *stream, const struct job *job)
{
    if (stream->graph->broken)
        return STANDIN_STREAM_CAPTURE_INVALIDATED;
    struct standin_node *node = add_node(stream->graph, job, stream->ends.items, stream->ends.count);
    list_clear(&stream->ends);
    list_add(&stream->ends, node);
    return STANDIN_OK;
}

int capture_record(struct standin_event *event, struct standin_stream *stream)
{
    event->capture = stream->graph->id;
    list_clear(&event->ends);
    add_all(&event->ends, stream->ends.items, stream->ends.count);
    return STANDIN_OK;
}

int capture_wait(struct standin_stream *stream, struct standin_event *event, bool external)
{
    if (external && stream->graph)
        return capture_job(stream, &(struct job){.kind = JOB_WAIT, .context = stream->context, .event = event});
    if (!event->capture)
        return break_capture(stream->graph, STANDIN_STREAM_CAPTURE_ISOLATION);
    struct standin_graph *graph = open_graphs;
    while (graph && graph->id != event->capture)
        graph = graph->next_open;
    if (!graph)
        return STANDIN_INVALID_VALUE;
    if (stream->graph && stream->graph != graph)
        return break_capture(graph, break_capture(stream->graph, STANDIN_STREAM_CAPTURE_MERGE));
    if (!stream->graph)
        enter_capture(stream, graph);
    add_all(&stream->ends, event->ends.items, event->ends.count);
    return STANDIN_OK;
}

static void mark_all(const struct list *nodes)
{
    for (size_t i = 0; i < nodes->count; i++) {
        struct standin_node *node = nodes->items[i];
        if (!node->seen) {
            node->seen = true;
            mark_all(&node->after);
        }
    }
}

int standin_end_capture(struct standin_stream *stream, struct standin_graph **graph)
{
    LOCKED;
    int result = resolve(&stream);
    if (result || !stream->graph || stream->graph->streams.items[0] != stream)
        return result ? result : STANDIN_ILLEGAL_STATE;
    struct standin_graph *made = stream->graph, **link = &open_graphs;
    while (*link != made)
        link = &(*link)->next_open;
    *link = made->next_open;
    result = made->broken ? STANDIN_STREAM_CAPTURE_INVALIDATED : STANDIN_OK;
    mark_all(&stream->ends);
    for (size_t i = 0; i < made->streams.count; i++) {
        struct standin_stream *branch = made->streams.items[i];
        for (size_t end = 0; end < branch->ends.count && !result; end++)
            if (!((struct standin_node *)branch->ends.items[end])->seen)
                result = STANDIN_STREAM_CAPTURE_UNJOINED;
        list_clear(&branch->ends);
        branch->graph = NULL;
    }
    list_clear(&made->streams);
    *graph = result ? NULL : made;
    if (result)
        graph_drop(made);
    return result;
}

int standin_look_at_capture(struct standin_stream *stream, struct standin_capture *capture)
{
    LOCKED;
    int result = resolve(&stream);
    *capture = (struct standin_capture){STANDIN_NOT_CAPTURING, 0, NULL, NULL, 0};
    if (!result && stream->graph)
        *capture = (struct standin_capture){stream->graph->broken ? STANDIN_INVALIDATED : STANDIN_CAPTURING,
                                            stream->graph->id, stream->graph,
                                            (struct standin_node *const *)stream->ends.items, stream->ends.count};
    return result;
}

int standin_add_ends(struct standin_stream *stream, struct standin_node *const *nodes, size_t count, bool replace)
{
    LOCKED;
    int result = resolve(&stream);
    if (result || !stream->graph)
        return result ? result : STANDIN_ILLEGAL_STATE;
    struct list ends = {0};
    add_all(&ends, stream->ends.items, replace ? 0 : stream->ends.count);
    add_all(&ends, (void *const *)nodes, count);
    list_clear(&stream->ends);
    stream->ends = ends;
    return STANDIN_OK;
}

/* ---- Editing ---- */

int standin_add_event_node(struct standin_graph *graph, struct standin_node *const *after, size_t count,
                           struct standin_event *event, bool records, struct standin_node **node)
{
    LOCKED;
    for (size_t i = 0; i < count; i++)
        if (!list_has(&graph->nodes, after[i]))
            return STANDIN_INVALID_VALUE;
    *node = add_node(graph,
                     &(struct job){.kind = records ? JOB_RECORD : JOB_WAIT, .context = event->context, .event = event},
                     (void *const *)after, count);
    return STANDIN_OK;
}

int standin_add_edge(struct standin_node *from, struct standin_node *to)
{
    LOCKED;
    if (from == to || list_has(&to->after, from))
        return STANDIN_INVALID_VALUE;
    list_add(&to->after, from);
    return STANDIN_OK;
}

int standin_remove_edge(struct standin_node *from, struct standin_node *to)
{
    LOCKED;
    for (size_t i = 0; i < to->after.count; i++) {
        if (to->after.items[i] == from) {
            to->after.items[i] = to->after.items[--to->after.count];
            return STANDIN_OK;
        }
    }
    return STANDIN_INVALID_VALUE;
}

/* ---- Life ---- */

void standin_hold_graph(struct standin_graph *graph)
{
    LOCKED;
    graph->holders++;
}

void graph_drop(struct standin_graph *graph)
{
    if (--graph->holders)
        return;
    for (size_t i = 0; i < graph->nodes.count; i++) {
        list_clear(&((struct standin_node *)graph->nodes.items[i])->after);
        free(graph->nodes.items[i]);
    }
    list_clear(&graph->nodes);
    task_keep(&graph->latest, NULL);
    free(graph);
}

void standin_drop_graph(struct standin_graph *graph)
{
    LOCKED;
    graph_drop(graph);
}

/* ---- Launching ---- */

/* A wait is for what its event stands for at the launch, in the order in which the nodes were made. */
static void make_task(struct standin_node *node)
{
    struct job job = node->job;
    job.kind = job.kind == JOB_WAIT || job.kind == JOB_RECORD ? JOB_NONE : job.kind;
    node->task = task_create(&job);
    if (node->job.kind == JOB_WAIT)
        task_follow(node->task, job.event->task);
    if (node->job.kind == JOB_RECORD) {
        task_keep(&job.event->task, node->task);
        job.event->capture = 0;
    }
}

int standin_launch_graph(struct standin_graph *graph, struct standin_stream *stream)
{
    LOCKED;
    int result = resolve(&stream);
    if (result || stream->graph)
        return result ? result : break_capture(stream->graph, STANDIN_STREAM_CAPTURE_UNSUPPORTED);
    const struct job nothing = {.context = stream->context};
    struct task *first = task_create(&nothing), *last = task_create(&nothing);
    for (size_t i = 0; i < graph->nodes.count; i++)
        make_task(graph->nodes.items[i]);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const struct standin_node *node = graph->nodes.items[i];
        task_follow(node->task, first);
        for (size_t j = 0; j < node->after.count; j++)
            task_follow(node->task, ((struct standin_node *)node->after.items[j])->task);
        task_follow(last, node->task);
    }
    for (size_t i = 0; i < graph->nodes.count; i++) {
        struct standin_node *node = graph->nodes.items[i];
        task_start(node->task);
        task_keep(&node->task, NULL);
    }
    task_follow(first, graph->latest);
    task_keep(&graph->latest, last);
    last->graph = graph;
    graph->holders++;
    stream_append(stream, first);
    stream_append(stream, last);
    return STANDIN_OK;
}
