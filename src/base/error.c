#include "base/error.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[STATUS_TEXT_BYTES];

const char *tutti_status_text(tutti_status status)
{
    static const char *const texts[] = {
        [TUTTI_OK] = "no error",
        [TUTTI_ERROR_DEVICE] = "device error",
        [TUTTI_ERROR_SYSTEM] = "system error",
        [TUTTI_ERROR_INTERNAL] = "internal error",
        [TUTTI_ERROR_ARGUMENT] = "invalid argument",
        [TUTTI_ERROR_USAGE] = "invalid usage",
        [TUTTI_ERROR_PEER] = "another rank failed",
        [TUTTI_IN_PROGRESS] = "in progress",
        [TUTTI_ERROR_TIMEOUT] = "timed out",
        [TUTTI_ERROR_MISMATCH] = "mismatched calls",
        [TUTTI_ERROR_ABORTED] = "aborted",
        [TUTTI_ERROR_UNSUPPORTED] = "not supported",
    };
    return (unsigned)status < sizeof texts / sizeof *texts ? texts[status] : "unknown status";
}

const char *tutti_last_error(void)
{
    return last_error;
}

void status_note(const char *file, int line, int with_errno, const char *format, ...)
{
    int error = errno;
    /* Not straight into last_error, which may be one of the arguments. */
    char text[STATUS_TEXT_BYTES];
    FORMAT_ARGUMENTS(text, format);
    if (with_errno) {
        char reason[128];
        size_t used = strlen(text);
        snprintf(text + used, sizeof text - used, ": %s%s", strerror_r(error, reason, sizeof reason),
                 error == EMFILE ? " (raise ulimit -n)" : "");
    }
    status_repeat(TUTTI_OK, text);
    log_write_warning(file, line, false, "%s", text);
    errno = error;
}

tutti_status status_repeat(tutti_status status, const char *text)
{
    size_t length = strnlen(text, sizeof last_error - 1);
    memmove(last_error, text, length);
    last_error[length] = '\0';
    return status;
}
