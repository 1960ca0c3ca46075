/* Stands in for libcuda.so.1. It exports only what device/cuda/driver.c needs to find the rest. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin/cuda_front.h"

#define CHECK_NUMBER(name, number) _Static_assert(CUDA_ERROR_##name == number, #name);
STANDIN_RESULTS(CHECK_NUMBER)

#define EXPORT __attribute__((visibility("default")))

/* ---- Devices and contexts ---- */

static CUresult Init(unsigned flags)
{
    return flags ? CUDA_ERROR_INVALID_VALUE : standin_start("CUDA_VISIBLE_DEVICES");
}

static CUresult DriverGetVersion(int *version)
{
    *version = standin.driver;
    return CUDA_SUCCESS;
}

static CUresult GetErrorName(CUresult result, const char **name)
{
#define NAME_ERROR(error, number) result == number ? "CUDA_ERROR_" #error:
    *name = STANDIN_RESULTS(NAME_ERROR) result == CUDA_SUCCESS ? "CUDA_SUCCESS" : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult DeviceGet(CUdevice *device, int ordinal)
{
    return check(*device = ordinal);
}

static CUresult DeviceGetCount(int *count)
{
    *count = standin.count;
    return CUDA_SUCCESS;
}

static CUresult DeviceGetName(char *name, int bytes, CUdevice device)
{
    snprintf(name, bytes, "Stand-in GPU");
    return check(device);
}

static CUresult DeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    if (!check(device))
        memcpy(uuid, standin.gpus[device].uuid, sizeof *uuid);
    return check(device);
}

static CUresult DeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    if (check(device))
        return check(device);
    if ((attribute == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED && standin.driver < 12010) ||
        ((attribute == CU_DEVICE_ATTRIBUTE_MPS_ENABLED ||
          attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) &&
         standin.driver < 12030))
        return CUDA_ERROR_INVALID_VALUE;
    const struct standin_gpu *gpu = &standin.gpus[device];
    const int values[256] = {
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = standin.architecture / 10,
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = standin.architecture % 10,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = standin.processors,
        [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID] = (int)gpu->domain,
        [CU_DEVICE_ATTRIBUTE_PCI_BUS_ID] = (int)gpu->bus,
        [CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID] = (int)gpu->device,
        [CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED] = getenv("STANDIN_MULTICAST") != NULL,
        [CU_DEVICE_ATTRIBUTE_MPS_ENABLED] = 1,
        [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = standin.fault != FAULT_NO_SHARING,
        [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING] = CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER,
    };
    *value = values[attribute];
    return CUDA_SUCCESS;
}

static CUresult DeviceGetPCIBusId(char *text, int bytes, CUdevice device)
{
    if (check(device))
        return check(device);
    const struct standin_gpu *gpu = &standin.gpus[device];
    snprintf(text, bytes, "%04X:%02X:%02X.0", gpu->domain, gpu->bus, gpu->device);
    return CUDA_SUCCESS;
}

static CUresult DeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    if (check(device) || check(peer))
        return CUDA_ERROR_INVALID_DEVICE;
    *can = device != peer && standin_are_peers(standin.gpus[device].number, standin.gpus[peer].number);
    return CUDA_SUCCESS;
}

static CUresult DevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    if (!check(device))
        *context = (CUcontext)standin_primary(device);
    return check(device);
}

static CUresult CtxCreate(CUcontext *context, unsigned flags, CUdevice device)
{
    (void)flags;
    if (!check(device))
        *context = (CUcontext)(standin_current = standin_create_context(device));
    return check(device);
}

static CUresult CtxGetCurrent(CUcontext *context)
{
    *context = (CUcontext)standin_current;
    return CUDA_SUCCESS;
}

static CUresult CtxSetCurrent(CUcontext context)
{
    standin_current = (struct standin_context *)context;
    return CUDA_SUCCESS;
}

