/* The INFO lines that tools look for in NCCL's log, in its words and under its subsystems. A line is written only where
 * it is true of Tutti. docs/clients.md lists them. */
#ifndef TUTTI_INIT_LOG_LINES_H
#define TUTTI_INIT_LOG_LINES_H

#include "init/comm.h"

struct task;
struct kernel_launch;

/* The parts of "Init timings". */
enum init_phase {
    INIT_KERNELS,
    INIT_ALLOC,
    INIT_BOOTSTRAP,
    INIT_ALLGATHERS,
    INIT_TOPO,
    INIT_GRAPHS,
    INIT_CONNECTIONS,
    INIT_REST,
    INIT_PHASES
};

/* Once the ranks have joined. */
void log_init_start(const tutti_comm *comm);

/* Once this rank's network is open, before the peers' are compared with it. */
void log_network(const struct net_traits *traits);

/* The layout, the transport to each peer, the channels, and the seconds that each phase took. */
void log_init_complete(const tutti_comm *comm, const double seconds[INIT_PHASES]);

void log_destroy_complete(const tutti_comm *comm, bool aborted);

/* The TUNING line of a collective, once its launch is built. */
void log_choice(const struct task *task, const struct kernel_launch *launch);

#endif
