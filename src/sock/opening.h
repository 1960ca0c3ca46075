/* What tcp_door.c and tcp_dial.c share. A connection opens with four messages, the same in every wire version:
 *
 *   the caller's hello, the door's answer with its proof, the caller's proof, and one byte of welcome.
 *
 * A caller that has reached the door by several addresses sends its proof on one only. */
#ifndef TUTTI_SOCK_OPENING_H
#define TUTTI_SOCK_OPENING_H

#include "sock/tcp.h"

#define OPENING_MAGIC "Tutti\r\n"

struct hello {
    char magic[8];
    uint32_t version;
    int32_t sender;
    uint64_t ticket;
    struct secret challenge;
    unsigned char note[TCP_NOTE_BYTES];
};

struct answer {
    uint32_t version, unused;
    struct secret challenge, proof;
};

struct opening {
    struct hello hello;
    struct answer answer;
    struct secret proof;
};

/* Of everything before the answer's proof. `role` is "door" or "caller". */
struct secret opening_proof(const struct opening *opening, struct secret key, const char *role);

/* Reads on from `*got`, and never past `bytes`. SOCK_OK, with `*got` 0 again, once all are there. */
enum sock_result opening_read(int connection, void *data, size_t bytes, size_t *got);

/* A new connection has room for these few bytes. */
bool opening_write(int connection, const void *data, size_t bytes);

/* As socket(), accept() and epoll_create(), for tcp_close(). */
int tcp_socket(int family);
int tcp_accept(int listener);
int tcp_epoll(void);

#endif
