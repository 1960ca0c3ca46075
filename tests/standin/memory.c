/* The GPUs' memory. What can be shared is an anonymous file, with a label after its end. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "standin/core.h"

#define LABEL_MAGIC UINT64_C(0x6e69646e617473)

enum { DIRTY_BYTES = 256 << 10 };

struct label {
    uint64_t magic, host, bytes;
    int32_t number, fabric;
    uint64_t shared_by;
};

struct standin_allocation {
    struct label label;
    int fd, holders;
    bool imported;
};

struct fabric_handle {
    uint64_t magic, inode;
    int32_t process, fd;
    char rest[40];
};

struct range {
    struct standin_range is;
    struct range *next;
    uint64_t granted; /* a bit for each ordinal */
    char *for_copies; /* if that is not where kernels write */
    bool damages;
};

/* A mapping comes before the addresses that it lies in. */
static struct range *ranges;

static int key = -1;

static void make_key(void)
{
    key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
}

static int device_key(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_key);
    return key;
}

void become_gpu(void)
{
    if (device_key() >= 0)
        pkey_set(key, 0);
}

static void hide_from_host(void *address, size_t bytes)
{
    pkey_mprotect(address, bytes, PROT_READ | PROT_WRITE, device_key());
}

/* A GPU's memory starts as anything. */
static const char *dirt(void)
{
    static char bytes[DIRTY_BYTES];
    return bytes[0] ? bytes : memset(bytes, 0xa5, sizeof bytes);
}

static struct range **range_at(const void *address)
{
    struct range **link = &ranges;
    while (*link && (uintptr_t)address - (uintptr_t)(*link)->is.address >= (*link)->is.bytes)
        link = &(*link)->next;
    return link;
}

static struct range *add_range(enum standin_memory kind, void *address, size_t bytes, uint64_t granted)
{
    static unsigned long long made;
    struct range *range = grab(sizeof *range);
    *range = (struct range){{kind, address, bytes, ++made, NULL}, ranges, granted, NULL, false};
    return ranges = range;
}

static void remove_range(struct range **link)
{
    struct range *range = *link;
    *link = range->next;
    free(range);
}

static int check_caller(void)
{
    return standin_current ? check_captures() : STANDIN_INVALID_CONTEXT;
}

/* ---- Plain memory ---- */

int standin_allocate(enum standin_memory kind, size_t bytes, void **address)
{
    LOCKED;
    const bool reserves = kind == STANDIN_RESERVED;
    int result = reserves ? STANDIN_OK : check_caller();
    if (result || !bytes || (reserves && bytes % STANDIN_GRAIN))
        return result ? result : STANDIN_INVALID_VALUE;
    if (is_refused())
        return STANDIN_OUT_OF_MEMORY;
    *address = mmap(NULL, bytes, reserves ? PROT_NONE : PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*address == MAP_FAILED)
        return STANDIN_OUT_OF_MEMORY;
    if (kind == STANDIN_DEVICE) {
        memcpy(*address, dirt(), bytes < DIRTY_BYTES ? bytes : DIRTY_BYTES);
        hide_from_host(*address, bytes);
    }
    add_range(kind, *address, bytes,
              reserves                 ? 0
              : kind == STANDIN_DEVICE ? UINT64_C(1) << standin_current->ordinal
                                       : UINT64_MAX);
    return STANDIN_OK;
}

int standin_register(void *address, size_t bytes)
{
    LOCKED;
    int result = check_caller();
    if (result)
        return result;
    if (*range_at(address) || *range_at((char *)address + bytes - 1))
        return STANDIN_HOST_MEMORY_ALREADY_REGISTERED;
    if (is_refused() || (standin.fault == FAULT_NO_PINNING && bytes > 1 << 20))
        return STANDIN_OUT_OF_MEMORY;
    add_range(STANDIN_REGISTERED, address, bytes, UINT64_MAX)->damages = standin.fault == FAULT_DAMAGE_ALL;
    return STANDIN_OK;
}

int standin_free(enum standin_memory kind, void *address)
{
    LOCKED;
    int result = kind == STANDIN_RESERVED ? STANDIN_OK : check_caller();
    if (result || !address)
        return result;
    if (kind != STANDIN_RESERVED)
        context_await(standin_current);
    struct range **link = range_at(address);
    if (!*link || (*link)->is.address != address || (*link)->is.kind != kind)
        return kind == STANDIN_REGISTERED ? STANDIN_HOST_MEMORY_NOT_REGISTERED : STANDIN_INVALID_VALUE;
    if (kind != STANDIN_REGISTERED)
        munmap(address, (*link)->is.bytes);
    remove_range(link);
    return STANDIN_OK;
}

