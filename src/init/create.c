#include "init/create.h"

#include <stdlib.h>
#include <string.h>

#include "api/group.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/thread.h"
#include "health/health.h"
#include "init/connect.h"
#include "init/credits.h"
#include "init/options.h"
#include "mem/windows.h"

/* Within this time after one rank has learnt of a death, all have. */
#define MEMBERSHIP_DELAY (300 * MILLISECOND)

struct job {
    tutti_comm *comm, *parent;
    struct job *next; /* among the parent's */
    bool nonblocking;
    bool splits;
    struct wish {
        int color, key;
    } place;
    int *members, member_count; /* the parent's ranks, in their new order; with room for all */
    tutti_id id;
    pthread_t thread;
};

/* A rank that joins no child still takes part in the split, through a communicator that nobody gets. */
static bool is_hidden(const struct job *job)
{
    return job->splits && job->place.color == TUTTI_NO_COLOR;
}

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
    atomic_fetch_sub(&parent->children_in_progress, job->nonblocking);
}

void init_jobs_stop(tutti_comm *parent)
{
    pthread_mutex_lock(&parent->lock);
    for (struct job *job = parent->jobs; job; job = job->next)
        atomic_store(&job->comm->stop_init, true);
    pthread_mutex_unlock(&parent->lock);
}

/* With the parent's lock held. A member that has left the parent without making the child, or -1. The others may have
 * left because of one that died, so that one comes first. Once the child has mail, it watches its ranks itself. */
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

void init_jobs_stop_hopeless(tutti_comm *parent)
{
    pthread_mutex_lock(&parent->lock);
    for (struct job *job = parent->jobs; job; job = job->next)
        if (lost_member(job) >= 0)
            atomic_store(&job->comm->stop_init, true);
    pthread_mutex_unlock(&parent->lock);
}

/* Words the failure anew if a lost member is behind it. A peer that learnt of the loss first has only said that it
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

/* Children use the parent's control one after another, in the order of the calls, which is the same on every rank. */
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
    const int a_key = ((const struct wish *)places)[a].key, b_key = ((const struct wish *)places)[b].key;
    return a_key != b_key ? (a_key > b_key) - (a_key < b_key) : a - b;
}

/* A rank that has no room for the others' wishes fails them too. */
static tutti_status gather_members(struct job *job, struct deadline deadline)
{
    const tutti_comm *parent = job->parent;
    struct wish *places = calloc(parent->size, sizeof *places);
    if (!places)
        return bootstrap_agree(parent->bootstrap, fail_system("rank %d cannot split", parent->rank), deadline);
    tutti_status status = bootstrap_all_gather(parent->bootstrap, &job->place, sizeof *places, places, deadline);
    for (int rank = 0; status == TUTTI_OK && rank < parent->size; rank++)
        if (places[rank].color == job->place.color)
            job->members[job->member_count++] = rank;
    qsort_r(job->members, job->member_count, sizeof *job->members, compare_members, places);
    free(places);
    return status;
}

static tutti_status place_child(struct job *job, struct deadline deadline)
{
    tutti_status status = await_turn(job, deadline);
    if (status == TUTTI_OK && job->splits)
        status = gather_members(job, deadline);
    if (status == TUTTI_OK && !is_hidden(job))
        status = bootstrap_derive_id(job->parent->bootstrap, job->members, job->member_count, &job->id);
    for (int rank = 0; status == TUTTI_OK && rank < job->member_count; rank++)
        if (job->members[rank] == job->parent->rank)
            place_rank(job->comm, rank, job->member_count);
    return status;
}

/* ---- Running ---- */

static void discard(tutti_comm *comm)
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
    } else if (!is_hidden(job)) {
        health_set_ready(comm->health, comm->remote_port, comm->windows);
        atomic_store(&comm->made, true);
    }
    if (job->parent) {
        unlist_child(job);
        comm_leave(job->parent);
    }
    comm_leave(comm);
}

