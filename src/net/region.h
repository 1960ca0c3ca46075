/* The registered memory that puts read and write. The endpoint owns its regions, and keeps them in a list. */
#ifndef TUTTI_NET_REGION_H
#define TUTTI_NET_REGION_H

#include "net/types.h"

enum { MAX_ADAPTERS = 4 };

struct region {
    struct region *next;
    uint32_t number;
    size_t bytes;
    char *address;
    bool on_device;
    bool strictly_ordered; /* PCIe's relaxed ordering is not for it */
    bool (*handler)(void *user, struct net_arrival arrival);
    void *user;
    void *pins[MAX_ADAPTERS];    /* the transport's registrations */
    uint32_t keys[MAX_ADAPTERS]; /* by which peers write here */
};

/* What the sender of a put must know of a region, to check it. */
struct region_extent {
    uint64_t address, bytes;
    uint32_t exists, of_device;
};

struct region *region_find(struct region *list, uint32_t number);

/* NULL is allowed. */
struct region_extent region_extent(const struct region *region);

struct dma_buf {
    struct mapping pages; /* those around the region */
    int fd;               /* the caller closes it */
    uint64_t offset;      /* of the pages in it */
};

/* Calls the driver. False for host memory, and where the driver or NCCL_DMABUF_ENABLE allows none. */
bool region_export(struct device *device, const struct region *region, struct dma_buf *buffer);

static inline bool range_fits(uint64_t offset, uint64_t bytes, uint64_t room)
{
    return offset <= room && bytes <= room - offset;
}

#endif
