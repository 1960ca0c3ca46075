/* A communicator's health: its status and first cause, who has departed, and all that watches its calls. Kernels and
 * the watchdog find faults; this module reports them, and tells the kernels and the peers.
 *
 * Init owns it, and takes it through the steps below in their order. What init passes in must last until
 * health_close(). Any thread that is a user of the communicator may call the rest. */
#ifndef TUTTI_HEALTH_HEALTH_H
#define TUTTI_HEALTH_HEALTH_H

#include "abi/plan.h"
#include "bootstrap/bootstrap.h"
#include "device/device.h"
#include "topo/placement.h"

struct remote_port;
struct health;
struct history;
struct tracing;
struct windows;

/* On the bootstrap's thread, for the layers above. They must not block. */
struct health_callbacks {
    void *user;
    void (*tick)(void *user);
    void (*message)(void *user, int tag); /* for every bootstrap message */
};

/* ---- Its life ---- */

/* The status is TUTTI_IN_PROGRESS. `made_by` is the function that the user called. */
tutti_status health_create(struct device *device, const tutti_options *options, const char *made_by,
                           struct health_callbacks callbacks, struct health **created);

/* Shows the rank to `tutti status`, whose requests between ranks are bootstrap messages with this tag. */
void health_list(struct health *health, const tutti_id *id, int rank, int size, int message_tag);

/* Gives the events for bootstrap_join(). */
tutti_status health_prepare(struct health *health, struct queue *queue, struct bootstrap_events *events);

/* Once the domains are final. Starts tracing, which may set `context->trace`. */
void health_start(struct health *health, struct bootstrap *bootstrap, const struct placement *placement,
                  struct context *context);

/* Init has succeeded: the status becomes TUTTI_OK, unless there has been a failure. `remote_port` may be NULL. */
void health_set_ready(struct health *health, struct remote_port *remote_port, struct windows *windows);

/* With 1 when the making of a child begins, and with -1 when it ends. */
void health_count_child(struct health *health, int change);

/* These three follow whichever step init reached. The first comes before any part of the communicator is freed, and the
 * second after bootstrap_leave(), while the queue is still open. Until the third, only health_interrupt() and
 * health_cause() may still be called. */
void health_unlist(struct health *health);
void health_close(struct health *health);
void health_free(struct health *health);

/* ---- Its status ---- */

/* Reports what our kernels have found, and returns the status. A failure's cause becomes the thread's last error. */
tutti_status health_status(struct health *health);

/* The status as it stands, with no other effect; and a failure's cause. */
tutti_status health_peek(const struct health *health);
const char *health_cause(const struct health *health);

/* Whether init has succeeded, even if there has been a failure since. */
bool health_is_ready(const struct health *health);

/* Reports what our kernels and users' kernels have found, and tells the latter what is known. */
void health_poll(struct health *health);

/* Fails the communicator, unless it has failed already. Its kernels stop waiting, and its peers are told. */
void health_fail(struct health *health, tutti_status status, const char *cause);

/* The same for a fault that no call will return, which therefore goes to stderr too. */
void health_report(struct health *health, tutti_status status, const char *cause);

/* Only makes the kernels stop waiting. */
void health_interrupt(struct health *health);

/* ---- Its peers, from health_prepare() on ---- */

/* Fails the communicator if the peer of that send is known to be gone. A small send would never find that out. */
void health_check_destination(struct health *health, int peer, struct signature send);

/* Whether the rank has failed or left; and how it left, which completes "rank 2 ...", or NULL. */
bool health_has_departed(const struct health *health, int rank);
const char *health_how_left(const struct health *health, int rank);

/* Whether a wait has timed out, here or on a peer. */
bool health_saw_timeout(struct health *health);

/* The nanoseconds after which a kernel reports its wait. */
uint64_t health_late_after(const struct health *health);

/* ---- The heap, which other threads than the caller's hold while they copy to or from it ---- */

/* False while it is closed. */
bool health_hold_heap(struct health *health);
void health_drop_heap(struct health *health);

/* Around a suspension. The first waits for those that hold it. */
void health_close_heap(struct health *health);
void health_open_heap(struct health *health);

/* ---- For the call path, which keeps these from health_start() to health_close() ---- */

struct history *health_history(struct health *health);

/* NULL unless there is a trace or a profiler. */
struct tracing *health_tracing(const struct health *health);

#endif
