/* tutti._native: the module, its constants and its errors. */
#include "native.h"

#include <stdarg.h>

void raise_status(tutti_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    PyObject *errors = message ? PyImport_ImportModule("tutti._errors") : NULL;
    PyObject *error = errors ? PyObject_CallMethod(errors, "exception_of", "iO", (int)status, message) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    Py_XDECREF(message);
}

bool check(tutti_status status)
{
    if (status != TUTTI_OK)
        raise_status(status, "%s", tutti_last_error());
    return status == TUTTI_OK;
}

/* The Py_RETURN_NONE of newer headers takes no reference, which older interpreters need. */
PyObject *none_if(bool ok)
{
    if (!ok)
        return NULL;
    Py_IncRef(Py_None);
    return Py_None;
}

static bool add_constants(PyObject *module)
{
    for (int i = 0; tutti_collective_name(i); i++)
        if (PyModule_AddIntConstant(module, tutti_collective_name(i), i) < 0)
            return false;
    return PyModule_AddIntConstant(module, "version", tutti_version()) == 0;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tutti._native", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddFunctions(module, pair_functions) < 0 || PyModule_AddFunctions(module, call_functions) < 0 ||
         PyModule_AddFunctions(module, symmetric_functions) < 0 || PyModule_AddFunctions(module, moe_functions) < 0 ||
         PyModule_AddFunctions(module, uneven_functions) < 0 || PyModule_AddFunctions(module, window_functions) < 0 ||
         !add_constants(module) || !array_set_up() || !wait_set_up()))
        Py_CLEAR(module);
    return module;
}
