/* MoE exchanges. One travels in a capsule, and is freed with it. tutti/_moe.py has checked the arrays' shapes. */
#include "native.h"

static const char CAPSULE[] = "tutti.moe";

struct exchange {
    tutti_moe *moe;
    tutti_moe_options options;
    int gpu; /* or -1 */
};

static int exchange_convert(PyObject *capsule, void *exchange)
{
    return (*(struct exchange **)exchange = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

/* Freeing may wait for a kernel, and that for a rank on another thread. */
static void destroy(struct exchange *exchange)
{
    PyThreadState *thread = PyEval_SaveThread();
    tutti_moe_destroy(exchange->moe);
    PyEval_RestoreThread(thread);
    free(exchange);
}

static void free_exchange(PyObject *capsule)
{
    destroy(PyCapsule_GetPointer(capsule, CAPSULE));
}

static PyObject *create_moe(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    struct wait wait;
    int on_gpu, type, layout;
    tutti_moe_options options = TUTTI_MOE_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "O&p(iiiiiiiiii)", pair_convert, &pair, &on_gpu, &options.experts, &options.top_k,
                          &options.hidden, &options.max_tokens, &type, &layout, &options.row_bytes,
                          &options.scale_bytes, &options.alignment, &options.slots))
        return NULL;
    options.type = (tutti_type)type;
    options.layout = (tutti_moe_layout)layout;
    struct exchange *exchange = malloc(sizeof *exchange);
    if (!exchange)
        return PyErr_NoMemory();
    *exchange = (struct exchange){NULL, options, on_gpu ? pair.gpu : -1};
    const bool ok = wait_begin(&wait, &pair, 1) &&
                    wait_end(&wait, tutti_moe_create(pair.comms[on_gpu ? GPU : HOST], &options, &exchange->moe));
    PyObject *capsule = ok ? PyCapsule_New(exchange, CAPSULE, free_exchange) : NULL;
    if (!capsule)
        destroy(exchange);
    return capsule;
}

static PyObject *query_moe(PyObject *module, PyObject *arguments)
{
    struct exchange *exchange;
    int slot;
    tutti_moe_arrays arrays = TUTTI_MOE_ARRAYS_INIT;
    if (!PyArg_ParseTuple(arguments, "O&i", exchange_convert, &exchange, &slot) ||
        !check(tutti_moe_query(exchange->moe, slot, &arrays)))
        return NULL;
#define ENTRY(name) #name, (Py_ssize_t)arrays.name
    return Py_BuildValue("{snsnsnsnsnsnsnsn}", ENTRY(rows), ENTRY(tokens), ENTRY(scales), ENTRY(expert_ids),
                         ENTRY(weights), ENTRY(counts), ENTRY(offsets), ENTRY(results));
}

/* ---- Calls ---- */

enum { ANY_TYPE = -1 };

struct operand {
    const char *name;
    int type;
    PyObject *object; /* None if it is not given */
    size_t rows, row_bytes;
    bool is_written;
    struct array array;
};

struct moe_call {
    const char *name;
    PyObject *pair_capsule, *stream_object;
    struct exchange *exchange;
    int slot;
    Py_ssize_t tokens;
    struct pair pair;
    void *stream;
};

static bool borrow(struct moe_call *call, struct operand *operand)
{
    struct array *array = &operand->array;
    char text[32];
    if (!array_borrow(operand->object, call->name, operand->name, &call->stream_object, array))
        return false;
    if (array->gpu != call->exchange->gpu)
        return refuse("%s: %s is not on the exchange's device", call->name, operand->name);
    if (operand->type != ANY_TYPE && (!array_is_reducible(array) || (int)array->type != operand->type))
        return refuse("%s: %s has the type %s, but it must have %s", call->name, operand->name,
                      array_type_name(array, text), tutti_type_name((tutti_type)operand->type));
    const size_t bytes = array->count * array->scale * tutti_type_size(array->type);
    if (bytes != operand->rows * operand->row_bytes)
        return refuse("%s: %s has %zu bytes, but it must have %zu rows of %zu", call->name, operand->name, bytes,
                      operand->rows, operand->row_bytes);
    return !operand->is_written || !array->read_only ||
           refuse("%s: %s is read-only, and the call writes to it", call->name, operand->name);
}