static CUresult CtxGetId(CUcontext context, unsigned long long *id)
{
    const struct standin_context *meant = context ? (struct standin_context *)context : standin_current;
    if (meant)
        *id = meant->id;
    return meant ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult CtxGetDevice(CUdevice *device)
{
    if (standin_current)
        *device = standin_current->ordinal;
    return standin_current ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

/* ---- Kernels. A module is its context. ---- */

struct function {
    const struct standin_kernel *kernel;
    const struct standin_context *context;
};

static CUresult ModuleLoadData(CUmodule *module, const void *image)
{
    if (!image)
        return CUDA_ERROR_INVALID_VALUE;
    if (standin.fault == FAULT_NO_BINARY || standin.fault == FAULT_NEW_PTX)
        return standin.fault == FAULT_NO_BINARY ? CUDA_ERROR_NO_BINARY_FOR_GPU : CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    *module = (CUmodule)standin_current;
    return standin_await_context();
}

static CUresult ModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    struct function *made = malloc(sizeof *made);
    if (!made)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *made = (struct function){standin_kernel_named(name), (struct standin_context *)module};
    *function = (CUfunction)made;
    return CUDA_SUCCESS;
}

static CUresult FuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
{
    *value = standin.architecture;
    return function && attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult LaunchKernelEx(const CUlaunchConfig *launch, CUfunction handle, void **parameters, void **extra)
{
    const struct function *function = (struct function *)handle;
    if (multicast_strikes("does_nothing") && function->kernel == standin_kernel_named("ncclDevKernel_tutti_nvls_probe"))
        return CUDA_SUCCESS;
    for (unsigned i = 0; i < launch->numAttrs; i++)
        if (launch->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
            (standin.architecture < 90 || standin.driver < 12030))
            return CUDA_ERROR_NOT_SUPPORTED;
    return extra ? CUDA_ERROR_NOT_SUPPORTED
                 : standin_launch(STREAM(launch->hStream), function->kernel, function->context, (int)launch->gridDimX,
                                  (int)launch->blockDimX, parameters[0]);
}

/* ---- Finding functions ---- */

static const struct entry device_entries[] = {ENTRY(Init, 2000),
                                              ENTRY(DriverGetVersion, 2020),
                                              ENTRY(GetErrorName, 6000),
                                              ENTRY(DeviceGet, 2000),
                                              ENTRY(DeviceGetCount, 2000),
                                              ENTRY(DeviceGetName, 2000),
                                              ENTRY(DeviceGetUuid, 11040),
                                              ENTRY(DeviceGetAttribute, 2000),
                                              ENTRY(DeviceGetPCIBusId, 4010),
                                              ENTRY(DeviceCanAccessPeer, 4000),
                                              ENTRY(DevicePrimaryCtxRetain, 7000),
                                              ENTRY(CtxGetCurrent, 4000),
                                              ENTRY(CtxSetCurrent, 4000),
                                              ENTRY(CtxCreate, 3020),
                                              ENTRY(CtxGetId, 12000),
                                              ENTRY(CtxGetDevice, 2000),
                                              ENTRY(ModuleLoadData, 2000),
                                              ENTRY(ModuleGetFunction, 2000),
                                              ENTRY(FuncGetAttribute, 2020),
                                              ENTRY(LaunchKernelEx, 11060),
                                              {0}};

/* Such as that of dma-buf, which these GPUs lack. */
static CUresult refuse(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

EXPORT CUresult cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                                    CUdriverProcAddressQueryResult *symbolStatus)
{
    (void)flags, (void)symbolStatus;
    *pfn = cudaVersion <= standin.driver ? refuse : NULL;
    const struct entry *const tables[] = {device_entries, memory_entries, multicast_entries, stream_entries};
    for (size_t i = 0; i < sizeof tables / sizeof *tables && *pfn; i++)
        for (const struct entry *entry = tables[i]; entry->name; entry++)
            if (strcmp(entry->name, symbol) == 0 && entry->version == cudaVersion)
                *pfn = entry->function;
    return *pfn ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORT CUresult cuInit(unsigned) __attribute__((alias("Init")));
EXPORT CUresult cuDriverGetVersion(int *) __attribute__((alias("DriverGetVersion")));
EXPORT CUresult cuGetErrorName(CUresult, const char **) __attribute__((alias("GetErrorName")));
