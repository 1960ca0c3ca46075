/* An all-reduce of our own, on memory channels. example.h says how to build and run it. */
#include "example.h"

/* Floats that one block of one rank sums. */
enum { SLICE = 4096 };

/* Meets the same block of every rank. Afterwards each sees what the others wrote. */
TUTTI_INLINE bool meet(tutti_channels channels)
{
    bool ok = true;
    tutti_block_sync();
    for (int peer = (int)tutti_thread_index(); peer < channels.size; peer += (int)tutti_thread_count())
        tutti_memory_signal(tutti_memory_channel_to(channels, peer, (int)tutti_block_index()));
    for (int peer = (int)tutti_thread_index(); peer < channels.size; peer += (int)tutti_thread_count())
        ok = ok && tutti_memory_wait(tutti_memory_channel_to(channels, peer, (int)tutti_block_index()));
    return tutti_block_all(ok);
}

/* The buffer's first half has the values, a slice for each block and rank. Its second half is inboxes, laid out alike.
 * Rank r gets everyone's slice r, sums them in rank order, and hands out the result. */
TUTTI_KERNEL void all_reduce(tutti_channels channels)
{
    const tutti_u32 thread = tutti_thread_index(), threads = tutti_thread_count(), block = tutti_block_index();
    const tutti_u64 bytes = SLICE * sizeof(float), part = block * channels.size * bytes, half = channels.bytes / 2;
    const tutti_u64 own = part + channels.rank * bytes;
    const float *inbox = (const float *)(channels.data + half + part);
    float *sums = (float *)(channels.data + own);

    for (int peer = 0; peer < channels.size; peer++)
        tutti_memory_put(tutti_memory_channel_to(channels, peer, (int)block), half + own,
                         channels.data + part + peer * bytes, bytes, thread, threads);
    if (!meet(channels))
        return;
    for (tutti_u32 i = thread; i < SLICE; i += threads) {
        float sum = inbox[i];
        for (int peer = 1; peer < channels.size; peer++)
            sum += inbox[peer * SLICE + i];
        sums[i] = sum;
    }
    tutti_block_sync();
    for (int peer = 0; peer < channels.size; peer++)
        if (peer != channels.rank)
            tutti_memory_put(tutti_memory_channel_to(channels, peer, (int)block), own, sums, bytes, thread, threads);
    meet(channels);
}

int main(void)
{
    tutti_comm *comm = join();
    const int rank = tutti_comm_rank(comm), size = tutti_comm_size(comm), count = BLOCKS * size * SLICE;
    const size_t bytes = count * sizeof(float);
    float *values = (float *)malloc(bytes);
    require(values, "Out of memory");
    for (int i = 0; i < count; i++)
        values[i] = (float)(i % 1000 + rank);

    tutti_symmetric *buffer;
    tutti_channels channels = TUTTI_CHANNELS_INIT;
    check(tutti_symmetric_create(comm, 2 * bytes, &buffer));
    check(tutti_channels_open(buffer, TUTTI_MEMORY_CHANNELS, BLOCKS, &channels));
    check(tutti_symmetric_write(buffer, 0, values, bytes));

    RUN(all_reduce, BLOCKS, 512, channels);
    check(tutti_comm_status(comm));

    check(tutti_symmetric_read(buffer, values, 0, bytes));
    const int ranks_summed = size * (size - 1) / 2;
    for (int i = 0; i < count; i++)
        require(values[i] == (float)(i % 1000 * size + ranks_summed), "A sum is wrong");
    printf("rank %d has %g %g %g ...\n", rank, values[0], values[1], values[2]);

    free(values);
    check(tutti_symmetric_destroy(buffer));
    check(tutti_comm_destroy(comm));
    return 0;
}
