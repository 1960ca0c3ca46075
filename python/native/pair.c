/* Making, waiting for and ending communicators. */
#include "native.h"

static const char CAPSULE[] = "tutti.pair";

int pair_convert(PyObject *capsule, void *pair)
{
    const struct pair *own = PyCapsule_GetPointer(capsule, CAPSULE);
    if (own && !own->comms[HOST]) {
        raise_status(TUTTI_ERROR_USAGE, "the communicator is closed");
        return false;
    }
    if (own)
        *(struct pair *)pair = *own;
    return own != NULL;
}

tutti_status pair_note(const struct pair *pair, tutti_status status)
{
    if (status != TUTTI_OK && status != TUTTI_ERROR_ARGUMENT && pair->original)
        pair->original->failure_known = true;
    return status;
}

bool pair_choose_side(const struct pair *pair, const char *call, const struct array *array, tutti_comm **comm)
{
    if (array->gpu >= 0 && pair->gpu < 0)
        return refuse("%s: %s is on GPU %d, but the communicator has no GPU", call, array->name, array->gpu);
    if (array->gpu >= 0 && array->gpu != pair->gpu)
        return refuse("%s: %s is on GPU %d, but the communicator is on GPU %d", call, array->name, array->gpu,
                      pair->gpu);
    *comm = pair->comms[array->gpu < 0 ? HOST : GPU];
    return true;
}

static void end_sides(const struct pair *pair, tutti_status (*end)(tutti_comm *))
{
    PyThreadState *thread = PyEval_SaveThread();
    pool_leave(pair->comms[pair->comms[GPU] ? GPU : HOST]);
    end(pair->comms[GPU]);
    end(pair->comms[HOST]);
    PyEval_RestoreThread(thread);
}

/* ---- Making ---- */

static void free_pair(PyObject *capsule)
{
    free(PyCapsule_GetPointer(capsule, CAPSULE));
}

/* Both sides are made in a group, which gives out their handles before the wait, so that Ctrl-C can revoke them. */
static bool begin_job(void)
{
    if (!group_is_open())
        return check(tutti_group_start());
    raise_status(TUTTI_ERROR_USAGE, "a communicator cannot be made inside a group");
    return false;
}

/* NCCL_COMM_BLOCKING=0 leaves the init to a thread. */
static tutti_status settle(const struct pair *pair, tutti_status status)
{
    if (status != TUTTI_IN_PROGRESS)
        return status;
    status = TUTTI_OK;
    for (int side = 0; side < SIDES && status == TUTTI_OK; side++)
        while (pair->comms[side] && (status = tutti_comm_status(pair->comms[side])) == TUTTI_IN_PROGRESS)
            usleep(200);
    return status;
}

static PyObject *wrap(struct pair made)
{
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    if (made.comms[GPU] && !check(tutti_comm_query(made.comms[GPU], &info)))
        return NULL;
    made.gpu = made.comms[GPU] ? info.device : -1;
    struct pair *pair = malloc(sizeof *pair);
    if (!pair)
        return PyErr_NoMemory();
    *pair = made;
    pair->original = pair;
    pair->process = getpid();
    PyObject *capsule = PyCapsule_New(pair, CAPSULE, free_pair);
    if (!capsule)
        free(pair);
    return capsule;
}

/* A call that was refused fails the group's end. */
static PyObject *end_job(struct pair made)
{
    struct wait wait;
    PyObject *result = NULL;
    if (!wait_begin(&wait, &made, 1))
        group_abandon();
    else if (wait_end(&wait, settle(&made, tutti_group_end())))
        result = wrap(made);
    if (!result)
        end_sides(&made, tutti_comm_abort);
    return result;
}

/* Those that the default back end would use. */
static PyObject *count_gpus(PyObject *module, PyObject *unused)
{
    tutti_backend backend;
    int count = 0;
    if (!check(tutti_default_backend(&backend)) ||
        (backend != TUTTI_BACKEND_CPU && !check(tutti_device_count(backend, &count))))
        return NULL;
    return PyLong_FromLong(count);
}

static PyObject *create_id(PyObject *module, PyObject *unused)
{
    tutti_id ids[SIDES];
    if (!check(tutti_id_create(&ids[HOST])) || !check(tutti_id_create(&ids[GPU])))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)ids, sizeof ids);
}

