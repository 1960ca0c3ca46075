/* The checks of tutti_all_reduce_rms_norm(). */
#ifndef TUTTI_API_NORM_H
#define TUTTI_API_NORM_H

#include "algo/call.h"

/* Makes `call` an all-reduce of that shape, whose epilogue has no buffers yet. */
tutti_status norm_shape(const char *function, size_t tokens, size_t hidden, tutti_type type, struct call *call);

/* Takes the options, which may be NULL, once the call has its shape and the other arguments. */
tutti_status norm_complete(const char *function, const tutti_norm_options *options, struct call *call);

#endif
