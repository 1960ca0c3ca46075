/* Puts over InfiniBand and RoCE. A piece is an RDMA write, followed on its queue pair by a send of its header.
 *
 * The receiver stores the signal, once it has the headers of all earlier pieces. A signal that the sender wrote would
 * be quicker, but nothing orders writes across adapters, and under adaptive routing not even on one queue pair. Only
 * the completion of a receive shows that what came before it is in place.
 *
 * For a GPU that needs a flush, the receiver then writes a word of that GPU's memory and reads it back, through the
 * same adapter, over a queue pair that is connected to itself. The word is strictly ordered, so its write passes none
 * of the piece's relaxed ones. A read of the piece alone does not do that on AMD's GPUs. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/settings.h"
#include "net/verbs/ib_ports.h"

/* Pieces under way on a queue pair. */
enum { DEPTH = 64 };

/* As it crosses the wire: first from the sender, whose count of queue pairs the receiver follows. Queue pair i is on
 * port i modulo the number of ports, at either end. */
struct qp_exchange {
    uint32_t qps, ports;
    struct qp_address addresses[MAX_STREAMS];
};

/* Its requests complete in the order of their posting. They carry its index among the link's queue pairs. */
struct queue_pair {
    struct ibv_qp *verbs;
    int port;
    uint32_t inline_bytes;
    uint64_t posted, reaped;
    struct net_piece *pieces[DEPTH];    /* of sends and flushes */
    struct piece_header headers[DEPTH]; /* of sends and receives; a flush writes from and reads into the first */
};

struct verbs_link {
    struct region qp_memory; /* `qps`, registered for their headers */
    struct queue_pair *qps;  /* `count` to the peer; at the receiver, then one for each port's flushes */
    int count, remote_ports;
    struct ibv_cq *queues[MAX_ADAPTERS];
    uint16_t sequence; /* of the next header */
    bool ready;
};

static const struct ib_ports *ports_of(const struct net_link *link)
{
    return link->transport->state;
}

static int count_all_qps(const struct net_link *link)
{
    const struct verbs_link *connection = link->state;
    return connection->count + (link->outgoing ? 0 : ports_of(link)->count);
}

static struct ibv_sge span(const struct queue_pair *qp, const struct region *region, const void *data, size_t bytes)
{
    return (struct ibv_sge){(uintptr_t)data, (uint32_t)bytes, ((const struct ibv_mr *)region->pins[qp->port])->lkey};
}

static bool has_room(const struct queue_pair *qp)
{
    return qp->posted - qp->reaped < DEPTH;
}

/* Posts a chain of requests, of which the last completes the piece. */
static bool post(struct net_link *link, struct queue_pair *qp, struct net_piece *piece, struct ibv_send_wr *request)
{
    struct ibv_send_wr *refused;
    for (struct ibv_send_wr *each = request; each; each = each->next) {
        each->wr_id = qp - ((struct verbs_link *)link->state)->qps;
        each->num_sge = 1;
        each->send_flags |= each->next ? 0 : IBV_SEND_SIGNALED;
    }
    const int error = ibv_post_send(qp->verbs, request, &refused);
    qp->pieces[qp->posted++ % DEPTH] = piece;
    return !error || link_fail(link, "cannot post a request: %s", strerror(error));
}

static bool post_receive(struct net_link *link, struct verbs_link *connection, struct queue_pair *qp)
{
    struct ibv_sge room =
        span(qp, &connection->qp_memory, &qp->headers[qp->posted++ % DEPTH], sizeof(struct piece_header));
    struct ibv_recv_wr request = {.wr_id = qp - connection->qps, .sg_list = &room, .num_sge = 1}, *refused;
    const int error = ibv_post_recv(qp->verbs, &request, &refused);
    return !error || link_fail(link, "cannot post a receive: %s", strerror(error));
}

/* ---- Connecting ---- */

