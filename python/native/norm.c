/* All-reduce with RMSNorm. tutti/_communicator.py has checked the arrays' shapes. */
#include "native.h"

static PyObject *run_norm(PyObject *module, PyObject *arguments)
{
    struct operand_call call = {
        "all_reduce_rms_norm",
        .operands = {{.name = "x", .is_written = true},
                     {.name = "residual", .is_written = true, .is_optional = true},
                     {.name = "weight"},
                     {.name = "quantized", .is_written = true, .is_optional = true},
                     {.name = "scale", TUTTI_FLOAT32, sizeof(float), .is_optional = true},
                     {.name = "token_scales", TUTTI_FLOAT32, .is_written = true, .is_optional = true}}};
    struct operand *x = call.operands, *residual = x + 1, *weight = x + 2, *quantized = x + 3, *scale = x + 4,
                   *token_scales = x + 5;
    tutti_norm_options options = TUTTI_NORM_OPTIONS_INIT;
    size_t tokens, hidden;
    int type;
    float eps;
    if (!PyArg_ParseTuple(arguments, "OnniiOOOOOOfdO", &call.pair_capsule, &tokens, &hidden, &type, &quantized->type,
                          &x->object, &residual->object, &weight->object, &quantized->object, &scale->object,
                          &token_scales->object, &eps, &options.weight_bias, &call.stream_object))
        return NULL;
    x->type = residual->type = weight->type = type;
    weight->bytes = hidden * tutti_type_size((tutti_type)type);
    x->bytes = residual->bytes = tokens * weight->bytes;
    quantized->bytes = tokens * hidden;
    token_scales->bytes = tokens * sizeof(float);
    struct wait wait;
    if (!operands_borrow(&call) || !wait_begin(&wait, &call.pair, 1))
        return operands_return(&call, false);
    options.quantized = quantized->array.data;
    options.scale = (float *)scale->array.data;
    options.token_scales = (float *)token_scales->array.data;
    const tutti_status status =
        tutti_all_reduce_rms_norm(call.comm, x->array.data, residual->array.data, weight->array.data, tokens, hidden,
                                  (tutti_type)type, eps, &options, call.stream);
    return operands_return(&call, wait_end(&wait, status));
}

PyMethodDef norm_functions[] = {
    {"run_norm", run_norm, METH_VARARGS, NULL},
    {0},
};
