/* Answers `tutti status` (health/status_format.h). While a process has communicators, one thread does that for them
 * all. No call waits for it, and a communicator for which it cannot be started works all the same. */
#ifndef TUTTI_HEALTH_STATUS_SERVER_H
#define TUTTI_HEALTH_STATUS_SERVER_H

#include "health/rank_info.h"

/* A communicator, as the server knows it. It starts as zeros, and the fields are the server's. */
struct listing {
    const struct rank_info *info;
    uint64_t id_hash;
    struct listing *next;     /* under the server's lock, like `number` */
    uint64_t number;          /* rises with each that is added */
    atomic_int holders;       /* the server's decrement pairs with the load in status_server_remove() */
    atomic_int messages, log; /* work for the server, stored before it is woken */
};

void status_server_add(struct listing *listing, const struct rank_info *info, const tutti_id *id);

/* Whether or not it was added. Afterwards the server reads nothing of the communicator. */
void status_server_remove(struct listing *listing);

/* For each bootstrap message with the rank's `message_tag`. */
void status_server_note_message(struct listing *listing);

/* Logs the rank's record, unless that takes more than a moment. */
void status_server_log(struct listing *listing);

#endif
