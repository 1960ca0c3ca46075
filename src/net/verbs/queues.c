#include "net/verbs/queues.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* For each port; and DEPTH requests are under way on one queue pair. */
enum { REQUESTS = 1024, RECEIVES = 1024, DEPTH = 64, BATCH = 16 };

/* After a fault, work requests that asked for no completion get one too. */
enum { COMPLETIONS = 2 * REQUESTS + RECEIVES };

/* A work request's id is the index of its slot, times ID_KINDS, plus one of these. */
enum { ID_RECEIVE, ID_PART, ID_LAST, ID_KINDS };

struct port_slots {
    struct verbs_message receives[RECEIVES];
    struct verbs_request requests[REQUESTS];
};

struct ibv_sge queues_span(const struct queue_pair *qp, const struct region *region, const void *data, size_t bytes)
{
    return (struct ibv_sge){(uintptr_t)data, (uint32_t)bytes, ((const struct ibv_mr *)region->pins[qp->port])->lkey};
}

/* 0, or an errno. */
static int post_receive(struct verbs_state *state, int port, uint64_t index)
{
    const struct port_queues *queues = &state->queues[port];
    struct ibv_sge room = queues_span(&(struct queue_pair){.port = port}, &state->memory,
                                      &queues->slots->receives[index], sizeof(struct verbs_message));
    struct ibv_recv_wr request = {.wr_id = index * ID_KINDS + ID_RECEIVE, .sg_list = &room, .num_sge = 1}, *refused;
    return ibv_post_srq_recv(queues->receives, &request, &refused);
}

static void release(struct port_queues *queues, struct verbs_request *request)
{
    if (request->qp)
        request->qp->pending--;
    *request = (struct verbs_request){.next_free = queues->free};
    queues->free = request;
}

/* False, with errno. */
static bool open_port(struct verbs_state *state, int index)
{
    const struct ib_port *port = &state->ports.at[index];
    struct port_queues *queues = &state->queues[index];
    struct ibv_srq_init_attr wanted = {.attr = {.max_wr = RECEIVES, .max_sge = 1}};
    queues->slots = (struct port_slots *)state->memory.address + index;
    queues->flush.port = index;
    if (!(queues->completions = ibv.create_cq(port->context, COMPLETIONS, NULL, port->channel, 0)) ||
        !(queues->receives = ibv.create_srq(port->domain, &wanted)))
        return false;
    for (int i = 0; i < REQUESTS; i++)
        release(queues, &queues->slots->requests[i]);
    int error = 0;
    for (int i = 0; i < RECEIVES && !error; i++)
        error = post_receive(state, index, i);
    errno = error;
    return !error;
}

tutti_status queues_open(struct transport *transport)
{
    struct verbs_state *state = transport->state;
    state->memory.bytes = round_up(state->ports.count * sizeof(struct port_slots), 4096);
    if (!(state->memory.address = aligned_alloc(4096, state->memory.bytes)))
        return fail_system("cannot set up the network");
    memset(state->memory.address, 0, state->memory.bytes);
    if (!ib_ports_pin(transport, &state->memory))
        return fail_system("%s cannot register memory (see ulimit -l)", transport->traits.name);
    for (int port = 0; port < state->ports.count; port++)
        if (!open_port(state, port))
            return fail_system("cannot set up the queues of %s (see ulimit -l)", state->ports.at[port].name);
    return TUTTI_OK;
}

void queues_close(struct transport *transport)
{
    struct verbs_state *state = transport->state;
    for (struct port_queues *queues = state->queues; queues < state->queues + state->ports.count; queues++) {
        if (queues->flush.verbs)
            ibv.destroy_qp(queues->flush.verbs);
        if (queues->receives)
            ibv.destroy_srq(queues->receives);
        if (queues->completions)
            ibv.destroy_cq(queues->completions);
    }
    ib_ports_unpin(transport, &state->memory);
    free(state->memory.address);
}

bool queues_make_qp(struct verbs_state *state, struct queue_pair *qp, int port, enum qp_role role,
                    struct qp_address *address)
{
    const struct port_queues *queues = &state->queues[port];
    struct ibv_qp_init_attr wanted = {
        .send_cq = queues->completions,
        .recv_cq = queues->completions,
        .srq = queues->receives,
        .cap = {.max_send_wr = role == QP_RECEIVES ? DEPTH : 2 * DEPTH,
                .max_send_sge = 1,
                .max_inline_data = sizeof(struct verbs_message)},
        .qp_type = IBV_QPT_RC,
    };
    if (!(qp->verbs = qp_create(&state->ports, &state->ports.at[port], role, &wanted)))
        return false;
    qp->port = port;
    qp->inline_bytes = wanted.cap.max_inline_data;
    *address = state->ports.at[port].address;
    address->number = qp->verbs->qp_num;
    return true;
}

