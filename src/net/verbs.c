/* Puts over InfiniBand and RoCE. A piece is an RDMA write, and its signal is one more, so the receiver's thread has no
 * part.
 *
 * Signals go over a link's first queue pair, behind the data that went the same way. Data on another pair is followed
 * by a read of its last byte, and signals wait for that: an acknowledgement only says that the far adapter has the
 * data, but a read cannot pass it on the way to memory. The same read is the flush for a GPU that needs one.
 *
 * The receiver must copy what comes for a staged region, so such a piece is followed by a notice. From then on the
 * link's signals travel in notices too, to stay in order. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "base/settings.h"
#include "net/atlas.h"
#include "net/ports.h"

enum { DEPTH = 64 };

/* As it crosses the wire: first from the sender, whose count of pairs the receiver follows. Pair i is on port i modulo
 * the number of ports, at either end. */
struct greeting {
    uint32_t pairs, ports;
    struct pair_address addresses[MAX_LANES];
};

/* Its requests complete in the order of their posting. */
struct pair {
    struct ibv_qp *verbs;
    uint32_t inline_bytes;
    uint64_t posted, reaped;
    struct piece *pieces[DEPTH];
};

/* What the adapters read and write besides regions. */
struct desk {
    struct notice notices[DEPTH]; /* one for each request of the first pair */
    uint64_t sink;                /* of reads */
};

struct circuit {
    struct pair *pairs;
    int count, far_ports;
    struct ibv_cq *queues[MAX_ADAPTERS];
    struct region desk;
    struct atlas atlas;
    struct piece *untold; /* the first of those that are written whose signal or notice is not yet posted */
    bool ready, by_notice;
};

static const struct ports *ports_of(const struct link *link)
{
    return link->net->state;
}

static struct notice *notice_at(const struct circuit *circuit, uint64_t number)
{
    return &((struct desk *)circuit->desk.address)->notices[number % DEPTH];
}

static struct ibv_sge span(const struct link *link, int pair, const struct region *region, const void *data,
                           size_t bytes)
{
    const struct ibv_mr *pin = region->pins[pair % ports_of(link)->count];
    return (struct ibv_sge){(uintptr_t)data, (uint32_t)bytes, pin->lkey};
}

/* ---- Connecting ---- */

static bool await_notice(struct link *link, struct circuit *circuit)
{
    struct ibv_sge room =
        span(link, 0, &circuit->desk, notice_at(circuit, circuit->pairs->posted++), sizeof(struct notice));
    struct ibv_recv_wr request = {.sg_list = &room, .num_sge = 1}, *refused;
    const int error = ibv_post_recv(circuit->pairs->verbs, &request, &refused);
    return !error || link_fail(link, "cannot post a receive: %s", strerror(error));
}

static bool make_pairs(struct link *link, struct circuit *circuit, int count, struct greeting *own)
{
    const struct ports *ports = ports_of(link);
    circuit->desk.bytes = round_up(sizeof(struct desk), 4096);
    circuit->desk.address = aligned_alloc(4096, circuit->desk.bytes);
    circuit->pairs = calloc(count, sizeof *circuit->pairs);
    if (!circuit->desk.address || !circuit->pairs || !ports_pin(link->net, ports, &circuit->desk))
        return link_fail(link, "cannot register memory (see ulimit -l): %m");
    *own = (struct greeting){.pairs = count, .ports = ports->count};
    for (int i = 0; i < count; i++) {
        const struct port *port = &ports->at[i % ports->count];
        struct ibv_cq **queue = &circuit->queues[i % ports->count];
        struct pair *pair = &circuit->pairs[i];
        if (!*queue)
            *queue = ibv.create_cq(port->context, DEPTH * (int)divide_up(count, ports->count), NULL, port->channel, 0);
        if (!*queue || !(pair->verbs = pair_create(ports, port, *queue, link->outgoing ? DEPTH : 1,
                                                   link->outgoing || i ? 1 : DEPTH, &pair->inline_bytes)))
            return link_fail(link, "cannot make a queue pair on %s (see ulimit -l and NCCL_IB_PKEY): %m", port->name);
        circuit->count++;
        own->addresses[i] = port->address;
        own->addresses[i].number = pair->verbs->qp_num;
    }
    while (!link->outgoing && circuit->pairs->posted < DEPTH)
        if (!await_notice(link, circuit))
            return false;
    return true;
}

