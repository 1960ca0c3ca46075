/* The uneven all-gather and reduce-scatter, and the all-to-all whose counts are on the device. */
#include "native.h"

static bool check_types(const struct operand_call *call)
{
    const struct array *x = &call->operands[0].array, *out = &call->operands[1].array;
    char one[32], other[32];
    return array_types_agree(x, out) || refuse("%s: x has the type %s, but out has %s", call->name,
                                               array_type_name(x, one), array_type_name(out, other));
}

/* `whole` has every rank's slice, and `part` has this rank's. */
static bool read_counts(const struct operand_call *call, PyObject *tuple, const struct array *whole,
                        const struct array *part, size_t *counts)
{
    const int size = tutti_comm_size(call->comm), own = tutti_comm_rank(call->comm);
    if (PyTuple_Size(tuple) != size)
        return refuse("%s: counts has %zd entries, but there are %d ranks", call->name, PyTuple_Size(tuple), size);
    size_t left = whole->count;
    bool fits = true;
    for (int rank = 0; rank < size && fits; rank++) {
        const Py_ssize_t count = PyNumber_AsSsize_t(PyTuple_GetItem(tuple, rank), NULL);
        if (count == -1 && PyErr_Occurred())
            return false;
        fits = (size_t)count <= left;
        left -= (size_t)count;
        counts[rank] = (size_t)count * whole->scale;
    }
    if (!fits || left)
        return refuse("%s: the size of %s is %zu, which is not the sum of the counts %R", call->name, whole->name,
                      whole->count, tuple);
    return counts[own] == part->count * part->scale ||
           refuse("%s: the size of %s is %zu, but counts[%d] is %zu", call->name, part->name, part->count, own,
                  counts[own] / whole->scale);
}

/* It gathers if the operator is None. */
static PyObject *run_sliced(PyObject *module, PyObject *arguments)
{
    struct operand_call call = {
        .operands = {{.name = "x", ANY_TYPE, ANY_SIZE}, {.name = "out", ANY_TYPE, ANY_SIZE, .is_written = true}}};
    PyObject *tuple, *op_name;
    if (!PyArg_ParseTuple(arguments, "OOOO!OO", &call.pair_capsule, &call.operands[0].object, &call.operands[1].object,
                          &PyTuple_Type, &tuple, &op_name, &call.stream_object))
        return NULL;
    const bool gathers = op_name == Py_None;
    call.name = gathers ? "all_gather_v" : "reduce_scatter_v";
    const struct array *x = &call.operands[0].array, *out = &call.operands[1].array;
    size_t *counts = calloc((size_t)PyTuple_Size(tuple) + 1, sizeof *counts);
    if (!counts)
        return PyErr_NoMemory();
    tutti_op op = TUTTI_SUM;
    struct wait wait;
    char text[32];
    const bool ok =
        (gathers || find_name("op", op_name, tutti_op_name, &op)) && operands_borrow(&call) && check_types(&call) &&
        (gathers || array_is_reducible(x) ||
         refuse("%s: Tutti cannot reduce the type %s", call.name, array_type_name(x, text))) &&
        read_counts(&call, tuple, gathers ? out : x, gathers ? x : out, counts) && wait_begin(&wait, &call.pair, 1) &&
        wait_end(&wait, gathers
                            ? tutti_all_gather_v(call.comm, x->data, out->data, counts, x->type, call.stream)
                            : tutti_reduce_scatter_v(call.comm, x->data, out->data, counts, x->type, op, call.stream));
    free(counts);
    return operands_return(&call, ok);
}

static PyObject *run_by_device_counts(PyObject *module, PyObject *arguments)
{
    struct operand_call call = {"all_to_all_v_on_device",
                                .operands = {{.name = "x", ANY_TYPE, ANY_SIZE},
                                             {.name = "out", ANY_TYPE, ANY_SIZE, .is_written = true},
                                             {.name = "counts", TUTTI_INT64},
                                             {.name = "out_counts", TUTTI_INT64, .is_written = true}}};
    struct operand *all = call.operands;
    Py_ssize_t row, ranks;
    if (!PyArg_ParseTuple(arguments, "OOOOOnnO", &call.pair_capsule, &all[0].object, &all[1].object, &all[2].object,
                          &all[3].object, &row, &ranks, &call.stream_object))
        return NULL;
    all[2].bytes = all[3].bytes = (size_t)ranks * sizeof(int64_t);
    const struct array *x = &all[0].array, *out = &all[1].array;
    struct wait wait;
    const bool ok = (row > 0 || refuse("%s: the rows of x are empty", call.name)) && operands_borrow(&call) &&
                    check_types(&call) && wait_begin(&wait, &call.pair, 1) &&
                    wait_end(&wait, tutti_all_to_all_v_on_device(call.comm, x->data, x->count / (size_t)row,
                                                                 (int64_t *)all[2].array.data, out->data,
                                                                 out->count / (size_t)row, (int64_t *)all[3].array.data,
                                                                 (size_t)row * x->scale, x->type, call.stream));
    return operands_return(&call, ok);
}

PyMethodDef uneven_functions[] = {
    {"run_sliced", run_sliced, METH_VARARGS, NULL},
    {"run_by_device_counts", run_by_device_counts, METH_VARARGS, NULL},
    {0},
};
