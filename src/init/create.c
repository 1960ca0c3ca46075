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
#define NEWS_SPREADS (300 * MILLISECOND)

struct making {
    tutti_comm *comm, *parent;
    struct making *next; /* among the parent's */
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
static bool is_hidden(const struct making *making)
{
    return making->splits && making->place.color == TUTTI_NO_COLOR;
}

static void place_rank(tutti_comm *comm, int rank, int size)
{
    comm->rank = rank;
    comm->size = size;
    atomic_store(&comm->placed, true); /* pairs with tutti_comm_rank() */
}

/* ---- Children ---- */

static void list_child(struct making *making)
{
    tutti_comm *parent = making->parent;
    pthread_mutex_lock(&parent->lock);
    struct making **link = &parent->makings;
    while (*link)
        link = &(*link)->next;
    *link = making;
    pthread_mutex_unlock(&parent->lock);
    atomic_fetch_add(&parent->children_in_progress, making->nonblocking);
    /* An abort closes the parent and then stops those that are listed: either it sees this one, or this sees it. */
    if (atomic_load(&parent->closed))
        atomic_store(&making->comm->stop_making, true);
}

static void unlist_child(struct making *making)
{
    tutti_comm *parent = making->parent;
    pthread_mutex_lock(&parent->lock);
    struct making **link = &parent->makings;
    while (*link != making)
        link = &(*link)->next;
    *link = making->next;
    pthread_mutex_unlock(&parent->lock);
    atomic_fetch_sub(&parent->children_in_progress, making->nonblocking);
}

void makings_stop(tutti_comm *parent)
{
    pthread_mutex_lock(&parent->lock);
    for (struct making *making = parent->makings; making; making = making->next)
        atomic_store(&making->comm->stop_making, true);
    pthread_mutex_unlock(&parent->lock);
}

/* With the parent's lock held. A member that has left the parent without making the child, or -1. The others may have
 * left because of one that died, so that one comes first. Once the child has mail, it watches its ranks itself. */
static int lost_member(const struct making *making)
{
    if (!atomic_load(&making->comm->placed) || atomic_load(&making->comm->has_had_mail))
        return -1;
    int lost = -1;
    enum bootstrap_departure worst = BOOTSTRAP_PRESENT;
    for (int i = 0; i < making->member_count; i++) {
        const int member = making->members[i];
        const enum bootstrap_departure departure = health_how_left(making->parent->health, member)
                                                       ? bootstrap_departure(making->parent->bootstrap, member)
                                                       : BOOTSTRAP_PRESENT;
        if (departure > worst) {
            worst = departure;
            lost = member;
        }
    }
    return lost;
}

void makings_stop_hopeless(tutti_comm *parent)
{
    pthread_mutex_lock(&parent->lock);
    for (struct making *making = parent->makings; making; making = making->next)
        if (lost_member(making) >= 0)
            atomic_store(&making->comm->stop_making, true);
    pthread_mutex_unlock(&parent->lock);
}

/* Words the failure anew if a lost member is behind it. A peer that learnt of the loss first has only said that it
 * gave up. */
static tutti_status blame_lost_member(struct making *making, tutti_status status)
{
    tutti_comm *comm = making->comm, *parent = making->parent;
    if ((status != TUTTI_ERROR_PEER && status != TUTTI_ERROR_ABORTED) || health_peek(comm->health) != TUTTI_IN_PROGRESS)
        return status;
    struct deadline soon = deadline_after(NEWS_SPREADS, &comm->stop_making);
    while (atomic_load(&comm->placed) && !atomic_load(&comm->has_had_mail) && !deadline_aborted(soon) &&
           !deadline_passed(soon))
        clock_sleep(MILLISECOND);
    pthread_mutex_lock(&parent->lock);
    int lost = lost_member(making);
    bool quotes = status == TUTTI_ERROR_PEER;
    char stopped[BOOTSTRAP_STOPPED_BYTES];
    if (lost >= 0)
        status = fail(TUTTI_ERROR_PEER, "rank %d of the parent %s while rank %d needed it for %s%s%s%s", lost,
                      health_how_left(parent->health, lost), parent->rank, comm->made_by,
                      bootstrap_word_stopped(parent->bootstrap, stopped), quotes ? "; in the child, " : "",
                      quotes ? tutti_last_error() : "");
    pthread_mutex_unlock(&parent->lock);
    return status;
}

/* Children use the parent's control one after another, in the order of the calls, which is the same on every rank. */
static tutti_status await_turn(struct making *making, struct deadline deadline)
{
    for (;; clock_sleep(200 * MICROSECOND)) {
        pthread_mutex_lock(&making->parent->lock);
        const struct making *first = making->parent->makings;
        while (first != making && atomic_load(&first->comm->placed))
            first = first->next;
        pthread_mutex_unlock(&making->parent->lock);
        if (first == making)
            return TUTTI_OK;
        if (deadline_aborted(deadline))
            return fail(TUTTI_ERROR_ABORTED, "rank %d was aborted before it could make a child", making->parent->rank);
    }
}

static int compare_members(const void *left, const void *right, void *places)
{
    const int a = *(const int *)left, b = *(const int *)right;
    const int a_key = ((const struct wish *)places)[a].key, b_key = ((const struct wish *)places)[b].key;
    return a_key != b_key ? (a_key > b_key) - (a_key < b_key) : a - b;
}

/* A rank that has no room for the others' wishes fails them too. */
static tutti_status gather_members(struct making *making, struct deadline deadline)
{
    const tutti_comm *parent = making->parent;
    struct wish *places = calloc(parent->size, sizeof *places);
    if (!places)
        return bootstrap_agree(parent->bootstrap, fail_system("rank %d cannot split", parent->rank), deadline);
    tutti_status status = bootstrap_all_gather(parent->bootstrap, &making->place, sizeof *places, places, deadline);
    for (int rank = 0; status == TUTTI_OK && rank < parent->size; rank++)
        if (places[rank].color == making->place.color)
            making->members[making->member_count++] = rank;
    qsort_r(making->members, making->member_count, sizeof *making->members, compare_members, places);
    free(places);
    return status;
}

static tutti_status place_child(struct making *making, struct deadline deadline)
{
    tutti_status status = await_turn(making, deadline);
    if (status == TUTTI_OK && making->splits)
        status = gather_members(making, deadline);
    if (status == TUTTI_OK && !is_hidden(making))
        status = bootstrap_derive_id(making->parent->bootstrap, making->members, making->member_count, deadline,
                                     &making->id);
    for (int rank = 0; status == TUTTI_OK && rank < making->member_count; rank++)
        if (making->members[rank] == making->parent->rank)
            place_rank(making->comm, rank, making->member_count);
    return status;
}

/* ---- Running ---- */

static void discard(tutti_comm *comm)
{
    atomic_store(&comm->closed, true);
    comm_release(comm, "left during init");
}

/* From here to end_making(), neither communicator can be freed. */
static tutti_status begin_making(struct making *making)
{
    if (is_inherited(making->comm->generation))
        return refuse_inherited(making->comm->made_by);
    if (!comm_hold(making->comm))
        return fail(TUTTI_ERROR_ABORTED, "the communicator was destroyed or aborted before its group ended");
    if (making->parent && !comm_hold(making->parent)) {
        tutti_status status = fail(TUTTI_ERROR_ABORTED, "the parent was destroyed or aborted before the group ended");
        health_fail(making->comm->health, status, tutti_last_error());
        comm_leave(making->comm);
        return status;
    }
    if (making->parent)
        list_child(making);
    return TUTTI_OK;
}

static void end_making(struct making *making, tutti_status status)
{
    tutti_comm *comm = making->comm;
    if (status != TUTTI_OK) {
        health_fail(comm->health, status, tutti_last_error());
        /* Or else the peers would only learn that this rank left, and blame it. */
        if (comm->bootstrap && status != TUTTI_ERROR_ABORTED)
            bootstrap_announce_failure(comm->bootstrap, status, tutti_last_error());
    } else if (!is_hidden(making)) {
        health_set_ready(comm->health, comm->dock, comm->windows);
        atomic_store(&comm->made, true);
    }
    if (making->parent) {
        unlist_child(making);
        comm_leave(making->parent);
    }
    comm_leave(comm);
}

static tutti_status make(struct making *making)
{
    tutti_comm *comm = making->comm;
    struct deadline deadline = deadline_after((uint64_t)(comm->options.timeout * SECOND), &comm->stop_making);
    log_set_device(comm->device->ordinal);
    tutti_status status = making->parent ? place_child(making, deadline) : TUTTI_OK;
    if (status == TUTTI_OK && !is_hidden(making)) {
        health_list(comm->health, &making->id, comm->rank, comm->size, MAIL_INQUIRY);
        status = connect_ranks(comm, &making->id, deadline);
    }
    if (making->parent && !making->splits && comm->bootstrap)
        status = bootstrap_note_shrink(making->parent->bootstrap, comm->bootstrap, status);
    if (making->parent)
        status = blame_lost_member(making, status);
    end_making(making, status);
    return status;
}

static void free_making(struct making *making)
{
    if (is_hidden(making))
        discard(making->comm);
    free(making->members);
    free(making);
}

static void *make_on_thread(void *argument)
{
    struct making *making = argument;
    tutti_status status = make(making);
    if (making->nonblocking)
        free_making(making);
    return (void *)(intptr_t)status;
}

/* After a failure, and with a non-blocking one in any case, the making is no longer the caller's. */
static tutti_status start_making(struct making *making)
{
    bool detaches = making->nonblocking;
    pthread_t thread;
    tutti_status status = begin_making(making);
    if (status == TUTTI_OK && (status = thread_start(&thread, "tutti-init", make_on_thread, making)) != TUTTI_OK)
        end_making(making, status);
    if (status != TUTTI_OK) {
        free_making(making);
        return status;
    }
    if (detaches)
        pthread_detach(thread);
    else
        making->thread = thread;
    return detaches ? TUTTI_IN_PROGRESS : TUTTI_OK;
}

static bool is_failure(tutti_status status)
{
    return status != TUTTI_OK && status != TUTTI_IN_PROGRESS;
}

tutti_status makings_run(struct making **makings, int count)
{
    tutti_status outcome = TUTTI_OK;
    for (int i = 0; i < count; i++) {
        tutti_status status = start_making(makings[i]);
        makings[i] = status == TUTTI_OK ? makings[i] : NULL;
        outcome = status == TUTTI_OK || is_failure(outcome) ? outcome : status;
    }
    /* The others may be waiting for the one that did not start. */
    for (int i = 0; i < count && is_failure(outcome); i++)
        if (makings[i])
            atomic_store(&makings[i]->comm->stop_making, true);
    for (int i = 0; i < count; i++) {
        if (!makings[i])
            continue;
        void *status;
        pthread_join(makings[i]->thread, &status);
        if (status && !is_failure(outcome))
            outcome = status_repeat((tutti_status)(intptr_t)status, health_cause(makings[i]->comm->health));
        free_making(makings[i]);
    }
    return outcome;
}

void makings_cancel(struct making **makings, int count, tutti_status status, const char *cause)
{
    for (int i = 0; i < count; i++) {
        if (comm_hold(makings[i]->comm)) {
            health_fail(makings[i]->comm->health, status, cause);
            comm_leave(makings[i]->comm);
        }
        free_making(makings[i]);
    }
}

static tutti_status make_here(struct making *making)
{
    tutti_status status = begin_making(making);
    if (status == TUTTI_OK)
        status = make(making);
    free_making(making);
    return status;
}

static void on_tick(void *comm)
{
    makings_stop_hopeless(comm);
    credits_revoke_departed(comm);
}

static void on_message(void *user, int tag)
{
    tutti_comm *comm = user;
    atomic_store(&comm->has_had_mail, true);
    if (tag == MAIL_REGION)
        windows_note_message(comm->windows);
}

/* Makes a communicator by the recipe, now or later, and takes over its members. A handle is given out unless this
 * fails. */
static tutti_status set_about(const char *call, struct making recipe, struct device *device, tutti_options options,
                              int rank, int size, tutti_comm **handle)
{
    struct making *making = malloc(sizeof *making);
    tutti_status status = making ? comm_allocate(&recipe.comm) : fail_system("%s", call);
    if (status != TUTTI_OK) {
        free(recipe.members);
        free(making);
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
        free(making);
        return status;
    }
    if (!recipe.parent)
        place_rank(comm, rank, size);
    const bool follows_parent = recipe.parent && options.flags & TUTTI_BLOCK_AS_PARENT;
    recipe.nonblocking = follows_parent ? recipe.parent->options.nonblocking : options.nonblocking;
    *making = recipe;

    if (!group_is_open())
        status = recipe.nonblocking ? start_making(making) : make_here(making);
    else if ((status = group_add_making(making, recipe.nonblocking)) != TUTTI_OK)
        free_making(making);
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
    return set_about(call, (struct making){.id = launch->id}, device, options, launch->rank, launch->size, comm);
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

static tutti_status list_survivors(struct making *recipe, const int *excluded, int count)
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
static tutti_status create_child(const char *call, struct making recipe, const int *excluded, int count,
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
    struct making recipe = {.parent = comm, .splits = true, .place = {color, key}};
    return group_note(create_child(__func__, recipe, NULL, 0, options, child));
}

tutti_status tutti_comm_shrink(tutti_comm *comm, const int *excluded, int count, const tutti_options *options,
                               tutti_comm **child)
{
    return group_note(create_child(__func__, (struct making){.parent = comm}, excluded, count, options, child));
}
