#include "faults/rig.h"

enum { RIG_BYTES = RIG_WORDS * sizeof(uint32_t) };

struct rig rig_open(const char *hosts)
{
    play_hosts(hosts);
    struct rig rig = {.options = TUTTI_OPTIONS_INIT, .rank = -1};
    rig.options.device = backend_enter(rank_self());
    rig.options.timeout = backend_is_gpu() ? 10 : 60;
    rig.stream = stream_create();
    rig.inputs = memory_alloc(MEMORY_DEVICE, RIG_BYTES);
    rig.arena = memory_alloc(MEMORY_DEVICE, RIG_BYTES);
    rig.download = memory_alloc(MEMORY_PINNED, RIG_BYTES);
    return rig;
}

void rig_take(struct rig *rig, tutti_comm *comm)
{
    rig->comm = comm;
    rig->size = tutti_comm_size(comm);
    if (rig->rank == tutti_comm_rank(comm))
        return;
    rig->rank = tutti_comm_rank(comm);
    for (size_t at = 0; at < RIG_WORDS; at++)
        rig->download[at] = call_input(rig->rank, at);
    stream_copy(rig->stream, rig->inputs, rig->download, RIG_BYTES);
    stream_wait(rig->stream);
}

void rig_join(struct rig *rig)
{
    tutti_id id;
    tutti_comm *comm = NULL;
    CHECK_OK(tutti_id_create(&id));
    rank_broadcast(&id, sizeof id, 0);
    CHECK_OK(tutti_comm_create(&id, rank_self(), rank_count(), &rig->options, &comm));
    rig_take(rig, comm);
    rank_barrier();
}

const uint32_t *rig_read(struct rig *rig, size_t words)
{
    stream_copy(rig->stream, rig->download, rig->arena, words * sizeof(uint32_t));
    stream_wait(rig->stream);
    return rig->download;
}

void rig_close(struct rig *rig)
{
    tutti_comm_destroy(rig->comm);
    memory_free(MEMORY_PINNED, rig->download, RIG_BYTES);
    memory_free(MEMORY_DEVICE, rig->arena, RIG_BYTES);
    memory_free(MEMORY_DEVICE, rig->inputs, RIG_BYTES);
    stream_destroy(rig->stream);
}
