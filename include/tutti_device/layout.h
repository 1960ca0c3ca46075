/* Part of tutti_device.h: the memory that the library lays out and users' kernels read. It is compiled into those
 * kernels, so none of it changes without a new TUTTI_CHANNELS_VERSION, and the library goes on serving the old ones. */
#ifndef TUTTI_DEVICE_LAYOUT_H
#define TUTTI_DEVICE_LAYOUT_H

#include "queue.h"

#define TUTTI_CHANNELS_VERSION 1

enum { TUTTI_MEMORY_CHANNELS = 1, TUTTI_PORT_CHANNELS = 2, TUTTI_SWITCH_CHANNELS = 4 };

/* One end of one channel. The counts only grow, and live with the kernel, so a graph can replay it. */
typedef struct tutti_counters {
    tutti_u64 arrived, unused[7];      /* the peer's signals; only the peer or its proxy writes it */
    tutti_u64 sent, awaited, spare[6]; /* this rank's signals and waits */
} tutti_counters;

/* From this rank to one other. Each run of counters has those of the memory channels, the switch's and the ports'. */
typedef struct tutti_route {
    char *data;             /* the peer's copy of the buffer, or NULL if it is in another domain */
    tutti_counters *theirs; /* likewise */
    tutti_counters *ours;
    const tutti_counters *ports; /* where the signals of port channels arrive */
} tutti_route;

/* Why a kernel gave up. A report is peer << 32 | index << 8 | reason. */
enum {
    TUTTI_REASON_STOPPED = 1,
    TUTTI_REASON_GONE = 2,
    TUTTI_REASON_TIMEOUT = 3,
    TUTTI_REASON_NO_CHANNEL = 4,
    TUTTI_REASON_RANGE = 5,
    TUTTI_REASON_PACKET = 6,
};

/* In host memory, where kernels look only once a wait is slow. A word for each rank follows it: the host's, and not 0
 * if that rank will write no more. */
typedef struct tutti_monitor {
    tutti_u64 stop;                /* the host's: not 0 if all waits must end */
    tutti_u64 timeout, late_after; /* nanoseconds */
    tutti_u64 fault;               /* the kernels' report, or 0 */
    tutti_u64 late;                /* their latest about a wait of over `late_after` */
    tutti_u64 clock;               /* the host's: nanoseconds in which the process has run, in steps of 0.1 s */
    tutti_u64 spare[2];
} tutti_monitor;

/* What tutti_channels_open() fills in and a kernel takes by value. Kernels may read the fields up to `bytes`. */
typedef struct tutti_channels {
    tutti_u32 version;
    tutti_u32 kinds;
    int rank, size;
    int count; /* of each kind, to each rank */
    int reserved;
    char *data; /* this rank's copy of the buffer */
    tutti_u64 bytes;

    const tutti_route *routes; /* for each rank */
    tutti_monitor *monitor;
    char *multicast; /* the buffer's address in the switch, or NULL if that is emulated */
    tutti_queue queue;
} tutti_channels;

#define TUTTI_CHANNELS_INIT {TUTTI_CHANNELS_VERSION, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, {0, 0, 0, 0}}

#endif
