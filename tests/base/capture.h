/* For tests of what is read once in a process, and of what it prints. */
#ifndef TUTTI_TESTS_BASE_CAPTURE_H
#define TUTTI_TESTS_BASE_CAPTURE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "support/ranks.h"

/* base/error.h has its own. */
#undef fail

/* A test whose body runs in a new process, with an empty folder as its home and working directory, and no other
 * variable in its environment. */
#define ISOLATED_TEST(body)                                         \
    {                                                               \
        #body, capture_run_isolated, NULL, NULL, &(struct isolated) \
        {                                                           \
            body                                                    \
        }                                                           \
    }

struct isolated {
    void (*body)(void);
};

void capture_run_isolated(void **state);

/* Sends what is written to this descriptor to memory, until the process ends. */
void capture_start(int fd);

/* What was written since the last call; valid until the next. */
const char *capture_take(int fd);

int count_occurrences(const char *text, const char *part);

#define CHECK_MATCHES(text, pattern) check_matches(__FILE__, __LINE__, (text), (pattern))
void check_matches(const char *file, int line, const char *text, const char *pattern);

#endif
