/* Puts over InfiniBand and RoCE. A piece is an RDMA write, followed on its queue pair by a send of its header.
 *
 * The receiver stores the signal, once it has the headers of all earlier pieces. A signal that the sender wrote would
 * be quicker, but nothing orders writes across adapters, and under adaptive routing not even on one queue pair. Only
 * the completion of a receive shows that what came before it is in place.
 *
 * For a GPU that needs a flush, the receiver then writes a word of that GPU's memory and reads it back, through the
 * same adapter, over a queue pair that is connected to itself. The word is strictly ordered, so its write passes none
 * of the piece's relaxed ones. A read of the piece alone does not do that on AMD's GPUs.
 *
 * A link's socket only carries the addresses of its queue pairs, and is then closed. When a port stops working, the
 * sender connects again without it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/settings.h"
#include "net/keys.h"
#include "net/verbs/queues.h"

#define READ_EVENTS_EVERY (100 * MILLISECOND)
#define LOOK_AGAIN_AFTER SECOND
#define FLUSHES_END_WITHIN SECOND

/* As it crosses the wire: first from the sender, whose count of queue pairs the receiver follows. */
struct qp_exchange {
    uint32_t count, active_ports;
    uint8_t ports[MAX_STREAMS]; /* as indices of the rank's own */
    struct qp_address addresses[MAX_STREAMS];
};

/* The header of a piece that waits for those on other queue pairs. */
struct early_header {
    struct early_header *next;
    uint32_t number;
    struct piece_header header;
};

struct verbs_stream {
    struct queue_pair qp;
    int remote_port;
    struct early_header *first, *last;
};

struct verbs_link {
    struct verbs_stream streams[MAX_STREAMS];
    int count, early_headers;
    uint32_t asked_region;
    bool ready, has_worked, owes_answer;
    enum { OPEN, CLOSING, CLOSE_POSTED, CLOSED } stage;
};

static struct verbs_state *state_of(const struct net_link *link)
{
    return link->transport->state;
}

/* ---- Connecting ---- */

static bool make_qp(struct net_link *link, struct queue_pair *qp, int port, enum qp_role role,
                    struct qp_address *address)
{
    return queues_make_qp(state_of(link), qp, port, role, address) ||
           link_fail(link, "cannot make a queue pair on %s (see ulimit -l and NCCL_IB_PKEY): %m",
                     state_of(link)->ports.at[port].name);
}

/* Takes the port out of the link, which connects again unless none is left. A link that has worked since its last try
 * gives the other ports, or its only one, another chance. */
static bool give_up_port(struct net_link *link, int port, const char *cause)
{
    const unsigned all = (1U << state_of(link)->ports.count) - 1, own = 1U << port;
    if (link->broken)
        return false;
    link->failed_adapters |= own;
    if (link->failed_adapters == all && ((struct verbs_link *)link->state)->has_worked)
        link->failed_adapters = own == all ? 0 : own;
    return link->failed_adapters == all ? link_fail(link, "%s", cause) : link_break(link, "%s", cause);
}

static bool connect_qp(struct net_link *link, const struct queue_pair *qp, const struct qp_address *remote)
{
    const struct ib_ports *ports = &state_of(link)->ports;
    const struct ib_port *port = &ports->at[qp->port];
    if (port->address.ethernet != remote->ethernet)
        return link_fail(link, "one of them is on InfiniBand and the other on RoCE; NCCL_IB_HCA picks the ports");
    const int error = qp_connect(ports, port, qp->verbs, remote);
    return !error ||
           link_fail(link, "%s finds no path to its port with GID %d (see NCCL_IB_HCA and NCCL_IB_GID_INDEX): %s",
                     port->name, port->gid_index, strerror(error));
}

/* That one, or the next that is up and has not failed this link. With none up, one may yet come back. */
static int usable_port(const struct net_link *link, int wanted)
{
    const struct ib_ports *ports = &state_of(link)->ports;
    for (int i = 0; i < 2 * ports->count; i++) {
        const int port = (wanted + i) % ports->count;
        if (!(link->failed_adapters >> port & 1) && (i >= ports->count || !ports->at[port].is_down))
            return port;
    }
    return 0;
}

