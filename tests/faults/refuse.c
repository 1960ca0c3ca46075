/* The linker's --wrap sends the library's calls here. CMakeLists.txt lists the same functions. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "faults/faults.h"

static atomic_long requests, first_refused, last_refused;
static _Atomic(const char *) first_name;

void refuse_start(long first, long last)
{
    requests = 0;
    first_name = NULL;
    first_refused = first;
    last_refused = last;
}

const char *refuse_stop(void)
{
    last_refused = 0;
    return first_name;
}

static bool refuses(const char *name, int error)
{
    if (!last_refused)
        return false;
    long number = ++requests;
    if (number < first_refused || number > last_refused)
        return false;
    if (number == first_refused)
        first_name = name;
    errno = error;
    return true;
}

#define WRAP(type, name, parameters, arguments, failure, error)           \
    type __real_##name parameters;                                        \
    type __wrap_##name parameters;                                        \
    type __wrap_##name parameters                                         \
    {                                                                     \
        return refuses(#name, error) ? failure : __real_##name arguments; \
    }

WRAP(void *, malloc, (size_t a), (a), NULL, ENOMEM)
WRAP(void *, calloc, (size_t a, size_t b), (a, b), NULL, ENOMEM)
WRAP(void *, realloc, (void *a, size_t b), (a, b), NULL, ENOMEM)
WRAP(void *, aligned_alloc, (size_t a, size_t b), (a, b), NULL, ENOMEM)
WRAP(void *, reallocarray, (void *a, size_t b, size_t c), (a, b, c), NULL, ENOMEM)
WRAP(char *, strdup, (const char *a), (a), NULL, ENOMEM)
WRAP(void *, mmap, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f), MAP_FAILED, ENOMEM)
WRAP(int, memfd_create, (const char *a, unsigned b), (a, b), -1, EMFILE)
WRAP(int, ftruncate, (int a, off_t b), (a, b), -1, EFBIG)
WRAP(int, fstat, (int a, struct stat *b), (a, b), -1, ENOMEM)
WRAP(int, stat, (const char *a, struct stat *b), (a, b), -1, ENOENT)
WRAP(int, fcntl, (int a, int b, long c), (a, b, c), -1, EMFILE)
WRAP(long, syscall, (long a, long b, long c), (a, b, c), -1, EMFILE) /* pidfd_open */
WRAP(ssize_t, getrandom, (void *a, size_t b, unsigned c), (a, b, c), -1, ENOSYS)
WRAP(int, pthread_create, (pthread_t * a, const pthread_attr_t *b, void *(*c)(void *), void *d), (a, b, c, d), EAGAIN,
     EAGAIN)
WRAP(int, socket, (int a, int b, int c), (a, b, c), -1, EMFILE)
WRAP(int, bind, (int a, const struct sockaddr *b, socklen_t c), (a, b, c), -1, ENOMEM)
WRAP(int, listen, (int a, int b), (a, b), -1, ENOBUFS)
WRAP(int, accept4, (int a, struct sockaddr *b, socklen_t *c, int d), (a, b, c, d), -1, EMFILE)
WRAP(int, connect, (int a, const struct sockaddr *b, socklen_t c), (a, b, c), -1, ENOMEM)
WRAP(int, getsockopt, (int a, int b, int c, void *d, socklen_t *e), (a, b, c, d, e), -1, ENOBUFS)
WRAP(ssize_t, sendmsg, (int a, const struct msghdr *b, int c), (a, b, c), -1, ENOBUFS)
WRAP(ssize_t, recvmsg, (int a, struct msghdr *b, int c), (a, b, c), -1, ENOMEM)
