/* A job that loses ranks and carries on. Each step sums a 1 from every rank, and the ranks that are named on the
 * command line die, one a step, from step 1 on.
 *
 *     tutti run -n 4 --keep-going survive 2 0
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include <tutti.h>

enum { STEPS = 5 };

static void require(tutti_status status)
{
    if (status != TUTTI_OK) {
        fprintf(stderr, "%s\n", tutti_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Replaces a communicator that has failed. A further death may fail the shrink on some ranks only, so they agree once
 * more before they trust it. */
static tutti_comm *recover(tutti_comm *comm)
{
    int *lost = malloc((size_t)tutti_comm_size(comm) * sizeof *lost);
    int count = 0, before = -1;
    tutti_comm *survivors = NULL;
    tutti_status status = TUTTI_OK;
    for (require(tutti_comm_agree_lost(comm, lost, &count)); count != before;) {
        tutti_comm_destroy(survivors);
        status = tutti_comm_shrink(comm, lost, before = count, NULL, &survivors);
        require(tutti_comm_agree_lost(comm, lost, &count));
    }
    require(status);
    free(lost);
    tutti_comm_destroy(comm);
    return survivors;
}

int main(int argc, char **argv)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.backend = TUTTI_BACKEND_CPU;
    tutti_comm *comm = NULL;
    require(tutti_comm_create_from_env(&options, &comm));
    const int name = tutti_comm_rank(comm);

    int total = 0;
    for (int step = 0; step < STEPS;) {
        if (step > 0 && step < argc && strtol(argv[step], NULL, 10) == name)
            raise(SIGKILL);
        int one = 1, sum = 0;
        if (tutti_all_reduce(comm, &one, &sum, 1, TUTTI_INT32, TUTTI_SUM, NULL) == TUTTI_OK) {
            total += sum;
            step++;
            continue;
        }
        /* A death in the middle of a call may let some ranks finish it. All take up the state of the one furthest on.
         */
        int state[2] = {step, total};
        do
            comm = recover(comm);
        while (tutti_all_reduce(comm, (int[]){step, total}, state, 2, TUTTI_INT32, TUTTI_MAX, NULL) != TUTTI_OK);
        step = state[0];
        total = state[1];
    }
    printf("rank %d ends as rank %d of %d, with a total of %d\n", name, tutti_comm_rank(comm), tutti_comm_size(comm),
           total);
    tutti_comm_destroy(comm);
    return EXIT_SUCCESS;
}
