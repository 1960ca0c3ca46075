/* An NCCL tuner plugin, of versions 2 to 6 of that interface. */
#ifndef TUTTI_SELECT_TUNER_H
#define TUTTI_SELECT_TUNER_H

#include "algo/ids.h"

struct tuner;

/* NULL if NCCL_TUNER_PLUGIN names none, or, with a warning, one that does not load. */
struct tuner *tuner_open(struct cluster cluster, uint64_t comm_hash);
void tuner_close(struct tuner *tuner);

struct advice {
    int id;
    int blocks; /* 0 or less for no preference */
};

/* `times` has the prediction for each built-in id, or -1. `id` is ours, and stands unless the plugin prefers another.
 */
struct advice tuner_advise(struct tuner *tuner, tutti_collective collective, uint64_t bytes,
                           const float times[FIRST_LOADED_ID], int id);

#endif
