/* Memory that peers can map: allocating it, registering it, and the pool.
 *
 * The pool is memory that is registered with every communicator that has joined it, whichever of the two came first.
 * PyTorch's allocator calls it on any thread, and without the GIL. */
#include "native.h"

#include "base/global_lock.h"

/* ---- The pool ---- */

struct segment {
    struct segment *next;
    void *memory;
    size_t bytes;
    int gpu; /* or -1 */
};

struct registration {
    struct registration *next;
    void *memory;
    tutti_region *region;
};

struct member {
    struct member *next;
    tutti_comm *comm;
    int gpu;
    struct registration *registrations;
};

static struct segment *segments;
static struct member *members;

static void forget_in_child(void)
{
    segments = NULL;
    members = NULL;
}

static struct global_lock lock = GLOBAL_LOCK_RESET_ON_FORK(forget_in_child);

/* With the lock held. If it fails, calls on the segment are staged. */
static void share(struct member *member, const struct segment *segment)
{
    tutti_region *region;
    struct registration *added = member->gpu == segment->gpu ? malloc(sizeof *added) : NULL;
    if (added && tutti_register(member->comm, segment->memory, segment->bytes, &region) == TUTTI_OK) {
        *added = (struct registration){member->registrations, segment->memory, region};
        member->registrations = added;
    } else {
        free(added);
    }
}

/* With the lock held. */
static void withdraw(struct member *member, const void *memory)
{
    struct registration **link = &member->registrations;
    while (*link && (*link)->memory != memory)
        link = &(*link)->next;
    struct registration *found = *link;
    if (found) {
        *link = found->next;
        tutti_deregister(member->comm, found->region);
        free(found);
    }
}

static tutti_status allocate_on(int gpu, size_t bytes, void **memory)
{
    tutti_backend backend = TUTTI_BACKEND_CPU;
    const tutti_status status = gpu < 0 ? TUTTI_OK : find_gpu_backend(&backend);
    return status == TUTTI_OK ? tutti_alloc(backend, gpu < 0 ? TUTTI_CURRENT_DEVICE : gpu, bytes, memory) : status;
}

static tutti_status allocate_in_pool(int gpu, size_t bytes, void **memory)
{
    struct segment *segment = malloc(sizeof *segment);
    const tutti_status status =
        segment ? allocate_on(gpu, bytes, memory) : tutti_report(TUTTI_ERROR_SYSTEM, "cannot allocate a segment");
    if (!segment || status != TUTTI_OK) {
        free(segment);
        return status;
    }
    global_lock_take(&lock);
    *segment = (struct segment){segments, *memory, bytes, gpu};
    segments = segment;
    for (struct member *member = members; member; member = member->next)
        share(member, segment);
    global_lock_drop(&lock);
    return TUTTI_OK;
}

/* Takes memory from outside the pool too. */
static void release(void *memory)
{
    global_lock_take(&lock);
    for (struct member *member = members; member; member = member->next)
        withdraw(member, memory);
    struct segment **link = &segments;
    while (*link && (*link)->memory != memory)
        link = &(*link)->next;
    struct segment *segment = *link;
    if (segment)
        *link = segment->next;
    global_lock_drop(&lock);
    free(segment);
    tutti_free(memory);
}

/* The two functions of a CUDAPluggableAllocator. */
TUTTI_API void *tutti_pool_allocate(size_t bytes, int gpu, void *stream);
TUTTI_API void tutti_pool_free(void *memory, size_t bytes, int gpu, void *stream);

void *tutti_pool_allocate(size_t bytes, int gpu, void *stream)
{
    void *memory = NULL;
    return allocate_in_pool(gpu, bytes, &memory) == TUTTI_OK ? memory : NULL;
}

void tutti_pool_free(void *memory, size_t bytes, int gpu, void *stream)
{
    release(memory);
}

