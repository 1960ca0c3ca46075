/* Registered buffers, of tutti.h; and symmetric buffers and their channels, of tutti_channels.h. */
#include "api/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/group.h"
#include "bootstrap/gather.h"

enum {
    MAX_ENDS = 65536,
    ALL_KINDS = TUTTI_MEMORY_CHANNELS | TUTTI_PORT_CHANNELS | TUTTI_SWITCH_CHANNELS,
};

tutti_status tutti_register(tutti_comm *comm, void *memory, size_t bytes, tutti_region **region)
{
    if (!region || (!memory && bytes))
        return group_note(fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", __func__, region ? "memory" : "region"));
    *region = NULL;
    const tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    *region = regions_register(comm->resources.regions, (struct mapping){memory, bytes});
    comm_leave(comm);
    return TUTTI_OK;
}

tutti_status tutti_deregister(tutti_comm *comm, tutti_region *region)
{
    tutti_status status = comm_enter(comm, __func__);
    if (status != TUTTI_OK)
        return group_note(status);
    if (region && !regions_deregister(comm->resources.regions, region))
        status =
            fail(TUTTI_ERROR_ARGUMENT, "%s: region %p is not one of this communicator's", __func__, (void *)region);
    comm_leave(comm);
    return group_note(status);
}

/* Collective. Fails on every rank unless all bring the same text, which describes the call and its arguments. */
static tutti_status begin_set_up(tutti_comm *comm, const char *call, const char text[SET_UP_TEXT_BYTES],
                                 struct deadline *deadline)
{
    *deadline = deadline_after(comm_timeout(comm), &comm->stop_init);
    if (group_is_open())
        return group_note(fail(TUTTI_ERROR_USAGE, "%s cannot be part of a group", call));
    health_poll(comm->health);
    tutti_status status = health_status(comm->health);
    if (status != TUTTI_OK)
        return status;
    char(*texts)[SET_UP_TEXT_BYTES] = gather_all(comm->bootstrap, comm->size, text, sizeof *texts, *deadline, &status);
    for (int rank = 1; status == TUTTI_OK && rank < comm->size; rank++)
        if (strcmp(texts[rank], texts[0]) != 0)
            status = fail(TUTTI_ERROR_MISMATCH, "the calls differ: rank 0 made %s, but rank %d made %s", texts[0], rank,
                          texts[rank]);
    free(texts);
    return status;
}

/* After a timeout the ranks are out of step. */
static tutti_status end_set_up(tutti_comm *comm, tutti_status status)
{
    if (status == TUTTI_ERROR_TIMEOUT)
        health_fail(comm->health, status, tutti_last_error());
    return status;
}

tutti_status symmetric_set_up(tutti_comm *comm, const char *call, const char text[SET_UP_TEXT_BYTES],
                              struct mapping memory, tutti_symmetric **buffer)
{
    struct deadline deadline;
    const tutti_status status = begin_set_up(comm, call, text, &deadline);
    return end_set_up(comm, status == TUTTI_OK ? symmetric_create(comm->windows, memory, deadline, buffer) : status);
}

static tutti_status create(const char *call, tutti_comm *comm, struct mapping memory, tutti_symmetric **buffer)
{
    if (!buffer)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: buffer is NULL", call);
    *buffer = NULL;
    if (memory.bytes > MAX_BUFFER_BYTES)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: bytes is %zu, which is more than any machine addresses", call,
                    memory.bytes);
    tutti_status status = comm_enter(comm, call);
    if (status != TUTTI_OK)
        return status;
    char text[SET_UP_TEXT_BYTES] = "";
    snprintf(text, sizeof text, "%s(%zu bytes)", call, memory.bytes);
    status = symmetric_set_up(comm, call, text, memory, buffer);
    comm_leave(comm);
    return status;
}

tutti_status tutti_symmetric_create(tutti_comm *comm, size_t bytes, tutti_symmetric **buffer)
{
    return create(__func__, comm, (struct mapping){NULL, bytes}, buffer);
}

