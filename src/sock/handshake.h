/* How the two ends of a TCP connection prove the secret to each other: a challenge and a response each way, so the
 * secret never crosses the wire and a recording is of no use. What follows is neither signed nor encrypted. The four
 * steps are the same in every wire version:
 *
 *   the caller's hello, the listener's answer with its proof, the caller's proof, and one byte of welcome.
 *
 * A caller that has reached the listener by several addresses sends its proof on one only. */
#ifndef TUTTI_SOCK_HANDSHAKE_H
#define TUTTI_SOCK_HANDSHAKE_H

#include "sock/secret.h"
#include "sock/sock.h"

#define HANDSHAKE_MAGIC "Tutti\r\n"

enum { HANDSHAKE_NOTE_BYTES = 32 };

struct handshake_hello {
    char magic[8];
    uint32_t version;
    int32_t sender;
    uint64_t ticket;
    struct secret challenge;
    unsigned char note[HANDSHAKE_NOTE_BYTES];
};

struct handshake_answer {
    uint32_t version, unused;
    struct secret challenge, proof;
};

struct handshake {
    struct handshake_hello hello;
    struct handshake_answer answer;
    struct secret proof;
};

/* A listener has one secret, and each caller a ticket: any number, which tells the listener's owner what the connection
 * is for. This is the key for that ticket, and for no other. */
struct secret handshake_key(struct secret listener, uint64_t ticket);

/* Of everything before the answer's proof. */
enum handshake_role { ROLE_LISTENER, ROLE_CALLER };
struct secret handshake_proof(const struct handshake *handshake, struct secret key, enum handshake_role role);

/* Reads on from `*got`, and never past `bytes`. SOCK_OK, with `*got` 0 again, once all are there. */
enum sock_result handshake_read(int connection, void *data, size_t bytes, size_t *got);

/* A new connection has room for these few bytes. */
bool handshake_write(int connection, const void *data, size_t bytes);

#endif
