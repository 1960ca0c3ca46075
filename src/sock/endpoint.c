#include "sock/endpoint.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/settings.h"

/* Where address `index` begins among the packed bytes. */
static size_t offset_of(const struct endpoint *endpoint, int index)
{
    size_t at = 0;
    for (int i = 0; i < index; i++)
        at += endpoint->wide >> i & 1 ? sizeof(struct in6_addr) : sizeof(struct in_addr);
    return at;
}

socklen_t endpoint_address(const struct endpoint *endpoint, int index, union address *address)
{
    memset(address, 0, sizeof *address);
    if (index >= endpoint->count || index >= ENDPOINT_MAX_ADDRESSES ||
        offset_of(endpoint, index + 1) > sizeof endpoint->packed)
        return 0;
    const size_t at = offset_of(endpoint, index);
    if (!(endpoint->wide >> index & 1)) {
        address->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(endpoint->port)};
        memcpy(&address->v4.sin_addr, endpoint->packed + at, sizeof(struct in_addr));
        return sizeof address->v4;
    }
    address->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(endpoint->port)};
    memcpy(&address->v6.sin6_addr, endpoint->packed + at, sizeof(struct in6_addr));
    return sizeof address->v6;
}

bool address_has_same_ip(const union address *one, const union address *other)
{
    return one->any.sa_family == other->any.sa_family &&
           (one->any.sa_family == AF_INET6 ? IN6_ARE_ADDR_EQUAL(&one->v6.sin6_addr, &other->v6.sin6_addr)
                                           : one->v4.sin_addr.s_addr == other->v4.sin_addr.s_addr);
}

static bool has_address(const struct endpoint *endpoint, const union address *address)
{
    union address held;
    for (int i = 0; endpoint_address(endpoint, i, &held); i++)
        if (address_has_same_ip(&held, address))
            return true;
    return false;
}

void endpoint_add(struct endpoint *endpoint, const union address *address)
{
    const bool wide = address->any.sa_family == AF_INET6;
    const size_t at = offset_of(endpoint, endpoint->count),
                 bytes = wide ? sizeof(struct in6_addr) : sizeof(struct in_addr);
    if (has_address(endpoint, address) || endpoint->count == ENDPOINT_MAX_ADDRESSES ||
        at + bytes > sizeof endpoint->packed)
        return;
    memcpy(endpoint->packed + at, wide ? (const void *)&address->v6.sin6_addr : &address->v4.sin_addr, bytes);
    endpoint->wide |= (uint8_t)(wide << endpoint->count++);
}

bool address_is_loopback(const union address *address)
{
    if (address->any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
    return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

const char *address_interface(const union address *address, char name[IF_NAMESIZE])
{
    struct ifaddrs *all;
    name[0] = '\0';
    if (getifaddrs(&all) != 0)
        return name;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next)
        if (each->ifa_addr && address_has_same_ip(address, (const union address *)each->ifa_addr))
            snprintf(name, IF_NAMESIZE, "%s", each->ifa_name);
    freeifaddrs(all);
    return name;
}

const char *address_text(const union address *address, char text[ADDRESS_TEXT_BYTES])
{
    char ip[INET6_ADDRSTRLEN] = "";
    if (address->any.sa_family == AF_INET6)
        snprintf(text, ADDRESS_TEXT_BYTES, "[%s]:%d", inet_ntop(AF_INET6, &address->v6.sin6_addr, ip, sizeof ip),
                 ntohs(address->v6.sin6_port));
    else
        snprintf(text, ADDRESS_TEXT_BYTES, "%s:%d", inet_ntop(AF_INET, &address->v4.sin_addr, ip, sizeof ip),
                 ntohs(address->v4.sin_port));
    return text;
}

const char *endpoint_text(const struct endpoint *endpoint, char text[ADDRESS_TEXT_BYTES])
{
    union address first;
    endpoint_address(endpoint, 0, &first);
    return address_text(&first, text);
}

/* ---- The choice of interfaces ---- */

static int wanted_family(void)
{
    const char *text = setting_text(SETTING_SOCKET_FAMILY);
    if (text && strcasecmp(text, "AF_INET") == 0)
        return AF_INET;
    if (text && strcasecmp(text, "AF_INET6") == 0)
        return AF_INET6;
    if (text)
        setting_complain(SETTING_SOCKET_FAMILY);
    return AF_UNSPEC;
}

/* The list is NCCL's: prefixes with commas between them, after `^` to exclude and `=` for whole names. */
static bool is_listed(const char *name, const char *list)
{
    bool excludes = *list == '^';
    list += excludes;
    bool whole = *list == '=';
    for (list += whole; *(list += strspn(list, ", ")); list += strcspn(list, ", ")) {
        size_t length = strcspn(list, ", ");
        if (strncmp(name, list, length) == 0 && (!whole || !name[length]))
            return !excludes;
    }
    return excludes;
}

/* A link-local address means nothing without the number that the other host gives its own interface. */
static bool is_usable(const struct ifaddrs *interface, int family)
{
    const union address *address = (const union address *)interface->ifa_addr;
    return address && address->any.sa_family == family && interface->ifa_flags & IFF_RUNNING &&
           !(family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr));
}

