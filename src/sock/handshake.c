#include "sock/handshake.h"

#include <errno.h>
#include <sys/socket.h>

struct secret handshake_key(struct secret listener, uint64_t ticket)
{
    return secret_derive(secret_derive_text(listener, "ticket"), &ticket, sizeof ticket);
}

struct secret handshake_proof(const struct handshake *handshake, struct secret key, enum handshake_role role)
{
    /* The labels are the same in every wire version. */
    return secret_derive(secret_derive_text(key, role == ROLE_CALLER ? "caller" : "door"), handshake,
                         offsetof(struct handshake, answer.proof));
}

enum sock_result handshake_read(int connection, void *data, size_t bytes, size_t *got)
{
    ssize_t count = recv(connection, (char *)data + *got, bytes - *got, 0);
    if (count <= 0)
        return count < 0 && (errno == EAGAIN || errno == EINTR) ? SOCK_AGAIN : SOCK_CLOSED;
    *got = (*got + (size_t)count) % bytes;
    return *got ? SOCK_AGAIN : SOCK_OK;
}

bool handshake_write(int connection, const void *data, size_t bytes)
{
    return send(connection, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}
