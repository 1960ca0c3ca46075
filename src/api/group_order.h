/* Calls of a group that use each other's buffers. A communicator's collectives run in the order given in any case:
 * the mesh lets those that conflict share no launch. */
#ifndef TUTTI_API_GROUP_ORDER_H
#define TUTTI_API_GROUP_ORDER_H

#include "api/enqueue.h"

/* Sets the batches' turns, and sorts them by those. Refuses an order that cannot be kept. */
tutti_status group_order(struct batch *batches, int count);

#endif