static bool connect_stream(struct net_link *link, int index, const struct qp_exchange *remote)
{
    struct verbs_stream *stream = &((struct verbs_link *)link->state)->streams[index];
    stream->remote_port = remote->ports[index] % MAX_ADAPTERS;
    return connect_qp(link, &stream->qp, &remote->addresses[index]);
}

/* The receiver keeps to the sender's rails, and connects at once. */
static bool make_qps(struct net_link *link, struct verbs_link *connection, const struct qp_exchange *sender,
                     struct qp_exchange *own)
{
    const int active = state_of(link)->ports.active;
    connection->count = sender ? (int)sender->count : link->transport->striping.streams;
    *own = (struct qp_exchange){.count = connection->count, .active_ports = active};
    for (int i = 0; i < connection->count; i++) {
        const bool is_standby = sender && sender->ports[i] >= sender->active_ports;
        own->ports[i] = (uint8_t)usable_port(link, is_standby ? active : (sender ? sender->ports[i] : i) % active);
        struct queue_pair *qp = &connection->streams[i].qp;
        if (!make_qp(link, qp, own->ports[i], sender ? QP_RECEIVES : QP_SENDS, &own->addresses[i]) ||
            (sender && !connect_stream(link, i, sender)))
            return false;
        if (!sender || sender->addresses[i].has_options)
            qp_read_options(&state_of(link)->ports, qp->verbs, &own->addresses[i]);
    }
    return true;
}

static bool set_up_qps(struct net_link *link, struct verbs_link *connection)
{
    struct qp_exchange own, remote = {0};
    link_wake_after(link, LOOK_AGAIN_AFTER);
    if (link->outgoing && !connection->count)
        return make_qps(link, connection, NULL, &own) && link_send_control(link, &own, sizeof own);
    if (!link_receive_control(link, &remote, sizeof remote)) {
        if (link->hung_up && !link->broken)
            link_end(link, false);
        link_is_overdue(link);
        return false;
    }
    if (!remote.count || remote.count > MAX_STREAMS || (link->outgoing && (int)remote.count != connection->count))
        return link_fail(link, "it sent a garbled message");
    for (int i = 0; link->outgoing && i < connection->count; i++)
        if (!connect_stream(link, i, &remote))
            return false;
    connection->ready =
        link->outgoing || (make_qps(link, connection, &remote, &own) && link_send_control(link, &own, sizeof own));
    if (connection->ready)
        link_close_socket(link);
    return true;
}

/* ---- Sending ---- */

static unsigned inline_flag(const struct queue_pair *qp, size_t bytes)
{
    return bytes <= qp->inline_bytes ? IBV_SEND_INLINE : 0;
}

/* `write` goes before it, unless it is NULL. False if there is no room. */
static bool send_message(struct net_link *link, struct queue_pair *qp, struct verbs_message message,
                         struct net_piece *piece, struct ibv_send_wr *write)
{
    if (!queues_have_room(state_of(link), qp))
        return false;
    struct verbs_request *request = queues_take(link, qp, piece);
    request->message = message;
    request->message.rank = (uint16_t)link->transport->options->rank;
    struct ibv_sge words = queues_span(qp, &state_of(link)->memory, &request->message, sizeof message);
    struct ibv_send_wr send = {.sg_list = &words, .opcode = IBV_WR_SEND, .send_flags = inline_flag(qp, sizeof message)};
    if (!write)
        return queues_post(request, &send);
    struct ibv_send_wr first = *write;
    first.next = &send;
    return queues_post(request, &first);
}

static bool send_control(struct net_link *link, struct verbs_message message)
{
    return send_message(link, &((struct verbs_link *)link->state)->streams[0].qp, message, NULL, NULL);
}

/* Only a request of the sender's own shows it that the answer was lost to a fault, so it asks again after a while. */
static bool ask_key(struct net_link *link, uint32_t region)
{
    link_wake_after(link, LOOK_AGAIN_AFTER);
    return send_control(link, (struct verbs_message){.kind = MESSAGE_QUESTION, .number = region});
}

