/* What the lanes inside a domain (lanes.h) and those between domains (far_lanes.h) have in common. */
#ifndef TUTTI_KERNELS_FLOWS_H
#define TUTTI_KERNELS_FLOWS_H

#include "kernels/call.h"

DEVICE bool is_send(const struct messages_arguments *arguments, int flow)
{
    return flow < (int)arguments->sends;
}

DEVICE struct span *span_of(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    int sends = (int)arguments->sends;
    return flow < sends ? &team->table->pushes[flow] : &team->table->drains[flow - sends];
}

DEVICE uint64_t label_of(const struct message *message)
{
    return (uint64_t)message->bytes << 8 | message->type;
}

/* Under a label. It differs from that of the lap before, and from fresh memory. */
DEVICE uint64_t tag_of(uint64_t step)
{
    return (step | 0x80) & 0xff;
}

/* The part of a collective stands for the whole, unless it is the counts that are at issue. */
DEVICE struct signature message_signature(tutti_collective collective, uint64_t label, bool counted)
{
    return signature_make(label & MESSAGE_OF_COLLECTIVE && !counted ? TUTTI_ALL_TO_ALL_V : collective, label >> 8,
                          (int)(label & (MESSAGE_OF_COLLECTIVE - 1)), 0, 0, 0);
}

/* What a flow's faults name. */
DEVICE struct signature flow_signature(const struct team *team, const struct messages_arguments *arguments, int flow)
{
    const struct message *message = &arguments->messages[team->table->cursors[flow].message];
    return arguments->calls
               ? arguments->signature
               : message_signature(is_send(arguments, flow) ? TUTTI_SEND : TUTTI_RECV, label_of(message), true);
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

#endif