tutti_status tutti_symmetric_register(tutti_comm *comm, void *memory, size_t bytes, tutti_symmetric **buffer)
{
    if (buffer)
        *buffer = NULL;
    if (!memory || !bytes)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s", __func__, memory ? "bytes is 0" : "memory is NULL");
    if ((uintptr_t)memory % 16)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: memory is %p, which is not aligned to 16 bytes", __func__, memory);
    return create(__func__, comm, (struct mapping){memory, bytes}, buffer);
}

tutti_status tutti_symmetric_destroy(tutti_symmetric *buffer)
{
    if (buffer && !is_inherited(buffer->generation))
        symmetric_destroy(buffer);
    return TUTTI_OK;
}

void *tutti_symmetric_data(const tutti_symmetric *buffer, int rank)
{
    return buffer && !is_inherited(buffer->generation) ? window_data(&buffer->window, rank) : NULL;
}

/* Of `to` and `from`, the one that is NULL stands for the buffer. */
static tutti_status copy(const char *call, const tutti_symmetric *buffer, size_t offset, void *to, const void *from,
                         size_t bytes)
{
    if (!buffer || (bytes && !to && !from))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", call, buffer ? "the host's memory" : "buffer");
    if (is_inherited(buffer->generation))
        return refuse_inherited(call);
    const struct window *window = &buffer->window;
    if (offset > window->bytes || bytes > window->bytes - offset)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %zu bytes at offset %zu go past the buffer's %zu", call, bytes, offset,
                    window->bytes);
    char *own = window_local(window) + offset;
    return bytes ? window->device->backend->copy(window->device, to ? to : own, from ? from : own, bytes) : TUTTI_OK;
}

tutti_status tutti_symmetric_write(tutti_symmetric *buffer, size_t to, const void *from, size_t bytes)
{
    return copy(__func__, buffer, to, NULL, from, bytes);
}

tutti_status tutti_symmetric_read(const tutti_symmetric *buffer, void *to, size_t from, size_t bytes)
{
    return copy(__func__, buffer, from, to, NULL, bytes);
}

static bool hold(void *comm)
{
    return comm_hold(comm);
}

tutti_comm *symmetric_hold_comm(const tutti_symmetric *buffer)
{
    return symmetric_hold_owner(buffer, hold);
}

tutti_status tutti_channels_open(tutti_symmetric *buffer, unsigned kinds, int count, tutti_channels *channels)
{
    if (!buffer || !channels)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", __func__, buffer ? "channels" : "buffer");
    if (channels->version != TUTTI_CHANNELS_VERSION)
        return fail(TUTTI_ERROR_ARGUMENT,
                    "%s: channels.version is %u, but this library knows %d; start it from TUTTI_CHANNELS_INIT, or use "
                    "a library as new as the header",
                    __func__, channels->version, TUTTI_CHANNELS_VERSION);
    if (!kinds || kinds > ALL_KINDS)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: kinds is %u, which is no set of TUTTI_*_CHANNELS", __func__, kinds);
    if (count < 1 || count > MAX_ENDS / buffer->size)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: count is %d, but with %d ranks it must be from 1 to %d", __func__, count,
                    buffer->size, MAX_ENDS / buffer->size);
    if (is_inherited(buffer->generation))
        return refuse_inherited(__func__);
    tutti_comm *comm = symmetric_hold_comm(buffer);
    if (!comm)
        return fail(TUTTI_ERROR_ABORTED, "%s: the communicator was destroyed or aborted", __func__);
    char text[SET_UP_TEXT_BYTES] = "";
    snprintf(text, sizeof text, "%s(buffer %u, kinds %u, count %d)", __func__, buffer->number, kinds, count);
    struct deadline deadline;
    tutti_status status = begin_set_up(comm, __func__, text, &deadline);
    if (status == TUTTI_OK)
        status = symmetric_open_channels(buffer, kinds, count, deadline, channels);
    status = end_set_up(comm, status);
    comm_leave(comm);
    return status;
}
