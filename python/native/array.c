/* Arrays, read from the capsules of DLPack and of NumPy. */
#include "native.h"

/* The ABI of DLPack 1.x, as far as we read it. Distributions still ship the header of 0.x, which has no flags. */
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_ROCM = 10, DL_ROCM_HOST = 11, DL_CUDA_MANAGED = 13 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_OPAQUE = 3, DL_BFLOAT = 4, DL_COMPLEX = 5, DL_BOOL = 6 };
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
    [TUTTI_INT16] = {DL_INT, 16},
    [TUTTI_UINT16] = {DL_UINT, 16},
};

static void choose_type(struct array *array, size_t item_bytes)
{
    for (size_t type = 0; type < sizeof dl_types / sizeof *dl_types; type++) {
        if (dl_types[type].code == array->code && dl_types[type].bits == array->bits) {
            array->type = (tutti_type)type;
            array->scale = 1;
            return;
        }
    }
    array->type = TUTTI_UINT8;
    array->scale = item_bytes;
}

bool array_is_reducible(const struct array *array)
{
    return dl_types[array->type].code == array->code && dl_types[array->type].bits == array->bits;
}

bool array_types_agree(const struct array *one, const struct array *other)
{
    if (one->dtype || other->dtype)
        return one->dtype && other->dtype && strcmp(one->dtype, other->dtype) == 0;
    return one->code == other->code && one->bits == other->bits;
}

const char *array_type_name(const struct array *array, char text[32])
{
    static const char *const kinds[] = {
        [DL_INT] = "int", [DL_UINT] = "uint", [DL_FLOAT] = "float", [DL_COMPLEX] = "complex"};
    if (array_is_reducible(array))
        return tutti_type_name(array->type);
    if (array->dtype)
        return array->dtype;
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

static bool refuse_strided(const char *call, const char *name)
{
    return refuse("%s: %s is strided; it must be contiguous, in row-major order", call, name);
}

static bool read_dlpack(PyObject *capsule, const char *call, struct array *array)
{
    const char *name = array->name;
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
    array->data = tensor->data ? tensor->data + tensor->byte_offset : NULL;
    array->code = tensor->code;
    array->bits = tensor->bits;
    array->gpu = on_gpu ? tensor->device_id : -1;
    array->read_only = flags & (DL_READ_ONLY | DL_IS_COPIED);
    choose_type(array, array->bits / 8);
    return count_elements(tensor, &array->count) || refuse_strided(call, name);
}

/* ---- NumPy ---- */

static PyObject *ndarray, *describe, *array_struct, *dtype_name, *view_name;

/* The struct of an array with fields takes microseconds to make, so a program that has them is asked the dtype first.
 */
static bool has_met_fields;

/* The start of PyArrayInterface, which an array's __array_struct__ holds. It costs a fraction of what DLPack does, and
 * tells of read-only arrays, which NumPy before 2.1 does not export at all. */
struct numpy_array {
    int two, axes;
    char kind;
    int item_bytes, flags;
    const intptr_t *shape, *strides;
    char *data;
};
enum { NUMPY_CONTIGUOUS = 0x1, NUMPY_NOT_SWAPPED = 0x200, NUMPY_WRITEABLE = 0x400 };

/* DL_OPAQUE unless the struct tells the type. ml_dtypes gives one of its 8-bit floats the kind 'f'. */
static int code_of(const struct numpy_array *numpy)
{
    static const char kinds[] = {
        [DL_INT] = 'i', [DL_UINT] = 'u', [DL_FLOAT] = 'f', [DL_COMPLEX] = 'c', [DL_BOOL] = 'b'};
    const char *kind = numpy->kind ? memchr(kinds, numpy->kind, sizeof kinds) : NULL;
    return !kind || numpy->item_bytes > 16 || (*kind == 'f' && numpy->item_bytes == 1) ? DL_OPAQUE
                                                                                       : (int)(kind - kinds);
}

static const struct numpy_array *borrow_struct(PyObject *object, struct array *array)
{
    Py_XDECREF(array->loan);
    array->loan = object ? PyObject_GetAttr(object, array_struct) : NULL;
    return array->loan ? PyCapsule_GetPointer(array->loan, NULL) : NULL;
}

/* Asks the array's dtype too. The struct of an array with fields lacks its flags, so a view without them stands in. */
static const struct numpy_array *borrow_described(PyObject *object, const char *call, struct array *array, int *code)
{
    PyObject *dtype = PyObject_GetAttr(object, dtype_name);
    PyObject *entry = dtype ? PyObject_CallFunctionObjArgs(describe, dtype, NULL) : NULL;
    Py_XDECREF(dtype);
    if (!entry)
        return NULL;
    array->description = entry;
    const int described = (int)PyLong_AsLong(PyTuple_GetItem(entry, 0));
    const char *name = PyBytes_AsString(PyTuple_GetItem(entry, 1));
    PyObject *plain = PyTuple_GetItem(entry, 2);
    if (described < 0) {
        raise_status(TUTTI_ERROR_ARGUMENT, "%s: %s has the type %s, whose elements point into this process's memory",
                     call, array->name, name);
        return NULL;
    }
    PyObject *view =
        plain == Py_None ? NULL : PyObject_CallMethodObjArgs(ndarray, view_name, object, plain, ndarray, NULL);
    const struct numpy_array *numpy = borrow_struct(plain == Py_None ? object : view, array);
    Py_XDECREF(view);
    has_met_fields |= plain != Py_None;
    if (numpy && (*code = code_of(numpy)) == DL_OPAQUE && (*code = described) == DL_OPAQUE)
        array->dtype = name;
    return numpy;
}

static bool read_numpy(PyObject *object, const char *call, struct array *array)
{
    const struct numpy_array *numpy = NULL;
    if (!has_met_fields && !(numpy = borrow_struct(object, array)))
        return false;
    int code = numpy ? code_of(numpy) : DL_OPAQUE;
    if (code == DL_OPAQUE && !(numpy = borrow_described(object, call, array, &code)))
        return false;
    if (!(numpy->flags & NUMPY_NOT_SWAPPED))
        return refuse("%s: %s is not in this machine's byte order", call, array->name);
    array->data = numpy->data;
    array->code = (uint8_t)code;
    array->bits = array->dtype ? 0 : (uint8_t)(8 * numpy->item_bytes);
    array->gpu = -1;
    array->read_only = !(numpy->flags & NUMPY_WRITEABLE);
    choose_type(array, (size_t)numpy->item_bytes);
    array->count = 1;
    for (int axis = 0; axis < numpy->axes; axis++)
        array->count *= (size_t)numpy->shape[axis];
    return numpy->flags & NUMPY_CONTIGUOUS || refuse_strided(call, array->name);
}

/* ---- Either ---- */

static PyObject *export, *span_type;

static bool read_span(PyObject *span, struct array *array)
{
    int type;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(span, "O&nii", address_convert, &array->data, &count, &type, &array->gpu))
        return false;
    array->count = (size_t)count;
    array->type = (tutti_type)type;
    array->code = dl_types[type].code;
    array->bits = dl_types[type].bits;
    array->scale = 1;
    array->is_span = true;
    return true;
}

