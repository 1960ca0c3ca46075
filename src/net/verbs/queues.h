/* The queues that all of an endpoint's links share on a port: one for completions, one for receives, and the slots of
 * requests. So a pass polls once for each port, and a link costs only its queue pairs. */
#ifndef TUTTI_NET_VERBS_QUEUES_H
#define TUTTI_NET_VERBS_QUEUES_H

#include "net/verbs/ib_ports.h"

enum message_kind { MESSAGE_PIECE, MESSAGE_QUESTION, MESSAGE_ANSWER, MESSAGE_CLOSE };

/* As it crosses the wire. */
struct verbs_message {
    uint16_t rank, kind;
    uint32_t number; /* the piece's, or that of the region which is asked for */
    union {
        struct piece_header header;
        struct remote_key key;
    };
};

struct queue_pair {
    struct ibv_qp *verbs;
    int port, pending; /* its requests that are under way */
    uint32_t inline_bytes;
};

/* A slot, from queues_take() until its completion. */
struct verbs_request {
    struct verbs_message message;
    struct queue_pair *qp; /* NULL if the slot is free */
    struct net_link *link; /* NULL once nobody waits for it */
    struct net_piece *piece;
    struct verbs_request *next_free;
};

struct port_queues {
    struct ibv_cq *completions;
    struct ibv_srq *receives;
    struct port_slots *slots;
    struct verbs_request *free;
    struct queue_pair flush; /* connected to itself, once it is needed */
};

/* The transport's state. */
struct verbs_state {
    struct ib_ports ports;
    struct port_queues queues[MAX_ADAPTERS];
    struct region memory; /* of all slots */
    uint64_t events_due;
};

/* What queues_reap() has found. Neither may stop a link. A request that fails may be reported twice. */
struct queue_handlers {
    void (*completed)(const struct verbs_request *request, const struct ibv_wc *completion);
    void (*received)(struct transport *transport, int port, uint32_t qp, const struct verbs_message *message);
};

/* Once the ports are open. They are to be closed in any case. */
tutti_status queues_open(struct transport *transport);
void queues_close(struct transport *transport);

/* False, with errno. `*address` is how a peer reaches it. */
bool queues_make_qp(struct verbs_state *state, struct queue_pair *qp, int port, enum qp_role role,
                    struct qp_address *address);

bool queues_have_room(const struct verbs_state *state, const struct queue_pair *qp);

/* A slot with an empty message. There must be room. */
struct verbs_request *queues_take(struct net_link *link, struct queue_pair *qp, struct net_piece *piece);

/* Part of a region, for a request on that queue pair. */
struct ibv_sge queues_span(const struct queue_pair *qp, const struct region *region, const void *data, size_t bytes);

/* Posts a chain of at most two work requests, of which the last completes the slot. An error fails the link. */
bool queues_post(struct verbs_request *request, struct ibv_send_wr *chain);

/* Takes a batch of completions from each port, or with `all` every one that is there. Returns whether there was any. */
bool queues_reap(struct transport *transport, const struct queue_handlers *handlers, bool all);

/* Frees the slots of a link whose queue pairs are destroyed, and whose completions are reaped. */
void queues_forget(const struct net_link *link);

/* The next completion ends a sleep. */
void queues_arm(struct verbs_state *state);

#endif