static bool make_qp(struct net_link *link, struct verbs_link *connection, struct queue_pair *qp, int index,
                    enum qp_role role, struct qp_address *address)
{
    const struct ib_ports *ports = ports_of(link);
    const struct ib_port *port = &ports->at[index];
    struct ibv_cq **queue = &connection->queues[index];
    qp->port = index;
    /* After a fault, requests that asked for no completion get one too. */
    const int qps = (int)divide_up(count_all_qps(link), ports->count);
    if (!*queue)
        *queue = ibv.create_cq(port->context, 2 * DEPTH * qps, NULL, port->channel, 0);
    if (!*queue || !(qp->verbs = qp_create(ports, port, *queue, role, DEPTH, &qp->inline_bytes)))
        return link_fail(link, "cannot make a queue pair on %s (see ulimit -l and NCCL_IB_PKEY): %m", port->name);
    *address = port->address;
    address->number = qp->verbs->qp_num;
    return true;
}

static bool connect_qp(struct net_link *link, const struct queue_pair *qp, const struct qp_address *remote)
{
    const struct ib_port *port = &ports_of(link)->at[qp->port];
    if (port->address.ethernet != remote->ethernet)
        return link_fail(link, "one of them is on InfiniBand and the other on RoCE; NCCL_IB_HCA picks the ports");
    const int error = qp_connect(ports_of(link), port, qp->verbs, remote);
    return !error ||
           link_fail(link, "%s finds no path to its port with GID %d (see NCCL_IB_HCA and NCCL_IB_GID_INDEX): %s",
                     port->name, port->gid_index, strerror(error));
}

static bool make_qps(struct net_link *link, struct verbs_link *connection, int count, struct qp_exchange *own)
{
    const struct ib_ports *ports = ports_of(link);
    connection->count = count;
    connection->qp_memory.bytes = round_up(count_all_qps(link) * sizeof *connection->qps, 4096);
    if (!(connection->qps = aligned_alloc(4096, connection->qp_memory.bytes)))
        return link_fail_system(link, "cannot set up the link", ENOMEM);
    connection->qp_memory.address = memset(connection->qps, 0, connection->qp_memory.bytes);
    if (!ib_ports_pin(link->transport, &connection->qp_memory))
        return link_fail(link, "cannot register memory (see ulimit -l): %m");
    *own = (struct qp_exchange){.qps = count, .ports = ports->count};
    for (int i = 0; i < count && !link->over; i++) {
        struct queue_pair *qp = &connection->qps[i];
        make_qp(link, connection, qp, i % ports->count, link->outgoing ? QP_SENDS : QP_RECEIVES, &own->addresses[i]);
        while (!link->outgoing && !link->over && qp->posted < DEPTH)
            post_receive(link, connection, qp);
    }
    return !link->over;
}

static bool connect_qps(struct net_link *link, struct verbs_link *connection, const struct qp_exchange *remote)
{
    for (int i = 0; i < connection->count; i++)
        if (!connect_qp(link, &connection->qps[i], &remote->addresses[i]))
            return false;
    connection->remote_ports = (int)remote->ports;
    return connection->ready = true;
}

static bool set_up_qps(struct net_link *link, struct verbs_link *connection)
{
    struct qp_exchange own, remote = {0};
    if (link->outgoing && !connection->count)
        return make_qps(link, connection, link->transport->striping.streams, &own) &&
               link_send_control(link, &own, sizeof own);
    if (!link_receive_control(link, &remote, sizeof remote)) {
        if (link->hung_up)
            link_end(link, false);
        link_is_overdue(link);
        return false;
    }
    if (!remote.qps || remote.qps > MAX_STREAMS || !remote.ports || remote.ports > MAX_ADAPTERS ||
        (link->outgoing && (int)remote.qps != connection->count))
        return link_fail(link, "it sent a garbled message");
    if (link->outgoing)
        return connect_qps(link, connection, &remote);
    return make_qps(link, connection, (int)remote.qps, &own) && connect_qps(link, connection, &remote) &&
           link_send_control(link, &own, sizeof own);
}

/* ---- Sending ---- */

static unsigned inline_flag(const struct queue_pair *qp, size_t bytes)
{
    return bytes <= qp->inline_bytes ? IBV_SEND_INLINE : 0;
}

