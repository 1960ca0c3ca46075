/* Point-to-point: sends, receives and all_to_all_v. All of a group's sends and receives go in one launch, so that they
 * move forward together. A flow is the messages to one peer, or those from it. */
#include <stdlib.h>
#include <string.h>

#include "algo/bounce.h"
#include "algo/cost.h"
#include "base/error.h"

#define LONGEST_WIDE_PIECE (512 * KIB)

/* What a launch's flows add up to, by direction: receives, and then sends. */
struct flow_totals {
    uint64_t local_bytes[2], remote_bytes[2];
    uint32_t wide_flows[2];
    uint64_t longest; /* message */
    bool is_remote, packs;
};

static struct grid grid_for(const struct domain *domain, uint32_t lanes)
{
    const int blocks = (int)clamp(lanes, greatest(domain->min_blocks, 1), domain->max_blocks);
    return (struct grid){blocks, (int)clamp(divide_up(lanes, blocks), 1, domain->block_teams) * TEAM_THREADS};
}

static int teams_in(struct grid grid)
{
    return grid.blocks * (grid.threads / TEAM_THREADS);
}

/* By the busier direction. */
static double price(const struct domain *domain, int blocks, const struct flow_totals *totals)
{
    const double bytes = (double)greatest(totals->local_bytes[0], totals->local_bytes[1]);
    const struct traffic each = {bytes, bytes, bytes, 0};
    const struct workload workload = {
        .staged = !layout_packs(&domain->layout, totals->longest),
        .blocks = blocks,
        .ranks = {each, each},
        .peers = domain->size - 1,
        .hops = 1,
        .remote_hops = totals->is_remote,
        .remote_tail = greatest(totals->remote_bytes[0], totals->remote_bytes[1]),
    };
    return cost_microseconds(domain, &workload);
}

static const char *supports(const struct machine *machine, const struct call *call, const struct choice *choice)
{
    (void)machine;
    (void)choice;
    return call_is_messages(call) ? NULL : NO_FORM;
}

/* For a call that has a launch to itself, with `bytes` for each peer. It is named as the mesh's one hop is. */
static const char *estimate(const struct machine *machine, const struct call *call, struct choice *choice)
{
    const struct domain domain = domain_for(machine, call);
    const uint32_t messages = call_is_p2p(call) ? 1 : 2 * machine_ranks(machine);
    const uint64_t bytes = call->bytes * divide_up(messages, 2);
    const struct flow_totals totals = {
        {bytes}, {bytes}, .longest = call->bytes, .is_remote = machine->cluster.domains > 1};
    choice->id = layout_packs(&domain.layout, call->bytes) ? ONESHOT_PACKETS : ONESHOT_STAGED;
    choice->blocks = grid_for(&domain, messages * layout_message(&domain.layout, call->bytes).lanes).blocks;
    choice->microseconds = price(&domain, choice->blocks, &totals);
    return NULL;
}

/* ---- Sorting messages into flows ---- */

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
static int flow_of(const struct resources *resources, bool sends, int peer)
{
    int ahead = sends ? peer - resources->rank : resources->rank - peer;
    return (sends ? 0 : resources->size) + (ahead < 0 ? ahead + resources->size : ahead);
}

static int peer_of(const struct resources *resources, int flow)
{
    return (flow < resources->size ? resources->rank + flow : resources->rank + 2 * resources->size - flow) %
           resources->size;
}

static void pick(const struct resources *resources, struct picks *picks, const struct call *call, bool sends, int peer,
                 const char *buffer, uint64_t bytes)
{
    const int type =
        (call->untyped ? TUTTI_UINT8 | MESSAGE_UNTYPED : call->type) | (call_is_p2p(call) ? 0 : MESSAGE_OF_COLLECTIVE);
    picks->all[picks->count] =
        (struct pick){(uint64_t)flow_of(resources, sends, peer) << 32 | (uint32_t)picks->count,
                      {(char *)buffer, bytes, type, !sends, call_poison(call).value == FNUZ_POISON, NO_PARTNER}};
    picks->count++;
    picks->sends += sends;
}

