/* Failures. The function that finds a fault reports it with fail(); its callers only pass the status up. */
#ifndef TUTTI_BASE_ERROR_H
#define TUTTI_BASE_ERROR_H

#include "base/log.h"
#include "tutti.h"

enum { STATUS_TEXT_BYTES = LOG_TEXT_BYTES };

/* Makes the message this thread's last error and logs it as a warning. Yields `status`. */
#define fail(status, ...) (status_note(__FILE__, __LINE__, 0, __VA_ARGS__), (status))

/* The same for a system call: adds ": " and errno's text. Yields TUTTI_ERROR_SYSTEM. */
#define fail_system(...) (status_note(__FILE__, __LINE__, 1, __VA_ARGS__), TUTTI_ERROR_SYSTEM)

__attribute__((cold, format(printf, 4, 5))) void status_note(const char *file, int line, int with_errno,
                                                             const char *format, ...);

/* Makes `text`, which was logged when it first arose, this thread's last error. Returns `status`. */
tutti_status status_repeat(tutti_status status, const char *text);

#endif
