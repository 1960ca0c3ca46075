/* A library under test. Tutti and the one of --vs are driven through the same functions, so the harness costs both the
 * same. Every function dies on failure. */
#ifndef TUTTI_CLI_BENCH_LIBRARY_H
#define TUTTI_CLI_BENCH_LIBRARY_H

#include "bench/options.h"
#include "shim.h"
#include "text.h"

enum { OURS, THEIRS, MAX_LIBRARIES };

struct call {
    tutti_collective kind;
    const char *send;
    char *recv;
    size_t count;
    tutti_type type;
    int op;
    int peer; /* or root */
    int rank, ranks;
    size_t *send_counts, *send_offsets, *recv_counts, *recv_offsets; /* for both kinds of all-to-all */
    void *stream;
    struct moe_layer *moe; /* or NULL */
    void *weight;          /* of a norm: zeros */
};

/* Loads the one of --vs, once in a process. */
void library_load(void);

/* `which` is OURS or THEIRS. */
const char *library_name(int which);
struct string library_version(int which);

/* Inside a group, `comm` and `handle` may be set as late as the group's end. */
void library_create_id(int which, tutti_id *id);
void library_create(int which, const tutti_id *id, int rank, int ranks, const struct shim *device, tutti_comm **comm);
void library_destroy(int which, tutti_comm *comm);
void library_abort(int which, tutti_comm *comm);
const char *library_failure(int which, tutti_comm *comm); /* NULL while all is well */

void library_group_start(int which);
void library_group_end(int which);
void library_run(int which, tutti_comm *comm, const struct call *call);
int library_create_scaled_sum(int which, tutti_comm *comm, void *scale, tutti_type type);
void library_destroy_op(int which, tutti_comm *comm, int op);

void *library_alloc(int which, const struct shim *device, size_t bytes);
void library_free(int which, void *memory);
void library_register(int which, tutti_comm *comm, void *memory, size_t bytes, tutti_region **handle);
void library_deregister(int which, tutti_comm *comm, tutti_region *handle);

#endif
