#include "init/job.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "bootstrap/gather.h"
#include "init/connect.h"
#include "init/credits.h"
#include "mem/regions.h"

/* Within this time after one rank has learnt of a death, all have. */
#define MEMBERSHIP_DELAY (300 * MILLISECOND)

static void place_rank(tutti_comm *comm, int rank, int size)
{
    comm->rank = rank;
    comm->size = size;
    atomic_store(&comm->placed, true); /* pairs with tutti_comm_rank() */
}

/* ---- Children ---- */

static void list_child(struct job *job)
{
    tutti_comm *parent = job->parent;
    pthread_mutex_lock(&parent->lock);
    struct job **link = &parent->jobs;
    while (*link)
        link = &(*link)->next;
    *link = job;
    pthread_mutex_unlock(&parent->lock);
    health_count_child(parent->health, 1);
    atomic_fetch_add(&parent->children_in_progress, job->nonblocking);
    /* An abort closes the parent and then stops those that are listed: either it sees this one, or this sees it. */
    if (atomic_load(&parent->closed))
        atomic_store(&job->comm->stop_init, true);
}

static void unlist_child(struct job *job)
{
    tutti_comm *parent = job->parent;
    pthread_mutex_lock(&parent->lock);
    struct job **link = &parent->jobs;
    while (*link != job)
        link = &(*link)->next;
    *link = job->next;
    pthread_mutex_unlock(&parent->lock);
    health_count_child(parent->health, -1);
    atomic_fetch_sub(&parent->children_in_progress, job->nonblocking);
}

/* With the parent's lock held. A member that has left the parent without making the child, or -1. The others may have
 * left because of one that died, so that one comes first. Once the child has a message, it watches its ranks itself. */
static int lost_member(const struct job *job)
{
    if (!atomic_load(&job->comm->placed) || atomic_load(&job->comm->has_had_message))
        return -1;
    int lost = -1;
    enum bootstrap_departure worst = BOOTSTRAP_PRESENT;
    for (int i = 0; i < job->member_count; i++) {
        const int member = job->members[i];
        const enum bootstrap_departure departure = health_how_left(job->parent->health, member)
                                                       ? bootstrap_departure(job->parent->bootstrap, member)
                                                       : BOOTSTRAP_PRESENT;
        if (departure > worst) {
            worst = departure;
            lost = member;
        }
    }
    return lost;
}

static void stop_children(tutti_comm *parent, bool all)
{
    pthread_mutex_lock(&parent->lock);
    for (struct job *job = parent->jobs; job; job = job->next)
        if (all || lost_member(job) >= 0)
            atomic_store(&job->comm->stop_init, true);
    pthread_mutex_unlock(&parent->lock);
}

void init_jobs_stop(tutti_comm *parent)
{
    stop_children(parent, true);
}

/* Reports a lost member as the cause, if there is one. A peer that learnt of the loss first has only said that it
 * gave up. */
static tutti_status blame_lost_member(struct job *job, tutti_status status)
{
    tutti_comm *comm = job->comm, *parent = job->parent;
    if ((status != TUTTI_ERROR_PEER && status != TUTTI_ERROR_ABORTED) || health_peek(comm->health) != TUTTI_IN_PROGRESS)
        return status;
    struct deadline soon = deadline_after(MEMBERSHIP_DELAY, &comm->stop_init);
    while (atomic_load(&comm->placed) && !atomic_load(&comm->has_had_message) && !deadline_aborted(soon) &&
           !deadline_passed(soon))
        clock_sleep(MILLISECOND);
    pthread_mutex_lock(&parent->lock);
    int lost = lost_member(job);
    bool quotes = status == TUTTI_ERROR_PEER;
    char stopped[BOOTSTRAP_STOPPED_BYTES];
    if (lost >= 0)
        status = fail(TUTTI_ERROR_PEER, "rank %d of the parent %s while rank %d needed it for %s%s%s%s", lost,
                      health_how_left(parent->health, lost), parent->rank, comm->made_by,
                      bootstrap_describe_silent(parent->bootstrap, stopped), quotes ? "; in the child, " : "",
                      quotes ? tutti_last_error() : "");
    pthread_mutex_unlock(&parent->lock);
    return status;
}

/* Children use the parent's bootstrap one after another, in the order of the calls, which is the same on every rank. */
static tutti_status await_turn(struct job *job, struct deadline deadline)
{
    for (;; clock_sleep(200 * MICROSECOND)) {
        pthread_mutex_lock(&job->parent->lock);
        const struct job *first = job->parent->jobs;
        while (first != job && atomic_load(&first->comm->placed))
            first = first->next;
        pthread_mutex_unlock(&job->parent->lock);
        if (first == job)
            return TUTTI_OK;
        if (deadline_aborted(deadline))
            return fail(TUTTI_ERROR_ABORTED, "rank %d was aborted before it could make a child", job->parent->rank);
    }
}

