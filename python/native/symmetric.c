/* Symmetric buffers and their channels. A buffer travels in a capsule, and is freed with it. */
#include "native.h"

#include <tutti_channels.h>

static const char CAPSULE[] = "tutti.symmetric";

static int buffer_convert(PyObject *capsule, void *buffer)
{
    return (*(tutti_symmetric **)buffer = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

/* Freeing may wait for a kernel, and that for a rank on another thread. */
static void destroy(tutti_symmetric *buffer)
{
    PyThreadState *thread = PyEval_SaveThread();
    tutti_symmetric_destroy(buffer);
    PyEval_RestoreThread(thread);
}

static void free_buffer(PyObject *capsule)
{
    destroy(PyCapsule_GetPointer(capsule, CAPSULE));
}

static PyObject *create_symmetric(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    struct wait wait;
    int on_gpu;
    Py_ssize_t bytes;
    tutti_symmetric *buffer = NULL;
    if (!PyArg_ParseTuple(arguments, "O&pn", pair_convert, &pair, &on_gpu, &bytes))
        return NULL;
    if (bytes < 0)
        return none_if(refuse("symmetric: nbytes is %zd", bytes));
    if (!wait_begin(&wait, &pair, 1) ||
        !wait_end(&wait, tutti_symmetric_create(pair.comms[on_gpu ? GPU : HOST], (size_t)bytes, &buffer)))
        return NULL;
    PyObject *capsule = PyCapsule_New(buffer, CAPSULE, free_buffer);
    if (!capsule)
        destroy(buffer);
    return capsule;
}

static PyObject *symmetric_data(PyObject *module, PyObject *arguments)
{
    tutti_symmetric *buffer;
    int rank;
    /* Reading nothing fails only in a forked child. */
    if (!PyArg_ParseTuple(arguments, "O&i", buffer_convert, &buffer, &rank) ||
        !check(tutti_symmetric_read(buffer, NULL, 0, 0)))
        return NULL;
    return PyLong_FromVoidPtr(tutti_symmetric_data(buffer, rank));
}

static PyObject *open_channels(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    struct wait wait;
    tutti_symmetric *buffer;
    int kinds, count;
    tutti_channels channels = TUTTI_CHANNELS_INIT;
    if (!PyArg_ParseTuple(arguments, "O&O&ii", pair_convert, &pair, buffer_convert, &buffer, &kinds, &count) ||
        !wait_begin(&wait, &pair, 1) || !wait_end(&wait, tutti_channels_open(buffer, kinds, count, &channels)))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&channels, sizeof channels);
}

PyMethodDef symmetric_functions[] = {
    {"create_symmetric", create_symmetric, METH_VARARGS, NULL},
    {"symmetric_data", symmetric_data, METH_VARARGS, NULL},
    {"open_channels", open_channels, METH_VARARGS, NULL},
    {0},
};
