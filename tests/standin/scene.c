#include "standin/scene.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/backend.h"

enum { MOST_WORDS = 100003 };

void set_number(const char *name, int value)
{
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 1);
}

static bool has_words(const char *text, const char *words)
{
    for (const char *end; text && *words; words = *end ? end + 3 : end) {
        end = strstr(words, "...") ? strstr(words, "...") : strchr(words, 0);
        text = memmem(text, strlen(text), words, end - words);
    }
    return text;
}

static void arrange(const struct scene *scene)
{
    char settings[1024], *rest;
    snprintf(settings, sizeof settings, "NCCL_SOCKET_IFNAME=lo %s", scene->settings ? scene->settings : "");
    for (char *name = strtok_r(settings, "=", &rest); name; name = strtok_r(NULL, "=", &rest))
        setenv(name, strtok_r(NULL, " ", &rest), 1);
    if (scene->per_host)
        set_number("NCCL_HOSTID", rank_self() / scene->per_host);
    if (scene->arrange)
        scene->arrange(rank_self());
}

static void check_sums(tutti_comm *comm)
{
    const uint32_t size = rank_count(), most = size > 16 ? 4099 : MOST_WORDS;
    uint32_t *words = malloc(most * sizeof *words), *buffer = memory_alloc(MEMORY_DEVICE, most * sizeof *words);
    void *stream = stream_create();
    rank_barrier();
    for (uint32_t count = most; count; count /= 200) {
        for (uint32_t i = 0; i < count; i++)
            words[i] = (i + 1) * (rank_self() + 1);
        stream_copy(stream, buffer, words, count * sizeof *words);
        CHECK_OK(tutti_all_reduce(comm, buffer, buffer, count, TUTTI_UINT32, TUTTI_SUM, stream));
        stream_copy(stream, words, buffer, count * sizeof *words);
        CHECK_OK(tutti_comm_synchronize(comm));
        for (uint32_t i = 0; i < count; i++)
            CHECK_EQUAL(words[i], (i + 1) * (size * (size + 1) / 2));
    }
    rank_barrier();
    stream_destroy(stream);
    memory_free(MEMORY_DEVICE, buffer, most * sizeof *words);
    free(words);
}

/* `tutti explain` must speak of what a communicator on the first GPUs gets. */
void check_foreseen(tutti_comm *comm)
{
    struct domain_path path;
    CHECK_OK(paths_predict(comm->device, comm->size, &path));
    CHECK_EQUAL(path.link, comm->machine.domain.link);
    CHECK_EQUAL(path.uneven, comm->machine.domain.uneven);
    CHECK_EQUAL(path.port_rate, comm->machine.domain.port_rate);
}

void check_destroy_beside_a_waiting_kernel(tutti_comm *comm)
{
    tutti_comm *child;
    CHECK_OK(tutti_comm_split(comm, 0, 0, NULL, &child));
    if (comm->rank == 0)
        CHECK_OK(tutti_barrier(comm, NULL));
    rank_barrier();
    CHECK_OK(tutti_comm_destroy(child));
    rank_barrier();
    if (comm->rank == 1)
        CHECK_OK(tutti_barrier(comm, NULL));
    CHECK_OK(tutti_comm_synchronize(comm));
}

static void check_warners(const struct scene *scene, bool leads_process)
{
    atomic_int *warners = rank_shared();
    rank_barrier();
    if (leads_process && has_words(tutti_last_warning(), scene->warning ? scene->warning : "which is slower"))
        atomic_fetch_add(warners, 1);
    rank_barrier();
    if (atomic_load(warners) != scene->warners)
        rank_fail("%d processes warned, not %d; the last here: %s", *warners, scene->warners, tutti_last_warning());
}

static void play_rank(const void *argument)
{
    const struct scene *scene = argument;
    const int rank = rank_self();
    const bool leads_process = scene->per_process <= 1 || rank % scene->per_process == 0;
    if (leads_process)
        arrange(scene);
    rank_barrier();
    tutti_id id;
    if (rank == 0)
        CHECK_OK(tutti_id_create(&id));
    rank_broadcast(&id, sizeof id, 0);
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.device = scene->gpu_of ? scene->gpu_of(rank) : scene->per_host ? rank % scene->per_host : rank;
    tutti_comm *comm = NULL;
    if (scene->error) {
        CHECK(tutti_comm_create(&id, rank, scene->ranks, &options, &comm) != TUTTI_OK);
        if (!has_words(tutti_last_error(), scene->error))
            rank_fail("\"%s\" lacks \"%s\"", tutti_last_error(), scene->error);
        tutti_comm_destroy(comm);
        return;
    }
    CHECK_OK(tutti_comm_create(&id, rank, scene->ranks, &options, &comm));
    CHECK_EQUAL(comm->paths.placement.cluster.domains, scene->domains ? scene->domains : 1);
    CHECK_EQUAL(comm->paths.placement.path, scene->path);
    CHECK_EQUAL(comm->paths.domains[comm->paths.placement.domain].link, scene->link);
    check_warners(scene, leads_process);
    backend_enter(options.device);
    if (scene->check)
        scene->check(comm);
    check_sums(comm);
    CHECK_OK(tutti_comm_destroy(comm));
}

void scene_play(const struct scene *scene)
{
    ranks_run(&(struct ranks){play_rank, scene->ranks, scene, scene->per_process, .seconds = 300});
}
