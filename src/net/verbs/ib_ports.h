/* The host's InfiniBand and RoCE ports, through libibverbs, which is opened at first use and stays loaded. */
#ifndef TUTTI_NET_VERBS_IB_PORTS_H
#define TUTTI_NET_VERBS_IB_PORTS_H

#include <infiniband/verbs.h>

#include "net/transport.h"

/* Posting and polling are inline in verbs.h, and need no symbol. */
struct verbs_calls {
    int (*fork_init)(void);
    struct ibv_device **(*get_device_list)(int *count);
    void (*free_device_list)(struct ibv_device **list);
    struct ibv_context *(*open_device)(struct ibv_device *device);
    int (*close_device)(struct ibv_context *context);
    int (*query_device)(struct ibv_context *context, struct ibv_device_attr *attributes);
    int (*query_port)(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attributes);
    int (*query_gid)(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid);
    struct ibv_pd *(*alloc_pd)(struct ibv_context *context);
    int (*dealloc_pd)(struct ibv_pd *domain);
    struct ibv_mr *(*reg_mr)(struct ibv_pd *domain, void *address, size_t bytes, int access);
    int (*dereg_mr)(struct ibv_mr *pin);
    struct ibv_comp_channel *(*create_comp_channel)(struct ibv_context *context);
    int (*destroy_comp_channel)(struct ibv_comp_channel *channel);
    struct ibv_cq *(*create_cq)(struct ibv_context *context, int entries, void *cookie,
                                struct ibv_comp_channel *channel, int vector);
    int (*destroy_cq)(struct ibv_cq *queue);
    int (*get_cq_event)(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **cookie);
    void (*ack_cq_events)(struct ibv_cq *queue, unsigned count);
    struct ibv_qp *(*create_qp)(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes);
    int (*modify_qp)(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask);
    int (*destroy_qp)(struct ibv_qp *qp);
    const char *(*wc_status_str)(enum ibv_wc_status status);
    /* An older library lacks these. */
    struct ibv_mr *(*reg_mr_iova2)(struct ibv_pd *domain, void *address, size_t bytes, uint64_t iova, unsigned access);
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *domain, uint64_t offset, size_t bytes, uint64_t iova, int fd,
                                    int access);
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
};

struct ib_port {
    char name[72]; /* as in "mlx5_0:1" */
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_comp_channel *channel; /* it is in the endpoint's epoll set */
    uint8_t number, gid_index;
    struct qp_address address; /* but for a queue pair's number */
    uint64_t max_bytes;
};

struct ib_ports {
    int count;
    struct ib_port at[MAX_ADAPTERS];
    bool relaxed;
    struct region flush_target;  /* a little of the GPU's memory, if receives there need a flush */
    struct ibv_qp_attr settings; /* what NCCL_IB_* say of a queue pair */
};

/* Opens the rank's share of the active ports, and fills in the traits. TUTTI_ERROR_UNSUPPORTED, with the reason, if
 * there is none. Call ib_ports_close() whatever the result. */
tutti_status ib_ports_open(struct transport *transport, struct ib_ports *ports, char reason[REASON_BYTES]);
void ib_ports_close(struct ib_ports *ports);

/* Registers the region with every port. False, with errno, if one refuses. */
bool ib_ports_pin(const struct transport *transport, const struct ib_ports *ports, struct region *region);
void ib_ports_unpin(struct region *region);

enum qp_role { QP_SENDS, QP_RECEIVES, QP_FLUSHES };

/* A reliable queue pair for `depth` pieces, ready to take receives; NULL, with errno, if that fails. `*inline_bytes` is
 * what a request may hold. */
struct ibv_qp *qp_create(const struct ib_ports *ports, const struct ib_port *port, struct ibv_cq *queue,
                         enum qp_role role, int depth, uint32_t *inline_bytes);

/* 0, or an errno. */
int qp_connect(const struct ib_ports *ports, const struct ib_port *port, struct ibv_qp *qp,
               const struct qp_address *peer);

#endif
