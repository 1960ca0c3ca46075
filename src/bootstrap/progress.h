/* Assembles the modules of a bootstrap that has joined, and runs its progress thread, which hands each message to its
 * module and brings the ticks. All of this is called without the lock. */
#ifndef TUTTI_BOOTSTRAP_PROGRESS_H
#define TUTTI_BOOTSTRAP_PROGRESS_H

#include "bootstrap/agreement.h"
#include "bootstrap/all_gather.h"
#include "bootstrap/join.h"
#include "bootstrap/lineage.h"
#include "bootstrap/notices.h"

/* What callers use. The progress owns it all. */
struct bootstrap_modules {
    struct session *session;
    struct tagged_messages *messages;
    struct membership *membership;
    struct notices *notices;
    struct all_gather *gather;
    struct agreement *agreement;
    struct lineage_node *lineage;
};

struct progress_thread;

/* Takes over all that `joined` holds, even if it fails. `events` may be NULL. */
tutti_status progress_create(const struct joiner *joiner, const struct joined *joined,
                             const struct bootstrap_events *events, struct progress_thread **progress,
                             struct bootstrap_modules *modules);

/* Starts the thread, and waits until this rank can reach its neighbours. */
tutti_status progress_start(struct progress_thread *progress, struct deadline deadline);

/* Says goodbye, waits briefly for that to arrive on other hosts, and frees everything. */
void progress_leave(struct progress_thread *progress, const char *how);

#endif
