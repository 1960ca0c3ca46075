/* How the ranks of one communicator find each other, exchange small messages and descriptors, and learn who is gone.
 * None of this is on the path of a collective. This is the folder's one header for the layers above.
 *
 * Each bootstrap has a thread that receives messages and watches the peers, so sending never waits for the peer's
 * caller. Any thread may call; only bootstrap_leave() must not run beside another call on the same bootstrap. */
#ifndef TUTTI_BOOTSTRAP_BOOTSTRAP_H
#define TUTTI_BOOTSTRAP_BOOTSTRAP_H

#include <stddef.h>
#include <stdint.h>

#include "base/clock.h"
#include "bootstrap/types.h"
#include "sock/secret.h"
#include "tutti.h"

struct bootstrap;

/* Raises the process's soft limit of descriptors to its hard limit. */
void bootstrap_raise_descriptor_limit(void);

/* A thread listens for other hosts until the id has been used. The process must live until all have joined. */
tutti_status bootstrap_create_id(tutti_id *id);

/* The same, but the ranks meet at this process even if NCCL_COMM_ID names another place. */
tutti_status bootstrap_create_own_id(tutti_id *id);

/* What the launcher (tutti run, torchrun, mpirun, srun) says; with none, one rank. Every rank's k-th call gives the
 * same id, and different calls give different ones. */
struct launch {
    tutti_id id;
    int rank, size, local_rank;
};
tutti_status bootstrap_from_environment(struct launch *launch);

/* Returns once all `size` ranks have joined. `events` is copied; it, and any of its functions, may be NULL.
 * `*bootstrap` is set before the first event. One rank needs no id, and ignores it. */
tutti_status bootstrap_join(const tutti_id *id, int rank, int size, const struct bootstrap_events *events,
                            struct deadline deadline, struct bootstrap **bootstrap);

/* For a rank that has failed before it could join: tells the others so, with the thread's last error, which it keeps.
 * It takes about a second at most. Returns `status`. */
tutti_status bootstrap_decline(const tutti_id *id, int rank, int size, tutti_status status);

/* The id for a communicator of these ranks of `parent`, in their new order. Every member's k-th call with one list
 * gives the same id. It does not wait, and needs nothing from the other ranks, which may be dead. */
tutti_status bootstrap_derive_id(struct bootstrap *parent, const int *members, int count, tutti_id *id);

/* To be called when the init of `child`, which a shrink or a grow of `parent` made, has ended with `status`, and before
 * the child is used. Returns `status`. */
tutti_status bootstrap_note_shrink(struct bootstrap *parent, struct bootstrap *child, tutti_status status);

/* Before any agreement. The first `members` ranks have grown this communicator, and may yet go back to their parent. */
void bootstrap_note_growth(struct bootstrap *bootstrap, int members);

/* Tells the peers that this rank is gone, without waiting for them, and frees the bootstrap. `how` is as in `gone`.
 * Not from an event. NULL is allowed, and in a forked child it does nothing. */
void bootstrap_leave(struct bootstrap *bootstrap, const char *how);

/* The same on all ranks of a communicator, and no secret: for logs and for telling communicators apart. */
uint64_t bootstrap_hash(const struct bootstrap *bootstrap);

/* The same on all ranks, and known to nobody else. Derive from it what each use needs. */
struct secret bootstrap_secret(const struct bootstrap *bootstrap);

/* Hosts are numbered from 0, in the order of their lowest ranks. Ranks are on one host if they share a kernel, a
 * network namespace and the value of NCCL_HOSTID. The name is NCCL_HOSTID or the host's own, for messages. */
int bootstrap_host_count(const struct bootstrap *bootstrap);
int bootstrap_host(const struct bootstrap *bootstrap, int rank);
const char *bootstrap_host_name(const struct bootstrap *bootstrap, int rank);
int bootstrap_process(const struct bootstrap *bootstrap, int rank);

