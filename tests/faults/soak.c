/* Mixed calls, alone, in groups and in graphs, while each rank dawdles at random. Every element is checked, and no
 * warning may come. $TEST_CALLS sets their number. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "faults/rig.h"

enum { BATCH = 500, SCRATCH_WORDS = 1 << 18 };

struct batch {
    struct call calls[BATCH];
    int group_sizes[BATCH]; /* of the group that begins with that call, or 0 */
    int count;
    size_t words;
};

/* Most calls are small, where the protocol has the most to do for the time. Each has its own part of the inputs, so
 * nothing that is left from another call can pass for its result. */
static void draw_batch(const struct rig *rig, struct batch *batch, uint64_t *seed, long most)
{
    batch->words = 0;
    for (batch->count = 0; batch->count < BATCH && batch->count < most; batch->count++) {
        struct call *call = &batch->calls[batch->count];
        *call = (struct call){rig->rank, rig->size, .step = (enum step)draw(seed, STEP_MESSAGES + 1)};
        call->count = 1 + draw(seed, UINT64_C(1) << draw(seed, draw(seed, 64) ? 11 : 19));
        call->root = (int)draw(seed, (uint64_t)rig->size);
        size_t room = call->count * (size_t)rig->size;
        if (batch->words + room > RIG_WORDS - SCRATCH_WORDS)
            break;
        call->start = draw(seed, RIG_WORDS - room);
        call->send = rig->inputs + call->start;
        call->recv = rig->arena + batch->words;
        batch->words += room;
        batch->group_sizes[batch->count] = draw(seed, 16) ? 0 : 2 + (int)draw(seed, 7);
    }
}

static void dawdle(const struct rig *rig, uint64_t *seed)
{
    uint64_t chance = draw(seed, 400);
    if (chance == 0)
        rank_sleep((double)draw(seed, 300) * 1e-6);
    else if (chance < 5)
        stream_fill(rig->stream, rig->arena + RIG_WORDS - SCRATCH_WORDS, 0, 4 * (1 + draw(seed, SCRATCH_WORDS)));
}

static void issue_batch(const struct rig *rig, const struct batch *batch, uint64_t *own_seed)
{
    for (int i = 0; i < batch->count;) {
        dawdle(rig, own_seed);
        int grouped = batch->group_sizes[i], end = i + (grouped ? grouped : 1);
        if (grouped)
            CHECK_OK(tutti_group_start());
        for (; i < end && i < batch->count; i++)
            CHECK_OK(call_issue(&batch->calls[i], rig->comm, rig->stream));
        if (grouped)
            CHECK_OK(tutti_group_end());
    }
}

static void run_batch(struct rig *rig, const struct batch *batch, bool in_graph, uint64_t *own_seed)
{
    stream_fill(rig->stream, rig->arena, 0xee, batch->words * sizeof(uint32_t));
    if (in_graph)
        graph_begin(rig->stream);
    issue_batch(rig, batch, own_seed);
    void *graph = in_graph ? graph_end(rig->stream) : NULL;
    if (graph)
        graph_launch(graph, rig->stream);
    const uint32_t *arena = rig_read(rig, batch->words);
    if (graph)
        graph_destroy(graph);
    CHECK_OK(tutti_comm_status(rig->comm));
    for (const struct call *call = batch->calls; call < batch->calls + batch->count; call++)
        call_check(call, arena + (call->recv - rig->arena));
}

void soak(const void *hosts)
{
    const char *wanted = getenv("TEST_CALLS");
    const long calls = wanted ? strtol(wanted, NULL, 10) : run_in_full ? 1000000 : SANITIZED ? 200 : 1000;
    struct rig rig = rig_open(hosts);
    rig_join(&rig);
    char warning[256];
    snprintf(warning, sizeof warning, "%s", tutti_last_warning());
    static struct batch batch;
    uint64_t common = first_seed, own = first_seed + 1 + (uint64_t)rig.rank;
    double start = rank_clock();
    for (long done = 0, number = 0; done < calls; done += batch.count, number++) {
        rank_case("the batch from call %ld on", done);
        draw_batch(&rig, &batch, &common, calls - done);
        run_batch(&rig, &batch, backend_is_gpu() && number % 32 == 1, &own);
    }
    if (strncmp(warning, tutti_last_warning(), sizeof warning - 1) != 0)
        rank_error("a false alarm: %s", tutti_last_warning());
    if (rig.rank == 0)
        printf("%ld calls in %.1f s\n", calls, rank_clock() - start);
    rank_barrier();
    rig_close(&rig);
}
