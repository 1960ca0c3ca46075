/* Puts over InfiniBand and RoCE. A piece is an RDMA write, followed on its queue pair by a send of its notice.
 *
 * The receiver stores the signal, once it has the notices of all earlier pieces. A signal that the sender wrote would
 * be quicker, but nothing orders writes across adapters, and under adaptive routing not even on one pair. Only the
 * completion of a receive shows that what came before it is in place.
 *
 * For a GPU that needs a flush, the receiver then writes a word of that GPU's memory and reads it back, through the
 * same adapter, over a pair that is connected to itself. The word is strictly ordered, so its write passes none of the
 * piece's relaxed ones. A read of the piece alone does not do that on AMD's GPUs. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "base/settings.h"
#include "net/atlas.h"
#include "net/ports.h"

/* Pieces under way on a pair. */
enum { DEPTH = 64 };

/* As it crosses the wire: first from the sender, whose count of pairs the receiver follows. Pair i is on port i modulo
 * the number of ports, at either end. */
struct greeting {
    uint32_t pairs, ports;
    struct pair_address addresses[MAX_LANES];
};

/* Its requests complete in the order of their posting. They carry its index among the link's pairs. */
struct pair {
    struct ibv_qp *verbs;
    int port;
    uint32_t inline_bytes;
    uint64_t posted, reaped;
    struct piece *pieces[DEPTH];  /* of sends and flushes */
    struct notice notices[DEPTH]; /* of sends and receives; a flush writes from and reads into the first */
};

struct circuit {
    struct region desk; /* the memory of the pairs */
    struct pair *pairs; /* `count` to the peer; at the receiver, then one for each port's flushes */
    int count, remote_ports;
    struct ibv_cq *queues[MAX_ADAPTERS];
    struct atlas atlas;
    uint16_t sequence; /* of the next notice */
    bool ready;
};

static const struct ports *ports_of(const struct link *link)
{
    return link->net->state;
}

static int count_all_pairs(const struct link *link)
{
    const struct circuit *circuit = link->state;
    return circuit->count + (link->outgoing ? 0 : ports_of(link)->count);
}

static struct ibv_sge span(const struct pair *pair, const struct region *region, const void *data, size_t bytes)
{
    return (struct ibv_sge){(uintptr_t)data, (uint32_t)bytes, ((const struct ibv_mr *)region->pins[pair->port])->lkey};
}

static bool has_room(const struct pair *pair)
{
    return pair->posted - pair->reaped < DEPTH;
}

/* Posts a chain of requests, of which the last completes the piece. */
static bool post(struct link *link, struct pair *pair, struct piece *piece, struct ibv_send_wr *request)
{
    struct ibv_send_wr *refused;
    for (struct ibv_send_wr *each = request; each; each = each->next) {
        each->wr_id = pair - ((struct circuit *)link->state)->pairs;
        each->num_sge = 1;
        each->send_flags |= each->next ? 0 : IBV_SEND_SIGNALED;
    }
    const int error = ibv_post_send(pair->verbs, request, &refused);
    pair->pieces[pair->posted++ % DEPTH] = piece;
    return !error || link_fail(link, "cannot post a request: %s", strerror(error));
}

static bool await_notice(struct link *link, struct circuit *circuit, struct pair *pair)
{
    struct ibv_sge room = span(pair, &circuit->desk, &pair->notices[pair->posted++ % DEPTH], sizeof(struct notice));
    struct ibv_recv_wr request = {.wr_id = pair - circuit->pairs, .sg_list = &room, .num_sge = 1}, *refused;
    const int error = ibv_post_recv(pair->verbs, &request, &refused);
    return !error || link_fail(link, "cannot post a receive: %s", strerror(error));
}

/* ---- Connecting ---- */

static bool make_pair(struct link *link, struct circuit *circuit, struct pair *pair, int index, enum pair_role role,
                      struct pair_address *address)
{
    const struct ports *ports = ports_of(link);
    const struct port *port = &ports->at[index];
    struct ibv_cq **queue = &circuit->queues[index];
    pair->port = index;
    /* After a fault, requests that asked for no completion get one too. */
    const int pairs = (int)divide_up(count_all_pairs(link), ports->count);
    if (!*queue)
        *queue = ibv.create_cq(port->context, 2 * DEPTH * pairs, NULL, port->channel, 0);
    if (!*queue || !(pair->verbs = pair_create(ports, port, *queue, role, DEPTH, &pair->inline_bytes)))
        return link_fail(link, "cannot make a queue pair on %s (see ulimit -l and NCCL_IB_PKEY): %m", port->name);
    *address = port->address;
    address->number = pair->verbs->qp_num;
    return true;
}

