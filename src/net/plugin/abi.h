/* The layout of NCCL's network plugins, versions 5 to 12. Each version keeps the order of the functions, and changes
 * the arguments of a few. A function returns 0 for success. */
#ifndef TUTTI_NET_PLUGIN_ABI_H
#define TUTTI_NET_PLUGIN_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { ABI_OLDEST = 5, ABI_NEWEST = 12, ABI_HANDLE_BYTES = 128, ABI_MAX_REQUESTS = 32 };
enum { ABI_HOST = 1, ABI_GPU = 2, ABI_DMA_BUF = 4 };

typedef void abi_logger(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);
typedef int abi_profiler(void **event, int type, void *parent, int64_t plugin, void *data);

struct abi_config {
    int traffic_class; /* -1 for none */
};

/* Versions 5 and 6 end before `offload`. */
struct abi_properties_v5 {
    char *name, *pci_path;
    uint64_t guid;
    int memories, megabits, port;
    float latency;
    int max_comms, max_receives, offload, offload_version;
};

struct abi_properties_v8 {
    char *name, *pci_path;
    uint64_t guid;
    int memories, global_pins, megabits, port;
    float latency;
    int max_comms, max_receives, offload, offload_version;
};

/* Versions 9 and 10 end before `max_multi_request`, and 11 before `rail`. */
#define ABI_PROPERTIES(most_fused)                          \
    char *name, *pci_path;                                  \
    uint64_t guid;                                          \
    int memories, global_pins, force_flush, megabits, port; \
    float latency;                                          \
    int max_comms, max_receives, offload, offload_version;  \
    int fused_count, fused[most_fused];                     \
    size_t max_message_bytes, max_collective_bytes;         \
    int max_multi_request;                                  \
    int16_t rail, plane

struct abi_properties_v9 {
    ABI_PROPERTIES(4);
};

struct abi_properties_v12 {
    ABI_PROPERTIES(8);
};

union abi_properties {
    struct abi_properties_v5 v5;
    struct abi_properties_v8 v8;
    struct abi_properties_v9 v9;
    struct abi_properties_v12 v12;
};

/* A member of a union serves from its version until the next member's. Version 5 lacks `pin_dma_buf`, so its later
 * functions lie one place earlier. */
struct abi_plugin {
    const char *name;
    union {
        int (*v5)(abi_logger *log);
        int (*v10)(abi_logger *log, abi_profiler *profile);
        int (*v11)(void **context, uint64_t id, struct abi_config *config, abi_logger *log, abi_profiler *profile);
    } init;
    int (*devices)(int *count);
    int (*properties)(int device, union abi_properties *properties);
    union {
        int (*v5)(int device, void *handle, void **listener);
        int (*v11)(void *context, int device, void *handle, void **listener);
    } listen;
    union {
        int (*v5)(int device, void *handle, void **comm);
        int (*v7)(int device, void *handle, void **comm, void **offload);
        int (*v10)(int device, struct abi_config *config, void *handle, void **comm, void **offload);
        int (*v11)(void *context, int device, void *handle, void **comm, void **offload);
    } connect;
    union {
        int (*v5)(void *listener, void **comm);
        int (*v7)(void *listener, void **comm, void **offload);
    } accept;
    union {
        int (*v5)(void *comm, void *data, int bytes, int memory, void **pin);
        int (*v8)(void *comm, void *data, size_t bytes, int memory, void **pin);
    } pin;
    int (*pin_dma_buf)(void *comm, void *data, size_t bytes, int memory, uint64_t offset, int fd, void **pin);
    int (*unpin)(void *comm, void *pin);
    union {
        int (*v5)(void *comm, void *data, int bytes, int tag, void *pin, void **request);
        int (*v9)(void *comm, void *data, size_t bytes, int tag, void *pin, void **request);
        int (*v10)(void *comm, void *data, size_t bytes, int tag, void *pin, void *event, void **request);
    } send;
    union {
        int (*v5)(void *comm, int count, void **data, int *bytes, int *tags, void **pins, void **request);
        int (*v9)(void *comm, int count, void **data, size_t *bytes, int *tags, void **pins, void **request);
        int (*v10)(void *comm, int count, void **data, size_t *bytes, int *tags, void **pins, void **events,
                   void **request);
    } receive;
    int (*flush)(void *comm, int count, void **data, int *bytes, void **pins, void **request);
    int (*test)(void *request, int *done, int *bytes);
    int (*close_send)(void *comm);
    int (*close_receive)(void *comm);
    int (*close_listener)(void *listener);
    void *for_offload[2];           /* from version 7 */
    void *fuse;                     /* from version 9 */
    int (*finalize)(void *context); /* from version 11 */
    void *set_attributes;           /* likewise */
};

#endif
