/* A trace file, which holds one rank of one communicator. The devices and `tutti trace` include this header too, and
 * docs/tracing.md describes it. Numbers here never change their meaning.
 *
 * The file is the header and two banks of tracks: the host's, and then the kernels'. Each team has a track of its
 * calls; after those, each has one that repeats them with their steps, so that steps never push out calls. Version 1
 * has only the latter. A track is a ring that keeps its latest records, so a file never grows, and is whole at every
 * moment. */
#ifndef TUTTI_BASE_TRACE_FORMAT_H
#define TUTTI_BASE_TRACE_FORMAT_H

#include <assert.h>
#include <stdalign.h>

#include "base/arithmetic.h"

#define TRACE_MAGIC "TuttiTrc"
#define TRACE_SUFFIX ".tutti-trace"

enum { TRACE_VERSION = 2, TRACE_HEADER_BYTES = 4096, TRACE_COUNTER_BYTES = 64, TRACE_MAX_SHIFT = 24 };

enum trace_host_track { TRACK_CALLS, TRACK_PROXY, TRACK_CLOCK, HOST_TRACKS };

/* Those marked + are followed by a TRACE_MORE. */
enum trace_kind {
    TRACE_MORE = 1,
    TRACE_CALL = 2, /* + Its sequence number; then its count and its trace_describe() */
    TRACE_END = 3,

    /* A team's steps, with the round's or the step's number. Each lasts until the track's next record. */
    TRACE_WAIT = 8,
    TRACE_PUSH = 9,
    TRACE_FOLD = 10,
    TRACE_DRAIN = 11,
    TRACE_MOVE = 12,

    /* + A span's start and its peer; then its bytes and its nanoseconds. */
    TRACE_PROXY_SEND = 32,
    TRACE_PROXY_COPY = 33,

    TRACE_CLOCK = 48, /* + When the host saw the device's time; then that time */
};

struct trace_record {
    alignas(16) uint64_t wide; /* nanoseconds, except in a TRACE_MORE */
    uint64_t packed;           /* from the low end: 8 bits of kind, 8 of the ring's lap, and 48 of a number */
};

enum { TRACE_NUMBER_BITS = 48 };

/* In memory: for each track a count of the records that were ever put in it, and then the rings. */
struct trace_bank {
    char *memory;
    uint32_t tracks, shift; /* a ring has 2 to this power records */
};

/* Texts end in a zero byte. */
struct trace_header {
    char magic[8];
    uint32_t version;
    uint32_t closed; /* 1: the rank has written all that it will */
    uint64_t communicator;
    uint64_t first_sequence;
    uint64_t opened, opened_by_wall; /* one moment, by the host's monotonic clock and since 1970 */
    int32_t rank, size, process, device;
    uint32_t teams, shift;
    char backend[16];
    char host[72];
    char host_clock[48], device_clock[48]; /* equal texts mean one clock */
    char name[128];
    char failure[1024];
    char algorithms[2048]; /* their names by number, a line each */
};
static_assert(sizeof(struct trace_header) <= TRACE_HEADER_BYTES, "the header overlaps the tracks");

SHARED_FUNCTION uint32_t trace_team_tracks(uint32_t version, uint32_t teams)
{
    return version == 1 ? teams : 2 * teams;
}

SHARED_FUNCTION uint64_t *trace_counter(struct trace_bank bank, uint32_t track)
{
    return (uint64_t *)(bank.memory + (uint64_t)track * TRACE_COUNTER_BYTES);
}

/* Where the track's record number `n` goes. */
SHARED_FUNCTION struct trace_record *trace_place(struct trace_bank bank, uint32_t track, uint64_t n)
{
    return (struct trace_record *)trace_counter(bank, bank.tracks) + ((uint64_t)track << bank.shift) +
           (n & ((1U << bank.shift) - 1));
}

SHARED_FUNCTION uint64_t trace_bank_bytes(struct trace_bank bank)
{
    return bank.tracks * (TRACE_COUNTER_BYTES + (sizeof(struct trace_record) << bank.shift));
}

SHARED_FUNCTION uint64_t trace_pack(struct trace_bank bank, uint64_t n, enum trace_kind kind, uint64_t number)
{
    return number << 16 | (n >> bank.shift & 0xff) << 8 | (uint64_t)kind;
}

/* Between the library's number for an operator and a file's, in either direction. In a file a scaled sum is 5, and a
 * bitwise and is 8. */
SHARED_FUNCTION int trace_swap_op(int op)
{
    return op == 5 ? 8 : op == 8 ? 5 : op;
}

/* `root` is a message's peer on the host's track. A message's count is in bytes. */
SHARED_FUNCTION uint64_t trace_describe(int collective, int type, int op, int algorithm, int root)
{
    return (uint64_t)root << 24 | (uint64_t)(algorithm << 16 | trace_swap_op(op) << 12 | type << 6 | collective);
}

#endif