/* PyTorch and CuPy call AMD's GPUs "cuda" too. */
tutti_status find_gpu_backend(tutti_backend *backend)
{
    int nvidia = 0, amd = 0;
    tutti_status status = tutti_device_count(TUTTI_BACKEND_CUDA, &nvidia);
    if (status == TUTTI_OK && !nvidia)
        status = tutti_device_count(TUTTI_BACKEND_HIP, &amd);
    *backend = amd ? TUTTI_BACKEND_HIP : TUTTI_BACKEND_CUDA;
    return status;
}

static bool resolve(tutti_backend *backend)
{
    if (*backend == TUTTI_BACKEND_CUDA)
        return check(find_gpu_backend(backend));
    return *backend != TUTTI_BACKEND_DEFAULT || check(tutti_default_backend(backend));
}

/* Each side needs one of the library's. */
static bool check_id(size_t bytes, tutti_backend backend)
{
    if (bytes == sizeof(tutti_id))
        return backend == TUTTI_BACKEND_CPU ||
               refuse("id has %zu bytes, which is enough only for device='cpu'; with a GPU, take that of create_id()",
                      bytes);
    return bytes == SIDES * sizeof(tutti_id) ||
           refuse("id has %zu bytes, but create_id() gives %zu, and C's tutti_id has %zu", bytes,
                  SIDES * sizeof(tutti_id), sizeof(tutti_id));
}

static PyObject *create(PyObject *module, PyObject *arguments)
{
    const char *ids;
    Py_ssize_t id_bytes;
    int rank, size, backend, device;
    tutti_options options = TUTTI_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "z#iiiidz", &ids, &id_bytes, &rank, &size, &backend, &device, &options.timeout,
                          &options.name))
        return NULL;
    tutti_backend chosen = (tutti_backend)backend;
    if (!resolve(&chosen) || (ids && !check_id((size_t)id_bytes, chosen)) || !begin_job())
        return NULL;
    struct pair made = {0};
    for (int side = 0; side < (chosen == TUTTI_BACKEND_CPU ? 1 : SIDES); side++) {
        options.backend = side == HOST ? TUTTI_BACKEND_CPU : chosen;
        options.device = side == HOST ? TUTTI_CURRENT_DEVICE : device;
        if (ids)
            tutti_comm_create((const tutti_id *)ids + side, rank, size, &options, &made.comms[side]);
        else
            tutti_comm_create_from_env(&options, &made.comms[side]);
    }
    return end_job(made);
}

static PyObject *split(PyObject *module, PyObject *arguments)
{
    struct pair parent, made = {0};
    int color, key;
    if (!PyArg_ParseTuple(arguments, "O&ii", pair_convert, &parent, &color, &key) || !begin_job())
        return NULL;
    for (int side = 0; side < SIDES && parent.comms[side]; side++)
        tutti_comm_split(parent.comms[side], color, key, NULL, &made.comms[side]);
    return end_job(made);
}

/* Only an abort of the parent ends this wait, since there is no child to revoke. */
static PyObject *split_into_none(PyObject *module, PyObject *capsule)
{
    struct pair parent;
    struct wait wait;
    tutti_comm *none;
    if (!pair_convert(capsule, &parent) || !begin_job())
        return NULL;
    for (int side = 0; side < SIDES && parent.comms[side]; side++)
        tutti_comm_split(parent.comms[side], TUTTI_NO_COLOR, 0, NULL, &none);
    if (!wait_begin_aborting(&wait, &parent)) {
        group_abandon();
        return NULL;
    }
    tutti_status status = tutti_group_end();
    if (status == TUTTI_IN_PROGRESS) {
        /* The parent's status tells when the split is over, but a parent that has failed can still be split. */
        for (int side = 0; side < SIDES && parent.comms[side]; side++)
            while (tutti_comm_status(parent.comms[side]) == TUTTI_IN_PROGRESS)
                usleep(200);
        status = TUTTI_OK;
    }
    const bool ok = wait_end(&wait, status);
    if (wait.stopped)
        *parent.original = (struct pair){0};
    return none_if(ok);
}

static PyObject *shrink(PyObject *module, PyObject *arguments)
{
    struct pair parent, made = {0};
    const char *excluded;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "O&y#", pair_convert, &parent, &excluded, &bytes) || !begin_job())
        return NULL;
    for (int side = 0; side < SIDES && parent.comms[side]; side++)
        tutti_comm_shrink(parent.comms[side], (const int *)excluded, (int)(bytes / sizeof(int)), NULL,
                          &made.comms[side]);
    return end_job(made);
}

