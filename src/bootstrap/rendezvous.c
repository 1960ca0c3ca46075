#include "bootstrap/rendezvous.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/settings.h"

_Static_assert(sizeof(struct join_hello) <= LOCAL_MAX_BYTES, "a hello is one datagram");

struct roster *roster_create(int size)
{
    struct secret session;
    struct roster *roster = secret_create(&session) == TUTTI_OK ? calloc(1, roster_bytes(size)) : NULL;
    if (roster)
        roster->session = session.words[0];
    return roster;
}

const char *roster_absent(const struct roster *roster, int size, char text[RANK_LIST_BYTES])
{
    struct rank_list absent = {0};
    for (int rank = 0; rank < size; rank++)
        if (!roster->entries[rank].process.pid)
            rank_list_add(&absent, rank);
    return text_ranks(&absent, text);
}

enum sock_result rendezvous_send(const struct joiner *joiner, int connection, struct sock_message head,
                                 const void *body, int fd)
{
    return local_send(connection, &joiner->address, &(struct local_parts){joiner->rank, 0, head, body, fd});
}

void rendezvous_send_text(const struct joiner *joiner, int connection, enum rendezvous_kind kind, tutti_status status,
                          const char *text)
{
    rendezvous_send(joiner, connection, message_of_text(kind, status, 0, text), text, -1);
}

uint64_t rendezvous_host(struct secret secret)
{
    const char *host = setting_text(SETTING_HOSTID);
    return host ? secret_hash(secret, host, strlen(host)) : 0;
}

/* The user as the host knows it: in rootless containers, different users are all root. */
static uint64_t outer_user(void)
{
    uint64_t user = geteuid();
    FILE *map = fopen("/proc/self/uid_map", "re");
    for (char line[128], *at = NULL; map && fgets(line, sizeof line, map);) {
        uint64_t inside = strtoull(line, &at, 10), outside = strtoull(at, &at, 10);
        if (user - inside < strtoull(at, NULL, 10)) {
            user += outside - inside;
            break;
        }
    }
    if (map)
        fclose(map);
    return user;
}

/* Local sockets admit one user, so each user's ranks meet apart, and count as a host. With no server, all users and
 * played hosts come to one address, to be told that it cannot work. */
struct local_address rendezvous_local_address(const struct id_info *info)
{
    const struct secret secret = id_secret(info);
    if (info->server == SERVER_NONE)
        return local_address(secret, -1);
    const uint64_t host[] = {rendezvous_host(secret), outer_user()};
    return local_address(secret_derive(secret, host, sizeof host), -1);
}

struct local_address rendezvous_job_address(const struct id_info *info)
{
    return local_address((struct secret){{info->ticket, outer_user()}}, -1);
}

struct secret rendezvous_listener_secret(struct secret secret, int rank)
{
    return secret_derive(secret_derive_text(secret, "listener"), &rank, sizeof rank);
}
