/* Turns sends and receives into the arguments of the kernels of messages and of parcels.
 *
 * Where they need several launches, each message has a place that both its ends agree on, and each launch takes the
 * next few places. The peers may cut theirs elsewhere, but the earliest place that is unfinished anywhere is then
 * running at both its ends. */
#include <string.h>

#include "comm/request.h"

#define LONGEST_WIDE_PIECE (512 * KIB)

/* The messages of one launch. */
struct picks {
    int count, sends;
    uint32_t order[MAX_MESSAGES]; /* flow << 8 | index, sorted */
    struct message messages[MAX_MESSAGES];
};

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

static void pick(struct picks *picks, int flow, struct message message)
{
    const uint32_t key = (uint32_t)flow << 8 | (uint32_t)picks->count;
    int at = picks->count;
    for (; at > 0 && picks->order[at - 1] > key; at--)
        picks->order[at] = picks->order[at - 1];
    picks->order[at] = key;
    picks->messages[picks->count++] = message;
}

/* ---- A launch ---- */

static uint16_t kernels_name(const tutti_comm *comm, int rank)
{
    const int member = comm_member(comm, rank);
    return member >= 0 ? member : FAR | rank;
}

/* A send to oneself copies straight into its receive, which needs no flow. */
static void list_flows(const tutti_comm *comm, const struct picks *picks, struct messages_arguments *arguments)
{
    arguments->sends = arguments->flow_count = 0;
    for (int i = 0, previous = -1; i < picks->count; i++) {
        const int number = (int)(picks->order[i] >> 8);
        arguments->messages[i] = picks->messages[picks->order[i] & 0xff];
        if (number == comm->size) {
            struct message *send = &arguments->messages[i - picks->sends];
            send->partner = i;
            send->bytes = send->buffer == arguments->messages[i].buffer ? 0 : send->bytes;
            continue;
        }
        if (number != previous) {
            arguments->flows[arguments->flow_count++] =
                (struct flow){kernels_name(comm, peer_of(comm, number)), i, .partner = NO_PARTNER};
            arguments->sends += number < comm->size;
        }
        arguments->flows[arguments->flow_count - 1].end = i + 1;
        previous = number;
    }
    arguments->first_receive = picks->sends;
    arguments->message_count = picks->count;
}

/* A receive that lands on the one send to the same peer runs on that one's teams, and waits for it. */
static void find_partner(struct messages_arguments *arguments, struct flow *flow)
{
    struct message *message = &arguments->messages[flow->first];
    if (message->partner == NO_PARTNER)
        return;
    for (flow->partner = 0; arguments->flows[flow->partner].peer != flow->peer;)
        flow->partner++;
    message->partner = arguments->flows[flow->partner].first;
}

/* What a launch's flows add up to, by direction: receives, and then sends. */
struct load {
    uint64_t near_bytes[2], far_bytes[2];
    uint32_t wide_flows[2];
    uint64_t longest; /* message */
    bool goes_far, packs;
};

static void weigh_flow(const struct messages_arguments *arguments, struct flow *flow, bool sends, struct load *load)
{
    const bool far = flow->peer & FAR;
    bool wide = false;
    for (int i = flow->first; i < flow->end; i++) {
        const uint64_t bytes = arguments->messages[i].bytes;
        flow->lanes = greatest(flow->lanes, far ? far_lanes(&arguments->far.layout, bytes)
                                                : layout_message(&arguments->context.layout, bytes).lanes);
        (far ? load->far_bytes : load->near_bytes)[sends] += bytes;
        load->longest = greatest(load->longest, bytes);
        load->packs |= !far && layout_packs(&arguments->context.layout, bytes);
        wide |= far && far_is_wide(&arguments->far.layout, bytes);
    }
    flow->berth = load->wide_flows[sends];
    load->wide_flows[sends] += wide;
    load->goes_far |= far;
}

