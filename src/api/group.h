/* The calling thread's group: the calls that wait for tutti_group_end(). The thread owns it. */
#ifndef TUTTI_API_GROUP_H
#define TUTTI_API_GROUP_H

#include "init/job.h"

struct task;

bool group_is_open(void);

/* The first copies the task and its arrays. The second takes over the init job, unless it fails. */
tutti_status group_add_task(tutti_comm *comm, const struct task *task);
tutti_status group_add_init_job(struct job *job);

/* A collective call that waits for its peers on the host. `run` is called by a user of the communicator. */
struct step {
    tutti_comm *comm;
    const char *call;
    tutti_status (*run)(tutti_comm *comm);
};

/* Runs it now; or at the end of the open group, beside those of other communicators. */
tutti_status group_run_step(struct step step);

/* Passes `status` on. A failure, with the thread's last error, fails the open group too. */
tutti_status group_note(tutti_status status);

#endif
