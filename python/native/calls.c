/* Collectives, messages and groups: arrays are checked against each other, and become the library's arguments. */
#include "native.h"

struct call {
    struct pair pair;
    PyObject *pair_capsule;
    int collective, root;
    tutti_op op;
    void *stream;
    const size_t *shares; /* of an all_to_all_v: the counts and offsets of x, then those of out */

    const char *name;
    struct array x, out; /* one that is not given has no name */
    tutti_comm *comm;
    tutti_type type;
    size_t count, scale;
};

/* ---- Groups ---- */

/* For each call of the thread's open group, its pair's capsule and its arrays' loans, which must outlive the group's
 * end. */
static _Thread_local PyObject *noted;
static _Thread_local int depth;

bool group_is_open(void)
{
    return depth > 0;
}

void group_abandon(void)
{
    tutti_report(TUTTI_ERROR_USAGE, "an exception left the group, so none of its calls runs");
    tutti_group_end();
}

/* The library fails a group in which it has refused a call. This does the same for what never reached it. */
static PyObject *group_fail(PyObject *module, PyObject *exception)
{
    if (!group_is_open())
        return none_if(true);
    int status;
    const char *message;
    PyObject *errors = PyImport_ImportModule("tutti._errors");
    PyObject *cause = errors ? PyObject_CallMethod(errors, "cause_of", "(O)", exception) : NULL;
    const bool ok = cause && PyArg_ParseTuple(cause, "iy", &status, &message);
    tutti_report(ok ? (tutti_status)status : TUTTI_ERROR_USAGE, ok ? message : "a call in the group failed");
    Py_XDECREF(cause);
    Py_XDECREF(errors);
    return none_if(ok);
}

static void group_note_exception(void)
{
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    Py_DecRef(group_fail(NULL, exception));
    PyErr_Restore(type, exception, traceback);
}

static bool note(const struct call *call)
{
    PyObject *kept = PyTuple_Pack(3, call->pair_capsule, call->x.loan ? call->x.loan : Py_None,
                                  call->out.loan ? call->out.loan : Py_None);
    bool ok = kept && PyList_Append(noted, kept) == 0;
    Py_XDECREF(kept);
    return ok;
}

static PyObject *group_start(PyObject *module, PyObject *unused)
{
    if (depth == 0 && !(noted = PyList_New(0)))
        return NULL;
    depth++;
    return none_if(check(tutti_group_start()));
}

static bool run_group(PyObject *calls)
{
    size_t count = calls ? (size_t)PyList_Size(calls) : 0;
    struct pair *pairs = calloc(count + 1, sizeof *pairs);
    bool ok = pairs || PyErr_NoMemory();
    for (size_t i = 0; ok && i < count; i++)
        ok = pair_convert(PyTuple_GetItem(PyList_GetItem(calls, (Py_ssize_t)i), 0), &pairs[i]);
    struct wait wait;
    ok = ok && wait_begin(&wait, pairs, count);
    if (ok)
        ok = wait_end(&wait, tutti_group_end());
    else
        group_abandon();
    free(pairs);
    return ok;
}

static PyObject *group_end(PyObject *module, PyObject *runs)
{
    if (depth == 0)
        return none_if(refuse("this thread has no open group"));
    PyObject *calls = --depth == 0 ? noted : NULL;
    bool ok = true;
    if (runs == Py_True)
        ok = run_group(calls);
    else
        group_abandon();
    Py_XDECREF(calls);
    return none_if(ok);
}

/* ---- Checks ---- */

static bool reduces(int collective)
{
    return collective == TUTTI_ALL_REDUCE || collective == TUTTI_REDUCE_SCATTER || collective == TUTTI_REDUCE;
}

