/* Buffers of every kind and size: registered, at the edge of a mapping, and past 4 GiB. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "collectives/call.h"
#include "tutti_channels.h"

#define GIB ((size_t)1 << 30)

static void check_collectives(struct team *team, size_t bytes)
{
    for (int i = 0; i < 2 * TUTTI_BARRIER; i++) {
        struct call call = call_random(team, bytes);
        call.collective = i / 2;
        call.op = collective_reduces(call.collective) ? (int)team_random(team, OP_COUNT) : 0;
        call.count = bytes / reference_width(call.type) / collective_spread(team, call.collective);
        call.count -= team_random(team, call.count / 8 + 1);
        call.in_place = i % 2;
        call_check(team, call);
    }
}

static void check_message_ring(struct team *team, size_t count)
{
    struct call calls[] = {call_send((team->rank + 1) % team->size, count, count),
                           call_recv((team->rank + team->size - 1) % team->size, count, count)};
    calls_prepare(team, calls, 2);
    calls_issue_grouped(team, calls, 2);
    calls_verify(team, calls, 2);
    team_rewind(team);
}

/* ---- Registered buffers ---- */

static tutti_region *use_registered_memory(struct team *team)
{
    void *memory;
    tutti_region *region;
    rank_barrier();
    CHECK_OK(tutti_alloc(TUTTI_BACKEND_DEFAULT, team->options.device, team->capacity, &memory));
    CHECK_OK(tutti_register(team->comm, memory, team->capacity, &region));
    CHECK(region || team->size == 1);
    team->memory = memory;
    if (backend_is_gpu()) /* left to itself, it would stage calls of these sizes */
        call_force(team, "mesh-oneshot-staged");
    rank_barrier();
    return region;
}

static void free_registered_memory(struct team *team, tutti_region *region)
{
    rank_barrier();
    CHECK_OK(tutti_deregister(team->comm, region));
    CHECK_OK(tutti_free(team->memory));
    team->memory = team->own_memory;
    rank_barrier();
}

static void registered_buffers_give_the_same_bits(struct team *team)
{
    tutti_region *region = use_registered_memory(team);
    for (int number = 0; tutti_algorithm_name(number); number++) {
        call_force(team, tutti_algorithm_name(number));
        /* The buffers lie at another offset on each rank. */
        team->used = (size_t)team->rank * 4 * KIB;
        check_collectives(team, 2 * KIB);
        check_collectives(team, number == 0 ? 3 * MIB : 300 * KIB);
    }
    check_message_ring(team, 500009);
    free_registered_memory(team, region);
}

static void registered_buffers_take_every_type_and_operator(struct team *team)
{
    tutti_region *region = use_registered_memory(team);
    for (int i = 0; i < TYPE_COUNT * OP_COUNT; i++) {
        struct call call = {TUTTI_ALL_REDUCE, i % TYPE_COUNT, i / TYPE_COUNT, .in_place = team_random(team, 2)};
        call.count = 2 * MIB / reference_width(call.type) + 3;
        call_check(team, call);
    }
    free_registered_memory(team, region);
}

/* A rank whose own buffers are aligned to 4 bytes must not read a peer's as if they were. */
static void registered_buffers_may_be_aligned_on_only_some_ranks(struct team *team)
{
    tutti_region *region = use_registered_memory(team);
    for (int i = 0; i < 12; i++) {
        call_check(team,
                   (struct call){TUTTI_ALL_REDUCE, TUTTI_FLOAT16, TUTTI_SUM, .count = 60000, .misaligned = team->rank});
        call_check(team, (struct call){TUTTI_ALL_GATHER, TUTTI_UINT8, .count = 60000, .misaligned = team->rank});
        rank_sleep(0.002);
    }
    free_registered_memory(team, region);
}