/* The wide flows of a direction share a half of the dock's boxes. */
static void size_slots(struct messages_arguments *arguments, const struct load *load)
{
    const struct far_layout *far = &arguments->far.layout;
    arguments->longest = greatest(arguments->context.layout.lane_slot, load->goes_far ? far->lane_slot : 0);
    for (int sends = 0; sends < 2; sends++) {
        const uint32_t slots = (load->wide_flows[sends] << far->lane_shift) * LANE_SLOTS;
        arguments->wide_slots[sends] = slots ? least(far->half / slots / 128 * 128, LONGEST_WIDE_PIECE) : 0;
        arguments->longest = greatest(arguments->longest, arguments->wide_slots[sends]);
    }
}

/* Changes the launch to the kernel of parcels, if that can do the work. It records no trace, and knows no network. */
static void try_parcels(const tutti_comm *comm, const struct load *load, struct kernel_launch *launch)
{
    const struct messages_arguments *all = &launch->messages;
    const struct domain *domain = &comm->chooser.domain;
    if (all->message_count > MAX_PARCELS || !layout_packs(&domain->layout, load->longest) || comm->far.words ||
        comm->context.trace.memory)
        return;
    struct parcels_arguments parcels = {
        .context = comm->context,
        .signature = all->signature,
        .calls = all->calls,
        .sends = all->first_receive,
        .count = all->message_count,
    };
    memcpy(parcels.messages, all->messages, parcels.count * sizeof *all->messages);
    memset(parcels.peers, comm->context.rank, sizeof parcels.peers); /* a receive from oneself has no flow */
    for (const struct flow *flow = all->flows; flow < all->flows + all->flow_count; flow++) {
        if (flow->end > flow->first + 1 || flow->partner != NO_PARTNER)
            return;
        parcels.peers[flow->first] = flow->peer;
        while (flow->lanes > 1 << parcels.lane_shift)
            parcels.lane_shift++;
    }
    const int teams = parcels.count << parcels.lane_shift;
    const struct schedule schedule = cost_of_messages(domain, teams, 0, 0);
    if (teams > schedule.blocks * schedule.teams)
        return;
    launch->kernel = KERNEL_PARCELS;
    launch->grid = (struct grid){schedule.blocks, schedule.threads};
    launch->parcels = parcels;
}

static void finish(tutti_comm *comm, const struct picks *picks, struct kernel_launch *launch)
{
    struct messages_arguments *arguments = &launch->messages;
    arguments->context = comm->context;
    arguments->far = comm->far;
    list_flows(comm, picks, arguments);

    struct load load = {0};
    int lanes = 0, first_lanes[MAX_FLOWS] = {0};
    for (uint32_t number = 0; number < arguments->flow_count; number++) {
        struct flow *flow = &arguments->flows[number];
        weigh_flow(arguments, flow, number < arguments->sends, &load);
        if (number >= arguments->sends)
            find_partner(arguments, flow);
        first_lanes[number] = flow->partner == NO_PARTNER ? lanes : first_lanes[flow->partner];
        lanes += flow->partner == NO_PARTNER ? flow->lanes : 0;
    }
    size_slots(arguments, &load);
    arguments->packs = load.packs;

    const struct domain *domain = &comm->chooser.domain;
    struct schedule schedule =
        cost_of_messages(domain, lanes, greatest(load.near_bytes[0], load.near_bytes[1]), load.longest);
    for (uint32_t i = 0; i < arguments->flow_count; i++)
        arguments->flows[i].first_team = first_lanes[i] % (schedule.blocks * schedule.teams);
    launch->kernel = comm->context.trace.memory ? KERNEL_TRACED_MESSAGES : KERNEL_MESSAGES;
    launch->grid = (struct grid){schedule.blocks, schedule.threads};
    launch->microseconds =
        schedule.microseconds + cost_of_network(domain, load.goes_far, greatest(load.far_bytes[0], load.far_bytes[1]));
    try_parcels(comm, &load, launch);
}

/* ---- all_to_all_v. A pair's place is the sum of its ranks. ---- */

