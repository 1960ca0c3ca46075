/* The words of the status page that end kernels' waits: that the communicator has failed, and who is gone. Any thread
 * may call at any time, even when there is no page, because an abort may race with init and with destroy. */
#ifndef TUTTI_HEALTH_ALARM_H
#define TUTTI_HEALTH_ALARM_H

#include "abi/memory.h"
#include "topo/placement.h"

struct alarm;

/* NULL if there is no memory. The caller frees it with free(). */
struct alarm *alarm_create(void);

/* Either may be NULL. Until the placement is final, kernels learn only that some rank is gone. */
void alarm_attach(struct alarm *alarm, struct status_page *status_page, const struct placement *placement);

void alarm_abort(struct alarm *alarm);
void alarm_mark_gone(struct alarm *alarm, int rank);

/* At each tick, while there is a page: counts how long each member has been gone. */
void alarm_tick(struct alarm *alarm);

#endif
