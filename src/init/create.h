/* The making of a communicator, from an id or from a parent. It runs on the caller's thread, or on one of its own if
 * the communicator is non-blocking or the call is in a group. */
#ifndef TUTTI_INIT_CREATE_H
#define TUTTI_INIT_CREATE_H

#include "tutti.h"

struct job;

/* Both take over the makings. This one runs them side by side, and waits for those of blocking communicators. */
tutti_status init_jobs_run(struct job **jobs, int count);
void init_jobs_cancel(struct job **jobs, int count, tutti_status status, const char *cause);

/* Stops the making of the communicator's children. */
void init_jobs_stop(tutti_comm *parent);

/* Stops those that wait for a rank which has left the parent, and so will never join. */
void init_jobs_stop_hopeless(tutti_comm *parent);

#endif