static bool send_piece(struct net_link *link, struct verbs_link *connection)
{
    struct net_piece *piece = link->unsent;
    const struct piece_header *header = &piece->header;
    struct verbs_stream *stream = &connection->streams[header->stream ? header->stream - 1 : 0];
    const struct remote_key *to;
    if (!keys_find(link, piece, ask_key, &to))
        return false;
    struct ibv_sge data;
    struct ibv_send_wr write = {.sg_list = &data, .opcode = IBV_WR_RDMA_WRITE};
    if (to) {
        data = queues_span(&stream->qp, piece->region, piece->data, header->bytes);
        write.send_flags = piece->region->on_device ? 0 : inline_flag(&stream->qp, header->bytes);
        write.wr.rdma.remote_addr = to->address + header->to.offset;
        write.wr.rdma.rkey = to->keys[stream->remote_port];
    }
    const struct verbs_message message = {.kind = MESSAGE_PIECE, .number = (uint32_t)piece->number, .header = *header};
    if (!send_message(link, &stream->qp, message, piece, to ? &write : NULL))
        return false;
    link->unsent = piece->next;
    return true;
}

static bool send_pieces(struct net_link *link, struct verbs_link *connection)
{
    bool moved = false;
    if (link->is_due && !connection->streams[0].qp.pending)
        keys_ask_again(link);
    else if (link->is_due)
        link_wake_after(link, LOOK_AGAIN_AFTER);
    link->is_due = false;
    while (link->unsent && !link->over && !link->hung_up && connection->stage == OPEN && send_piece(link, connection))
        moved = true;
    return moved;
}

/* ---- Receiving ---- */

static bool flush(struct net_link *link, struct queue_pair *qp, struct net_piece *piece)
{
    struct verbs_state *state = state_of(link);
    struct qp_address own = {0};
    if (!qp->verbs && !(make_qp(link, qp, qp->port, QP_FLUSHES, &own) && connect_qp(link, qp, &own)))
        return false;
    const struct region *target = &state->ports.flush_target;
    struct verbs_request *request = queues_take(link, qp, piece);
    struct ibv_sge word = queues_span(qp, &state->memory, &request->message, sizeof(uint32_t));
    struct ibv_send_wr read = {
        .sg_list = &word, .opcode = IBV_WR_RDMA_READ, .wr.rdma = {(uintptr_t)target->address, target->keys[qp->port]}};
    struct ibv_send_wr write = read;
    write.next = &read;
    write.opcode = IBV_WR_RDMA_WRITE;
    return queues_post(request, &write);
}

/* A queue pair's headers are in order, so the next of the link is the oldest of some queue pair, or has yet to come. */
static struct verbs_stream *stream_of_next(const struct net_link *link, struct verbs_link *connection)
{
    for (int i = 0; connection->early_headers && i < connection->count; i++)
        if (connection->streams[i].first && connection->streams[i].first->number == (uint32_t)link->numbered)
            return &connection->streams[i];
    return NULL;
}

static void drop_header(struct verbs_link *connection, struct verbs_stream *stream)
{
    struct early_header *early = stream->first;
    stream->first = early->next;
    connection->early_headers--;
    free(early);
}

static bool take_headers(struct net_link *link, struct verbs_link *connection)
{
    bool moved = false;
    for (struct verbs_stream *stream; !link->over && (stream = stream_of_next(link, connection)); moved = true) {
        struct queue_pair *flusher = &state_of(link)->queues[stream->qp.port].flush;
        if (link->transport->flushes && !queues_have_room(state_of(link), flusher))
            break;
        struct net_piece *piece = link_expect(link, &stream->first->header);
        drop_header(connection, stream);
        if (piece && piece->region && piece->region->on_device && link->transport->flushes)
            flush(link, flusher, piece);
        else if (piece)
            piece_finish(piece);
    }
    return moved;
}

static bool answer(struct net_link *link, struct verbs_link *connection)
{
    if (!connection->owes_answer)
        return false;
    const struct remote_key key = keys_answer(link->transport, connection->asked_region);
    connection->owes_answer = !send_control(link, (struct verbs_message){.kind = MESSAGE_ANSWER, .key = key});
    return !connection->owes_answer;
}

/* ---- Completions ---- */

static const char *advice(enum ibv_wc_status status)
{
    if (status == IBV_WC_RETRY_EXC_ERR)
        return "; the rank is gone or the fabric does not reach it (see NCCL_IB_HCA, NCCL_IB_GID_INDEX and "
               "NCCL_IB_TIMEOUT)";
    return status == IBV_WC_REM_ACCESS_ERR ? "; the region is no longer registered there" : "";
}

