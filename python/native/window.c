/* Windows and one-sided calls. A window travels in a capsule, and is deregistered with it. */
#include "native.h"

static const char CAPSULE[] = "tutti.window";

struct python_window {
    tutti_window *window;
    enum side side;
    PyObject *pair, *buffer; /* capsules */
};

/* A communicator that was closed has deregistered its windows. */
static void release(struct python_window *own)
{
    const struct pair *pair = PyCapsule_GetPointer(own->pair, PyCapsule_GetName(own->pair));
    tutti_comm *comm = pair->process == getpid() ? pair->comms[own->side] : NULL;
    PyThreadState *thread = PyEval_SaveThread();
    if (comm)
        tutti_window_deregister(comm, own->window);
    PyEval_RestoreThread(thread);
    Py_DecRef(own->pair);
    Py_DecRef(own->buffer);
    free(own);
}

static void free_window(PyObject *capsule)
{
    release(PyCapsule_GetPointer(capsule, CAPSULE));
}

static bool check_no_group(const char *call)
{
    if (group_is_open())
        raise_status(TUTTI_ERROR_USAGE, "%s cannot be part of a group", call);
    return !group_is_open();
}

static PyObject *register_window(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    struct wait wait;
    struct python_window made = {0};
    unsigned long long address;
    Py_ssize_t bytes;
    int on_gpu;
    if (!PyArg_ParseTuple(arguments, "OOKnp", &made.pair, &made.buffer, &address, &bytes, &on_gpu) ||
        !pair_convert(made.pair, &pair) || !check_no_group("window"))
        return NULL;
    made.side = on_gpu ? GPU : HOST;
    if (!wait_begin(&wait, &pair, 1) ||
        !wait_end(&wait, tutti_window_register(pair.comms[made.side], (void *)address, (size_t)bytes, &made.window)))
        return NULL;
    if (!made.window) {
        raise_status(TUTTI_ERROR_UNSUPPORTED, "window: it is empty, or these ranks cannot map each other's buffers");
        return NULL;
    }
    struct python_window *own = malloc(sizeof *own);
    if (!own) {
        tutti_window_deregister(pair.comms[made.side], made.window);
        return PyErr_NoMemory();
    }
    *own = made;
    Py_IncRef(own->pair);
    Py_IncRef(own->buffer);
    PyObject *capsule = PyCapsule_New(own, CAPSULE, free_window);
    if (!capsule)
        release(own);
    return capsule;
}

static int window_convert(PyObject *capsule, void *window)
{
    return (*(struct python_window **)window = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

static bool put_array(const struct python_window *own, const struct array *array, int peer, size_t offset,
                      PyObject *stream)
{
    struct pair pair;
    struct wait wait;
    if (!pair_convert(own->pair, &pair))
        return false;
    if (array->gpu != (own->side == GPU ? pair.gpu : -1))
        return refuse("put: x and the window are on different devices");
    void *handle = array->gpu < 0 ? NULL : PyLong_AsVoidPtr(stream);
    const size_t bytes = array->count * array->scale * tutti_type_size(array->type);
    return !PyErr_Occurred() && wait_begin(&wait, &pair, 1) &&
           wait_end(&wait, tutti_put(pair.comms[own->side], array->data, bytes, peer, own->window, offset, handle));
}

static PyObject *put(PyObject *module, PyObject *arguments)
{
    struct python_window *own;
    struct array array = {0};
    PyObject *x, *stream;
    int peer;
    Py_ssize_t offset;
    const bool ok = PyArg_ParseTuple(arguments, "O&OinO", window_convert, &own, &x, &peer, &offset, &stream) &&
                    check_no_group("put") && (offset >= 0 || refuse("put: offset is %zd", offset)) &&
                    array_borrow(x, "put", "x", &stream, &array) &&
                    put_array(own, &array, peer, (size_t)offset, stream);
    Py_XDECREF(array.loan);
    Py_XDECREF(array.description);
    return none_if(ok);
}

static PyObject *signal_or_wait(PyObject *module, PyObject *arguments)
{
    struct python_window *own;
    struct pair pair;
    struct wait wait;
    int waits, peer, count;
    unsigned long long stream;
    if (!PyArg_ParseTuple(arguments, "O&piiK", window_convert, &own, &waits, &peer, &count, &stream) ||
        !check_no_group(waits ? "wait" : "signal") || !pair_convert(own->pair, &pair) || !wait_begin(&wait, &pair, 1))
        return NULL;
    tutti_comm *comm = pair.comms[own->side];
    return none_if(wait_end(&wait, waits ? tutti_wait(comm, peer, count, (void *)stream)
                                         : tutti_signal(comm, peer, (void *)stream)));
}

PyMethodDef window_functions[] = {
    {"register_window", register_window, METH_VARARGS, NULL},
    {"put", put, METH_VARARGS, NULL},
    {"signal_or_wait", signal_or_wait, METH_VARARGS, NULL},
    {0},
};
