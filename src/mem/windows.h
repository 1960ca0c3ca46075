/* A communicator's symmetric buffers, which are windows that are registered, and users' channels on them. Init owns
 * the table. The user owns a buffer, and runs kernels on it where we cannot see them; so it outlives the table, whose
 * end only stops its channels. */
#ifndef TUTTI_MEM_WINDOWS_H
#define TUTTI_MEM_WINDOWS_H

#include "mem/regions.h"
#include "mem/window.h"
#include "tutti_channels.h"

/* The first four never change, and other files may read them. */
struct tutti_symmetric {
    struct window window;
    unsigned generation;  /* as in the context */
    unsigned number;      /* among its communicator's, from 1 */
    int size;             /* of the communicator */
    tutti_region *region; /* NULL where calls on it are staged */

    /* Under the lock. */
    struct windows *windows; /* NULL once that has stopped */
    struct tutti_symmetric *next;
    struct channel_set *sets;
};

/* Why a user's kernel or its port gave up; or, with `is_late`, only for whom a kernel has waited long. */
struct channel_fault {
    tutti_status status;
    int reason; /* a TUTTI_REASON_*, or 0 */
    int peer, index;
    bool is_late;
    const char *cause; /* for a misuse or a port's failure; NULL for a wait */
};

/* It borrows both, and uses them from the first buffer on. NULL if there is no memory. */
struct windows *windows_create(const struct mem_context *context, struct regions *regions);

/* Poll once more before this, and free() the table after the bootstrap has been left. NULL is allowed. */
void windows_stop(struct windows *windows);

/* Passes the status page's clock, the departures and `stopped` on to users' kernels. True if there is something to
 * report: their first fault, whose `cause` lasts as long as the table, or else a long wait. That fault is given again
 * until a call says `stopped`, so that no thread misses it while another is reporting it. Any thread. */
bool windows_poll(struct windows *windows, bool stopped, struct channel_fault *fault);

/* What our own kernels are told: of a rank in another domain, only after its last data. Any thread. */
bool windows_peer_is_gone(const struct mem_context *context, int peer);

/* Collective. The buffer is on the user's memory, or on new memory if the address is NULL. */
tutti_status symmetric_create(struct windows *windows, struct mapping memory, struct deadline deadline,
                              tutti_symmetric **made);
void symmetric_destroy(tutti_symmetric *buffer);

/* Gives the context's owner if the table is still there and `hold`, which must keep it so, succeeds; or else NULL. */
void *symmetric_hold_owner(const tutti_symmetric *buffer, bool (*hold)(void *owner));

/* Collective, while the owner is held. */
tutti_status symmetric_open_channels(tutti_symmetric *buffer, unsigned kinds, int count, struct deadline deadline,
                                     tutti_channels *channels);

#endif
