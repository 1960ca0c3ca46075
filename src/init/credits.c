#include "init/credits.h"

#include "base/thread.h"
#include "health/history.h"

/* Far behind every count, whichever way it wraps. */
#define NO_CREDIT (UINT64_C(3) << 62)

static tutti_status revoke_peer(tutti_comm *comm, int rank)
{
    struct device *device = comm->device;
    const int member = placement_member(&comm->paths.placement, rank);
    struct counter none[MAX_LANES];
    for (int lane = 0; lane < MAX_LANES; lane++)
        none[lane] = (struct counter){NO_CREDIT};
    if (member >= 0)
        return device->backend->copy(device, ((struct heap *)comm->resources.context.heap)->credits[member], none,
                                     sizeof none);
    tutti_status status = TUTTI_OK;
    const struct remote *remote = &comm->resources.remote;
    for (int lane = 0; status == TUTTI_OK && lane < 1 << remote->layout.lane_shift; lane++)
        status = device->backend->copy(device, &remote_lane_at(remote->words, &remote->layout, rank, lane)->credits,
                                       none, sizeof(uint64_t));
    return status;
}

/* One that is suspended cannot resume without that peer, so its graphs never send again. */
static void *revoke_all(void *user)
{
    tutti_comm *comm = user;
    const bool has_heap = health_hold_heap(comm->health);
    for (int rank = 0; has_heap && rank < comm->size; rank++) {
        const tutti_status status = health_has_departed(comm->health, rank) ? revoke_peer(comm, rank) : TUTTI_OK;
        if (status != TUTTI_OK)
            health_report(comm->health, status, tutti_last_error());
    }
    if (has_heap)
        health_drop_heap(comm->health);
    comm_leave(comm);
    return NULL;
}

/* The driver may keep a copy waiting, and this thread must go on with the heartbeat. So another makes it. */
void credits_revoke_departed(tutti_comm *comm)
{
    if (!atomic_load(&comm->made) || !history_has_graph(comm->history) || health_peek(comm->health) != TUTTI_OK)
        return;
    int departed = 0;
    for (int rank = 0; rank < comm->size; rank++)
        departed += health_has_departed(comm->health, rank);
    if (departed == comm->revoked_peers || !comm_hold(comm))
        return;
    pthread_t thread;
    if (thread_start(&thread, "tutti-credits", revoke_all, comm) != TUTTI_OK) {
        comm_leave(comm);
        return;
    }
    pthread_detach(thread);
    comm->revoked_peers = departed;
}
