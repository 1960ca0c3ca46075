/* Plans, which travel in capsules, and explanations. Collectives, types and operators come by name. */
#include "native.h"

static const char CAPSULE[] = "tutti.plan";

int plan_convert(PyObject *capsule, void *plan)
{
    return (*(tutti_plan **)plan = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

static void free_plan(PyObject *capsule)
{
    tutti_plan_destroy(PyCapsule_GetPointer(capsule, CAPSULE));
}

static PyObject *wrap(tutti_plan *plan)
{
    PyObject *capsule = PyCapsule_New(plan, CAPSULE, free_plan);
    if (!capsule)
        tutti_plan_destroy(plan);
    return capsule;
}

static const char *collective_name(int collective)
{
    return tutti_collective_name((tutti_collective)collective);
}

static int collective_convert(PyObject *name, void *collective)
{
    return find_name("collective", name, collective_name, collective);
}

static const char *type_name(int type)
{
    return tutti_type_name((tutti_type)type);
}

static PyObject *load_plan(PyObject *module, PyObject *path)
{
    const char *text = PyBytes_AsString(path);
    tutti_plan *plan;
    return text && check(tutti_plan_load(text, &plan)) ? wrap(plan) : NULL;
}

static PyObject *generate_plan(PyObject *module, PyObject *arguments)
{
    const char *algorithm, *sizes;
    Py_ssize_t bytes;
    int collective, root;
    tutti_plan *plan;
    if (!PyArg_ParseTuple(arguments, "sO&y#i", &algorithm, collective_convert, &collective, &sizes, &bytes, &root) ||
        !check(tutti_plan_generate(algorithm, collective, (const int *)sizes, (int)(bytes / sizeof(int)), root, &plan)))
        return NULL;
    return wrap(plan);
}

static PyObject *describe_plan(PyObject *module, PyObject *capsule)
{
    tutti_plan *plan;
    tutti_plan_info info = TUTTI_PLAN_INFO_INIT;
    if (!plan_convert(capsule, &plan) || !check(tutti_plan_query(plan, &info)))
        return NULL;
    return Py_BuildValue("szsiiiiiKK", info.name, info.declined, tutti_collective_name(info.collective), info.ranks,
                         info.root, info.chunks, info.blocks, info.steps, (unsigned long long)info.min_bytes,
                         (unsigned long long)info.max_bytes);
}

static const char *format_name(int format)
{
    static const char *const names[] = {
        [TUTTI_PLAN_TEXT] = "text", [TUTTI_PLAN_JSON] = "json", [TUTTI_PLAN_SVG] = "svg", NULL};
    return names[format];
}

static PyObject *write_plan(PyObject *module, PyObject *arguments)
{
    tutti_plan *plan;
    PyObject *name;
    int format;
    char *text;
    if (!PyArg_ParseTuple(arguments, "O&O", plan_convert, &plan, &name) ||
        !find_name("format", name, format_name, &format) || !check(tutti_plan_write(plan, format, &text)))
        return NULL;
    PyObject *written = PyUnicode_FromString(text);
    free(text);
    return written;
}

static PyObject *add_plan(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    tutti_plan *plan;
    bool ok = PyArg_ParseTuple(arguments, "O&O&", pair_convert, &pair, plan_convert, &plan);
    for (int side = 0; ok && side < SIDES && pair.comms[side]; side++)
        ok = check(tutti_comm_add_plan(pair.comms[side], plan));
    return none_if(ok);
}

static PyObject *explain_call(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    PyObject *dtype, *operator_name;
    int on_gpu, collective, type, op, root;
    Py_ssize_t count;
    tutti_choice choice = TUTTI_CHOICE_INIT;
    if (!PyArg_ParseTuple(arguments, "O&pO&nOOi", pair_convert, &pair, &on_gpu, collective_convert, &collective, &count,
                          &dtype, &operator_name, &root) ||
        !(count >= 0 || refuse("explain: count is %zd", count)) || !find_name("dtype", dtype, type_name, &type) ||
        !find_name("op", operator_name, tutti_op_name, &op) ||
        !check(tutti_explain(pair.comms[on_gpu ? GPU : HOST], collective, (size_t)count, type, op, root, &choice)))
        return NULL;
    return Py_BuildValue("sdi", choice.algorithm, choice.microseconds, choice.blocks);
}

static PyObject *list_candidates(const tutti_model *model)
{
    PyObject *list = PyList_New(0);
    const tutti_candidate *next;
    for (int i = 0; list && (next = tutti_model_get_candidate(model, i)); i++) {
        PyObject *row = Py_BuildValue("sdiz", next->algorithm, next->microseconds, next->blocks, next->ruled_out);
        if (!row || PyList_Append(list, row) < 0)
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    return list;
}

static PyObject *explain_model(PyObject *module, PyObject *arguments)
{
    int collective, ranks, hosts;
    Py_ssize_t bytes;
    tutti_model *model;
    if (!PyArg_ParseTuple(arguments, "O&nii", collective_convert, &collective, &bytes, &ranks, &hosts) ||
        !(bytes >= 0 || refuse("explain: nbytes is %zd", bytes)) ||
        !check(tutti_model_create(ranks, hosts, NULL, &model)))
        return NULL;
    const tutti_verdict *verdict;
    PyObject *result = check(tutti_model_explain(model, collective, (uint64_t)bytes, &verdict))
                           ? Py_BuildValue("iNsss", verdict->winner, list_candidates(model), verdict->reason,
                                           verdict->hardware, verdict->settings)
                           : NULL;
    tutti_model_destroy(model);
    return result;
}

PyMethodDef plan_functions[] = {
    {"load_plan", load_plan, METH_O, NULL},
    {"generate_plan", generate_plan, METH_VARARGS, NULL},
    {"describe_plan", describe_plan, METH_O, NULL},
    {"write_plan", write_plan, METH_VARARGS, NULL},
    {"add_plan", add_plan, METH_VARARGS, NULL},
    {"explain_call", explain_call, METH_VARARGS, NULL},
    {"explain_model", explain_model, METH_VARARGS, NULL},
    {0},
};
