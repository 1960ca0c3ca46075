/* GPUs that are played by the CPU: the core of the stand-in drivers, which are thin fronts over it. Launches run on
 * threads, ordered only as streams, events and graphs order them. It refuses what a real driver refuses, and where the
 * CPU has protection keys, a host thread that touches a GPU's memory crashes.
 *
 * The environment describes the host, when the driver starts:
 *   STANDIN_GPUS        how many; 8
 *   STANDIN_BUSES       their bus ids, with commas between; GPU i is at abcd:(16 + i):00.0, as in the stand-in NVML
 *   STANDIN_PROCESSORS  of each; 2. A launch takes two to four threads for each
 *   STANDIN_ARCH        as in 90
 *   STANDIN_DRIVER      its version, as in 13000. It refuses the functions and attributes of later ones
 *   STANDIN_ISLAND      peer access works within each group of this many GPUs; all
 *   STANDIN_MIG         1: they are instances of one GPU, with one bus id and no peer access
 *   STANDIN_FABRIC      the number of the host's IMEX domain. Unset, fabric handles are claimed but refused
 *   STANDIN_MULTICAST   set, they have multicast. It is read at each use, and may name a fault of cuda_multicast.c
 *   STANDIN_FAULT       see enum standin_fault
 * NCCL_HOSTID makes them another host's GPUs. */
#ifndef TUTTI_TESTS_STANDIN_H
#define TUTTI_TESTS_STANDIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* CUDA and HIP number these alike. */
// clang-format off
#define STANDIN_RESULTS(X)                                                                                    \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200)    \
    X(INVALID_CONTEXT, 201) X(NO_BINARY_FOR_GPU, 209) X(UNSUPPORTED_PTX_VERSION, 222) X(INVALID_HANDLE, 400)  \
    X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500) X(NOT_READY, 600) X(ILLEGAL_ADDRESS, 700)                         \
    X(HOST_MEMORY_ALREADY_REGISTERED, 712) X(HOST_MEMORY_NOT_REGISTERED, 713) X(NOT_PERMITTED, 800)           \
    X(NOT_SUPPORTED, 801) X(STREAM_CAPTURE_UNSUPPORTED, 900) X(STREAM_CAPTURE_INVALIDATED, 901)               \
    X(STREAM_CAPTURE_MERGE, 902) X(STREAM_CAPTURE_UNJOINED, 904) X(STREAM_CAPTURE_ISOLATION, 905)             \
    X(CAPTURED_EVENT, 907)
// clang-format on
#define STANDIN_CONSTANT(name, number) STANDIN_##name = number,
enum { STANDIN_OK, STANDIN_RESULTS(STANDIN_CONSTANT) };

/* ---- The machine (machine.c) ---- */

enum { STANDIN_MAX_GPUS = 64, STANDIN_GRAIN = 2 << 20 };

/* The values of STANDIN_FAULT, in lower case and without the prefix. */
enum standin_fault {
    FAULT_ABSENT,
    FAULT_LOSE,        /* what is written to another GPU's memory vanishes */
    FAULT_LOSE_STORES, /* only what kernels write there does */
    FAULT_DAMAGE,      /* copies to it arrive with one byte wrong */
    FAULT_DAMAGE_ALL,  /* and so do copies to pinned host memory */
    FAULT_HIDE,        /* the memory of a GPU that is not visible cannot be imported, as under a cgroup */
    FAULT_NO_SHARING,  /* memory cannot be shared by descriptors, as on some virtual GPUs */
    FAULT_NO_PINNING,  /* no more than 1 MiB can be pinned at once */
    FAULT_NO_BINARY,   /* these two are for the loading of kernels */
    FAULT_NEW_PTX,
};

struct standin_gpu {
    int number; /* on the host, whichever are visible */
    unsigned domain, bus, device;
    unsigned char uuid[16];
};

struct standin_machine {
    int count; /* of the visible ones */
    struct standin_gpu gpus[STANDIN_MAX_GPUS];
    int processors, architecture, driver, island, fabric;
    enum standin_fault fault;
    uint64_t host;
};

extern struct standin_machine standin;

/* Fills `standin`, once. `visible` names the variable that lists the visible GPUs. */
int standin_start(const char *visible);
bool standin_are_peers(int number, int other_number);

/* These two are for tests, which find them in the front with dlsym(). The k-th request from now on for memory, a
 * mapping, a stream or an event is refused, or with 0 none. Returns what was left of the last k. */
__attribute__((visibility("default"))) long standin_refuse(long k);
__attribute__((visibility("default"))) int standin_ranges(void);

struct standin_context {
    int ordinal;
    unsigned long long id;
    int error; /* of a kernel; it stays */
    int busy;  /* tasks that have not ended */
    struct standin_stream *legacy, *per_thread, *streams;
};

extern _Thread_local struct standin_context *standin_current;

struct standin_context *standin_primary(int ordinal);
struct standin_context *standin_create_context(int ordinal);

/* ---- Memory (memory.c). All of it needs a current context. ---- */

enum standin_memory { STANDIN_DEVICE, STANDIN_HOST, STANDIN_REGISTERED, STANDIN_RESERVED, STANDIN_MAPPED };

