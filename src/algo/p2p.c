/* Turns sends and receives into the arguments of the kernels of messages and of parcels. All of a group's go in one
 * launch, so that they move forward together. */
#include <stdlib.h>
#include <string.h>

#include "algo/request.h"

#define LONGEST_WIDE_PIECE (512 * KIB)

struct pick {
    uint64_t key; /* the flow's number << 32 | a count that keeps its messages in order */
    struct message message;
};

/* A launch's messages before they are sorted, and where they and their flows go. */
struct picks {
    struct pick *all;
    int count, sends;
    struct message *messages;
    struct flow *flows;
};

/* Flows are numbered by direction and then by distance from this rank, so that the ranks start on different peers. */
static int flow_of(const tutti_comm *comm, bool sends, int peer)
{
    int ahead = sends ? peer - comm->rank : comm->rank - peer;
    return (sends ? 0 : comm->size) + (ahead < 0 ? ahead + comm->size : ahead);
}

static int peer_of(const tutti_comm *comm, int flow)
{
    return (flow < comm->size ? comm->rank + flow : comm->rank + 2 * comm->size - flow) % comm->size;
}

static void pick(struct picks *picks, const struct request *request, bool sends, int peer, const char *buffer,
                 uint64_t bytes)
{
    const int type = (request_is_untyped(request) ? TUTTI_UINT8 | MESSAGE_UNTYPED : request->type) |
                     (request_is_message(request) ? 0 : MESSAGE_OF_COLLECTIVE);
    picks->all[picks->count] =
        (struct pick){(uint64_t)flow_of(request->comm, sends, peer) << 32 | (uint32_t)picks->count,
                      {(char *)buffer, bytes, type, !sends, request_poison(request).value == FNUZ_POISON, NO_PARTNER}};
    picks->count++;
    picks->sends += sends;
}

static int by_key(const void *left, const void *right)
{
    const uint64_t a = ((const struct pick *)left)->key, b = ((const struct pick *)right)->key;
    return (a > b) - (a < b);
}

/* ---- A launch ---- */

static uint16_t kernels_name(const tutti_comm *comm, int rank)
{
    const int member = placement_member(&comm->paths.placement, rank);
    return member >= 0 ? member : REMOTE | rank;
}

static struct flow flow_from(uint32_t first, uint16_t peer)
{
    return (struct flow){(uint16_t)first, (uint16_t)(first >> 16), .peer = peer};
}

/* What a launch's flows add up to, by direction: receives, and then sends. */
struct load {
    uint64_t near_bytes[2], remote_bytes[2];
    uint32_t wide_flows[2];
    uint64_t longest; /* message */
    bool goes_far, packs;
};

/* Takes the picks of one flow from `*next`, and puts its messages at `flow->first`. Returns where they end. */
static uint32_t list_flow(const tutti_comm *comm, const struct picks *picks, const struct pick **next, bool sends,
                          struct flow *flow, struct load *load)
{
    const uint64_t number = (*next)->key >> 32;
    const bool remote = flow->peer & REMOTE;
    bool wide = false;
    uint32_t end = flow_first(flow);
    for (; *next < picks->all + picks->count && (*next)->key >> 32 == number; ++*next) {
        const uint64_t bytes = (*next)->message.bytes;
        picks->messages[end++] = (*next)->message;
        flow->lanes = greatest(flow->lanes, remote ? remote_lanes(&comm->remote.layout, bytes)
                                                   : layout_message(&comm->context.layout, bytes).lanes);
        (remote ? load->remote_bytes : load->near_bytes)[sends] += bytes;
        load->longest = greatest(load->longest, bytes);
        load->packs |= !remote && layout_packs(&comm->context.layout, bytes);
        wide |= remote && remote_is_wide(&comm->remote.layout, bytes);
    }
    flow->berth = load->wide_flows[sends];
    load->wide_flows[sends] += wide;
    load->goes_far |= remote;
    return end;
}

/* A send to oneself copies straight into its receive, which needs no flow. Both come first in their directions. */
static uint32_t list_own_receives(const tutti_comm *comm, const struct picks *picks)
{
    uint32_t count = 0;
    for (struct pick *send = picks->all, *receive = send + picks->sends;
         receive < picks->all + picks->count && receive->key >> 32 == (uint64_t)comm->size; send++, receive++) {
        if (send->message.buffer == receive->message.buffer)
            send->message.bytes = receive->message.poisoned = 0;
        picks->messages[count++] = receive->message;
    }
    return count;
}

