#include "init/nvls_setup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "device/multicast_object.h"

enum { TRIAL_FLOATS = 64 }; /* of each rank's chunk */

#define TRIAL_PATIENCE (10 * SECOND)

/* What a rank tells the others after each step. */
struct verdict {
    char refusal[256];
    struct fabric_handle handle; /* rank 0's */
};

/* Collective. Gives TUTTI_ERROR_UNSUPPORTED on every rank if any has a refusal, with the first as the last error. */
static tutti_status consent(tutti_comm *comm, const char *refusal, struct fabric_handle *handle,
                            struct deadline deadline)
{
    struct verdict mine = {.handle = handle ? *handle : (struct fabric_handle){{0}}}, all[MAX_RANKS];
    snprintf(mine.refusal, sizeof mine.refusal, "%s", refusal ? refusal : "");
    tutti_status status = bootstrap_all_gather(comm->bootstrap, &mine, sizeof mine, all, deadline);
    for (int rank = 0; status == TUTTI_OK && rank < comm->size; rank++) {
        char reason[STATUS_TEXT_BYTES];
        snprintf(reason, sizeof reason, "on rank %d, %.255s", rank, all[rank].refusal);
        status = all[rank].refusal[0] ? status_repeat(TUTTI_ERROR_UNSUPPORTED, reason) : TUTTI_OK;
    }
    if (status == TUTTI_OK && handle)
        *handle = all[0].handle;
    return status;
}

static const char *refusal_of(tutti_status status)
{
    return status == TUTTI_OK ? NULL : tutti_last_error();
}

static const char *own_obstacle(const tutti_comm *comm)
{
    const struct multicast_functions *multicast = comm->device->backend->multicast;
    if (comm->machine.nvls == NVLS_EMULATED)
        return NULL;
    const char *obstacle = multicast                    ? multicast->obstacle(comm->device)
                           : comm_is_asynchronous(comm) ? "its GPU has no multicast"
                                                        : "the CPU has no multicast";
    return obstacle ? obstacle
           : comm->paths.placement.ranks_on_device > 1
               ? "its GPU is shared with another rank, and multicast takes each once"
           : comm->paths.placement.path == PATH_HOST ? "data goes through host memory, which has no multicast"
           : comm->machine.nvls == NVLS_OFF          ? "multicast is used only with NCCL_NVLS_ENABLE=1"
                                                     : NULL;
}

/* Collective. */
static tutti_status check_obstacles(tutti_comm *comm, struct deadline deadline)
{
    if (comm->paths.placement.cluster.domains > 1)
        return status_repeat(TUTTI_ERROR_UNSUPPORTED, "multicast needs all ranks in one domain");
    if (comm->size == 1 && !own_obstacle(comm) && comm->machine.nvls != NVLS_EMULATED)
        return status_repeat(TUTTI_ERROR_UNSUPPORTED, "multicast needs at least 2 ranks");
    return consent(comm, own_obstacle(comm), NULL, deadline);
}

static tutti_status pass_descriptor(tutti_comm *comm, int *fd, struct deadline deadline)
{
    char nothing = 0;
    int first = 0;
    if (comm->rank != first)
        return bootstrap_receive(comm->bootstrap, &first, MAIL_HEAP, &nothing, 1, fd, deadline);
    tutti_status status = TUTTI_OK;
    for (int peer = 1; peer < comm->size && status == TUTTI_OK; peer++)
        status = bootstrap_send(comm->bootstrap, peer, MAIL_HEAP, &nothing, 1, *fd, deadline);
    return status;
}

/* The driver's binding blocks for ever while a device is missing. So nobody binds before all have said that they have
 * added theirs, and that wait, like every other here, ends if a rank is gone. */
static tutti_status bind_copies(tutti_comm *comm, tutti_symmetric *buffer, struct deadline deadline)
{
    if (comm->machine.nvls == NVLS_EMULATED || buffer->in_switch)
        return TUTTI_OK;
    const struct multicast_functions *multicast = comm->device->backend->multicast;
    const struct mapping own = buffer->copies.of[buffer->member];
    struct multicast_name name = {.on_fabric = comm->paths.placement.path == PATH_FABRIC, .fd = -1};
    struct multicast *object = NULL;
    char *address = NULL;

    tutti_status mine = comm->rank ? TUTTI_OK : multicast->create(comm->device, comm->size, own.bytes, &name, &object);
    tutti_status status = consent(comm, refusal_of(mine), &name.handle, deadline);
    if (status == TUTTI_OK && !name.on_fabric)
        status = pass_descriptor(comm, &name.fd, deadline);
    if (status == TUTTI_OK && comm->rank)
        mine = multicast->import(comm->device, comm->size, own.bytes, &name, &object);
    if (status == TUTTI_OK)
        status = consent(comm, refusal_of(mine), NULL, deadline);
    if (status == TUTTI_OK)
        status = consent(comm, refusal_of(multicast->bind(object, own.address, &address)), NULL, deadline);

    if (name.fd >= 0)
        close(name.fd);
    if (status == TUTTI_OK) {
        buffer->multicast = object;
        buffer->in_switch = address;
    } else if (object) {
        multicast->close(object);
    }
    return status;
}

tutti_status nvls_bind(tutti_comm *comm, tutti_symmetric *buffer, struct deadline deadline)
{
    tutti_status status = !comm->nvls          ? check_obstacles(comm, deadline)
                          : comm->nvls->proven ? bind_copies(comm, buffer, deadline)
                                               : status_repeat(TUTTI_ERROR_UNSUPPORTED, comm->nvls->reason);
    char reason[STATUS_TEXT_BYTES];
    strcpy(reason, tutti_last_error());
    return status == TUTTI_ERROR_UNSUPPORTED ? fail(status, "there are no switch channels: %s", reason) : status;
}