static int by_key(const void *left, const void *right)
{
    const uint64_t a = ((const struct pick *)left)->key, b = ((const struct pick *)right)->key;
    return (a > b) - (a < b);
}

/* ---- A launch ---- */

static uint16_t peer_number(const struct resources *resources, int rank)
{
    const int member = placement_member(resources->placement, rank);
    return member >= 0 ? member : REMOTE | rank;
}

static struct flow flow_from(uint32_t first, uint16_t peer)
{
    return (struct flow){(uint16_t)first, (uint16_t)(first >> 16), .peer = peer};
}

/* Takes the picks of one flow from `*next`, and puts its messages at `flow->first`. Returns where they end. */
static uint32_t list_flow(const struct resources *resources, const struct picks *picks, const struct pick **next,
                          bool sends, struct flow *flow, struct flow_totals *totals)
{
    const uint64_t number = (*next)->key >> 32;
    const bool remote = flow->peer & REMOTE;
    bool wide = false;
    uint32_t end = flow_first(flow);
    for (; *next < picks->all + picks->count && (*next)->key >> 32 == number; ++*next) {
        const uint64_t bytes = (*next)->message.bytes;
        picks->messages[end++] = (*next)->message;
        flow->lanes = greatest(flow->lanes, remote ? remote_lanes(&resources->remote.layout, bytes)
                                                   : layout_message(&resources->context.layout, bytes).lanes);
        (remote ? totals->remote_bytes : totals->local_bytes)[sends] += bytes;
        totals->longest = greatest(totals->longest, bytes);
        totals->packs |= !remote && layout_packs(&resources->context.layout, bytes);
        wide |= remote && remote_is_wide(&resources->remote.layout, bytes);
    }
    flow->wide_index = totals->wide_flows[sends];
    totals->wide_flows[sends] += wide;
    totals->is_remote |= remote;
    return end;
}

/* A send to oneself copies straight into its receive, which needs no flow. Both come first in their directions. */
static uint32_t list_own_receives(const struct resources *resources, const struct picks *picks)
{
    uint32_t count = 0;
    for (struct pick *send = picks->all, *receive = send + picks->sends;
         receive < picks->all + picks->count && receive->key >> 32 == (uint64_t)resources->size; send++, receive++) {
        if (send->message.buffer == receive->message.buffer)
            send->message.bytes = receive->message.poisoned = 0;
        picks->messages[count++] = receive->message;
    }
    return count;
}

