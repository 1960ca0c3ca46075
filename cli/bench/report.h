/* The benchmark's output: nccl-tests' table as rows arrive, and a JSON document at the end. Only rank 0 has one. */
#ifndef TUTTI_CLI_BENCH_REPORT_H
#define TUTTI_CLI_BENCH_REPORT_H

#include <stdint.h>

#include "bench/library.h"
#include "bench/plot.h"

enum { OUT_OF_PLACE, IN_PLACE, PLACES };

enum memory_stage { MEMORY_OF_INIT, MEMORY_OF_BUFFERS, MEMORY_OF_CALLS, MEMORY_STAGES };

struct result {
    double seconds, cpu_seconds;
    bool checked;
    uint64_t wrong; /* elements, on all ranks */
};

struct row {
    const struct problem *problem;
    const char *algorithm;
    struct result results[PLACES][MAX_LIBRARIES];
};

/* Where a rank runs. */
struct location {
    int pid, group;
    char host[72];
    struct shim_identity device;
};

/* Prints to `out`, which it then owns.  Dies if the file cannot be written. */
void report_open(FILE *out, tutti_backend backend, const struct location *ranks, int count);

/* A remark on how the run was made. It does nothing unless the report is open. */
#define report_note(...) report_add_note(sprint(__VA_ARGS__).text)
void report_add_note(const char *text);

/*  `memory` is in bytes for each rank, or negative if unknown. */
void report_library(int which, double init_seconds, double memory);

void report_row(const struct row *row);

/* For the footer of -M: the most bytes that each stage took on any device. */
void report_memory(const double bytes[MEMORY_STAGES]);

/* Ends the report, and returns whether the run passed. */
bool report_close(void);

#endif
