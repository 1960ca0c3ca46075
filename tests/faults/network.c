#include "faults/network.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "faults/faults.h"

enum { PORTS = 1 << 16, MOST_DESCRIPTORS = 256 };

static struct network {
    atomic_uint cut, rejected; /* a bit for each host */
    atomic_uint connections;
    struct {
        atomic_char host;
        atomic_uint connection;
    } ports[PORTS];
} *network;

static char own_host;
static bool clock_stands;

void network_start(void)
{
    if (network)
        munmap(network, sizeof *network);
    network = mmap(NULL, sizeof *network, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (network == MAP_FAILED)
        abort();
    network->connections = 1;
}

void network_enter(char host, bool hides_pauses)
{
    own_host = host;
    clock_stands = hides_pauses;
    setenv("NCCL_HOSTID", (char[]){host, '\0'}, 1);
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
}

void network_cut(char host)
{
    network->cut |= 1U << (host - 'a');
}

void network_reject(char host)
{
    network->rejected |= 1U << (host - 'a');
    network_cut(host);
}

void network_heal(void)
{
    network->cut = 0;
    network->rejected = 0;
}

unsigned network_connections(void)
{
    return network->connections;
}

/* 0 unless it is a TCP socket. */
static int port_of(int fd, bool remote_end)
{
    struct sockaddr_in address = {0};
    socklen_t bytes = sizeof address;
    const int result = remote_end ? getpeername(fd, (struct sockaddr *)&address, &bytes)
                                  : getsockname(fd, (struct sockaddr *)&address, &bytes);
    return result == 0 && address.sin_family == AF_INET ? ntohs(address.sin_port) : 0;
}

static bool is_far(int port)
{
    return network->ports[port].host && network->ports[port].host != own_host;
}

static bool crosses(unsigned hosts, int port)
{
    return is_far(port) && hosts & (1U << (own_host - 'a') | 1U << (network->ports[port].host - 'a'));
}

int __real_listen(int fd, int backlog), __wrap_listen(int fd, int backlog);
int __real_connect(int fd, const struct sockaddr *to, socklen_t bytes);
int __wrap_connect(int fd, const struct sockaddr *to, socklen_t bytes);
int __real_clock_gettime(clockid_t clock, struct timespec *now),
    __wrap_clock_gettime(clockid_t clock, struct timespec *now);

static void note_port(int fd, unsigned connection)
{
    const int error = errno, port = port_of(fd, false);
    if (port) {
        network->ports[port].host = own_host;
        network->ports[port].connection = connection;
    }
    errno = error;
}

int __wrap_listen(int fd, int backlog)
{
    note_port(fd, 0);
    return __real_listen(fd, backlog);
}

int __wrap_connect(int fd, const struct sockaddr *to, socklen_t bytes)
{
    if (to->sa_family != AF_INET)
        return __real_connect(fd, to, bytes);
    const int port = ntohs(((const struct sockaddr_in *)to)->sin_port);
    if (crosses(network->cut, port)) {
        errno = crosses(network->rejected, port) ? ECONNREFUSED : EHOSTUNREACH;
        return -1;
    }
    /* Bound first, so that no two connections share a port. */
    CHECK_EQUAL(
        bind(fd,
             (struct sockaddr *)&(struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)},
             sizeof(struct sockaddr_in)),
        0);
    note_port(fd, network->connections++);
    return __real_connect(fd, to, bytes);
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    if (clock != CLOCK_BOOTTIME || !clock_stands)
        return __real_clock_gettime(clock, now);
    *now = (struct timespec){.tv_sec = 1};
    return 0;
}

/* With no seed, those that cross a cut. It works on copies, since the library may close a descriptor at any time. That
 * race is the point, so it makes system calls that ThreadSanitizer does not see. */
static int reset_some(uint64_t *seed, int percent, unsigned first)
{
    int count = 0;
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        const int copy = port_of(fd, true) ? (int)syscall(SYS_dup, fd) : -1;
        if (copy < 0)
            continue;
        const int far = port_of(copy, true), near = port_of(copy, false);
        const bool is_recent = network->ports[far].connection >= first || network->ports[near].connection >= first;
        if (seed ? is_far(far) && is_recent && draw(seed, 100) < (uint64_t)percent : crosses(network->cut, far))
            count +=
                syscall(SYS_connect, copy, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)) == 0;
        syscall(SYS_close, copy);
    }
    return count;
}

void network_enforce_cuts(void)
{
    if (network->cut)
        reset_some(NULL, 0, 0);
}

int network_reset(uint64_t *seed, int percent, unsigned first)
{
    return reset_some(seed, percent, first);
}
