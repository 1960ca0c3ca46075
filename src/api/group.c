#include "api/group.h"

#include <stdio.h>
#include <stdlib.h>

#include "api/enqueue.h"
#include "device/cpu/thread_pool.h"

struct list {
    void *items;
    int count, capacity;
};

/* A task as the group holds it. */
struct grouped {
    tutti_comm *comm;
    struct task task;
};

struct grouped_step {
    struct step step;
    int thread; /* from 1, if it runs beside others */
    tutti_status status;
    char cause[STATUS_TEXT_BYTES];
};

struct group {
    int depth;
    tutti_status status;
    bool has_kind[2]; /* of blocking communicators, and of non-blocking ones */
    struct list calls, jobs, steps;
    struct list sorted, batches; /* for the end */
    char cause[STATUS_TEXT_BYTES];
};

/* A thread keeps its lists from one group to the next. */
static _Thread_local struct group group;
static pthread_key_t cleanup;

static void free_lists(void *ended)
{
    struct group *own = ended;
    free(own->calls.items);
    free(own->jobs.items);
    free(own->steps.items);
    free(own->sorted.items);
    free(own->batches.items);
    *own = (struct group){0};
}

static void create_cleanup(void)
{
    pthread_key_create(&cleanup, free_lists);
}

static tutti_status reserve(struct list *list, int count, size_t item_bytes)
{
    if (count <= list->capacity)
        return TUTTI_OK;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_cleanup);
    pthread_setspecific(cleanup, &group);
    void *items = count < INT32_MAX / 2 ? reallocarray(list->items, 2 * (size_t)count, item_bytes) : NULL;
    if (!items)
        return fail(TUTTI_ERROR_SYSTEM, "there is no memory for a group of %d calls", count);
    list->items = items;
    list->capacity = 2 * count;
    return TUTTI_OK;
}

bool group_is_open(void)
{
    return group.depth > 0;
}

tutti_status group_note(tutti_status status)
{
    if (is_failure(status) && group.depth > 0 && group.status == TUTTI_OK) {
        group.status = status;
        snprintf(group.cause, sizeof group.cause, "%s", tutti_last_error());
    }
    return status;
}

tutti_status tutti_report(tutti_status status, const char *message)
{
    message = message ? message : tutti_status_text(status);
    if (status != TUTTI_OK)
        return group_note(fail(status, "%s", message));
    log_warn("%s", message);
    return TUTTI_OK;
}

/* ---- Adding ---- */

static tutti_status note_kind(bool nonblocking)
{
    group.has_kind[nonblocking] = true;
    if (group.has_kind[!nonblocking])
        return fail(TUTTI_ERROR_ARGUMENT, "blocking and non-blocking communicators cannot share a group");
    return TUTTI_OK;
}

tutti_status group_add_task(tutti_comm *comm, const struct task *task)
{
    struct list *list = &group.calls;
    tutti_status status = note_kind(comm->options.nonblocking);
    if (status != TUTTI_OK || (status = reserve(list, list->count + 1, sizeof(struct grouped))) != TUTTI_OK)
        return status;
    struct grouped *added = (struct grouped *)list->items + list->count;
    added->comm = comm;
    added->task = *task;
    added->task.position = list->count;
    if (task->call.sent.counts)
        status = call_copy_shares(&added->task.call, comm->size);
    list->count += status == TUTTI_OK;
    return status;
}

tutti_status group_add_init_job(struct job *job)
{
    struct list *list = &group.jobs;
    tutti_status status = note_kind(job->nonblocking);
    if (status == TUTTI_OK && (status = reserve(list, list->count + 1, sizeof job)) == TUTTI_OK)
        ((struct job **)list->items)[list->count++] = job;
    return status;
}

/* ---- Steps ---- */

static tutti_status run_step(const struct step *step)
{
    tutti_status status = comm_enter(step->comm, step->call);
    if (status == TUTTI_OK) {
        status = step->run(step->comm, step);
        comm_leave(step->comm);
    }
    return status;
}

tutti_status group_run_step(const struct step *step)
{
    struct list *list = &group.steps;
    if (!group_is_open())
        return run_step(step);
    const tutti_status status = reserve(list, list->count + 1, sizeof(struct grouped_step));
    if (status == TUTTI_OK)
        ((struct grouped_step *)list->items)[list->count++] = (struct grouped_step){.step = *step};
    return group_note(status);
}

static tutti_status run_steps_in_order(const struct list *list, enum step_turn turn)
{
    const struct grouped_step *steps = list->items;
    tutti_status status = TUTTI_OK;
    for (int i = 0; i < list->count && status == TUTTI_OK; i++)
        if (steps[i].step.turn == turn)
            status = run_step(&steps[i].step);
    return status;
}

/* Runs the steps that have this thread, up to the first that fails. */
static void run_steps_of_thread(const void *argument, int thread, int threads)
{
    (void)threads;
    const struct list *list = argument;
    struct grouped_step *steps = list->items;
    for (struct grouped_step *own = steps; own < steps + list->count; own++) {
        if (own->thread == thread + 1 && (own->status = run_step(&own->step)) != TUTTI_OK) {
            snprintf(own->cause, sizeof own->cause, "%s", tutti_last_error());
            return;
        }
    }
}