/* Of the first two kinds, and of addresses to map at. Freeing waits for the context's work, as unregistering does. */
int standin_allocate(enum standin_memory kind, size_t bytes, void **address);
int standin_free(enum standin_memory kind, void *address);
int standin_register(void *address, size_t bytes);

struct standin_range {
    enum standin_memory kind;
    char *address;
    size_t bytes;
    unsigned long long id;
    struct standin_allocation *allocation; /* of a mapping */
};

int standin_find(const void *address, struct standin_range *range);
size_t standin_bytes_in_use(int ordinal);

/* Memory that can be shared. It lives while anyone holds or maps it, in any process. */
enum { STANDIN_BY_FD = 1, STANDIN_BY_FABRIC = 8 };
int standin_create(int ordinal, size_t bytes, unsigned shared_by, struct standin_allocation **allocation);
int standin_descriptor(const struct standin_allocation *allocation);
void standin_retain(struct standin_allocation *allocation);
void standin_release(struct standin_allocation *allocation);

/* `shared` points to a descriptor, or to a fabric handle of 64 bytes. */
int standin_export(struct standin_allocation *allocation, unsigned by, void *shared);
int standin_import(unsigned by, const void *shared, struct standin_allocation **allocation);

/* No GPU can address a mapping before it is granted that. */
int standin_map(void *address, size_t bytes, struct standin_allocation *allocation);
int standin_grant(void *address, size_t bytes, int ordinal);
int standin_unmap(void *address, size_t bytes);

/* ---- Kernels (kernels.c) ---- */

struct standin_kernel;

/* Never NULL. One that is unknown cannot be launched. */
const struct standin_kernel *standin_kernel_named(const char *name);

/* ---- Streams and events (streams.c). A stream may be NULL, or 1 or 2 for the vendors' implicit ones. ---- */

struct standin_event;
struct standin_node;

int standin_create_stream(bool blocking, struct standin_stream **stream);
int standin_destroy_stream(struct standin_stream *stream);
int standin_identify_stream(struct standin_stream *stream, unsigned long long *id);
int standin_await_stream(struct standin_stream *stream, bool only_ask);

int standin_create_event(struct standin_event **event);
int standin_record(struct standin_event *event, struct standin_stream *stream);
int standin_wait(struct standin_stream *stream, struct standin_event *event, bool external);
int standin_await_event(struct standin_event *event, bool only_ask);

/* For tests, as standin_refuse() is. While copies are blocked, standin_copy() does not return on any other thread than
 * the one that blocked them, as when a driver's call queues behind a kernel. */
__attribute__((visibility("default"))) void standin_block_copies(bool blocks);
__attribute__((visibility("default"))) int standin_blocked_copies(void);

/* For tests: work of the program's own, which takes as long as the function does. */
__attribute__((visibility("default"))) int standin_add_work(struct standin_stream *stream, void (*function)(long value),
                                                            int value);

/* A copy to or from pageable memory is done when it returns. */
int standin_copy(struct standin_stream *stream, void *to, const void *from, size_t bytes);
int standin_fill(struct standin_stream *stream, void *to, int value, size_t bytes);

/* Writes a word of 64 bits, or holds the stream up until it has that value. */
int standin_use_word(struct standin_stream *stream, void *word, uint64_t value, bool awaits);

/* `loaded_in` is the kernel's context. */
int standin_launch(struct standin_stream *stream, const struct standin_kernel *kernel,
                   const struct standin_context *loaded_in, int blocks, int threads, const void *arguments);

/* For a call, such as loading kernels, that waits for all of the current context's work. */
int standin_await_context(void);

/* ---- Graphs (graphs.c) ---- */

/* CUDA and HIP number these alike too. */
enum standin_capture_mode { STANDIN_GLOBAL, STANDIN_THREAD_LOCAL, STANDIN_RELAXED };
enum standin_capturing { STANDIN_NOT_CAPTURING, STANDIN_CAPTURING, STANDIN_INVALIDATED };

extern _Thread_local enum standin_capture_mode standin_capture_mode;

struct standin_capture {
    enum standin_capturing status;
    uint64_t id;
    struct standin_graph *graph;
    struct standin_node *const *ends;
    size_t count;
};

int standin_begin_capture(struct standin_stream *stream, enum standin_capture_mode mode);
int standin_end_capture(struct standin_stream *stream, struct standin_graph **graph);
int standin_look_at_capture(struct standin_stream *stream, struct standin_capture *capture);
int standin_add_ends(struct standin_stream *stream, struct standin_node *const *nodes, size_t count, bool replace);

/* A node that records the event, or waits for it. */
int standin_add_event_node(struct standin_graph *graph, struct standin_node *const *after, size_t count,
                           struct standin_event *event, bool records, struct standin_node **node);
int standin_add_edge(struct standin_node *from, struct standin_node *to);
int standin_remove_edge(struct standin_node *from, struct standin_node *to);

void standin_hold_graph(struct standin_graph *graph);
void standin_drop_graph(struct standin_graph *graph);
int standin_launch_graph(struct standin_graph *graph, struct standin_stream *stream);

#endif
