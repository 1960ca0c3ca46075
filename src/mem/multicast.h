/* Binds a window to a multicast object, whose one address stands for every rank's part. The window owns the object.
 *
 * All of these are collective. Where any rank refuses, all get TUTTI_ERROR_UNSUPPORTED with the first reason as their
 * last error, which is not logged. */
#ifndef TUTTI_MEM_MULTICAST_H
#define TUTTI_MEM_MULTICAST_H

#include "mem/window.h"

/* Whether the settings and the devices allow multicast. The others may be called only if so. */
tutti_status multicast_check(const struct mem_context *context, struct deadline deadline);

/* Does nothing if the window is bound, or multicast is emulated. */
tutti_status multicast_bind(const struct mem_context *context, struct window *window, struct deadline deadline);

/* Ends a step of setting up. A failure in `mine` is a refusal, whose reason is the thread's last error. */
tutti_status multicast_agree(const struct mem_context *context, tutti_status mine, struct deadline deadline);

/* Collective, after window_refill(). Binds a window that was bound before, at the address that it had. */
tutti_status multicast_rebind(const struct mem_context *context, struct window *window, struct deadline deadline);

#endif