int standin_find(const void *address, struct standin_range *range)
{
    LOCKED;
    const struct range *found = *range_at(address);
    if (!found || found->is.kind == STANDIN_RESERVED)
        return STANDIN_INVALID_VALUE;
    *range = found->is;
    return STANDIN_OK;
}

int standin_ranges(void)
{
    LOCKED;
    int count = 0;
    for (const struct range *range = ranges; range; range = range->next)
        count++;
    return count;
}

size_t standin_bytes_in_use(int ordinal)
{
    LOCKED;
    size_t bytes = 0;
    for (const struct range *range = ranges; range; range = range->next) {
        const struct standin_allocation *allocation = range->is.allocation;
        if (allocation ? !allocation->imported && allocation->label.number == standin.gpus[ordinal].number
                       : range->granted == UINT64_C(1) << ordinal)
            bytes += range->is.bytes;
    }
    return bytes;
}

/* ---- Memory that can be shared ---- */

int standin_create(int ordinal, size_t bytes, unsigned shared_by, struct standin_allocation **allocation)
{
    LOCKED;
    if (ordinal < 0 || ordinal >= standin.count)
        return STANDIN_INVALID_DEVICE;
    if (!bytes || bytes % STANDIN_GRAIN)
        return STANDIN_INVALID_VALUE;
    if (shared_by & STANDIN_BY_FD && standin.fault == FAULT_NO_SHARING)
        return STANDIN_NOT_SUPPORTED;
    if (shared_by & STANDIN_BY_FABRIC && standin.fabric < 0)
        return STANDIN_NOT_PERMITTED;
    const struct label label = {LABEL_MAGIC,    standin.host, bytes, standin.gpus[ordinal].number,
                                standin.fabric, shared_by};
    const int fd = bytes >> 36 || is_refused() ? -1 : memfd_create("standin", MFD_CLOEXEC);
    if (fd < 0 || pwrite(fd, dirt(), DIRTY_BYTES, 0) < 0 || pwrite(fd, &label, sizeof label, (off_t)bytes) < 0) {
        if (fd >= 0)
            close(fd);
        return STANDIN_OUT_OF_MEMORY;
    }
    *allocation = grab(sizeof **allocation);
    **allocation = (struct standin_allocation){label, fd, 1, false};
    return STANDIN_OK;
}

int standin_descriptor(const struct standin_allocation *allocation)
{
    return allocation->fd;
}

void standin_retain(struct standin_allocation *allocation)
{
    LOCKED;
    allocation->holders++;
}

static void release(struct standin_allocation *allocation)
{
    if (--allocation->holders)
        return;
    close(allocation->fd);
    free(allocation);
}

void standin_release(struct standin_allocation *allocation)
{
    LOCKED;
    release(allocation);
}

int standin_export(struct standin_allocation *allocation, unsigned by, void *shared)
{
    struct stat file;
    if (!(allocation->label.shared_by & by) || allocation->imported || fstat(allocation->fd, &file) != 0)
        return STANDIN_INVALID_VALUE;
    if (is_refused())
        return STANDIN_OUT_OF_MEMORY;
    if (by == STANDIN_BY_FD)
        return (*(int *)shared = dup(allocation->fd)) < 0 ? STANDIN_OUT_OF_MEMORY : STANDIN_OK;
    memcpy(shared, &(struct fabric_handle){LABEL_MAGIC, file.st_ino, getpid(), allocation->fd, {0}},
           sizeof(struct fabric_handle));
    return STANDIN_OK;
}

static int open_fabric_handle(const void *shared)
{
    struct fabric_handle handle;
    char path[64];
    struct stat file;
    memcpy(&handle, shared, sizeof handle);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.fd);
    return handle.magic == LABEL_MAGIC && stat(path, &file) == 0 && file.st_ino == handle.inode
               ? open(path, O_RDWR | O_CLOEXEC)
               : -1;
}

static int check_import(unsigned by, const struct label *label)
{
    if (by == STANDIN_BY_FABRIC)
        return label->fabric == standin.fabric ? STANDIN_OK : STANDIN_NOT_PERMITTED;
    bool visible = false;
    for (int i = 0; i < standin.count; i++)
        visible |= standin.gpus[i].number == label->number;
    return label->host == standin.host && (visible || standin.fault != FAULT_HIDE) ? STANDIN_OK
                                                                                   : STANDIN_INVALID_DEVICE;
}