static void only_some_ranks_need_register(struct team *team)
{
    tutti_region *region = use_registered_memory(team);
    char *registered = team->memory;
    for (int odd = 0; odd < team->size; odd++) {
        team->memory = team->rank == odd ? team->own_memory : registered;
        check_collectives(team, 3 * MIB);
    }
    team->memory = registered;
    free_registered_memory(team, region);
}

static void a_buffer_may_reach_past_its_region(struct team *team)
{
    CHECK_OK(tutti_deregister(team->comm, use_registered_memory(team)));
    tutti_region *region;
    CHECK_OK(tutti_register(team->comm, team->memory + 4 * KIB, 4 * MIB, &region));
    check_collectives(team, 3 * MIB);
    free_registered_memory(team, region);
}

/* New memory tends to get the address of the old, whose mapping a peer may still hold. */
static void registered_memory_can_be_freed_and_allocated_again(struct team *team)
{
    for (int round = 0; round < 5; round++) {
        tutti_region *region = use_registered_memory(team);
        for (int i = 0; i < 3; i++) {
            call_check(team, call_all_reduce(800011));
            rank_sleep(0.002);
        }
        free_registered_memory(team, region);
        call_check(team, call_all_reduce(800011));
    }
}

static void registering_is_local_and_works_in_a_group(struct team *team)
{
    CHECK_OK(tutti_deregister(team->comm, use_registered_memory(team)));
    struct call call = call_all_reduce(800011);
    call_prepare(team, &call);
    if (team->rank == 1)
        rank_sleep(0.02);
    tutti_region *region = NULL;
    CHECK_OK(tutti_group_start());
    CHECK_OK(tutti_register(team->comm, team->memory, team->capacity, &region));
    CHECK(region);
    call_issue(team, &call);
    CHECK_OK(tutti_group_end());
    call_verify(team, &call);

    /* The region is left for the communicator to drop. */
    CHECK_OK(tutti_comm_destroy(team_swap(team, NULL)));
    CHECK_OK(tutti_free(team->memory));
}

static size_t page_bytes;

static void protect_page(const char *inside, int access)
{
    CHECK(mprotect((char *)inside - (uintptr_t)inside % page_bytes, page_bytes, access) == 0);
}

/* A direct call reads only this rank's slice through this rank's mapping. Staging would fault on the other. */
static void check_skips_staging(struct team *team)
{
    struct call call = call_all_reduce(MIB / 2);
    call_prepare(team, &call);
    const char *other = call.send + (size_t)!team->rank * MIB + MIB / 2;
    page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    protect_page(other, PROT_NONE);
    call_issue(team, &call);
    protect_page(other, PROT_READ | PROT_WRITE);
    call_verify(team, &call);
}

static void registered_buffers_skip_staging(struct team *team)
{
    tutti_region *region = use_registered_memory(team);
    check_skips_staging(team);
    free_registered_memory(team, region);
}

static tutti_symmetric *use_symmetric_memory(struct team *team)
{
    tutti_symmetric *buffer;
    CHECK_OK(tutti_symmetric_create(team->comm, team->capacity, &buffer));
    team->memory = tutti_symmetric_data(buffer, team->rank);
    rank_barrier();
    return buffer;
}

static void symmetric_buffers_skip_staging(struct team *team)
{
    tutti_symmetric *buffer = use_symmetric_memory(team);
    check_skips_staging(team);
    team->memory = team->own_memory;
    CHECK_OK(tutti_symmetric_destroy(buffer));
}

/* In the second round rank 0 reads the others' copies, although it has destroyed its buffer and their mappings. */
static void symmetric_buffers_give_the_same_bits(struct team *team)
{
    tutti_region *region = use_registered_memory(team);
    char *registered = team->memory;
    tutti_symmetric *buffer = use_symmetric_memory(team);
    check_collectives(team, 3 * MIB);
    rank_barrier();
    if (team->rank == 0) {
        CHECK_OK(tutti_symmetric_destroy(buffer));
        buffer = NULL;
        team->memory = registered;
    }
    rank_barrier();
    check_collectives(team, 3 * MIB);
    rank_barrier();
    CHECK_OK(tutti_symmetric_destroy(buffer));
    team->memory = registered;
    free_registered_memory(team, region);
}

