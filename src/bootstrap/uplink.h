/* A hub's connection to the registry. A hub that has all the ranks never needs it, so while that may yet happen its
 * troubles fail nothing, unless the registry is known to be gone. With VENUE_NONE it does nothing. */
#ifndef TUTTI_BOOTSTRAP_UPLINK_H
#define TUTTI_BOOTSTRAP_UPLINK_H

#include "bootstrap/join.h"
#include "bootstrap/wording.h"
#include "sock/line.h"
#include "sock/polls.h"

enum { TROUBLE_BYTES = TCP_TRIED_BYTES + 128 };

struct uplink {
    const struct joiner *joiner;
    struct tcp_dial *dial;
    struct line line;
    bool is_near;          /* the id was made on this machine */
    bool has_maker;        /* and by one of this hub's ranks */
    struct process *maker; /* NULL unless it can be watched */
    int maker_rank;        /* or -1 */
    int failures;
    uint64_t next_dial, maker_ended; /* when, or 0 */
    uint64_t other_secret_since;     /* or 0, unless the last dial met one */
    char tried[TCP_TRIED_BYTES];

    /* What the registry has said. */
    char missing[RANK_LIST_BYTES]; /* "" until it answers uplink_ask() */
    struct roster *roster;         /* the hub may take it */
    tutti_status verdict;
    char cause[STATUS_TEXT_BYTES];
};

void uplink_open(struct uplink *uplink, const struct joiner *joiner);

/* What these say is kept until there is a connection. */
void uplink_report(struct uplink *uplink, int rank, int size, const struct entry *entry, bool is_twin);
void uplink_ask(struct uplink *uplink);
void uplink_condemn(struct uplink *uplink, tutti_status verdict, const char *cause, bool lasting);

void uplink_polls(const struct uplink *uplink, struct polls *polls);

/* Connects, sends and listens. `present` is by rank, for messages. */
void uplink_serve(struct uplink *uplink, const bool *present);

/* Whether an answer may still come. */
bool uplink_has_hope(const struct uplink *uplink);

/* Why the registry does not answer, for the end of a message; "" if there is none to ask. Returns `text`. */
const char *uplink_word_trouble(const struct uplink *uplink, char text[TROUBLE_BYTES]);

void uplink_close(struct uplink *uplink);

#endif