static bool join_pair(struct link *link, const struct pair *pair, const struct pair_address *remote)
{
    const struct port *port = &ports_of(link)->at[pair->port];
    if (port->address.ethernet != remote->ethernet)
        return link_fail(link, "one of them is on InfiniBand and the other on RoCE; NCCL_IB_HCA picks the ports");
    const int error = pair_connect(ports_of(link), port, pair->verbs, remote);
    return !error ||
           link_fail(link, "%s finds no path to its port with GID %d (see NCCL_IB_HCA and NCCL_IB_GID_INDEX): %s",
                     port->name, port->gid_index, strerror(error));
}

static bool make_pairs(struct link *link, struct circuit *circuit, int count, struct greeting *own)
{
    const struct ports *ports = ports_of(link);
    circuit->count = count;
    circuit->desk.bytes = round_up(count_all_pairs(link) * sizeof *circuit->pairs, 4096);
    if (!(circuit->pairs = aligned_alloc(4096, circuit->desk.bytes)))
        return link_fail_system(link, "cannot set up the link", ENOMEM);
    circuit->desk.address = memset(circuit->pairs, 0, circuit->desk.bytes);
    if (!ports_pin(link->net, ports, &circuit->desk))
        return link_fail(link, "cannot register memory (see ulimit -l): %m");
    *own = (struct greeting){.pairs = count, .ports = ports->count};
    for (int i = 0; i < count && !link->over; i++) {
        struct pair *pair = &circuit->pairs[i];
        make_pair(link, circuit, pair, i % ports->count, link->outgoing ? PAIR_SENDS : PAIR_RECEIVES,
                  &own->addresses[i]);
        while (!link->outgoing && !link->over && pair->posted < DEPTH)
            await_notice(link, circuit, pair);
    }
    return !link->over;
}

static bool join_pairs(struct link *link, struct circuit *circuit, const struct greeting *remote)
{
    for (int i = 0; i < circuit->count; i++)
        if (!join_pair(link, &circuit->pairs[i], &remote->addresses[i]))
            return false;
    circuit->remote_ports = (int)remote->ports;
    return circuit->ready = true;
}

static bool connect_pairs(struct link *link, struct circuit *circuit)
{
    struct greeting own, remote = {0};
    if (link->outgoing && !circuit->count)
        return make_pairs(link, circuit, link->net->lanes, &own) && link_say(link, &own, sizeof own);
    if (!link_hear(link, &remote, sizeof remote)) {
        if (link->hung_up)
            link_end(link, false);
        link_is_overdue(link);
        return false;
    }
    if (!remote.pairs || remote.pairs > MAX_LANES || !remote.ports || remote.ports > MAX_ADAPTERS ||
        (link->outgoing && (int)remote.pairs != circuit->count))
        return link_fail(link, "it sent a garbled message");
    if (link->outgoing)
        return join_pairs(link, circuit, &remote);
    return make_pairs(link, circuit, (int)remote.pairs, &own) && join_pairs(link, circuit, &remote) &&
           link_say(link, &own, sizeof own);
}

/* ---- Sending ---- */

static unsigned inline_flag(const struct pair *pair, size_t bytes)
{
    return bytes <= pair->inline_bytes ? IBV_SEND_INLINE : 0;
}

static bool send_piece(struct link *link, struct circuit *circuit)
{
    struct piece *piece = link->unsent;
    const int index = piece->notice.lane ? piece->notice.lane - 1 : 0;
    struct pair *pair = &circuit->pairs[index];
    const struct atlas_entry *to;
    if (!has_room(pair) || !atlas_locate(link, &circuit->atlas, piece, &to))
        return false;
    link->unsent = piece->next;
    struct notice *notice = &pair->notices[pair->posted % DEPTH];
    *notice = piece->notice;
    notice->sequence = circuit->sequence++;
    struct ibv_sge words = span(pair, &circuit->desk, notice, sizeof *notice);
    struct ibv_send_wr send = {
        .sg_list = &words, .opcode = IBV_WR_SEND, .send_flags = inline_flag(pair, sizeof *notice)};
    if (!to)
        return post(link, pair, piece, &send);
    struct ibv_sge data = span(pair, piece->region, piece->data, notice->bytes);
    struct ibv_send_wr write = {
        .next = &send,
        .sg_list = &data,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = piece->region->on_device ? 0 : inline_flag(pair, notice->bytes),
        .wr.rdma = {to->extent.address + notice->to.offset, to->keys[index % circuit->remote_ports]},
    };
    return post(link, pair, piece, &write);
}