bool queues_have_room(const struct verbs_state *state, const struct queue_pair *qp)
{
    return qp->pending < DEPTH && state->queues[qp->port].free;
}

struct verbs_request *queues_take(struct net_link *link, struct queue_pair *qp, struct net_piece *piece)
{
    struct port_queues *queues = &((struct verbs_state *)link->transport->state)->queues[qp->port];
    struct verbs_request *request = queues->free;
    queues->free = request->next_free;
    request->qp = qp;
    request->link = link;
    request->piece = piece;
    qp->pending++;
    return request;
}

bool queues_post(struct verbs_request *request, struct ibv_send_wr *chain)
{
    const struct verbs_state *state = request->link->transport->state;
    const uint64_t index = request - state->queues[request->qp->port].slots->requests;
    struct ibv_send_wr *refused;
    for (struct ibv_send_wr *each = chain; each; each = each->next) {
        each->wr_id = index * ID_KINDS + (each->next ? ID_PART : ID_LAST);
        each->num_sge = 1;
        each->send_flags |= each->next ? 0 : IBV_SEND_SIGNALED;
    }
    const int error = ibv_post_send(request->qp->verbs, chain, &refused);
    return !error || link_fail(request->link, "cannot post a request: %s", strerror(error));
}

/* No link is to blame, so the failure is under our own rank. */
static void fail_port(struct transport *transport, int port, const char *what)
{
    char text[STATUS_TEXT_BYTES];
    const int rank = transport->options->rank;
    snprintf(text, sizeof text, "rank %d %s %s", rank, what,
             ((const struct ib_ports *)transport->state)->at[port].name);
    link_record_failure(transport, rank, TUTTI_ERROR_SYSTEM, text);
}

/* The sender of a message that was not received finds out by itself. */
static void dispatch(struct transport *transport, const struct queue_handlers *handlers, int port,
                     const struct ibv_wc *completion)
{
    struct verbs_state *state = transport->state;
    struct port_queues *queues = &state->queues[port];
    const uint64_t index = completion->wr_id / ID_KINDS, kind = completion->wr_id % ID_KINDS;
    if (kind == ID_RECEIVE) {
        if (completion->status == IBV_WC_SUCCESS && completion->byte_len == sizeof(struct verbs_message))
            handlers->received(transport, port, completion->qp_num, &queues->slots->receives[index]);
        if (post_receive(state, port, index) != 0)
            fail_port(transport, port, "cannot post a receive on");
        return;
    }
    struct verbs_request *request = &queues->slots->requests[index];
    if (request->link)
        handlers->completed(request, completion);
    if (kind == ID_LAST)
        release(queues, request);
}

bool queues_reap(struct transport *transport, const struct queue_handlers *handlers, bool all)
{
    const struct verbs_state *state = transport->state;
    bool any = false;
    for (int port = 0; port < state->ports.count; port++) {
        for (int count = BATCH, left = all ? COMPLETIONS : BATCH; count == BATCH && left > 0; left -= BATCH) {
            struct ibv_wc done[BATCH];
            if ((count = ibv_poll_cq(state->queues[port].completions, BATCH, done)) < 0)
                fail_port(transport, port, "cannot poll");
            for (int i = 0; i < count; i++)
                dispatch(transport, handlers, port, &done[i]);
            any |= count > 0;
        }
    }
    return any;
}

/* A flush is on the port's own queue pair, and so still completes. */
void queues_forget(const struct net_link *link)
{
    struct verbs_state *state = link->transport->state;
    for (struct port_queues *queues = state->queues; queues < state->queues + state->ports.count; queues++) {
        for (struct verbs_request *each = queues->slots->requests; each < queues->slots->requests + REQUESTS; each++) {
            if (each->link == link && each->qp == &queues->flush)
                each->link = NULL;
            else if (each->link == link)
                release(queues, each);
        }
    }
}

void queues_arm(struct verbs_state *state)
{
    struct ibv_cq *queue;
    void *cookie;
    for (int port = 0; port < state->ports.count; port++) {
        while (ibv.get_cq_event(state->ports.at[port].channel, &queue, &cookie) == 0)
            ibv.ack_cq_events(queue, 1);
        ibv_req_notify_cq(state->queues[port].completions, 0);
    }
}
