/* Communication inside your own kernels. It compiles under nvcc, NVRTC, HIP, and as C or C++ for the CPU, and needs no
 * library. The host sets things up with tutti_channels.h, and passes the kernel a tutti_channels by value.
 *
 * Every rank has a copy of one symmetric buffer, and places in it are offsets in bytes. A channel has an end on each of
 * two ranks, which pick it by each other's rank and one index. Its signals are counted: the n-th wait at one end
 * returns once the other end has made its n-th signal, and then sees what came before that signal.
 *
 * A function that takes `thread` and `threads` shares out its work: that many threads call it with the same arguments,
 * and with `thread` from 0 up. It includes no barrier. Any other function is one thread's job, and only one thread at
 * a time may signal, or wait, on a channel.
 *
 * False means that the communicator has failed: it was aborted, the peer is gone, the wait timed out, or the arguments
 * were bad. The kernel should then end. The cause reaches stderr and tutti_comm_status().
 *
 * Programs may use what this file and primitives.h declare, and of the other parts tutti_channels, the kinds of
 * channel, tutti_switch_type, tutti_copy(), and tutti_keep_waiting() with its arguments. Their other names, and any
 * that ends in an underscore, may change in any release. */
#ifndef TUTTI_DEVICE_H
#define TUTTI_DEVICE_H

#include "tutti_device/copy.h"
#include "tutti_device/layout.h"
#include "tutti_device/multicast.h"
#include "tutti_device/primitives.h"
#include "tutti_device/waiting.h"

/* ---- Memory channels: the calling threads load and store the peer's memory ---- */

typedef struct tutti_memory_channel {
    char *local, *remote; /* the two copies, which a kernel may also use as any other memory */
    tutti_link link;
    tutti_counters *ours_, *theirs_;
} tutti_memory_channel;

/* Whether the peer is in this rank's domain. Any other can be reached only by port channels. */
TUTTI_INLINE bool tutti_is_mapped(tutti_channels channels, int peer)
{
    return peer >= 0 && peer < channels.size && channels.routes[peer].data;
}

/* The peer may be this rank itself. */
TUTTI_INLINE tutti_memory_channel tutti_memory_channel_to(tutti_channels channels, int peer, int index)
{
    const tutti_link link = tutti_link_(channels, TUTTI_MEMORY_CHANNELS, tutti_is_mapped(channels, peer), peer, index);
    const tutti_route route = channels.routes[link.exists_ ? peer : channels.rank];
    const int place = link.exists_ ? index : 0;
    const tutti_memory_channel channel = {channels.data, route.data, link, route.ours + place, route.theirs + place};
    return channel;
}

/* Copies from any memory of this rank to the peer's copy, and from that copy to any memory. */
TUTTI_INLINE bool tutti_memory_put(tutti_memory_channel channel, tutti_u64 to, const void *from, tutti_u64 bytes,
                                   tutti_u32 thread, tutti_u32 threads)
{
    if (!tutti_fits_(channel.link, to, bytes, 1))
        return false;
    tutti_copy(channel.remote + to, from, bytes, thread, threads);
    return true;
}

TUTTI_INLINE bool tutti_memory_get(tutti_memory_channel channel, void *to, tutti_u64 from, tutti_u64 bytes,
                                   tutti_u32 thread, tutti_u32 threads)
{
    if (!tutti_fits_(channel.link, from, bytes, 1))
        return false;
    tutti_copy(to, channel.remote + from, bytes, thread, threads);
    return true;
}

/* One aligned word of the peer's copy: atomic and relaxed. */
TUTTI_INLINE bool tutti_memory_write(tutti_memory_channel channel, tutti_u64 to, tutti_u64 value)
{
    if (!tutti_fits_(channel.link, to, 8, 8))
        return false;
    tutti_store_relaxed((tutti_u64 *)(channel.remote + to), value);
    return true;
}

TUTTI_INLINE bool tutti_memory_read(tutti_memory_channel channel, tutti_u64 *value, tutti_u64 from)
{
    if (!tutti_fits_(channel.link, from, 8, 8))
        return false;
    *value = tutti_load_relaxed((const tutti_u64 *)(channel.remote + from));
    return true;
}

/* It covers this thread's loads and stores, and those of its block before their last barrier. */
TUTTI_INLINE bool tutti_memory_signal(tutti_memory_channel channel)
{
    if (channel.link.exists_)
        tutti_signal_(channel.ours_, channel.theirs_);
    return channel.link.exists_;
}

TUTTI_INLINE bool tutti_memory_wait(tutti_memory_channel channel)
{
    return tutti_wait_(channel.link, channel.ours_, channel.ours_);
}

