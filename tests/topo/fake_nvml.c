/* Stands in for libnvidia-ml.so.1. The environment describes the machine:
 *   FAKE_GPUS     how many; GPU i is at abcd:(16 + i):00.0. Unset, the driver is not loaded
 *   FAKE_LINKS    "switch": 18 NVLinks each, to switches without a bus id, and C2C. "pairs": 4 NVLinks from GPU i to
 *                 GPU i ^ 1, through the calls of an older driver
 *   FAKE_CLUSTER  each byte of the cluster's UUID
 *   FAKE_CLIQUE   the clique id
 *   FAKE_JOINING  a GPU that has not joined the fabric yet
 *   FAKE_LOST     a GPU that has fallen off the bus */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "topo/nvml_abi.h"

#define DECLARE(name, ...) int nvml##name(__VA_ARGS__);
NVML_FUNCTIONS(DECLARE)

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15, VERSION_MISMATCH = 25 };

static char handles[240];

static int number(const char *name)
{
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : -1;
}

static bool has_links(const char *kind)
{
    const char *text = getenv("FAKE_LINKS");
    return text && strcmp(text, kind) == 0;
}

static int index_of(struct nvml_device *device)
{
    return (int)((char *)device - handles);
}

int nvmlInit_v2(void)
{
    return number("FAKE_GPUS") < 0 ? DRIVER_NOT_LOADED : NVML_OK;
}

int nvmlShutdown(void)
{
    return NVML_OK;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = number("FAKE_GPUS");
    return NVML_OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct nvml_device **device)
{
    *device = (void *)&handles[index];
    return (int)index == number("FAKE_LOST") ? GPU_IS_LOST : NVML_OK;
}

int nvmlDeviceGetPciInfo_v3(struct nvml_device *device, struct nvml_pci *pci)
{
    *pci = (struct nvml_pci){.domain = 0xabcd, .bus = 16 + index_of(device)};
    snprintf(pci->bus_id, sizeof pci->bus_id, "%08X:%02X:00.0", pci->domain, pci->bus);
    return NVML_OK;
}

int nvmlDeviceGetName(struct nvml_device *device, char *name, unsigned bytes)
{
    (void)device;
    snprintf(name, bytes, "Stand-in \"GPU\" <&>");
    return NVML_OK;
}

int nvmlDeviceGetCudaComputeCapability(struct nvml_device *device, int *major, int *minor)
{
    (void)device;
    *major = has_links("switch") ? 10 : 8;
    *minor = 0;
    return NVML_OK;
}

int nvmlDeviceGetMaxPcieLinkGeneration(struct nvml_device *device, unsigned *generation)
{
    (void)device;
    *generation = 4;
    return NVML_OK;
}

int nvmlDeviceGetFieldValues(struct nvml_device *device, int count, struct nvml_field *fields)
{
    (void)device;
    for (struct nvml_field *field = fields; field < fields + count; field++) {
        field->result = has_links("switch") ? NVML_OK : NOT_SUPPORTED;
        field->value.integer = field->id == NVML_FIELD_LINK_COUNT      ? 18
                               : field->id == NVML_FIELD_C2C_COUNT     ? 5
                               : field->id == NVML_FIELD_C2C_MEGABYTES ? 44712
                                                                       : 1;
    }
    return NVML_OK;
}

int nvmlDeviceGetNvLinkState(struct nvml_device *device, unsigned link, unsigned *active)
{
    (void)device;
    *active = link % 3 == 0;
    return !has_links("pairs") ? NOT_SUPPORTED : link < 12 ? NVML_OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(struct nvml_device *device, unsigned link, unsigned *type)
{
    (void)device, (void)link;
    *type = has_links("switch") ? NVML_REMOTE_SWITCH : NVML_REMOTE_GPU;
    return NVML_OK;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(struct nvml_device *device, unsigned link, struct nvml_pci *pci)
{
    (void)link;
    return has_links("pairs") ? nvmlDeviceGetPciInfo_v3((void *)&handles[index_of(device) ^ 1], pci) : NOT_SUPPORTED;
}

int nvmlDeviceGetGpuFabricInfoV(struct nvml_device *device, struct nvml_fabric_v2 *fabric)
{
    if (fabric->version != 0x02000024)
        return VERSION_MISMATCH;
    if (number("FAKE_CLUSTER") < 0)
        return NOT_SUPPORTED;
    fabric->fabric = (struct nvml_fabric){
        .clique = number("FAKE_CLIQUE"),
        .state = NVML_FABRIC_COMPLETED - (index_of(device) == number("FAKE_JOINING")),
    };
    memset(fabric->fabric.cluster, number("FAKE_CLUSTER"), sizeof fabric->fabric.cluster);
    return NVML_OK;
}
