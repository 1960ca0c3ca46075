/* An all-gather into a new array. */
#ifndef TUTTI_BOOTSTRAP_GATHER_H
#define TUTTI_BOOTSTRAP_GATHER_H

#include <stdlib.h>

#include "base/error.h"
#include "bootstrap/bootstrap.h"

/* Collective. Gives `bytes` from each of the ranks, for the caller to free; or NULL, with a failure in `*status`. A
 * rank that comes with a failure there, or has no memory, fails the others as in bootstrap_agree(). */
static inline void *gather_all(struct bootstrap *bootstrap, int ranks, const void *mine, size_t bytes,
                               struct deadline deadline, tutti_status *status)
{
    void *all = *status == TUTTI_OK ? calloc(ranks, bytes) : NULL;
    if (*status == TUTTI_OK && !all)
        *status = fail_system("cannot allocate a table of %d ranks", ranks);
    if (!all)
        (void)bootstrap_agree(bootstrap, *status, deadline); /* which returns that failure */
    else if ((*status = bootstrap_all_gather(bootstrap, mine, bytes, all, deadline)) == TUTTI_OK)
        return all;
    free(all);
    return NULL;
}

#endif
