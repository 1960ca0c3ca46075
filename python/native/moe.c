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

static bool begin_call(struct operand_call *call, const struct exchange *exchange, struct wait *wait)
{
    return operands_borrow(call) &&
           (call->operands->array.gpu == exchange->gpu ||
            refuse("%s: %s is not on the exchange's device", call->name, call->operands->name)) &&
           wait_begin(wait, &call->pair, 1);
}

static size_t result_bytes(const tutti_moe_options *options)
{
    return options->hidden * tutti_type_size(options->type);
}

static PyObject *run_dispatch(PyObject *module, PyObject *arguments)
{
    struct operand_call call = {"dispatch", .operands = {{.name = "x"},
                                                         {.name = "scales", ANY_TYPE, .is_optional = true},
                                                         {.name = "expert_ids", TUTTI_INT32},
                                                         {.name = "weights", TUTTI_FLOAT32, .is_optional = true}}};
    struct operand *x = call.operands, *scales = x + 1, *ids = x + 2, *weights = x + 3;
    struct exchange *exchange;
    int slot;
    size_t tokens;
    if (!PyArg_ParseTuple(arguments, "OO&inOOOOO", &call.pair_capsule, exchange_convert, &exchange, &slot, &tokens,
                          &x->object, &scales->object, &ids->object, &weights->object, &call.stream_object))
        return NULL;
    const tutti_moe_options *options = &exchange->options;
    x->type = options->row_bytes ? ANY_TYPE : (int)options->type;
    x->bytes = tokens * (options->row_bytes ? (size_t)options->row_bytes : result_bytes(options));
    scales->bytes = tokens * options->scale_bytes;
    ids->bytes = weights->bytes = tokens * options->top_k * sizeof(int32_t);
    struct wait wait;
    return operands_return(&call,
                           begin_call(&call, exchange, &wait) &&
                               wait_end(&wait, tutti_moe_dispatch(exchange->moe, slot, x->array.data,
                                                                  scales->array.data, (int32_t *)ids->array.data,
                                                                  (float *)weights->array.data, tokens, call.stream)));
}

static PyObject *run_combine(PyObject *module, PyObject *arguments)
{
    struct operand_call call = {"combine", .operands = {{.name = "results"}, {.name = "out", .is_written = true}}};
    struct operand *results = call.operands, *out = results + 1;
    struct exchange *exchange;
    int slot, weighted;
    size_t tokens;
    tutti_moe_arrays arrays = TUTTI_MOE_ARRAYS_INIT;
    if (!PyArg_ParseTuple(arguments, "OO&inOOpO", &call.pair_capsule, exchange_convert, &exchange, &slot, &tokens,
                          &results->object, &out->object, &weighted, &call.stream_object) ||
        !check(tutti_moe_query(exchange->moe, slot, &arrays)))
        return NULL;
    results->type = out->type = (int)exchange->options.type;
    results->bytes = arrays.rows * result_bytes(&exchange->options);
    out->bytes = tokens * result_bytes(&exchange->options);
    struct wait wait;
    return operands_return(
        &call, begin_call(&call, exchange, &wait) &&
                   wait_end(&wait, tutti_moe_combine(exchange->moe, slot, results->array.data, out->array.data, tokens,
                                                     weighted ? TUTTI_MOE_WEIGHTED : 0, call.stream)));
}

PyMethodDef moe_functions[] = {
    {"create_moe", create_moe, METH_VARARGS, NULL},
    {"query_moe", query_moe, METH_VARARGS, NULL},
    {"run_dispatch", run_dispatch, METH_VARARGS, NULL},
    {"run_combine", run_combine, METH_VARARGS, NULL},
    {0},
};
