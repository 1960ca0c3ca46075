/* A communicator's windows: its regions, and its symmetric buffers, which are windows that are registered and can have
 * channels. Init owns the set. The user owns a symmetric buffer, and runs kernels on it where we cannot see them; so it
 * outlives the set, whose end only stops its channels. */
#ifndef TUTTI_MEM_WINDOWS_H
#define TUTTI_MEM_WINDOWS_H

#include "mem/channels.h"
#include "mem/regions.h"
#include "tutti_channels.h"

struct windows;

/* The set is made before the bootstrap, whose events use it. It is started, with a copy of `context`, once the domains
 * are final and before init's last collective step. */
tutti_status windows_create(struct windows **windows);
void windows_start(struct windows *windows, const struct mem_context *context);

/* Poll once more before these, and leave the bootstrap between them. NULL is allowed. */
void windows_stop(struct windows *windows);
void windows_destroy(struct windows *windows);

struct regions *windows_regions(const struct windows *windows);

/* A message for the registrar has come. It does not block. */
void windows_note_message(struct windows *windows);

/* Passes the status page's clock, the departures and `stopped` on to users' kernels. True if there is something to
 * report: their first fault, whose `cause` lasts as long as the set, or else a long wait. That fault is given again
 * until a call says `stopped`, so that no thread misses it while another is reporting it. Any thread. */
bool windows_poll(struct windows *windows, bool stopped, struct channel_fault *fault);

/* Collective. The buffer is on the user's memory, or on new memory if the address is NULL. */
tutti_status symmetric_create(struct windows *windows, struct mapping memory, struct deadline deadline,
                              tutti_symmetric **made);
void symmetric_destroy(tutti_symmetric *buffer);

/* What never changes. */
struct symmetric_info {
    unsigned generation; /* as in the context */
    unsigned number;     /* among its communicator's, from 1 */
    int size;            /* of the communicator */
    const struct window *window;
};
struct symmetric_info symmetric_info(const tutti_symmetric *buffer);

/* Gives the context's owner if the set is still there and `hold`, which must keep it so, succeeds; or else NULL. */
void *symmetric_hold_owner(const tutti_symmetric *buffer, bool (*hold)(void *owner));

/* Collective, while the owner is held. */
tutti_status symmetric_open_channels(tutti_symmetric *buffer, unsigned kinds, int count, struct deadline deadline,
                                     tutti_channels *channels);

#endif