/* Of loopback addresses it takes one, and only if there is nothing else. */
static void add_interfaces(struct endpoint *endpoint, const struct ifaddrs *all, const char *list, int wanted)
{
    static const int families[] = {AF_INET, AF_INET6};
    for (int pass = 0; pass < 4; pass++) {
        int family = families[pass % 2];
        bool loopback = pass >= 2;
        for (const struct ifaddrs *one = all; one && !(loopback && endpoint->count); one = one->ifa_next)
            if ((wanted == AF_UNSPEC || wanted == family) && is_usable(one, family) && is_listed(one->ifa_name, list) &&
                address_is_loopback((const union address *)one->ifa_addr) == loopback)
                endpoint_add(endpoint, (const union address *)one->ifa_addr);
    }
}

static tutti_status refuse_interfaces(const struct ifaddrs *all, const char *list, int family)
{
    char names[256] = "";
    size_t used = 0;
    for (const struct ifaddrs *one = all; one && used < sizeof names; one = one->ifa_next)
        if (is_usable(one, AF_INET) || is_usable(one, AF_INET6))
            used += (size_t)snprintf(names + used, sizeof names - used, "%s%s (IPv%d)", used ? ", " : "", one->ifa_name,
                                     is_usable(one, AF_INET) ? 4 : 6);
    return fail(TUTTI_ERROR_USAGE, "no network interface%s%.100s is up and has an address%s; this host has %s",
                list ? " that matches NCCL_SOCKET_IFNAME=" : "", list ? list : "",
                family == AF_UNSPEC ? "" : " of NCCL_SOCKET_FAMILY", used ? names : "none");
}

tutti_status endpoint_of_host(struct endpoint *endpoint)
{
    *endpoint = (struct endpoint){0};
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0)
        return fail_system("cannot list the network interfaces");
    const char *list = setting_text(SETTING_SOCKET_IFNAME);
    int family = wanted_family();
    add_interfaces(endpoint, all, list ? list : "ib", family);
    if (!list)
        add_interfaces(endpoint, all, "^lo,docker,virbr,br-,veth", family);
    if (!list && !endpoint->count)
        add_interfaces(endpoint, all, "^", family);
    tutti_status status = endpoint->count ? TUTTI_OK : refuse_interfaces(all, list, family);
    freeifaddrs(all);
    return status;
}

tutti_status endpoint_resolve(const char *origin, const char *host, int port, struct endpoint *endpoint)
{
    *endpoint = (struct endpoint){.port = (uint16_t)port};
    struct addrinfo *all = NULL;
    int error =
        getaddrinfo(host, NULL, &(struct addrinfo){.ai_family = wanted_family(), .ai_socktype = SOCK_STREAM}, &all);
    if (error)
        return fail(TUTTI_ERROR_USAGE, "%s: cannot find the host '%.255s': %s", origin, host, gai_strerror(error));
    for (const struct addrinfo *one = all; one; one = one->ai_next) {
        /* To a caller the wildcard address means the loopback, and nobody is to listen at it. */
        union address address = {.v6 = {0}};
        memcpy(&address, one->ai_addr, one->ai_addrlen);
        if (one->ai_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr))
            address.v6.sin6_addr = in6addr_loopback;
        if (one->ai_family == AF_INET && address.v4.sin_addr.s_addr == htonl(INADDR_ANY))
            address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        endpoint_add(endpoint, &address);
    }
    freeaddrinfo(all);
    return TUTTI_OK;
}

tutti_status endpoint_add_outward(struct endpoint *endpoint)
{
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0)
        return fail_system("cannot list the network interfaces");
    bool is_outward = false;
    for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
        const union address *address = (const union address *)one->ifa_addr;
        is_outward |= (is_usable(one, AF_INET) || is_usable(one, AF_INET6)) && !address_is_loopback(address) &&
                      has_address(endpoint, address);
    }
    freeifaddrs(all);
    struct endpoint own = {0};
    tutti_status status = is_outward ? TUTTI_OK : endpoint_of_host(&own);
    union address address;
    for (int i = 0; endpoint_address(&own, i, &address); i++)
        endpoint_add(endpoint, &address);
    return status;
}
