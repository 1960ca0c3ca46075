/* A job that loses ranks, shrinks, takes in replacements and carries on. Each step sums a 1 from every rank, and the
 * ranks that are named on the command line die, one a step, from step 1 on.
 *
 *     tutti run -n 4 --keep-going replace 2 0
 *
 * Here rank 0 starts each replacement itself. In a cluster a scheduler would, and would bring it the ticket. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <tutti.h>

enum { STEPS = 5, MOST_RANKS = 256 };

struct lost {
    int ranks[MOST_RANKS], count;
};

struct ticket {
    tutti_id id;
    int rank;
};

/* A newcomer has zeros, so all take up the greatest. */
struct state {
    int step, total, full_size;
};

static void require(tutti_status status)
{
    if (status != TUTTI_OK) {
        fprintf(stderr, "%s\n", tutti_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Collective among the survivors. */
static struct lost agree(tutti_comm *comm)
{
    struct lost lost;
    require(tutti_comm_agree_lost(comm, lost.ranks, &lost.count));
    return lost;
}

/* As in survive.c, from the first agreement on. */
static tutti_comm *shrink(tutti_comm *comm, struct lost lost)
{
    tutti_comm *survivors = NULL;
    tutti_status status = TUTTI_OK;
    for (int before = -1; lost.count != before; lost = agree(comm)) {
        tutti_comm_destroy(survivors);
        status = tutti_comm_shrink(comm, lost.ranks, before = lost.count, NULL, &survivors);
    }
    require(status);
    tutti_comm_destroy(comm);
    return survivors;
}

/* The id holds the job's secret, so it travels through a pipe and not as an argument. */
static void start_replacement(const char *program, const struct ticket *ticket)
{
    int ends[2];
    if (pipe(ends) != 0 || write(ends[1], ticket, sizeof *ticket) != sizeof *ticket)
        exit(EXIT_FAILURE);
    if (fork() == 0) {
        dup2(ends[0], STDIN_FILENO);
        execlp(program, program, "--join", (char *)NULL);
        _exit(EXIT_FAILURE);
    }
    close(ends[0]);
    close(ends[1]);
}

/* Adds one rank if it can. A death may fail the grow on some members only, so they take the grown communicator only if
 * all have it and none is lost. If they drop it, the newcomer has no quorum, and exits. */
static tutti_comm *grow(tutti_comm *comm, const char *program)
{
    struct ticket ticket = {.rank = tutti_comm_size(comm)};
    if (tutti_comm_rank(comm) == 0) {
        require(tutti_comm_grow_id(comm, &ticket.id));
        start_replacement(program, &ticket);
    }
    tutti_comm *grown = NULL;
    int all_have_it = tutti_comm_grow(comm, NULL, ticket.rank + 1, NULL, &grown) == TUTTI_OK;
    const tutti_status status = tutti_all_reduce(comm, &all_have_it, &all_have_it, 1, TUTTI_INT32, TUTTI_MIN, NULL);
    const struct lost lost = agree(comm);
    if (status != TUTTI_OK || lost.count) {
        tutti_comm_destroy(grown);
        return shrink(comm, lost);
    }
    tutti_comm_destroy(all_have_it ? comm : grown);
    return all_have_it ? grown : comm;
}

/* Ends with all ranks there, and in one state. */
static tutti_comm *restore(tutti_comm *comm, struct state *state, const char *program)
{
    for (;;) {
        struct state latest;
        if (tutti_all_reduce(comm, state, &latest, 3, TUTTI_INT32, TUTTI_MAX, NULL) != TUTTI_OK) {
            comm = shrink(comm, agree(comm));
            continue;
        }
        *state = latest;
        if (tutti_comm_size(comm) == state->full_size)
            return comm;
        comm = grow(comm, program);
    }
}

int main(int argc, char **argv)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.backend = TUTTI_BACKEND_CPU;
    tutti_comm *comm = NULL;
    struct state state = {0};
    struct ticket ticket;
    int name = -1;
    if (argc == 2 && strcmp(argv[1], "--join") == 0) {
        if (fread(&ticket, sizeof ticket, 1, stdin) != 1)
            return EXIT_FAILURE;
        require(tutti_comm_create(&ticket.id, ticket.rank, ticket.rank + 1, &options, &comm));
        comm = restore(comm, &state, argv[0]);
    } else {
        require(tutti_comm_create_from_env(&options, &comm));
        name = tutti_comm_rank(comm);
        state.full_size = tutti_comm_size(comm);
        if (state.full_size > MOST_RANKS)
            return EXIT_FAILURE;
    }

    while (state.step < STEPS) {
        if (name >= 0 && state.step > 0 && state.step < argc && strtol(argv[state.step], NULL, 10) == name)
            raise(SIGKILL);
        int one = 1, sum = 0;
        if (tutti_all_reduce(comm, &one, &sum, 1, TUTTI_INT32, TUTTI_SUM, NULL) == TUTTI_OK) {
            state.total += sum;
            state.step++;
        } else {
            comm = restore(comm, &state, argv[0]);
        }
    }
    printf("%s ends as rank %d of %d, with a total of %d\n", name < 0 ? "a replacement" : "a first rank",
           tutti_comm_rank(comm), tutti_comm_size(comm), state.total);
    /* The launcher ends the job when its own ranks have exited. */
    fflush(stdout);
    require(tutti_barrier(comm, NULL));
    tutti_comm_destroy(comm);
    return EXIT_SUCCESS;
}
