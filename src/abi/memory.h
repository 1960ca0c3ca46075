/* The memory that kernels work with: the heap that peers write, the state that only this rank's kernels touch, and the
 * status page that they share with the host. */
#ifndef TUTTI_ABI_MEMORY_H
#define TUTTI_ABI_MEMORY_H

#include <assert.h>
#include <stdalign.h>

#include "abi/program.h"
#include "abi/signature.h"

/* A packet's flag is the low bits of its call's sequence number, under a set bit. */
#ifdef TUTTI_TEST_HOOKS
#define FLAG_PERIOD (UINT32_C(1) << 10)
#else
#define FLAG_PERIOD (UINT32_C(1) << 31)
#endif

/* ---- The heap's header. Every word has one writer, and each writer has a cache line to itself. ---- */

struct call_header {
    alignas(64) struct signature signature;
    uint64_t scale;      /* valid in a scaled sum */
    uint64_t send, recv; /* valid with SIGNATURE_MAPPED: the writer's buffers, as the reader has mapped them */
};

struct counter {
    alignas(64) uint64_t value;
};

struct lane_head {
    alignas(64) uint64_t labels[LANE_SLOTS]; /* the size and type of each slot's message, above a tag of its step */
};

/* Of plans. There are too many for a line each. */
struct channel_counts {
    struct {
        alignas(32) uint64_t value;
    } messages[MAX_CHANNELS], credits[MAX_CHANNELS];
};

struct heap {
    struct counter withdrawn[MAX_RANKS]; /* not 0: that rank has failed, and its buffers are its user's again */
    struct call_header calls[CALL_SLOTS][MAX_RANKS];
    struct lane_head heads[MAX_RANKS][MAX_LANES];
    struct counter rounds[MAX_TEAMS][MAX_RANKS];
    struct counter credits[MAX_RANKS][MAX_LANES];
    struct channel_counts channels[2];
    struct counter
        released; /* the token of the latest call in which the domain's first rank has heard from all domains */
};
static_assert(sizeof(struct heap) <= HEAP_HEADER_BYTES, "the header overlaps the packets");

/* ---- The status page, in host memory. Kernels look at it only when a wait is slow. ---- */

/* Kernels know a peer by its number in their domain, or else by its rank in the communicator with this bit. What they
 * tell the host is always the rank. */
enum { REMOTE = MAX_COMM_RANKS };

enum fault_kind {
    FAULT_NONE,
    FAULT_ABORTED,
    FAULT_GONE,
    FAULT_MISMATCH,
    FAULT_TIMEOUT,

    /* In this rank's own input. The two halves of `theirs.count` say more. */
    FAULT_EXPERT, /* a token, above an id of its that is no expert's */
    FAULT_TOKENS, /* the tokens of a dispatch, above those of its combine */
    FAULT_COUNTS, /* 1 for those of sends, above the first rank whose count does not fit */
};

struct fault {
    uint64_t kind; /* written last */
    uint64_t peer;
    uint64_t sequence;
    struct signature mine, theirs;
};

enum { ALARM_ABORT = 1, ALARM_GONE = 2 };

/* A rank's entry in `gone` counts up to this, in about a third of a second. */
enum { LONG_GONE = 4 };

/* Every slow wait writes one of these again and again, for the host: that of its peer and, in a message, its direction.
 * Several may write the same at once, so the signature's tags hold the low bits of the peer. */
struct slow_wait {
    struct signature call;
    uint64_t whom;  /* sequence << 32 | peer + 1 */
    uint64_t times; /* how long it has lasted << 32 | the host's clock; in nanoseconds >> WAIT_TIME_SHIFT */
};

enum { WAIT_SLOTS = 16, WAIT_TIME_SHIFT = 20 };

struct status_page {
    uint64_t alarm;           /* the host's: bits that only ever get set */
    uint64_t gone[MAX_RANKS]; /* the host's, set before ALARM_GONE: that member of the domain will write no more */
    uint64_t clock;           /* the host's clock_now(), as of its latest tick */
    uint64_t awaits_late;     /* the host's: not 0 while the timeout does not apply, since the peers are only late */
    struct fault fault;       /* the kernels' first */
    uint64_t late;   /* the kernels' latest wait of over `late_after`: sequence << 24 | collective << 16 | rank + 1 */
    uint64_t waited; /* the kernels' copy of the state's */
    uint64_t launch; /* of the kernels' latest slow wait, from 0 */
    struct slow_wait waits[WAIT_SLOTS];
};

/* ---- The state, in device memory, so that graph replays and eager calls can mix. Counters wrap. ---- */

/* All blocks hold the same values between launches. A copy each spares them from counting who has finished. */
struct progress {
    alignas(64) uint64_t sequence; /* of the next collective */
    uint64_t owner;                /* unless it is their context's, kernels only poison their outputs */
    uint64_t round;                /* staged rounds so far */
    uint64_t launches;
};

/* The owner of a state whose communicator has failed or is gone. A graph may outlive it, and even see the state go to
 * another. */
#define NO_OWNER UINT64_MAX

enum { MAX_REGIONS = 1024, STATE_TABLE_BYTES = 64 << 10 };

struct state {
    uint64_t given_up; /* not 0: one wait was given up, so all others end too */
    uint64_t poisoner; /* the last launch in which a block took that task */
    struct status_page *status_page;
    uint64_t timeout, late_after; /* nanoseconds */
    uint32_t spins;               /* a CPU's polls before it yields */
    uint32_t isa;                 /* a CPU's enum fold_isa */
    char *heaps[MAX_RANKS];
    uint16_t ranks[MAX_RANKS]; /* of the domain's members, in the communicator */

    /* Where there are other domains. */
    uint64_t tickets[2];               /* of the remote port's FIFO */
    uint64_t arrivals;                 /* teams that have finished this launch */
    bool (*assist)(void *remote_port); /* a CPU's: see remote_port_assist() */
    void *remote_port;

    uint64_t looked_at, waited; /* when a slow wait last looked around, and the nanoseconds in which any was slow */

    struct progress progress[MAX_BLOCKS];
    uint64_t sent[MAX_RANKS][MAX_LANES], received[MAX_RANKS][MAX_LANES];
    uint64_t generations[MAX_REGIONS]; /* how often each slot for a registered region was vacated under a graph */
    alignas(16) char table[STATE_TABLE_BYTES]; /* of a launch with many messages, if it fits */
};

#endif
