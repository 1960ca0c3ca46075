/* Messages, with descriptors, between the processes of one user on one host, over abstract Unix sockets. Each travels
 * in an envelope with the wire version and proof of the secret. No call blocks or writes to the log: the caller knows
 * which rank is meant, and so reports the fault. */
#ifndef TUTTI_SOCK_LOCAL_H
#define TUTTI_SOCK_LOCAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "sock/secret.h"
#include "sock/sock.h"

enum { LOCAL_MAX_BYTES = 4096 }; /* of a body */

/* Anyone on the host can see the name, which tells nothing about the proof. */
struct local_address {
    struct secret name, proof;
};

/* Addresses, and the envelope, are the same in every wire version, so that releases which cannot work
 * together can at least say so. */
struct local_envelope {
    struct secret proof;
    uint32_t version;
    int32_t sender;
};

/* As it was received. Of another wire version, only the envelope can be read. */
struct local_message {
    struct local_envelope envelope;
    uint64_t session;
    struct sock_message head;
    unsigned char body[LOCAL_MAX_BYTES];
    int fd;       /* the receiver's to close, or -1 */
    bool fd_lost; /* one was sent, but this process may open no more */
};

/* What to send. */
struct local_parts {
    int sender;
    uint64_t session; /* tells apart those who have held the address; 0 during init */
    struct sock_message head;
    const void *body;
    int fd; /* or -1 */
};

struct local_address local_address(struct secret secret, int number);

/* SOCK_AGAIN: the address is taken. The listener is for sock_close(), and connections are for local_close(). */
enum sock_result local_listen(const struct local_address *address, int *listener);
enum sock_result local_accept(int listener, int *connection);
enum sock_result local_connect(const struct local_address *address, int *connection);

/* The pid at the other end, or that of the listener if it has yet to accept; 0 if unknown. */
int local_peer_process(int connection);

/* The address is that of the listener, whichever way the message goes. */
enum sock_result local_send(int connection, const struct local_address *address, const struct local_parts *parts);
enum sock_result local_receive(int connection, const struct local_address *address, struct local_message *message);

/* One message over a connection of its own. After SOCK_OK it reaches the listener, even if this process ends. */
enum sock_result local_post(const struct local_address *address, const struct local_parts *parts);

/* Hangs up, even if a forked child holds a copy. Keeps errno, and allows -1. */
void local_close(int connection);

#endif
