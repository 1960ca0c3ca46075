/* The log, in NCCL's line formats and under its settings. Any thread may write. */
#ifndef TUTTI_BASE_LOG_H
#define TUTTI_BASE_LOG_H

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>

/* Of the text of one line. */
enum { LOG_TEXT_BYTES = 1024 };

/* Prints the variable arguments of the function that it is in, which follow `format`, into the array `text`. */
#define FORMAT_ARGUMENTS(text, format)                    \
    do {                                                  \
        va_list arguments;                                \
        va_start(arguments, format);                      \
        vsnprintf(text, sizeof(text), format, arguments); \
        va_end(arguments);                                \
    } while (0)

enum log_subsystem {
    LOG_INIT = 1 << 0,
    LOG_COLL = 1 << 1,
    LOG_P2P = 1 << 2,
    LOG_SHM = 1 << 3,
    LOG_NET = 1 << 4,
    LOG_GRAPH = 1 << 5,
    LOG_TUNING = 1 << 6,
    LOG_ENV = 1 << 7,
    LOG_ALLOC = 1 << 8,
    LOG_CALL = 1 << 9,
    LOG_PROXY = 1 << 10,
    LOG_NVLS = 1 << 11,
    LOG_BOOTSTRAP = 1 << 12,
    LOG_REG = 1 << 13,
    LOG_PROFILE = 1 << 14,
    LOG_RAS = 1 << 15,
    LOG_DESTROY = 1 << 16,
};

/* Whether an INFO line of any of these subsystems would be written. One atomic load, after the first use. */
bool log_wanted(unsigned subsystems);

#define log_info(subsystems, ...) (log_wanted(subsystems) ? log_write_info(__VA_ARGS__) : (void)0)

/* A WARN line, which also becomes tutti_last_warning(). */
#define log_warn(...) log_write_warning(__FILE__, __LINE__, false, __VA_ARGS__)

/* A warning that reaches stderr whatever the settings: for what no caller may ever ask about. */
#define log_alert(...) log_write_warning(__FILE__, __LINE__, true, __VA_ARGS__)

__attribute__((format(printf, 1, 2))) void log_write_info(const char *format, ...);
__attribute__((cold, format(printf, 4, 5))) void log_write_warning(const char *file, int line, bool alert,
                                                                   const char *format, ...);

/* The logger that NCCL's plugins are given. */
__attribute__((format(printf, 5, 6))) void log_relay(int level, unsigned long subsystems, const char *file, int line,
                                                     const char *format, ...);

/* The version banner, once in a process. `backend` is as in "cuda13.0" or "cpu". */
void log_banner(const char *backend);

/* The device that this thread's lines show. */
void log_set_device(int device);

#endif