static void stall(int signal, siginfo_t *fault, void *context)
{
    (void)signal;
    (void)context;
    atomic_int *stalls = rank_shared(), *reuses = stalls + 1;
    for (const int turn = atomic_fetch_add(stalls, 1); atomic_load(reuses) == turn;)
        rank_sleep(0.001);
    protect_page(fault->si_addr, PROT_READ | PROT_WRITE);
}

static void *revoke_once_stalled(void *comm)
{
    for (atomic_int *stalls = rank_shared(), *reuses = stalls + 1; atomic_load(stalls) == atomic_load(reuses);)
        rank_sleep(0.001);
    tutti_comm_revoke(comm);
    return NULL;
}

/* Rank 1 stalls at a page fault in the middle of a call, while rank 0 gives up and uses its memory for other things. */
static void a_peer_that_wakes_late_neither_writes_nor_succeeds(struct team *team)
{
    static const tutti_collective kinds[] = {TUTTI_ALL_REDUCE, TUTTI_ALL_GATHER, TUTTI_BROADCAST, TUTTI_ALL_TO_ALL};
    page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = stall, .sa_flags = SA_SIGINFO}, NULL) == 0);
    for (int i = 0; i < LENGTH(kinds); i++) {
        team_reconnect(team);
        tutti_region *region = use_registered_memory(team);
        struct call call = {kinds[i], TUTTI_INT32, .count = MIB / 4};
        team_rewind(team);
        call_prepare(team, &call);
        if (team->rank == 1) {
            protect_page(call.recv + 5 * MIB / 8, PROT_NONE);
            CHECK_FAILS(call_try(team, &call, NULL), TUTTI_ERROR_PEER, "rank 0");
            call_verify_poisoned(team, &call);
            rank_barrier();
        } else {
            pthread_t thread;
            CHECK_EQUAL(pthread_create(&thread, NULL, revoke_once_stalled, team->comm), 0);
            CHECK_FAILS(call_try(team, &call, NULL), TUTTI_ERROR_ABORTED, "revoke");
            pthread_join(thread, NULL);
            memset(team->memory, 0x11, team->capacity);
            atomic_store((atomic_int *)rank_shared() + 1, i + 1);
            rank_barrier();
            CHECK(team->memory[0] == 0x11 && memcmp(team->memory, team->memory + 1, team->capacity - 1) == 0);
        }
        free_registered_memory(team, region);
    }
}

/* Rank 0 times out with its buffers on offer, and uses them for something else. Only then does rank 1 come. */
static void a_failed_rank_takes_its_buffers_back(struct team *team)
{
    team->options.timeout = team->rank == 0 ? 1 : team->options.timeout;
    team_reconnect(team);
    tutti_region *region = use_registered_memory(team);
    struct call call = call_all_reduce(800011);
    call_prepare(team, &call);
    for (int turn = 0; turn < 2; turn++) {
        if (turn == team->rank)
            CHECK_FAILS(team_outcome(team, call_try(team, &call, team->stream)),
                        turn ? TUTTI_ERROR_PEER : TUTTI_ERROR_TIMEOUT, "waited 1 s for rank 1");
        rank_barrier();
    }
    call_verify_poisoned(team, &call);
    free_registered_memory(team, region);
}

static void registering_ordinary_memory_is_harmless(struct team *team)
{
    tutti_region *region;
    CHECK_OK(tutti_register(team->comm, team->memory, team->capacity, &region));
    CHECK(backend_is_gpu() || !region);
    check_collectives(team, MIB);
    CHECK_OK(tutti_deregister(team->comm, region));
    CHECK_OK(tutti_deregister(team->comm, NULL));
}

/* ---- Other memory ---- */

