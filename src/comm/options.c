#include "comm/options.h"

#include "base/settings.h"
#include "comm/comm.h"

static const double LONGEST_TIMEOUT = 1e9;

static tutti_status check(const char *call, const tutti_options *options)
{
    if (options->flags & ~TUTTI_BLOCK_AS_PARENT)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: options.flags is %d; it must be 0 or TUTTI_BLOCK_AS_PARENT", call,
                    options->flags);
    if (options->min_blocks < 0)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: options.min_blocks is %d", call, options->min_blocks);
    if (options->max_blocks < 0 || (options->max_blocks && options->max_blocks < options->min_blocks))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: options.max_blocks is %d; it must be 0, or at least min_blocks, %d",
                    call, options->max_blocks, options->min_blocks);
    if (!(options->timeout >= 0))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: options.timeout is %g; it must be 0 or more", call, options->timeout);
    return TUTTI_OK;
}

static void apply_settings(tutti_options *options)
{
    int blocking = (int)setting_integer(SETTING_COMM_BLOCKING);
    int min_blocks = (int)setting_integer(SETTING_MIN_CTAS), max_blocks = (int)setting_integer(SETTING_MAX_CTAS);
    options->nonblocking = blocking >= 0 ? !blocking : options->nonblocking != 0;
    options->min_blocks = min_blocks ? min_blocks : options->min_blocks;
    options->max_blocks = max_blocks ? max_blocks : options->max_blocks;
    if (options->max_blocks && options->min_blocks > options->max_blocks)
        options->min_blocks = options->max_blocks;
    if (options->timeout == 0)
        options->timeout = setting_number(SETTING_TIMEOUT);
    if (options->timeout > LONGEST_TIMEOUT)
        options->timeout = LONGEST_TIMEOUT;
}

tutti_status options_resolve(const char *call, const tutti_options *given, tutti_options *options)
{
    tutti_status status = given ? check_struct(call, "options", given, sizeof *given) : TUTTI_OK;
    if (status != TUTTI_OK)
        return status;
    /* What a later release adds is 0 unless it is asked for. */
    for (size_t at = sizeof *given; given && at < given->size; at++)
        if (((const char *)given)[at])
            return fail(TUTTI_ERROR_UNSUPPORTED, "%s: options sets a field at byte %zu, which needs a later Tutti",
                        call, at);
    *options = given ? *given : (tutti_options)TUTTI_OPTIONS_INIT;
    options->size = sizeof *options;
    status = check(call, options);
    if (status == TUTTI_OK)
        apply_settings(options);
    return status;
}
