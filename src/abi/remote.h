/* The words of a rank's remote port (proxy/remote_port.h). They are in host memory. Peers set them through the network,
 * so each has one writer, and nothing is ever read from another rank's. */
#ifndef TUTTI_ABI_REMOTE_H
#define TUTTI_ABI_REMOTE_H

#include "abi/memory.h"
#include "tutti_device/queue.h"

enum { BARRIER_STAGES = 15 };
static_assert(1 << BARRIER_STAGES >= MAX_COMM_RANKS, "every rank may be a domain");

/* What the kernels tell their host, with no order between the words. */
struct remote_status {
    uint64_t ended, started;  /* counts of launches. The port reads the first */
    uint64_t begun, finished; /* the sequence number after that of the latest collective */
    struct signature call;    /* of the latest to begin, with its tag */
};

/* Then comes a struct remote_peer for each rank, and then a struct remote_lane for each lane of each. */
struct remote_words {
    struct remote_status status;
    alignas(64) uint64_t barriers[2][BARRIER_STAGES];
    alignas(64) uint64_t messages[2][MAX_CHANNELS], credits[2][MAX_CHANNELS];
};

/* The first four find a message that waits for a rank which is in a collective. All but `notice` hold a remote_mark().
 */
struct remote_peer {
    alignas(64) struct signature notice; /* the peer's: that collective */
    uint64_t awaited;                    /* the kernels', while a message to or from the peer is slow */
    uint64_t asked, answered;            /* the peer's host's; the second after `notice` */
    uint64_t gone;                       /* this host's: the peer will write no more, and what it wrote has come */
};

SHARED_FUNCTION uint64_t remote_mark(uint64_t sequence)
{
    return sequence << 1 | 1;
}

struct remote_lane {
    alignas(64) uint64_t labels[LANE_SLOTS]; /* the peer's: that of the piece in each slot, over a tag of its step */
    uint64_t credits, grant;                 /* the peer's; the second is the offset and the size of its slots */
    uint64_t sent, received;                 /* the kernels' */
};

/* A remote port, as kernels see it. */
struct remote {
    struct remote_words *words; /* NULL if the communicator is one domain */
    char *slots;
    tutti_queue queue;
    struct remote_layout layout;
    int32_t rank; /* in the communicator */
};

SHARED_FUNCTION struct remote_peer *remote_peer_at(struct remote_words *words, int rank)
{
    // NOLINTNEXTLINE(clang-analyzer-core.*): a rank that has a remote peer has these words
    return (struct remote_peer *)(words + 1) + rank;
}

SHARED_FUNCTION struct remote_lane *remote_lane_at(struct remote_words *words, const struct remote_layout *layout,
                                                   int rank, int lane)
{
    return (struct remote_lane *)remote_peer_at(words, (int)layout->ranks) + (rank << layout->lane_shift) + lane;
}

SHARED_FUNCTION uint64_t remote_word_bytes(const struct remote_layout *layout)
{
    return sizeof(struct remote_words) +
           layout->ranks * (sizeof(struct remote_peer) + (sizeof(struct remote_lane) << layout->lane_shift));
}

/* Every rank's words are laid out alike. */
SHARED_FUNCTION uint32_t remote_offset(const struct remote_words *words, const uint64_t *word)
{
    return (uint32_t)((const char *)word - (const char *)words);
}

#endif
