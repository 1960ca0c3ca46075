#include "health/departures.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The store of each flag pairs with a reader's load, and shows it the fields before the flag. */
struct departures {
    int size;
    struct departed_peer {
        tutti_status failure;
        char *text; /* NULL if there was no memory for it */
        atomic_bool has_departed;
        char how[64];
        atomic_bool has_left;
    } peers[];
};

struct departures *departures_create(int size)
{
    struct departures *departures = calloc(1, sizeof *departures + (size_t)size * sizeof *departures->peers);
    if (departures)
        departures->size = size;
    return departures;
}

void departures_free(struct departures *departures)
{
    for (int rank = 0; departures && rank < departures->size; rank++)
        free(departures->peers[rank].text);
    free(departures);
}

bool departures_add(struct departures *departures, int rank, struct departure departure)
{
    struct departed_peer *peer = &departures->peers[rank];
    if (departure.failure == TUTTI_OK) {
        snprintf(peer->how, sizeof peer->how, "%s", departure.text);
        atomic_store(&peer->has_left, true);
    }
    if (atomic_load(&peer->has_departed))
        return false;
    peer->failure = departure.failure;
    peer->text = strdup(departure.text);
    atomic_store(&peer->has_departed, true);
    return true;
}

struct departure departures_get(const struct departures *departures, int rank)
{
    const struct departed_peer *peer = &departures->peers[rank];
    if (!atomic_load(&peer->has_departed))
        return (struct departure){TUTTI_OK, NULL};
    return (struct departure){peer->failure, peer->text ? peer->text : "is gone"};
}

const char *departures_how_left(const struct departures *departures, int rank)
{
    return atomic_load(&departures->peers[rank].has_left) ? departures->peers[rank].how : NULL;
}
