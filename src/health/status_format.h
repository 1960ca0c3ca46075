/* What `tutti status` and the processes of a job say to each other. There is one question, "what are your ranks
 * doing?", and a process answers it with a record for each of its communicators.
 *
 * A process listens on an abstract Unix socket of packets, named STATUS_SOCKET_PREFIX, its user's id, a slash and
 * anything. Each side refuses another user. A question for any other process carries its route: from rank to rank of
 * the communicators that lie between, as bootstrap messages. The answers come back the same way. */
#ifndef TUTTI_HEALTH_STATUS_FORMAT_H
#define TUTTI_HEALTH_STATUS_FORMAT_H

#include <stdint.h>

#define STATUS_SOCKET_PREFIX "tutti-status/"

/* A process answers in its own version, whatever the question's. */
enum { STATUS_VERSION = 3 };

enum { RECORD_AWAITED = 8, RECORD_PEERS = 48, RECORD_CALLS = 8, RECORD_CALL_BYTES = 128, ROUTE_HOPS = 32 };

enum rank_state {
    RANK_SILENT, /* it has not answered */
    RANK_GONE,   /* this and the next two are as a peer tells it */
    RANK_STOPPED,
    RANK_UNREACHABLE,
    RANK_JOINING,
    RANK_IDLE,
    RANK_RUNNING,
    RANK_QUEUED,
    RANK_WAITING,
    RANK_FAILED,
    RANK_STATES
};

enum wait_kind { WAIT_COLLECTIVE, WAIT_SEND, WAIT_RECV };

struct awaited {
    int32_t rank, kind;
    uint64_t waited;
};

/* The calls of a rank that can have begun: all that it has made, but for those behind a kernel that waits. */
struct begun_calls {
    int32_t known; /* not if a graph may have replayed some, or if they changed while they were counted */
    int32_t peer_count;
    uint64_t collectives;
    struct begun_messages {
        int32_t peer;
        uint32_t sends, receives;
        uint32_t balance;  /* of net_balance(), or 0 */
    } peers[RECORD_PEERS]; /* if it is full, others may be left out */
};

/* One rank of one communicator. Times are nanoseconds, and texts end in a zero byte. */
struct status_record {
    uint64_t communicator;
    uint64_t owner; /* equal in the records of one rank of the job, which is usually a process; 0 if it is unknown */
    int32_t rank, size;
    int32_t job_rank; /* the launcher's, or else that in the owner's largest communicator; -1 if it is unknown */
    int32_t process, state;
    int32_t is_latest; /* the owner's last call was on this communicator */

    uint64_t lately, waited_lately; /* a period that ends now, and how much of it went to slow waits */

    /* Its wait: the present one, or the one that it gave up. */
    uint64_t waited, launch;
    uint64_t collective; /* its number, or 0 in a send or a receive */
    int32_t awaited_count, call_count;
    struct awaited awaited[RECORD_AWAITED];

    /* The waiting launch that is ahead of this rank's on a stream, unless its communicator is 0. */
    struct launch_ahead {
        uint64_t communicator, launch;
        int64_t rank;
    } behind;
    struct begun_calls begun;

    char host[72], name[64];
    char summary[1024];                          /* completes "rank 2 ..." */
    char call[RECORD_CALL_BYTES];                /* that it is in, or "" */
    char calls[RECORD_CALLS][RECORD_CALL_BYTES]; /* the latest first */
};

struct status_route {
    uint64_t length; /* 0 leads to the process that is asked first */
    struct status_hop {
        uint64_t communicator;
        int32_t from, to;
    } hops[ROUTE_HOPS];
};

enum status_kind { STATUS_QUESTION, STATUS_ANSWER, STATUS_LAST_ANSWER };

struct status_message {
    uint64_t version;
    uint32_t kind, at; /* the hops that lie between it and the first process */
    uint64_t question; /* the asker's number for it */
    uint64_t asker;    /* the first process's number for whoever asks */
    struct status_route route;
    struct status_record record; /* of an answer. Its size is 0 if there is none */
};

#endif
