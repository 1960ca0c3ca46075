/* The one record of a fault in a running call, and its message. Our kernels, users' kernels, the watchdog and the host
 * all produce this record, and health.c reports it. */
#ifndef TUTTI_HEALTH_FAULT_H
#define TUTTI_HEALTH_FAULT_H

#include "base/error.h"
#include "health/rank_info.h"

struct fault_record {
    struct fault wait; /* that failed. On a channel, only `kind` and `peer` are set */
    bool on_channel;   /* a user's kernel waited, and not one of ours */
    int channel;

    /* For a fault that is no failed wait, its finder gives the message. Otherwise `cause` is NULL. */
    tutti_status status;
    const char *cause;
};

/* Writes the message, and returns the status that goes with it. It may quote the communicator's first cause. */
tutti_status fault_format(const struct fault_record *fault, const struct rank_info *info, char text[STATUS_TEXT_BYTES]);

/* For the end of a message about a long wait of our kernels: who holds it up, or "". Returns `text`. */
const char *fault_late_hint(const struct rank_info *info, char text[STATUS_TEXT_BYTES]);

#endif
