/* Holds nvml_abi.h against NVML's own header. The compiler does it. */
#include <assert.h>
#include <nvml.h>
#include <stddef.h>

#include "topo/nvml_abi.h"

#define SAME_SIZE(ours, theirs) static_assert(sizeof(struct ours) == sizeof(theirs), #theirs)
#define SAME_PLACE(ours, our_field, theirs, their_field)                                           \
    static_assert(offsetof(struct ours, our_field) == offsetof(theirs, their_field) &&             \
                      sizeof(((struct ours *)0)->our_field) == sizeof(((theirs *)0)->their_field), \
                  #their_field)
#define SAME_VALUE(ours, theirs) static_assert((long)(ours) == (long)(theirs), #theirs)

SAME_SIZE(nvml_pci, nvmlPciInfo_t);
SAME_PLACE(nvml_pci, domain, nvmlPciInfo_t, domain);
SAME_PLACE(nvml_pci, bus, nvmlPciInfo_t, bus);
SAME_PLACE(nvml_pci, device, nvmlPciInfo_t, device);
SAME_PLACE(nvml_pci, bus_id, nvmlPciInfo_t, busId);

SAME_SIZE(nvml_field, nvmlFieldValue_t);
SAME_PLACE(nvml_field, id, nvmlFieldValue_t, fieldId);
SAME_PLACE(nvml_field, scope, nvmlFieldValue_t, scopeId);
SAME_PLACE(nvml_field, result, nvmlFieldValue_t, nvmlReturn);
SAME_PLACE(nvml_field, value.integer, nvmlFieldValue_t, value.uiVal);

SAME_SIZE(nvml_fabric, nvmlGpuFabricInfo_t);
SAME_PLACE(nvml_fabric, cluster, nvmlGpuFabricInfo_t, clusterUuid);
SAME_PLACE(nvml_fabric, result, nvmlGpuFabricInfo_t, status);
SAME_PLACE(nvml_fabric, clique, nvmlGpuFabricInfo_t, cliqueId);
SAME_PLACE(nvml_fabric, state, nvmlGpuFabricInfo_t, state);

SAME_SIZE(nvml_fabric_v2, nvmlGpuFabricInfo_v2_t);
SAME_PLACE(nvml_fabric_v2, version, nvmlGpuFabricInfo_v2_t, version);
SAME_PLACE(nvml_fabric_v2, fabric.cluster, nvmlGpuFabricInfo_v2_t, clusterUuid);
SAME_PLACE(nvml_fabric_v2, fabric.result, nvmlGpuFabricInfo_v2_t, status);
SAME_PLACE(nvml_fabric_v2, fabric.clique, nvmlGpuFabricInfo_v2_t, cliqueId);
SAME_PLACE(nvml_fabric_v2, fabric.state, nvmlGpuFabricInfo_v2_t, state);

SAME_VALUE(sizeof(int), sizeof(nvmlReturn_t));
SAME_VALUE(NVML_OK, NVML_SUCCESS);
SAME_VALUE(NVML_NAME_BYTES, NVML_DEVICE_NAME_V2_BUFFER_SIZE);
SAME_VALUE(NVML_FABRIC_COMPLETED, NVML_GPU_FABRIC_STATE_COMPLETED);
SAME_VALUE(NVML_FABRIC_VERSION, nvmlGpuFabricInfo_v2);
SAME_VALUE(NVML_REMOTE_GPU, NVML_NVLINK_DEVICE_TYPE_GPU);
SAME_VALUE(NVML_REMOTE_CPU, NVML_NVLINK_DEVICE_TYPE_IBMNPU);
SAME_VALUE(NVML_REMOTE_SWITCH, NVML_NVLINK_DEVICE_TYPE_SWITCH);
SAME_VALUE(NVML_FIELD_LINK_COUNT, NVML_FI_DEV_NVLINK_LINK_COUNT);
SAME_VALUE(NVML_FIELD_LINK_STATE, NVML_FI_DEV_NVLINK_GET_STATE);
SAME_VALUE(NVML_FIELD_C2C_COUNT, NVML_FI_DEV_C2C_LINK_COUNT);
SAME_VALUE(NVML_FIELD_C2C_STATE, NVML_FI_DEV_C2C_LINK_GET_STATUS);
SAME_VALUE(NVML_FIELD_C2C_MEGABYTES, NVML_FI_DEV_C2C_LINK_GET_MAX_BW);

/* With their types in place of ours, our prototypes must be theirs. Some of their structs have no tag. */
#define struct
#define nvml_device __typeof__(*(nvmlDevice_t)0)
#define nvml_pci nvmlPciInfo_t
#define nvml_field nvmlFieldValue_t
#define nvml_fabric nvmlGpuFabricInfo_t
#define nvml_fabric_v2 nvmlGpuFabricInfoV_t
#define SAME_TYPE(name, ...) \
    static_assert(__builtin_types_compatible_p(nvmlReturn_t(__VA_ARGS__), __typeof__(nvml##name)), #name);
NVML_FUNCTIONS(SAME_TYPE)