static struct message share_of(const struct request *request, const struct shares *shares, const char *buffer, int peer)
{
    const uint64_t width = tutti_type_size(request->type), bytes = shares->counts[peer] * width;
    return (struct message){bytes ? (char *)buffer + shares->offsets[peer] * width : NULL, bytes,
                            request->type | MESSAGE_OF_COLLECTIVE, NO_PARTNER};
}

bool flows_build_all_to_all(const struct request *request, int64_t *place, struct kernel_launch *launch)
{
    tutti_comm *comm = request->comm;
    struct picks picks;
    picks.count = 0;
    picks.sends = (int)least(comm->size - *place, MAX_RANKS);
    for (int i = 0; i < picks.sends; i++) {
        const int peer = (int)(*place + i + comm->size - comm->rank) % comm->size;
        const struct message send = share_of(request, &request->sent, request->send, peer);
        struct message receive = share_of(request, &request->received, request->recv, peer);
        receive.partner = receive.bytes && receive.buffer == send.buffer ? 0 : NO_PARTNER;
        pick(&picks, flow_of(comm, true, peer), send);
        pick(&picks, flow_of(comm, false, peer), receive);
    }
    struct messages_arguments *arguments = &launch->messages;
    arguments->signature = signature_make(TUTTI_ALL_TO_ALL_V, 0, request->type, 0, 0, 0);
    arguments->calls = 1;
    arguments->opens = *place == 0;
    *place = (*place + picks.sends) % comm->size;
    arguments->closes = *place == 0;
    finish(comm, &picks, launch);
    return *place == 0;
}

/* ---- Groups. A message's turn is how many come before it in its flow. Its place is its turn; and where one turn of
 * every flow may be too much for a launch, then the sum of its ranks. ---- */

/* Whether the messages whose place is from `first` up to `end` fit a launch. `picks` may be NULL. `*more` says whether
 * any come later. */
static bool take_places(const struct request *messages, int count, int64_t first, int64_t end, struct picks *picks,
                        bool *more)
{
    tutti_comm *comm = messages->comm;
    const bool wide = comm->size > MAX_RANKS;
    int taken[2] = {0, 0};
    *more = false;
    for (const struct request *request = messages; request < messages + count; request++) {
        const int flow = flow_of_request(request);
        const int64_t place =
            (int64_t)comm->turns[flow]++ * comm->size + (wide ? (comm->rank + request->root) % comm->size : 0);
        *more |= place >= end;
        if (place < first || place >= end)
            continue;
        taken[flow < comm->size]++;
        if (picks)
            pick(picks, flow,
                 (struct message){request->send ? (char *)request->send : request->recv, request->bytes, request->type,
                                  NO_PARTNER});
    }
    for (int i = 0; i < count; i++)
        comm->turns[flow_of_request(&messages[i])] = 0;
    if (picks)
        picks->sends = taken[1];
    return taken[0] + taken[1] <= MAX_MESSAGES && (!wide || greatest(taken[0], taken[1]) <= MAX_RANKS);
}

bool flows_build(const struct request *messages, int count, int64_t *place, struct kernel_launch *launch)
{
    if (*place == INT64_MAX)
        return false;
    int64_t end = (int64_t)count * messages->comm->size;
    bool more;
    if (count > MAX_RANKS && !take_places(messages, count, *place, end, NULL, &more)) {
        int64_t too_far = end;
        for (end = *place + 1; too_far - end > 1;) {
            const int64_t middle = end + (too_far - end) / 2;
            *(take_places(messages, count, *place, middle, NULL, &more) ? &end : &too_far) = middle;
        }
    }
    struct picks picks;
    picks.count = 0;
    take_places(messages, count, *place, end, &picks, &more);
    *place = more ? end : INT64_MAX;
    launch->messages.signature = signature_make(TUTTI_SEND, 0, 0, 0, 0, 0); /* only a trace reads it */
    launch->messages.calls = launch->messages.opens = launch->messages.closes = 0;
    finish(messages->comm, &picks, launch);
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