/* ---- Packets on a memory channel, which need no signal and no fence ----
 *
 * A packet takes 16 aligned bytes of the receiver's copy and carries 8. Its flag must not be 0, nor that of what lay in
 * its place before. It orders no other memory. The sender must know that the last packet there has been received. */

#define TUTTI_PACKET_BYTES 16

TUTTI_INLINE bool tutti_packets_fit_(tutti_link link, tutti_u64 offset, tutti_u64 address, tutti_u64 bytes,
                                     tutti_u32 flag)
{
    if (link.exists_ && (!flag || (address | bytes) % 8))
        return tutti_give_up_(link, TUTTI_REASON_PACKET);
    return tutti_fits_(link, offset, bytes >> 62 ? bytes : 2 * bytes, TUTTI_PACKET_BYTES);
}

TUTTI_INLINE bool tutti_await_packet_(tutti_link link, const char *place, tutti_u32 flag, tutti_u64 *payload)
{
    tutti_patience patience = TUTTI_PATIENCE_INIT;
    tutti_pair packet;
    while (!tutti_packet_has_flag(packet = tutti_load_pair_relaxed(place), flag))
        if (!tutti_keep_waiting(link, &patience))
            return false;
    *payload = tutti_packet_payload(packet);
    return true;
}

TUTTI_INLINE bool tutti_memory_send_packet(tutti_memory_channel channel, tutti_u64 to, tutti_u64 payload,
                                           tutti_u32 flag)
{
    if (!tutti_packets_fit_(channel.link, to, 0, 8, flag))
        return false;
    tutti_store_pair_relaxed(channel.remote + to, tutti_packet(payload, flag));
    return true;
}

/* Waits for the peer's packet at `from` in this rank's copy. */
TUTTI_INLINE bool tutti_memory_recv_packet(tutti_memory_channel channel, tutti_u64 *payload, tutti_u64 from,
                                           tutti_u32 flag)
{
    return tutti_packets_fit_(channel.link, from, 0, 8, flag) &&
           tutti_await_packet_(channel.link, channel.local + from, flag, payload);
}

/* The same for `bytes` of data, whose packets take twice that. The data's address and size are multiples of 8. */
TUTTI_INLINE bool tutti_memory_send_packets(tutti_memory_channel channel, tutti_u64 to, const void *from,
                                            tutti_u64 bytes, tutti_u32 flag, tutti_u32 thread, tutti_u32 threads)
{
    if (!tutti_packets_fit_(channel.link, to, (tutti_u64)from, bytes, flag))
        return false;
    for (tutti_u64 i = thread; i < bytes / 8; i += threads)
        tutti_store_pair_relaxed(channel.remote + to + i * TUTTI_PACKET_BYTES,
                                 tutti_packet(((const tutti_word_ *)from)[i].bits, flag));
    return true;
}

TUTTI_INLINE bool tutti_memory_recv_packets(tutti_memory_channel channel, void *to, tutti_u64 from, tutti_u64 bytes,
                                            tutti_u32 flag, tutti_u32 thread, tutti_u32 threads)
{
    if (!tutti_packets_fit_(channel.link, from, (tutti_u64)to, bytes, flag))
        return false;
    for (tutti_u64 i = thread, payload = 0; i < bytes / 8; i += threads) {
        if (!tutti_await_packet_(channel.link, channel.local + from + i * TUTTI_PACKET_BYTES, flag, &payload))
            return false;
        ((tutti_word_ *)to)[i].bits = payload;
    }
    return true;
}

/* ---- Port channels: one thread asks the proxy, which drives a copy engine, RDMA or TCP ----
 *
 * They reach every rank. Several threads may put, signal and flush on one at the same time. */

typedef struct tutti_port_channel {
    tutti_link link;
    tutti_queue queue_;
    tutti_u32 route_;
    tutti_counters *ours_;
    const tutti_counters *arrivals_;
} tutti_port_channel;

TUTTI_INLINE tutti_port_channel tutti_port_channel_to(tutti_channels channels, int peer, int index)
{
    const tutti_link link = tutti_link_(channels, TUTTI_PORT_CHANNELS, peer >= 0 && peer < channels.size, peer, index);
    const tutti_route route = channels.routes[link.exists_ ? peer : channels.rank];
    const int place = link.exists_ ? index : 0;
    const tutti_port_channel channel = {link, channels.queue,
                                        (tutti_u32)peer * (tutti_u32)channels.count + (tutti_u32)place,
                                        route.ours + 2 * channels.count + place, route.ports + place};
    return channel;
}

TUTTI_INLINE bool tutti_await_proxy_(tutti_port_channel channel, tutti_u64 ticket)
{
    for (tutti_patience patience = {0, 0, 0, false, true}; !tutti_queue_has_done(channel.queue_, ticket);)
        if (!tutti_keep_waiting(channel.link, &patience))
            return false;
    return true;
}

