/* What summary.c finds out about a communicator, and missing.c reports. */
#ifndef TUTTI_CLI_TRACE_SUMMARY_H
#define TUTTI_CLI_TRACE_SUMMARY_H

#include "trace/trace.h"

enum { KINDS = TRACE_PROXY_COPY + 1 };

struct tally {
    uint64_t count, bytes;
    double time;
};

/* Some collectives, and the number of the first. */
struct some {
    uint64_t count, first;
};

/* A rank's finished call, and the share of an average that it is. */
struct sample {
    struct span call;
    double waited, weight;
};

/* The ranks of one communicator that have files. */
struct communicator {
    struct job *job;
    const struct rank *first, *end;
    struct string title;
    struct tally kinds[KINDS]; /* of steps, and of the proxy's work */
    LIST(struct sample) samples;
    struct some disputed;         /* finished, but not as the same call on every rank */
    int whole_ranks;              /* that have lost no call, except to a full ring */
    uint64_t dropped_collectives; /* the first so many, which some rank's ring has overwritten */
    uint64_t dropped_steps;       /* records of the tracks of steps */
    struct standing {
        struct tally calls, last; /* the second's time is what it cost each of the others, on average */
        struct losses losses;
        struct some lacking; /* that peers finished, and of which its file has neither a record nor a sign of damage */
        bool stuck_in_messages;
    } *standings;

    /* While a track is walked. */
    const struct rank *rank;
    uint32_t track;
};

static inline struct standing *standing_of(const struct communicator *communicator, const struct rank *rank)
{
    return &communicator->standings[rank - communicator->first];
}

/* Adds its sentences to the job's, once everything is counted. */
void communicator_note_missing(const struct communicator *communicator);

#endif