static bool send_piece(struct net_link *link, struct verbs_link *connection)
{
    struct net_piece *piece = link->unsent;
    const int index = piece->header.stream ? piece->header.stream - 1 : 0;
    struct queue_pair *qp = &connection->qps[index];
    const struct remote_key *to;
    if (!has_room(qp) || !link_find_keys(link, piece, &to))
        return false;
    link->unsent = piece->next;
    struct piece_header *header = &qp->headers[qp->posted % DEPTH];
    *header = piece->header;
    header->sequence = connection->sequence++;
    struct ibv_sge words = span(qp, &connection->qp_memory, header, sizeof *header);
    struct ibv_send_wr send = {.sg_list = &words, .opcode = IBV_WR_SEND, .send_flags = inline_flag(qp, sizeof *header)};
    if (!to)
        return post(link, qp, piece, &send);
    struct ibv_sge data = span(qp, piece->region, piece->data, header->bytes);
    struct ibv_send_wr write = {
        .next = &send,
        .sg_list = &data,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = piece->region->on_device ? 0 : inline_flag(qp, header->bytes),
        .wr.rdma = {to->address + header->to.offset, to->keys[index % connection->remote_ports]},
    };
    return post(link, qp, piece, &write);
}

/* ---- Receiving ---- */

static bool flush(struct net_link *link, struct verbs_link *connection, int port, struct net_piece *piece)
{
    struct queue_pair *qp = &connection->qps[connection->count + port];
    struct qp_address own = {0};
    if (!qp->verbs && !(make_qp(link, connection, qp, port, QP_FLUSHES, &own) && connect_qp(link, qp, &own)))
        return false;
    const struct region *target = &ports_of(link)->flush_target;
    struct ibv_sge word = span(qp, &connection->qp_memory, qp->headers, sizeof(uint32_t));
    struct ibv_send_wr read = {
        .sg_list = &word, .opcode = IBV_WR_RDMA_READ, .wr.rdma = {(uintptr_t)target->address, target->keys[port]}};
    struct ibv_send_wr write = read;
    write.next = &read;
    write.opcode = IBV_WR_RDMA_WRITE;
    return post(link, qp, piece, &write);
}