/* Frameworks run Python code while they lend, during which another thread may close the pair. */
static bool begin_call(struct moe_call *call, struct operand *operands, size_t count, struct wait *wait)
{
    if (group_is_open()) {
        raise_status(TUTTI_ERROR_USAGE, "%s cannot be part of a group", call->name);
        return false;
    }
    for (struct operand *operand = operands; operand < operands + count; operand++)
        if (operand->object != Py_None && !borrow(call, operand))
            return false;
    call->stream = call->exchange->gpu >= 0 ? PyLong_AsVoidPtr(call->stream_object) : NULL;
    return !PyErr_Occurred() && pair_convert(call->pair_capsule, &call->pair) && wait_begin(wait, &call->pair, 1);
}

static PyObject *end_call(struct operand *operands, size_t count, bool ok)
{
    for (struct operand *operand = operands; operand < operands + count; operand++) {
        Py_XDECREF(operand->array.loan);
        Py_XDECREF(operand->array.description);
    }
    return none_if(ok);
}

static PyObject *run_dispatch(PyObject *module, PyObject *arguments)
{
    struct moe_call call = {.name = "dispatch"};
    PyObject *x, *scales, *ids, *weights;
    if (!PyArg_ParseTuple(arguments, "OO&inOOOOO", &call.pair_capsule, exchange_convert, &call.exchange, &call.slot,
                          &call.tokens, &x, &scales, &ids, &weights, &call.stream_object))
        return NULL;
    const tutti_moe_options *options = &call.exchange->options;
    const size_t tokens = (size_t)call.tokens, choices = options->top_k * sizeof(int32_t);
    struct operand all[] = {
        {"x", options->row_bytes ? ANY_TYPE : (int)options->type, x, tokens,
         .row_bytes =
             options->row_bytes ? (size_t)options->row_bytes : options->hidden * tutti_type_size(options->type)},
        {"scales", ANY_TYPE, scales, tokens, .row_bytes = (size_t)options->scale_bytes},
        {"expert_ids", TUTTI_INT32, ids, tokens, .row_bytes = choices},
        {"weights", TUTTI_FLOAT32, weights, tokens, .row_bytes = choices},
    };
    struct wait wait;
    const bool ok = begin_call(&call, all, sizeof all / sizeof *all, &wait) &&
                    wait_end(&wait, tutti_moe_dispatch(call.exchange->moe, call.slot, all[0].array.data,
                                                       all[1].array.data, (int32_t *)all[2].array.data,
                                                       (float *)all[3].array.data, tokens, call.stream));
    return end_call(all, sizeof all / sizeof *all, ok);
}

static PyObject *run_combine(PyObject *module, PyObject *arguments)
{
    struct moe_call call = {.name = "combine"};
    PyObject *results, *out;
    int weighted;
    tutti_moe_arrays arrays = TUTTI_MOE_ARRAYS_INIT;
    if (!PyArg_ParseTuple(arguments, "OO&inOOpO", &call.pair_capsule, exchange_convert, &call.exchange, &call.slot,
                          &call.tokens, &results, &out, &weighted, &call.stream_object) ||
        !check(tutti_moe_query(call.exchange->moe, call.slot, &arrays)))
        return NULL;
    const tutti_type type = call.exchange->options.type;
    const size_t tokens = (size_t)call.tokens, row_bytes = call.exchange->options.hidden * tutti_type_size(type);
    struct operand all[] = {
        {"results", (int)type, results, arrays.rows, .row_bytes = row_bytes},
        {"out", (int)type, out, tokens, row_bytes, .is_written = true},
    };
    struct wait wait;
    const bool ok =
        begin_call(&call, all, sizeof all / sizeof *all, &wait) &&
        wait_end(&wait, tutti_moe_combine(call.exchange->moe, call.slot, all[0].array.data, all[1].array.data, tokens,
                                          weighted ? TUTTI_MOE_WEIGHTED : 0, call.stream));
    return end_call(all, sizeof all / sizeof *all, ok);
}

PyMethodDef moe_functions[] = {
    {"create_moe", create_moe, METH_VARARGS, NULL},
    {"query_moe", query_moe, METH_VARARGS, NULL},
    {"run_dispatch", run_dispatch, METH_VARARGS, NULL},
    {"run_combine", run_combine, METH_VARARGS, NULL},
    {0},
};
