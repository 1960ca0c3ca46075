/* The part of NVML's ABI that we use, since toolkits do not always have nvml.h. Where there is one, a test holds
 * this against it. */
#ifndef TUTTI_TOPO_NVML_ABI_H
#define TUTTI_TOPO_NVML_ABI_H

enum { NVML_OK = 0, NVML_NAME_BYTES = 96, NVML_LINKS = 18, NVML_FABRIC_COMPLETED = 3 };
enum { NVML_REMOTE_GPU = 0, NVML_REMOTE_CPU = 1, NVML_REMOTE_SWITCH = 2 };

enum nvml_field_id {
    NVML_FIELD_LINK_COUNT = 91,
    NVML_FIELD_LINK_STATE = 165,
    NVML_FIELD_C2C_COUNT = 170,
    NVML_FIELD_C2C_STATE = 171,
    NVML_FIELD_C2C_MEGABYTES = 172,
};

struct nvml_device;

struct nvml_pci {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_and_vendor, subsystem;
    char bus_id[32];
};

struct nvml_field {
    unsigned id, scope;
    long long timestamp, latency;
    int type, result;
    union {
        unsigned integer;
        double widest;
    } value;
};

struct nvml_fabric {
    unsigned char cluster[16];
    int result;
    unsigned clique;
    unsigned char state;
};

struct nvml_fabric_v2 {
    unsigned version;
    struct nvml_fabric fabric;
    unsigned health;
};

enum { NVML_FABRIC_VERSION = sizeof(struct nvml_fabric_v2) | 2 << 24 };

/* All return NVML_OK or an error. Older drivers lack some. */
#define NVML_FUNCTIONS(X)                                                                               \
    X(Init_v2, void)                                                                                    \
    X(Shutdown, void)                                                                                   \
    X(DeviceGetCount_v2, unsigned *count)                                                               \
    X(DeviceGetHandleByIndex_v2, unsigned index, struct nvml_device **device)                           \
    X(DeviceGetPciInfo_v3, struct nvml_device *device, struct nvml_pci *pci)                            \
    X(DeviceGetName, struct nvml_device *device, char *name, unsigned bytes)                            \
    X(DeviceGetCudaComputeCapability, struct nvml_device *device, int *major, int *minor)               \
    X(DeviceGetMaxPcieLinkGeneration, struct nvml_device *device, unsigned *generation)                 \
    X(DeviceGetMaxPcieLinkWidth, struct nvml_device *device, unsigned *width)                           \
    X(DeviceGetFieldValues, struct nvml_device *device, int count, struct nvml_field *fields)           \
    X(DeviceGetNvLinkState, struct nvml_device *device, unsigned link, unsigned *active)                \
    X(DeviceGetNvLinkRemoteDeviceType, struct nvml_device *device, unsigned link, unsigned *type)       \
    X(DeviceGetNvLinkRemotePciInfo_v2, struct nvml_device *device, unsigned link, struct nvml_pci *pci) \
    X(DeviceGetGpuFabricInfo, struct nvml_device *device, struct nvml_fabric *fabric)                   \
    X(DeviceGetGpuFabricInfoV, struct nvml_device *device, struct nvml_fabric_v2 *fabric)

#endif
