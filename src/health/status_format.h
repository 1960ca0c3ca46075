/* What `tutti status` and a process with communicators say to each other.
 *
 * The process listens on an abstract Unix socket of packets, named STATUS_SOCKET_PREFIX, its user's id, a slash and
 * anything. Each side refuses another user. The command sends one request, and gets a record in each packet. */
#ifndef TUTTI_HEALTH_STATUS_FORMAT_H
#define TUTTI_HEALTH_STATUS_FORMAT_H

#include <stdint.h>

#define STATUS_SOCKET_PREFIX "tutti-status/"

/* Both structs begin with it. A process answers in its own version, whatever the request's. */
enum { STATUS_VERSION = 1 };

enum { RECORD_AWAITED = 8, RECORD_CALLS = 8, RECORD_CALL_BYTES = 128 };

struct status_request {
    uint64_t version;
    /* 0 asks for the process's own ranks, after which it disconnects. Otherwise it asks that communicator's other
     * ranks, and passes on their answers until the command disconnects. */
    uint64_t communicator;
};

enum rank_state {
    RANK_ASKED, /* only between ranks: a request */
    RANK_JOINING,
    RANK_IDLE,
    RANK_RUNNING,
    RANK_WAITING,
    RANK_FAILED,
    RANK_GONE, /* this and the next two are as a peer tells it, with only `summary` */
    RANK_STOPPED,
    RANK_UNREACHABLE,
    RANK_STATES
};

/* Texts end in a zero byte. */
struct status_record {
    uint64_t version;
    uint64_t communicator;
    int32_t rank, size, process, state;
    uint64_t waited; /* nanoseconds */
    int32_t awaited_count, awaited[RECORD_AWAITED];
    int32_t call_count;
    char host[72], name[64];
    char summary[1024];                          /* completes "rank 2 ..." */
    char call[RECORD_CALL_BYTES];                /* that it is in, or "" */
    char calls[RECORD_CALLS][RECORD_CALL_BYTES]; /* the latest first */
};

#endif
