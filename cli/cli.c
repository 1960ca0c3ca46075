#include "cli.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "shim.h"

static char prefix[32] = "tutti";

void cli_set_command(const char *name)
{
    snprintf(prefix, sizeof prefix, "tutti %s", name);
}

/* One write for each line, because several processes share stderr. */
void cli_warn(const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", prefix, text);
}

void shim_fail(const char *message)
{
    cli_die(EXIT_FAILURE, "%s", message);
}

void cli_require(tutti_status status)
{
    if (status != TUTTI_OK)
        cli_die(EXIT_FAILURE, "%s: %s", tutti_status_text(status), tutti_last_error());
}

void *cli_alloc(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        cli_die(EXIT_FAILURE, "out of memory for %zu items of %zu bytes", count, size);
    return memory;
}

void *cli_grow(void *items, size_t count, size_t *capacity, size_t size)
{
    if (count < *capacity)
        return items;
    *capacity = 2 * count + 16;
    void *larger = reallocarray(items, *capacity, size);
    if (!larger)
        cli_die(EXIT_FAILURE, "out of memory for %zu items of %zu bytes", *capacity, size);
    return larger;
}

void cli_write_file(const char *path, const char *text)
{
    struct stat old;
    char real[PATH_MAX], draft[PATH_MAX + 16];
    const bool replaces = realpath(path, real) && stat(real, &old) == 0 && S_ISREG(old.st_mode) && old.st_size;
    snprintf(draft, sizeof draft, "%s.%d", replaces ? real : "", getpid());
    FILE *file = replaces ? fopen(draft, "wxe") : fopen(path, "we");
    if (file && fputs(text, file) != EOF && fclose(file) == 0 &&
        (!replaces || (chmod(draft, old.st_mode) == 0 && rename(draft, real) == 0)))
        return;
    const int cause = errno;
    if (file && replaces)
        unlink(draft);
    errno = cause;
    cli_die(EXIT_FAILURE, "cannot write %s: %m", path);
}

bool cli_can_write(const char *path)
{
    struct stat old;
    const bool existed = lstat(path, &old) == 0;
    const int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    return fd >= 0 && close(fd) == 0 && (existed || unlink(path) == 0);
}

void cli_flush(FILE *out, const char *name)
{
    if (fflush(out) != 0 || ferror(out) || (out != stdout && fclose(out) != 0))
        cli_die(EXIT_FAILURE, "cannot write to %s: %m", name);
}

const char *cli_getenv(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

void cli_setenv(const char *name, const char *format, ...)
{
    char *value = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&value, format, arguments);
    va_end(arguments);
    if (length < 0 || setenv(name, value, 1) != 0)
        cli_die(EXIT_FAILURE, "cannot set %s: %m", name);
    free(value);
}

double cli_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

FILE *cli_claim_stdout(bool alone)
{
    FILE *out = fdopen(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "w");
    if (!out || (alone && dup2(STDERR_FILENO, STDOUT_FILENO) < 0))
        cli_die(EXIT_FAILURE, "cannot write to stdout: %m");
    return out;
}