/* As create_id() has them. A side that the communicator lacks has zeros. */
static PyObject *grow_id(PyObject *module, PyObject *capsule)
{
    struct pair pair;
    tutti_id ids[SIDES] = {{{0}}};
    bool ok = pair_convert(capsule, &pair);
    for (int side = 0; ok && side < SIDES && pair.comms[side]; side++)
        ok = check(tutti_comm_grow_id(pair.comms[side], &ids[side]));
    return ok ? PyBytes_FromStringAndSize((const char *)ids, sizeof ids) : NULL;
}

static PyObject *grow(PyObject *module, PyObject *arguments)
{
    struct pair parent, made = {0};
    int size;
    if (!PyArg_ParseTuple(arguments, "O&i", pair_convert, &parent, &size) || !begin_job())
        return NULL;
    for (int side = 0; side < SIDES && parent.comms[side]; side++)
        tutti_comm_grow(parent.comms[side], NULL, size, NULL, &made.comms[side]);
    return end_job(made);
}

/* ---- Using ---- */

static PyObject *describe(PyObject *module, PyObject *capsule)
{
    struct pair pair;
    if (!pair_convert(capsule, &pair))
        return NULL;
    return Py_BuildValue("iii", tutti_comm_rank(pair.comms[HOST]), tutti_comm_size(pair.comms[HOST]), pair.gpu);
}

static tutti_status on_both_sides(const struct pair *pair, tutti_status (*call)(tutti_comm *))
{
    tutti_status status = pair->comms[GPU] ? call(pair->comms[GPU]) : TUTTI_OK;
    return status == TUTTI_OK ? call(pair->comms[HOST]) : status;
}

static PyObject *synchronize(PyObject *module, PyObject *capsule)
{
    struct pair pair;
    struct wait wait;
    return none_if(pair_convert(capsule, &pair) && wait_begin(&wait, &pair, 1) &&
                   wait_end(&wait, on_both_sides(&pair, tutti_comm_synchronize)));
}

/* Only the side that the program's memory is on: a GPU's, if there is one. */
static PyObject *set_suspended(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    struct wait wait;
    int suspends;
    if (!PyArg_ParseTuple(arguments, "O&p", pair_convert, &pair, &suspends))
        return NULL;
    tutti_comm *comm = pair.comms[pair.comms[GPU] ? GPU : HOST];
    return none_if(wait_begin(&wait, &pair, 1) &&
                   wait_end(&wait, suspends ? tutti_comm_suspend(comm) : tutti_comm_resume(comm)));
}

static PyObject *count_memory(PyObject *module, PyObject *capsule)
{
    struct pair pair;
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    if (!pair_convert(capsule, &pair) || !check(tutti_comm_query(pair.comms[pair.comms[GPU] ? GPU : HOST], &info)))
        return NULL;
    return PyLong_FromUnsignedLongLong(info.memory);
}

static PyObject *get_mark(PyObject *module, PyObject *capsule)
{
    struct pair pair;
    uint64_t mark;
    if (!pair_convert(capsule, &pair) || !check(tutti_comm_mark(pair.comms[HOST], &mark)))
        return NULL;
    return PyLong_FromUnsignedLongLong(mark);
}

static PyObject *await_mark(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    struct wait wait;
    unsigned long long mark;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "O&Kd", pair_convert, &pair, &mark, &seconds) || !wait_begin(&wait, &pair, 1))
        return NULL;
    const tutti_status status = tutti_comm_await(pair.comms[HOST], mark, seconds);
    return wait_end(&wait, status == TUTTI_IN_PROGRESS ? TUTTI_OK : status) ? PyBool_FromLong(status == TUTTI_OK)
                                                                            : NULL;
}

static PyObject *revoke_pair(PyObject *module, PyObject *capsule)
{
    struct pair pair;
    if (!pair_convert(capsule, &pair))
        return NULL;
    pair_note(&pair, TUTTI_ERROR_ABORTED);
    return none_if(check(on_both_sides(&pair, tutti_comm_revoke)));
}

static PyObject *list_lost(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    struct wait wait;
    int on_gpu, agrees, count = 0;
    if (!PyArg_ParseTuple(arguments, "O&pp", pair_convert, &pair, &on_gpu, &agrees))
        return NULL;
    int *ranks = calloc(tutti_comm_size(pair.comms[HOST]), sizeof *ranks);
    if (!ranks)
        return PyErr_NoMemory();
    const bool ok = wait_begin(&wait, &pair, 1) && wait_end(&wait, (agrees ? tutti_comm_agree_lost : tutti_comm_lost)(
                                                                       pair.comms[on_gpu ? GPU : HOST], ranks, &count));
    PyObject *list = ok ? PyBytes_FromStringAndSize((const char *)ranks, count * (Py_ssize_t)sizeof *ranks) : NULL;
    free(ranks);
    return list;
}

