/* Calls of a stand-in driver that block, or that an adapter refuses, hold up no collective and no destroy. The
 * stand-ins run no user's kernel, so the host posts the requests of port channels. */
#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#undef fail /* the library has its own */

#include "proxy/remote_port.h"
#include "standin/scene.h"
#include "standin/standin.h"
#include "support/backend.h"
#include "tutti_channels.h"

#define TWO_HOSTS 2, .per_host = 1, .domains = 2, .path = PATH_DIRECT, .link = LINK_SHARED_GPU
#define THROUGH_HOST_MEMORY 2, .settings = "NCCL_P2P_DISABLE=1", .path = PATH_HOST, .link = LINK_PINNED
#define PLUGIN "NCCL_NET=Awkward NCCL_NET_PLUGIN=" PLUGIN_FILE " NCCL_NET_GDR_LEVEL=SYS "

#define AWAIT(condition)                                                     \
    for (const double start = rank_clock(); !(condition); rank_sleep(0.001)) \
    CHECK(rank_clock() - start < 60)

#define DRIVER(function) \
    ((typeof(function) *)dlsym(dlopen(backend_is_hip() ? "libamdhip64.so.7" : "libcuda.so.1", RTLD_NOW), #function))

/* More pieces than a FIFO has slots. */
enum { PIECES = 1100, PIECE_BYTES = 128, BYTES = PIECES * PIECE_BYTES };

struct test_port {
    tutti_symmetric *buffer;
    tutti_channels channels;
    uint64_t tickets;
    const tutti_u64 *arrived; /* the other rank's signals */
};

static unsigned char byte_at(size_t offset)
{
    return (unsigned char)(1 + offset % 251);
}

/* Rank 0's copy holds byte_at(), and rank 1's zeros. */
static struct test_port open_port(tutti_comm *comm)
{
    static unsigned char bytes[BYTES];
    struct test_port port = {.channels = TUTTI_CHANNELS_INIT};
    CHECK_OK(tutti_symmetric_create(comm, BYTES, &port.buffer));
    CHECK_OK(tutti_channels_open(port.buffer, TUTTI_PORT_CHANNELS, 1, &port.channels));
    for (size_t i = 0; i < BYTES; i++)
        bytes[i] = byte_at(i);
    if (comm->rank == 0)
        CHECK_OK(tutti_symmetric_write(port.buffer, 0, bytes, BYTES));
    tutti_route route;
    stream_copy(NULL, &route, &port.channels.routes[1 - comm->rank], sizeof route);
    port.arrived = &route.ports->arrived;
    return port;
}

static uint64_t count_signals(const struct test_port *port)
{
    tutti_u64 count = 0;
    if (tutti_symmetric_data(port->buffer, 1 - port->channels.rank))
        stream_copy(NULL, &count, port->arrived, sizeof count);
    else
        count = tutti_load_acquire(port->arrived);
    return count;
}

/* To rank 1. */
static void post(struct test_port *port, uint32_t verbs, uint64_t offset, uint64_t bytes)
{
    const tutti_queue queue = port->channels.queue;
    AWAIT(port->tickets - tutti_load_acquire(queue.done) <= queue.mask);
    tutti_queue_post(queue, port->tickets++, 1, verbs, offset, offset, bytes);
}

static void check_arrival_and_close(struct test_port *port)
{
    static unsigned char bytes[BYTES];
    AWAIT(tutti_load_acquire(port->channels.queue.done) == port->tickets);
    if (port->channels.rank == 1) {
        AWAIT(count_signals(port) == 1);
        CHECK_OK(tutti_symmetric_read(port->buffer, bytes, 0, BYTES));
        for (size_t i = 0; i < BYTES; i++)
            CHECK_EQUAL(bytes[i], byte_at(i));
    }
    rank_barrier();
    CHECK_OK(tutti_symmetric_destroy(port->buffer));
}

/* Rank 0 puts and signals, and the copy that this takes on the given rank does not return. */
static void block_a_put(struct test_port *port, int blocked)
{
    if (port->channels.rank == blocked)
        DRIVER(standin_block_copies)(true);
    rank_barrier();
    if (port->channels.rank == 0) {
        post(port, TUTTI_REQUEST_PUT, 0, BYTES);
        post(port, TUTTI_REQUEST_SIGNAL, 0, 0);
    }
    if (port->channels.rank == blocked)
        AWAIT(DRIVER(standin_blocked_copies)() == 1);
    rank_barrier();
}

/* ---- Collectives ---- */

static void run_barriers(tutti_comm *comm)
{
    for (int i = 0; i < 3; i++)
        CHECK_OK(tutti_barrier(comm, NULL));
    CHECK_OK(tutti_comm_synchronize(comm));
}

static void run_beside_a_blocked_copy(tutti_comm *comm, tutti_comm *with_port, int blocked)
{
    struct test_port port = open_port(with_port);
    block_a_put(&port, blocked);
    run_barriers(comm);
    CHECK_EQUAL(count_signals(&port), 0);
    rank_barrier();
    DRIVER(standin_block_copies)(false);
    check_arrival_and_close(&port);
}

/* The collectives share the put's connection. */
static void check_staged_copies(tutti_comm *comm)
{
    run_beside_a_blocked_copy(comm, comm, 0);
    run_beside_a_blocked_copy(comm, comm, 1);
}

TEST(a_blocked_copy_for_the_network_holds_up_no_collective)
{
    PLAY(TWO_HOSTS, .check = check_staged_copies);
}

/* The ports are within a host, and the collectives between hosts. */
static void check_copies_to_a_mapped_peer(tutti_comm *comm)
{
    tutti_comm *host;
    CHECK_OK(tutti_comm_split(comm, comm->rank / 2, 0, NULL, &host));
    run_beside_a_blocked_copy(comm, host, 0);
    CHECK_OK(tutti_comm_destroy(host));
}

TEST(a_blocked_copy_to_a_mapped_peer_holds_up_no_collective)
{
    PLAY(4, .per_host = 2, .domains = 2, .path = PATH_DIRECT, .link = backend_is_hip() ? LINK_XGMI : LINK_NVLINK,
         .check = check_copies_to_a_mapped_peer);
}

/* ---- Destroying ---- */

static void check_destroy_beside_a_blocked_copy(tutti_comm *comm)
{
    tutti_comm *child;
    CHECK_OK(tutti_comm_split(comm, 0, 0, NULL, &child));
    struct test_port port = open_port(child);
    block_a_put(&port, 0);
    CHECK_OK(tutti_comm_destroy(child));
    run_barriers(comm);
    DRIVER(standin_block_copies)(false);
    CHECK_OK(tutti_symmetric_destroy(port.buffer));
}

TEST(destroying_waits_for_no_port_channel)
{
    PLAY(TWO_HOSTS, .check = check_destroy_beside_a_blocked_copy);
}

static void check_destroy_frees_later(tutti_comm *comm)
{
    const int ranges = DRIVER(standin_ranges)();
    check_destroy_beside_a_waiting_kernel(comm);
    AWAIT(DRIVER(standin_ranges)() <= ranges);
}

TEST(destroying_waits_for_no_other_kernel)
{
    PLAY(TWO_HOSTS, .check = check_destroy_frees_later);
    PLAY(THROUGH_HOST_MEMORY, .check = check_destroy_frees_later);
}

/* ---- GPUDirect ---- */

/* Every other pair of pieces is swapped, so that only some arrivals continue the one before. */
static void check_port(tutti_comm *comm)
{
    struct test_port port = open_port(comm);
    for (int i = 0; comm->rank == 0 && i < PIECES; i++)
        post(&port, TUTTI_REQUEST_PUT | (i == PIECES - 1 ? TUTTI_REQUEST_SIGNAL : 0), (i ^ (i >> 1 & 1)) * PIECE_BYTES,
             PIECE_BYTES);
    check_arrival_and_close(&port);
}

static void check_placement(tutti_comm *comm)
{
    CHECK_EQUAL(remote_port_view(comm->remote_port)->gpu_direct, getenv("TUTTI_TEST_PLUGIN") == NULL);
    check_port(comm);
}

TEST(refused_gpu_memory_falls_back_to_the_hosts)
{
    if (backend_is_hip())
        skip(); /* the plugin copies with CUDA */
    PLAY(TWO_HOSTS, .settings = PLUGIN "TUTTI_TEST_PLUGIN=full", .check = check_placement);
    PLAY(TWO_HOSTS, .settings = PLUGIN, .check = check_placement);
}

TEST(gpu_direct_that_damages_data_falls_back_to_the_hosts)
{
    if (backend_is_hip())
        skip();
    PLAY(TWO_HOSTS, .settings = PLUGIN "TUTTI_TEST_PLUGIN=lossy_gpu", .check = check_placement);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_blocked_copy_for_the_network_holds_up_no_collective),
        cmocka_unit_test(a_blocked_copy_to_a_mapped_peer_holds_up_no_collective),
        cmocka_unit_test(destroying_waits_for_no_port_channel),
        cmocka_unit_test(destroying_waits_for_no_other_kernel),
        cmocka_unit_test(refused_gpu_memory_falls_back_to_the_hosts),
        cmocka_unit_test(gpu_direct_that_damages_data_falls_back_to_the_hosts),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    setenv("TUTTI_TIMEOUT", "60", 0);
    backend_choose();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
