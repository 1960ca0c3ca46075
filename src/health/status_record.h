/* What a process says of its ranks: the calls that they are in, whom they wait for, and their last calls. */
#ifndef TUTTI_HEALTH_STATUS_RECORD_H
#define TUTTI_HEALTH_STATUS_RECORD_H

#include "health/rank_info.h"
#include "health/status_format.h"

struct own_rank {
    const struct rank_info *info;
    struct status_record record;
    struct batch_place running; /* of its wait */
};

/* For all the ranks of this process, the oldest last: fills in what follows `info`. It may wait for the GPU's driver.
 */
void status_record_gather(struct own_rank *ranks, size_t count);

/* For a peer of `info`, which is one of those ranks. False if the peer can answer for itself. */
bool status_record_for_peer(const struct own_rank *ranks, size_t count, const struct rank_info *info, int peer,
                            struct status_record *record);

void status_record_log(const struct status_record *record);

#endif
