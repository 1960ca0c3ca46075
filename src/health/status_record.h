/* What a rank says of itself: the call that it is in, whom it waits for, and its last calls. */
#ifndef TUTTI_HEALTH_STATUS_RECORD_H
#define TUTTI_HEALTH_STATUS_RECORD_H

#include "health/rank_info.h"
#include "health/status_format.h"

/* Fills in all but `communicator`. Takes no lock. It may poll a waiting kernel for some milliseconds, and may wait for
 * the GPU's driver. */
void status_record_gather(const struct rank_info *info, struct status_record *record);

void status_record_log(const struct status_record *record);

#endif
