/* The public structs that begin with `size`. The caller's may be shorter than ours, as far down as its first release,
 * or longer. So they are read and filled only through these macros, which touch no byte past the caller's `size`.
 *
 * To add a field, append it to the struct and its default to the _INIT macro; nothing changes here. The default must be
 * all zero bytes, and the struct must have no padding, since that is how an older library tells a field that is set. */
#ifndef TUTTI_BASE_SIZED_STRUCT_H
#define TUTTI_BASE_SIZED_STRUCT_H

#include <string.h>

#include "base/arithmetic.h"
#include "base/error.h"

/* A new struct gets a line here. These numbers never change. */
#define FIRST_RELEASE_SIZE(pointer) \
    _Generic(*(pointer),            \
        tutti_options: 48,          \
        tutti_comm_info: 48,        \
        tutti_choice: 32,           \
        tutti_plan_info: 64,        \
        tutti_norm_options: 40,     \
        tutti_moe_options: 48,      \
        tutti_moe_arrays: 72,       \
        tutti_call_options: 40,     \
        tutti_setting: 48)

/* Refuses NULL, and a size that no release has had. */
#define struct_check(call, name, given) struct_check_bytes(call, name, given, FIRST_RELEASE_SIZE(given))

/* Checks `given`, and copies it over `*own`, which starts from its _INIT macro. */
#define struct_read(call, name, given, own) \
    struct_read_bytes(call, name, given, FIRST_RELEASE_SIZE(given), own, sizeof *(own))

/* Copies `*own` into `given`, which has been checked. */
#define struct_fill(given, own) struct_fill_bytes(given, own, sizeof *(own))

static inline size_t struct_size(const void *given)
{
    return *(const size_t *)given;
}

static inline tutti_status struct_check_bytes(const char *call, const char *name, const void *given, size_t first_size)
{
    enum { LARGEST = 4096 };
    if (!given)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s is NULL", call, name);
    const size_t size = struct_size(given);
    if (size < first_size || size > LARGEST || size % sizeof size)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: %s.size is %zu; start it from its _INIT macro", call, name, size);
    return TUTTI_OK;
}

static inline tutti_status struct_read_bytes(const char *call, const char *name, const void *given, size_t first_size,
                                             void *own, size_t own_size)
{
    const tutti_status status = struct_check_bytes(call, name, given, first_size);
    if (status != TUTTI_OK)
        return status;
    for (size_t at = own_size; at < struct_size(given); at++)
        if (((const char *)given)[at])
            return fail(TUTTI_ERROR_UNSUPPORTED, "%s: %s sets a field at byte %zu, which needs a later Tutti", call,
                        name, at);
    memcpy(own, given, least(struct_size(given), own_size));
    *(size_t *)own = own_size;
    return TUTTI_OK;
}

static inline void struct_fill_bytes(void *given, const void *own, size_t own_size)
{
    const size_t size = least(struct_size(given), own_size);
    memcpy(given, own, size);
    *(size_t *)given = size;
}

#endif
