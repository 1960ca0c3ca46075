/* Part of tutti_device.h: how a kernel waits for a peer, and how it gives up. */
#ifndef TUTTI_DEVICE_WAITING_H
#define TUTTI_DEVICE_WAITING_H

#include "layout.h"

/* What all kinds of channel have. */
typedef struct tutti_link {
    int peer, index;
    tutti_monitor *monitor_;
    tutti_u64 bytes_;
    bool exists_;
} tutti_link;

/* One wait's. */
typedef struct tutti_patience {
    tutti_u64 since_;   /* when it became slow, or 0 */
    tutti_u64 started_; /* the same by the host's clock, which stands still while the process is suspended */
    tutti_u32 polls_;
    bool saw_gone_;
    bool for_proxy_; /* then it may end although the peer is gone, and the host sees to it if not */
} tutti_patience;

#define TUTTI_PATIENCE_INIT {0, 0, 0, false, false}

/* The polls before a wait counts as slow, and then between two looks at the host's memory, which a GPU finds dear. */
#if defined(__CUDACC__) || defined(__HIP__)
enum { TUTTI_FIRST_POLLS_ = 2048, TUTTI_LATER_POLLS_ = 2048 };
#else
enum { TUTTI_FIRST_POLLS_ = 128, TUTTI_LATER_POLLS_ = 1 };
#endif

TUTTI_INLINE tutti_u64 tutti_report_(tutti_link link, tutti_u32 reason)
{
    return (tutti_u64)(tutti_u32)link.peer << 32 | (tutti_u32)link.index << 8 | reason;
}

/* Of threads that give up at the same moment, any one's report stands. */
TUTTI_INLINE bool tutti_give_up_(tutti_link link, tutti_u32 reason)
{
    if (!tutti_load_relaxed(&link.monitor_->fault))
        tutti_store_relaxed(&link.monitor_->fault, tutti_report_(link, reason));
    return false;
}

TUTTI_INLINE bool tutti_look_around_(tutti_link link, tutti_patience *patience)
{
    tutti_monitor *monitor = link.monitor_;
    const tutti_u64 now = tutti_load_relaxed(&monitor->clock);
    if (!patience->since_) {
        patience->since_ = tutti_nanoseconds() | 1;
        patience->started_ = now + 100000000; /* at the latest */
    }
    const long waited = (long)(now - patience->started_);
    if (tutti_load_relaxed(&monitor->fault) || tutti_load_relaxed(&monitor->stop))
        return tutti_give_up_(link, TUTTI_REASON_STOPPED);
    if (patience->saw_gone_ || waited > (long)tutti_load_relaxed(&monitor->timeout))
        return tutti_give_up_(link, patience->saw_gone_ ? TUTTI_REASON_GONE : TUTTI_REASON_TIMEOUT);
    if (waited > (long)monitor->late_after)
        tutti_store_relaxed(&monitor->late, tutti_report_(link, TUTTI_REASON_TIMEOUT));
    /* Pairs with the host's store. The peer may have done its part just before it left, so poll once more. */
    patience->saw_gone_ = !patience->for_proxy_ && tutti_load_acquire((const tutti_u64 *)(monitor + 1) + link.peer);
    return true;
}

/* Call between two polls of your own for something that the link's peer writes. False if it will never come. */
TUTTI_INLINE bool tutti_keep_waiting(tutti_link link, tutti_patience *patience)
{
    if (patience->since_) {
        const long waited = (long)(tutti_nanoseconds() - patience->since_);
        tutti_nap(waited > 0 ? (tutti_u64)waited : 0);
    } else {
        tutti_pause();
    }
    if (++patience->polls_ < TUTTI_FIRST_POLLS_)
        return true;
    patience->polls_ -= TUTTI_LATER_POLLS_;
    return link.exists_ && tutti_look_around_(link, patience);
}

/* ---- What the channels share ---- */

TUTTI_INLINE tutti_link tutti_link_(tutti_channels channels, tutti_u32 kind, bool reachable, int peer, int index)
{
    const tutti_link link = {peer, index, channels.monitor, channels.bytes,
                             (channels.kinds & kind) && reachable && index >= 0 && index < channels.count};
    if (!link.exists_)
        tutti_give_up_(link, TUTTI_REASON_NO_CHANNEL);
    return link;
}

TUTTI_INLINE bool tutti_fits_(tutti_link link, tutti_u64 offset, tutti_u64 bytes, tutti_u32 alignment)
{
    if (link.exists_ && offset <= link.bytes_ && bytes <= link.bytes_ - offset && offset % alignment == 0)
        return true;
    tutti_give_up_(link, TUTTI_REASON_RANGE);
    return false;
}

/* A store with one writer, which unlike an atomic addition works over every kind of link. */
TUTTI_INLINE void tutti_signal_(tutti_counters *ours, tutti_counters *theirs)
{
    tutti_store_release(&theirs->arrived, ++ours->sent);
}

/* Pairs with the store above, or with the proxy's. */
TUTTI_INLINE bool tutti_wait_(tutti_link link, tutti_counters *ours, const tutti_counters *arrivals)
{
    if (!link.exists_)
        return false;
    const tutti_u64 goal = ++ours->awaited;
    for (tutti_patience patience = TUTTI_PATIENCE_INIT; (long)(tutti_load_acquire(&arrivals->arrived) - goal) < 0;)
        if (!tutti_keep_waiting(link, &patience))
            return false;
    return true;
}

#endif
