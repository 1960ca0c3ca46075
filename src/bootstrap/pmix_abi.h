/* What Tutti uses of libpmix.so.2. A test holds it against PMIx's own headers. */
#ifndef TUTTI_BOOTSTRAP_PMIX_ABI_H
#define TUTTI_BOOTSTRAP_PMIX_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PX_SUCCESS = 0, PX_TIMEOUT = -24, PX_NOT_FOUND = -46, PX_GLOBAL = 3, PX_BOOL = 1, PX_BYTE_OBJECT = 27 };

#define PX_REFRESH_CACHE "pmix.get.refresh"

struct px_process {
    char job[256];
    uint32_t rank;
};

struct px_value {
    uint16_t type;
    union {
        bool flag;
        struct {
            char *bytes;
            size_t size;
        } object;
        void *widest[3];
    } data;
};

struct px_info {
    char key[512];
    uint32_t flags;
    struct px_value value;
};

typedef void px_got(int status, struct px_value *value, void *user);

/* X(name, result, parameters) */
#define PX_FUNCTIONS(X)                                                                                         \
    X(Init, int, (struct px_process *, struct px_info *, size_t))                                               \
    X(Finalize, int, (const struct px_info *, size_t))                                                          \
    X(Put, int, (uint8_t, const char *, struct px_value *))                                                     \
    X(Commit, int, (void))                                                                                      \
    X(Get_nb, int, (const struct px_process *, const char *, const struct px_info *, size_t, px_got *, void *)) \
    X(Error_string, const char *, (int))

#endif
