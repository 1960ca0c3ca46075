/* A rank that acts out a script. Each argument is RANK:VERB:NUMBER, where the rank may be *. The name of the
 * communicators that it joins is $NAME; they and its splits are numbered from 0, and calls go to the latest, or the one
 * that `use` names. It prints its rank and process first, and exits with 3 if a call fails: after a destroy,
 * unless it has been told to be careless, or to linger. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin/standin.h"
#include "support/backend.h"
#include "tutti.h"

enum { BUFFER_BYTES = 1 << 20, EXIT_CALL_FAILED = 3, MOST_COMMS = 8 };

static tutti_comm *comms[MOST_COMMS];
static int comm_count;
static long rank;
static _Thread_local tutti_comm *comm;
static _Thread_local void *buffer, *stream;
static bool careless, lingers, runs_ahead;
static pthread_t helper;
static bool has_helper;

static void require(tutti_status status)
{
    if (status == TUTTI_OK)
        return;
    printf("failed: %s\nlast warning: %s\n", tutti_last_error(), tutti_last_warning());
    while (lingers)
        pause();
    for (int i = 0; i < comm_count && !careless; i++)
        tutti_comm_destroy(comms[i]);
    exit(EXIT_CALL_FAILED);
}

static void join(void)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.name = getenv("NAME");
    require(tutti_comm_create_from_env(&options, &comm));
    comms[comm_count++] = comm;
}

/* The ranks that differ only in the bits of the mask stay together. */
static void split(long mask)
{
    char name[32];
    snprintf(name, sizeof name, "axis %ld", mask);
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.name = name;
    require(tutti_comm_split(comms[0], (int)(rank & ~mask), (int)rank, &options, &comm));
    comms[comm_count++] = comm;
}

static void drop(long number)
{
    tutti_comm *dropped = comms[number];
    comms[number] = NULL;
    require(tutti_comm_destroy(dropped));
}

static void enter(void)
{
    backend_enter((int)rank);
    buffer = memory_alloc(MEMORY_DEVICE, BUFFER_BYTES);
    stream = stream_create();
    stream_fill(stream, buffer, 0, BUFFER_BYTES);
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

static void *sum_after_go(void *chosen)
{
    comm = chosen;
    enter();
    await_file(0);
    sum(1);
    stream_wait(stream);
    stream_destroy(stream);
    memory_free(MEMORY_DEVICE, buffer, BUFFER_BYTES);
    return NULL;
}

/* Steps of so many milliseconds' work and a sum on each split, until it is killed. */
static void train(long milliseconds)
{
    for (;;) {
        usleep((useconds_t)milliseconds * 1000);
        for (int i = 1; i < comm_count; i++) {
            comm = comms[i];
            sum(1);
        }
        stream_wait(stream);
    }
}

/* On the stand-in driver: the stream is busy until that file is there. */
static void add_work(long number)
{
    typeof(standin_add_work) *add = (typeof(add))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "standin_add_work");
    if (!add || add(stream, await_file, (int)number) != 0)
        abort();
}

static void act(const char *verb, long number)
{
    if (strcmp(verb, "join") == 0)
        join();
    else if (strcmp(verb, "split") == 0)
        split(number);
    else if (strcmp(verb, "use") == 0)
        comm = comms[number];
    else if (strcmp(verb, "drop") == 0)
        drop(number);
    else if (strcmp(verb, "ahead") == 0)
        runs_ahead = number;
    else if (strcmp(verb, "helper") == 0)
        has_helper = pthread_create(&helper, NULL, sum_after_go, comms[number]) == 0;
    else if (strcmp(verb, "sleep") == 0)
        usleep((useconds_t)number * 1000);
    else if (strcmp(verb, "train") == 0)
        train(number);
    else if (strcmp(verb, "work") == 0)
        add_work(number);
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
    else if (strcmp(verb, "linger") == 0)
        lingers = true;
    else if (strcmp(verb, "exit") == 0)
        exit(EXIT_SUCCESS);
    else
        abort();
    if (runs_ahead)
        return;
    stream_wait(stream);
    for (int i = 0; i < comm_count; i++)
        if (comms[i])
            require(tutti_comm_status(comms[i]));
}

int main(int argc, char **argv)
{
    backend_choose();
    rank = strtol(getenv("RANK"), NULL, 10);
    enter();
    printf("%ld %d\n", rank, getpid());
    fflush(stdout);
    for (int i = 1; i < argc; i++) {
        const char *who = strsep(&argv[i], ":"), *verb = strsep(&argv[i], ":");
        if (*who == '*' || strtol(who, NULL, 10) == rank)
            act(verb, argv[i] ? strtol(argv[i], NULL, 10) : 0);
    }
    if (has_helper)
        pthread_join(helper, NULL);
    while (comm_count-- > 0)
        if ((comm = comms[comm_count]))
            require(tutti_comm_destroy(comm));
    return EXIT_SUCCESS;
}
