/* What a test of the public API is, and what each of its ranks is given: a communicator, a stream and memory. The
 * runner makes all three before the test's body and frees them after it. */
#ifndef TUTTI_TESTS_TEAM_H
#define TUTTI_TESTS_TEAM_H

#include "collectives/reference.h"
#include "support/backend.h"
#include "support/ranks.h"
#include "tutti.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

struct team;

struct test {
    const char *name;
    void (*body)(struct team *team);
    int ranks[10];              /* it runs once for each count here */
    const char *hosts;          /* and once across played hosts, with a process for each letter, which names its host */
    int per_process;            /* ranks in each process, as threads */
    int min_blocks, max_blocks; /* for the options */
    size_t memory;              /* for buffers; 0 for 8 MiB */
    tutti_backend only;
    bool sweep;   /* a filter picks among its cases */
    bool heavy;   /* too slow or too large for the sanitizers */
    bool no_comm; /* the body makes its own */
    bool fresh;   /* it leaves its processes unfit for other tests */
    bool meshes;  /* it is about what only one domain does */
    bool deaths;  /* some of its ranks die */
};

/* Opens an entry in a file's table of tests, which ends with {0}. */
#define TEST(function) .name = #function, .body = function

struct team {
    const struct test *test;
    tutti_comm *comm;
    int rank, size;
    tutti_options options; /* this rank's device, the test's bounds, and a timeout that ends a hang */
    void *stream;

    /* Calls place their buffers in `memory`, which a test may point at as many bytes of another kind. */
    char *memory;
    size_t capacity, used;
    char *own_memory;
    char *image, *download; /* on the host, as large */

    bool across_hosts;
    bool runs_plans; /* see call_force() */
    uint64_t next_seed;
    uint64_t draws; /* see team_random() */
    char *columns[NO_TYPE][RANKS_MAX + NO_OP];
};

/* For a test with further communicators: gives `comm` a team like `like`. Closing destroys team->comm. */
void team_open(struct team *team, const struct team *like, tutti_comm *comm);
void team_close(struct team *team);

/* Every rank gets the id that rank 0 makes. */
tutti_id team_share_id(void);

/* Every rank destroys its communicator, if it has one, and joins a new one with team->options. */
void team_reconnect(struct team *team);

/* Makes `comm` the team's own, to be revoked if the test fails. Returns the previous one, which is now the caller's. */
tutti_comm *team_swap(struct team *team, tutti_comm *comm);

/* Below `bound`. Ranks that have drawn equally often get the same number. */
size_t team_random(struct team *team, size_t bound);

tutti_comm_info team_info(struct team *team);

/* Runs `enqueue` with TUTTI_CPU_STREAM for the team's stream, on one rank after another, and then waits for the calls.
 * So it hangs unless they are enqueued. On a GPU they must be refused instead, and it returns false. */
bool team_enqueue_in_turn(struct team *team, tutti_status (*enqueue)(struct team *team, const void *argument),
                          const void *argument);

/* How a call ended, given what it returned: on a GPU it may fail later. */
tutti_status team_outcome(struct team *team, tutti_status returned);

/* Runs the test's body in one rank. `hosts` is as in struct test, and repeats as need be; or it is NULL, or "" where
 * the hosts are real. */
void team_play(const struct test *test, const char *hosts, double timeout);

/* Revokes every team's communicator in this process. */
void team_revoke_all(void);

/* From the runner: whether the filter lets a sweep run the case that these words describe. */
bool case_is_wanted(const char *words);

/* From the runner: reports the test as skipped. The body should return. */
void test_skip(const char *reason);

#define CHECK_OK(call) check_status(__FILE__, __LINE__, #call, (call), TUTTI_OK, NULL)
/* The call fails with that status, and tutti_last_error() holds `part`. */
#define CHECK_FAILS(call, status, part) check_status(__FILE__, __LINE__, #call, (call), (status), (part))

void check_status(const char *file, int line, const char *call, tutti_status got, tutti_status expected,
                  const char *part);

#endif