/* In the order of struct messages_arguments. */
static void list_flows(const tutti_comm *comm, const struct picks *picks, struct messages_arguments *arguments,
                       struct load *load)
{
    qsort(picks->all, picks->count, sizeof *picks->all, by_key);
    uint32_t listed = list_own_receives(comm, picks), flows[2] = {0, 0};
    const struct pick *next[2] = {picks->all + picks->sends + listed, picks->all};
    const struct pick *ends[2] = {picks->all + picks->count, picks->all + picks->sends};
    struct flow *flow = picks->flows;
    for (bool sends = true; listed < (uint32_t)picks->count; sends = !sends) {
        for (int i = 0; i < MAX_RANKS && next[sends] < ends[sends]; i++, flow++, flows[sends]++) {
            *flow = flow_from(listed, kernels_name(comm, peer_of(comm, (int)(next[sends]->key >> 32))));
            listed = list_flow(comm, picks, &next[sends], sends, flow, load);
        }
    }
    *flow = flow_from(listed, 0);
    arguments->sends = flows[true];
    arguments->receives = flows[false];
    arguments->message_count = listed;
}

/* A receive that lands on the one send to the same peer waits for it. */
static void find_partner(const struct picks *picks, const struct flow *flow)
{
    struct message *message = &picks->messages[flow_first(flow)];
    while (message->partner != NO_PARTNER && picks->flows[message->partner].peer != flow->peer)
        message->partner++;
}

/* Deals the lanes out to that many teams; a receive with a partner goes where that does. Returns how many there are. */
static uint32_t deal_lanes(const struct picks *picks, uint32_t flows, uint32_t teams)
{
    uint32_t lanes = 0;
    for (struct flow *flow = picks->flows; flow < picks->flows + flows; flow++) {
        find_partner(picks, flow);
        const int partner = picks->messages[flow_first(flow)].partner;
        flow->first_team = partner == NO_PARTNER ? lanes % teams : picks->flows[partner].first_team;
        lanes += partner == NO_PARTNER ? flow->lanes : 0;
    }
    return lanes;
}

/* The wide flows of a direction share a half of the dock's boxes. */
static void size_slots(struct messages_arguments *arguments, const struct load *load)
{
    const struct remote_layout *remote = &arguments->remote.layout;
    arguments->longest = greatest(arguments->context.layout.lane_slot, load->goes_far ? remote->lane_slot : 0);
    for (int sends = 0; sends < 2; sends++) {
        const uint32_t slots = (load->wide_flows[sends] << remote->lane_shift) * LANE_SLOTS;
        const uint32_t room = slots ? least(remote->half / slots, LONGEST_WIDE_PIECE) : 0;
        arguments->wide_slots[sends] = room > 128 ? room / 128 * 128 : room;
        arguments->longest = greatest(arguments->longest, arguments->wide_slots[sends]);
    }
}

/* Changes the launch to the kernel of parcels, if that can do the work. It records no trace, and knows no network. */
static void try_parcels(const tutti_comm *comm, const struct load *load, struct kernel_launch *launch)
{
    const struct messages_arguments *all = &launch->messages;
    const struct domain *domain = &comm->chooser.domain;
    const uint32_t own = flow_first(all->flows), flows = all->sends + all->receives;
    if (all->table || all->message_count > MAX_PARCELS || all->message_count > own + flows ||
        !layout_packs(&domain->layout, load->longest) || comm->remote.words || comm->context.trace.memory)
        return;
    struct parcels_arguments parcels = {
        .context = comm->context,
        .signature = all->signature,
        .calls = all->calls,
        .sends = all->sends,
        .count = all->message_count,
    };
    for (uint32_t i = 0; i < flows; i++) {
        parcels.messages[i] = all->messages[own + i];
        parcels.peers[i] = all->flows[i].peer;
        if (parcels.messages[i].partner != NO_PARTNER)
            return;
        while (all->flows[i].lanes > 1 << parcels.lane_shift)
            parcels.lane_shift++;
    }
    if (own) {
        parcels.messages[0].partner = flows;
        parcels.messages[flows] = all->messages[0];
        parcels.peers[flows] = comm->context.rank;
    }
    const int teams = parcels.count << parcels.lane_shift;
    const struct schedule schedule = cost_of_messages(domain, teams, 0, 0);
    if (teams > schedule.blocks * schedule.teams)
        return;
    launch->kernel = KERNEL_PARCELS;
    launch->grid = (struct grid){schedule.blocks, schedule.threads};
    launch->parcels = parcels;
}

