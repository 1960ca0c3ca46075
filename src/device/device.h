/* Memory, the sharing of it, streams and launching, behind one table of functions for each back end.
 *
 * A device lives as long as the process. Any thread may call: a function selects the device for itself, restores the
 * thread's own, and does not disturb a capture. Only a queue's streams and launches are for one thread at a time. */
#ifndef TUTTI_DEVICE_DEVICE_H
#define TUTTI_DEVICE_DEVICE_H

#include <stdbool.h>

#include "tutti.h"

struct hip_code {
    const char *target; /* as in "gfx942" */
    const void *object;
};

/* Kernels that a GPU loads together. */
struct module {
    const void *cuda_fatbin;
    const struct hip_code *hip; /* up to one without a target */
};

/* Those of one module follow each other. A CPU runs an entry once for each block. */
struct image_entry {
    const char *name;
    const struct module *module;
    void (*cpu)(const void *arguments, int index, int blocks);
};

struct image {
    const struct image_entry *entries;
    int count;
    const char *cuda_archs; /* as in "80 90" */
};

static inline bool begins_module(const struct image *image, int entry)
{
    return entry == 0 || image->entries[entry].module != image->entries[entry - 1].module;
}

struct grid {
    int blocks, threads;
};

struct device {
    const struct backend *backend;
    int ordinal;
    unsigned char uuid[16];
    uint64_t bus;      /* its PCI address, as hex digits */
    int processors;    /* a GPU's multiprocessors, or the machine's cores */
    int channels;      /* a GPU's queues in hardware, which the process's streams share */
    bool time_sliced;  /* kernels of different processes take turns */
    bool isolated;     /* what create() makes cannot be exported, as on some virtual GPUs */
    bool rdma;         /* an adapter can address what create() makes, given a dma-buf or a peer-memory module */
    bool rdma_orders;  /* and kernels see its writes in order, so that a receive needs no flush */
    bool prefers_fnuz; /* software for it means the FNUZ encodings by 8-bit floats */
    char model[96];    /* a GPU's name */
    char runtime[16];  /* as in "cuda13.0" */
};

/* Memory that several processes can address. */
struct mapping {
    char *address;
    size_t bytes;
};

/* Peers write a heap while a kernel reads it, which on some GPUs needs a kind of memory of its own. */
enum memory_use { MEMORY_FOR_USER, MEMORY_FOR_HEAP };

/* Host memory that a device's kernels can address too. */
struct pinned {
    char *host, *on_device;
    size_t bytes;
};

/* Names memory to the other hosts of a multi-node NVLink clique. */
struct fabric_handle {
    unsigned char data[64];
};

/* The allocation that an address lies in. One that is freed and made again has another id. */
struct allocation {
    struct mapping whole;
    uint64_t id;
};

/* What one communicator launches through. On a GPU its two memories stay valid after it is closed, for the sake
 * of graphs, but another queue may get them. */
struct queue {
    struct device *device;
    void *state;                  /* in the device's memory */
    void *status_page;            /* the status page, in host memory */
    void *status_page_on_device;  /* where kernels find it */
    unsigned long long stream_id; /* of the latest eager launch on a GPU; 0 if the vendor has none */
};

/* For a back end whose launches return before they have run. */
struct stream_functions {
    /* Gives 0 if the stream is not being captured. */
    tutti_status (*capture_of)(struct queue *queue, void *stream, uint64_t *capture);
    /* Launches come between these two. They run after the queue's earlier ones, whatever stream or graph those were in.
     * With `mixing` off, the user sees to that for graphs. */
    tutti_status (*begin)(struct queue *queue, void *stream, uint64_t capture, bool mixing);
    tutti_status (*end)(struct queue *queue, void *stream);
    /* Makes `later` wait for what `earlier` holds now. */
    tutti_status (*link)(struct queue *queue, void *earlier, void *later);
    /* A stream of the queue's own. */
    tutti_status (*side_stream)(struct queue *queue, void **stream);
    /* Gives TUTTI_IN_PROGRESS until the launches so far have run. */
    tutti_status (*poll)(struct queue *queue);
};

/* While it lasts, the thread has a device selected. In a relaxed one it may do what would otherwise break a capture. */
struct device_scope {
    void *previous_context; /* CUDA's */
    int previous_device;    /* HIP's */
    int capture_mode;
    bool moved, relaxed;
};

struct backend {
    tutti_backend kind;
    int (*count)(void);
    /* `ordinal` is below count(), or TUTTI_CURRENT_DEVICE: then a thread that has chosen none gets `fallback`. */
    tutti_status (*open)(int ordinal, int fallback, struct device **device);

    /* Begin and end a scope. NULL on the CPU. */
    struct device_scope (*select)(struct device *device, bool relaxed);
    tutti_status (*unselect)(struct device_scope scope, tutti_status status);

