/* Answers `tutti status` (health/status_format.h). While a process has communicators, one thread does that for them
 * all. No call waits for it, and a communicator for which it cannot be started works all the same. */
#ifndef TUTTI_HEALTH_STATUS_SERVER_H
#define TUTTI_HEALTH_STATUS_SERVER_H

#include "health/rank_info.h"
#include "health/status_format.h"

/* A communicator, as the server knows it. */
struct listing;

/* The server's thread calls `gather`, which is as status_record_gather(). NULL if there is no memory. The caller frees
 * it with free(). */
struct listing *listing_create(const struct rank_info *info, void (*gather)(void *user, struct status_record *),
                               void *user);

void status_server_add(struct listing *listing, const tutti_id *id);

/* Whether or not it was added. Afterwards the server reads nothing of the communicator. */
void status_server_remove(struct listing *listing);

/* For each bootstrap message with the rank's `message_tag`. */
void status_server_note_message(struct listing *listing);

/* Logs the rank's record, unless that takes more than a moment. */
void status_server_log(struct listing *listing);

#endif