static tutti_status run_steps_beside(const struct list *list)
{
    struct grouped_step *steps = list->items;
    int threads = 0;
    for (int i = 0; i < list->count; i++) {
        if (steps[i].step.turn != STEP_BESIDE)
            continue;
        const struct grouped_step *first = steps;
        while (first->step.turn != STEP_BESIDE || first->step.comm != steps[i].step.comm)
            first++;
        steps[i].thread = first->thread ? first->thread : ++threads;
    }
    tutti_status status = threads ? thread_pool_run(run_steps_of_thread, list, threads) : TUTTI_OK;
    for (int i = 0; i < list->count && status == TUTTI_OK; i++)
        if (steps[i].status != TUTTI_OK)
            status = status_repeat(steps[i].status, steps[i].cause);
    return status;
}

/* ---- Calls that use each other's buffers ---- */

/* A collective of `later`, or any call of it if the other is a collective, that needs a call of `earlier` to be over.
 * Messages never wait for each other, since they may need each other to move. */
static const struct task *find_dependent(const struct batch *earlier, const struct batch *later, int first)
{
    for (const struct task *a = earlier->tasks + first; a < earlier->tasks + earlier->count; a++) {
        const struct task *end = later->tasks + (call_is_p2p(&a->call) ? later->collectives : later->count);
        for (const struct task *b = later->tasks; b < end; b++)
            if (a->position < b->position && calls_conflict(&a->call, &b->call) &&
                (earlier == later || !comm_is_asynchronous(earlier->comm) || a->call.stream == b->call.stream))
                return b;
    }
    return NULL;
}

/* Ranks of one communicator that one thread drives. */
static bool are_peers(const tutti_comm *a, const tutti_comm *b)
{
    return a == b || (a->rank != b->rank && bootstrap_hash(a->bootstrap) == bootstrap_hash(b->bootstrap));
}

/* Messages of two communicators cannot be put in order either, and one's bounce buffer would not wait for the other. */
static tutti_status check_messages_apart(const struct batch *first, const struct batch *second)
{
    if (first->comm->device != second->comm->device || are_peers(first->comm, second->comm))
        return TUTTI_OK;
    for (const struct task *a = first->tasks + first->collectives; a < first->tasks + first->count; a++)
        for (const struct task *b = second->tasks + second->collectives; b < second->tasks + second->count; b++)
            if (calls_conflict(&a->call, &b->call))
                return fail(TUTTI_ERROR_USAGE,
                            "calls %d and %d of the group are messages of two communicators, and one overwrites the "
                            "other's buffer: end the group between them",
                            a->position + 1, b->position + 1);
    return TUTTI_OK;
}

/* The least turn that `earlier` leaves to `later`. */
static int turn_after(const struct batch *earlier, const struct batch *later)
{
    if (are_peers(earlier->comm, later->comm))
        return earlier->turn;
    return earlier->comm->device == later->comm->device && find_dependent(earlier, later, 0) ? earlier->turn + 1 : 0;
}

static int by_turn(const void *left, const void *right)
{
    const struct batch *a = left, *b = right;
    return a->turn != b->turn ? a->turn - b->turn : a->tasks->position - b->tasks->position;
}

/* Sets the batches' turns, and sorts them by those. Refuses an order that cannot be kept. A communicator's collectives
 * run in the order given in any case: the mesh lets those that conflict share no launch. */
static tutti_status order_batches(struct batch *batches, int count)
{
    for (const struct batch *batch = batches; batch < batches + count; batch++) {
        const struct task *late = find_dependent(batch, batch, batch->collectives);
        if (late)
            return fail(TUTTI_ERROR_USAGE,
                        "call %d of the group, %s, uses the buffer of an earlier send or receive, but those run after "
                        "their communicator's collectives: end the group between them",
                        late->position + 1, tutti_collective_name(late->call.collective));
        for (const struct batch *other = batches; other < batch; other++) {
            const tutti_status status = check_messages_apart(other, batch);
            if (status != TUTTI_OK)
                return status;
        }
    }
    bool waits = false;
    for (bool moved = count > 1; moved;) {
        moved = false;
        for (int pair = 0; pair < count * count; pair++) {
            struct batch *later = &batches[pair % count];
            const int turn = turn_after(&batches[pair / count], later);
            if (turn >= count)
                return fail(TUTTI_ERROR_USAGE, "two communicators of the group each use the other's results: end the "
                                               "group between those calls");
            if (turn > later->turn) {
                later->turn = turn;
                moved = waits = true;
            }
        }
    }
    if (waits)
        qsort(batches, count, sizeof *batches, by_turn);
    return TUTTI_OK;
}

/* ---- Ending ---- */

