/* What the lanes inside a domain (lanes.h) and those between domains (remote_lanes.h) have in common. */
#ifndef TUTTI_KERNELS_P2P_FLOWS_H
#define TUTTI_KERNELS_P2P_FLOWS_H

#include "kernels/prims/call.h"

/* The flows whose cursors are in the team's table. */
struct page {
    const struct messages_arguments *arguments;
    const struct flow *flows;
    const struct message *messages;
    int sends, count;
};

DEVICE bool is_send(const struct page *page, int flow)
{
    return flow < page->sends;
}

DEVICE uint32_t flow_end(const struct page *page, int flow)
{
    return flow_first(&page->flows[flow + 1]);
}

DEVICE struct span *span_of(const struct team *team, const struct page *page, int flow)
{
    return is_send(page, flow) ? &team->table->pushes[flow] : &team->table->drains[flow - page->sends];
}

DEVICE uint64_t label_of(const struct message *message)
{
    return (uint64_t)message->bytes << 8 | message->type;
}

/* The part of a collective stands for the whole, unless it is the counts that are at issue. */
DEVICE struct signature message_signature(tutti_collective collective, uint64_t label, bool counted)
{
    return signature_make(label & MESSAGE_OF_COLLECTIVE && !counted ? TUTTI_ALL_TO_ALL_V : collective, label >> 8,
                          (int)(label & (MESSAGE_UNTYPED - 1)), label & MESSAGE_UNTYPED ? OP_COPY : 0, 0, 0);
}

/* What a flow's faults name. */
DEVICE struct signature flow_signature(const struct team *team, const struct page *page, int flow)
{
    const struct message *message = &page->messages[team->table->cursors[flow].message];
    return page->arguments->calls
               ? page->arguments->signature
               : message_signature(is_send(page, flow) ? TUTTI_SEND : TUTTI_RECV, label_of(message), true);
}

DEVICE bool check_label(const struct team *team, int peer, uint64_t mine, uint64_t theirs)
{
    if (mine == theirs)
        return true;
    const bool alike = !((mine ^ theirs) & MESSAGE_OF_COLLECTIVE);
    const struct signature receive = message_signature(TUTTI_RECV, mine, alike),
                           send = message_signature(TUTTI_SEND, theirs, alike);
    give_up(call_of(team, &receive, team->sequence), FAULT_MISMATCH, peer, &send);
    return false;
}

DEVICE void poison_messages(const struct team *team, const struct message *messages, uint32_t count)
{
    ROLLED for (const struct message *message = messages; message < messages + count; message++)
    {
        if (message->poisoned)
            fill(message->buffer, message->fnuz ? FNUZ_POISON : POISON, message->bytes, team->block_thread,
                 team->block_threads);
    }
}

#endif
