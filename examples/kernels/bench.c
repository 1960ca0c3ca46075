/* Times the channels between 2 ranks: one hop of a packet and of each signal, and puts beside a plain copy kernel on
 * the same memory. Each figure is a median, and every copy is checked. example.h says how to build and run it. */
#include "example.h"

#ifdef __CUDACC__
enum { MEBIBYTES = 256, COPY_BLOCKS = 16, TRIPS = 2000 };
#else
enum { MEBIBYTES = 16, COPY_BLOCKS = 1, TRIPS = 200 };
#endif
enum { REPEATS = 9, BYTES = MEBIBYTES << 20, INBOX = 0, RESULT = 64, SOURCE = 4096, TARGET = SOURCE + BYTES };

enum hop { PACKET, MEMORY_SIGNAL, PORT_SIGNAL, HOPS };
enum mover { PLAIN_COPY, MEMORY_PUT, PORT_PUT, MOVERS };

/* The first trip brings the ranks together, and is not timed. */
TUTTI_KERNEL void bounce(tutti_channels channels, int hop, tutti_u32 flag)
{
    const tutti_memory_channel memory = tutti_memory_channel_to(channels, 1 - channels.rank, 0);
    const tutti_port_channel port = tutti_port_channel_to(channels, 1 - channels.rank, 0);
    tutti_u64 start = 0, ball = 0;
    bool ok = true;
    for (int step = 0; ok && step < 2 * (TRIPS + 1); step++) {
        if (step == 2)
            start = tutti_nanoseconds();
        if (step % 2 == channels.rank)
            ok = hop == PACKET          ? tutti_memory_send_packet(memory, INBOX, ball + 1, flag + step)
                 : hop == MEMORY_SIGNAL ? tutti_memory_signal(memory)
                                        : tutti_port_signal(port);
        else
            ok = hop == PACKET          ? tutti_memory_recv_packet(memory, &ball, INBOX, flag + step)
                 : hop == MEMORY_SIGNAL ? tutti_memory_wait(memory)
                                        : tutti_port_wait(port);
    }
    *(tutti_u64 *)(channels.data + RESULT) = tutti_nanoseconds() - start;
    tutti_port_flush(port);
}

#define GRID_THREAD (tutti_block_index() * tutti_thread_count() + tutti_thread_index())
#define GRID_THREADS (tutti_block_count() * tutti_thread_count())

typedef struct __attribute__((aligned(16))) vector {
    tutti_u32 x, y, z, w;
} vector;

/* Each thread has 8 loads in flight. The size is a multiple of what the grid moves in one step. */
TUTTI_KERNEL void plain_copy(vector *to, const vector *from)
{
    for (tutti_u64 at = GRID_THREAD; at < BYTES / sizeof(vector); at += 8 * GRID_THREADS) {
        vector held[8];
        for (tutti_u32 i = 0; i < 8; i++)
            held[i] = from[at + i * GRID_THREADS];
        for (tutti_u32 i = 0; i < 8; i++)
            to[at + i * GRID_THREADS] = held[i];
    }
}

TUTTI_KERNEL void memory_put(tutti_channels channels)
{
    tutti_memory_put(tutti_memory_channel_to(channels, 1, 0), TARGET, channels.data + SOURCE, BYTES, GRID_THREAD,
                     GRID_THREADS);
}

TUTTI_KERNEL void port_put(tutti_channels channels)
{
    const tutti_port_channel port = tutti_port_channel_to(channels, 1, 0);
    if (tutti_port_put(port, TARGET, SOURCE, BYTES))
        tutti_port_flush(port);
}

TUTTI_KERNEL void fill(tutti_u32 *words, tutti_u32 seed)
{
    for (tutti_u32 i = GRID_THREAD; i < BYTES / 4; i += GRID_THREADS)
        words[i] = (i + seed) * 2654435761U;
}

