/* Users' channels on a window: lays out the memory of tutti_device/layout.h, and reads what kernels report there.
 * A set is what one tutti_channels_open() makes. The caller owns its sets, as a list that it guards with a lock. */
#ifndef TUTTI_MEM_CHANNELS_H
#define TUTTI_MEM_CHANNELS_H

#include "base/error.h"
#include "mem/window.h"
#include "tutti_device/layout.h"

struct channel_set;

/* Why a user's kernel or its port gave up; or, with `is_late`, only for whom a kernel has waited long. */
struct channel_fault {
    tutti_status status;
    int reason; /* a TUTTI_REASON_*, or 0 */
    int peer, index;
    bool is_late;
    const char *cause; /* for a misuse or a port's failure; NULL for a wait */
};

/* Collective. `number` counts the communicator's sets. `*opened` is a list of one, and is set only on success. The
 * context must last until channels_stop(), and the window until channels_free(). */
tutti_status channels_open(const struct mem_context *context, struct window *window, unsigned kinds, int count,
                           unsigned number, struct deadline deadline, struct channel_set **opened,
                           tutti_channels *channels);
void channels_prepend(struct channel_set **sets, struct channel_set *set);

/* The first fault in the list. Its `cause`, if it has one, is written to `text`. */
bool channels_find_fault(const struct channel_set *sets, struct channel_fault *fault, char text[STATUS_TEXT_BYTES]);

/* Tells the kernels the time, who is gone and whether to stop. Sets `*late` if one has waited long since last time. */
void channels_update(struct channel_set *sets, bool stopped, struct channel_fault *late);

/* Makes waits fail, and ports stop. Kernels may go on running until channels_free(). */
void channels_stop(struct channel_set *sets);
void channels_free(struct channel_set *sets);

#endif
