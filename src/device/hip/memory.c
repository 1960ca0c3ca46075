/* An AMD GPU's memory. A descriptor for it is a small file that holds a record. Another process opens the record's IPC
 * handle, which keeps the memory alive. HIP refuses that in the owner's process, whose GPUs use the address itself. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/thread.h"
#include "device/deferred_free.h"
#include "device/hip/device.h"

/* The runtime cuts smaller allocations out of shared blocks. */
#define GRAIN (2 * MIB)

struct hip_export_record {
    uint64_t process; /* random, since two containers may have the same process id */
    char *address;
    uint64_t serial; /* 0 unless create() made it */
    int ordinal;
    int error; /* from getting the handle, which matters only to another process */
    struct hip_ipc_handle handle;
};

/* One for each create() or import() that is yet to be undone. Memory that create() made goes with its last view. */
struct hip_view {
    struct hip_view *next;
    struct device *device;
    char *address;
    uint64_t serial; /* as in a record */
    bool opened;     /* by a handle */
};

static struct global_lock lock = GLOBAL_LOCK_INIT(NULL);
static struct hip_view *views;
static uint64_t serials;

static uint64_t process;

static void draw_process(void)
{
    if (getentropy(&process, sizeof process) != 0)
        process = (uint64_t)getpid();
}

static uint64_t this_process(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_process);
    return process;
}

/* With the lock held. Gives 0 if create() made nothing there, or it is gone. */
static uint64_t serial_at(const char *address)
{
    for (const struct hip_view *view = views; view; view = view->next)
        if (view->address == address && view->serial)
            return view->serial;
    return 0;
}

/* With the lock held. */
static void list_view(struct hip_view *view)
{
    view->next = views;
    views = view;
}

/* A heap is uncached and fine-grained, so that a running kernel sees what its peers write there. */
tutti_status hip_create(struct device *device, enum memory_use use, size_t bytes, struct mapping *mapping)
{
    struct hip_view *view = malloc(sizeof *view);
    if (!view)
        return fail_system("cannot allocate on GPU %d", device->ordinal);
    void *memory = NULL;
    bytes = round_up(bytes, GRAIN);
    struct device_scope scope = hip_enter(device, true);
    int error = hip_result(
        hip.ExtMallocWithFlags(&memory, bytes, use == MEMORY_FOR_HEAP ? HIP_MALLOC_UNCACHED : HIP_MALLOC_CACHED));
    hip_leave(scope, TUTTI_OK);
    if (error) {
        free(view);
        return fail(TUTTI_ERROR_DEVICE, "cannot allocate %zu %sbytes on GPU %d: %s", bytes,
                    use == MEMORY_FOR_HEAP ? "uncached " : "", device->ordinal, hip.GetErrorName(error));
    }
    global_lock_take(&lock);
    *view = (struct hip_view){.device = device, .address = memory, .serial = ++serials};
    list_view(view);
    global_lock_drop(&lock);
    *mapping = (struct mapping){memory, bytes};
    return TUTTI_OK;
}

bool hip_identify(struct device *device, const void *address, struct allocation *allocation)
{
    void *base = NULL;
    allocation->id = 0; /* the runtime may fill only its low half */
    struct device_scope scope = hip_enter(device, true);
    bool known = HIP_WORKS(PointerGetAttribute, &allocation->id, HIP_POINTER_BUFFER_ID, (void *)address) &&
                 HIP_WORKS(MemGetAddressRange, &base, &allocation->whole.bytes, (void *)address);
    hip_leave(scope, TUTTI_OK);
    allocation->whole.address = base;
    return known && base;
}

bool hip_export(struct device *device, struct mapping whole, int *fd)
{
    struct hip_export_record record = {.process = this_process(), .address = whole.address, .ordinal = device->ordinal};
    struct device_scope scope = hip_enter(device, true);
    record.error = hip_result(hip.IpcGetMemHandle(&record.handle, whole.address));
    hip_leave(scope, TUTTI_OK);
    global_lock_take(&lock);
    record.serial = serial_at(whole.address);
    global_lock_drop(&lock);

    int file = record.error && !record.serial ? -1 : memfd_create("tutti", MFD_CLOEXEC);
    if (file < 0)
        return false;
    if (write(file, &record, sizeof record) != sizeof record) {
        close(file);
        return false;
    }
    *fd = file;
    return true;
}

/* From the thread's device, to all that the owner has allocated or will. */
static int enable_access(int owner)
{
    int error = hip_result(hip.DeviceEnablePeerAccess(owner, 0));
    return error == HIP_ERROR_PEER_ALREADY_ENABLED ? HIP_OK : error;
}

static tutti_status open_record(const struct hip_export_record *record, struct hip_view *view)
{
    const int ordinal = view->device->ordinal;
    view->opened = record->process != this_process();
    if (!view->opened) {
        view->address = record->address;
        view->serial = record->serial;
        int error = record->ordinal == ordinal ? HIP_OK : enable_access(record->ordinal);
        return error ? fail(TUTTI_ERROR_DEVICE, "GPU %d cannot address the memory of GPU %d: %s", ordinal,
                            record->ordinal, hip.GetErrorName(error))
                     : TUTTI_OK;
    }
    void *memory = NULL;
    int error = record->error ? record->error
                              : hip_result(hip.IpcOpenMemHandle(&memory, record->handle, hip_ipc_flag(hip.version)));
    view->address = memory;
    return error ? fail(TUTTI_ERROR_DEVICE,
                        "GPU %d cannot map another process's memory (%s gave %s); check that each process sees the "
                        "other's GPU, and that HSA_ENABLE_IPC_MODE_LEGACY suits the kernel's driver",
                        ordinal, record->error ? "its hipIpcGetMemHandle" : "hipIpcOpenMemHandle",
                        hip.GetErrorName(error))
                 : TUTTI_OK;
}

