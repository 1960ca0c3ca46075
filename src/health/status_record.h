/* What a rank says of itself: the call that it is in, whom it waits for, and its last calls. */
#ifndef TUTTI_HEALTH_STATUS_RECORD_H
#define TUTTI_HEALTH_STATUS_RECORD_H

#include "health/history.h"
#include "health/rank_info.h"
#include "health/status_format.h"

/* Fills in all but `communicator`. `cause` is read only if `status` is a failure, and `history` once the rank is ready.
 * Takes no lock. It may watch a waiting kernel for some milliseconds, and may wait for the GPU's driver. */
void status_record_gather(const struct rank_info *info, const struct history *history, tutti_status status,
                          const char *cause, struct status_record *record);

void status_record_log(const struct status_record *record);

#endif
