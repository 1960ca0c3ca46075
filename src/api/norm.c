#include "api/norm.h"

#include <float.h>

#include "base/sized_struct.h"
#include "device/device.h"

#define refuse(format, ...) fail(TUTTI_ERROR_ARGUMENT, "%s: " format, function, __VA_ARGS__)

tutti_status norm_shape(const char *function, size_t tokens, size_t hidden, tutti_type type, struct call *call)
{
    if (type != TUTTI_FLOAT16 && type != TUTTI_BFLOAT16 && type != TUTTI_FLOAT32)
        return refuse("type is %s, but must be float16, bfloat16 or float32",
                      tutti_type_name(type) ? tutti_type_name(type) : "no tutti_type");
    if (hidden < 1 || hidden > MAX_HIDDEN)
        return refuse("hidden is %zu, but must be 1 to %d", hidden, MAX_HIDDEN);
    const size_t row_bytes = hidden * tutti_type_size(type);
    if (tokens > MAX_BUFFER_BYTES / row_bytes)
        return refuse("tokens is %zu, which is more than any buffer holds", tokens);
    call->collective = TUTTI_ALL_REDUCE;
    call->op = TUTTI_SUM;
    call->type = type;
    call->count = tokens * hidden;
    call->bytes = tokens * row_bytes;
    call->norm.type = type;
    call->norm.tokens = tokens;
    call->norm.hidden = hidden;
    call->norm.row_bytes = row_bytes;
    return TUTTI_OK;
}

static tutti_status check_buffers(const char *function, const struct call *call)
{
    static const char *const names[] = {"x", "residual", "quantized", "token_scales", "weight", "scale"};
    const size_t width = tutti_type_size(call->type), alignments[] = {width, width, 1, 4, width, 4};
    struct buffer buffers[CALL_BUFFERS];
    norm_buffers(&call->norm, buffers);
    if (!call->norm.x || !call->norm.weight)
        return refuse("%s is NULL", call->norm.x ? "weight" : "x");
    for (int i = 0; i < CALL_BUFFERS; i++) {
        if ((uintptr_t)buffers[i].start % alignments[i])
            return refuse("%s is %p, which is not aligned for its elements", names[i], (const void *)buffers[i].start);
        for (int earlier = 0; earlier < i; earlier++)
            if (buffers_conflict(buffers[earlier], buffers[i]))
                return refuse("%s and %s overlap", names[earlier], names[i]);
    }
    return TUTTI_OK;
}

tutti_status norm_complete(const char *function, const tutti_norm_options *options, struct call *call)
{
    struct norm *norm = &call->norm;
    tutti_norm_options own = TUTTI_NORM_OPTIONS_INIT;
    const tutti_status status = options ? struct_read(function, "options", options, &own) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    if (!(norm->eps >= 0 && norm->eps <= FLT_MAX))
        return refuse("eps is %g, but must be finite and not negative", norm->eps);
    norm->weight_bias = (float)own.weight_bias;
    norm->quantized = own.quantized;
    norm->scale = own.scale;
    norm->token_scales = own.token_scales;
    norm->aligned =
        ((uintptr_t)norm->x | (uintptr_t)norm->residual | (uintptr_t)norm->weight | norm->row_bytes) % 16 == 0;
    if (!norm->tokens)
        return TUTTI_OK;
    if (!!own.scale + !!own.token_scales != !!own.quantized)
        return refuse("%s", own.quantized ? "quantized needs either scale or token_scales"
                                          : "quantized is NULL, so scale and token_scales must be too");
    return check_buffers(function, call);
}
