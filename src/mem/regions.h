/* Registered buffers. Registering is local, so each communicator has a registrar: a thread that maps what its peers
 * offer, and answers with the address. A kernel can then tell each peer where the buffer lies in the peer's own space.
 */
#ifndef TUTTI_MEM_REGIONS_H
#define TUTTI_MEM_REGIONS_H

#include "init/comm.h"

struct regions;

tutti_status regions_create(tutti_comm *comm, struct regions **regions);

/* The communicator's control is left between these two. NULL is allowed. */
void regions_stop(struct regions *regions);
void regions_destroy(struct regions *regions);

/* From the control's thread. */
void regions_note_mail(struct regions *regions);

/* Launches come between these two, so that the peers keep what was offered until they have run. */
void regions_begin_use(struct regions *regions);
void regions_end_use(struct regions *regions, bool captured);

/* False unless the whole buffer lies in a region that every peer has mapped. One of no bytes can always be offered, if
 * anything is registered. */
bool regions_offer(struct regions *regions, const void *buffer, uint64_t bytes, struct offer *offer);

#endif
