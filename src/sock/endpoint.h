/* Where a TCP listener can be found: a port, and the addresses of its host. It is plain bytes, for ids and messages. */
#ifndef TUTTI_SOCK_ENDPOINT_H
#define TUTTI_SOCK_ENDPOINT_H

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

#include "tutti.h"

enum { ENDPOINT_MAX_ADDRESSES = 8, ADDRESS_TEXT_BYTES = 56 };

struct endpoint {
    uint16_t port;
    uint8_t count;
    uint8_t wide;             /* bit i: address i is IPv6 */
    unsigned char packed[60]; /* the best address first */
};

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* This host's addresses, by NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY, with port 0. Unset, they are those of InfiniBand
 * interfaces and then of the others; failing that, of container bridges; failing that, the loopback. */
tutti_status endpoint_of_host(struct endpoint *endpoint);

/* Looks up a name or a numeric address. `origin` says in a failure where it came from. */
tutti_status endpoint_resolve(const char *origin, const char *host, int port, struct endpoint *endpoint);

/* Where to listen for callers who look this host up by a name, given what the name means here. Many hosts find their
 * own name on the loopback, or behind a NAT: unless one address is an outward interface's, endpoint_of_host() is added.
 */
tutti_status endpoint_add_outward(struct endpoint *endpoint);

/* Leaves out an address that is there already, or for which there is no room. */
void endpoint_add(struct endpoint *endpoint, const union address *address);

/* Address `index` with the port. Returns its length, or 0 past the last, whatever bytes the endpoint holds. */
socklen_t endpoint_address(const struct endpoint *endpoint, int index, union address *address);

bool address_is_loopback(const union address *address);
bool address_has_same_ip(const union address *one, const union address *other);

/* The name of this host's interface with that address, or "". Returns `name`. */
const char *address_interface(const union address *address, char name[IF_NAMESIZE]);

/* "10.0.0.1:4000" or "[fd00::1]:4000". Returns `text`. */
const char *address_text(const union address *address, char text[ADDRESS_TEXT_BYTES]);

/* The same for the first address. */
const char *endpoint_text(const struct endpoint *endpoint, char text[ADDRESS_TEXT_BYTES]);

#endif
