#include "bootstrap/pmi.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "bootstrap/launchers.h"
#include "sock/local.h"
#include "sock/stream.h"

#define KEY "tutti-invitation"
#define REMEDY "NCCL_COMM_ID lets the hosts meet without PMI"

enum { LINE_BYTES = 1024, VALUE_BYTES = 256 };

_Static_assert(2 * sizeof(struct id_info) < VALUE_BYTES, "every PMI server takes values of 256 bytes");

struct exchange {
    int connection, rank;
    struct deadline deadline;
    char reply[LINE_BYTES];
};

/* MPI_Finalize may close the socket, and its number may then be reused. So what is known of it is kept. */
static atomic_int client, server; /* pids, or 0 */
static ino_t inode;

/* The socket, or -1. A wrapper may have closed it and left the variable, so it must be one end of a pair of sockets
 * that another process made. */
static int find_connection(void)
{
    const char *text = launcher_variable("PMI_FD");
    char *end = NULL;
    long fd = text ? strtol(text, &end, 10) : -1;
    struct sockaddr peer = {0};
    socklen_t bytes = sizeof peer;
    if (fd < 0 || fd != (int)fd || *end || getpeername((int)fd, &peer, &bytes) != 0 || peer.sa_family != AF_UNIX ||
        bytes > sizeof peer.sa_family)
        return -1;
    return local_peer_process((int)fd) == getpid() ? -1 : (int)fd;
}

static ino_t inode_of(int fd)
{
    struct stat file;
    return fd >= 0 && fstat(fd, &file) == 0 ? file.st_ino : 0;
}

bool pmi_is_connected(void)
{
    return client || pmi_server_process() || find_connection() >= 0;
}

int pmi_server_process(void)
{
    int connection = server ? -1 : find_connection();
    if (connection >= 0)
        server = local_peer_process(connection);
    return server;
}

/* ---- The protocol: a line of `name=value` words each way ---- */

/* Byte by byte, so as to take nothing that is for the program's MPI. */
static bool read_line(struct exchange *exchange)
{
    struct deadline early = deadline_after(LATE_AFTER, NULL);
    bool may_warn = early.end < exchange->deadline.end;
    for (size_t used = 0; used < sizeof exchange->reply;) {
        char *next = &exchange->reply[used];
        if (stream_receive(exchange->connection, next, 1, may_warn ? early : exchange->deadline)) {
            used++;
            if (*next != '\n')
                continue;
            *next = '\0';
            return true;
        }
        if (errno != ETIMEDOUT || !may_warn)
            return false;
        log_alert("rank %d has waited %.0f s for all ranks to reach PMI's barrier", exchange->rank,
                  deadline_waited(early));
        may_warn = false;
    }
    errno = EMSGSIZE;
    return false;
}

/* Copies what follows `name`, such as " rc=", in the reply; or "". Returns `value`. */
static const char *read_field(const struct exchange *exchange, const char *name, char value[VALUE_BYTES])
{
    const char *at = strstr(exchange->reply, name), *start = at ? at + strlen(name) : "";
    snprintf(value, VALUE_BYTES, "%.*s", (int)strcspn(start, " "), start);
    return value;
}