/* In the order of struct messages_arguments. */
static void list_flows(const struct resources *resources, const struct picks *picks,
                       struct messages_arguments *arguments, struct flow_totals *totals)
{
    qsort(picks->all, picks->count, sizeof *picks->all, by_key);
    uint32_t listed = list_own_receives(resources, picks), flows[2] = {0, 0};
    const struct pick *next[2] = {picks->all + picks->sends + listed, picks->all};
    const struct pick *ends[2] = {picks->all + picks->count, picks->all + picks->sends};
    struct flow *flow = picks->flows;
    for (bool sends = true; listed < (uint32_t)picks->count; sends = !sends) {
        for (int i = 0; i < MAX_RANKS && next[sends] < ends[sends]; i++, flow++, flows[sends]++) {
            *flow = flow_from(listed, peer_number(resources, peer_of(resources, (int)(next[sends]->key >> 32))));
            listed = list_flow(resources, picks, &next[sends], sends, flow, totals);
        }
    }
    *flow = flow_from(listed, 0);
    arguments->sends = flows[true];
    arguments->receives = flows[false];
    arguments->flow_count = flows[false] + flows[true];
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

/* The wide flows of a direction share a half of the port's staging slots. */
static void size_slots(struct messages_arguments *arguments, const struct flow_totals *totals)
{
    const struct remote_layout *remote = &arguments->remote.layout;
    arguments->longest = greatest(arguments->context.layout.lane_slot, totals->is_remote ? remote->lane_slot : 0);
    for (int sends = 0; sends < 2; sends++) {
        const uint32_t slots = (totals->wide_flows[sends] << remote->lane_shift) * LANE_SLOTS;
        const uint32_t room = slots ? least(remote->half / slots, LONGEST_WIDE_PIECE) : 0;
        arguments->wide_slots[sends] = room > 128 ? room / 128 * 128 : room;
        arguments->longest = greatest(arguments->longest, arguments->wide_slots[sends]);
    }
}

/* Changes the launch to the kernel for small messages, if that can do the work. It records no trace, and knows no
 * network. */
static void try_small_kernel(const struct resources *resources, const struct flow_totals *totals,
                             struct kernel_launch *launch)
{
    const struct messages_arguments *all = &launch->messages;
    const struct domain *domain = &resources->machine->domain;
    const uint32_t own = flow_first(all->flows), flows = all->flow_count;
    if (all->table || all->message_count > MAX_SMALL_MESSAGES || all->message_count > own + flows ||
        !layout_packs(&domain->layout, totals->longest) || resources->remote.words || resources->context.trace.memory)
        return;
    struct small_p2p_arguments small_p2p = {
        .context = resources->context,
        .signature = all->signature,
        .calls = all->calls,
        .sends = all->sends,
        .count = all->message_count,
    };
    for (uint32_t i = 0; i < flows; i++) {
        small_p2p.messages[i] = all->messages[own + i];
        small_p2p.peers[i] = all->flows[i].peer;
        if (small_p2p.messages[i].partner != NO_PARTNER)
            return;
        while (all->flows[i].lanes > 1 << small_p2p.lane_shift)
            small_p2p.lane_shift++;
    }
    if (own) {
        small_p2p.messages[0].partner = flows;
        small_p2p.messages[flows] = all->messages[0];
        small_p2p.peers[flows] = resources->context.rank;
    }
    const int teams = small_p2p.count << small_p2p.lane_shift;
    const struct grid grid = grid_for(domain, teams);
    if (teams > teams_in(grid))
        return;
    launch->kernel = KERNEL_SMALL_P2P;
    launch->grid = grid;
    launch->small_p2p = small_p2p;
}

/* The caller has set the arguments' signature, `calls`, `opens`, `closes` and `table`. */
static void build_launch(const struct resources *resources, const struct picks *picks, struct kernel_launch *launch)
{
    struct messages_arguments *arguments = &launch->messages;
    struct flow_totals totals = {0};
    arguments->context = resources->context;
    arguments->remote = resources->remote;
    list_flows(resources, picks, arguments, &totals);
    size_slots(arguments, &totals);
    arguments->packs = totals.packs;

    const struct domain *domain = &resources->machine->domain;
    const uint32_t flows = arguments->flow_count;
    const struct grid grid = grid_for(domain, deal_lanes(picks, flows, MAX_TEAMS));
    deal_lanes(picks, flows, teams_in(grid));
    launch->kernel = arguments->table                  ? KERNEL_MANY_MESSAGES
                     : resources->context.trace.memory ? KERNEL_TRACED_MESSAGES
                                                       : KERNEL_MESSAGES;
    launch->grid = grid;
    launch->microseconds = price(domain, grid.blocks, &totals);
    try_small_kernel(resources, &totals, launch);
}

/* ---- all_to_all_v. Every rank makes the same launches, and a pair's share is in that of the sum of its ranks. ---- */

/* Stands for any message within that many bytes: none has more lanes. */
static uint64_t bound_of(const struct layout *layout, uint64_t bytes)
{
    const uint64_t lanes = layout->lanes;
    return bytes <= lanes * MESSAGE_GRAIN ? bytes : greatest(bytes, lanes * layout->lane_slot);
}

/* `*place` starts as 0. True if the launch is the last. With counts on the device, its table goes to `entries`. */
static bool build_all_to_all(const struct resources *resources, const struct call *call, uint64_t *place,
                             struct message *entries, struct kernel_launch *launch)
{
    const uint64_t width = tutti_type_size(call->type);
    struct messages_arguments *arguments = &launch->messages;
    struct pick all[MAX_MESSAGES];
    const int pairs = (int)least(resources->size - *place, MAX_RANKS);
    struct picks picks = {all, .messages = entries ? entries : arguments->messages,
                          .flows = entries ? (struct flow *)(entries + 2 * pairs) : arguments->flows};
    for (int i = 0; i < pairs; i++) {
        const int peer = (int)(*place + i + resources->size - resources->rank) % resources->size;
        for (int sends = 0; entries && sends < 2; sends++)
            pick(resources, &picks, call, sends, peer, (const char *)(uintptr_t)(2 * peer + sends),
                 bound_of(&resources->context.layout, sends ? call->send_bytes : call->recv_bytes));
        if (entries)
            continue;
        const uint64_t sent = call->sent.counts[peer] * width, received = call->received.counts[peer] * width;
        const char *from = sent ? call->send + call->sent.offsets[peer] * width : NULL;
        const char *to = received ? call->recv + call->received.offsets[peer] * width : NULL;
        pick(resources, &picks, call, true, peer, from, sent);
        pick(resources, &picks, call, false, peer, to, received);
        if (to && to == from)
            all[picks.count - 1].message.partner = 0;
    }
    arguments->signature = call_compared(call, 0);
    arguments->table = entries ? (struct message *)resources->context.state->table : NULL;
    arguments->calls = 1;
    arguments->opens = *place == 0;
    *place = (*place + pairs) % resources->size;
    arguments->closes = *place == 0;
    build_launch(resources, &picks, launch);
    if (entries)
        arguments->packs = true;
    return *place == 0;
}

/* ---- Tables and bounce buffers. A graph may hold on to one, so they last as long as the communicator. ---- */

/* A list with the largest first. */
struct kept_memory {
    struct kept_memory *next;
    struct scratch scratch;
};

/* A table before it is uploaded, and the launch that reads it. */
struct host_table {
    struct kernel_launch launch;
    size_t count;
    struct message entries[];
};

struct p2p_tables {
    struct kept_memory *memory, *bounces;
    struct host_table *pending; /* of the group that was last prepared, if it does not fit a launch's arguments */
    bool has_moved;             /* that group's launch is built, and only its bounced receives are left */
};

/* The entries that a table of these messages and flows has, and its bytes with their cursors. */
static size_t table_entries(size_t messages, size_t flows)
{
    return messages + divide_up((flows + 1) * sizeof(struct flow), sizeof(struct message));
}

static size_t table_bytes(const struct resources *resources, size_t messages, size_t flows)
{
    const size_t cursors = resources->size > MAX_RANKS ? cursor_place((uint32_t)flows, REMOTE, false) : 0;
    return table_entries(messages, flows) * sizeof(struct message) + cursors * sizeof(struct cursor);
}

/* Makes sure that the list's first has that many bytes. Sizes at least double, so the rest are no larger together. */
static tutti_status reserve(struct resources *resources, struct kept_memory **list, size_t bytes)
{
    const size_t present = *list ? (*list)->scratch.mapping.bytes : 0;
    if (present >= bytes)
        return TUTTI_OK;
    struct kept_memory *memory = malloc(sizeof *memory);
    if (!memory)
        return fail_system("cannot allocate memory for a group of messages");
    const tutti_status status = resources->device->backend->create(
        resources->device, MEMORY_FOR_USER, greatest(bytes, 2 * present), &memory->scratch.mapping);
    if (status != TUTTI_OK) {
        free(memory);
        return status;
    }
    memory->next = *list;
    *list = memory;
    memory->scratch.next = resources->scratch;
    resources->scratch = &memory->scratch;
    return TUTTI_OK;
}

static void release(struct resources *resources, struct kept_memory *list)
{
    for (struct kept_memory *next; list; list = next) {
        next = list->next;
        resources->device->backend->unmap(resources->device, list->scratch.mapping);
        free(list);
    }
}

static tutti_status reserve_table(struct resources *resources, size_t bytes, struct message **table)
{
    struct p2p_tables *tables = resources->tables;
    const tutti_status status = reserve(resources, &tables->memory, bytes > STATE_TABLE_BYTES ? bytes : 0);
    *table =
        (struct message *)(tables->memory ? tables->memory->scratch.mapping.address : resources->context.state->table);
    return status;
}

/* With room for a message to and from every rank: allocating later may wait for a kernel. */
static tutti_status create_tables(struct resources *resources)
{
    const size_t flows = 2 * (size_t)resources->size;
    if (!(resources->tables = calloc(1, sizeof *resources->tables)))
        return fail_system("cannot allocate a table of messages");
    return reserve_table(resources, table_bytes(resources, flows, flows), &(struct message *){NULL});
}

static void free_tables(struct resources *resources)
{
    struct p2p_tables *tables = resources->tables;
    if (!tables)
        return;
    release(resources, tables->memory);
    release(resources, tables->bounces);
    free(tables->pending);
    free(tables);
}

/* ---- Groups ---- */

static void build_picked(const struct resources *resources, const struct picks *picks, struct message *table,
                         struct kernel_launch *launch)
{
    struct messages_arguments *arguments = &launch->messages;
    arguments->signature = signature_make(TUTTI_SEND, 0, 0, 0, 0, 0); /* only a trace reads it */
    arguments->calls = arguments->opens = arguments->closes = 0;
    arguments->table = table;
    build_launch(resources, picks, launch);
}

static void build_group(const struct resources *resources, const struct task *tasks, int count, struct picks picks,
                        struct message *table, struct kernel_launch *launch)
{
    for (const struct task *task = tasks; task < tasks + count; task++) {
        const struct call *call = &task->call;
        const bool sends = call->collective == TUTTI_SEND;
        pick(resources, &picks, call, sends, call->root,
             sends           ? call->send
             : task->bounces ? task->bounce
                             : call->recv,
             call->bytes);
    }
    build_picked(resources, &picks, table, launch);
}

static int count_unbounced(const struct task *tasks, int count)
{
    int first = 0;
    while (first < count && !tasks[first].bounces)
        first++;
    return first;
}

static bool lands_on_any(const struct picks *picks, const struct call *call)
{
    for (const struct pick *receive = picks->all + 1; receive < picks->all + picks->count; receive += 2)
        if (bytes_overlap(receive->message.buffer, receive->message.bytes, call->recv, call->bytes))
            return true;
    return false;
}

/* Copies bounced receives to their places, as sends to this rank, up to one that must come after another of them. */
static int build_copies(const struct resources *resources, const struct task *tasks, int count, struct picks picks,
                        struct kernel_launch *launch)
{
    int done = 0;
    while (done < count && picks.sends < MAX_RANKS && !lands_on_any(&picks, &tasks[done].call)) {
        const struct task *task = &tasks[done++];
        pick(resources, &picks, &task->call, true, resources->rank, task->bounce, task->call.bytes);
        pick(resources, &picks, &task->call, false, resources->rank, task->call.recv, task->call.bytes);
        done += count_unbounced(tasks + done, count - done);
    }
    build_picked(resources, &picks, NULL, launch);
    return done;
}

static tutti_status build_table(struct resources *resources, const struct task *tasks, int count)
{
    const size_t most_flows = least(count, 2 * (uint64_t)resources->size), entries = table_entries(count, most_flows);
    struct host_table *host = resources->tables->pending = calloc(1, sizeof *host + entries * sizeof *host->entries);
    struct pick *all = calloc(count, sizeof *all);
    struct message *table = NULL;
    tutti_status status = host && all ? reserve_table(resources, table_bytes(resources, count, most_flows), &table)
                                      : fail_system("cannot allocate a table of %d messages", count);
    if (status == TUTTI_OK && host) {
        build_group(resources, tasks, count,
                    (struct picks){all, .messages = host->entries, .flows = (struct flow *)(host->entries + count)},
                    table, &host->launch);
        host->launch.messages.cursors = (struct cursor *)(table + entries);
        host->count = entries;
    }
    free(all);
    return status;
}

static tutti_status prepare(struct resources *resources, struct task *tasks, int count)
{
    if (!call_is_p2p(&tasks->call))
        return TUTTI_OK;
    struct p2p_tables *tables = resources->tables;
    free(tables->pending);
    tables->pending = NULL;
    tables->has_moved = false;
    uint64_t bounced = 0;
    tutti_status status = bounce_find(tasks, count, resources->rank, &bounced);
    if (status != TUTTI_OK || (status = reserve(resources, &tables->bounces, bounced)) != TUTTI_OK)
        return status;
    if (bounced)
        bounce_place(tasks, count, tables->bounces->scratch.mapping.address);
    int sends = 0;
    for (int i = 0; i < count; i++)
        sends += tasks[i].call.collective == TUTTI_SEND;
    return greatest(sends, count - sends) > MAX_RANKS ? build_table(resources, tasks, count) : TUTTI_OK;
}

/* The next part of the table of `reader`, which has `count` entries. */
static void build_upload(const struct messages_arguments *reader, const struct message *entries, size_t count,
                         uint64_t *uploaded, struct kernel_launch *launch)
{
    struct upload_arguments *upload = &launch->upload;
    upload->context = reader->context;
    upload->to = reader->table + *uploaded;
    upload->count = up_to(count, *uploaded, UPLOAD_ENTRIES);
    upload->messages = up_to(reader->message_count, *uploaded, UPLOAD_ENTRIES);
    upload->shares = (struct device_shares){0};
    memcpy(upload->entries, entries + *uploaded, upload->count * sizeof *upload->entries);
    *uploaded += upload->count;
    launch->kernel = KERNEL_UPLOAD;
    launch->grid = (struct grid){1, TEAM_THREADS};
    launch->microseconds = 0;
}

/* Each launch follows one that makes its table from the counts. `progress` is twice its place, plus 1 after that. */
static bool build_from_device_counts(const struct resources *resources, struct task *task, struct kernel_launch *launch)
{
    static_assert(MAX_MESSAGES * sizeof(struct message) + (MAX_FLOWS + 1) * sizeof(struct flow) <=
                      sizeof launch->upload.entries,
                  "one upload must do");
    const struct call *call = &task->call;
    struct message entries[UPLOAD_ENTRIES] = {{0}};
    uint64_t place = task->progress / 2;
    const bool is_last = build_all_to_all(resources, call, &place, entries, launch);
    if (task->progress++ % 2) {
        task->progress = 2 * place;
        return is_last;
    }
    const struct messages_arguments reader = launch->messages;
    build_upload(&reader, entries, table_entries(reader.message_count, reader.flow_count), &(uint64_t){0}, launch);
    launch->upload.shares =
        (struct device_shares){{call->device_counts[0], call->device_counts[1]},
                               {call->recv, (char *)call->send},
                               {call->recv_bytes / call->row_bytes, call->send_bytes / call->row_bytes},
                               call->row_bytes,
                               reader.signature,
                               call_poison(call),
                               resources->size};
    return false;
}

static int build(struct resources *resources, struct task *tasks, int count, struct kernel_launch *launch)
{
    if (tasks->call.row_bytes)
        return build_from_device_counts(resources, tasks, launch);
    if (!call_is_p2p(&tasks->call))
        return build_all_to_all(resources, &tasks->call, &tasks->progress, NULL, launch);
    struct pick all[MAX_MESSAGES];
    const struct picks picks = {all, .messages = launch->messages.messages, .flows = launch->messages.flows};
    if (resources->tables->has_moved)
        return build_copies(resources, tasks, count, picks, launch);
    const struct host_table *host = resources->tables->pending;
    if (host && tasks->progress < host->count) {
        build_upload(&host->launch.messages, host->entries, host->count, &tasks->progress, launch);
        return 0;
    }
    if (host)
        *launch = host->launch;
    else
        build_group(resources, tasks, count, picks, NULL, launch);
    resources->tables->has_moved = true;
    return count_unbounced(tasks, count);
}

const struct algorithm p2p_algorithm = {.supports = supports,
                                        .estimate = estimate,
                                        .build = build,
                                        .prepare = prepare,
                                        .open = create_tables,
                                        .close = free_tables};