TUTTI_INLINE bool tutti_port_ask_(tutti_port_channel channel, tutti_u32 verbs, tutti_u64 to, tutti_u64 from,
                                  tutti_u64 bytes)
{
    if (!tutti_fits_(channel.link, to, bytes, 1) || !tutti_fits_(channel.link, from, bytes, 1))
        return false;
    const tutti_u64 ticket = tutti_queue_take(channel.queue_);
    if (!tutti_await_proxy_(channel, ticket - channel.queue_.mask))
        return false;
    tutti_queue_post(channel.queue_, ticket, channel.route_, verbs, to, from, bytes);
    return true;
}

/* Starts a copy from this rank's copy to the peer's. It carries what this thread wrote, and its block before their last
 * barrier. The source must stay as it is until a flush. */
TUTTI_INLINE bool tutti_port_put(tutti_port_channel channel, tutti_u64 to, tutti_u64 from, tutti_u64 bytes)
{
    return tutti_port_ask_(channel, TUTTI_REQUEST_PUT, to, from, bytes);
}

/* It arrives after the channel's earlier puts. */
TUTTI_INLINE bool tutti_port_signal(tutti_port_channel channel)
{
    return tutti_port_ask_(channel, TUTTI_REQUEST_SIGNAL, 0, 0, 0);
}

/* Both, for the price of one. */
TUTTI_INLINE bool tutti_port_put_and_signal(tutti_port_channel channel, tutti_u64 to, tutti_u64 from, tutti_u64 bytes)
{
    return tutti_port_ask_(channel, TUTTI_REQUEST_PUT | TUTTI_REQUEST_SIGNAL, to, from, bytes);
}

/* Waits until earlier puts and signals have left this rank: their sources may change, and the buffer may be destroyed.
 */
TUTTI_INLINE bool tutti_port_flush(tutti_port_channel channel)
{
    return channel.link.exists_ && tutti_await_proxy_(channel, tutti_load_relaxed(channel.queue_.tickets));
}

TUTTI_INLINE bool tutti_port_wait(tutti_port_channel channel)
{
    return tutti_wait_(channel.link, channel.ours_, channel.arrivals_);
}

/* ---- Switch channels: NVSwitch sums all ranks' copies, or stores to them all. One has an end on every rank. ---- */

typedef struct tutti_switch_channel {
    tutti_link link;
    tutti_multicast multicast_;
    int place_;
} tutti_switch_channel;

TUTTI_INLINE tutti_switch_channel tutti_switch_channel_at(tutti_channels channels, int index)
{
    const tutti_link link = tutti_link_(channels, TUTTI_SWITCH_CHANNELS, true, channels.rank, index);
    const tutti_switch_channel channel = {
        link, {channels.multicast, channels.routes, channels.size}, channels.count + (link.exists_ ? index : 0)};
    return channel;
}

/* The sum of 16 aligned bytes of all copies, in the switch's own order. */
TUTTI_INLINE bool tutti_switch_reduce(tutti_switch_channel channel, tutti_pair *sum, tutti_u64 from,
                                      tutti_switch_type type)
{
    if (!tutti_fits_(channel.link, from, 16, 16))
        return false;
    *sum = tutti_multicast_sum(channel.multicast_, from, type);
    return true;
}

/* Stores 16 aligned bytes in all copies, this rank's too. */
TUTTI_INLINE bool tutti_switch_broadcast(tutti_switch_channel channel, tutti_u64 to, tutti_pair value)
{
    if (!tutti_fits_(channel.link, to, 16, 16))
        return false;
    tutti_multicast_store(channel.multicast_, to, value);
    return true;
}

/* Signals every rank, and waits for every rank. The threads share out the ranks, so a block puts a barrier before the
 * first and after the second. */
TUTTI_INLINE bool tutti_switch_signal(tutti_switch_channel channel, tutti_u32 thread, tutti_u32 threads)
{
    for (tutti_u32 peer = thread; channel.link.exists_ && peer < (tutti_u32)channel.multicast_.size; peer += threads) {
        const tutti_route route = channel.multicast_.routes[peer];
        tutti_multicast_fence();
        tutti_signal_(route.ours + channel.place_, route.theirs + channel.place_);
    }
    return channel.link.exists_;
}

TUTTI_INLINE bool tutti_switch_wait(tutti_switch_channel channel, tutti_u32 thread, tutti_u32 threads)
{
    for (tutti_u32 peer = thread; peer < (tutti_u32)channel.multicast_.size; peer += threads) {
        tutti_counters *ours = channel.multicast_.routes[peer].ours + channel.place_;
        channel.link.peer = (int)peer;
        if (!tutti_wait_(channel.link, ours, ours))
            return false;
    }
    return channel.link.exists_;
}

#endif
