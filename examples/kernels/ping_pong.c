/* Two ranks pass a number back and forth in packets, each adding one. example.h says how to build and run it. */
#include "example.h"

enum { TRIPS = 1000, INBOX = 0, RESULT = TUTTI_PACKET_BYTES };

/* A packet's flag is the number of its trip. An answer shows that the last packet was read, so one place is enough. */
TUTTI_KERNEL void ping_pong(tutti_channels channels)
{
    const tutti_memory_channel other = tutti_memory_channel_to(channels, 1 - channels.rank, 0);
    tutti_u64 ball = 0;
    for (tutti_u32 trip = 1; trip <= TRIPS; trip++) {
        if (channels.rank == 0)
            tutti_memory_send_packet(other, INBOX, ball + 1, trip);
        if (!tutti_memory_recv_packet(other, &ball, INBOX, trip))
            return;
        if (channels.rank == 1)
            tutti_memory_send_packet(other, INBOX, ball + 1, trip);
    }
    *(tutti_u64 *)(channels.data + RESULT) = ball;
}

int main(void)
{
    tutti_comm *comm = join();
    require(tutti_comm_size(comm) == 2, "This example needs 2 ranks");

    tutti_symmetric *buffer;
    tutti_channels channels = TUTTI_CHANNELS_INIT;
    check(tutti_symmetric_create(comm, RESULT + sizeof(tutti_u64), &buffer));
    check(tutti_channels_open(buffer, TUTTI_MEMORY_CHANNELS, 1, &channels));

    RUN(ping_pong, 1, 1, channels);
    check(tutti_comm_status(comm));

    tutti_u64 ball;
    check(tutti_symmetric_read(buffer, &ball, RESULT, sizeof ball));
    printf("rank %d last received %lu\n", channels.rank, ball);

    check(tutti_symmetric_destroy(buffer));
    check(tutti_comm_destroy(comm));
    return 0;
}
