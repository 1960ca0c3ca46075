/* Turns sends and receives into the arguments of the kernel of messages. */
#include <string.h>

#include "comm/request.h"

/* Flows are numbered by direction and then by distance from this rank, so that the ranks start on different peers. */
static int flow_of(const tutti_comm *comm, bool sends, int peer)
{
    int ahead = sends ? peer - comm->rank : comm->rank - peer;
    return (sends ? 0 : comm->size) + (ahead < 0 ? ahead + comm->size : ahead);
}

static int flow_of_request(const struct request *request)
{
    return flow_of(request->comm, request->collective == TUTTI_SEND, request->root);
}

static int peer_of(const tutti_comm *comm, int flow)
{
    return (flow < comm->size ? comm->rank + flow : comm->rank + 2 * comm->size - flow) % comm->size;
}

static struct message message_of(const void *buffer, uint64_t bytes, tutti_type type)
{
    return (struct message){(char *)buffer, bytes, type, NO_PARTNER};
}

/* A send to oneself copies straight into its receive, which needs no flow. */
static void pair_own_messages(struct messages_arguments *arguments, int count)
{
    for (int i = 0; i < count; i++) {
        struct message *send = &arguments->messages[i];
        send->partner = arguments->first_receive + i;
        if (send->buffer == arguments->messages[send->partner].buffer)
            send->bytes = 0;
    }
}

/* The messages are in place: those of flow f from starts[f] to starts[f + 1]. Receives with a partner have one flow of
 * sends to the same peer, and run on its teams. */
static void finish(tutti_comm *comm, const int starts[MAX_FLOWS + 1], struct kernel_launch *launch)
{
    struct messages_arguments *arguments = &launch->messages;
    arguments->context = comm->context;
    arguments->first_receive = starts[comm->size];
    arguments->message_count = starts[2 * comm->size];
    arguments->sends = arguments->flow_count = 0;
    pair_own_messages(arguments, starts[1]);

    uint64_t bytes[2] = {0, 0};
    int lanes = 0, first_lanes[MAX_FLOWS] = {0};
    uint8_t sending[MAX_RANKS];
    for (int number = 0; number < 2 * comm->size; number++) {
        if (starts[number] == starts[number + 1] || number == comm->size)
            continue;
        const bool sends = number < comm->size;
        struct flow flow = {peer_of(comm, number), starts[number], starts[number + 1], .partner = NO_PARTNER};
        for (int i = flow.first; i < flow.end; i++) {
            flow.lanes =
                greatest(flow.lanes, layout_message(&comm->context.layout, arguments->messages[i].bytes).lanes);
            bytes[sends] += arguments->messages[i].bytes;
        }
        if (sends)
            sending[flow.peer] = arguments->sends++;
        else if (arguments->messages[flow.first].partner != NO_PARTNER)
            flow.partner = sending[flow.peer];
        first_lanes[arguments->flow_count] = flow.partner == NO_PARTNER ? lanes : first_lanes[flow.partner];
        lanes += flow.partner == NO_PARTNER ? flow.lanes : 0;
        arguments->flows[arguments->flow_count++] = flow;
    }

    struct schedule schedule = cost_of_messages(&comm->chooser.domain, lanes, greatest(bytes[0], bytes[1]));
    for (uint32_t i = 0; i < arguments->flow_count; i++)
        arguments->flows[i].first_team = first_lanes[i] % (schedule.blocks * schedule.teams);
    launch->kernel = KERNEL_MESSAGES;
    launch->grid = (struct grid){schedule.blocks, schedule.threads};
    launch->microseconds = schedule.microseconds;
}

void flows_build_all_to_all(const struct request *request, struct kernel_launch *launch)
{
    tutti_comm *comm = request->comm;
    struct messages_arguments *arguments = &launch->messages;
    const uint64_t width = tutti_type_size(request->type);
    int starts[MAX_FLOWS + 1] = {0};
    for (int flow = 0; flow < 2 * comm->size; flow++) {
        const bool sends = flow < comm->size;
        const struct shares *shares = sends ? &request->sent : &request->received;
        const int peer = peer_of(comm, flow), sending = flow_of(comm, true, peer);
        const uint64_t bytes = shares->counts[peer] * width;
        const char *buffer = bytes ? (sends ? request->send : request->recv) + shares->offsets[peer] * width : NULL;
        arguments->messages[flow] = message_of(buffer, bytes, request->type);
        if (!sends && bytes && buffer == arguments->messages[sending].buffer)
            arguments->messages[flow].partner = sending;
        starts[flow + 1] = flow + 1;
    }
    arguments->signature = signature_make(TUTTI_ALL_TO_ALL_V, 0, request->type, 0, 0, 0);
    arguments->calls = 1;
    finish(comm, starts, launch);
}

/* If a group's messages need several launches, each takes the same turns of every flow. The peers may cut theirs
 * elsewhere, but the earliest turn that is unfinished anywhere is then running at both its ends. */
bool flows_build(const struct request *messages, int count, int *turn, struct kernel_launch *launch)
{
    tutti_comm *comm = messages->comm;
    const int flows = 2 * comm->size;
    int lengths[MAX_FLOWS], starts[MAX_FLOWS + 1];
    memset(lengths, 0, (size_t)flows * sizeof *lengths);
    for (int i = 0; i < count; i++)
        lengths[flow_of_request(&messages[i])]++;

    int first = *turn;
    for (int taken = 0;; ++*turn) {
        int more = 0;
        for (int flow = 0; flow < flows; flow++)
            more += lengths[flow] > *turn;
        if (more == 0 || (taken += more) > MAX_MESSAGES)
            break;
    }
    if (*turn == first)
        return false;

    starts[0] = 0;
    for (int flow = 0; flow < flows; flow++) {
        starts[flow + 1] = starts[flow] + (int)(greatest(least(lengths[flow], *turn), first) - first);
        lengths[flow] = 0;
    }
    for (const struct request *request = messages; request < messages + count; request++) {
        int flow = flow_of_request(request), its_turn = lengths[flow]++;
        if (its_turn >= first && its_turn < *turn)
            launch->messages.messages[starts[flow] + its_turn - first] =
                message_of(request->send ? request->send : request->recv, request->bytes, request->type);
    }
    launch->messages.signature = signature_make(TUTTI_SEND, 0, 0, 0, 0, 0); /* only a trace reads it */
    launch->messages.calls = 0;
    finish(comm, starts, launch);
    return true;
}

static const struct request *next_own(const struct request *from, const struct request *end, tutti_collective kind)
{
    while (from < end && (from->collective != kind || from->root != from->comm->rank))
        from++;
    return from;
}

tutti_status flows_check(const struct request *messages, int count)
{
    const struct request *end = messages + count;
    for (const struct request *send = messages, *recv = messages;; send++, recv++) {
        send = next_own(send, end, TUTTI_SEND);
        recv = next_own(recv, end, TUTTI_RECV);
        if (send == end && recv == end)
            return TUTTI_OK;
        if (send == end || recv == end)
            return fail(TUTTI_ERROR_USAGE, "rank %d %s itself, with no %s in the same group", messages->comm->rank,
                        send == end ? "receives from" : "sends to", send == end ? "send" : "receive");
        if (send->count != recv->count || send->type != recv->type)
            return fail(TUTTI_ERROR_USAGE, "rank %d sends itself %zu of %s, but receives %zu of %s", send->root,
                        send->count, tutti_type_name(send->type), recv->count, tutti_type_name(recv->type));
    }
}
