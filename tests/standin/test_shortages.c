/* The driver refuses one rank's k-th request for memory, a mapping, a stream or an event, for each k, somewhere in a
 * communicator's whole life. Every rank must come to an end, with right sums or a worded error, and give all of its
 * GPU's memory back. */
#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "standin/standin.h"
#include "support/backend.h"
#include "support/ranks.h"
#include "tutti_channels.h"

enum { RANKS = 2, WORDS = 1000, BYTES = WORDS * sizeof(uint32_t) };

struct tally {
    atomic_int failed;
    atomic_bool past_the_end;
};

struct life {
    tutti_id id;
    tutti_comm *comm;
    uint32_t *buffer;
    void *stream;
};

static tutti_status create(struct life *life)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.device = rank_self();
    options.timeout = 20;
    return tutti_comm_create(&life->id, rank_self(), RANKS, &options, &life->comm);
}

static tutti_status sum(struct life *life)
{
    uint32_t words[WORDS];
    stream_fill(life->stream, life->buffer, 1 + rank_self(), BYTES);
    tutti_status status =
        tutti_all_reduce(life->comm, life->buffer, life->buffer, WORDS, TUTTI_UINT32, TUTTI_SUM, life->stream);
    stream_copy(life->stream, words, life->buffer, BYTES);
    if (status == TUTTI_OK)
        status = tutti_comm_synchronize(life->comm);
    for (int i = 0; status == TUTTI_OK && i < WORDS; i++)
        CHECK_EQUAL(words[i], 0x03030303);
    return status;
}

static tutti_status choose_ring(struct life *life)
{
    return tutti_comm_set_algorithm(life->comm, "ring");
}

static tutti_status enrol(struct life *life)
{
    void *memory;
    tutti_region *region;
    tutti_status status = tutti_alloc(TUTTI_BACKEND_CUDA, rank_self(), BYTES, &memory);
    if (status != TUTTI_OK)
        return status;
    status = tutti_register(life->comm, memory, BYTES, &region);
    if (status == TUTTI_OK)
        status = sum(life);
    tutti_deregister(life->comm, region);
    tutti_free(memory);
    return status;
}

static tutti_status open_channels(struct life *life)
{
    tutti_symmetric *buffer = NULL;
    tutti_channels channels = TUTTI_CHANNELS_INIT;
    tutti_status status = tutti_symmetric_create(life->comm, BYTES, &buffer);
    if (status == TUTTI_OK)
        status = tutti_channels_open(buffer, TUTTI_PORT_CHANNELS, 1, &channels);
    tutti_symmetric_destroy(buffer);
    return status;
}

static tutti_status split(struct life *life)
{
    tutti_comm *child = NULL;
    const tutti_status status = tutti_comm_split(life->comm, 0, 0, NULL, &child);
    tutti_comm_destroy(child);
    return status;
}

static tutti_status live(struct life *life)
{
    tutti_status (*const steps[])(struct life *) = {create, sum, enrol, open_channels, split, choose_ring, sum};
    if (rank_self() == 0)
        CHECK_EQUAL(tutti_id_create(&life->id), TUTTI_OK);
    rank_broadcast(&life->id, sizeof life->id, 0);
    life->comm = NULL;
    tutti_status status = TUTTI_OK;
    for (size_t i = 0; i < sizeof steps / sizeof *steps && status == TUTTI_OK; i++)
        status = steps[i](life);
    if (status == TUTTI_ERROR_INTERNAL || status == TUTTI_ERROR_TIMEOUT || (status != TUTTI_OK && !*tutti_last_error()))
        rank_error("%s: '%s'", tutti_status_text(status), tutti_last_error());
    tutti_comm_destroy(life->comm);
    return status;
}

static void play(const void *setting)
{
    putenv((char *)setting);
    if (getenv("PLAY_HOSTS"))
        setenv("NCCL_HOSTID", rank_self() ? "b" : "a", 1);
    backend_enter(rank_self());
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    typeof(standin_refuse) *refuse = dlsym(driver, "standin_refuse");
    typeof(standin_ranges) *ranges = dlsym(driver, "standin_ranges");
    struct tally *tally = rank_shared();
    struct life life = {.buffer = memory_alloc(MEMORY_DEVICE, BYTES), .stream = stream_create()};
    CHECK_EQUAL(live(&life), TUTTI_OK);
    const int before = ranges();
    long turn = 0;
    for (; !tally->past_the_end; turn++) {
        const bool is_short = turn % RANKS == rank_self();
        rank_case("request %ld of rank %ld is refused", turn / RANKS + 1, turn % RANKS);
        refuse(is_short ? turn / RANKS + 1 : 0);
        const tutti_status status = live(&life);
        if (is_short) {
            tally->past_the_end = refuse(0) > 0;
            tally->failed += status != TUTTI_OK;
            CHECK(status == TUTTI_OK || !tally->past_the_end);
        }
        for (const double start = rank_clock(); ranges() > before && rank_clock() - start < 20;)
            rank_sleep(0.001); /* a thread unpins host memory */
        CHECK(ranges() <= before);
        rank_barrier();
    }
    CHECK(tally->failed > 0);
    if (rank_self() == 0)
        printf("%ld lives; the rank that was short failed in %d\n", turn, tally->failed);
}

static void run(void **setting)
{
    ranks_run(&(struct ranks){play, RANKS, *setting, .seconds = 300});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        {"with peer access", run, .initial_state = "NCCL_P2P_DISABLE=0"},
        {"through host memory", run, .initial_state = "NCCL_P2P_DISABLE=1"},
        {"across hosts", run, .initial_state = "PLAY_HOSTS=1"},
    };
    setenv("TUTTI_DEVICE", "cuda", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    backend_choose();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
