/* The calling thread's group: the calls that wait for tutti_group_end(). The thread owns it. */
#ifndef TUTTI_API_GROUP_H
#define TUTTI_API_GROUP_H

#include "init/job.h"

struct task;

bool group_is_open(void);

/* The first copies the task and its arrays. The second takes over the init job, unless it fails. */
tutti_status group_add_task(tutti_comm *comm, const struct task *task);
tutti_status group_add_init_job(struct job *job);

/* When a step of a group runs. Those that wait for their peers on the host come after the tasks, with a thread for each
 * communicator. */
enum step_turn { STEP_BESIDE, STEP_FIRST, STEP_LAST };

/* A call that is no task. `run` is called by a user of the communicator. */
struct step {
    tutti_comm *comm;
    const char *call;
    tutti_status (*run)(tutti_comm *comm, const struct step *step);
    enum step_turn turn;

    /* The arguments that it has. */
    bool puts;
    void *memory, *stream;
    size_t bytes, offset;
    int peer, count;
    tutti_window *window, **made;
};

/* Runs it now, or copies it into the open group. */
tutti_status group_run_step(const struct step *step);

/* Passes `status` on. A failure, with the thread's last error, fails the open group too. */
tutti_status group_note(tutti_status status);

#endif
