/* A rank that acts out a script. Each argument is RANK:VERB:NUMBER, where the rank may be *. The name of its
 * communicator is $NAME. It prints its rank and process first, and exits with 3 if a call fails: after a destroy,
 * unless it has been told to be careless. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/backend.h"
#include "tutti.h"

enum { BUFFER_BYTES = 1 << 20, EXIT_CALL_FAILED = 3 };

static tutti_comm *comm;
static void *buffer, *stream;
static bool careless;

static void require(tutti_status status)
{
    if (status == TUTTI_OK)
        return;
    printf("failed: %s\nlast warning: %s\n", tutti_last_error(), tutti_last_warning());
    if (!careless)
        tutti_comm_destroy(comm);
    exit(EXIT_CALL_FAILED);
}

static void join(void)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.name = getenv("NAME");
    require(tutti_comm_create_from_env(&options, &comm));
}

static void sum(long count)
{
    require(tutti_all_reduce(comm, buffer, buffer, count, TUTTI_FLOAT32, TUTTI_SUM, stream));
}

static void sum_in_a_group(long calls)
{
    require(tutti_group_start());
    for (long i = 0; i < calls; i++)
        require(
            tutti_all_reduce(comm, (int *)buffer + 4 * i, (int *)buffer + 4 * i, 4, TUTTI_INT32, TUTTI_MAX, stream));
    require(tutti_group_end());
}

/* The first replay captures a sum of 7 and a barrier. */
static void replay(long times)
{
    static void *graph;
    if (!graph) {
        graph_begin(stream);
        sum(7);
        require(tutti_barrier(comm, stream));
        graph = graph_end(stream);
    }
    while (times--)
        graph_launch(graph, stream);
}

static void await_file(long number)
{
    char name[32];
    snprintf(name, sizeof name, "go%ld", number);
    while (access(name, F_OK) != 0)
        usleep(5000);
}

static void act(const char *verb, long number)
{
    if (strcmp(verb, "join") == 0)
        join();
    else if (strcmp(verb, "sum") == 0)
        sum(number);
    else if (strcmp(verb, "group") == 0)
        sum_in_a_group(number);
    else if (strcmp(verb, "replay") == 0)
        replay(number);
    else if (strcmp(verb, "broadcast") == 0)
        require(tutti_broadcast(comm, buffer, buffer, 5, TUTTI_BFLOAT16, (int)number, stream));
    else if (strcmp(verb, "send") == 0)
        require(tutti_send(comm, buffer, 10, TUTTI_INT64, (int)number, stream));
    else if (strcmp(verb, "recv") == 0)
        require(tutti_recv(comm, buffer, 10, TUTTI_INT64, (int)number, stream));
    else if (strcmp(verb, "hold") == 0)
        await_file(number);
    else if (strcmp(verb, "careless") == 0)
        careless = true;
    else if (strcmp(verb, "exit") == 0)
        exit(EXIT_SUCCESS);
    else
        abort();
    stream_wait(stream);
    if (comm)
        require(tutti_comm_status(comm));
}

int main(int argc, char **argv)
{
    backend_choose();
    const long rank = strtol(getenv("RANK"), NULL, 10);
    backend_enter((int)rank);
    buffer = memory_alloc(MEMORY_DEVICE, BUFFER_BYTES);
    stream = stream_create();
    stream_fill(stream, buffer, 0, BUFFER_BYTES);
    printf("%ld %d\n", rank, getpid());
    fflush(stdout);
    for (int i = 1; i < argc; i++) {
        const char *who = strsep(&argv[i], ":"), *verb = strsep(&argv[i], ":");
        if (*who == '*' || strtol(who, NULL, 10) == rank)
            act(verb, argv[i] ? strtol(argv[i], NULL, 10) : 0);
    }
    require(tutti_comm_destroy(comm));
    return EXIT_SUCCESS;
}