tutti_status hip_import(struct device *device, int fd, size_t bytes, struct mapping *mapping)
{
    struct hip_export_record record;
    struct hip_view *view = pread(fd, &record, sizeof record, 0) == sizeof record ? malloc(sizeof *view) : NULL;
    if (!view)
        return fail_system("cannot read the handle of a peer's memory");
    *view = (struct hip_view){.device = device};
    struct device_scope scope = hip_enter(device, true);
    tutti_status status = hip_leave(scope, open_record(&record, view));
    *mapping = (struct mapping){view->address, bytes};

    global_lock_take(&lock);
    if (status == TUTTI_OK && view->serial && serial_at(view->address) != view->serial)
        status = fail(TUTTI_ERROR_DEVICE, "GPU %d has freed the memory that it offered", record.ordinal);
    if (status == TUTTI_OK)
        list_view(view);
    global_lock_drop(&lock);
    if (status != TUTTI_OK) {
        free(view);
        *mapping = (struct mapping){0};
    }
    return status;
}

static void release(void *argument)
{
    const struct hip_view *view = argument;
    struct device_scope scope = hip_enter(view->device, true);
    hip_result(view->opened ? hip.IpcCloseMemHandle(view->address) : hip.Free(view->address));
    hip_leave(scope, TUTTI_OK);
}

/* The oldest view goes first: a user's memory may have been freed under it, and its address given to us. */
void hip_unmap(struct device *device, struct mapping mapping)
{
    struct hip_view **oldest = NULL;
    global_lock_take(&lock);
    for (struct hip_view **link = &views; *link; link = &(*link)->next)
        if ((*link)->device == device && (*link)->address == mapping.address)
            oldest = link;
    struct hip_view *view = oldest ? *oldest : NULL;
    if (view)
        *oldest = view->next;
    const bool was_last = view && view->serial && !serial_at(view->address);
    global_lock_drop(&lock);

    if (was_last || (view && view->opened))
        deferred_free(release, view, sizeof *view);
    free(view);
}

void hip_open_to_peers(struct device *device, struct mapping mapping)
{
    (void)mapping;
    for (int ordinal = 0, count = hip_backend.count(); ordinal < count; ordinal++) {
        int can = 0;
        if (ordinal == device->ordinal || !HIP_WORKS(DeviceCanAccessPeer, &can, ordinal, device->ordinal) || !can)
            continue;
        struct device_scope scope = hip_enter(&(struct device){.ordinal = ordinal}, true);
        enable_access(device->ordinal);
        hip_leave(scope, TUTTI_OK);
    }
}

/* Registered memory is fine-grained unless a flag says otherwise. */
tutti_status hip_pin(struct device *device, char *host, size_t bytes, char **on_device)
{
    void *address = NULL;
    struct device_scope scope = hip_enter(device, true);
    int error = hip_result(hip.HostRegister(host, bytes, HIP_REGISTER_MAPPED));
    if (!error && (error = hip_result(hip.HostGetDevicePointer(&address, host, 0))))
        hip_result(hip.HostUnregister(host));
    *on_device = address;
    return hip_leave(scope, error ? fail(TUTTI_ERROR_SYSTEM, "cannot pin %zu bytes of host memory for GPU %d: %s",
                                         bytes, device->ordinal, hip.GetErrorName(error))
                                  : TUTTI_OK);
}

void hip_unpin(struct device *device, char *host)
{
    struct device_scope scope = hip_enter(device, true);
    hip_result(hip.HostUnregister(host));
    hip_leave(scope, TUTTI_OK);
}

bool hip_export_dma_buf(struct device *device, struct mapping range, int *fd, uint64_t *offset)
{
    (void)device;
    if (!hip.export_dma_buf || hip.export_dma_buf(range.address, range.bytes, fd, offset) != 0)
        return false;
    fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return true;
}

tutti_status hip_copy(struct device *device, void *to, const void *from, size_t bytes)
{
    void *copy_stream = gpu_of(device)->copy_stream;
    struct device_scope scope = hip_enter(device, true);
    tutti_status status = HIP_CALL(MemcpyAsync, to, from, bytes, HIP_COPY_ANY_WAY, copy_stream);
    return hip_leave(scope, HIP_TRY(status, StreamSynchronize, copy_stream));
}

tutti_status hip_fill(struct device *device, void *to, uint8_t value, size_t bytes)
{
    void *copy_stream = gpu_of(device)->copy_stream;
    struct device_scope scope = hip_enter(device, true);
    tutti_status status = HIP_CALL(MemsetAsync, to, value, bytes, copy_stream);
    return hip_leave(scope, HIP_TRY(status, StreamSynchronize, copy_stream));
}
