/* A kernel that sends each tile of its result as soon as it has computed it. A port channel moves the tile, by a copy
 * engine or over the network, while the block goes on to the next. example.h says how to build and run it. */
#include "example.h"

/* The buffer has this rank's tiles, and then those of the rank before it. */
enum { TILES = 64, TILE = 8192, TILE_BYTES = TILE * sizeof(float), HALF = TILES * TILE_BYTES };

TUTTI_KERNEL void compute_and_send(tutti_channels channels)
{
    const int block = (int)tutti_block_index(), blocks = (int)tutti_block_count();
    const int thread = (int)tutti_thread_index(), threads = (int)tutti_thread_count();
    const tutti_port_channel next = tutti_port_channel_to(channels, (channels.rank + 1) % channels.size, block);
    const tutti_port_channel previous =
        tutti_port_channel_to(channels, (channels.rank + channels.size - 1) % channels.size, block);
    float *made = (float *)channels.data, *received = (float *)(channels.data + HALF);

    for (int tile = block; tile < TILES; tile += blocks) {
        for (int i = tile * TILE + thread; i < (tile + 1) * TILE; i += threads)
            made[i] = (float)(i % 100 * (channels.rank + 1));
        tutti_block_sync();
        if (thread == 0)
            tutti_port_put_and_signal(next, HALF + tile * TILE_BYTES, tile * TILE_BYTES, TILE_BYTES);
    }

    /* Each tile that has come is added to ours. */
    for (int tile = block; tile < TILES; tile += blocks) {
        if (!tutti_block_all(thread != 0 || tutti_port_wait(previous)))
            return;
        for (int i = tile * TILE + thread; i < (tile + 1) * TILE; i += threads)
            received[i] += made[i];
    }
    if (thread == 0)
        tutti_port_flush(next);
}

int main(void)
{
    tutti_comm *comm = join();
    tutti_symmetric *buffer;
    tutti_channels channels = TUTTI_CHANNELS_INIT;
    check(tutti_symmetric_create(comm, 2 * HALF, &buffer));
    check(tutti_channels_open(buffer, TUTTI_PORT_CHANNELS, BLOCKS, &channels));

    RUN(compute_and_send, BLOCKS, 256, channels);
    check(tutti_comm_status(comm));

    static float sums[TILES * TILE];
    check(tutti_symmetric_read(buffer, sums, HALF, HALF));
    const int factor = channels.rank + 1 + (channels.rank ? channels.rank : channels.size);
    for (int i = 0; i < TILES * TILE; i++)
        require(sums[i] == (float)(i % 100 * factor), "A tile is wrong");
    printf("rank %d has %g %g %g ...\n", channels.rank, sums[0], sums[1], sums[2]);

    check(tutti_symmetric_destroy(buffer));
    check(tutti_comm_destroy(comm));
    return 0;
}
