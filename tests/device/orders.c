#include "device/orders.h"

/* A CPU plays several threads in turn, to see that they share out the work. */
#if defined(__CUDACC__) || defined(__HIP__)
#define FOR_EACH_THREAD(thread, threads) \
    for (tutti_u32 thread = tutti_thread_index(), threads = tutti_thread_count(), once = 1; once--;)
#else
#define FOR_EACH_THREAD(thread, threads) for (tutti_u32 thread = 0, threads = 3; thread < threads; thread++)
#endif

#define LEADS (tutti_thread_index() == 0)
#define BLOCK ((int)tutti_block_index())

/* The order with only this block's part of the bytes, in whole `grain`s. */
TUTTI_INLINE struct order share(struct order order, tutti_u64 grain)
{
    const tutti_u64 each = order.bytes / tutti_block_count() / grain * grain, skipped = each * BLOCK;
    order.to += skipped;
    order.from += skipped;
    order.bytes = tutti_block_index() + 1 == tutti_block_count() ? order.bytes - skipped : each;
    return order;
}

TUTTI_INLINE bool use_memory(tutti_channels channels, struct order order)
{
    const tutti_memory_channel next = tutti_memory_channel_to(channels, (channels.rank + 1) % channels.size, BLOCK);
    const tutti_memory_channel previous =
        tutti_memory_channel_to(channels, (channels.rank + channels.size - 1) % channels.size, BLOCK);
    bool ok = true;
    order = share(order, order.deed == WORDS ? 8 : 1);
    FOR_EACH_THREAD (thread, threads) {
        if (order.deed == PUT)
            ok &= tutti_memory_put(next, order.to, channels.data + order.from, order.bytes, thread, threads);
        else if (order.deed == GET)
            ok &= tutti_memory_get(next, channels.data + order.to, order.from, order.bytes, thread, threads);
        else
            for (tutti_u64 at = thread * 8; at < order.bytes; at += threads * 8) {
                tutti_u64 *word = (tutti_u64 *)(next.local + order.from + at);
                ok &= tutti_memory_write(next, order.to + at, *word);
                *word = 0;
                ok &= tutti_memory_read(next, word, order.to + at);
            }
    }
    tutti_block_sync();
    return ok && (!LEADS || (tutti_memory_signal(next) && tutti_memory_wait(previous)));
}

TUTTI_INLINE bool use_packets(tutti_channels channels, struct order whole)
{
    const struct order order = share(whole, 8);
    const tutti_u64 row = 2 * whole.bytes, skipped = order.to - whole.to, unpacked = order.to + channels.size * row;
    bool ok = true;
    for (int peer = 0; peer < channels.size; peer++)
        FOR_EACH_THREAD (thread, threads)
            ok &= tutti_memory_send_packets(tutti_memory_channel_to(channels, peer, BLOCK),
                                            whole.to + channels.rank * row + 2 * skipped, channels.data + order.from,
                                            order.bytes, order.times, thread, threads);
    for (int peer = 0; peer < channels.size; peer++)
        FOR_EACH_THREAD (thread, threads)
            ok &= tutti_memory_recv_packets(
                tutti_memory_channel_to(channels, peer, BLOCK), channels.data + unpacked + peer * whole.bytes,
                whole.to + peer * row + 2 * skipped, order.bytes, order.times, thread, threads);
    return ok;
}

/* All threads put at once, and some of the puts carry a signal. */
TUTTI_INLINE bool use_ports(tutti_channels channels, struct order order)
{
    const tutti_port_channel next = tutti_port_channel_to(channels, (channels.rank + 1) % channels.size, BLOCK);
    const tutti_port_channel previous =
        tutti_port_channel_to(channels, (channels.rank + channels.size - 1) % channels.size, BLOCK);
    bool ok = true;
    order = share(order, 1);
    for (tutti_u64 i = tutti_thread_index(); i < (tutti_u64)order.times; i += tutti_thread_count()) {
        const tutti_u64 at = order.bytes * i / order.times, bytes = order.bytes * (i + 1) / order.times - at;
        ok &= i % 4 ? tutti_port_put(next, order.to + at, order.from + at, bytes)
                    : tutti_port_put_and_signal(next, order.to + at, order.from + at, bytes);
    }
    tutti_block_sync();
    if (!tutti_block_all(ok && (!LEADS || (tutti_port_signal(next) && tutti_port_flush(next)))))
        return false;
    for (tutti_u64 at = tutti_thread_index(); at < order.bytes; at += tutti_thread_count())
        channels.data[order.from + at] = 0;
    for (int i = 0; LEADS && i < (order.times + 3) / 4 + 1; i++)
        ok = ok && tutti_port_wait(previous);
    return ok;
}