    /* `bytes` is rounded up. The CPU's memory starts as zeros, and a GPU's as anything. */
    tutti_status (*create)(struct device *device, enum memory_use use, size_t bytes, struct mapping *mapping);
    /* False if the memory is of a kind that cannot be shared. Neither reports an error. The caller closes `*fd`. */
    bool (*identify)(struct device *device, const void *address, struct allocation *allocation);
    bool (*export)(struct device *device, struct mapping whole, int *fd);
    /* The mapping keeps the memory alive, whatever becomes of its owner. `fd` stays the caller's. */
    tutti_status (*import)(struct device *device, int fd, size_t bytes, struct mapping *mapping);
    /* Undoes create() or import(). */
    void (*unmap)(struct device *device, struct mapping mapping);
    /* The same, but its addresses stay reserved until unmap(); remap() puts the memory of `from` there too. The CPU has
     * no remap(): it drops the pages from under every mapping, and those then read as zeros. Both may be NULL. */
    void (*vacate)(struct device *device, struct mapping mapping);
    tutti_status (*remap)(struct device *device, struct mapping from, struct mapping vacant);
    /* Lets the process's other devices address what create() made, where they can. */
    void (*open_to_peers)(struct device *device, struct mapping mapping);
    /* False only if the process sees that GPU, and the driver says that this one cannot address it. NULL on the CPU. */
    bool (*reaches)(struct device *device, const unsigned char uuid[16]);
    /* For pinned_create() and its like. `host` is whole pages. Both are NULL on the CPU. */
    tutti_status (*pin)(struct device *device, char *host, size_t bytes, char **on_device);
    void (*unpin)(struct device *device, char *host);
    /* For ibv_reg_dmabuf_mr(), of whole pages of the device's memory. False, with no error reported, if the driver
     * cannot. The caller closes `*fd`; `*offset` is where the range begins in it. May be NULL. */
    bool (*export_dma_buf)(struct device *device, struct mapping range, int *fd, uint64_t *offset);
    /* Like create() and import(), across hosts. Both are NULL where there is no such fabric. */
    tutti_status (*create_on_fabric)(struct device *device, size_t bytes, struct mapping *mapping,
                                     struct fabric_handle *handle);
    tutti_status (*import_from_fabric)(struct device *device, const struct fabric_handle *handle, size_t bytes,
                                       struct mapping *mapping);
    /* Both are done when they return, and wait for no stream of the user's. */
    tutti_status (*copy)(struct device *device, void *to, const void *from, size_t bytes);
    tutti_status (*fill)(struct device *device, void *to, uint8_t value, size_t bytes);

    /* The image and the sizes are the same in every call. Loads every kernel, and zeroes both memories. */
    tutti_status (*open_queue)(struct device *device, const struct image *image, size_t state_bytes,
                               size_t status_bytes, struct queue **queue);
    void (*close_queue)(struct queue *queue);
    /* `arguments` is copied. */
    tutti_status (*launch)(struct queue *queue, void *stream, int kernel, struct grid grid, const void *arguments);
    /* Records an event of the user's on a stream. NULL on the CPU. */
    tutti_status (*record)(struct device *device, void *event, void *stream);

    const struct stream_functions *streams;      /* NULL on the CPU */
    const struct stream_operations *operations;  /* of stream_operations.h, or NULL */
    const struct engine_functions *engine;       /* of engine.h, or NULL */
    const struct multicast_functions *multicast; /* of multicast_object.h, or NULL */
};

extern const struct backend cpu_backend, cuda_backend, hip_backend;

/* Resolves TUTTI_BACKEND_DEFAULT and TUTTI_CURRENT_DEVICE. `fallback` is taken modulo the number of devices. */
tutti_status device_open(tutti_backend backend, int ordinal, int fallback, struct device **device);

/* Around code that calls the vendor's runtime itself, such as a plugin's, which takes the thread's device for its own.
 */
static inline struct device_scope device_select(struct device *device)
{
    return device->backend->select ? device->backend->select(device, true) : (struct device_scope){0};
}

static inline void device_unselect(struct device *device, struct device_scope scope)
{
    if (device->backend->unselect)
        device->backend->unselect(scope, TUTTI_OK);
}

/* Anonymous, and of zeros. The caller closes it after a success. */
tutti_status memory_file(size_t bytes, int *fd);

/* `bytes` is rounded up, and starts as zeros. Unless `fd` is NULL, it gets a descriptor for pinned_import() in any
 * process of the host, which the caller closes. Like create(), these two may wait for the device's kernels. */
tutti_status pinned_create(struct device *device, size_t bytes, struct pinned *pinned, int *fd);
tutti_status pinned_import(struct device *device, int fd, size_t bytes, struct pinned *pinned);
/* Undoes either, and waits for no kernel: beside one, the memory comes back later. One of zeros is allowed. */
void pinned_free(struct device *device, struct pinned pinned);

#endif