static bool join_pairs(struct link *link, struct circuit *circuit, const struct greeting *far)
{
    const struct ports *ports = ports_of(link);
    for (int i = 0; i < circuit->count; i++) {
        const struct port *port = &ports->at[i % ports->count];
        if (port->address.ethernet != far->addresses[i].ethernet)
            return link_fail(link, "one of them is on InfiniBand and the other on RoCE; NCCL_IB_HCA picks the ports");
        const int error = pair_connect(ports, port, circuit->pairs[i].verbs, &far->addresses[i]);
        if (error)
            return link_fail(link,
                             "%s finds no path to its port with GID %d (see NCCL_IB_HCA and NCCL_IB_GID_INDEX): %s",
                             port->name, port->gid_index, strerror(error));
    }
    circuit->far_ports = (int)far->ports;
    return circuit->ready = true;
}

static bool connect_pairs(struct link *link, struct circuit *circuit)
{
    struct greeting own, far;
    if (link->outgoing && !circuit->count)
        return make_pairs(link, circuit, link->net->lanes, &own) && link_say(link, &own, sizeof own);
    if (!link_hear(link, &far, sizeof far)) {
        if (link->hung_up)
            link_end(link, false);
        link_is_overdue(link);
        return false;
    }
    if (!far.pairs || far.pairs > MAX_LANES || !far.ports || far.ports > MAX_ADAPTERS ||
        (link->outgoing && (int)far.pairs != circuit->count))
        return link_fail(link, "it sent a garbled message");
    if (link->outgoing)
        return join_pairs(link, circuit, &far);
    return make_pairs(link, circuit, (int)far.pairs, &own) && join_pairs(link, circuit, &far) &&
           link_say(link, &own, sizeof own);
}

/* ---- Sending ---- */

static bool has_room(const struct pair *pair, int requests)
{
    return pair->posted - pair->reaped + requests <= DEPTH;
}

struct target {
    uint64_t address;
    uint32_t key;
};

static bool post(struct link *link, int index, struct piece *piece, enum ibv_wr_opcode opcode, struct ibv_sge own,
                 struct target target, bool inlines)
{
    struct pair *pair = &((struct circuit *)link->state)->pairs[index];
    struct ibv_send_wr *refused,
        request = {
            .wr_id = index,
            .sg_list = &own,
            .num_sge = 1,
            .opcode = opcode,
            .send_flags = IBV_SEND_SIGNALED | (inlines && own.length <= pair->inline_bytes ? IBV_SEND_INLINE : 0),
            .wr.rdma = {target.address, target.key},
        };
    const int error = ibv_post_send(pair->verbs, &request, &refused);
    if (error)
        return link_fail(link, "cannot post a request: %s", strerror(error));
    pair->pieces[pair->posted++ % DEPTH] = piece;
    piece->awaited++;
    return true;
}

static bool write_piece(struct link *link, struct circuit *circuit)
{
    struct piece *piece = link->unsent;
    const struct notice *notice = &piece->notice;
    const int index = notice->lane ? notice->lane - 1 : 0;
    const struct atlas_entry *to, *signal;
    if (!has_room(&circuit->pairs[index], 2) || !atlas_locate(link, &circuit->atlas, piece, &to, &signal))
        return false;
    piece->awaited = 1; /* its telling */
    piece->is_read_back = to && (index || to->needs_flush);
    piece->needs_notice = to && to->staged;
    piece->signal_address = signal ? signal->extent.address + notice->signal.offset : 0;
    piece->signal_key = signal ? signal->keys[0] : 0;
    link->unsent = piece->next;
    if (!circuit->untold)
        circuit->untold = piece;
    if (!to)
        return true;
    const struct target start = {to->extent.address + notice->to.offset, to->keys[index % circuit->far_ports]};
    const struct ibv_sge sink = span(link, index, &circuit->desk, &((struct desk *)circuit->desk.address)->sink, 1);
    return post(link, index, piece, IBV_WR_RDMA_WRITE, span(link, index, piece->region, piece->data, notice->bytes),
                start, !piece->region->on_device) &&
           (!piece->is_read_back || post(link, index, piece, IBV_WR_RDMA_READ, sink,
                                         (struct target){start.address + notice->bytes - 1, start.key}, false));
}