static void any_memory_that_the_gpu_sees_works(struct team *team)
{
    for (int kind = MEMORY_PINNED; kind < MEMORY_KIND_COUNT; kind++) {
        rank_case("allocating %s memory", memory_kind_name(kind));
        team->memory = memory_alloc(kind, team->capacity);
        rank_barrier();
        for (size_t count = 3; count < 200000; count *= 37) {
            struct call call = call_all_reduce(count);
            call.misaligned = count > 3;
            call.seed = 1000 * (uint64_t)kind + team->next_seed++;
            call_check(team, call);
        }
        call_check(team, (struct call){TUTTI_ALL_TO_ALL, TUTTI_UINT8, .count = 70001, .in_place = true});
        check_message_ring(team, 70001);
        rank_barrier();
        memory_free(kind, team->memory, team->capacity);
    }
}

/* Guard bytes cannot show a stray read, but a page without access does. The input is read-only as well. */
static void nothing_outside_a_buffer_is_read(struct team *team)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), room = 512 * KIB;
    char *all = mmap(NULL, 2 * room + 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(all != MAP_FAILED);
    char *input = all + page, *output = input + room + page;
    CHECK(mprotect(input, room, PROT_READ) == 0 && mprotect(output, room, PROT_READ | PROT_WRITE) == 0);
    for (int i = 0; i < 400; i++) {
        struct call call = call_random(team, i % 8 ? 200 : room / 2);
        if (call.collective == TUTTI_ALL_TO_ALL_V || call.op == SCALED_ON_DEVICE)
            continue;
        tutti_collective c = call.collective;
        size_t piece = call.count * reference_width(call.type), whole = piece * collective_spread(team, c);
        size_t sent = c == TUTTI_ALL_GATHER || c == TUTTI_GATHER ? piece : whole;
        size_t received = c == TUTTI_REDUCE_SCATTER || c == TUTTI_SCATTER ? piece : whole;
        bool at_end = team_random(team, 4);
        call.send = at_end ? input + room - sent : input;
        call.recv = at_end ? output + room - received : output;
        call.in_place = false;
        call.algorithm = tutti_algorithm_name((int)team_random(team, 12));
        call_issue(team, &call);
    }
    munmap(all, 2 * room + 3 * page);
}

/* ---- Past 4 GiB ---- */

/* Whole periods, so that one image serves every chunk. */
static size_t chunk_bytes(const struct team *team)
{
    return team->capacity / PERIOD * PERIOD;
}

static void load_huge(struct team *team, char *to, size_t bytes)
{
    size_t chunk = chunk_bytes(team);
    write_values(team, team->image, TUTTI_UINT8, team->rank, 0, chunk);
    stream_copy(team->stream, team->memory, team->image, chunk);
    for (size_t at = 0; at < bytes; at += chunk)
        stream_copy(team->stream, to + at, team->memory, bytes - at < chunk ? bytes - at : chunk);
    stream_wait(team->stream);
}

/* The bytes must repeat team->image. */
static void verify_huge(struct team *team, const char *from, size_t bytes)
{
    for (size_t at = 0, chunk = chunk_bytes(team); at < bytes; at += chunk) {
        size_t run = bytes - at < chunk ? bytes - at : chunk, first = 0;
        stream_copy(team->stream, team->download, from + at, run);
        stream_wait(team->stream);
        if (memcmp(team->download, team->image, run) == 0)
            continue;
        while (team->download[first] == team->image[first])
            first++;
        rank_error("byte %zu of %zu is the first wrong one: 0x%hhx, not 0x%hhx", at + first, bytes,
                   team->download[first], team->image[first]);
        return;
    }
}

