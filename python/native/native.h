/* What the files of tutti._native share. The module keeps to Python's stable ABI. A function that returns false or NULL
 * has raised an exception. */
#ifndef TUTTI_PYTHON_NATIVE_H
#define TUTTI_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

#include <tutti.h>

/* ---- module.c ---- */

/* Raises the exception of that status. The format is PyUnicode_FromFormat's. */
void raise_status(tutti_status status, const char *format, ...);
#define refuse(...) (raise_status(TUTTI_ERROR_ARGUMENT, __VA_ARGS__), false)

/* Raises the library's last error, unless all is well. */
bool check(tutti_status status);

/* None, or NULL if not `ok`. */
PyObject *none_if(bool ok);

/* A converter for PyArg_ParseTuple, from an integer to a pointer. */
int address_convert(PyObject *number, void *address);

/* The number with that name, of those that `name_of` lists from 0 until it gives NULL. `what` is for messages. */
bool find_name(const char *what, PyObject *name, const char *(*name_of)(int), int *number);

/* ---- pair.c ---- */

/* A Python communicator is one of the library's for host arrays, and maybe one for a GPU's. It travels in a capsule. */
enum side { HOST, GPU, SIDES };

struct pair {
    tutti_comm *comms[SIDES]; /* NULL once closed */
    int gpu;                  /* its ordinal, or -1 */
    struct pair *original;    /* the capsule's, once there is one: calls work on copies */
    pid_t process;            /* that made it */
    bool failure_known;       /* to the program */
};

/* A converter for PyArg_ParseTuple, which copies the pair and refuses a closed one. */
int pair_convert(PyObject *capsule, void *pair);

/* Call it with each status that the program gets to see, so that closing does not raise a failure again. */
tutti_status pair_note(const struct pair *pair, tutti_status status);

/* The communicator for an array. */
struct array;
bool pair_choose_side(const struct pair *pair, const char *call, const struct array *array, tutti_comm **comm);

/* What "cuda" stands for. It needs no GIL. */
tutti_status find_gpu_backend(tutti_backend *backend);

extern PyMethodDef pair_functions[];

/* ---- memory.c ---- */

/* Before a communicator ends. It needs no GIL. */
void pool_leave(const tutti_comm *comm);

extern PyMethodDef memory_functions[];

/* ---- plans.c ---- */

int plan_convert(PyObject *capsule, void *plan);

extern PyMethodDef plan_functions[];

/* ---- calls.c ---- */

bool group_is_open(void);

/* Ends the library's group without running it. */
void group_abandon(void);

extern PyMethodDef call_functions[];

/* ---- symmetric.c ---- */

extern PyMethodDef symmetric_functions[];

/* ---- moe.c and uneven.c ---- */

extern PyMethodDef moe_functions[], uneven_functions[];

/* ---- window.c ---- */

extern PyMethodDef window_functions[];

/* ---- array.c ---- */

struct array {
    const char *name;
    PyObject *loan;        /* keeps the memory alive */
    PyObject *description; /* keeps `dtype` alive */
    char *data;
    size_t count;
    size_t scale; /* elements of `type` in each of the array's: a type that Tutti lacks travels as bytes */
    tutti_type type;
    uint8_t code, bits; /* DLPack's */
    const char *dtype;  /* NumPy's name for a type that has no code */
    int gpu;            /* or -1 */
    bool read_only;
    bool is_span; /* its lender sees to its life and to the order of streams, so it takes a stream on the host too */
};

bool array_set_up(void);

/* Fills in a zeroed array, whose loan and description the caller releases, also after a failure. `call` and `name` are
 * for messages. `*stream` is what the program gave. For a GPU's array it becomes the handle of the stream to use, which
 * the loan holds. */
bool array_borrow(PyObject *object, const char *call, const char *name, PyObject **stream, struct array *array);

/* Whether its type is one of Tutti's. */
bool array_is_reducible(const struct array *array);

bool array_types_agree(const struct array *one, const struct array *other);

/* As in "float32". */
const char *array_type_name(const struct array *array, char text[32]);

/* ---- operands.c ---- */

enum { MAX_OPERANDS = 4, ANY_TYPE = -1 };
#define ANY_SIZE SIZE_MAX

struct operand {
    const char *name; /* NULL past the last */
    int type;
    size_t bytes;
    bool is_written, is_optional; /* then it may be None */
    PyObject *object;
    struct array array;
};

struct operand_call {
    const char *name;
    PyObject *pair_capsule, *stream_object;
    struct operand operands[MAX_OPERANDS];

    struct pair pair;
    tutti_comm *comm;
    void *stream;
};

/* Checks the operands, and fills in their arrays and the call's last three. Return them in any case. */
bool operands_borrow(struct operand_call *call);
PyObject *operands_return(struct operand_call *call, bool ok);

/* ---- wait.c ---- */

struct wait {
    const struct pair *pairs;
    size_t count;
    unsigned interrupts; /* how many there had been at its start */
    bool watched;
    tutti_status (*stop)(tutti_comm *); /* what Ctrl-C does to the pairs */
    bool stopped;
    PyThreadState *thread;
};

/* Says which thread runs Python's signal handlers. */
bool wait_set_up(void);

/* Between these two the GIL is released, and Ctrl-C revokes the pairs. The end raises what a signal handler raises, or
 * else what `status` stands for. */
bool wait_begin(struct wait *wait, const struct pair *pairs, size_t count);
bool wait_end(struct wait *wait, tutti_status status);

/* For a wait that revoking does not end. Ctrl-C aborts the pair instead, and `stopped` then says so. */
bool wait_begin_aborting(struct wait *wait, const struct pair *pair);

#endif
