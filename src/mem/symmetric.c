#include "mem/symmetric.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/group.h"
#include "base/global_lock.h"
#include "base/log.h"
#include "device/multicast_object.h"
#include "health/health.h"

/* For every communicator's list of buffers. It is taken before a communicator's own. A forked child uses none of its
 * parent's lists. */
static struct global_lock lock = GLOBAL_LOCK_RESET_ON_FORK(NULL);

/* ---- Setting up with the peers ---- */

/* For a communicator that has been entered, which it leaves after a failure. */
static tutti_status begin_set_up(tutti_comm *comm, const char *call, struct deadline *deadline)
{
    health_poll(comm->health);
    *deadline = deadline_after((uint64_t)(comm->options.timeout * SECOND), &comm->stop_making);
    tutti_status status = group_is_open() ? group_note(fail(TUTTI_ERROR_USAGE, "%s cannot be part of a group", call))
                                          : health_status(comm->health);
    if (status != TUTTI_OK)
        comm_leave(comm);
    return status;
}

tutti_status symmetric_enter(tutti_symmetric *buffer, const char *call, tutti_comm **comm, struct deadline *deadline)
{
    if (is_inherited(buffer->generation))
        return refuse_inherited(call);
    global_lock_take(&lock);
    *comm = buffer->comm;
    tutti_status status = *comm ? comm_enter(*comm, call)
                                : fail(TUTTI_ERROR_ABORTED, "%s: the communicator was destroyed or aborted", call);
    global_lock_drop(&lock);
    return status == TUTTI_OK ? begin_set_up(*comm, call, deadline) : status;
}

/* After a timeout the ranks are out of step. */
tutti_status symmetric_leave(tutti_comm *comm, tutti_status status)
{
    if (status == TUTTI_ERROR_TIMEOUT)
        health_fail(comm->health, status, tutti_last_error());
    comm_leave(comm);
    return status;
}

tutti_status symmetric_match(tutti_comm *comm, const char text[SET_UP_TEXT_BYTES], struct deadline deadline)
{
    char(*texts)[SET_UP_TEXT_BYTES] = calloc(comm->size, sizeof *texts);
    if (!texts)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot compare the calls", comm->rank), deadline);
    tutti_status status = bootstrap_all_gather(comm->bootstrap, text, SET_UP_TEXT_BYTES, texts, deadline);
    for (int rank = 1; status == TUTTI_OK && rank < comm->size; rank++)
        if (strcmp(texts[rank], texts[0]) != 0)
            status = fail(TUTTI_ERROR_MISMATCH, "the calls differ: rank 0 made %s, but rank %d made %s", texts[0], rank,
                          texts[rank]);
    free(texts);
    return status;
}

/* ---- Buffers ---- */

tutti_status symmetric_make(tutti_comm *comm, size_t bytes, struct deadline deadline, tutti_symmetric **made)
{
    const struct paths *paths = &comm->paths;
    tutti_symmetric *buffer = *made = calloc(1, sizeof *buffer);
    if (buffer)
        *buffer = (tutti_symmetric){comm->device,
                                    comm->generation,
                                    comm->rank,
                                    comm->size,
                                    bytes,
                                    .member = paths->placement.member,
                                    .data = calloc(comm->size, sizeof *buffer->data)};
    if (!buffer || !buffer->data)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot allocate a buffer", comm->rank), deadline);
    tutti_status status = heaps_share(comm, greatest(bytes, 1), &buffer->copies, deadline);
    if (status != TUTTI_OK)
        return status;
    for (int member = 0; member < paths->placement.member_count; member++)
        buffer->data[paths->placement.neighbours[member]] = buffer->copies.of[member].address;
    if (comm_is_asynchronous(comm) && bytes)
        status = comm->device->backend->fill(comm->device, buffer->data[comm->rank], 0, bytes);
    return bootstrap_agree(comm->bootstrap, status, deadline);
}

void symmetric_free(tutti_symmetric *buffer)
{
    if (!buffer)
        return;
    for (struct channel_set *set = buffer->sets, *next; set; set = next) {
        next = set->next;
        channels_free(buffer->device, set);
    }
    if (buffer->multicast)
        buffer->device->backend->multicast->close(buffer->multicast);
    heaps_free(buffer->device, &buffer->copies);
    free(buffer->data);
    free(buffer);
}

