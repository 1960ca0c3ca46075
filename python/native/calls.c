/* Collectives, messages and groups: arrays are checked against each other, and become the library's arguments. */
#include "native.h"

struct call {
    struct pair pair;
    PyObject *pair_capsule;
    int collective, root;
    tutti_op op;
    void *stream;
    const tutti_plan *plan; /* or NULL */
    const size_t *shares;   /* of an all_to_all_v: the counts and offsets of x, then those of out */

    const char *name;
    struct array x, out; /* one that is not given has no name */
    struct array factor; /* of a scaled sum */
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
    PyObject *kept =
        PyTuple_Pack(4, call->pair_capsule, call->x.loan ? call->x.loan : Py_None,
                     call->out.loan ? call->out.loan : Py_None, call->factor.loan ? call->factor.loan : Py_None);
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
    const struct array *either = call->x.name ? &call->x : &call->out;
    return (either->gpu < 0 && (!either->is_span || stream == Py_None)) || address_convert(stream, &call->stream);
}

/* `op` is a name, or a ScaledSum, which is a tuple of one array. */
static bool read_op(struct call *call, PyObject *op, PyObject *stream)
{
    if (!PyTuple_Check(op) || PyTuple_Size(op) != 1)
        return find_name("op", op, tutti_op_name, &call->op);
    const struct array *factor = &call->factor, *either = call->x.name ? &call->x : &call->out;
    char one[32], other[32];
    if (!array_borrow(PyTuple_GetItem(op, 0), call->name, "scale", &stream, &call->factor))
        return false;
    if (factor->count != 1 || !array_types_agree(factor, either))
        return refuse("%s: scale must be one element of %s, not %zu of %s", call->name, array_type_name(either, one),
                      factor->count, array_type_name(factor, other));
    return factor->gpu < 0 || factor->gpu == either->gpu ||
           refuse("%s: scale is on GPU %d, but %s is not", call->name, factor->gpu, either->name);
}

static PyObject *return_arrays(struct call *call, bool ok)
{
    if (!ok && group_is_open())
        group_note_exception();
    Py_XDECREF(call->x.loan);
    Py_XDECREF(call->out.loan);
    Py_XDECREF(call->x.description);
    Py_XDECREF(call->out.description);
    Py_XDECREF(call->factor.loan);
    Py_XDECREF(call->factor.description);
    return none_if(ok);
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
    return pair_choose_side(&call->pair, call->name, either, &call->comm);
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
    if (c->plan)
        return tutti_plan_run(c->comm, c->plan, x, out, c->count, c->type, c->op, c->root, c->stream);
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

/* A scaled sum's operator lasts for the one call. */
static tutti_status dispatch_scaled(struct call *call)
{
    if (!call->factor.name)
        return dispatch(call);
    const tutti_scale_source source = call->factor.gpu < 0 ? TUTTI_SCALE_NOW : TUTTI_SCALE_ON_DEVICE;
    tutti_status status = tutti_op_create_scaled_sum(call->comm, call->factor.data, call->type, source, &call->op);
    if (status != TUTTI_OK)
        return status;
    status = dispatch(call);
    tutti_op_destroy(call->comm, call->op);
    return status;
}

static bool submit(struct call *call)
{
    if (group_is_open())
        return note(call) && check(pair_note(&call->pair, dispatch_scaled(call)));
    struct wait wait;
    return wait_begin(&wait, &call->pair, 1) && wait_end(&wait, dispatch_scaled(call));
}

static PyObject *run(PyObject *module, PyObject *arguments)
{
    struct call call = {0};
    PyObject *x, *out, *op, *stream;
    const bool ok = PyArg_ParseTuple(arguments, "OiOOOiO|O&", &call.pair_capsule, &call.collective, &x, &out, &op,
                                     &call.root, &stream, plan_convert, &call.plan) &&
                    borrow_arrays(&call, x, out, stream) && read_op(&call, op, stream) &&
                    pair_convert(call.pair_capsule, &call.pair) && check_arrays(&call) && find_count(&call) &&
                    submit(&call);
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
    if (!PyArg_ParseTuple(arguments, "OpO&", &call.pair_capsule, &on_gpu, address_convert, &call.stream) ||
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