/* ---- Receiving ---- */

static bool flush(struct link *link, struct circuit *circuit, int port, struct piece *piece)
{
    struct pair *pair = &circuit->pairs[circuit->count + port];
    struct pair_address own = {0};
    if (!pair->verbs && !(make_pair(link, circuit, pair, port, PAIR_FLUSHES, &own) && join_pair(link, pair, &own)))
        return false;
    const struct region *target = &ports_of(link)->flush_target;
    struct ibv_sge word = span(pair, &circuit->desk, pair->notices, sizeof(uint32_t));
    struct ibv_send_wr read = {
        .sg_list = &word, .opcode = IBV_WR_RDMA_READ, .wr.rdma = {(uintptr_t)target->address, target->keys[port]}};
    struct ibv_send_wr write = read;
    write.next = &read;
    write.opcode = IBV_WR_RDMA_WRITE;
    return post(link, pair, piece, &write);
}

/* A pair's notices are in order, so the next of the link is the oldest of some pair, or has yet to come. */
static bool take_notice(struct link *link, struct circuit *circuit)
{
    for (struct pair *pair = circuit->pairs; pair < circuit->pairs + circuit->count; pair++) {
        const struct notice *notice = &pair->notices[pair->posted % DEPTH];
        if (!has_room(pair) || notice->sequence != circuit->sequence ||
            !has_room(&circuit->pairs[circuit->count + pair->port]))
            continue;
        struct piece *piece = link_expect(link, notice);
        if (!piece || !await_notice(link, circuit, pair))
            return false;
        circuit->sequence++;
        if (piece->region && piece->region->on_device && link->net->flushes)
            return flush(link, circuit, pair->port, piece);
        piece_finish(piece);
        return true;
    }
    return false;
}

/* ---- Completions ---- */

static const char *advice(enum ibv_wc_status status)
{
    if (status == IBV_WC_RETRY_EXC_ERR)
        return "; the rank is gone or the fabric does not reach it (see NCCL_IB_HCA, NCCL_IB_GID_INDEX and "
               "NCCL_IB_TIMEOUT)";
    return status == IBV_WC_REM_ACCESS_ERR ? "; the region is no longer registered there" : "";
}

static bool reap(struct link *link, struct circuit *circuit, int port)
{
    struct ibv_wc done[16];
    const char *name = ports_of(link)->at[port].name;
    const int count = ibv_poll_cq(circuit->queues[port], sizeof done / sizeof *done, done);
    if (count < 0)
        return link_fail(link, "cannot poll %s", name);
    for (int i = 0; i < count && !link->over; i++) {
        struct pair *pair = &circuit->pairs[done[i].wr_id];
        if (done[i].status != IBV_WC_SUCCESS)
            link_fail(link, "%s reports \"%s\" (vendor's code %u)%s", name, ibv.wc_status_str(done[i].status),
                      done[i].vendor_err, advice(done[i].status));
        else if (done[i].opcode != IBV_WC_RECV)
            piece_finish(pair->pieces[pair->reaped++ % DEPTH]);
        else if (done[i].byte_len == sizeof(struct notice))
            pair->reaped++;
        else
            link_fail(link, "it sent a garbled message");
    }
    return count > 0;
}

static bool awaits_completions(const struct link *link, int port)
{
    const struct circuit *circuit = link->state;
    return circuit->ready && !link->over && port < MAX_ADAPTERS && circuit->queues[port] &&
           (!link->outgoing || link->first != link->unsent);
}

/* ---- A link ---- */

static bool advance(struct link *link)
{
    struct circuit *circuit = link->state;
    if (!circuit->ready)
        return connect_pairs(link, circuit);
    bool moved = !link->outgoing && atlas_answer(link);
    for (int port = 0; awaits_completions(link, port); port++)
        moved |= reap(link, circuit, port);
    while (!link->over &&
           (link->outgoing ? link->unsent && !link->hung_up && send_piece(link, circuit) : take_notice(link, circuit)))
        moved = true;
    moved |= link_settle(link);
    if (link_fades(link, moved) || (link->outgoing && link->hung_up && link->first == link->unsent))
        link_end(link, false);
    return moved;
}

static void stop(struct link *link)
{
    struct circuit *circuit = link->state;
    for (int i = 0; circuit->pairs && i < count_all_pairs(link); i++)
        if (circuit->pairs[i].verbs)
            ibv.destroy_qp(circuit->pairs[i].verbs);
    for (int port = 0; port < MAX_ADAPTERS && circuit->queues[port]; port++)
        ibv.destroy_cq(circuit->queues[port]);
    ports_unpin(&circuit->desk);
    free(circuit->pairs);
}