TUTTI_INLINE bool meet_at_switch(tutti_switch_channel channel)
{
    bool ok = true;
    tutti_block_sync();
    FOR_EACH_THREAD (thread, threads)
        ok &= tutti_switch_signal(channel, thread, threads);
    FOR_EACH_THREAD (thread, threads)
        ok &= tutti_switch_wait(channel, thread, threads);
    return tutti_block_all(ok);
}

TUTTI_INLINE bool use_switch(tutti_channels channels, struct order order)
{
    const tutti_switch_channel channel = tutti_switch_channel_at(channels, BLOCK);
    bool ok = meet_at_switch(channel);
    order = share(order, 16);
    for (tutti_u64 at = 16 * (tutti_thread_index() * channels.size + channels.rank); ok && at < order.bytes;
         at += 16 * tutti_thread_count() * channels.size) {
        tutti_pair sum;
        ok = tutti_switch_reduce(channel, &sum, order.from + at, (tutti_switch_type)order.times) &&
             tutti_switch_broadcast(channel, order.to + at, sum);
    }
    return meet_at_switch(channel) && ok;
}

TUTTI_INLINE bool make_one_call(tutti_channels channels, struct order order)
{
    if (order.deed == AWAIT_PORT || order.deed == ONE_PORT_PUT) {
        const tutti_port_channel port = tutti_port_channel_to(channels, order.times, order.index);
        return order.deed == AWAIT_PORT
                   ? tutti_port_wait(port)
                   : tutti_port_put(port, order.to, order.from, order.bytes) && tutti_port_flush(port);
    }
    if (order.deed == AWAIT_SWITCH) {
        const tutti_switch_channel channel = tutti_switch_channel_at(channels, order.index);
        return tutti_switch_signal(channel, 0, 1) && tutti_switch_wait(channel, 0, 1);
    }
    const tutti_memory_channel memory = tutti_memory_channel_to(channels, order.times, order.index);
    tutti_u64 payload;
    return order.deed == AWAIT_SIGNAL   ? tutti_memory_wait(memory)
           : order.deed == AWAIT_PACKET ? tutti_memory_recv_packet(memory, &payload, 0, 1)
           : order.deed == ONE_PUT      ? tutti_memory_put(memory, order.to, channels.data, order.bytes, 0, 1)
                                        : tutti_memory_send_packet(memory, order.to, 1, (tutti_u32)order.from);
}

TUTTI_KERNEL void obey(tutti_channels channels, struct order order)
{
    const bool ok = order.deed <= WORDS      ? use_memory(channels, order)
                    : order.deed == PACKETS  ? use_packets(channels, order)
                    : order.deed == PORT_PUT ? use_ports(channels, order)
                    : order.deed == SWITCH   ? use_switch(channels, order)
                                             : BLOCK || !LEADS || make_one_call(channels, order);
    if (!ok)
        tutti_store_relaxed(order.failures, 1);
}

#if defined(__NVCC__) && !defined(__CUDACC_RTC__)
extern "C" int order_on_gpu(tutti_channels channels, struct order order, void *stream)
{
    obey<<<GPU_BLOCKS, 96, 0, (cudaStream_t)stream>>>(channels, order);
    return cudaGetLastError();
}
#elif !defined(__CUDACC__) && !defined(__HIP__)
void order_on_cpu(tutti_channels channels, struct order order)
{
    obey(channels, order);
}
#endif