static bool is_fault_of_path(enum ibv_wc_status status)
{
    return status == IBV_WC_RETRY_EXC_ERR || status == IBV_WC_WR_FLUSH_ERR || status == IBV_WC_FATAL_ERR ||
           status == IBV_WC_GENERAL_ERR;
}

/* It is for the sender to mend a link, so a receiver ignores a message of its own that fails. */
static void note_completion(const struct verbs_request *request, const struct ibv_wc *completion)
{
    struct net_link *link = request->link;
    struct verbs_link *connection = link->state;
    link_wake(link);
    if (!request->piece && request->message.kind == MESSAGE_CLOSE) {
        connection->stage = CLOSED;
    } else if (completion->status == IBV_WC_SUCCESS) {
        connection->has_worked = true;
        if (request->piece)
            piece_finish(request->piece);
    } else if (link->outgoing || request->piece) {
        char cause[REASON_BYTES];
        snprintf(cause, sizeof cause, "%s reports \"%s\" (vendor's code %u)%s",
                 state_of(link)->ports.at[request->qp->port].name, ibv.wc_status_str(completion->status),
                 completion->vendor_err, advice(completion->status));
        if (link->outgoing && is_fault_of_path(completion->status))
            give_up_port(link, request->qp->port, cause);
        else
            link_fail(link, "%s", cause);
    }
}

static void add_header(struct net_link *link, struct verbs_stream *stream, const struct verbs_message *message)
{
    struct early_header *early = malloc(sizeof *early);
    if (!early) {
        link_fail_system(link, "cannot queue a put", ENOMEM);
        return;
    }
    *early = (struct early_header){NULL, message->number, message->header};
    *(stream->first ? &stream->last->next : &stream->first) = early;
    stream->last = early;
    ((struct verbs_link *)link->state)->early_headers++;
}

static void take_message(struct net_link *link, struct verbs_stream *stream, const struct verbs_message *message)
{
    struct verbs_link *connection = link->state;
    link_wake(link);
    if (message->kind == MESSAGE_CLOSE) {
        link->hung_up = true;
    } else if (message->kind == MESSAGE_ANSWER && link->outgoing) {
        keys_learn(link, message->key);
    } else if (message->kind == MESSAGE_QUESTION && !link->outgoing) {
        connection->owes_answer = true;
        connection->asked_region = message->number;
    } else if (message->kind == MESSAGE_PIECE && !link->outgoing) {
        add_header(link, stream, message);
    } else {
        link_fail(link, "it sent a garbled message");
    }
}

static void note_message(struct transport *transport, int port, uint32_t qp, const struct verbs_message *message)
{
    for (int outgoing = 0; outgoing < 2 && message->rank < transport->options->ranks; outgoing++) {
        struct net_link *link = transport->peers[message->rank].links[outgoing];
        struct verbs_link *connection = link ? link->state : NULL;
        for (int i = 0; connection && i < connection->count; i++) {
            struct verbs_stream *stream = &connection->streams[i];
            if (stream->qp.verbs && stream->qp.port == port && stream->qp.verbs->qp_num == qp)
                take_message(link, stream, message);
        }
    }
}

static const struct queue_handlers handlers = {note_completion, note_message};

/* ---- A link ---- */

static bool advance(struct net_link *link)
{
    struct verbs_link *connection = link->state;
    if (!connection->ready)
        return set_up_qps(link, connection);
    bool moved = link->outgoing ? send_pieces(link, connection) : take_headers(link, connection);
    moved |= answer(link, connection);
    moved |= link_retire_pieces(link);
    if (connection->stage == CLOSING && send_control(link, (struct verbs_message){.kind = MESSAGE_CLOSE}))
        connection->stage = CLOSE_POSTED;
    if (connection->stage == CLOSED || link_has_drained(link, moved) ||
        (link->hung_up && (connection->stage != OPEN || (link->outgoing && link->first == link->unsent))))
        link_end(link, false);
    return moved;
}

/* Its completions wake a link, but it may wait for a slot that another link holds. */
static bool is_busy(const struct net_link *link)
{
    const struct verbs_link *connection = link->state;
    return connection->ready && (link->unsent || link->hung_up || connection->early_headers ||
                                 connection->owes_answer || connection->stage == CLOSING);
}

