/* Symmetric buffers and their channels (tutti_channels.h). Users' kernels run where we cannot see them, so a buffer
 * outlives its communicator: that one's end only stops the channels. */
#ifndef TUTTI_MEM_SYMMETRIC_H
#define TUTTI_MEM_SYMMETRIC_H

#include "init/comm.h"
#include "mem/window.h"

/* What one tutti_channels_open() made. */
struct channel_set {
    struct channel_set *next;
    struct heaps counters;
    struct pinned monitor;
    struct carrier *carrier;
    unsigned kinds;
    int count;
    bool fault_seen;
};

struct tutti_symmetric {
    struct device *device;
    unsigned generation; /* its communicator's */
    int rank, size;
    size_t bytes;
    unsigned number; /* among its communicator's, from 1 */
    struct heaps copies;
    int member;  /* this rank's place in `copies` */
    char **data; /* the same by rank, with NULL for other domains */
    struct multicast *multicast;
    char *in_switch; /* once it is bound to that */

    /* Under symmetric.c's lock. */
    tutti_comm *comm; /* NULL once that has ended */
    struct tutti_symmetric *next;
    struct channel_set *sets;
};

/* Collective. It is not listed with the communicator, and has no `comm`. `*made` is to be freed in any case. */
tutti_status symmetric_make(tutti_comm *comm, size_t bytes, struct deadline deadline, tutti_symmetric **made);
void symmetric_free(tutti_symmetric *buffer);

/* Like comm_enter(), for the buffer's communicator, and for a call that sets something up with the peers. */
tutti_status symmetric_enter(tutti_symmetric *buffer, const char *call, tutti_comm **comm, struct deadline *deadline);
tutti_status symmetric_leave(tutti_comm *comm, tutti_status status);

/* Collective. Fails on every rank unless all bring the same text, which is as in "tutti_channels_open(count 2)". */
enum { SET_UP_TEXT_BYTES = 96 };
tutti_status symmetric_match(tutti_comm *comm, const char text[SET_UP_TEXT_BYTES], struct deadline deadline);

void symmetric_add_set(tutti_symmetric *buffer, struct channel_set *set);

/* At the communicator's end. */
void symmetric_orphan(tutti_comm *comm);

/* ---- channels.c ---- */

/* Collective. Makes the set, which starts as zeros but for `kinds` and `count`, and is freed in any case. */
tutti_status channels_make(tutti_comm *comm, tutti_symmetric *buffer, struct channel_set *set, struct deadline deadline,
                           tutti_channels *channels);
void channels_free(struct device *device, struct channel_set *set);
bool channels_watch(tutti_comm *comm, const tutti_symmetric *buffer, struct channel_set *set, bool stopped,
                    struct channel_fault *fault);
void channels_stop(struct channel_set *set);

#endif