/* A completion that came before its queue was armed rings no bell, so each link advances once more. */
static uint64_t rest(struct net *net)
{
    const struct ports *ports = net->state;
    struct ibv_cq *queue;
    void *cookie;
    for (int port = 0; port < ports->count; port++)
        while (ibv.get_cq_event(ports->at[port].channel, &queue, &cookie) == 0)
            ibv.ack_cq_events(queue, 1);
    uint64_t time = UINT64_MAX;
    for (struct link *link = net->links; link; link = link->next) {
        struct circuit *circuit = link->state;
        for (int port = 0; awaits_completions(link, port); port++)
            ibv_req_notify_cq(circuit->queues[port], 0);
        if ((awaits_completions(link, 0) && advance(link)) || link->over)
            return 0;
        if (!circuit->ready || link->hung_up)
            time = 20 * MILLISECOND;
    }
    return time;
}

/* ---- The endpoint ---- */

static tutti_status pin(struct net *net, struct region *region)
{
    if (ports_pin(net, net->state, region))
        return TUTTI_OK;
    return fail_system("%s cannot register %zu bytes of %s", net->traits.name, region->bytes,
                       region->on_device ? "the GPU's memory" : "host memory (see ulimit -l)");
}

static void unpin(struct net *net, struct region *region)
{
    (void)net;
    ports_unpin(region);
}

static void drop_flush_target(struct net *net, struct region *target)
{
    struct device *device = net->options.device;
    ports_unpin(target);
    if (target->address)
        device->backend->unmap(device, (struct mapping){target->address, target->bytes});
    *target = (struct region){0};
}

/* Whether there is a dma-buf or a peer-memory module that these adapters take shows only by trying. */
static bool reaches_gpu(struct net *net, struct ports *ports)
{
    struct device *device = net->options.device;
    struct mapping memory;
    if (device->backend->create(device, MEMORY_FOR_HEAP, 64 * KIB, &memory) != TUTTI_OK)
        return false;
    ports->flush_target =
        (struct region){.address = memory.address, .bytes = memory.bytes, .on_device = true, .strictly_ordered = true};
    const bool reaches = ports_pin(net, ports, &ports->flush_target);
    if (!reaches)
        log_info(LOG_INIT | LOG_NET, "NET/IB: no GPUDirect, by dma-buf or by a module such as nvidia_peermem: %m");
    if (!reaches || !net->flushes)
        drop_flush_target(net, &ports->flush_target);
    return reaches;
}

static void close_verbs(struct net *net)
{
    struct ports *ports = net->state;
    drop_flush_target(net, &ports->flush_target);
    ports_close(ports);
    free(ports);
}

static tutti_status open_verbs(struct net *net, const char *wanted, char absence[ABSENCE_BYTES])
{
    const bool disabled = setting_integer(SETTING_IB_DISABLE);
    if (disabled || (wanted && strcasecmp(wanted, "IB") != 0)) {
        snprintf(absence, ABSENCE_BYTES, disabled ? "NCCL_IB_DISABLE=1 leaves verbs out" : "verbs goes by the name IB");
        return TUTTI_ERROR_UNSUPPORTED;
    }
    struct ports *ports = net->state = calloc(1, sizeof *ports);
    if (!ports)
        return fail_system("cannot set up the network");
    snprintf(net->network, sizeof net->network, "IB");
    const tutti_status status = ports_open(net, ports, absence);
    if (status != TUTTI_OK) {
        close_verbs(net);
        return status;
    }
    net->traits.kind = NET_VERBS;
    net->traits.gpu_direct = net->traits.gpu_direct && reaches_gpu(net, ports);
    net->lanes =
        (int)least(ports->count * setting_integer(SETTING_IB_QUEUE_PAIRS), MAX_LANES / ports->count * ports->count);
    net->lane_from = 128 * KIB;
    net->least_piece = 64 * KIB;
    net->most_piece = 1024 * MIB;
    for (int i = 0; i < ports->count; i++)
        net->most_piece = least(net->most_piece, ports->at[i].max_bytes);
    return TUTTI_OK;
}

const struct transport verbs_transport = {
    .open = open_verbs,
    .close = close_verbs,
    .pin = pin,
    .unpin = unpin,
    .link_bytes = sizeof(struct circuit),
    .advance = advance,
    .stop = stop,
    .rest = rest,
};
