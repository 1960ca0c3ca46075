/* Answers the questions of health/status_format.h, passes them on, and asks them for this process's own slow waits.
 * While a process has communicators, one thread does that for them all. No call waits for it, and a communicator for
 * which it cannot be started works all the same. */
#ifndef TUTTI_HEALTH_STATUS_SERVER_H
#define TUTTI_HEALTH_STATUS_SERVER_H

#include "health/rank_info.h"

/* A communicator, as the server knows it. It starts as zeros, and the fields are the server's. */
struct listing {
    const struct rank_info *info;
    struct listing *next;     /* under the server's lock */
    atomic_int holders;       /* the server's decrement pairs with the load in status_server_remove() */
    atomic_int messages, log; /* work for the server, stored before it is woken */
};

void status_server_add(struct listing *listing, const struct rank_info *info);

/* Whether or not it was added. Afterwards the server reads nothing of the communicator. */
void status_server_remove(struct listing *listing);

/* For each bootstrap message with the rank's `message_tag`. */
void status_server_note_message(struct listing *listing);

/* Has a survey follow the process's waits, and gives each waiting rank's diagnosis its verdict. Does not wait. */
void status_server_survey(void);

/* Logs the rank's record, unless that takes more than a moment. */
void status_server_log(struct listing *listing);

#endif