static int convert_stream(PyObject *number, void *stream)
{
    *(void **)stream = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

/* Ellipsis stands for an array that this rank has no use for. By default, out's framework decides the stream.
 * Frameworks run Python code here, during which another thread may close the pair: so look at that afterwards. */
static bool borrow_arrays(struct call *call, PyObject *x, PyObject *out, PyObject *stream)
{
    call->name = tutti_collective_name(call->collective);
    if (x == Py_Ellipsis && out == Py_Ellipsis)
        return refuse("%s: no array is given", call->name);
    const char *name = x == out || call->collective == TUTTI_RECV ? "x" : "out";
    if (out != Py_Ellipsis && !array_borrow(out, call->name, name, &stream, &call->out))
        return false;
    if (x == out) {
        call->x = call->out;
        Py_XINCREF(call->x.loan);
        Py_XINCREF(call->x.description);
    } else if (x != Py_Ellipsis && !array_borrow(x, call->name, "x", &stream, &call->x)) {
        return false;
    }
    return (call->x.name ? call->x.gpu : call->out.gpu) < 0 || convert_stream(stream, &call->stream);
}

static PyObject *return_arrays(struct call *call, bool ok)
{
    if (!ok && group_is_open())
        group_note_exception();
    Py_XDECREF(call->x.loan);
    Py_XDECREF(call->out.loan);
    Py_XDECREF(call->x.description);
    Py_XDECREF(call->out.description);
    return none_if(ok);
}

static bool choose_side(struct call *call, const struct array *array)
{
    if (array->gpu >= 0 && call->pair.gpu < 0)
        return refuse("%s: %s is on GPU %d, but the communicator has no GPU", call->name, array->name, array->gpu);
    if (array->gpu >= 0 && array->gpu != call->pair.gpu)
        return refuse("%s: %s is on GPU %d, but the communicator is on GPU %d", call->name, array->name, array->gpu,
                      call->pair.gpu);
    call->comm = call->pair.comms[array->gpu < 0 ? HOST : GPU];
    return true;
}

static bool check_arrays(struct call *call)
{
    const struct array *x = &call->x, *out = &call->out, *either = x->name ? x : out;
    char one[32], other[32];
    if (out->read_only)
        return refuse("%s: %s is read-only, and the call writes to it", call->name, out->name);
    if (x->name && out->name && !array_types_agree(x, out))
        return refuse("%s: x has the type %s, but out has %s", call->name, array_type_name(x, one),
                      array_type_name(out, other));
    if (x->name && out->name && x->gpu != out->gpu)
        return refuse("%s: x and out are on different devices", call->name);
    if (reduces(call->collective) && !array_is_reducible(either))
        return refuse("%s: Tutti cannot reduce the type %s", call->name, array_type_name(either, one));
    call->type = either->type;
    call->scale = either->scale;
    return choose_side(call, either);
}

/* `whole` holds `slices` times as much as `part`. The library refuses a missing one that it needs. */
static bool check_sizes(struct call *call, const struct array *part, const struct array *whole, size_t slices)
{
    call->count = (part->name ? part->count : whole->count / slices) * call->scale;
    if (!part->name || !whole->name || whole->count == slices * part->count)
        return true;
    if (slices == 1)
        return refuse("%s: the size of %s is %zu, but it must be that of %s, %zu", call->name, whole->name,
                      whole->count, part->name, part->count);
    return refuse("%s: the size of %s is %zu, but it must be %zu: that of %s, %zu, for each of %zu ranks", call->name,
                  whole->name, whole->count, slices * part->count, part->name, part->count, slices);
}

static bool find_count(struct call *call)
{
    const size_t ranks = (size_t)tutti_comm_size(call->comm);
    if (call->collective == TUTTI_ALL_GATHER || call->collective == TUTTI_GATHER)
        return check_sizes(call, &call->x, &call->out, ranks);
    if (call->collective == TUTTI_REDUCE_SCATTER || call->collective == TUTTI_SCATTER)
        return check_sizes(call, &call->out, &call->x, ranks);
    if (!check_sizes(call, &call->x, &call->out, 1))
        return false;
    if (call->collective != TUTTI_ALL_TO_ALL)
        return true;
    call->count /= ranks;
    return call->x.count % ranks == 0 ||
           refuse("%s: the size of x is %zu, which is no multiple of the %zu ranks", call->name, call->x.count, ranks);
}

bool find_op(PyObject *name, tutti_op *op)
{
    for (*op = 0; PyUnicode_Check(name) && tutti_op_name(*op); ++*op)
        if (PyUnicode_CompareWithASCIIString(name, tutti_op_name(*op)) == 0)
            return true;
    return refuse("op is %R; it must be 'sum', 'prod', 'max', 'min' or 'avg'", name);
}

/* Reads a tuple that holds a number of the array's elements for each rank. */
static bool read_shares(const struct call *call, const struct array *array, const char *what, PyObject *tuple,
                        size_t ranks, size_t *numbers)
{
    if ((size_t)PyTuple_Size(tuple) != ranks)
        return refuse("%s: %s has %zd %s, but there are %zu ranks", call->name, array->name, PyTuple_Size(tuple), what,
                      ranks);
    for (size_t rank = 0; rank < ranks; rank++) {
        Py_ssize_t number = PyNumber_AsSsize_t(PyTuple_GetItem(tuple, (Py_ssize_t)rank), NULL);
        if (number == -1 && PyErr_Occurred())
            return false;
        if (number < 0 || (size_t)number > array->count)
            return refuse("%s: the size of %s is %zu, which does not hold the %s %R", call->name, array->name,
                          array->count, what, tuple);
        numbers[rank] = (size_t)number;
    }
    return true;
}

static bool fill_array(const struct call *call, const struct array *array, size_t ranks, const size_t *counts,
                       size_t *offsets)
{
    size_t used = 0;
    for (size_t rank = 0; rank < ranks; used += counts[rank++])
        offsets[rank] = used;
    return used == array->count ||
           refuse("%s: the size of %s is %zu, but its counts add up to %zu; without offsets, the two must be equal",
                  call->name, array->name, array->count, used);
}

/* Slices that are only read may overlap. */
static bool check_slices(const struct call *call, const struct array *array, size_t ranks, const size_t *counts,
                         const size_t *offsets)
{
    size_t reached = 0;
    for (size_t rank = 0; rank < ranks; rank++) {
        const size_t start = offsets[rank], end = start + counts[rank];
        if (end > array->count)
            return refuse("%s: the size of %s is %zu, but the slice of rank %zu ends at %zu", call->name, array->name,
                          array->count, rank, end);
        for (size_t other = 0; array == &call->out && counts[rank] && start < reached && other < rank; other++)
            if (counts[other] && offsets[other] < end && start < offsets[other] + counts[other])
                return refuse("%s: the slices of ranks %zu and %zu overlap in %s", call->name, other, rank,
                              array->name);
        reached = end > reached ? end : reached;
    }
    return true;
}

/* Fills in the counts of the array's slices, and then their offsets, for which the program may give None. */
static bool lay_out(const struct call *call, const struct array *array, PyObject *counts, PyObject *offsets,
                    size_t ranks, size_t *shares)
{
    if (!read_shares(call, array, "counts", counts, ranks, shares))
        return false;
    const bool ok = offsets == Py_None ? fill_array(call, array, ranks, shares, shares + ranks)
                                       : read_shares(call, array, "offsets", offsets, ranks, shares + ranks) &&
                                             check_slices(call, array, ranks, shares, shares + ranks);
    for (size_t i = 0; i < 2 * ranks; i++)
        shares[i] *= call->scale;
    return ok;
}

/* ---- Calls ---- */

static tutti_status dispatch(const struct call *c)
{
    const void *x = c->x.data;
    void *out = c->out.data;
    const size_t ranks = c->shares ? (size_t)tutti_comm_size(c->comm) : 0;
    switch (c->collective) {
    case TUTTI_ALL_REDUCE:
        return tutti_all_reduce(c->comm, x, out, c->count, c->type, c->op, c->stream);
    case TUTTI_ALL_GATHER:
        return tutti_all_gather(c->comm, x, out, c->count, c->type, c->stream);
    case TUTTI_REDUCE_SCATTER:
        return tutti_reduce_scatter(c->comm, x, out, c->count, c->type, c->op, c->stream);
    case TUTTI_BROADCAST:
        return tutti_broadcast(c->comm, x, out, c->count, c->type, c->root, c->stream);
    case TUTTI_REDUCE:
        return tutti_reduce(c->comm, x, out, c->count, c->type, c->op, c->root, c->stream);
    case TUTTI_GATHER:
        return tutti_gather(c->comm, x, out, c->count, c->type, c->root, c->stream);
    case TUTTI_SCATTER:
        return tutti_scatter(c->comm, x, out, c->count, c->type, c->root, c->stream);
    case TUTTI_ALL_TO_ALL:
        return tutti_all_to_all(c->comm, x, out, c->count, c->type, c->stream);
    case TUTTI_ALL_TO_ALL_V:
        return tutti_all_to_all_v(c->comm, x, c->shares, c->shares + ranks, out, c->shares + 2 * ranks,
                                  c->shares + 3 * ranks, c->type, c->stream);
    case TUTTI_SEND:
        return tutti_send(c->comm, x, c->count, c->type, c->root, c->stream);
    case TUTTI_RECV:
        return tutti_recv(c->comm, out, c->count, c->type, c->root, c->stream);
    default:
        return tutti_barrier(c->comm, c->stream);
    }
}

static bool submit(const struct call *call)
{
    if (group_is_open())
        return note(call) && check(pair_note(&call->pair, dispatch(call)));
    struct wait wait;
    return wait_begin(&wait, &call->pair, 1) && wait_end(&wait, dispatch(call));
}

static PyObject *run(PyObject *module, PyObject *arguments)
{
    struct call call = {0};
    PyObject *x, *out, *op, *stream;
    const bool ok = PyArg_ParseTuple(arguments, "OiOOOiO", &call.pair_capsule, &call.collective, &x, &out, &op,
                                     &call.root, &stream) &&
                    borrow_arrays(&call, x, out, stream) && pair_convert(call.pair_capsule, &call.pair) &&
                    find_op(op, &call.op) && check_arrays(&call) && find_count(&call) && submit(&call);
    return return_arrays(&call, ok);
}

static PyObject *run_uneven(PyObject *module, PyObject *arguments)
{
    struct call call = {.collective = TUTTI_ALL_TO_ALL_V};
    PyObject *x, *sent, *sent_at, *out, *received, *received_at, *stream;
    if (!PyArg_ParseTuple(arguments, "OOO!OOO!OO", &call.pair_capsule, &x, &PyTuple_Type, &sent, &sent_at, &out,
                          &PyTuple_Type, &received, &received_at, &stream) ||
        !borrow_arrays(&call, x, out, stream) || !pair_convert(call.pair_capsule, &call.pair) || !check_arrays(&call))
        return return_arrays(&call, false);
    const size_t ranks = (size_t)tutti_comm_size(call.comm);
    size_t *shares = calloc(4 * ranks, sizeof *shares);
    call.shares = shares;
    if (!shares)
        PyErr_NoMemory();
    bool ok = shares && lay_out(&call, &call.x, sent, sent_at, ranks, shares) &&
              lay_out(&call, &call.out, received, received_at, ranks, shares + 2 * ranks) && submit(&call);
    free(shares);
    return return_arrays(&call, ok);
}

static PyObject *run_barrier(PyObject *module, PyObject *arguments)
{
    struct call call = {.collective = TUTTI_BARRIER};
    int on_gpu;
    if (!PyArg_ParseTuple(arguments, "OpO&", &call.pair_capsule, &on_gpu, convert_stream, &call.stream) ||
        !pair_convert(call.pair_capsule, &call.pair))
        return NULL;
    call.comm = call.pair.comms[on_gpu && call.pair.gpu >= 0 ? GPU : HOST];
    return none_if(submit(&call));
}

PyMethodDef call_functions[] = {
    {"run", run, METH_VARARGS, NULL},
    {"run_uneven", run_uneven, METH_VARARGS, NULL},
    {"run_barrier", run_barrier, METH_VARARGS, NULL},
    {"group_start", group_start, METH_NOARGS, NULL},
    {"group_fail", group_fail, METH_O, NULL},
    {"group_end", group_end, METH_O, NULL},
    {0},
};