/* BOOTSTRAP_PRESENT until the rank's `gone` event. */
enum bootstrap_departure bootstrap_departure(struct bootstrap *bootstrap, int rank);

/* Across hosts, a rank counts as running until it has been silent for 1.5 s. It takes no lock of the bootstrap's, and
 * may read /proc. */
enum bootstrap_health bootstrap_health(const struct bootstrap *bootstrap, int rank);

/* For the end of a message about a long wait: "; rank 2 is stopped (process 17)", "; rank 2 is unreachable (...)", or
 * "" if all peers run. Whoever is awaited may only be waiting for that one. It takes no lock of the bootstrap's. */
const char *bootstrap_describe_silent(const struct bootstrap *bootstrap, char text[BOOTSTRAP_STOPPED_BYTES]);

/* Collective. `all` receives `bytes` (at most BOOTSTRAP_MAX_BYTES) from each rank, in rank order. */
tutti_status bootstrap_all_gather(struct bootstrap *bootstrap, const void *mine, size_t bytes, void *all,
                                  struct deadline deadline);

/* Collective. Returns `mine` at once if that is a failure, with the thread's last error unchanged. Otherwise, if
 * another rank brought a failure, fails with TUTTI_ERROR_PEER, naming the rank and quoting its last error. A failure
 * may be brought where the others call bootstrap_all_gather(), which then fails in the same way. */
tutti_status bootstrap_agree(struct bootstrap *bootstrap, tutti_status mine, struct deadline deadline);

/* Writes in order the ranks that are gone or were listed before, and perhaps those that are silent now. `lost` has room
 * for all ranks. Fails if this rank has been counted as lost, or if the rest have no quorum. Does not block. */
tutti_status bootstrap_list_lost(struct bootstrap *bootstrap, bool silent_too, int *lost, int *count);

/* Collective among the ranks that are not lost, which all get the same list. It fails as the above does. The silent
 * count from the deadline on in any case, and then the others get as long again. */
tutti_status bootstrap_agree_lost(struct bootstrap *bootstrap, bool silent_too, int *lost, int *count,
                                  struct deadline deadline);

/* Messages of one sender and tag (0 to BOOTSTRAP_TAGS - 1) arrive in order. `fd` is a descriptor to pass, or -1; it
 * stays the caller's, and can go only to a rank of this host. Send none before all ranks are known to have joined:
 * Linux limits a user's descriptors in flight, and the join may need one. */
tutti_status bootstrap_send(struct bootstrap *bootstrap, int peer, int tag, const void *data, size_t bytes, int fd,
                            struct deadline deadline);

/* The same for a message that may as well be lost: it reports nothing, and waits for no connection. */
bool bootstrap_post(struct bootstrap *bootstrap, int peer, int tag, const void *data, size_t bytes,
                    struct deadline deadline);

/* Waits for a message of exactly `bytes` from `*peer`, which may be BOOTSTRAP_ANY_RANK and is then set. Fails, naming
 * the rank, if that one rank is gone and has left no such message. `fd` may be NULL; else `*fd` is the caller's, or -1.
 */
tutti_status bootstrap_receive(struct bootstrap *bootstrap, int *peer, int tag, void *data, size_t bytes, int *fd,
                               struct deadline deadline);

/* Brings the `failed` event to every peer that is still there. Does not block, and may be called from an event.
 * Only the first call counts. Messages and the collectives above still work after it. */
void bootstrap_announce_failure(struct bootstrap *bootstrap, tutti_status status, const char *cause);

/* Brings the `heard` event, with BOOTSTRAP_NOTICE_BYTES of `notice`, to every rank that is still there, by way of any
 * that are. A rank drops a key that is among the last 256 that it has heard, so many may spread one key for the price
 * of one. Does not block, and may be called from an event. */
void bootstrap_spread(struct bootstrap *bootstrap, uint64_t key, const void *notice);

#endif
