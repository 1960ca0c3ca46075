/* The layout of NCCL's tuner plugins, versions 2 to 6. A function returns 0 for success. */
#ifndef TUTTI_SELECT_TUNER_ABI_H
#define TUTTI_SELECT_TUNER_ABI_H

#include <stddef.h>
#include <stdint.h>

/* A table of costs has a row for each of NCCL's algorithms, and a column for each of its protocols. */
enum { OLDEST_VERSION = 2, NEWEST_VERSION = 6, ROWS = 7, COLUMNS = 3 };

typedef void tuner_logger(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

struct tuner_domains {
    int count, smallest, largest;
};

/* The constants of NCCL's own model, which a plugin may overwrite. Ours has no use for them. */
struct tuner_constants {
    double latencies[4][ROWS][COLUMNS], bandwidths[5][4][3];
};

/* A member of a union serves from its version until the next member's. */
struct tuner_plugin {
    const char *name;
    union {
        int (*v2)(size_t ranks, size_t nodes, tuner_logger *log, void **context);
        int (*v5)(void **context, uint64_t id, size_t ranks, size_t nodes, tuner_logger *log,
                  struct tuner_domains *domains, struct tuner_constants *constants);
    } init;
    union {
        int (*v2)(void *context, int function, size_t bytes, int collnet, int nvls, int calls, int *row, int *column,
                  int *channels);
        int (*v3)(void *context, int function, size_t bytes, int calls, float **costs, int rows, int columns,
                  int *channels);
        int (*v4)(void *context, int function, size_t bytes, int calls, float **costs, int rows, int columns,
                  int registered, int *channels);
    } advise;
    int (*finalize)(void *context);
};

#endif