static struct batch *batch_of(struct batch *batches, int *count, tutti_comm *comm)
{
    for (int i = *count - 1; i >= 0; i--)
        if (batches[i].comm == comm)
            return &batches[i];
    batches[*count] = (struct batch){.comm = comm};
    return &batches[(*count)++];
}

/* Makes a batch of each communicator's calls. Returns their number. */
static int sort_into_batches(const struct grouped *calls, int count, struct task *sorted, struct batch *batches)
{
    int batch_count = 0;
    for (int i = 0; i < count; i++)
        batch_of(batches, &batch_count, calls[i].comm)->count++;
    for (struct batch *batch = batches; batch < batches + batch_count; batch++) {
        batch->tasks = sorted;
        sorted += batch->count;
        batch->count = 0;
    }
    for (int messages = 0; messages < 2; messages++) {
        for (int i = 0; i < count; i++) {
            if (call_is_p2p(&calls[i].task.call) != messages)
                continue;
            struct batch *batch = batch_of(batches, &batch_count, calls[i].comm);
            batch->tasks[batch->count++] = calls[i].task;
            batch->collectives += !messages;
        }
    }
    return batch_count;
}

static tutti_status run_in_turns(struct batch *batches, int count, double *estimate)
{
    tutti_status status = order_batches(batches, count);
    for (int first = 0, end = 0; status == TUTTI_OK && first < count; first = end) {
        while (end < count && batches[end].turn == batches[first].turn)
            end++;
        double part = 0;
        batches_await_cpu(batches, first);
        status = estimate ? batches_estimate(batches + first, end - first, &part)
                          : batches_run(batches + first, end - first);
        if (estimate)
            *estimate += part;
    }
    return status;
}

static tutti_status run_calls(struct group *own, double *estimate)
{
    int count = own->calls.count;
    tutti_status status = reserve(&own->sorted, count, sizeof(struct task));
    if (status != TUTTI_OK || (status = reserve(&own->batches, count, sizeof(struct batch))) != TUTTI_OK || count == 0)
        return status;
    struct batch *batches = own->batches.items;
    int batch_count = sort_into_batches(own->calls.items, count, own->sorted.items, batches), entered = 0;
    while (status == TUTTI_OK && entered < batch_count &&
           (status = comm_enter(batches[entered].comm, "tutti_group_end")) == TUTTI_OK)
        status = health_status(batches[entered++].comm->health);
    if (status == TUTTI_OK)
        status = run_in_turns(batches, batch_count, estimate);
    while (entered > 0)
        comm_leave(batches[--entered].comm);
    return status;
}

static tutti_status run_all(struct group *own, double *estimate)
{
    if (estimate || !own->steps.count)
        return run_calls(own, estimate);
    tutti_status status = run_steps_in_order(&own->steps, STEP_FIRST);
    if (status == TUTTI_OK)
        status = run_calls(own, NULL);
    if (status == TUTTI_OK)
        status = run_steps_in_order(&own->steps, STEP_LAST);
    return status == TUTTI_OK ? run_steps_beside(&own->steps) : status;
}

static tutti_status end(const char *call, double *estimate)
{
    struct group *own = &group;
    if (own->depth == 0)
        return fail(TUTTI_ERROR_USAGE, "%s: this thread has no open group", call);
    if (--own->depth > 0)
        return TUTTI_OK;

    tutti_status status = own->status, jobs = TUTTI_OK;
    if (status != TUTTI_OK)
        init_jobs_cancel(own->jobs.items, own->jobs.count, status_repeat(status, own->cause), own->cause);
    else if (estimate)
        init_jobs_cancel(own->jobs.items, own->jobs.count, TUTTI_ERROR_USAGE, "its group was only estimated");
    else if (own->jobs.count)
        jobs = init_jobs_run(own->jobs.items, own->jobs.count);
    if (status == TUTTI_OK)
        status = is_failure(jobs) ? jobs : run_all(own, estimate);

    for (int i = 0; i < own->calls.count; i++)
        free((void *)((struct grouped *)own->calls.items)[i].task.call.sent.counts);
    own->calls.count = own->jobs.count = own->steps.count = 0;
    own->has_kind[0] = own->has_kind[1] = false;
    own->status = TUTTI_OK;
    return status == TUTTI_OK ? jobs : status;
}

tutti_status tutti_group_start(void)
{
    group.depth++;
    return TUTTI_OK;
}

tutti_status tutti_group_end(void)
{
    return end(__func__, NULL);
}

tutti_status tutti_group_estimate(double *microseconds)
{
    double estimate = 0;
    if (!microseconds)
        group_note(fail(TUTTI_ERROR_ARGUMENT, "%s: microseconds is NULL", __func__));
    else if (group.depth > 1)
        group_note(fail(TUTTI_ERROR_USAGE, "%s: only the outermost group can be estimated", __func__));
    tutti_status refusal = group.depth > 1 ? status_repeat(group.status, group.cause) : TUTTI_OK;
    tutti_status status = end(__func__, &estimate);
    if (status == TUTTI_OK && refusal == TUTTI_OK && microseconds)
        *microseconds = estimate;
    return status == TUTTI_OK ? refusal : status;
}