static void refuse_algorithm(const char *name)
{
    char names[1024] = "";
    for (int i = 0; tutti_algorithm_name(i); i++)
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", i ? ", " : "", tutti_algorithm_name(i));
    raise_status(TUTTI_ERROR_ARGUMENT, "set_algorithm: there is no algorithm named '%s'; the built-in ones are %s",
                 name, names);
}

static PyObject *set_algorithm(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    const char *name;
    bool ok = PyArg_ParseTuple(arguments, "O&s", pair_convert, &pair, &name);
    for (int side = 0; ok && side < SIDES && pair.comms[side]; side++) {
        const tutti_status status = tutti_comm_set_algorithm(pair.comms[side], name);
        if (status == TUTTI_ERROR_ARGUMENT)
            refuse_algorithm(name);
        ok = status != TUTTI_ERROR_ARGUMENT && check(status);
    }
    return none_if(ok);
}

static PyObject *set_call_options(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    int may_fall_back;
    tutti_call_options options = TUTTI_CALL_OPTIONS_INIT;
    bool ok = PyArg_ParseTuple(arguments, "O&ziip", pair_convert, &pair, &options.algorithms, &options.min_blocks,
                               &options.max_blocks, &may_fall_back);
    options.flags = ok && may_fall_back ? TUTTI_MAY_FALL_BACK : 0;
    const bool any = options.algorithms || options.min_blocks || options.max_blocks;
    for (int side = 0; ok && side < SIDES && pair.comms[side]; side++)
        ok = check(tutti_comm_set_call_options(pair.comms[side], any ? &options : NULL));
    return none_if(ok);
}

static PyObject *read_setting(PyObject *module, PyObject *arguments)
{
    const char *name;
    tutti_setting setting = TUTTI_SETTING_INIT;
    if (!PyArg_ParseTuple(arguments, "s", &name) || !check(tutti_setting_query(name, &setting)))
        return NULL;
    return PyUnicode_DecodeFSDefault(setting.text);
}

/* ---- Ending ---- */

/* Destroying waits for the GPU too, but then nothing can revoke the work, and nobody hears that it failed. */
static bool finish_work(const struct pair *pair)
{
    struct wait wait;
    if (!pair->comms[GPU] || pair->process != getpid())
        return true;
    if (!wait_begin(&wait, pair, 1))
        return false;
    tutti_status status = tutti_comm_synchronize(pair->comms[GPU]);
    return wait_end(&wait, pair->failure_known ? TUTTI_OK : status);
}

static PyObject *close_pair(PyObject *module, PyObject *arguments)
{
    PyObject *capsule;
    int gently;
    struct pair *own =
        PyArg_ParseTuple(arguments, "Op", &capsule, &gently) ? PyCapsule_GetPointer(capsule, CAPSULE) : NULL;
    if (!own)
        return NULL;
    /* Another thread may abort the pair during the wait. */
    struct pair pair = *own;
    bool ok = !gently || finish_work(&pair);
    pair = *own;
    *own = (struct pair){0};
    end_sides(&pair, gently && ok ? tutti_comm_destroy : tutti_comm_abort);
    return none_if(ok);
}

PyMethodDef pair_functions[] = {
    {"count_gpus", count_gpus, METH_NOARGS, NULL},
    {"create_id", create_id, METH_NOARGS, NULL},
    {"create", create, METH_VARARGS, NULL},
    {"split", split, METH_VARARGS, NULL},
    {"shrink", shrink, METH_VARARGS, NULL},
    {"grow_id", grow_id, METH_O, NULL},
    {"grow", grow, METH_VARARGS, NULL},
    {"describe", describe, METH_O, NULL},
    {"synchronize", synchronize, METH_O, NULL},
    {"set_suspended", set_suspended, METH_VARARGS, NULL},
    {"count_memory", count_memory, METH_O, NULL},
    {"get_mark", get_mark, METH_O, NULL},
    {"await_mark", await_mark, METH_VARARGS, NULL},
    {"revoke", revoke_pair, METH_O, NULL},
    {"list_lost", list_lost, METH_VARARGS, NULL},
    {"set_algorithm", set_algorithm, METH_VARARGS, NULL},
    {"set_call_options", set_call_options, METH_VARARGS, NULL},
    {"read_setting", read_setting, METH_VARARGS, NULL},
    {"split_into_none", split_into_none, METH_O, NULL},
    {"close", close_pair, METH_VARARGS, NULL},
    {0},
};
