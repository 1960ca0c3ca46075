/* One rank on the back end under test, with inputs that never change and an arena for outputs. */
#ifndef TUTTI_TESTS_RIG_H
#define TUTTI_TESTS_RIG_H

#include "faults/faults.h"
#include "support/backend.h"

enum { RIG_WORDS = 1 << 21 };

struct rig {
    tutti_comm *comm;
    tutti_options options;
    void *stream;
    int rank, size;
    uint32_t *inputs, *arena; /* RIG_WORDS each */
    uint32_t *download;
};

/* Involves every rank of the run. The rig has no communicator yet. */
struct rig rig_open(const char *hosts);

/* Likewise. */
void rig_join(struct rig *rig);

/* Makes `comm` the rig's, with the inputs of its rank there. */
void rig_take(struct rig *rig, tutti_comm *comm);

void rig_close(struct rig *rig);

/* Waits for the stream, and gives the first `words` of the arena. */
const uint32_t *rig_read(struct rig *rig, size_t words);

#define CHECK_OK(call) ((call) == TUTTI_OK ? (void)0 : rank_fail("%s:%d: %s", __FILE__, __LINE__, tutti_last_error()))

/* soak.c */
void soak(const void *hosts);

#endif
