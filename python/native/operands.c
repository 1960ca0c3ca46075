/* Calls on several arrays, each of which has a type and a size to keep to. */
#include "native.h"

static size_t operand_bytes(const struct operand *operand)
{
    return operand->array.count * operand->array.scale * tutti_type_size(operand->array.type);
}

static bool borrow(struct operand_call *call, struct operand *operand)
{
    struct array *array = &operand->array;
    char text[32];
    if (!array_borrow(operand->object, call->name, operand->name, &call->stream_object, array))
        return false;
    if (operand->type != ANY_TYPE && (!array_is_reducible(array) || (int)array->type != operand->type))
        return refuse("%s: %s has the type %s, but it must have %s", call->name, operand->name,
                      array_type_name(array, text), tutti_type_name((tutti_type)operand->type));
    if (operand->bytes != ANY_SIZE && operand_bytes(operand) != operand->bytes)
        return refuse("%s: %s has %zu bytes, but it must have %zu", call->name, operand->name, operand_bytes(operand),
                      operand->bytes);
    return !operand->is_written || !array->read_only ||
           refuse("%s: %s is read-only, and the call writes to it", call->name, operand->name);
}

/* Frameworks run Python code while they lend, during which another thread may close the pair. */
bool operands_borrow(struct operand_call *call)
{
    if (group_is_open()) {
        raise_status(TUTTI_ERROR_USAGE, "%s cannot be part of a group", call->name);
        return false;
    }
    const struct operand *first = call->operands;
    for (struct operand *operand = call->operands; operand < first + MAX_OPERANDS && operand->name; operand++) {
        if (operand->is_optional && operand->object == Py_None)
            continue;
        if (!borrow(call, operand))
            return false;
        if (operand->array.gpu != first->array.gpu)
            return refuse("%s: %s and %s are on different devices", call->name, first->name, operand->name);
    }
    const int gpu = first->array.gpu;
    call->stream = gpu >= 0 ? PyLong_AsVoidPtr(call->stream_object) : NULL;
    if (PyErr_Occurred() || !pair_convert(call->pair_capsule, &call->pair))
        return false;
    call->comm = call->pair.comms[gpu < 0 ? HOST : GPU];
    return gpu < 0 || gpu == call->pair.gpu ||
           refuse("%s: %s is on GPU %d, which is not the communicator's", call->name, first->name, gpu);
}

PyObject *operands_return(struct operand_call *call, bool ok)
{
    for (int i = 0; i < MAX_OPERANDS; i++) {
        Py_XDECREF(call->operands[i].array.loan);
        Py_XDECREF(call->operands[i].array.description);
    }
    return none_if(ok);
}