int standin_import(unsigned by, const void *shared, struct standin_allocation **allocation)
{
    if (is_refused())
        return STANDIN_OUT_OF_MEMORY;
    const int fd = by == STANDIN_BY_FD ? fcntl(*(const int *)shared, F_DUPFD_CLOEXEC, 0) : open_fabric_handle(shared);
    if (fd < 0)
        return STANDIN_INVALID_VALUE;
    struct label label = {0};
    struct stat file;
    int result = STANDIN_INVALID_VALUE;
    if (fstat(fd, &file) == 0 && pread(fd, &label, sizeof label, file.st_size - (off_t)sizeof label) > 0 &&
        label.magic == LABEL_MAGIC)
        result = check_import(by, &label);
    if (result) {
        close(fd);
        return result;
    }
    *allocation = grab(sizeof **allocation);
    **allocation = (struct standin_allocation){label, fd, 1, true};
    return STANDIN_OK;
}

int standin_map(void *address, size_t bytes, struct standin_allocation *allocation)
{
    LOCKED;
    const struct range *place = *range_at(address);
    if (!place || place->is.kind != STANDIN_RESERVED || place != *range_at((char *)address + bytes - 1))
        return STANDIN_INVALID_VALUE;
    if (bytes != allocation->label.bytes)
        return STANDIN_NOT_SUPPORTED;
    if (is_refused())
        return STANDIN_OUT_OF_MEMORY;
    add_range(STANDIN_MAPPED, address, bytes, 0)->is.allocation = allocation;
    allocation->holders++;
    return STANDIN_OK;
}

static struct range **whole_mapping(const void *address, size_t bytes)
{
    struct range **link = range_at(address);
    return *link && (*link)->is.kind == STANDIN_MAPPED && (*link)->is.address == address && (*link)->is.bytes == bytes
               ? link
               : NULL;
}

/* A private view of the file takes what is written, and shows it to nobody else. */
static void attach(struct range *range, bool crosses)
{
    const int fd = range->is.allocation->fd, open = PROT_READ | PROT_WRITE;
    const bool loses = crosses && (standin.fault == FAULT_LOSE || standin.fault == FAULT_LOSE_STORES);
    if (mmap(range->is.address, range->is.bytes, open, MAP_FIXED | (loses ? MAP_PRIVATE : MAP_SHARED), fd, 0) ==
        MAP_FAILED)
        abort();
    hide_from_host(range->is.address, range->is.bytes);
    if (crosses && standin.fault == FAULT_LOSE_STORES)
        range->for_copies = mmap(NULL, range->is.bytes, open, MAP_SHARED, fd, 0);
    range->damages = crosses && (standin.fault == FAULT_DAMAGE || standin.fault == FAULT_DAMAGE_ALL);
}

int standin_grant(void *address, size_t bytes, int ordinal)
{
    LOCKED;
    struct range **link = whole_mapping(address, bytes);
    if (!link)
        return STANDIN_INVALID_VALUE;
    const struct label *label = &(*link)->is.allocation->label;
    const bool is_local = label->host == standin.host;
    if (ordinal < 0 || ordinal >= standin.count ||
        (is_local && !standin_are_peers(label->number, standin.gpus[ordinal].number)))
        return STANDIN_INVALID_DEVICE;
    if (is_refused())
        return STANDIN_OUT_OF_MEMORY;
    if (!(*link)->granted)
        attach(*link, !is_local || label->number != standin.gpus[ordinal].number);
    (*link)->granted |= UINT64_C(1) << ordinal;
    return STANDIN_OK;
}

int standin_unmap(void *address, size_t bytes)
{
    LOCKED;
    struct range **link = whole_mapping(address, bytes);
    if (!link || mmap(address, bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
        return STANDIN_INVALID_VALUE;
    if ((*link)->for_copies)
        munmap((*link)->for_copies, bytes);
    release((*link)->is.allocation);
    remove_range(link);
    return STANDIN_OK;
}

/* ---- For launches ---- */

static bool holds(const struct range *range, const void *address, size_t bytes)
{
    return bytes <= range->is.bytes - (size_t)((const char *)address - range->is.address);
}

bool is_addressable(int ordinal, const void *address, size_t bytes)
{
    const struct range *range = *range_at(address);
    return range && range->granted >> ordinal & 1 && holds(range, address, bytes);
}

bool is_pageable(const void *address)
{
    return !*range_at(address);
}

/* The driver can copy to and from any GPU's plain memory. */
char *engine_view(int ordinal, const void *address, size_t bytes, bool *damages)
{
    const struct range *range = *range_at(address);
    *damages = range && range->damages;
    if (range &&
        !(range->is.kind == STANDIN_DEVICE ? holds(range, address, bytes) : is_addressable(ordinal, address, bytes)))
        return NULL;
    return range && range->for_copies ? range->for_copies + ((const char *)address - range->is.address)
                                      : (char *)address;
}
