/* The calls of tutti.h that create a communicator: each checks its arguments, and then runs an init job or adds it to
 * the thread's group. */
#include "api/group.h"
#include "api/options.h"
#include "base/settings.h"

/* A handle is given out unless this fails. */
static tutti_status submit(const char *call, const struct job *request, const int *excluded, int count,
                           struct device *device, tutti_options options, tutti_comm **handle)
{
    struct job *job = NULL;
    tutti_status status = init_job_create(call, request, excluded, count, device, options, &job);
    if (status != TUTTI_OK)
        return status;
    tutti_comm *comm = job->comm;
    if (!group_is_open())
        status = init_job_run(job);
    else if ((status = group_add_init_job(job)) != TUTTI_OK)
        init_jobs_cancel(&job, 1, status, tutti_last_error());
    if (init_job_is_hidden(request))
        return status;
    if (is_failure(status))
        init_discard(comm);
    else
        *handle = comm;
    return status;
}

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
    return submit(call, &(struct job){.launch = *launch}, NULL, 0, device, options, comm);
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

/* `excluded` and `count` are for a shrink. */
static tutti_status check_child(const char *call, const struct job *request, const int *excluded, int count)
{
    const tutti_comm *comm = request->parent;
    if (request->place.color < TUTTI_NO_COLOR)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: color is %d; it must be 0 or more, or TUTTI_NO_COLOR", call,
                    request->place.color);
    if (request->grows && (request->launch.size <= comm->size || request->launch.size > MAX_COMM_RANKS))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: size is %d; it must be above the present %d, and at most %d", call,
                    request->launch.size, comm->size, MAX_COMM_RANKS);
    if (count < 0)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: count is %d", call, count);
    if (count && !excluded)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: excluded is NULL", call);
    for (int i = 0; i < count; i++)
        if (excluded[i] < 0 || excluded[i] >= comm->size || excluded[i] == comm->rank)
            return fail(TUTTI_ERROR_ARGUMENT, "%s: excluded[%d] is %d, which is no peer of rank %d of %d", call, i,
                        excluded[i], comm->rank, comm->size);
    return TUTTI_OK;
}

static void spend_grow_id(struct job *request)
{
    tutti_comm *parent = request->parent;
    if (request->id_source == NO_ID && parent->has_grow_id) {
        request->launch.id = parent->grow_id;
        request->id_source = ID_KEPT;
    }
    parent->has_grow_id = false;
}

static tutti_status create_child(const char *call, struct job *request, const int *excluded, int count,
                                 const tutti_options *given, tutti_comm **child)
{
    tutti_comm *parent = request->parent;
    tutti_status status = begin_call(call, "child", child);
    if (status != TUTTI_OK || (status = comm_enter(parent, call)) != TUTTI_OK)
        return status;
    tutti_options options;
    status = check_child(call, request, excluded, count);
    if (status == TUTTI_OK &&
        (status = options_resolve(call, given ? given : &parent->options, &options)) == TUTTI_OK) {
        if (request->grows)
            spend_grow_id(request);
        status = submit(call, request, excluded, count, parent->device, options, child);
    }
    comm_leave(parent);
    return status;
}

tutti_status tutti_comm_split(tutti_comm *comm, int color, int key, const tutti_options *options, tutti_comm **child)
{
    struct job request = {.parent = comm, .splits = true, .place = {color, key}};
    return group_note(create_child(__func__, &request, NULL, 0, options, child));
}

tutti_status tutti_comm_shrink(tutti_comm *comm, const int *excluded, int count, const tutti_options *options,
                               tutti_comm **child)
{
    return group_note(create_child(__func__, &(struct job){.parent = comm}, excluded, count, options, child));
}

tutti_status tutti_comm_grow_id(tutti_comm *comm, tutti_id *id)
{
    tutti_status status = id ? comm_enter(comm, __func__) : fail(TUTTI_ERROR_ARGUMENT, "%s: id is NULL", __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    status = bootstrap_create_own_id(&comm->grow_id);
    comm->has_grow_id = status == TUTTI_OK;
    if (comm->has_grow_id)
        *id = comm->grow_id;
    comm_leave(comm);
    return group_note(status);
}

tutti_status tutti_comm_grow(tutti_comm *comm, const tutti_id *id, int size, const tutti_options *options,
                             tutti_comm **child)
{
    struct job request = {.parent = comm, .launch.size = size, .grows = true, .id_source = id ? ID_GIVEN : NO_ID};
    if (id)
        request.launch.id = *id;
    return group_note(create_child(__func__, &request, NULL, 0, options, child));
}
