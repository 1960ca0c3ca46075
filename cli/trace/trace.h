/* What the parts of `tutti trace` share. Times are nanoseconds on the one clock, from the first rank's start. */
#ifndef TUTTI_CLI_TRACE_TRACE_H
#define TUTTI_CLI_TRACE_TRACE_H

#include <stdbool.h>

#include "base/trace_format.h"
#include "cli.h"
#include "json.h"
#include "text.h"
#include "tutti.h"

/* A call, a step of one, or a piece of the proxy's work. */
struct span {
    enum trace_kind kind;
    bool finished; /* or else `end` is when it was last heard of */
    double start, end;
    uint64_t number; /* a kernel's collective's, from 1; a step's; the proxy's peer; or 1 for a captured call */
    uint64_t amount; /* a call's count, or the proxy's bytes */
    int collective, type, op, algorithm, root;
    int others;          /* calls in the same group */
    bool follows_damage; /* its track may have lost calls just before it */
};

/* Two clocks' rates differ by less. */
#define MOST_DRIFT 1e-4

/* At the GPU's time `device`, the host's clock is later by `lead`. Both count from the zeros below. */
struct knot {
    double device, lead;
};

/* How a GPU's clock runs against its host's. */
struct device_clock {
    uint64_t device_zero, host_zero;
    LIST(struct knot) knots;
    bool guessed; /* it was never read */
};

/* Collectives by number, with both ends. */
struct gap {
    uint64_t first, last;
};

/* One file. */
struct rank {
    struct trace_header header;
    const char *bytes;
    size_t size;
    double opened;              /* the header's */
    struct device_clock *clock; /* NULL on the CPU */
    struct peers {
        struct rank *first, *next; /* in the job's order; `next` is NULL for the last */
    } on_host, on_device;          /* the ranks that share that clock. The first on a device owns `clock` */
    LIST(struct span) calls; /* its collectives in order, each from its first team's start to its last one's end */
    LIST(struct gap) gaps;   /* in order, what a cut or damage may have touched; `calls` has none of these */
    uint64_t oldest_kept;    /* the rings may have dropped the collectives before this one */
};

/* The ranks are in order of their communicators and numbers. */
struct job {
    struct rank *ranks;
    int count;
    json_object *missing; /* sentences on what the trace lacks */
    json_object *clocks;  /* and on how the hosts' clocks were set */
};

/* ---- files.c ---- */

/* Dies if the folder has no trace that can be read. */
struct job job_open(const char *folder);
void job_close(struct job *job);

/* Past the last rank of that one's communicator. */
struct rank *communicator_end(const struct job *job, const struct rank *first);

#define job_lacks(job, ...) json_append((job)->missing, json_text(sprint(__VA_ARGS__).text))

/* ---- tracks.c. A rank's tracks are the host's, and then its teams'. ---- */

static inline uint32_t tracks_in(const struct trace_header *header)
{
    return HOST_TRACKS + trace_team_tracks(header->version, header->teams);
}

/* Whether an earlier track has its calls, so that only its steps are visited. */
static inline bool is_step_track(const struct rank *rank, uint32_t track)
{
    return track >= HOST_TRACKS + rank->header.teams;
}

struct losses {
    uint64_t dropped;    /* records that the ring has overwritten */
    uint64_t damaged;    /* that were half written, are no records, or belong to a call that cannot have been so */
    bool ends_in_damage; /* there may have been more calls than were seen */
};

typedef void visit_span(void *user, const struct span *span);

/* A call comes before its steps. What is damaged is not visited. */
struct losses track_walk(const struct rank *rank, uint32_t track, visit_span *visit, void *user);

/* Adds the readings of the GPU's clock to `clock`, unless that is NULL. */
struct losses track_read_clock(const struct rank *rank, struct device_clock *clock);
void clock_add_reading(struct device_clock *clock, uint64_t device, uint64_t host);

/* ---- spans.c ---- */

bool span_is_message(const struct span *span);

/* Whether it ends on no rank before it has begun on all. */
bool span_needs_all_ranks(const struct span *call);

/* "push", "all_reduce" and so on; and for a kernel's call, its algorithm. */
const char *span_name(const struct span *span, uint32_t track);
struct string span_algorithm(const struct rank *rank, const struct span *call);

/* ---- calls.c ---- */

/* Fills in `calls`, `gaps` and `oldest_kept`. */
void rank_merge_calls(struct rank *rank);

/* NULL if the rank has no record of that collective; or of it or any later one. */
const struct span *rank_find_call(const struct rank *rank, uint64_t number);
const struct span *rank_next_call(const struct rank *rank, uint64_t number);

bool rank_has_gap_at(const struct rank *rank, uint64_t number);

/* ---- The rest ---- */

/* Puts every rank on one clock, and merges its calls. */
void job_align(struct job *job);

/* Shows that many teams of each rank. Dies if it cannot write. */
void job_write_chrome(const struct job *job, const char *path, bool must_be_new, int teams);

/* docs/tracing.md lists the keys. */
json_object *job_sum_up(struct job *job);

#endif