/* ---- The trial: one round of an all-reduce, with the host for its meetings, so that no kernel waits ---- */

static tutti_status run_alone(tutti_comm *comm, const struct nvls_probe_arguments *arguments)
{
    const struct stream_functions *streams = comm->device->backend->streams;
    void *stream = NULL;
    tutti_status status = streams ? streams->side_stream(comm->queue, &stream) : TUTTI_OK;
    if (streams && status == TUTTI_OK)
        status = streams->begin(comm->queue, stream, 0, comm->mixing);
    if (status == TUTTI_OK)
        status = comm->device->backend->launch(comm->queue, stream, KERNEL_NVLS_PROBE, (struct grid){1, TEAM_THREADS},
                                               arguments);
    if (!streams || status != TUTTI_OK || (status = streams->end(comm->queue, stream)) != TUTTI_OK)
        return status;
    const struct deadline deadline = deadline_after(TRIAL_PATIENCE, NULL);
    while ((status = streams->poll(comm->queue)) == TUTTI_IN_PROGRESS && !deadline_passed(deadline))
        clock_sleep(50 * MICROSECOND);
    return status == TUTTI_IN_PROGRESS ? fail(TUTTI_ERROR_TIMEOUT, "a sum through the switch did not end") : status;
}

static tutti_status check_sums(tutti_comm *comm, float *values, int count)
{
    const int ranks_summed = comm->size * (comm->size + 1) / 2;
    tutti_status status = tutti_symmetric_read(comm->nvls->rows, values, 0, count * sizeof *values);
    for (int i = 0; status == TUTTI_OK && i < count; i++)
        if (values[i] != (float)((i + 1) * ranks_summed))
            status = fail(TUTTI_ERROR_DEVICE, "a sum through the switch came out wrong");
    return status;
}

static tutti_status try_a_sum(tutti_comm *comm, struct deadline deadline)
{
    const struct nvls *nvls = comm->nvls;
    const int count = comm->size * TRIAL_FLOATS;
    float values[MAX_RANKS * TRIAL_FLOATS];
    for (int i = 0; i < count; i++)
        values[i] = (float)((i + 1) * (comm->rank + 1));
    const uint32_t bytes = TRIAL_FLOATS * sizeof *values;
    const struct nvls_probe_arguments arguments = {comm->context, nvls->multicast, comm->rank * bytes, bytes};
    tutti_status status =
        consent(comm, refusal_of(tutti_symmetric_write(nvls->rows, 0, values, count * sizeof *values)), NULL, deadline);
    if (status == TUTTI_OK)
        status = consent(comm, refusal_of(run_alone(comm, &arguments)), NULL, deadline);
    return status == TUTTI_OK ? consent(comm, refusal_of(check_sums(comm, values, count)), NULL, deadline) : status;
}

/* ---- Life ---- */

/* The kernel takes only its routes from the set of channels. Its meetings are the mesh's, which see mismatched calls.
 */
static tutti_status prove(tutti_comm *comm, struct deadline deadline)
{
    struct nvls *nvls = comm->nvls;
    tutti_channels channels = TUTTI_CHANNELS_INIT;
    tutti_status status = check_obstacles(comm, deadline);
    if (status == TUTTI_OK)
        status = symmetric_make(comm, MULTICAST_WINDOW_BYTES, deadline, &nvls->rows);
    if (status == TUTTI_OK)
        status = bind_copies(comm, nvls->rows, deadline);
    if (status != TUTTI_OK)
        return status;
    struct channel_set *set = nvls->rows->sets = calloc(1, sizeof *set);
    if (!set)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot set up NVLS", comm->rank), deadline);
    status = channels_make(comm, nvls->rows, set, deadline, &channels);
    nvls->multicast = (tutti_multicast){channels.multicast, channels.routes, comm->size};
    comm->resources.multicast = nvls->multicast;
    comm->resources.nvls_rows = nvls->rows->data[comm->rank];
    return status == TUTTI_OK ? try_a_sum(comm, deadline) : status;
}

/* Once in a process. The setting is not meant for a communicator of host arrays beside a GPU's. */
static bool deserves_warning(const tutti_comm *comm)
{
    static atomic_bool warned;
    tutti_backend usual = TUTTI_BACKEND_CPU;
    return comm->rank == 0 && comm->size > 1 &&
           (comm_is_asynchronous(comm) || tutti_default_backend(&usual) != TUTTI_OK || usual == TUTTI_BACKEND_CPU) &&
           !atomic_exchange(&warned, true);
}

tutti_status nvls_start(tutti_comm *comm, struct deadline deadline)
{
    if (comm->machine.nvls == NVLS_OFF)
        return TUTTI_OK;
    struct nvls *nvls = comm->nvls = calloc(1, sizeof *nvls);
    if (!nvls)
        return bootstrap_agree(comm->bootstrap, fail_system("rank %d cannot set up NVLS", comm->rank), deadline);
    tutti_status status = prove(comm, deadline);
    nvls->proven = comm->machine.has_switch = status == TUTTI_OK;
    if (status != TUTTI_ERROR_UNSUPPORTED)
        return status;
    snprintf(nvls->reason, sizeof nvls->reason, "%s", tutti_last_error());
    symmetric_free(nvls->rows);
    nvls->rows = NULL;
    if (deserves_warning(comm))
        log_alert("NCCL_NVLS_ENABLE=1 asks for NVLS, but Tutti runs without it: %s", nvls->reason);
    return TUTTI_OK;
}

void nvls_stop(tutti_comm *comm)
{
    if (comm->nvls)
        symmetric_free(comm->nvls->rows);
    free(comm->nvls);
}
