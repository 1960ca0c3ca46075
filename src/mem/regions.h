/* Regions: the windows on which collectives skip staging. Registering is local, so each communicator has a registrar: a
 * thread that maps what its peers export, and answers with the address. A kernel can then tell each peer where a buffer
 * lies in the peer's own space. The table owns its regions and those mappings, but not the registered memory. */
#ifndef TUTTI_MEM_REGIONS_H
#define TUTTI_MEM_REGIONS_H

#include "abi/mesh.h"
#include "mem/context.h"

struct regions;

/* The table is made before the bootstrap, whose events use it, and started before init's last collective step.
 * `context` must outlive it. Leave the bootstrap between the stop and the destroy, which both allow NULL. */
struct regions *regions_create(void);
void regions_start(struct regions *regions, const struct mem_context *context);
void regions_stop(struct regions *regions);
void regions_destroy(struct regions *regions);

/* A message for the registrar has come. It does not block. */
void regions_note_message(struct regions *regions);

/* Gives NULL if calls on the memory stay staged. */
tutti_region *regions_register(struct regions *regions, struct mapping memory);
/* False if it is not one of the table's. */
bool regions_deregister(struct regions *regions, const tutti_region *handle);

/* Launches come between these two, so that the peers keep what was offered until they have run. */
void regions_begin_use(struct regions *regions);
void regions_end_use(struct regions *regions, bool captured);

/* False unless the whole buffer lies in a region that every peer has mapped. One of no bytes can always be offered, if
 * anything is registered. */
bool regions_offer(struct regions *regions, const void *buffer, uint64_t bytes, struct offer *offer);

#endif
