/* Arrays, read from DLPack's capsules. */
#include "native.h"

/* The ABI of DLPack 1.x, as far as we read it. Distributions still ship the header of 0.x, which has no flags. */
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_ROCM = 10, DL_ROCM_HOST = 11, DL_CUDA_MANAGED = 13 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_COMPLEX = 5, DL_BOOL = 6 };
enum { DL_E4M3 = 10, DL_E4M3_FNUZ = 11, DL_E5M2 = 12, DL_E5M2_FNUZ = 13 };
enum { DL_READ_ONLY = 1, DL_IS_COPIED = 2 };

/* A "dltensor" begins with this. */
struct dl_tensor {
    char *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_versioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct dl_versioned *);
    uint64_t flags;
    struct dl_tensor tensor;
};

static const struct {
    uint8_t code, bits;
} dl_types[] = {
    [TUTTI_INT8] = {DL_INT, 8},
    [TUTTI_UINT8] = {DL_UINT, 8},
    [TUTTI_INT32] = {DL_INT, 32},
    [TUTTI_UINT32] = {DL_UINT, 32},
    [TUTTI_INT64] = {DL_INT, 64},
    [TUTTI_UINT64] = {DL_UINT, 64},
    [TUTTI_FLOAT16] = {DL_FLOAT, 16},
    [TUTTI_FLOAT32] = {DL_FLOAT, 32},
    [TUTTI_FLOAT64] = {DL_FLOAT, 64},
    [TUTTI_BFLOAT16] = {DL_BFLOAT, 16},
    [TUTTI_FLOAT8_E4M3] = {DL_E4M3, 8},
    [TUTTI_FLOAT8_E5M2] = {DL_E5M2, 8},
    [TUTTI_FLOAT8_E4M3_FNUZ] = {DL_E4M3_FNUZ, 8},
    [TUTTI_FLOAT8_E5M2_FNUZ] = {DL_E5M2_FNUZ, 8},
};

static void choose_type(struct array *array)
{
    for (size_t type = 0; type < sizeof dl_types / sizeof *dl_types; type++) {
        if (dl_types[type].code == array->code && dl_types[type].bits == array->bits) {
            array->type = (tutti_type)type;
            array->scale = 1;
            return;
        }
    }
    array->type = TUTTI_UINT8;
    array->scale = array->bits / 8;
}

bool array_is_reducible(const struct array *array)
{
    return dl_types[array->type].code == array->code && dl_types[array->type].bits == array->bits;
}

const char *array_type_name(const struct array *array, char text[32])
{
    static const char *const kinds[] = {
        [DL_INT] = "int", [DL_UINT] = "uint", [DL_FLOAT] = "float", [DL_COMPLEX] = "complex"};
    if (array_is_reducible(array))
        return tutti_type_name(array->type);
    if (array->code == DL_BOOL)
        return "bool";
    if (array->code <= DL_COMPLEX && kinds[array->code])
        snprintf(text, 32, "%s%d", kinds[array->code], array->bits);
    else
        snprintf(text, 32, "DLPack's type %d of %d bits", array->code, array->bits);
    return text;
}

/* False if the elements do not lie side by side in row-major order. */
static bool count_elements(const struct dl_tensor *tensor, size_t *count)
{
    bool dense = true;
    int64_t elements = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        dense &= !tensor->strides || tensor->shape[axis] == 1 || tensor->strides[axis] == elements;
        elements *= tensor->shape[axis];
    }
    *count = (size_t)elements;
    return dense || elements == 0;
}

bool array_read(PyObject *capsule, const char *call, const char *name, struct array *array)
{
    const struct dl_tensor *tensor = NULL;
    uint64_t flags = 0;
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        const struct dl_versioned *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        if (versioned->major != 1)
            return refuse("%s: %s came as DLPack %u, but Tutti reads version 1", call, name, versioned->major);
        tensor = &versioned->tensor;
        flags = versioned->flags;
    } else if (!(tensor = PyCapsule_GetPointer(capsule, "dltensor"))) {
        return false;
    }

    bool on_gpu =
        tensor->device_type == DL_CUDA || tensor->device_type == DL_CUDA_MANAGED || tensor->device_type == DL_ROCM;
    if (!on_gpu && tensor->device_type != DL_CPU && tensor->device_type != DL_CUDA_HOST &&
        tensor->device_type != DL_ROCM_HOST)
        return refuse("%s: %s is on DLPack's device type %d, neither the host nor a CUDA or ROCm GPU", call, name,
                      tensor->device_type);
    if (tensor->lanes != 1 || tensor->bits % 8)
        return refuse("%s: the elements of %s are vectors, or are not whole bytes", call, name);
    *array = (struct array){
        .name = name,
        .data = tensor->data ? tensor->data + tensor->byte_offset : NULL,
        .code = tensor->code,
        .bits = tensor->bits,
        .gpu = on_gpu ? tensor->device_id : -1,
        .read_only = flags & (DL_READ_ONLY | DL_IS_COPIED),
    };
    choose_type(array);
    return count_elements(tensor, &array->count) ||
           refuse("%s: %s is strided; it must be contiguous, in row-major order", call, name);
}
