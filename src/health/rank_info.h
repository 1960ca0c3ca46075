/* What the modules of health/ know of the rank that they watch. health.c fills it in as init goes on, and they only
 * read it. What it points to is init's, but for the departures. */
#ifndef TUTTI_HEALTH_RANK_INFO_H
#define TUTTI_HEALTH_RANK_INFO_H

#include <stdatomic.h>

#include "abi/plan.h"
#include "bootstrap/bootstrap.h"
#include "device/device.h"
#include "health/departures.h"
#include "topo/placement.h"

struct rank_info {
    struct device *device;
    const tutti_options *options;
    const char *made_by;

    /* From health_list(). */
    int rank, size;
    int message_tag;

    /* From health_prepare(). */
    struct queue *queue;
    struct status_page *status_page;
    struct departures *departures;

    /* From health_start(). */
    struct bootstrap *bootstrap;
    const struct placement *placement;
    const struct context *context;

    /* From health_set_ready(), whose store of `ready` shows all the fields to a thread that loads it. */
    struct remote_port *remote_port; /* NULL if there is one domain */
    atomic_bool ready;
};

#endif
