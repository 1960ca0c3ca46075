#include "api/options.h"

#include "base/settings.h"
#include "base/sized_struct.h"

static const double LONGEST_TIMEOUT = 1e9;

static tutti_status check(const char *call, const tutti_options *options)
{
    if (options->reserved)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: options.reserved is %d; it must be 0", call, options->reserved);
    if (options->min_blocks < 0)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: options.min_blocks is %d", call, options->min_blocks);
    if (options->max_blocks < 0 || (options->max_blocks && options->max_blocks < options->min_blocks))
        return fail(TUTTI_ERROR_ARGUMENT, "%s: options.max_blocks is %d; it must be 0, or at least min_blocks, %d",
                    call, options->max_blocks, options->min_blocks);
    if (options->flags & ~(uint64_t)(TUTTI_AWAIT_LATE_PEERS | TUTTI_MATCH_BYTES | TUTTI_BLOCK_AS_PARENT))
        return fail(TUTTI_ERROR_UNSUPPORTED, "%s: options.flags is %#llx, which needs a later Tutti", call,
                    (unsigned long long)options->flags);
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
    if (setting_text(SETTING_TIMEOUT))
        options->flags &= ~(uint64_t)TUTTI_AWAIT_LATE_PEERS;
    if (options->timeout == 0)
        options->timeout = setting_number(SETTING_TIMEOUT);
    if (options->timeout > LONGEST_TIMEOUT)
        options->timeout = LONGEST_TIMEOUT;
}

tutti_status options_resolve(const char *call, const tutti_options *given, tutti_options *options)
{
    *options = (tutti_options)TUTTI_OPTIONS_INIT;
    tutti_status status = given ? struct_read(call, "options", given, options) : TUTTI_OK;
    if (status == TUTTI_OK)
        status = check(call, options);
    if (status == TUTTI_OK)
        apply_settings(options);
    return status;
}
