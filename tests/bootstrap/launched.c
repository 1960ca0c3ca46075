#include "launched.h"

#include <ftw.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

void launched_clear(void)
{
    char host[64] = "";
    if (getenv("NCCL_HOSTID"))
        snprintf(host, sizeof host, "NCCL_HOSTID=%s", getenv("NCCL_HOSTID"));
    clearenv();
    launched_set("HOME=/dev/null TMPDIR=/dev/null NCCL_SOCKET_IFNAME=lo %s", host);
}

void launched_set(const char *format, ...)
{
    char all[1024], name[64], value[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(all, sizeof all, format, arguments);
    va_end(arguments);
    int used = 0;
    for (const char *rest = all; sscanf(rest, " %63[^=]=%127s%n", name, value, &used) == 2; rest += used)
        setenv(name, value, 1);
}

const char *launched_secret(void)
{
    static char text[17];
    struct secret secret;
    CHECK_OK(secret_create(&secret));
    snprintf(text, sizeof text, "%016" PRIx64, secret.words[0]);
    rank_broadcast(text, sizeof text, 0);
    return text;
}

int launched_reserve_port(int *port)
{
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_EQUAL(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    CHECK_EQUAL(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    *port = ntohs(address.sin_port);
    return fd;
}

int launched_port(void)
{
    int port = 0;
    if (rank_self() == 0)
        launched_reserve_port(&port);
    rank_broadcast(&port, sizeof port, 0);
    return port;
}

int launched_meet(void)
{
    struct launch launch;
    struct bootstrap *bootstrap = NULL;
    CHECK_OK(bootstrap_from_environment(&launch));
    CHECK(launch.rank == rank_self() && launch.size == rank_count());
    CHECK_OK(bootstrap_join(&launch.id, launch.rank, launch.size, NULL, ample(), &bootstrap));
    party_check_gather(bootstrap, launch.rank, launch.size);
    int hosts = bootstrap_host_count(bootstrap);
    rank_barrier();
    bootstrap_leave(bootstrap, "left");
    return hosts;
}

static int socket_option(int fd, int name)
{
    int value = 0;
    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

void launched_await_listeners(int count)
{
    rank_case("waiting to have %d TCP listeners", count);
    for (int found = -1; found != count; rank_sleep(0.002)) {
        found = 0;
        for (int fd = 0; fd < 256; fd++)
            found += socket_option(fd, SO_ACCEPTCONN) && socket_option(fd, SO_DOMAIN) != AF_UNIX;
    }
}

const char *launched_make_folder(void)
{
    static char folder[32];
    snprintf(folder, sizeof folder, "/tmp/tutti-test-XXXXXX");
    CHECK(rank_self() != 0 || (mkdtemp(folder) && chmod(folder, 01777) == 0));
    rank_broadcast(folder, sizeof folder, 0);
    return folder;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place)
{
    (void)file, (void)kind, (void)place;
    return remove(path);
}

void launched_remove_folder(const char *folder)
{
    rank_barrier();
    CHECK(rank_self() != 0 || nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}