static int compare_members(const void *left, const void *right, void *places)
{
    const int a = *(const int *)left, b = *(const int *)right;
    const int a_key = ((const struct split_key *)places)[a].key, b_key = ((const struct split_key *)places)[b].key;
    return a_key != b_key ? (a_key > b_key) - (a_key < b_key) : a - b;
}

static tutti_status gather_members(struct job *job, struct deadline deadline)
{
    const tutti_comm *parent = job->parent;
    tutti_status status = TUTTI_OK;
    struct split_key *places =
        gather_all(parent->bootstrap, parent->size, &job->place, sizeof *places, deadline, &status);
    for (int rank = 0; places && rank < parent->size; rank++)
        if (places[rank].color == job->place.color)
            job->members[job->member_count++] = rank;
    qsort_r(job->members, job->member_count, sizeof *job->members, compare_members, places);
    free(places);
    return status;
}

struct grow_request {
    tutti_id id;
    int32_t id_source, size;
};

static tutti_status choose_id(const struct grow_request *requests, int count, tutti_id *id)
{
    int best = 0;
    for (int rank = 1; rank < count; rank++) {
        if (requests[rank].size != requests[0].size)
            return fail(TUTTI_ERROR_MISMATCH, "rank 0 grows to %d ranks, but rank %d to %d", requests[0].size, rank,
                        requests[rank].size);
        best = requests[rank].id_source > requests[best].id_source ? rank : best;
    }
    if (requests[best].id_source == NO_ID)
        return fail(TUTTI_ERROR_USAGE, "no member has an id to grow by: each grow needs a new one, made on one rank");
    for (int rank = best + 1; rank < count; rank++)
        if (requests[rank].id_source == requests[best].id_source &&
            memcmp(&requests[rank].id, &requests[best].id, sizeof *id) != 0)
            return fail(TUTTI_ERROR_MISMATCH, "rank %d and rank %d have different ids to grow by", best, rank);
    *id = requests[best].id;
    return TUTTI_OK;
}

/* If the members cannot come, one that knows the id tells the newcomers. */
static tutti_status place_grown(struct job *job, tutti_status status, struct deadline deadline)
{
    const tutti_comm *parent = job->parent;
    const struct grow_request mine = {job->launch.id, job->id_source, job->launch.size};
    struct grow_request *requests =
        status == TUTTI_OK ? gather_all(parent->bootstrap, parent->size, &mine, sizeof mine, deadline, &status) : NULL;
    if (requests)
        status = choose_id(requests, parent->size, &job->launch.id);
    free(requests);
    if (status != TUTTI_OK)
        return mine.id_source == NO_ID ? status : bootstrap_decline(&mine.id, parent->rank, mine.size, status);
    job->comm->members = parent->size;
    place_rank(job->comm, parent->rank, mine.size);
    return TUTTI_OK;
}

static tutti_status place_child(struct job *job, struct deadline deadline)
{
    tutti_status status = await_turn(job, deadline);
    if (job->grows)
        return place_grown(job, status, deadline);
    if (status == TUTTI_OK && job->splits)
        status = gather_members(job, deadline);
    if (status == TUTTI_OK && !init_job_is_hidden(job))
        status = bootstrap_derive_id(job->parent->bootstrap, job->members, job->member_count, &job->launch.id);
    for (int rank = 0; status == TUTTI_OK && rank < job->member_count; rank++)
        if (job->members[rank] == job->parent->rank)
            place_rank(job->comm, rank, job->member_count);
    return status;
}

/* ---- Running ---- */

void init_discard(tutti_comm *comm)
{
    atomic_store(&comm->closed, true);
    comm_release(comm, "left during init");
}

/* From here to end_job(), neither communicator can be freed. */
static tutti_status begin_job(struct job *job)
{
    if (is_inherited(job->comm->generation))
        return refuse_inherited(job->comm->made_by);
    if (!comm_hold(job->comm))
        return fail(TUTTI_ERROR_ABORTED, "the communicator was destroyed or aborted before its group ended");
    if (job->parent && !comm_hold(job->parent)) {
        tutti_status status = fail(TUTTI_ERROR_ABORTED, "the parent was destroyed or aborted before the group ended");
        health_fail(job->comm->health, status, tutti_last_error());
        comm_leave(job->comm);
        return status;
    }
    if (job->parent)
        list_child(job);
    return TUTTI_OK;
}

static void end_job(struct job *job, tutti_status status)
{
    tutti_comm *comm = job->comm;
    if (status != TUTTI_OK) {
        health_fail(comm->health, status, tutti_last_error());
        /* Or else the peers would only learn that this rank left, and blame it. */
        if (comm->bootstrap && status != TUTTI_ERROR_ABORTED)
            bootstrap_announce_failure(comm->bootstrap, status, tutti_last_error());
    } else if (!init_job_is_hidden(job)) {
        health_set_ready(comm->health, comm->remote_port, comm->windows);
        atomic_store(&comm->made, true);
    }
    if (job->parent) {
        unlist_child(job);
        comm_leave(job->parent);
    }
    comm_leave(comm);
}