bool array_set_up(void)
{
    PyObject *arrays = PyImport_ImportModule("tutti._arrays");
    export = arrays ? PyObject_GetAttrString(arrays, "export") : NULL;
    span_type = export ? PyObject_GetAttrString(arrays, "Span") : NULL;
    describe = span_type ? PyObject_GetAttrString(arrays, "describe") : NULL;
    dtype_name = describe ? PyUnicode_InternFromString("dtype") : NULL;
    view_name = dtype_name ? PyUnicode_InternFromString("view") : NULL;
    array_struct = view_name ? PyUnicode_InternFromString("__array_struct__") : NULL;
    Py_XDECREF(arrays);
    return array_struct != NULL;
}

/* NumPy is never imported for this: a program that has its arrays has done so. */
static bool is_numpy(PyObject *object)
{
    PyObject *numpy = ndarray ? NULL : PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
    if (numpy && !(ndarray = PyObject_GetAttrString(numpy, "ndarray")))
        PyErr_Clear(); /* its import is under way, or is barred */
    return ndarray && PyObject_TypeCheck(object, (PyTypeObject *)ndarray);
}

bool array_borrow(PyObject *object, const char *call, const char *name, PyObject **stream, struct array *array)
{
    array->name = name;
    if ((PyObject *)Py_TYPE(object) == span_type)
        return read_span(object, array);
    if (is_numpy(object))
        return read_numpy(object, call, array);
    if (!(array->loan = PyObject_CallFunction(export, "OsO", object, name, *stream)))
        return false;
    *stream = PyTuple_GetItem(array->loan, 1);
    return read_dlpack(PyTuple_GetItem(array->loan, 0), call, array);
}