TUTTI_KERNEL void verify(const tutti_u32 *words, tutti_u32 seed, tutti_u64 *wrong)
{
    for (tutti_u32 i = GRID_THREAD; i < BYTES / 4; i += GRID_THREADS)
        if (words[i] != (i + seed) * 2654435761U)
            tutti_fetch_add(wrong, 1);
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[REPEATS])
{
    qsort(values, REPEATS, sizeof *values, compare);
    return values[REPEATS / 2];
}

static void time_hops(tutti_comm *comm, tutti_symmetric *buffer, tutti_channels channels)
{
    static const char *const names[HOPS] = {"packet", "memory signal", "port signal"};
    for (int hop = 0; hop < HOPS; hop++) {
        double times[REPEATS];
        for (int repeat = 0; repeat < REPEATS; repeat++) {
            tutti_u64 nanoseconds;
            RUN(bounce, 1, 1, channels, hop, 1 + repeat * 4 * TRIPS);
            check(tutti_comm_status(comm));
            check(tutti_symmetric_read(buffer, &nanoseconds, RESULT, sizeof nanoseconds));
            times[repeat] = (double)nanoseconds / 1000 / (2 * TRIPS);
        }
        if (channels.rank == 0)
            printf("%-14s %8.2f us one way\n", names[hop], median(times));
    }
}

/* By rank 0 alone. The movers take turns, each with new data. */
static void time_puts(tutti_comm *comm, tutti_symmetric *buffer, tutti_channels channels)
{
    static const char *const names[MOVERS] = {"plain copy", "memory put", "port put"};
    char *source = channels.data + SOURCE, *target = (char *)tutti_symmetric_data(buffer, 1) + TARGET;
    double rates[MOVERS][REPEATS];
    tutti_u64 wrong = 0;
    check(tutti_symmetric_write(buffer, RESULT, &wrong, sizeof wrong));
    for (tutti_u32 turn = 0; turn < MOVERS * REPEATS; turn++) {
        RUN(fill, 128, 1024, (tutti_u32 *)source, turn);
        const double start = seconds();
        if (turn % MOVERS == PLAIN_COPY)
            RUN(plain_copy, COPY_BLOCKS, 1024, (vector *)target, (const vector *)source);
        else if (turn % MOVERS == MEMORY_PUT)
            RUN(memory_put, COPY_BLOCKS, 1024, channels);
        else
            RUN(port_put, 1, 1, channels);
        rates[turn % MOVERS][turn / MOVERS] = BYTES / (seconds() - start) / 1e9;
        RUN(verify, 128, 1024, (const tutti_u32 *)target, turn, (tutti_u64 *)(channels.data + RESULT));
    }
    check(tutti_comm_status(comm));
    check(tutti_symmetric_read(buffer, &wrong, RESULT, sizeof wrong));
    require(wrong == 0, "A copy is wrong");
    printf("%d MiB, with %d blocks:\n", MEBIBYTES, COPY_BLOCKS);
    for (int mover = 0; mover < MOVERS; mover++)
        printf("%-14s %8.1f GB/s, %3.0f%% of the plain copy\n", names[mover], median(rates[mover]),
               100 * median(rates[mover]) / median(rates[PLAIN_COPY]));
}

int main(void)
{
    tutti_comm *comm = join();
    require(tutti_comm_size(comm) == 2, "This benchmark needs 2 ranks");
    tutti_symmetric *buffer;
    tutti_channels channels = TUTTI_CHANNELS_INIT;
    check(tutti_symmetric_create(comm, TARGET + BYTES, &buffer));
    check(tutti_channels_open(buffer, TUTTI_MEMORY_CHANNELS | TUTTI_PORT_CHANNELS, 1, &channels));

    time_hops(comm, buffer, channels);
    if (channels.rank == 0)
        time_puts(comm, buffer, channels);

    check(tutti_symmetric_destroy(buffer));
    check(tutti_comm_destroy(comm));
    return 0;
}
