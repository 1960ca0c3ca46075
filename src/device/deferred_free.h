/* Some calls that free memory wait for all of a GPU's streams, where a kernel may be waiting for the caller: hipFree,
 * hipIpcCloseMemHandle, and both vendors' unregistering of host memory. So another thread makes them. */
#ifndef TUTTI_DEVICE_DEFERRED_FREE_H
#define TUTTI_DEVICE_DEFERRED_FREE_H

#include <stddef.h>

/* Calls `release` with a copy of the argument's bytes, and waits only for as long as an idle GPU should take. */
void deferred_free(void (*release)(void *argument), void *argument, size_t bytes);

#endif
