/* Runs calls. A job is what one communicator has to do for one call, or for one group. */
#ifndef TUTTI_API_ENQUEUE_H
#define TUTTI_API_ENQUEUE_H

#include "algo/request.h"

struct job {
    tutti_comm *comm; /* the caller is one of its users */
    const struct request *requests;
    int collectives, count; /* the collectives come first, and the rest are messages */

    /* The rest starts as zeros. */
    int turn; /* it runs after the jobs with a lower one */
    int done;
    int64_t place; /* in an all_to_all_v */
    struct flows flows;
    tutti_status status;
    void *stream;
    uint64_t capture;
};

/* Runs the jobs side by side. After a fault in the use of streams or messages, none has run. */
tutti_status jobs_run(struct job *jobs, int count);

/* Predicts that. */
tutti_status jobs_estimate(struct job *jobs, int count, double *microseconds);

#endif
