/* An init job makes a communicator, from an id or from a parent. It runs on the caller's thread, or on one of its own
 * if the communicator is non-blocking or the call is in a group. */
#ifndef TUTTI_INIT_JOB_H
#define TUTTI_INIT_JOB_H

#include "init/comm.h"

/* Where the id of a member that grows is from, in rising order of precedence. */
enum id_source { NO_ID, ID_KEPT, ID_GIVEN };

struct job {
    tutti_comm *parent;   /* NULL for one from an id */
    struct launch launch; /* a child's job finds its own; but a grow's comes with the size, and perhaps the id */
    bool splits, grows;
    enum id_source id_source;
    struct split_key {
        int color, key;
    } place;

    /* init_job_create() sets the rest. */
    tutti_comm *comm;
    bool nonblocking;
    int member_count;
    struct job *next; /* among the parent's */
    pthread_t thread;
    int members[]; /* the parent's ranks, in their new order */
};

/* Copies the request, and allocates the communicator. A shrink keeps all ranks but the `count` excluded ones. */
tutti_status init_job_create(const char *call, const struct job *request, const int *excluded, int count,
                             struct device *device, tutti_options options, struct job **created);

/* These free the jobs, but not their communicators, unless the rank joins no child. The second runs several side by
 * side, and waits for the blocking ones. */
tutti_status init_job_run(struct job *job);
tutti_status init_jobs_run(struct job **jobs, int count);
void init_jobs_cancel(struct job **jobs, int count, tutti_status status, const char *cause);

/* Stops the jobs of the communicator's children. */
void init_jobs_stop(tutti_comm *parent);

/* Frees a communicator whose handle has not been given out. */
void init_discard(tutti_comm *comm);

/* A rank that joins no child still takes part in the split, through a communicator that nobody gets. */
static inline bool init_job_is_hidden(const struct job *job)
{
    return job->splits && job->place.color == TUTTI_NO_COLOR;
}

static inline bool is_failure(tutti_status status)
{
    return status != TUTTI_OK && status != TUTTI_IN_PROGRESS;
}

#endif