/* A queue pair's headers are in order, so the next of the link is the oldest of some queue pair, or has yet to come. */
static bool take_header(struct net_link *link, struct verbs_link *connection)
{
    for (struct queue_pair *qp = connection->qps; qp < connection->qps + connection->count; qp++) {
        const struct piece_header *header = &qp->headers[qp->posted % DEPTH];
        if (!has_room(qp) || header->sequence != connection->sequence ||
            !has_room(&connection->qps[connection->count + qp->port]))
            continue;
        struct net_piece *piece = link_expect(link, header);
        if (!piece || !post_receive(link, connection, qp))
            return false;
        connection->sequence++;
        if (piece->region && piece->region->on_device && link->transport->flushes)
            return flush(link, connection, qp->port, piece);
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

static bool reap(struct net_link *link, struct verbs_link *connection, int port)
{
    struct ibv_wc done[16];
    const char *name = ports_of(link)->at[port].name;
    const int count = ibv_poll_cq(connection->queues[port], sizeof done / sizeof *done, done);
    if (count < 0)
        return link_fail(link, "cannot poll %s", name);
    for (int i = 0; i < count && !link->over; i++) {
        struct queue_pair *qp = &connection->qps[done[i].wr_id];
        if (done[i].status != IBV_WC_SUCCESS)
            link_fail(link, "%s reports \"%s\" (vendor's code %u)%s", name, ibv.wc_status_str(done[i].status),
                      done[i].vendor_err, advice(done[i].status));
        else if (done[i].opcode != IBV_WC_RECV)
            piece_finish(qp->pieces[qp->reaped++ % DEPTH]);
        else if (done[i].byte_len == sizeof(struct piece_header))
            qp->reaped++;
        else
            link_fail(link, "it sent a garbled message");
    }
    return count > 0;
}

static bool awaits_completions(const struct net_link *link, int port)
{
    const struct verbs_link *connection = link->state;
    return connection->ready && !link->over && port < MAX_ADAPTERS && connection->queues[port] &&
           (!link->outgoing || link->first != link->unsent);
}

/* ---- A link ---- */

static bool advance(struct net_link *link)
{
    struct verbs_link *connection = link->state;
    if (!connection->ready)
        return set_up_qps(link, connection);
    bool moved = !link->outgoing && link_answer_keys(link);
    for (int port = 0; awaits_completions(link, port); port++)
        moved |= reap(link, connection, port);
    while (!link->over && (link->outgoing ? link->unsent && !link->hung_up && send_piece(link, connection)
                                          : take_header(link, connection)))
        moved = true;
    moved |= link_retire_pieces(link);
    if (link_has_drained(link, moved) || (link->outgoing && link->hung_up && link->first == link->unsent))
        link_end(link, false);
    return moved;
}

static void stop(struct net_link *link)
{
    struct verbs_link *connection = link->state;
    for (int i = 0; connection->qps && i < count_all_qps(link); i++)
        if (connection->qps[i].verbs)
            ibv.destroy_qp(connection->qps[i].verbs);
    for (int port = 0; port < MAX_ADAPTERS && connection->queues[port]; port++)
        ibv.destroy_cq(connection->queues[port]);
    ib_ports_unpin(link->transport, &connection->qp_memory);
    free(connection->qps);
}

/* A completion that came before its queue was armed raises no event, so each link advances once more. */
static uint64_t prepare_sleep(struct transport *transport)
{
    const struct ib_ports *ports = transport->state;
    struct ibv_cq *queue;
    void *cookie;
    for (int port = 0; port < ports->count; port++)
        while (ibv.get_cq_event(ports->at[port].channel, &queue, &cookie) == 0)
            ibv.ack_cq_events(queue, 1);
    uint64_t time = UINT64_MAX;
    for (struct net_link *link = transport->links; link; link = link->next) {
        struct verbs_link *connection = link->state;
        for (int port = 0; awaits_completions(link, port); port++)
            ibv_req_notify_cq(connection->queues[port], 0);
        if ((awaits_completions(link, 0) && advance(link)) || link->over)
            return 0;
        if (!connection->ready || link->hung_up)
            time = 20 * MILLISECOND;
    }
    return time;
}

/* ---- The endpoint ---- */

static tutti_status pin(struct transport *transport, struct region *region)
{
    if (ib_ports_pin(transport, region))
        return TUTTI_OK;
    return fail_system("%s cannot register %zu bytes of %s", transport->traits.name, region->bytes,
                       region->on_device ? "the GPU's memory" : "host memory (see ulimit -l)");
}

static tutti_status open_verbs(struct transport *transport, const char *wanted)
{
    const bool disabled = setting_integer(SETTING_IB_DISABLE);
    if (disabled || (wanted && strcasecmp(wanted, "IB") != 0))
        return transport_decline(transport,
                                 disabled ? "NCCL_IB_DISABLE=1 leaves verbs out" : "verbs goes by the name IB");
    transport->traits = (struct net_traits){NET_VERBS, .network = "IB"};
    const tutti_status status = ib_ports_open(transport);
    if (status != TUTTI_OK)
        return status;
    const struct ib_ports *ports = transport->state;
    const int qps = (int)least(setting_integer(SETTING_IB_QUEUE_PAIRS), MAX_STREAMS / ports->count) * ports->count;
    transport->striping = (struct striping){qps, .from = 128 * KIB, .least_piece = 64 * KIB, .most_piece = 1024 * MIB};
    for (int i = 0; i < ports->count; i++)
        transport->striping.most_piece = least(transport->striping.most_piece, ports->at[i].max_bytes);
    return TUTTI_OK;
}

const struct transport_ops verbs_transport = {
    .open = open_verbs,
    .close = ib_ports_close,
    .pin = pin,
    .unpin = ib_ports_unpin,
    .link_bytes = sizeof(struct verbs_link),
    .advance = advance,
    .stop = stop,
    .prepare_sleep = prepare_sleep,
};
