/* Host memory for kernels: an anonymous file that each process maps and pins for itself. On the CPU that is simply the
 * back end's own memory. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "device/deferred_free.h"
#include "device/device.h"

/* The kernel would kill us for either excess: for the first only later, since a file is sparse. */
tutti_status memory_file(size_t bytes, int *fd)
{
    struct rlimit limit;
    if (bytes / (size_t)sysconf(_SC_PAGESIZE) > (size_t)sysconf(_SC_PHYS_PAGES))
        return fail(TUTTI_ERROR_SYSTEM, "%zu bytes of shared memory are more than the machine has", bytes);
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        return fail(TUTTI_ERROR_SYSTEM, "%zu bytes of shared memory are more than ulimit -f allows", bytes);
    if ((*fd = memfd_create("tutti", MFD_CLOEXEC)) >= 0 && ftruncate(*fd, (off_t)bytes) == 0)
        return TUTTI_OK;
    const tutti_status status = fail_system("cannot make %zu bytes of shared memory", bytes);
    if (*fd >= 0)
        close(*fd);
    return status;
}

static struct pinned as_pinned(struct mapping mapping)
{
    return (struct pinned){mapping.address, mapping.address, mapping.bytes};
}

static tutti_status create_on_cpu(struct device *device, size_t bytes, struct pinned *pinned, int *fd)
{
    struct mapping made;
    tutti_status status = device->backend->create(device, MEMORY_FOR_HEAP, bytes, &made);
    if (status == TUTTI_OK && fd && !device->backend->export(device, made, fd)) {
        status = fail_system("cannot get a descriptor for shared memory");
        device->backend->unmap(device, made);
    }
    if (status == TUTTI_OK)
        *pinned = as_pinned(made);
    return status;
}

tutti_status pinned_create(struct device *device, size_t bytes, struct pinned *pinned, int *fd)
{
    if (!device->backend->pin)
        return create_on_cpu(device, bytes, pinned, fd);
    bytes = round_up(bytes, (uint64_t)sysconf(_SC_PAGESIZE));
    int file;
    tutti_status status = memory_file(bytes, &file);
    if (status != TUTTI_OK)
        return status;
    status = pinned_import(device, file, bytes, pinned);
    if (status == TUTTI_OK && fd)
        *fd = file;
    else
        close(file);
    return status;
}

tutti_status pinned_import(struct device *device, int fd, size_t bytes, struct pinned *pinned)
{
    if (!device->backend->pin) {
        struct mapping mapped;
        tutti_status status = device->backend->import(device, fd, bytes, &mapped);
        if (status == TUTTI_OK)
            *pinned = as_pinned(mapped);
        return status;
    }
    struct pinned made = {mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), NULL, bytes};
    if (made.host == MAP_FAILED)
        return fail_system("cannot map %zu bytes of shared memory", bytes);
    tutti_status status = device->backend->pin(device, made.host, bytes, &made.on_device);
    if (status == TUTTI_OK)
        *pinned = made;
    else
        munmap(made.host, bytes);
    return status;
}

struct pinned_on {
    struct device *device;
    struct pinned pinned;
};

static void release(void *argument)
{
    const struct pinned_on *memory = argument;
    memory->device->backend->unpin(memory->device, memory->pinned.host);
    munmap(memory->pinned.host, memory->pinned.bytes);
}

void pinned_free(struct device *device, struct pinned pinned)
{
    if (pinned.host && device->backend->pin) {
        struct pinned_on memory = {device, pinned};
        deferred_free(release, &memory, sizeof memory);
    } else if (pinned.host) {
        device->backend->unmap(device, (struct mapping){pinned.host, pinned.bytes});
    }
}