/* The caller has set the arguments' signature, `calls`, `opens`, `closes` and `table`. */
static void build(const tutti_comm *comm, const struct picks *picks, struct kernel_launch *launch)
{
    struct messages_arguments *arguments = &launch->messages;
    struct load load = {0};
    arguments->context = comm->context;
    arguments->remote = comm->remote;
    list_flows(comm, picks, arguments, &load);
    size_slots(arguments, &load);
    arguments->packs = load.packs;

    const struct domain *domain = &comm->chooser.domain;
    const uint32_t flows = arguments->sends + arguments->receives;
    const struct schedule schedule = cost_of_messages(domain, (int)deal_lanes(picks, flows, MAX_TEAMS),
                                                      greatest(load.near_bytes[0], load.near_bytes[1]), load.longest);
    deal_lanes(picks, flows, schedule.blocks * schedule.teams);
    launch->kernel = arguments->table             ? KERNEL_MANY_MESSAGES
                     : comm->context.trace.memory ? KERNEL_TRACED_MESSAGES
                                                  : KERNEL_MESSAGES;
    launch->grid = (struct grid){schedule.blocks, schedule.threads};
    launch->microseconds = schedule.microseconds +
                           cost_of_network(domain, load.goes_far, greatest(load.remote_bytes[0], load.remote_bytes[1]));
    try_parcels(comm, &load, launch);
}

/* ---- all_to_all_v. Every rank makes the same launches, and a pair's share is in that of the sum of its ranks. ---- */

bool flows_build_all_to_all(const struct request *request, int64_t *place, struct kernel_launch *launch)
{
    const tutti_comm *comm = request->comm;
    const uint64_t width = tutti_type_size(request->type);
    struct messages_arguments *arguments = &launch->messages;
    struct pick all[MAX_MESSAGES];
    struct picks picks = {all, .messages = arguments->messages, .flows = arguments->flows};
    const int pairs = (int)least(comm->size - *place, MAX_RANKS);
    for (int i = 0; i < pairs; i++) {
        const int peer = (int)(*place + i + comm->size - comm->rank) % comm->size;
        const uint64_t sent = request->sent.counts[peer] * width, received = request->received.counts[peer] * width;
        const char *from = sent ? request->send + request->sent.offsets[peer] * width : NULL;
        const char *to = received ? request->recv + request->received.offsets[peer] * width : NULL;
        pick(&picks, request, true, peer, from, sent);
        pick(&picks, request, false, peer, to, received);
        if (to && to == from)
            all[picks.count - 1].message.partner = 0;
    }
    arguments->signature = request_compared(request, 0);
    arguments->table = NULL;
    arguments->calls = 1;
    arguments->opens = *place == 0;
    *place = (*place + pairs) % comm->size;
    arguments->closes = *place == 0;
    build(comm, &picks, launch);
    return *place == 0;
}

/* ---- Tables in the device's memory. A graph may hold on to one, so they last as long as the communicator. ---- */

struct table_memory {
    struct table_memory *next;
    struct mapping mapping;
};

/* The entries that a table of these messages and flows has, and its bytes with their cursors. */
static size_t table_entries(size_t messages, size_t flows)
{
    return messages + divide_up((flows + 1) * sizeof(struct flow), sizeof(struct message));
}

static size_t table_bytes(const tutti_comm *comm, size_t messages, size_t flows)
{
    const size_t cursors = comm->size > MAX_RANKS ? cursor_place((uint32_t)flows, REMOTE, false) : 0;
    return table_entries(messages, flows) * sizeof(struct message) + cursors * sizeof(struct cursor);
}

static tutti_status reserve_table(tutti_comm *comm, size_t bytes, struct message **table)
{
    if (bytes > STATE_TABLE_BYTES && (!comm->tables || comm->tables->mapping.bytes < bytes)) {
        struct table_memory *memory = malloc(sizeof *memory);
        tutti_status status =
            memory ? comm->device->backend->create(comm->device, MEMORY_FOR_USER, 2 * bytes, &memory->mapping)
                   : fail_system("cannot allocate a table of messages");
        if (status != TUTTI_OK) {
            free(memory);
            return status;
        }
        memory->next = comm->tables;
        comm->tables = memory;
    }
    *table = (struct message *)(comm->tables ? comm->tables->mapping.address : comm->context.state->table);
    return TUTTI_OK;
}

/* Allocating later may wait for a kernel. */
tutti_status flows_start(tutti_comm *comm)
{
    const size_t flows = 2 * (size_t)comm->size;
    return reserve_table(comm, table_bytes(comm, flows, flows), &(struct message *){NULL});
}

