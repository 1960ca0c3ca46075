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

int address_convert(PyObject *number, void *address)
{
    *(void **)address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

bool find_name(const char *what, PyObject *name, const char *(*name_of)(int), int *number)
{
    for (*number = 0; PyUnicode_Check(name) && name_of(*number); ++*number)
        if (PyUnicode_CompareWithASCIIString(name, name_of(*number)) == 0)
            return true;
    char names[512] = "";
    for (int i = 0; name_of(i); i++)
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s'%s'",
                 !i               ? ""
                 : name_of(i + 1) ? ", "
                                  : " or ",
                 name_of(i));
    return refuse("%s is %R; it must be %s", what, name, names);
}

static bool add_constants(PyObject *module)
{
    for (int i = 0; tutti_collective_name(i); i++)
        if (PyModule_AddIntConstant(module, tutti_collective_name(i), i) < 0)
            return false;
    for (int i = 0; tutti_type_name(i); i++)
        if (PyModule_AddIntConstant(module, tutti_type_name(i), i) < 0)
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
         PyModule_AddFunctions(module, memory_functions) < 0 || PyModule_AddFunctions(module, plan_functions) < 0 ||
         PyModule_AddFunctions(module, symmetric_functions) < 0 || PyModule_AddFunctions(module, moe_functions) < 0 ||
         PyModule_AddFunctions(module, uneven_functions) < 0 || PyModule_AddFunctions(module, window_functions) < 0 ||
         !add_constants(module) || !array_set_up() || !wait_set_up()))
        Py_CLEAR(module);
    return module;
}