static void counts_and_offsets_pass_4_gib(struct team *team)
{
    bool enough = backend_free_bytes() > 10 * GIB;
    rank_broadcast(&enough, sizeof enough, 0);
    if (!enough) {
        test_skip("it needs 10 GiB of free memory");
        return;
    }
    size_t half = 2 * GIB + 4099, whole = 2 * half, chunk = chunk_bytes(team);
    char *huge = memory_alloc(MEMORY_DEVICE, whole), *own = huge + (size_t)team->rank * half;
    load_huge(team, huge, whole);
    rank_barrier();

    rank_case("all_reduce uint8 sum in place, count %zu", whole);
    CHECK_OK(tutti_all_reduce(team->comm, huge, huge, whole, TUTTI_UINT8, TUTTI_SUM, team->stream));
    write_results(team, team->image, TUTTI_UINT8, TUTTI_SUM, 0, chunk);
    verify_huge(team, huge, whole);

    rank_case("all_gather uint8 in place, count %zu", half);
    load_huge(team, own, half);
    CHECK_OK(tutti_all_gather(team->comm, own, huge, half, TUTTI_UINT8, team->stream));
    for (int rank = 0; rank < 2; rank++) {
        write_values(team, team->image, TUTTI_UINT8, rank, 0, chunk);
        verify_huge(team, huge + (size_t)rank * half, half);
    }

    rank_case("send and recv uint8, count %zu", whole);
    if (team->rank == 1) {
        load_huge(team, huge, whole);
        CHECK_OK(tutti_send(team->comm, huge, whole, TUTTI_UINT8, 0, team->stream));
    } else {
        stream_fill(team->stream, own + half, 0, half);
        CHECK_OK(tutti_recv(team->comm, huge, whole, TUTTI_UINT8, 1, team->stream));
        verify_huge(team, huge, whole);
    }
    CHECK_OK(tutti_comm_synchronize(team->comm));
    CHECK(team_info(team).memory <= 96 * MIB);
    memory_free(MEMORY_DEVICE, huge, whole);
}

const struct test memory_tests[] = {
    {TEST(registered_buffers_give_the_same_bits), .ranks = {1, 2, 5}, .meshes = true},
    {TEST(registered_buffers_give_the_same_bits), .ranks = {3}, .meshes = true, .per_process = 3, .min_blocks = 2},
    {TEST(registered_buffers_take_every_type_and_operator), .ranks = {3}, .meshes = true, .heavy = true},
    {TEST(registered_buffers_may_be_aligned_on_only_some_ranks), .ranks = {3}, .meshes = true},
    {TEST(only_some_ranks_need_register), .ranks = {3}, .meshes = true},
    {TEST(a_buffer_may_reach_past_its_region), .ranks = {2}, .meshes = true},
    {TEST(registered_memory_can_be_freed_and_allocated_again), .ranks = {3}, .meshes = true},
    {TEST(registering_is_local_and_works_in_a_group), .ranks = {2}, .meshes = true},
    {TEST(registered_buffers_skip_staging), .ranks = {2}, .meshes = true, .only = TUTTI_BACKEND_CPU},
    {TEST(symmetric_buffers_skip_staging), .ranks = {2}, .meshes = true, .only = TUTTI_BACKEND_CPU},
    {TEST(symmetric_buffers_give_the_same_bits), .ranks = {3}, .meshes = true},
    {TEST(a_peer_that_wakes_late_neither_writes_nor_succeeds), .ranks = {2}, .no_comm = true, .meshes = true,
     .fresh = true, .only = TUTTI_BACKEND_CPU},
    {TEST(a_failed_rank_takes_its_buffers_back), .ranks = {2}, .meshes = true},
    {TEST(registering_ordinary_memory_is_harmless), .ranks = {2}},
    {TEST(any_memory_that_the_gpu_sees_works), .ranks = {2}, .memory = 2 * MIB, .only = TUTTI_BACKEND_CUDA},
    {TEST(nothing_outside_a_buffer_is_read), .ranks = {3}, .only = TUTTI_BACKEND_CPU},
    {TEST(counts_and_offsets_pass_4_gib), .ranks = {2}, .memory = 4 * MIB, .heavy = true},
    {0},
};
