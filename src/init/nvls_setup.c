#include "init/nvls_setup.h"

#include <string.h>

#include "abi/kernels.h"
#include "mem/multicast.h"

enum { PROBE_FLOATS = 64 }; /* of each rank's chunk */

#define PROBE_TIMEOUT (10 * SECOND)

/* ---- The probe: one round of an all-reduce, with the host for its barriers, so that no kernel waits ---- */

/* Sums the first PROBE_FLOATS times `size` floats of the rows in place. */
static tutti_status launch_probe(tutti_comm *comm, void *stream)
{
    const uint32_t bytes = PROBE_FLOATS * sizeof(float);
    const struct nvls_probe_arguments arguments = {comm->resources.context, comm->resources.multicast,
                                                   comm->rank * bytes, bytes};
    return comm->device->backend->launch(comm->queue, stream, KERNEL_NVLS_PROBE, (struct grid){1, TEAM_THREADS},
                                         &arguments);
}

static tutti_status run_probe(tutti_comm *comm)
{
    const struct stream_functions *streams = comm->device->backend->streams;
    if (!streams)
        return launch_probe(comm, NULL);
    void *stream = NULL;
    tutti_status status = streams->side_stream(comm->queue, &stream);
    if (status != TUTTI_OK || (status = streams->begin(comm->queue, stream, 0, comm->mixing)) != TUTTI_OK ||
        (status = launch_probe(comm, stream)) != TUTTI_OK || (status = streams->end(comm->queue, stream)) != TUTTI_OK)
        return status;
    const struct deadline deadline = deadline_after(PROBE_TIMEOUT, NULL);
    while ((status = streams->poll(comm->queue)) == TUTTI_IN_PROGRESS && !deadline_passed(deadline))
        clock_sleep(50 * MICROSECOND);
    return status == TUTTI_IN_PROGRESS ? fail(TUTTI_ERROR_TIMEOUT, "a sum through the switch did not end") : status;
}

static tutti_status write_inputs(tutti_comm *comm)
{
    const int count = comm->size * PROBE_FLOATS;
    float values[MAX_RANKS * PROBE_FLOATS];
    for (int i = 0; i < count; i++)
        values[i] = (float)((i + 1) * (comm->rank + 1));
    return comm->device->backend->copy(comm->device, window_local(&comm->nvls), values, count * sizeof *values);
}

static tutti_status check_sums(tutti_comm *comm)
{
    const int count = comm->size * PROBE_FLOATS, ranks_summed = comm->size * (comm->size + 1) / 2;
    float values[MAX_RANKS * PROBE_FLOATS];
    tutti_status status =
        comm->device->backend->copy(comm->device, values, window_local(&comm->nvls), count * sizeof *values);
    for (int i = 0; status == TUTTI_OK && i < count; i++)
        if (values[i] != (float)((i + 1) * ranks_summed))
            status = fail(TUTTI_ERROR_DEVICE, "a sum through the switch came out wrong");
    return status;
}

/* ---- Setting up ---- */

/* After the rows lies a route to each rank's, for kernels that do without the multicast instructions. */
static tutti_status write_routes(tutti_comm *comm)
{
    tutti_route routes[MAX_RANKS], *on_device = (tutti_route *)(window_local(&comm->nvls) + MULTICAST_WINDOW_BYTES);
    for (int rank = 0; rank < comm->size; rank++)
        routes[rank] = (tutti_route){.data = window_data(&comm->nvls, rank)};
    comm->resources.nvls_window = window_local(&comm->nvls);
    comm->resources.multicast = (tutti_multicast){comm->nvls.multicast_address, on_device, comm->size};
    return comm->device->backend->copy(comm->device, on_device, routes, comm->size * sizeof *routes);
}

static tutti_status set_up(tutti_comm *comm, struct deadline deadline)
{
    static tutti_status (*const steps[])(tutti_comm *) = {write_routes, write_inputs, run_probe, check_sums};
    const struct mem_context *context = &comm->memory;
    tutti_status status = multicast_check(context, deadline);
    if (status == TUTTI_OK)
        status = window_create(context, NULL, MULTICAST_WINDOW_BYTES + comm->size * sizeof(tutti_route), &comm->nvls,
                               deadline);
    if (status == TUTTI_OK)
        status = multicast_bind(context, &comm->nvls, deadline);
    for (size_t i = 0; status == TUTTI_OK && i < sizeof steps / sizeof *steps; i++)
        status = multicast_agree(context, steps[i](comm), deadline);
    return status;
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

tutti_status nvls_setup(tutti_comm *comm, struct deadline deadline)
{
    if (comm->machine.nvls == NVLS_OFF)
        return TUTTI_OK;
    const tutti_status status = set_up(comm, deadline);
    comm->machine.has_switch = status == TUTTI_OK;
    if (status != TUTTI_ERROR_UNSUPPORTED)
        return status;
    if (!(comm->memory.multicast_refusal = comm->nvls_refusal = strdup(tutti_last_error())))
        return fail_system("rank %d cannot set up NVLS", comm->rank);
    window_free(&comm->nvls);
    if (deserves_warning(comm))
        log_alert("NCCL_NVLS_ENABLE=1 asks for NVLS, but Tutti runs without it: %s", comm->nvls_refusal);
    return TUTTI_OK;
}
