/* What the parts of `tutti status` share. */
#ifndef TUTTI_CLI_STATUS_STATUS_H
#define TUTTI_CLI_STATUS_STATUS_H

#include <sys/socket.h>
#include <sys/un.h>

#include "cli.h"
#include "health/survey.h"
#include "json.h"
#include "text.h"

/* A process of this host that listens. */
struct process {
    struct sockaddr_un address;
    socklen_t address_bytes;
    int pid;
    int connection;      /* or -1 */
    const char *trouble; /* NULL once it has answered in full */
};

struct inquiry {
    LIST(struct process) processes; /* the origins of the survey's questions */
    struct status_survey survey;
};

/* A rank of a job, with all its communicators. */
struct member {
    struct survey_entry *entry; /* the one that says most of what it does now */
    int rank;
    double waiting, kept_waiting; /* shares of the time lately: its own waits, and the others' for it */
};

/* Ranks that communicators connect. */
struct running_job {
    LIST(size_t) communicators;  /* their first entries in the survey */
    LIST(struct member) members; /* in order */
    double lately;               /* seconds */
};

/* ask.c: surveys the jobs of the processes that are named, or of all if the list is empty. */
struct inquiry inquiry_run(char **names, double seconds);
void inquiry_free(struct inquiry *inquiry);

/* jobs.c: adds an object for each job to the list. docs/tracing.md has the keys. */
void jobs_describe(struct status_survey *survey, json_object *list);
const char *state_name(int state);

/* slow.c: sets `waiting`, `kept_waiting` and `lately`. */
void job_find_slow(const struct status_survey *survey, struct running_job *job);
bool member_is_slow(const struct member *member);

/* groups.c: adds an object for each set of ranks that do the same. */
void job_put_groups(const struct running_job *job, json_object *list);

/* As in "ranks 0-3, 8". The numbers rise. */
struct string format_rank_ranges(const int *ranks, size_t count);

/* metrics.c */
void print_metrics(json_object *report);

#endif
