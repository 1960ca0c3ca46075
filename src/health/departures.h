/* The peers that will write no more, because they failed or left. The bootstrap's thread writes, and any thread may
 * read without a lock. A text never changes, and lasts until departures_free(). */
#ifndef TUTTI_HEALTH_DEPARTURES_H
#define TUTTI_HEALTH_DEPARTURES_H

#include <stdbool.h>

#include "tutti.h"

struct departures;

/* The first news of a rank. */
struct departure {
    tutti_status failure; /* TUTTI_OK if it only left */
    const char *text;     /* the failure's cause, or how it left; NULL while it takes part */
};

/* NULL if there is no memory. */
struct departures *departures_create(int size);
void departures_free(struct departures *departures);

/* True if this is the first news of the rank. A rank fails at most once, and then leaves at most once. */
bool departures_add(struct departures *departures, int rank, struct departure departure);

struct departure departures_get(const struct departures *departures, int rank);

/* Completes "rank 2 ...", whether or not it had failed before. NULL unless it has left. */
const char *departures_how_left(const struct departures *departures, int rank);

#endif