/* A pair joins with its GPU, if it has one. */
static PyObject *join_pool(PyObject *module, PyObject *capsule)
{
    struct pair pair;
    if (!pair_convert(capsule, &pair))
        return NULL;
    struct member *member = malloc(sizeof *member);
    if (!member)
        return PyErr_NoMemory();
    global_lock_take(&lock);
    *member = (struct member){members, pair.comms[pair.gpu < 0 ? HOST : GPU], pair.gpu, NULL};
    members = member;
    for (const struct segment *segment = segments; segment; segment = segment->next)
        share(member, segment);
    global_lock_drop(&lock);
    return none_if(true);
}

void pool_leave(const tutti_comm *comm)
{
    global_lock_take(&lock);
    struct member **link = &members;
    while (*link && (*link)->comm != comm)
        link = &(*link)->next;
    struct member *member = *link;
    if (member)
        *link = member->next;
    global_lock_drop(&lock);
    while (member && member->registrations) {
        struct registration *first = member->registrations;
        member->registrations = first->next;
        free(first);
    }
    free(member);
}

/* ---- Allocations, which are freed with their capsules ---- */

static const char ALLOCATION[] = "tutti.allocation";

/* Freeing may wait for a kernel, and that for a rank on another thread. */
static void free_allocation(PyObject *capsule)
{
    void *memory = PyCapsule_GetPointer(capsule, ALLOCATION);
    PyThreadState *thread = PyEval_SaveThread();
    release(memory);
    PyEval_RestoreThread(thread);
}

static PyObject *allocate(PyObject *module, PyObject *arguments)
{
    Py_ssize_t bytes;
    int gpu, in_pool;
    void *memory = NULL;
    struct wait wait;
    if (!PyArg_ParseTuple(arguments, "nip", &bytes, &gpu, &in_pool) ||
        !(bytes >= 0 || refuse("allocate: nbytes is %zd", bytes)) || !wait_begin(&wait, NULL, 0) ||
        !wait_end(&wait, (in_pool ? allocate_in_pool : allocate_on)(gpu, bytes ? (size_t)bytes : 1, &memory)))
        return NULL;
    PyObject *capsule = PyCapsule_New(memory, ALLOCATION, free_allocation);
    if (!capsule)
        release(memory);
    return Py_BuildValue("NN", capsule, PyLong_FromVoidPtr(memory));
}

/* ---- Registering ---- */

/* Gives the region's address, whether it is on the GPU, and the loan that must outlive it. */
static PyObject *register_array(PyObject *module, PyObject *arguments)
{
    PyObject *capsule, *object, *stream = Py_None, *result = NULL;
    struct array array = {0};
    struct pair pair;
    struct wait wait;
    tutti_comm *comm;
    tutti_region *region;
    if (PyArg_ParseTuple(arguments, "OO", &capsule, &object) &&
        array_borrow(object, "register", "x", &stream, &array) && pair_convert(capsule, &pair) &&
        pair_choose_side(&pair, "register", &array, &comm) && wait_begin(&wait, &pair, 1) &&
        wait_end(&wait,
                 tutti_register(comm, array.data, array.count * array.scale * tutti_type_size(array.type), &region)))
        result = Py_BuildValue("NNO", PyLong_FromVoidPtr(region), PyBool_FromLong(array.gpu >= 0), array.loan);
    Py_XDECREF(array.loan);
    Py_XDECREF(array.description);
    return result;
}

static PyObject *deregister(PyObject *module, PyObject *arguments)
{
    struct pair pair;
    void *region;
    int on_gpu;
    return none_if(PyArg_ParseTuple(arguments, "O&O&p", pair_convert, &pair, address_convert, &region, &on_gpu) &&
                   check(tutti_deregister(pair.comms[on_gpu ? GPU : HOST], region)));
}

PyMethodDef memory_functions[] = {
    {"join_pool", join_pool, METH_O, NULL},
    {"allocate", allocate, METH_VARARGS, NULL},
    {"register", register_array, METH_VARARGS, NULL},
    {"deregister", deregister, METH_VARARGS, NULL},
    {0},
};
