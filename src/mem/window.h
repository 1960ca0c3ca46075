/* A window is memory that peers can address: each rank owns a part, and maps the parts of the others in its domain.
 * Heaps, registered buffers, symmetric buffers and NVLS's scratch rows are windows.
 *
 * A window starts as zeros, is its caller's to free even after a failure, and may outlive its communicator. */
#ifndef TUTTI_MEM_WINDOW_H
#define TUTTI_MEM_WINDOW_H

#include "abi/layout.h"
#include "mem/context.h"

/* One rank's allocation, as it is mapped here. */
struct window_part {
    char *address; /* for kernels */
    size_t bytes;
    size_t offset; /* of the window in it; 0 unless the memory is the user's */
    char *on_host; /* for threads, if it is pinned host memory */
};

/* Read-only outside this folder. */
struct window {
    struct device *device;
    size_t bytes; /* as asked for */
    int member, member_count;
    int ranks[MAX_RANKS]; /* these two are by number in the domain */
    struct window_part of[MAX_RANKS];
    bool borrowed; /* this rank's part is the user's to free */
    uint64_t id;   /* if so, as in struct allocation */
    struct multicast *multicast;
    char *multicast_address; /* once multicast_bind() has bound it */
};

/* Collective over the whole communicator. This rank's part is the user's `memory`, and it fails if any rank's cannot be
 * shared; or, if that is NULL, new memory of zeros. */
tutti_status window_create(const struct mem_context *context, void *memory, size_t bytes, struct window *window,
                           struct deadline deadline);
void window_free(struct window *window);

enum window_outcome {
    WINDOW_MAPPED,
    WINDOW_UNREACHABLE, /* the driver says that there is no such path */
    WINDOW_REFUSED,     /* it would not make or map a part, and the thread's last error says why */
    WINDOW_MISSING,     /* a peer has no part */
};

/* Like window_create(), for a path that may not work. It ends with this rank's own outcome, which the others have yet
 * to learn. `bytes` may differ between ranks, and a GPU's memory starts as anything. */
tutti_status window_try(const struct mem_context *context, size_t bytes, struct window *window,
                        struct deadline deadline, enum window_outcome *outcome);

/* Where the window begins in a rank's part, or NULL if that is not mapped here. */
char *window_data(const struct window *window, int rank);

static inline char *window_local(const struct window *window)
{
    return window->of[window->member].address + window->of[window->member].offset;
}

static inline bool window_covers(const struct window *window, const void *buffer, uint64_t bytes)
{
    const uintptr_t offset = (uintptr_t)buffer - (uintptr_t)window_local(window);
    return offset < window->bytes && bytes <= window->bytes - offset;
}

/* ---- Suspending one that is not the user's memory. A window of zeros is allowed. ---- */

/* This rank's part, or no bytes if that is not the device's memory. */
struct mapping window_on_device(const struct window *window);

/* Only where the back end can vacate. The first lets go of all parts in a device's memory, but for their addresses. The
 * second is collective, and puts new memory there, which starts as anything. */
void window_vacate(struct window *window);
tutti_status window_refill(const struct mem_context *context, struct window *window, struct deadline deadline);

/* ---- The steps of the above, for a registration, which is not collective ---- */

/* What a peer needs to map a part, besides a descriptor unless it is on a fabric. */
struct window_handle {
    uint64_t kind;          /* window.c's */
    uint64_t bytes, offset; /* no bytes if the rank has no part */
    struct fabric_handle fabric;
};

/* Makes the user's memory this rank's part. False, with no error set, if the domain cannot map it. The caller closes
 * `*fd`, which stays as it is in a domain of one rank. */
bool window_export(const struct mem_context *context, struct mapping memory, struct window *window,
                   struct window_handle *handle, int *fd);
tutti_status window_import(struct device *device, const struct window_handle *handle, int fd, struct window_part *part);
void window_unmap(struct device *device, struct window_part part);

#endif
