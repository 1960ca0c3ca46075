/* A host leader's connection to the rendezvous server. A leader that has all the ranks never needs it, so while that
 * may yet happen its troubles fail nothing, unless the server is known to be gone. With SERVER_NONE it does nothing. */
#ifndef TUTTI_BOOTSTRAP_UPLINK_H
#define TUTTI_BOOTSTRAP_UPLINK_H

#include "bootstrap/rendezvous.h"
#include "sock/dial.h"
#include "sock/poll_set.h"

enum { TROUBLE_BYTES = TCP_TRIED_BYTES + 128 };

struct uplink;

/* What the server has said. The error may also be that it cannot be reached. */
struct uplink_answers {
    char missing[RANK_LIST_BYTES]; /* "" until it answers uplink_ask() */
    struct roster *roster;         /* the uplink's, or NULL */
    struct init_error error;
    bool has_maker; /* one of this leader's ranks made the id */
};

/* NULL if there is no memory. The joiner must last, and the answers do, until uplink_close(). */
struct uplink *uplink_open(const struct joiner *joiner);
const struct uplink_answers *uplink_answers(const struct uplink *uplink);

/* What these say is kept until there is a connection. */
void uplink_report(struct uplink *uplink, int rank, int size, const struct roster_entry *entry, bool is_duplicate);
void uplink_ask(struct uplink *uplink);
void uplink_fail(struct uplink *uplink, const struct init_error *error, bool lasting);

void uplink_polls(const struct uplink *uplink, struct poll_set *polls);

/* Connects, sends and listens. `present` is by rank, for messages. */
void uplink_serve(struct uplink *uplink, const bool *present);

/* Whether an answer may still come. */
bool uplink_may_answer(const struct uplink *uplink);

/* Why the server does not answer, for the end of a message; "" if there is none to ask. Returns `text`. */
const char *uplink_describe_trouble(const struct uplink *uplink, char text[TROUBLE_BYTES]);

/* NULL is allowed. */
void uplink_close(struct uplink *uplink);

#endif
