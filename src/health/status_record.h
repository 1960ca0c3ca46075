/* What a rank says of itself: the call that it is in, whom it waits for, and its last calls. */
#ifndef TUTTI_HEALTH_STATUS_RECORD_H
#define TUTTI_HEALTH_STATUS_RECORD_H

#include "init/comm.h"

/* Takes no lock. It may watch a waiting kernel for some milliseconds, and may wait for the GPU's driver. */
void record_gather(tutti_comm *comm, struct rank_record *record);

void record_log(const struct rank_record *record);

#endif
