/* This device's primitives of kernels/prims/moves_interface.h. */
#ifndef TUTTI_KERNELS_PRIMS_MOVES_H
#define TUTTI_KERNELS_PRIMS_MOVES_H

#include "kernels/prims/moves_interface.h"

#if ON_GPU
#include "kernels/prims/gpu/packets.cuh"
#include "kernels/prims/gpu/raw.cuh"
#else
#include "kernels/prims/cpu/packets.h"
#include "kernels/prims/cpu/raw.h"
#endif

/* By the whole team. No span is longer than `longest`. */
DEVICE void copy_spans(const struct team *team, const struct span *spans, int count, uint32_t longest, bool to_output,
                       int hints)
{
    const struct spans all = spans_of(count);
    FOR_EACH_CHUNK (team, chunk, all, longest, COPY_CHUNK) {
        const struct span *span = &spans[chunk.span];
        if (chunk.at >= span->bytes)
            continue;
        const struct span part = {span->from + chunk.at, span->to + chunk.at, up_to(span->bytes, chunk.at, COPY_CHUNK),
                                  span->peer};
        if (to_output)
            copy_to_output(team, part, hints);
        else
            copy_to_slot(team, part);
    }
}

#endif