__attribute__((format(printf, 3, 4))) static tutti_status ask(struct exchange *exchange, const char *expected,
                                                              const char *format, ...)
{
    char line[LINE_BYTES], field[VALUE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    int bytes = vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    /* Only the command is quoted, since a value holds the secret. */
    int command = (int)strcspn(line, " \n");
    if (!stream_send(exchange->connection, line, (size_t)bytes, exchange->deadline) || !read_line(exchange)) {
        if (errno == ETIMEDOUT)
            return fail(TUTTI_ERROR_TIMEOUT,
                        "rank %d waited %.1f s for PMI to answer %.*s: check that every rank joins, or raise "
                        "TUTTI_TIMEOUT",
                        exchange->rank, deadline_waited(exchange->deadline), command, line);
        return fail(TUTTI_ERROR_SYSTEM, "PMI did not answer %.*s on rank %d (%m), as after MPI_Finalize; " REMEDY,
                    command, line, exchange->rank);
    }
    if (strcmp(read_field(exchange, "cmd=", field), expected) != 0 ||
        strtol(read_field(exchange, " rc=", field), NULL, 10) != 0)
        return fail(TUTTI_ERROR_SYSTEM, "PMI refused %.*s on rank %d (%.200s); " REMEDY, command, line, exchange->rank,
                    exchange->reply);
    return TUTTI_OK;
}

/* ---- Beside the program's MPI ---- */

typedef int mpi_initialized(int *flag);

/* NULL if no MPI is loaded. Python loads MPICH's and Intel's, which have this name, out of the global scope. */
static mpi_initialized *find_mpi(void)
{
    void *library = dlopen("libmpi.so.12", RTLD_LAZY | RTLD_NOLOAD);
    mpi_initialized *function = NULL;
    *(void **)&function = dlsym(library ? library : RTLD_DEFAULT, "MPI_Initialized");
    if (library)
        dlclose(library);
    return function;
}

/* Once it has, the session is MPI's to begin and end. */
static bool mpi_has_started(void)
{
    mpi_initialized *initialized = find_mpi();
    int flag = 0;
    return initialized && initialized(&flag) == 0 && flag;
}

/* mpiexec kills a job whose ranks exit without finalizing, and MPI_Init fails after that; so it waits for the exit. */
static void finalize(void)
{
    struct exchange exchange = {find_connection(), .deadline = deadline_after(5 * SECOND, NULL)};
    static const char line[] = "cmd=finalize\n";
    if (client == getpid() && inode_of(exchange.connection) == inode && !mpi_has_started() &&
        stream_send(exchange.connection, line, strlen(line), exchange.deadline))
        read_line(&exchange);
}

static tutti_status become_client(struct exchange *exchange)
{
    if (client)
        return fail(TUTTI_ERROR_USAGE, "rank %d, or its parent, has asked PMI before without success; " REMEDY,
                    exchange->rank);
    /* Slurm's server takes one init from a process, and one version of the protocol. */
    if (launcher_variable("SLURM_STEP_ID") && !launcher_variable("MPI_LOCALRANKID") && find_mpi())
        return fail(TUTTI_ERROR_UNSUPPORTED,
                    "rank %d cannot share srun's PMI with the program's MPI: use srun --mpi=pmix; " REMEDY,
                    exchange->rank);
    inode = inode_of(exchange->connection);
    client = getpid();
    if (mpi_has_started())
        return TUTTI_OK;
    tutti_status status = ask(exchange, "response_to_init", "cmd=init pmi_version=1 pmi_subversion=1\n");
    if (status == TUTTI_OK)
        atexit(finalize);
    return status;
}

/* ---- The id, in hexadecimal ---- */

static tutti_status publish(struct exchange *exchange, const char *space, const struct id_info *info)
{
    char value[VALUE_BYTES];
    for (size_t i = 0; i < sizeof *info; i++)
        snprintf(value + 2 * i, 3, "%02x", ((const unsigned char *)info)[i]);
    return ask(exchange, "put_result", "cmd=put kvsname=%s key=" KEY " value=%s\n", space, value);
}

static tutti_status fetch(struct exchange *exchange, const char *space, struct id_info *info)
{
    char value[VALUE_BYTES];
    tutti_status status = ask(exchange, "get_result", "cmd=get kvsname=%s key=" KEY "\n", space);
    if (status != TUTTI_OK)
        return status;
    if (strspn(read_field(exchange, " value=", value), "0123456789abcdef") != 2 * sizeof *info)
        return fail(TUTTI_ERROR_SYSTEM, "PMI gave rank %d a garbled address of rank 0; " REMEDY, exchange->rank);
    for (size_t i = 0; i < sizeof *info; i++)
        ((unsigned char *)info)[i] = (unsigned char)strtol((char[]){value[2 * i], value[2 * i + 1], 0}, NULL, 16);
    return TUTTI_OK;
}

tutti_status pmi_broadcast(int rank, struct id_info *info, struct deadline deadline)
{
    struct exchange exchange = {find_connection(), rank, .deadline = deadline};
    char space[VALUE_BYTES];
    tutti_status status = become_client(&exchange);
    if (status == TUTTI_OK)
        status = ask(&exchange, "my_kvsname", "cmd=get_my_kvsname\n");
    if (status != TUTTI_OK)
        return status;
    read_field(&exchange, " kvsname=", space);
    if (rank == 0)
        status = publish(&exchange, space, info);
    if (status == TUTTI_OK)
        status = ask(&exchange, "barrier_out", "cmd=barrier_in\n");
    return status == TUTTI_OK && rank != 0 ? fetch(&exchange, space, info) : status;
}