static tutti_status make(struct job *job)
{
    tutti_comm *comm = job->comm;
    struct deadline deadline = deadline_after((uint64_t)(comm->options.timeout * SECOND), &comm->stop_init);
    log_set_device(comm->device->ordinal);
    tutti_status status = job->parent ? place_child(job, deadline) : TUTTI_OK;
    if (status == TUTTI_OK && !is_hidden(job)) {
        health_list(comm->health, &job->id, comm->rank, comm->size, TAG_STATUS);
        status = connect_ranks(comm, &job->id, deadline);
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
    if (is_hidden(job))
        discard(job->comm);
    free(job->members);
    free(job);
}

static void *make_on_thread(void *argument)
{
    struct job *job = argument;
    tutti_status status = make(job);
    if (job->nonblocking)
        free_job(job);
    return (void *)(intptr_t)status;
}

/* After a failure, and with a non-blocking one in any case, the making is no longer the caller's. */
static tutti_status start_job(struct job *job)
{
    bool detaches = job->nonblocking;
    pthread_t thread;
    tutti_status status = begin_job(job);
    if (status == TUTTI_OK && (status = thread_start(&thread, "tutti-init", make_on_thread, job)) != TUTTI_OK)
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

static bool is_failure(tutti_status status)
{
    return status != TUTTI_OK && status != TUTTI_IN_PROGRESS;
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

static tutti_status make_here(struct job *job)
{
    tutti_status status = begin_job(job);
    if (status == TUTTI_OK)
        status = make(job);
    free_job(job);
    return status;
}

static void on_tick(void *comm)
{
    init_jobs_stop_hopeless(comm);
    credits_revoke_departed(comm);
}

static void on_message(void *user, int tag)
{
    tutti_comm *comm = user;
    atomic_store(&comm->has_had_message, true);
    if (tag == TAG_REGISTRAR)
        windows_note_message(comm->windows);
}

/* Makes a communicator by the recipe, now or later, and takes over its members. A handle is given out unless this
 * fails. */
static tutti_status set_about(const char *call, struct job recipe, struct device *device, tutti_options options,
                              int rank, int size, tutti_comm **handle)
{
    struct job *job = malloc(sizeof *job);
    tutti_status status = job ? comm_allocate(&recipe.comm) : fail_system("%s", call);
    if (status != TUTTI_OK) {
        free(recipe.members);
        free(job);
        return status;
    }
    tutti_comm *comm = recipe.comm;
    comm->made_by = call;
    comm->device = device;
    comm->options = options;
    comm->options.name = options.name ? strdup(options.name) : NULL;
    status = health_create(device, &comm->options, call, (struct health_callbacks){comm, on_tick, on_message},
                           &comm->health);
    if (status != TUTTI_OK) {
        free((char *)comm->options.name);
        free(comm);
        free(recipe.members);
        free(job);
        return status;
    }
    if (!recipe.parent)
        place_rank(comm, rank, size);
    const bool follows_parent = recipe.parent && options.flags & TUTTI_BLOCK_AS_PARENT;
    recipe.nonblocking = follows_parent ? recipe.parent->options.nonblocking : options.nonblocking;
    *job = recipe;

    if (!group_is_open())
        status = recipe.nonblocking ? start_job(job) : make_here(job);
    else if ((status = group_add_init_job(job, recipe.nonblocking)) != TUTTI_OK)
        free_job(job);
    if (is_hidden(&recipe))
        return status;
    if (is_failure(status))
        discard(comm);
    else
        *handle = comm;
    return status;
}

/* ---- The calls ---- */

tutti_status tutti_id_create(tutti_id *id)
{
    bootstrap_raise_descriptor_limit();
    return group_note(id ? bootstrap_create_id(id) : fail(TUTTI_ERROR_ARGUMENT, "tutti_id_create: id is NULL"));
}

static tutti_status create(const char *call, const struct launch *launch, const tutti_options *given, tutti_comm **comm)
{
    if (launch->size < 1)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: size is %d; it must be at least 1", call, launch->size);
    if (launch->rank < 0 || launch->rank >= launch->size)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: rank is %d; with size %d it must be from 0 to %d", call, launch->rank,
                    launch->size, launch->size - 1);
    if (launch->size > MAX_COMM_RANKS)
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s: size is %d, but a communicator has at most %d ranks", call,
                    launch->size, MAX_COMM_RANKS);
    tutti_options options;
    struct device *device = NULL;
    tutti_status status = options_resolve(call, given, &options);
    if (status == TUTTI_OK)
        status = device_open(options.backend, options.device, launch->local_rank, &device);
    /* After a bad argument the rank may come again; and in a group, its peers may be the next calls of this thread. */
    if (status == TUTTI_ERROR_ARGUMENT || (status != TUTTI_OK && group_is_open()))
        return status;
    if (status != TUTTI_OK)
        return bootstrap_decline(&launch->id, launch->rank, launch->size, status);
    log_set_device(device->ordinal);
    log_banner(device->runtime);
    settings_review();
    return set_about(call, (struct job){.id = launch->id}, device, options, launch->rank, launch->size, comm);
}

/* What every call that makes a communicator does first. */
static tutti_status begin_call(const char *call, const char *name, tutti_comm **handle)
{
    if (!handle)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", call, name);
    *handle = NULL;
    bootstrap_raise_descriptor_limit();
    return TUTTI_OK;
}

tutti_status tutti_comm_create(const tutti_id *id, int rank, int size, const tutti_options *options, tutti_comm **comm)
{
    struct launch launch = {id ? *id : (tutti_id){{0}}, rank, size, 0};
    tutti_status status = begin_call(__func__, "comm", comm);
    if (status == TUTTI_OK && !id && size > 1)
        status = fail(TUTTI_ERROR_ARGUMENT, "%s: id is NULL, which only one rank may do without", __func__);
    return group_note(status == TUTTI_OK ? create(__func__, &launch, options, comm) : status);
}

tutti_status tutti_comm_create_from_env(const tutti_options *options, tutti_comm **comm)
{
    struct launch launch;
    tutti_status status = begin_call(__func__, "comm", comm);
    if (status == TUTTI_OK)
        status = bootstrap_from_environment(&launch);
    return group_note(status == TUTTI_OK ? create(__func__, &launch, options, comm) : status);
}

static tutti_status list_survivors(struct job *recipe, const int *excluded, int count)
{
    const tutti_comm *comm = recipe->parent;
    if (count < 0)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_comm_shrink: count is %d", count);
    if (count && !excluded)
        return fail(TUTTI_ERROR_ARGUMENT, "tutti_comm_shrink: excluded is NULL");
    int *left_out = recipe->members; /* until the list, which stays behind, overwrites it */
    for (int i = 0; i < count; i++) {
        if (excluded[i] < 0 || excluded[i] >= comm->size || excluded[i] == comm->rank)
            return fail(TUTTI_ERROR_ARGUMENT,
                        "tutti_comm_shrink: excluded[%d] is %d, which is no peer of rank %d of %d", i, excluded[i],
                        comm->rank, comm->size);
        left_out[excluded[i]] = true;
    }
    for (int rank = 0; rank < comm->size; rank++)
        if (!left_out[rank])
            recipe->members[recipe->member_count++] = rank;
    return TUTTI_OK;
}

/* `excluded` and `count` are for a shrink. */
static tutti_status create_child(const char *call, struct job recipe, const int *excluded, int count,
                                 const tutti_options *given, tutti_comm **child)
{
    tutti_comm *parent = recipe.parent;
    tutti_status status = begin_call(call, "child", child);
    if (status != TUTTI_OK || (status = comm_enter(parent, call)) != TUTTI_OK)
        return status;
    tutti_options options;
    recipe.members = calloc(parent->size, sizeof *recipe.members);
    if (!recipe.members)
        status = fail_system("%s", call);
    else if (!recipe.splits)
        status = list_survivors(&recipe, excluded, count);
    else if (recipe.place.color < TUTTI_NO_COLOR)
        status = fail(TUTTI_ERROR_ARGUMENT, "%s: color is %d; it must be 0 or more, or TUTTI_NO_COLOR", call,
                      recipe.place.color);
    if (status == TUTTI_OK)
        status = options_resolve(call, given ? given : &parent->options, &options);
    if (status == TUTTI_OK)
        status = set_about(call, recipe, parent->device, options, 0, 0, child);
    else
        free(recipe.members);
    comm_leave(parent);
    return status;
}

tutti_status tutti_comm_split(tutti_comm *comm, int color, int key, const tutti_options *options, tutti_comm **child)
{
    struct job recipe = {.parent = comm, .splits = true, .place = {color, key}};
    return group_note(create_child(__func__, recipe, NULL, 0, options, child));
}

tutti_status tutti_comm_shrink(tutti_comm *comm, const int *excluded, int count, const tutti_options *options,
                               tutti_comm **child)
{
    return group_note(create_child(__func__, (struct job){.parent = comm}, excluded, count, options, child));
}
