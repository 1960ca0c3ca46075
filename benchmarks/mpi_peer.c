/* Lets `tutti bench --vs` time MPI's float32 sum on host memory, in the same run and with the same checks as Tutti's.
 * Build it with `mpicc -O2 -shared -fPIC`, and start the benchmark with mpirun. */
#include <limits.h>
#include <mpi.h>
#include <stddef.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 4, FLOAT32 = 7, SUM = 0 };

struct id {
    char bytes[128];
};

#ifdef OPEN_MPI
const char tutti_peer_name[] = "Open MPI";
#define VERSION (OMPI_MAJOR_VERSION * 10000 + OMPI_MINOR_VERSION * 100 + OMPI_RELEASE_VERSION)
#else
const char tutti_peer_name[] = "MPI";
#define VERSION (MPI_VERSION * 10000 + MPI_SUBVERSION * 100)
#endif

int ncclGetVersion(int *version)
{
    *version = VERSION;
    return SUCCESS;
}

int ncclGetUniqueId(struct id *id)
{
    return SUCCESS;
}

/* MPI ends the job itself when a call fails. */
int ncclCommInitRank(void **comm, int ranks, struct id id, int rank)
{
    int size = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    return size == ranks ? SUCCESS : INVALID_ARGUMENT;
}

int ncclAllReduce(const void *send, void *recv, size_t count, int type, int op, void *comm, void *stream)
{
    if (type != FLOAT32 || op != SUM || count > INT_MAX)
        return INVALID_ARGUMENT;
    MPI_Allreduce(send == recv ? MPI_IN_PLACE : send, recv, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    return SUCCESS;
}

int ncclCommDestroy(void *comm)
{
    MPI_Finalize();
    return SUCCESS;
}

int ncclCommGetAsyncError(void *comm, int *result)
{
    return *result = SUCCESS;
}

int ncclGroupStart(void)
{
    return SUCCESS;
}

int ncclGroupEnd(void)
{
    return SUCCESS;
}
