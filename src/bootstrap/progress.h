/* Assembles the modules of a bootstrap, and runs its progress thread, which hands each message to its
 * module and brings the ticks. All of this is called without the lock. */
#ifndef TUTTI_BOOTSTRAP_PROGRESS_H
#define TUTTI_BOOTSTRAP_PROGRESS_H

#include "bootstrap/agreement.h"
#include "bootstrap/all_gather.h"
#include "bootstrap/join.h"
#include "bootstrap/lineage.h"
#include "bootstrap/notices.h"

/* What callers use, until progress_destroy(). */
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

/* Before the join, so that afterwards the peers can be told of any failure. NULL if there is no memory. */
struct progress_thread *progress_create(const struct joiner *joiner, const struct bootstrap_events *events,
                                        struct bootstrap_modules *modules);

/* Takes over what the join gave, starts the thread, and waits until this rank can reach its neighbours. */
tutti_status progress_start(struct progress_thread *progress, const struct joined *joined, struct deadline deadline);

/* After progress_start(), even a failed one: says goodbye, and waits briefly for that to arrive on other hosts. */
void progress_leave(struct progress_thread *progress, const char *how);

/* NULL is allowed. */
void progress_destroy(struct progress_thread *progress);

#endif
