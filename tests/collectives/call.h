/* One call of any kind, with its buffers and the results that it must give. Each buffer lies between guard bytes, and
 * checking covers them and the inputs too.
 *
 * Every rank's input repeats the reference's columns with a prime period, from a start that the seed picks. So one set
 * of values meets every offset, size and algorithm and must always give the same bits, while data that is misplaced or
 * left from an earlier call shows. */
#ifndef TUTTI_TESTS_CALL_H
#define TUTTI_TESTS_CALL_H

#include "collectives/team.h"

enum { PERIOD = 3571 };

struct call {
    tutti_collective collective;
    tutti_type type;
    int op;       /* as the reference numbers them */
    int root;     /* or the peer */
    size_t count; /* for all_to_all_v, the most for one pair */
    bool in_place;
    bool misaligned;       /* by an amount that differs between ranks and between sides */
    const char *algorithm; /* forced before the call; NULL leaves the communicator as it is */
    uint64_t seed;         /* 0 for the team's next. Both ends of a message need the same */

    /* Set by call_prepare(). */
    char *send, *recv, *scale;
    size_t start, end; /* its part of the team's memory */
    uint64_t shape;    /* the first seed, which fixes the layout */
};

/* Forces an algorithm. A plan rounds in its own order, which the reference does not know: so while one is forced,
 * call_prepare() gives a floating reduction the operator min or max. plans.c and `tutti bench` check the others.
 * Across hosts all calls run as plans, and there it gives the reduction an integer type instead, if one is as wide. */
void call_force(struct team *team, const char *algorithm);
bool algorithm_is_plan(const char *algorithm);

/* Places the buffers after those of earlier calls, and enqueues their loading. team_rewind() frees the room. */
void call_prepare(struct team *team, struct call *call);
void team_rewind(struct team *team);

/* Loads other values into the same buffers. */
void call_reload(struct team *team, struct call *call, uint64_t seed);

tutti_status call_try(struct team *team, const struct call *call, void *stream);

/* On the team's stream; it must succeed. */
void call_issue(struct team *team, const struct call *call);

/* These wait for the team's stream, and report what is wrong without ending the test. */
void call_verify(struct team *team, const struct call *call);
void call_verify_poisoned(struct team *team, const struct call *call);
void call_verify_untouched(struct team *team, const struct call *call);

/* The same steps for several calls. */
void calls_prepare(struct team *team, struct call *calls, int count);
void calls_issue(struct team *team, const struct call *calls, int count);
void calls_issue_grouped(struct team *team, const struct call *calls, int count);
void calls_verify(struct team *team, const struct call *calls, int count);

/* Prepares, issues and verifies, and gives the room back. */
void call_check(struct team *team, struct call call);

/* A small all-reduce gives the right result. */
void check_usable(struct team *team);

/* A float32 sum. */
struct call call_all_reduce(size_t count);

/* The two ends of a message. */
struct call call_send(int peer, size_t count, uint64_t seed);
struct call call_recv(int peer, size_t count, uint64_t seed);

/* A collective that moves data, with everything drawn by team_random() and its larger buffer within `bytes`. */
struct call call_random(struct team *team, size_t bytes);

bool collective_reduces(tutti_collective collective);
bool collective_has_root(tutti_collective collective);

/* How many times the count its larger buffer holds. */
size_t collective_spread(const struct team *team, tutti_collective collective);

/* Writes to host memory `count` of a rank's values, or of their reduction, from that column on. */
void write_values(struct team *team, char *to, tutti_type type, int rank, size_t column, size_t count);
void write_results(struct team *team, char *to, tutti_type type, int op, size_t column, size_t count);

#endif
