/* A launched rank. Rank 0 sends rank 1 two numbers, the second when its input ends, and then all leave. */
#include <stdio.h>

#include "tutti.h"

static tutti_status pass(tutti_comm *comm, int number)
{
    const int rank = tutti_comm_rank(comm);
    if (rank == 0)
        return tutti_send(comm, &number, 1, TUTTI_INT32, 1, NULL);
    number = 0;
    const tutti_status status = rank == 1 ? tutti_recv(comm, &number, 1, TUTTI_INT32, 0, NULL) : TUTTI_OK;
    printf("got %d\n", number);
    return status;
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    tutti_comm *comm = NULL;
    tutti_status status = tutti_comm_create_from_env(NULL, &comm);
    if (status == TUTTI_OK)
        status = pass(comm, 1);
    if (status == TUTTI_OK && tutti_comm_rank(comm) != 1)
        getchar();
    if (status == TUTTI_OK)
        status = pass(comm, 2);
    tutti_comm_destroy(comm);
    return status != TUTTI_OK;
}
