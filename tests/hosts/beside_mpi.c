/* beside_mpi first|last: a program that uses MPI too, and starts it before or after it makes two communicators. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "tutti.h"

int main(int argc, char **argv)
{
    int first = argc > 1 && strcmp(argv[1], "first") == 0, ours = 0, theirs = 0;
    if (first)
        MPI_Init(NULL, NULL);
    for (int i = 0; i < 2; i++) {
        tutti_comm *comm = NULL;
        if (tutti_comm_create_from_env(NULL, &comm) != TUTTI_OK ||
            tutti_all_reduce(comm, &(int){1}, &ours, 1, TUTTI_INT32, TUTTI_SUM, NULL) != TUTTI_OK) {
            fprintf(stderr, "%s\n", tutti_last_error());
            return 1;
        }
        tutti_comm_destroy(comm);
    }
    if (!first)
        MPI_Init(NULL, NULL);
    MPI_Allreduce(&(int){1}, &theirs, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
    printf("%d and %d\n", ours, theirs);
    return 0;
}
