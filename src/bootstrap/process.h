/* Whether a peer's process is still there. Sockets cannot tell, since a forked child keeps them open. All the
 * communicators of this process share one watch, and so one descriptor, for each other process. Any thread may call. */
#ifndef TUTTI_BOOTSTRAP_PROCESS_H
#define TUTTI_BOOTSTRAP_PROCESS_H

#include <stdbool.h>
#include <stdint.h>

/* As it travels between ranks. */
struct process_id {
    int32_t pid;
    uint32_t space; /* the PID namespace; 0 if unknown */
};

struct process;

struct process_id process_self(void);

/* NULL if the process cannot be watched from `self`, as in another PID namespace. The functions below allow NULL. */
struct process *process_watch(struct process_id self, struct process_id other);

/* A zombie has ended; a stopped process has not. */
bool process_has_ended(struct process *process);

/* By a signal or a debugger. False for NULL. It reads /proc, so it is for messages only. */
bool process_is_stopped(struct process *process);

void process_release(struct process *process);

#endif
