/* Holds pmix_abi.h against PMIx's own headers. Most of it is done by the compiler. */
#include <assert.h>
#include <pmix.h>

#include "bootstrap/pmix_abi.h"

#define SAME_PLACE(ours, our_field, theirs, their_field)                                    \
    static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) &&             \
                      sizeof(((ours *)0)->our_field) == sizeof(((theirs *)0)->their_field), \
                  #their_field)

SAME_PLACE(struct px_process, job, pmix_proc_t, nspace);
SAME_PLACE(struct px_process, rank, pmix_proc_t, rank);
SAME_PLACE(struct px_value, type, pmix_value_t, type);
SAME_PLACE(struct px_value, data, pmix_value_t, data);
SAME_PLACE(struct px_value, data.flag, pmix_value_t, data.flag);
SAME_PLACE(struct px_value, data.object.bytes, pmix_value_t, data.bo.bytes);
SAME_PLACE(struct px_value, data.object.size, pmix_value_t, data.bo.size);
SAME_PLACE(struct px_info, key, pmix_info_t, key);
SAME_PLACE(struct px_info, flags, pmix_info_t, flags);
SAME_PLACE(struct px_info, value, pmix_info_t, value);

static_assert(PX_SUCCESS == PMIX_SUCCESS && PX_TIMEOUT == PMIX_ERR_TIMEOUT && PX_NOT_FOUND == PMIX_ERR_NOT_FOUND &&
                  PX_GLOBAL == PMIX_GLOBAL && PX_BOOL == PMIX_BOOL && PX_BYTE_OBJECT == PMIX_BYTE_OBJECT,
              "the constants");

/* With their structs in place of ours, our prototypes must be theirs. */
#define px_process pmix_proc
#define px_value pmix_value
#define px_info pmix_info
#define px_got __typeof__(*(pmix_value_cbfunc_t)0)
#define SAME_TYPE(name, result, parameters) \
    static_assert(__builtin_types_compatible_p(result parameters, __typeof__(PMIx_##name)), #name);
PX_FUNCTIONS(SAME_TYPE)

int main(void)
{
    return strcmp(PX_REFRESH_CACHE, PMIX_GET_REFRESH_CACHE) != 0;
}
