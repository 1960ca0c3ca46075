/* The stand-in for HIP: memory. All of a device's can be shared, and is a mapping to the core. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "amd/standin_hip.h"

#define MEMORY_BYTES (UINT64_C(64) << 30)

struct block {
    struct block *next;
    char *address;
    size_t asked, bytes;
    int device;
    int fd; /* behind its IPC handle, or -1 */
    bool opened, cached;
};

struct handle {
    int process, fd;
    size_t bytes;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;
static uint64_t admitted[STANDIN_MAX_GPUS]; /* a bit for each device that has enabled access to that one */

/* With the lock held. */
static struct block **block_at(const void *address)
{
    struct block **link = &blocks;
    while (*link && (uintptr_t)address - (uintptr_t)(*link)->address >= (*link)->bytes)
        link = &(*link)->next;
    return link;
}

static struct block look_up(const void *address)
{
    pthread_mutex_lock(&lock);
    const struct block found = *block_at(address) ? **block_at(address) : (struct block){0};
    pthread_mutex_unlock(&lock);
    return found;
}

bool is_cached(const void *address)
{
    return look_up(address).cached;
}

static int map(struct standin_allocation *allocation, struct block block, void **memory)
{
    block.device = standin_current->ordinal;
    block.fd = -1;
    if (standin_allocate(STANDIN_RESERVED, block.bytes, memory) || standin_map(*memory, block.bytes, allocation))
        abort();
    standin_release(allocation);
    if (standin_grant(*memory, block.bytes, block.device)) {
        standin_unmap(*memory, block.bytes);
        standin_free(STANDIN_RESERVED, *memory);
        return STANDIN_INVALID_DEVICE;
    }
    struct block *listed = malloc(sizeof *listed);
    if (!listed)
        abort();
    pthread_mutex_lock(&lock);
    for (int peer = 0; peer < standin.count && !block.opened; peer++)
        if (admitted[block.device] >> peer & 1)
            standin_grant(*memory, block.bytes, peer);
    block.address = *memory;
    block.next = blocks;
    *listed = block;
    blocks = listed;
    pthread_mutex_unlock(&lock);
    return STANDIN_OK;
}

static int unmap(void *memory, bool opened)
{
    const struct block block = look_up(memory);
    if (block.address != memory || block.opened != opened)
        return STANDIN_INVALID_VALUE;
    struct standin_context *home = standin_current;
    standin_current = standin_primary(block.device);
    standin_await_context();
    standin_current = home;

    pthread_mutex_lock(&lock);
    struct block **link = block_at(memory), *listed = *link;
    *link = listed->next;
    pthread_mutex_unlock(&lock);
    if (listed->fd >= 0)
        close(listed->fd);
    free(listed);
    standin_unmap(memory, block.bytes);
    return standin_free(STANDIN_RESERVED, memory);
}

int hipMemGetInfo(size_t *available, size_t *total)
{
    arrive();
    *total = MEMORY_BYTES;
    *available = MEMORY_BYTES - standin_bytes_in_use(standin_current->ordinal);
    return STANDIN_OK;
}

int hipExtMallocWithFlags(void **memory, size_t bytes, unsigned flags)
{
    arrive();
    const struct block block = {.asked = bytes,
                                .bytes = (bytes + STANDIN_GRAIN - 1) / STANDIN_GRAIN * STANDIN_GRAIN,
                                .cached = flags == HIP_MALLOC_CACHED};
    struct standin_allocation *allocation;
    int result = block.cached || flags == HIP_MALLOC_UNCACHED
                     ? standin_create(standin_current->ordinal, block.bytes, STANDIN_BY_FD, &allocation)
                     : STANDIN_INVALID_VALUE;
    return noted(result ? result : map(allocation, block, memory));
}

int hipFree(void *memory)
{
    HIP_RETURN(look_up(memory).address ? unmap(memory, false) : standin_free(STANDIN_HOST, memory));
}

int hipMemGetAddressRange(void **base, size_t *bytes, void *address)
{
    struct standin_range range;
    if (standin_find(address, &range))
        return noted(STANDIN_NOT_FOUND);
    *base = range.address;
    *bytes = range.kind == STANDIN_MAPPED ? look_up(address).asked : range.bytes;
    return STANDIN_OK;
}

/* An id has only 32 bits. */
int hipPointerGetAttribute(void *value, int attribute, void *address)
{
    struct standin_range range;
    if (attribute != HIP_POINTER_BUFFER_ID || standin_find(address, &range))
        return noted(STANDIN_INVALID_VALUE);
    *(uint32_t *)value = (uint32_t)range.id;
    return STANDIN_OK;
}

/* ---- Sharing ---- */

int hipDeviceEnablePeerAccess(int peer, unsigned flags)
{
    arrive();
    const int device = standin_current->ordinal;
    int can = 0;
    if (flags || hipDeviceCanAccessPeer(&can, device, peer) || !can)
        return noted(flags ? STANDIN_INVALID_VALUE : STANDIN_INVALID_DEVICE);
    pthread_mutex_lock(&lock);
    const bool already = admitted[peer] >> device & 1;
    admitted[peer] |= UINT64_C(1) << device;
    for (const struct block *block = blocks; block; block = block->next)
        if (block->device == peer && !block->opened)
            standin_grant(block->address, block->bytes, device);
    pthread_mutex_unlock(&lock);
    return noted(already ? HIP_ERROR_PEER_ALREADY_ENABLED : STANDIN_OK);
}

int hipIpcGetMemHandle(struct hip_ipc_handle *handle, void *memory)
{
    struct standin_range range;
    if (standin_find(memory, &range) || !range.allocation || getenv("STANDIN_NO_IPC"))
        return noted(STANDIN_INVALID_VALUE);
    pthread_mutex_lock(&lock);
    struct block *block = *block_at(memory);
    const int result = block->fd < 0 ? standin_export(range.allocation, STANDIN_BY_FD, &block->fd) : STANDIN_OK;
    memcpy(handle, &(struct handle){getpid(), block->fd, block->bytes}, sizeof(struct handle));
    pthread_mutex_unlock(&lock);
    return noted(result);
}

int hipIpcOpenMemHandle(void **memory, struct hip_ipc_handle handle, unsigned flags)
{
    arrive();
    struct handle theirs;
    memcpy(&theirs, &handle, sizeof theirs);
    if (flags != (rocm_version() < 60000000 ? 0 : 1))
        return noted(STANDIN_INVALID_VALUE);
    if (theirs.process == getpid())
        return noted(STANDIN_INVALID_CONTEXT);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs.process, theirs.fd);
    const int fd = open(path, O_RDWR | O_CLOEXEC);
    struct standin_allocation *allocation;
    const int result = fd < 0 ? STANDIN_INVALID_VALUE : standin_import(STANDIN_BY_FD, &fd, &allocation);
    if (fd >= 0)
        close(fd);
    const struct block block = {.asked = theirs.bytes, .bytes = theirs.bytes, .opened = true};
    return noted(result ? result : map(allocation, block, memory));
}

int hipIpcCloseMemHandle(void *memory)
{
    HIP_RETURN(unmap(memory, true));
}

/* ---- The host's ---- */

int hipHostMalloc(void **memory, size_t bytes, unsigned flags)
{
    (void)flags;
    HIP_RETURN(standin_allocate(STANDIN_HOST, bytes, memory));
}

int hipMallocManaged(void **memory, size_t bytes, unsigned flags)
{
    return hipHostMalloc(memory, bytes, flags);
}

int hipHostFree(void *memory)
{
    HIP_RETURN(standin_free(STANDIN_HOST, memory));
}

int hipHostRegister(void *host, size_t bytes, unsigned flags)
{
    (void)flags;
    HIP_RETURN(standin_register(host, bytes));
}

int hipHostUnregister(void *host)
{
    HIP_RETURN(standin_free(STANDIN_REGISTERED, host));
}

int hipHostGetDevicePointer(void **on_device, void *host, unsigned flags)
{
    struct standin_range range;
    *on_device = host;
    HIP_RETURN(flags ? STANDIN_INVALID_VALUE : standin_find(host, &range));
}
