/* The stand-in for HIP: devices and kernels. */
#include "amd/standin_hip.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local int last_error;

void arrive(void)
{
    if (!standin_current && standin_start("HIP_VISIBLE_DEVICES") == STANDIN_OK)
        standin_current = standin_primary(0);
}

int noted(int result)
{
    if (result)
        last_error = result;
    return result;
}

int hipGetLastError(void)
{
    const int error = last_error;
    last_error = 0;
    return error;
}

__attribute__((visibility("default"))) const char *hipGetErrorName(int error);
const char *hipGetErrorName(int error)
{
#define NAME_ERROR(name, number) error == (number) ? "HIP_ERROR_" #name:
    return STANDIN_RESULTS(NAME_ERROR) "hipErrorUnknown";
}

/* ---- Devices ---- */

static const struct target {
    const char *name;
    int minor;
    unsigned machine; /* in a code object's flags */
} targets[] = {{"gfx908", 0, 0x30}, {"gfx90a", 0, 0x3f}, {"gfx942", 4, 0x4c}, {"gfx950", 5, 0x4f}};

static const struct target *target(void)
{
    const char *name = getenv("STANDIN_GFX");
    for (size_t i = 0; i < sizeof targets / sizeof *targets; i++)
        if (strcmp(targets[i].name, name ? name : "gfx942") == 0)
            return &targets[i];
    abort();
}

int rocm_version(void)
{
    const char *version = getenv("STANDIN_ROCM");
    return version ? (int)strtol(version, NULL, 10) : 70000000;
}

int check_device(int device)
{
    arrive();
    return noted(device >= 0 && device < standin.count ? STANDIN_OK : STANDIN_INVALID_DEVICE);
}

int hipInit(unsigned flags)
{
    HIP_RETURN(!standin.count ? STANDIN_NO_DEVICE : flags ? STANDIN_INVALID_VALUE : STANDIN_OK);
}

int hipRuntimeGetVersion(int *version)
{
    *version = rocm_version();
    return STANDIN_OK;
}

int hipGetDeviceCount(int *count)
{
    HIP_RETURN((*count = standin.count) ? STANDIN_OK : STANDIN_NO_DEVICE);
}

int hipGetDevice(int *device)
{
    arrive();
    *device = standin_current->ordinal;
    return STANDIN_OK;
}

int hipSetDevice(int device)
{
    if (!check_device(device))
        standin_current = standin_primary(device);
    return check_device(device);
}

int hipDeviceGetName(char *name, int room, int device)
{
    snprintf(name, room, "Stand-in Instinct");
    return check_device(device);
}

/* All of a host's have the same, as the partitions of one GPU may. */
int hipDeviceGetUuid(struct hip_uuid *uuid, int device)
{
    const int result = check_device(device);
    *uuid = (struct hip_uuid){0};
    memcpy(uuid, &standin.host, sizeof standin.host);
    return result;
}

int hipDeviceGetPCIBusId(char *address, int room, int device)
{
    if (check_device(device))
        return STANDIN_INVALID_DEVICE;
    const struct standin_gpu *gpu = &standin.gpus[device];
    snprintf(address, room, "%04x:%02x:%02x.0", gpu->domain, gpu->bus, gpu->device);
    return noted(room > 12 ? STANDIN_OK : STANDIN_INVALID_VALUE);
}

int hipDeviceGetAttribute(int *value, int attribute, int device)
{
    if (check_device(device))
        return STANDIN_INVALID_DEVICE;
    *value = attribute == HIP_DEVICE_MAJOR        ? 9
             : attribute == HIP_DEVICE_MINOR      ? target()->minor
             : attribute == HIP_DEVICE_PROCESSORS ? standin.processors
             : attribute == HIP_DEVICE_LARGE_BAR  ? 1
                                                  : -1;
    return noted(*value < 0 ? STANDIN_INVALID_VALUE : STANDIN_OK);
}

int hipDeviceCanAccessPeer(int *can, int device, int peer)
{
    if (check_device(device) || check_device(peer))
        return STANDIN_INVALID_DEVICE;
    *can = device != peer && standin_are_peers(standin.gpus[device].number, standin.gpus[peer].number);
    return STANDIN_OK;
}

/* ---- Kernels. The code object is the real one, and is checked, but the core runs the same source instead. ---- */

enum { AMDHSA = 64, CODE_OBJECT_5 = 3, MACHINE_BITS = 0xff };

static bool has_symbol(const char *image, const char *name)
{
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        const Elf64_Sym *symbols = (const Elf64_Sym *)(image + section->sh_offset);
        for (size_t i = 0; section->sh_type == SHT_DYNSYM && i < section->sh_size / sizeof *symbols; i++)
            if (strcmp(image + sections[section->sh_link].sh_offset + symbols[i].st_name, name) == 0)
                return true;
    }
    return false;
}

static int check_image(const Elf64_Ehdr *header)
{
    if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 || header->e_type != ET_DYN || header->e_machine != EM_AMDGPU ||
        header->e_ident[EI_OSABI] != AMDHSA || header->e_ident[EI_ABIVERSION] != CODE_OBJECT_5)
        return STANDIN_INVALID_IMAGE;
    return (header->e_flags & MACHINE_BITS) == target()->machine ? standin_await_context() : STANDIN_NO_BINARY_FOR_GPU;
}

int hipModuleLoadData(void **module, const void *image)
{
    *module = (void *)image;
    HIP_RETURN(check_image(image));
}

int hipModuleGetFunction(void **function, void *module, const char *name)
{
    char descriptor[128];
    snprintf(descriptor, sizeof descriptor, "%s.kd", name);
    struct function *made = has_symbol(module, descriptor) ? malloc(sizeof *made) : NULL;
    if (made)
        *made = (struct function){standin_kernel_named(name), standin_current, !strstr(name, "tutti_clock")};
    *function = made;
    return noted(made ? STANDIN_OK : STANDIN_NOT_FOUND);
}