/* The sender counts a piece as done once our adapter has it, so each of those must be delivered. */
static void take_last_headers(struct net_link *link, struct verbs_link *connection)
{
    for (const uint64_t end = clock_now() + FLUSHES_END_WITHIN; !link->over && clock_now() < end;) {
        take_headers(link, connection);
        link_retire_pieces(link);
        if (!link->first && !stream_of_next(link, connection))
            return;
        queues_reap(link->transport, &handlers, true);
    }
}

/* Destroying a queue pair may discard its completions, so they are reaped once it takes nothing more. */
static void stop(struct net_link *link)
{
    struct verbs_link *connection = link->state;
    for (int i = 0; i < connection->count && connection->streams[i].qp.verbs; i++)
        ibv.modify_qp(connection->streams[i].qp.verbs, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    queues_reap(link->transport, &handlers, true);
    for (int i = 0; i < connection->count && connection->streams[i].qp.verbs; i++) {
        ibv.destroy_qp(connection->streams[i].qp.verbs);
        connection->streams[i].qp.verbs = NULL;
    }
    queues_reap(link->transport, &handlers, true);
    if (!link->outgoing)
        take_last_headers(link, connection);
    queues_forget(link);
    for (int i = 0; i < connection->count; i++)
        while (connection->streams[i].first)
            drop_header(connection, &connection->streams[i]);
}

static void begin_close(struct net_link *link)
{
    struct verbs_link *connection = link->state;
    connection->stage = CLOSING;
    if (!connection->ready || link->hung_up)
        link_end(link, false);
}

/* ---- Passes ---- */

/* Senders leave a port that is down at once if they have another, without waiting for their retries to end. */
static void leave_port(struct transport *transport, int port)
{
    const struct ib_ports *ports = transport->state;
    for (struct net_link *link = transport->links; link; link = link->next) {
        const struct verbs_link *connection = link->state;
        for (int i = 0; link->outgoing && i < connection->count; i++)
            if (connection->streams[i].qp.port == port && !ports->at[usable_port(link, port)].is_down)
                link_break(link, "%s is down", ports->at[port].name);
    }
}

/* Returns whether a port has gone down. */
static bool read_events(struct transport *transport)
{
    struct verbs_state *state = transport->state;
    bool any = false;
    state->events_due = clock_now() + READ_EVENTS_EVERY;
    for (int port = 0; port < state->ports.count; port++) {
        if (ib_port_read_events(transport, &state->ports.at[port])) {
            leave_port(transport, port);
            any = true;
        }
    }
    return any;
}

static void poll_ports(struct transport *transport)
{
    if (clock_now() >= ((struct verbs_state *)transport->state)->events_due)
        read_events(transport);
    queues_reap(transport, &handlers, false);
}

/* A completion that came before its queue was armed raises no event. */
static uint64_t prepare_sleep(struct transport *transport)
{
    queues_arm(transport->state);
    if (read_events(transport) || queues_reap(transport, &handlers, false))
        return 0;
    for (const struct net_link *link = transport->busy; link; link = link->next_busy)
        if (link->hung_up)
            return 20 * MILLISECOND;
    return UINT64_MAX;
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
    if (!(transport->state = calloc(1, sizeof(struct verbs_state))))
        return fail_system("cannot set up the network");
    const tutti_status status = ib_ports_open(transport);
    if (status != TUTTI_OK)
        return status;
    const struct ib_ports *ports = transport->state;
    const int qps = (int)least(setting_integer(SETTING_IB_QUEUE_PAIRS), MAX_STREAMS / ports->active) * ports->active;
    transport->striping = (struct striping){qps, .from = 128 * KIB, .least_piece = 64 * KIB, .most_piece = 1024 * MIB};
    for (int i = 0; i < ports->count; i++)
        transport->striping.most_piece = least(transport->striping.most_piece, ports->at[i].max_bytes);
    return queues_open(transport);
}

static void close_verbs(struct transport *transport)
{
    queues_close(transport);
    ib_ports_close(transport);
    free(transport->state);
}

const struct transport_ops verbs_transport = {
    .open = open_verbs,
    .close = close_verbs,
    .pin = pin,
    .unpin = ib_ports_unpin,
    .poll = poll_ports,
    .begin_close = begin_close,
    .link_bytes = sizeof(struct verbs_link),
    .advance = advance,
    .is_busy = is_busy,
    .stop = stop,
    .prepare_sleep = prepare_sleep,
};