static bool tell_of_piece(struct link *link, struct circuit *circuit)
{
    struct piece *piece = circuit->untold;
    if (!piece || (piece->is_read_back && piece->awaited > 1) || !has_room(circuit->pairs, 1))
        return false;
    circuit->by_notice |= piece->needs_notice;
    if (piece->needs_notice || piece->notice.signals) {
        struct notice *notice = notice_at(circuit, circuit->pairs->posted);
        *notice = piece->notice;
        if (!(circuit->by_notice ? post(link, 0, piece, IBV_WR_SEND,
                                        span(link, 0, &circuit->desk, notice, sizeof *notice), (struct target){0}, true)
                                 : post(link, 0, piece, IBV_WR_RDMA_WRITE,
                                        span(link, 0, &circuit->desk, &notice->value, sizeof notice->value),
                                        (struct target){piece->signal_address, piece->signal_key}, true)))
            return false;
    }
    circuit->untold = piece->next == link->unsent ? NULL : piece->next;
    piece_note_part(piece);
    return true;
}

static bool send_some(struct link *link, struct circuit *circuit)
{
    bool moved = false;
    while (!link->over &&
           (tell_of_piece(link, circuit) || (link->unsent && !link->hung_up && write_piece(link, circuit))))
        moved = true;
    return moved;
}

/* ---- Completions ---- */

static const char *advice(enum ibv_wc_status status)
{
    if (status == IBV_WC_RETRY_EXC_ERR)
        return "; the rank is gone or the fabric does not reach it (see NCCL_IB_HCA, NCCL_IB_GID_INDEX and "
               "NCCL_IB_TIMEOUT)";
    return status == IBV_WC_REM_ACCESS_ERR ? "; the region is no longer registered there" : "";
}

static void take_notice(struct link *link, struct circuit *circuit, uint32_t bytes)
{
    const struct notice *notice = notice_at(circuit, circuit->pairs->reaped++);
    struct piece *piece =
        bytes == sizeof *notice || link_fail(link, "it sent a garbled message") ? link_expect(link, notice) : NULL;
    if (piece) {
        piece_finish(piece);
        await_notice(link, circuit);
    }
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
        else if (link->outgoing)
            piece_note_part(pair->pieces[pair->reaped++ % DEPTH]);
        else
            take_notice(link, circuit, done[i].byte_len);
    }
    return count > 0;
}

static bool awaits_completions(const struct link *link, int port)
{
    const struct circuit *circuit = link->state;
    return circuit->ready && !link->over && port < MAX_ADAPTERS && circuit->queues[port] &&
           (link->outgoing ? link->first != link->unsent : port == 0);
}

/* ---- A link ---- */

static bool advance(struct link *link)
{
    struct circuit *circuit = link->state;
    if (!circuit->ready)
        return connect_pairs(link, circuit);
    bool moved = false;
    for (int port = 0; awaits_completions(link, port); port++)
        moved |= reap(link, circuit, port);
    moved |= link->outgoing ? send_some(link, circuit) : atlas_answer(link);
    moved |= link_settle(link);
    if (link_fades(link, moved) || (link->outgoing && link->hung_up && link->first == link->unsent))
        link_end(link, false);
    return moved;
}

static void stop(struct link *link)
{
    struct circuit *circuit = link->state;
    for (int i = 0; i < circuit->count; i++)
        ibv.destroy_qp(circuit->pairs[i].verbs);
    for (int port = 0; port < MAX_ADAPTERS && circuit->queues[port]; port++)
        ibv.destroy_cq(circuit->queues[port]);
    ports_unpin(&circuit->desk);
    free(circuit->desk.address);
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

/* Whether there is a dma-buf or a peer-memory module that these adapters take shows only by trying. */
static bool reaches_gpu(struct net *net)
{
    struct device *device = net->options.device;
    struct mapping trial;
    if (device->backend->create(device, MEMORY_FOR_HEAP, 64 * KIB, &trial) != TUTTI_OK)
        return false;
    struct region region = {.address = trial.address, .bytes = trial.bytes, .on_device = true};
    const bool reaches = ports_pin(net, net->state, &region);
    if (!reaches)
        log_info(LOG_INIT | LOG_NET, "NET/IB: no GPUDirect, by dma-buf or by a module such as nvidia_peermem: %m");
    ports_unpin(&region);
    device->backend->unmap(device, trial);
    return reaches;
}

static void close_verbs(struct net *net)
{
    ports_close(net->state);
    free(net->state);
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
    net->traits.gpu_direct = net->traits.gpu_direct && reaches_gpu(net);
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
