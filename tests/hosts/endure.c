/* A launched rank that all-reduces until a call fails, then carries on with whoever is left, and says how it went. */
#include <stdio.h>
#include <unistd.h>

#include "tutti.h"

enum { MOST_RANKS = 4096 };

static tutti_status count_ranks(tutti_comm *comm, int *count)
{
    return tutti_all_reduce(comm, &(int){1}, count, 1, TUTTI_INT32, TUTTI_SUM, NULL);
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    tutti_comm *comm = NULL, *survivors = NULL;
    int count = 0, lost[MOST_RANKS];
    if (tutti_comm_create_from_env(NULL, &comm) != TUTTI_OK || count_ranks(comm, &count) != TUTTI_OK) {
        printf("no start: %s\n", tutti_last_error());
        tutti_comm_destroy(comm);
        return 1;
    }
    printf("started with %d\n", count);
    while (count_ranks(comm, &count) == TUTTI_OK)
        usleep(20000);
    printf("failed: %s\n", tutti_last_error());
    if (tutti_comm_agree_lost(comm, lost, &count) == TUTTI_OK &&
        tutti_comm_shrink(comm, lost, count, NULL, &survivors) == TUTTI_OK &&
        count_ranks(survivors, &count) == TUTTI_OK)
        printf("carried on with %d\n", count);
    else
        printf("gave up: %s\n", tutti_last_error());
    tutti_comm_destroy(survivors);
    tutti_comm_destroy(comm);
    return 0;
}
