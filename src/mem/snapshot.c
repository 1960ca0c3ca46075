#include "mem/snapshot.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"

static bool is_zeros(const char *bytes, size_t count)
{
    return !bytes[0] && memcmp(bytes, bytes + 1, count - 1) == 0;
}

tutti_status snapshot_keep(struct snapshot *snapshot, size_t first, size_t end)
{
    if (first >= end || !snapshot->of.bytes)
        return TUTTI_OK;
    if (!snapshot->copy) {
        char *copy = mmap(NULL, snapshot->of.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (copy == MAP_FAILED)
            return fail_system("cannot get host memory for a copy of %zu bytes", snapshot->of.bytes);
        madvise(copy, snapshot->of.bytes, MADV_NOHUGEPAGE);
        snapshot->copy = copy;
    }
    const tutti_status status = snapshot->device->backend->copy(snapshot->device, snapshot->copy + first,
                                                                snapshot->of.address + first, end - first);
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t at = round_up(first, page), run; at + page <= end; at += run + page) {
        for (run = 0; at + run + page <= end && is_zeros(snapshot->copy + at + run, page);)
            run += page;
        if (run)
            madvise(snapshot->copy + at, run, MADV_DONTNEED);
    }
    return status;
}

tutti_status snapshot_restore(const struct snapshot *snapshot)
{
    struct device *device = snapshot->device;
    return snapshot->copy ? device->backend->copy(device, snapshot->of.address, snapshot->copy, snapshot->of.bytes)
                          : TUTTI_OK;
}

void snapshot_free(struct snapshot *snapshot)
{
    if (snapshot->copy)
        munmap(snapshot->copy, snapshot->of.bytes);
    snapshot->copy = NULL;
}
