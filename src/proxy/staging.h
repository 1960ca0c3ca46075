/* A copy in host memory of a GPU's buffer that the adapters cannot address. The network reads and writes the copy, and
 * the copy thread (proxy.h) moves data between it and the GPU. */
#ifndef TUTTI_PROXY_STAGING_H
#define TUTTI_PROXY_STAGING_H

#include "net/net.h"
#include "proxy/proxy.h"

struct staging;

/* `worker` is the client that calls staging_deliver(), and is woken for it. */
tutti_status staging_open(struct device *device, struct mapping buffer, struct proxy_client *worker,
                          struct staging **opened);

/* Its regions are deregistered first. NULL is allowed. */
void staging_close(struct staging *staging);

/* The copy, to be registered in place of the buffer. Give the region of its signals the same handler. */
struct net_region staging_region(struct staging *staging);

/* Whether puts have arrived that the GPU cannot see yet. Any thread; NULL is allowed. */
bool staging_has_arrivals(struct staging *staging);

/* These two call the driver. The first copies from the GPU, before a put. The second copies the arrivals to it, and
 * stores their signals. */
tutti_status staging_fetch(struct staging *staging, uint64_t offset, uint64_t bytes);
tutti_status staging_deliver(struct staging *staging);

#endif
