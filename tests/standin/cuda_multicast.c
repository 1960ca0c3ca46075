/* The stand-in for CUDA: multicast objects, for their setting up alone, since kernels here emulate the switch. An
 * object is an allocation whose first bytes list its team. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin/cuda_front.h"

struct team {
    unsigned devices;
    bool added[STANDIN_MAX_GPUS];
};

static int file_of(CUmemGenericAllocationHandle handle)
{
    return standin_descriptor((struct standin_allocation *)(uintptr_t)handle);
}

bool multicast_strikes(const char *fault)
{
    const char *wanted = getenv("STANDIN_MULTICAST");
    return wanted && strcmp(wanted, fault) == 0 && standin_current && standin_current->ordinal == 1;
}

static CUresult MulticastGetGranularity(size_t *grain, const CUmulticastObjectProp *kind,
                                        CUmulticastGranularity_flags option)
{
    (void)kind, (void)option;
    *grain = STANDIN_GRAIN;
    return getenv("STANDIN_MULTICAST") ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult MulticastCreate(CUmemGenericAllocationHandle *handle, const CUmulticastObjectProp *kind)
{
    const struct team team = {.devices = kind->numDevices};
    if (kind->flags || kind->numDevices < 2)
        return CUDA_ERROR_INVALID_VALUE;
    const CUresult result =
        standin_create(standin_current->ordinal, kind->size, kind->handleTypes, (struct standin_allocation **)handle);
    return result ? result : pwrite(file_of(*handle), &team, sizeof team, 0) < 0 ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

static CUresult MulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device)
{
    if (multicast_strikes("dies"))
        raise(SIGUSR1);
    if (check(device) || multicast_strikes("refuses_to_add"))
        return CUDA_ERROR_INVALID_DEVICE;
    const off_t place = (off_t)offsetof(struct team, added) + standin.gpus[device].number;
    return pwrite(file_of(handle), &(bool){true}, 1, place) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* The real one waits for the devices that are missing, for ever if need be. Here that wait itself is the failure. */
static CUresult MulticastBindAddr(CUmemGenericAllocationHandle handle, size_t offset, CUdeviceptr memory, size_t bytes,
                                  unsigned long long flags)
{
    struct team team;
    struct standin_range range;
    if (offset || flags || standin_find((void *)memory, &range) || !range.allocation || bytes > range.bytes ||
        pread(file_of(handle), &team, sizeof team, 0) < 0)
        return CUDA_ERROR_INVALID_VALUE;
    for (int number = 0; number < STANDIN_MAX_GPUS; number++)
        team.devices -= team.added[number];
    if (team.devices)
        abort();
    return multicast_strikes("refuses_to_bind") ? CUDA_ERROR_ILLEGAL_STATE : CUDA_SUCCESS;
}

static CUresult MulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice device, size_t offset, size_t bytes)
{
    return file_of(handle) < 0 || offset || bytes % STANDIN_GRAIN ? CUDA_ERROR_INVALID_VALUE : check(device);
}

const struct entry multicast_entries[] = {ENTRY(MulticastGetGranularity, 12010), ENTRY(MulticastCreate, 12010),
                                          ENTRY(MulticastAddDevice, 12010),      ENTRY(MulticastBindAddr, 12010),
                                          ENTRY(MulticastUnbind, 12010),         {0}};
