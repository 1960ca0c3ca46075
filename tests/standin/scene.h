/* A job on stand-in GPUs, and what it must make of them. */
#ifndef TUTTI_TESTS_STANDIN_SCENE_H
#define TUTTI_TESTS_STANDIN_SCENE_H

#include "init/comm.h"
#include "support/ranks.h"

struct scene {
    int ranks;
    int per_host;              /* 0 for one host. A rank takes the GPU of its number on its host */
    int per_process;           /* ranks, as threads */
    const char *settings;      /* as in "A=1 B=2" */
    void (*arrange)(int rank); /* runs in each process before the driver starts, with its first rank */
    int (*gpu_of)(int rank);   /* in place of that number */

    int domains; /* 0 for 1 */
    enum path path;
    enum link_kind link;
    const char
        *warning; /* words with "..." between them, from `warners` processes; NULL if there must be no fallback */
    int warners;
    const char *error; /* of the init, likewise */
    void (*check)(tutti_comm *comm);
};

/* Makes the communicator, compares it with the scene, and checks sums of several sizes. */
void scene_play(const struct scene *scene);

/* Rank 0 destroys a communicator while its GPU waits for rank 1, which waits for that to be done. */
void check_destroy_beside_a_waiting_kernel(tutti_comm *comm);

void check_foreseen(tutti_comm *comm);
void set_number(const char *name, int value);

#define TEST(name) static void name(void **state __attribute__((unused)))
#define PLAY(...) scene_play(&(struct scene){.ranks = __VA_ARGS__})
#define CHECK_OK(call) ((call) == TUTTI_OK ? (void)0 : rank_fail("%s failed: %s", #call, tutti_last_error()))

#endif
