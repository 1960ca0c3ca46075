/* What the tests of src/bootstrap share. All of it runs in a rank. */
#ifndef TUTTI_TESTS_BOOTSTRAP_PARTY_H
#define TUTTI_TESTS_BOOTSTRAP_PARTY_H

#include "base/capture.h"

#include "base/error.h"
#include "bootstrap/bootstrap.h"

/* A test whose body runs in `count` ranks, with `per_process` of them in each process. */
#define PARTY_TEST(body, count, per_process) \
    PARTY(#body " (" #count " ranks, " #per_process " to a process)", body, count, per_process, NULL)

/* One with a process for each letter of `hosts`, on the played host of that name. */
#define HOSTS_TEST(body, hosts) PARTY(#body " (hosts " hosts ")", body, sizeof(hosts) - 1, 1, hosts)

#define PARTY(name, ...)                             \
    {                                                \
        name, party_run, NULL, NULL, &(struct party) \
        {                                            \
            __VA_ARGS__                              \
        }                                            \
    }

struct party {
    void (*body)(void);
    int count, per_process;
    const char *hosts;
};

void party_run(void **state);

#define CHECK_OK(call) check_status(__FILE__, __LINE__, (call), TUTTI_OK, NULL)
#define CHECK_FAILS(call, status, pattern) check_status(__FILE__, __LINE__, (call), (status), (pattern))
void check_status(const char *file, int line, tutti_status got, tutti_status expected, const char *pattern);

/* A deadline that no sound run reaches. */
struct deadline ample(void);

/* Collective: one new id for all. */
tutti_id party_id(void);

/* Collective: all ranks join with a new id. */
struct bootstrap *party_join(const struct bootstrap_events *events);

/* Collective in `bootstrap`, where this is `rank` of `size`: checks that a gather brings each rank's value. */
void party_check_gather(struct bootstrap *bootstrap, int rank, int size);

/* Returns once some rank has come to the id's local address. */
void party_await_leader(const tutti_id *id);

/* Returns once every thread of the process has stopped. */
void party_stop(int pid);

/* The descriptors of this process. */
int party_count_descriptors(void);

/* Returns once there are no more than that. The server thread closes its own a moment after the ranks have met. */
void party_await_descriptors(int count);

#endif