static tutti_status run(struct job *job)
{
    tutti_comm *comm = job->comm;
    struct deadline deadline = deadline_after(comm_timeout(comm), &comm->stop_init);
    log_set_device(comm->device->ordinal);
    tutti_status status = job->parent ? place_child(job, deadline) : TUTTI_OK;
    if (status == TUTTI_OK && !init_job_is_hidden(job)) {
        health_list(comm->health, &job->launch.id, comm->rank, comm->size, TAG_STATUS);
        status = connect_ranks(comm, &job->launch.id, deadline);
    }
    if (job->parent && !job->splits && comm->bootstrap)
        status = bootstrap_note_shrink(job->parent->bootstrap, comm->bootstrap, status);
    if (job->parent)
        status = blame_lost_member(job, status);
    end_job(job, status);
    return status;
}

static void free_job(struct job *job)
{
    if (init_job_is_hidden(job))
        init_discard(job->comm);
    free(job);
}

static void *run_on_thread(void *argument)
{
    struct job *job = argument;
    tutti_status status = run(job);
    if (job->nonblocking)
        free_job(job);
    return (void *)(intptr_t)status;
}

/* After a failure, and with a non-blocking one in any case, the job is no longer the caller's. */
static tutti_status start_job(struct job *job)
{
    bool detaches = job->nonblocking;
    pthread_t thread;
    tutti_status status = begin_job(job);
    if (status == TUTTI_OK && (status = thread_start(&thread, "tutti-init", run_on_thread, job)) != TUTTI_OK)
        end_job(job, status);
    if (status != TUTTI_OK) {
        free_job(job);
        return status;
    }
    if (detaches)
        pthread_detach(thread);
    else
        job->thread = thread;
    return detaches ? TUTTI_IN_PROGRESS : TUTTI_OK;
}

tutti_status init_jobs_run(struct job **jobs, int count)
{
    tutti_status outcome = TUTTI_OK;
    for (int i = 0; i < count; i++) {
        tutti_status status = start_job(jobs[i]);
        jobs[i] = status == TUTTI_OK ? jobs[i] : NULL;
        outcome = status == TUTTI_OK || is_failure(outcome) ? outcome : status;
    }
    /* The others may be waiting for the one that did not start. */
    for (int i = 0; i < count && is_failure(outcome); i++)
        if (jobs[i])
            atomic_store(&jobs[i]->comm->stop_init, true);
    for (int i = 0; i < count; i++) {
        if (!jobs[i])
            continue;
        void *status;
        pthread_join(jobs[i]->thread, &status);
        if (status && !is_failure(outcome))
            outcome = status_repeat((tutti_status)(intptr_t)status, health_cause(jobs[i]->comm->health));
        free_job(jobs[i]);
    }
    return outcome;
}

void init_jobs_cancel(struct job **jobs, int count, tutti_status status, const char *cause)
{
    for (int i = 0; i < count; i++) {
        if (comm_hold(jobs[i]->comm)) {
            health_fail(jobs[i]->comm->health, status, cause);
            comm_leave(jobs[i]->comm);
        }
        free_job(jobs[i]);
    }
}

tutti_status init_job_run(struct job *job)
{
    if (job->nonblocking)
        return start_job(job);
    tutti_status status = begin_job(job);
    if (status == TUTTI_OK)
        status = run(job);
    free_job(job);
    return status;
}

static void on_tick(void *comm)
{
    stop_children(comm, false); /* those that wait for a rank which will never join */
    credits_revoke_departed(comm);
}

static void on_message(void *user, int tag)
{
    tutti_comm *comm = user;
    atomic_store(&comm->has_had_message, true);
    if (tag == TAG_REGISTRAR)
        regions_note_message(comm->resources.regions);
}

static void list_survivors(struct job *job, const int *excluded, int count)
{
    int *left_out = job->members; /* until the list, which stays behind, overwrites it */
    for (int i = 0; i < count; i++)
        left_out[excluded[i]] = true;
    for (int rank = 0; rank < job->parent->size; rank++)
        if (!left_out[rank])
            job->members[job->member_count++] = rank;
}

tutti_status init_job_create(const char *call, const struct job *request, const int *excluded, int count,
                             struct device *device, tutti_options options, struct job **created)
{
    const tutti_comm *parent = request->parent;
    struct job *job = calloc(1, sizeof *job + (parent ? parent->size : 0) * sizeof *job->members);
    if (!job)
        return fail_system("%s", call);
    memcpy(job, request, offsetof(struct job, comm));
    const struct health_callbacks callbacks = {.tick = on_tick, .message = on_message};
    const tutti_status status = comm_allocate(call, device, options, callbacks, &job->comm);
    if (status != TUTTI_OK) {
        free(job);
        return status;
    }
    if (!parent)
        place_rank(job->comm, job->launch.rank, job->launch.size);
    else if (!job->splits)
        list_survivors(job, excluded, count);
    job->nonblocking =
        parent && options.flags & TUTTI_BLOCK_AS_PARENT ? parent->options.nonblocking : options.nonblocking;
    *created = job;
    return TUTTI_OK;
}