tutti_status tutti_symmetric_create(tutti_comm *comm, size_t bytes, tutti_symmetric **made)
{
    if (!made)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: buffer is NULL", __func__);
    *made = NULL;
    if (bytes > MAX_BUFFER_BYTES)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: bytes is %zu, which is more than any machine addresses", __func__,
                    bytes);
    struct deadline deadline;
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK || (status = begin_set_up(comm, __func__, &deadline)) != TUTTI_OK)
        return status;
    char text[SET_UP_TEXT_BYTES] = "";
    snprintf(text, sizeof text, "%s(%zu bytes)", __func__, bytes);
    tutti_symmetric *buffer = NULL;
    if ((status = symmetric_match(comm, text, deadline)) == TUTTI_OK)
        status = symmetric_make(comm, bytes, deadline, &buffer);
    if (status != TUTTI_OK) {
        symmetric_free(buffer);
        return symmetric_leave(comm, status);
    }
    log_info(LOG_ALLOC, "Allocated a symmetric buffer of %zu bytes at %p", bytes, (void *)buffer->data[comm->rank]);
    global_lock_take(&lock);
    buffer->number = ++comm->buffers_made;
    buffer->comm = comm;
    buffer->next = comm->buffers;
    comm->buffers = *made = buffer;
    global_lock_drop(&lock);
    return symmetric_leave(comm, TUTTI_OK);
}

void *tutti_symmetric_data(const tutti_symmetric *buffer, int rank)
{
    return buffer && !is_inherited(buffer->generation) && rank >= 0 && rank < buffer->size ? buffer->data[rank] : NULL;
}

static tutti_status copy(const char *call, const tutti_symmetric *buffer, size_t offset, void *to, const void *from,
                         size_t bytes)
{
    if (!buffer || (bytes && !to && !from))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", call, buffer ? "the host's memory" : "buffer");
    if (is_inherited(buffer->generation))
        return refuse_inherited(call);
    if (offset > buffer->bytes || bytes > buffer->bytes - offset)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %zu bytes at offset %zu go past the buffer's %zu", call, bytes, offset,
                    buffer->bytes);
    char *own = buffer->data[buffer->rank] + offset;
    return bytes ? buffer->device->backend->copy(buffer->device, to ? to : own, from ? from : own, bytes) : TUTTI_OK;
}

tutti_status tutti_symmetric_write(tutti_symmetric *buffer, size_t to, const void *from, size_t bytes)
{
    return copy(__func__, buffer, to, NULL, from, bytes);
}

tutti_status tutti_symmetric_read(const tutti_symmetric *buffer, void *to, size_t from, size_t bytes)
{
    return copy(__func__, buffer, from, to, NULL, bytes);
}

/* With the lock held. What its kernels found is reported while there is someone to report to. */
static void part(tutti_symmetric *buffer)
{
    tutti_comm *comm = buffer->comm;
    for (struct channel_set *set = buffer->sets; set; set = set->next)
        channels_stop(set);
    buffer->comm = NULL;
    tutti_symmetric *before = comm->buffers;
    while (before != buffer && before->next != buffer)
        before = before->next;
    if (before == buffer)
        comm->buffers = buffer->next;
    else
        before->next = buffer->next;
}

/* A forked child must not touch what is its parent's. */
tutti_status tutti_symmetric_destroy(tutti_symmetric *buffer)
{
    if (!buffer || is_inherited(buffer->generation))
        return TUTTI_OK;
    global_lock_take(&lock);
    tutti_comm *comm = buffer->comm && comm_hold(buffer->comm) ? buffer->comm : NULL;
    global_lock_drop(&lock);
    if (comm) {
        health_poll(comm->health);
        comm_leave(comm);
    }
    global_lock_take(&lock);
    if (buffer->comm)
        part(buffer);
    global_lock_drop(&lock);
    symmetric_free(buffer);
    return TUTTI_OK;
}

/* ---- For the communicator ---- */

void symmetric_add_set(tutti_symmetric *buffer, struct channel_set *set)
{
    global_lock_take(&lock);
    set->next = buffer->sets;
    buffer->sets = set;
    global_lock_drop(&lock);
}

bool windows_poll(struct windows *windows, bool stopped, struct channel_fault *fault)
{
    tutti_comm *comm = (tutti_comm *)windows;
    if (!comm->buffers || is_inherited(comm->generation))
        return false;
    bool found = false;
    global_lock_take(&lock);
    for (const tutti_symmetric *buffer = comm->buffers; buffer; buffer = buffer->next)
        for (struct channel_set *set = buffer->sets; set && !found; set = set->next)
            found = channels_watch(comm, buffer, set, stopped, fault);
    global_lock_drop(&lock);
    return found;
}

/* A buffer leaves the list as the last thing that it does with its communicator. */
void symmetric_orphan(tutti_comm *comm)
{
    if (!comm->buffers)
        return;
    global_lock_take(&lock);
    while (comm->buffers)
        part(comm->buffers);
    global_lock_drop(&lock);
}
