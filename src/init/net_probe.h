/* Sends checked data through the network before a call depends on it. Each rank puts a pattern from its staging slots
 * into those of two ranks in the next domain: the one on its rail, and the next if that has another adapter. */
#ifndef TUTTI_INIT_NET_PROBE_H
#define TUTTI_INIT_NET_PROBE_H

#include "base/error.h"
#include "init/comm.h"

enum { ADAPTER_NAME_BYTES = 64 };

/* A rank's transport and adapters, as in its traits. */
struct adapter_name {
    char text[ADAPTER_NAME_BYTES];
};

/* The same on all ranks, but for the cause. */
struct net_verdict {
    enum { NET_WORKS, NET_FAILS_ACROSS_RAILS, NET_FAILS } outcome;
    char cause[STATUS_TEXT_BYTES]; /* "" unless this rank has seen that failure */
};

/* Before the port's peer info is handed out. `*signals` is for net_probe_run(). Unless it is NULL, the caller
 * deregisters REMOTE_PORT_PROBE and frees it. */
tutti_status net_probe_prepare(tutti_comm *comm, _Atomic uint64_t **signals);

/* Collective, on a port that is started. `adapters` is by rank. If the network works, the slots are zeros again;
 * any other port is only good for closing. A status of failure is one that no other
 * network would cure. */
tutti_status net_probe_run(tutti_comm *comm, const struct adapter_name *adapters, const _Atomic uint64_t *signals,
                           bool crosses_rails, struct deadline deadline, struct net_verdict *verdict);

#endif
