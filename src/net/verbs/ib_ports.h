/* The host's InfiniBand and RoCE ports, through libibverbs, which is opened at first use and stays loaded. */
#ifndef TUTTI_NET_VERBS_IB_PORTS_H
#define TUTTI_NET_VERBS_IB_PORTS_H

#include <infiniband/verbs.h>

#include "net/link.h"

/* Posting and polling are inline in verbs.h, and need no symbol. */
// clang-format off
#define VERBS_CALLS(X)                                                                                             \
    X(fork_init) X(get_device_list) X(free_device_list) X(open_device) X(close_device) X(query_device) X(query_gid) \
    X(alloc_pd) X(dealloc_pd) X(reg_mr) X(dereg_mr) X(create_comp_channel) X(destroy_comp_channel) X(create_cq)    \
    X(destroy_cq) X(get_cq_event) X(ack_cq_events) X(create_qp) X(modify_qp) X(destroy_qp) X(wc_status_str)    \
    X(create_srq) X(destroy_srq) X(get_async_event) X(ack_async_event) X(event_type_str)
// clang-format on
#define VERBS_MEMBER(name) __typeof__(ibv_##name) *name;

/* Options that two adapters agree on, such as their congestion control: struct ibv_ece, which an older verbs.h lacks.
 */
struct qp_options {
    uint32_t vendor, options, unused;
};

struct verbs_calls {
    VERBS_CALLS(VERBS_MEMBER)
    /* verbs.h declares this one with an opaque struct. */
    int (*query_port)(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attributes);
    /* An older library lacks these. */
    struct ibv_mr *(*reg_mr_iova2)(struct ibv_pd *domain, void *address, size_t bytes, uint64_t iova, unsigned access);
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *domain, uint64_t offset, size_t bytes, uint64_t iova, int fd,
                                    int access);
    int (*query_ece)(struct ibv_qp *qp, struct qp_options *options);
    int (*set_ece)(struct ibv_qp *qp, struct qp_options *options);
};

/* Filled in once ib_ports_open() has succeeded. */
extern struct verbs_calls ibv;

/* As it crosses the wire. */
struct qp_address {
    union ibv_gid gid;
    uint32_t number;
    uint16_t lid;
    uint8_t mtu, reads; /* `reads` may be under way at once */
    uint32_t ethernet;
    uint32_t needs_grh; /* InfiniBand reaches it only with a global route header, as some virtual functions */
    uint32_t has_options;
    struct qp_options options;
};

struct ib_port {
    char name[72]; /* as in "mlx5_0:1" */
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_comp_channel *channel; /* it is in the endpoint's epoll set */
    uint8_t number, gid_index;
    struct qp_address address; /* but for a queue pair's number */
    uint64_t max_bytes;
    bool is_down;
};

struct ib_ports {
    int count, active; /* one more than the active ones is a standby, for when they fail */
    struct ib_port at[MAX_ADAPTERS];
    bool relaxed, exchanges_options;
    struct region flush_target;  /* a little of the GPU's memory, if receives there need a flush */
    struct ibv_qp_attr settings; /* what NCCL_IB_* say of a queue pair */
};

/* Opens the rank's share of the active ports, and fills in the traits. The transport's state begins with a zeroed
 * struct ib_ports, which is to be closed in any case. */
tutti_status ib_ports_open(struct transport *transport);
void ib_ports_close(struct transport *transport);

/* Registers the region with every port. False, with errno, if one refuses. */
bool ib_ports_pin(struct transport *transport, struct region *region);
void ib_ports_unpin(struct transport *transport, struct region *region);

/* Reads the adapter's events, and warns of its faults. Returns whether the port has just gone down. */
bool ib_port_read_events(const struct transport *transport, struct ib_port *port);

enum qp_role { QP_SENDS, QP_RECEIVES, QP_FLUSHES };

/* A reliable queue pair on that port, in its first state; NULL, with errno, if that fails. `*wanted` has its queues and
 * their sizes, and then says how many bytes a request may hold. */
struct ibv_qp *qp_create(const struct ib_ports *ports, const struct ib_port *port, enum qp_role role,
                         struct ibv_qp_init_attr *wanted);

/* Fills in what the queue pair offers; or once it is connected, what it has agreed to. */
void qp_read_options(const struct ib_ports *ports, struct ibv_qp *qp, struct qp_address *address);

/* 0, or an errno. */
int qp_connect(const struct ib_ports *ports, const struct ib_port *port, struct ibv_qp *qp,
               const struct qp_address *peer);

/* ---- What NCCL_IB_HCA and the settings for GIDs pick. These touch no adapter. ---- */

bool ib_port_is_allowed(const char *adapter, int port);

struct gid_preferences {
    int version;
    bool ipv4;
    uint8_t subnet[16]; /* IPv4 as mapped into IPv6 */
    int subnet_bits;
};

tutti_status gid_read_preferences(struct gid_preferences *preferences);

/* More is better, and 0 rules the entry out. `version` is that of RoCE, or 0 if unknown. */
int gid_score(const struct gid_preferences *preferences, const uint8_t gid[16], int version);

#endif
