/* The rendezvous. On each host, for each user, whichever rank comes first takes the id's meeting address and is the
 * hub; the others connect to it and say who they are. So no rank waits for a listener to appear. A hub that gets all
 * the ranks needs nobody else; until then it reports them to the registry, which knows who is missing on all hosts. The
 * hub gives up the address, then tells its ranks the roster, or the same verdict on why there is none. */
#ifndef TUTTI_BOOTSTRAP_JOIN_H
#define TUTTI_BOOTSTRAP_JOIN_H

#include "base/error.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/id.h"
#include "bootstrap/roster.h"
#include "sock/door.h"
#include "sock/tcp.h"

/* So many dials in a row that find no way to a host fail the init. */
enum { JOIN_MOST_DIALS = 4 };

struct joiner {
    struct invitation invitation;
    struct secret secret;
    int rank, size;
    struct entry self;
    struct deadline deadline;
    const char *excuse; /* not NULL: why this rank cannot take part */
};

/* The caller owns all of it, after a failure too. */
struct joined {
    struct roster *roster;
    struct door *door;         /* where this rank's mail arrives from this host */
    struct tcp_door *tcp_door; /* and from others; NULL if there are none */
};

/* Returns once all ranks have joined. It fills in `joiner->self`. */
tutti_status join(struct joiner *joiner, struct joined *joined);

/* The secret of a rank's TCP door. */
struct secret join_door_secret(struct secret secret, int rank);

/* ---- Between join.c and hub.c ---- */

/* Where the ranks of this host meet. */
struct sock_address meeting_address(const struct invitation *invitation);

/* How often a waiting rank looks whether the others' processes are there. */
#define JOIN_LOOK_EVERY (200 * MILLISECOND)

enum remark_kind {
    REMARK_HELLO,   /* to the hub; with a status, the rank cannot join, and the text says why */
    REMARK_WELCOME, /* from the hub */
    REMARK_ASK,     /* to the hub: who is missing? */
    REMARK_MISSING, /* from the hub: text */
    REMARK_TIMEOUT, /* to the hub: this rank's deadline has passed */
    REMARK_VERDICT, /* either way: status and text */
    REMARK_ROSTER,  /* from the hub: struct roster, or a file with it if it is too long */
};

/* The head of every message. */
struct remark {
    uint32_t kind, status;
    int32_t size;
    uint32_t milliseconds; /* waited so far */
    uint64_t host;         /* NCCL_HOSTID, hashed */
    struct entry entry;
};

struct meeting {
    const struct joiner *joiner;
    struct sock_address address;
    struct remark me;
    char fault[STATUS_TEXT_BYTES]; /* if me.status is a failure */
};

enum sock_result meeting_say(const struct meeting *meeting, int connection, enum remark_kind kind, tutti_status status,
                             const void *body, size_t bytes);

/* `file` holds it, or is -1 if it fits in a message. */
void meeting_tell_roster(const struct meeting *meeting, int connection, const struct roster *roster, int file);

/* Takes the head off a message, which keeps the body. False if it is none of this version. */
bool meeting_unwrap(struct sock_message *message, struct remark *remark);

void meeting_word_versions(char text[STATUS_TEXT_BYTES], int rank, const struct sock_opening *other);

/* Plays the hub, and closes the door. `mark`, which may be NULL, is closed before the next hub can come. */
tutti_status hub_run(const struct meeting *meeting, struct door *door, struct door *mark, struct roster **roster);

#endif
