/* The part of tutti.h that needs no communicator: errors, types, operators and back ends. */
#ifndef TUTTI_BASE_H
#define TUTTI_BASE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TUTTI_API __attribute__((visibility("default")))

/* ---- Errors ---- */

typedef enum tutti_status {
    TUTTI_OK = 0,
    TUTTI_ERROR_DEVICE = 1,       /* the GPU's driver refused */
    TUTTI_ERROR_SYSTEM = 2,       /* the operating system refused, or memory ran out */
    TUTTI_ERROR_INTERNAL = 3,     /* a bug in Tutti */
    TUTTI_ERROR_ARGUMENT = 4,     /* a bad argument */
    TUTTI_ERROR_USAGE = 5,        /* a call out of place, or a bad setting */
    TUTTI_ERROR_PEER = 6,         /* another rank failed or is gone */
    TUTTI_IN_PROGRESS = 7,        /* no error: a non-blocking communicator is still being made */
    TUTTI_ERROR_TIMEOUT = 8,      /* another rank did not arrive in time */
    TUTTI_ERROR_MISMATCH = 9,     /* the ranks made different calls */
    TUTTI_ERROR_ABORTED = 10,     /* the communicator was aborted or revoked */
    TUTTI_ERROR_UNSUPPORTED = 11, /* this build or this machine cannot do it */
} tutti_status;

/* A few words for any value; never NULL. */
TUTTI_API const char *tutti_status_text(tutti_status status);

/* Why this thread's latest failed call failed, or "". Valid until the thread's next call. */
TUTTI_API const char *tutti_last_error(void);

/* The latest error or warning on any thread of the process, or "". Valid until this thread asks again. */
TUTTI_API const char *tutti_last_warning(void);

/* ---- Types and operators ---- */

typedef enum tutti_type {
    TUTTI_INT8 = 0,
    TUTTI_UINT8 = 1,
    TUTTI_INT32 = 2,
    TUTTI_UINT32 = 3,
    TUTTI_INT64 = 4,
    TUTTI_UINT64 = 5,
    TUTTI_FLOAT16 = 6,
    TUTTI_FLOAT32 = 7,
    TUTTI_FLOAT64 = 8,
    TUTTI_BFLOAT16 = 9,
    TUTTI_FLOAT8_E4M3 = 10,
    TUTTI_FLOAT8_E5M2 = 11,
    TUTTI_FLOAT8_E4M3_FNUZ = 12, /* these two are AMD's encodings, with no infinity or -0, and 0x80 for NaN */
    TUTTI_FLOAT8_E5M2_FNUZ = 13,
    TUTTI_INT16 = 14,
    TUTTI_UINT16 = 15,
} tutti_type;

/* A reduction's result depends only on the values and on where the ranks lie: not on the call's size or offset, nor on
 * which collective made it. Floats narrower than 32 bits accumulate in float32. Ranks that all have equal, direct links
 * fold their values in rank order, and round once, to nearest even. Others follow a fixed tree, and round at each of
 * its levels, to the buffer's type or from 8 bits to bfloat16. Only an algorithm that is forced or loaded has its own
 * order.
 *
 * 8-bit floats saturate at their largest finite value.
 * Integers wrap. An average divides once, at the end (integers toward zero). Min and max ignore a NaN operand, and put
 * -0 below +0. A NaN result has every bit set but the sign, except in FNUZ. With one rank, all but a scaled sum are
 * copies. */
typedef int tutti_op;
enum { TUTTI_SUM = 0, TUTTI_PROD = 1, TUTTI_MAX = 2, TUTTI_MIN = 3, TUTTI_AVG = 4 };
enum { TUTTI_AND = 5, TUTTI_OR = 6, TUTTI_XOR = 7 }; /* bit by bit, for integers only */

/* Bytes in one element, or 0 for no such type. */
TUTTI_API size_t tutti_type_size(tutti_type type);

/* "float32", "sum" and so on, or NULL for no such value: count from 0 to list them. */
TUTTI_API const char *tutti_type_name(tutti_type type);
TUTTI_API const char *tutti_op_name(tutti_op op);

/* ---- Back ends ---- */

typedef enum tutti_backend {
    TUTTI_BACKEND_DEFAULT = 0, /* $TUTTI_DEVICE; unset, a GPU if there is one */
    TUTTI_BACKEND_CPU = 1,
    TUTTI_BACKEND_CUDA = 2,
    TUTTI_BACKEND_HIP = 3,
} tutti_backend;

#define TUTTI_CURRENT_DEVICE (-1)

/* What TUTTI_BACKEND_DEFAULT stands for in this process. */
TUTTI_API tutti_status tutti_default_backend(tutti_backend *backend);

/* The devices that this process can use: 1 for the CPU, and 0 for a back end that the build or the machine lacks. */
TUTTI_API tutti_status tutti_device_count(tutti_backend backend, int *count);

/* Memory that other ranks can map, for tutti_register(). It belongs to no communicator. */
TUTTI_API tutti_status tutti_alloc(tutti_backend backend, int device, size_t bytes, void **memory);
TUTTI_API tutti_status tutti_free(void *memory);

#ifdef __cplusplus
}
#endif

#endif