uint64_t flows_memory(const tutti_comm *comm)
{
    uint64_t bytes = 0;
    for (const struct table_memory *memory = comm->tables; memory; memory = memory->next)
        bytes += memory->mapping.bytes;
    return bytes;
}

void flows_free(tutti_comm *comm)
{
    for (struct table_memory *next; comm->tables; comm->tables = next) {
        next = comm->tables->next;
        comm->device->backend->unmap(comm->device, comm->tables->mapping);
        free(comm->tables);
    }
}

/* ---- Groups ---- */

/* A table before it is uploaded, and the launch that reads it. */
struct host_table {
    struct kernel_launch launch;
    size_t count;
    struct message entries[];
};

static void build_group(const struct flows *flows, struct picks picks, struct message *table,
                        struct kernel_launch *launch)
{
    const tutti_comm *comm = flows->messages->comm;
    for (const struct request *request = flows->messages; request < flows->messages + flows->count; request++)
        pick(&picks, request, request->collective == TUTTI_SEND, request->root,
             request->send ? request->send : request->recv, request->bytes);
    struct messages_arguments *arguments = &launch->messages;
    arguments->signature = signature_make(TUTTI_SEND, 0, 0, 0, 0, 0); /* only a trace reads it */
    arguments->calls = arguments->opens = arguments->closes = 0;
    arguments->table = table;
    build(comm, &picks, launch);
}

static tutti_status build_table(struct flows *flows)
{
    tutti_comm *comm = flows->messages->comm;
    const size_t count = flows->count, most_flows = least(count, 2 * (uint64_t)comm->size);
    const size_t entries = table_entries(count, most_flows);
    struct host_table *host = flows->table = calloc(1, sizeof *host + entries * sizeof *host->entries);
    struct pick *all = calloc(count, sizeof *all);
    struct message *table = NULL;
    tutti_status status = host && all ? reserve_table(comm, table_bytes(comm, count, most_flows), &table)
                                      : fail_system("cannot allocate a table of %zu messages", count);
    if (status == TUTTI_OK && host) {
        build_group(flows,
                    (struct picks){all, .messages = host->entries, .flows = (struct flow *)(host->entries + count)},
                    table, &host->launch);
        host->launch.messages.cursors = (struct cursor *)(table + entries);
        host->count = entries;
    }
    free(all);
    return status;
}

static void build_upload(struct flows *flows, struct kernel_launch *launch)
{
    const struct host_table *host = flows->table;
    struct upload_arguments *upload = &launch->upload;
    upload->context = host->launch.messages.context;
    upload->to = host->launch.messages.table + flows->uploaded;
    upload->count = up_to(host->count, flows->uploaded, UPLOAD_ENTRIES);
    upload->messages = up_to(flows->count, flows->uploaded, UPLOAD_ENTRIES);
    memcpy(upload->entries, host->entries + flows->uploaded, upload->count * sizeof *upload->entries);
    flows->uploaded += upload->count;
    launch->kernel = KERNEL_UPLOAD;
    launch->grid = (struct grid){1, TEAM_THREADS};
    launch->microseconds = 0;
}

bool flows_build(struct flows *flows, struct kernel_launch *launch)
{
    if (flows->launched || !flows->count)
        return false;
    if (flows->table && flows->uploaded < flows->table->count) {
        build_upload(flows, launch);
        return true;
    }
    struct pick all[MAX_MESSAGES];
    if (flows->table)
        *launch = flows->table->launch;
    else
        build_group(flows, (struct picks){all, .messages = launch->messages.messages, .flows = launch->messages.flows},
                    NULL, launch);
    flows->launched = true;
    return true;
}

void flows_finish(struct flows *flows)
{
    free(flows->table);
}

static const struct request *next_own(const struct request *from, const struct request *end, tutti_collective kind)
{
    while (from < end && (from->collective != kind || from->root != from->comm->rank))
        from++;
    return from;
}

static tutti_status check_own(const struct request *messages, int count)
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
        if (send->bytes != recv->bytes || (send->type != recv->type && !request_is_untyped(send)))
            return fail(TUTTI_ERROR_USAGE, "rank %d sends itself %zu of %s, but receives %zu of %s", send->root,
                        send->count, tutti_type_name(send->type), recv->count, tutti_type_name(recv->type));
    }
}

tutti_status flows_prepare(struct flows *flows)
{
    int sends = 0;
    for (int i = 0; i < flows->count; i++)
        sends += flows->messages[i].collective == TUTTI_SEND;
    const tutti_status status = check_own(flows->messages, flows->count);
    return status == TUTTI_OK && greatest(sends, flows->count - sends) > MAX_RANKS ? build_table(flows) : status;
}
