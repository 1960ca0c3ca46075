/* Messages, with descriptors, between the processes of one user on one host, over abstract Unix sockets. Every message
 * opens with the wire version and proof of the secret. No call blocks or writes to the log: the caller knows which rank
 * is meant, and so words the fault. */
#ifndef TUTTI_SOCK_SOCK_H
#define TUTTI_SOCK_SOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "sock/secret.h"

/* WIRE_VERSION covers everything that ranks say to each other. */
enum { WIRE_VERSION = 2, SOCK_MAX_BYTES = 4096 + 64 };

enum sock_result {
    SOCK_OK,
    SOCK_AGAIN,    /* nothing to read yet, or no room to write */
    SOCK_CLOSED,   /* nobody listens, or the other end hung up */
    SOCK_STRANGER, /* another user, no proof of the secret, or no message of ours */
    SOCK_ERROR,    /* see errno */
};

/* Anyone on the host can see the name, which tells nothing about the proof. */
struct sock_address {
    struct secret name, proof;
};

/* Addresses, and this opening of each message, are the same in every wire version, so that releases which cannot work
 * together can at least say so. */
struct sock_opening {
    struct secret proof;
    uint32_t version;
    int32_t sender;
};

struct sock_message {
    struct sock_opening opening;
    unsigned char data[SOCK_MAX_BYTES];
    size_t bytes;
    int fd;       /* the receiver's to close, or -1 */
    bool fd_lost; /* one was sent, but this process may open no more */
};

/* What to send: the head and then the body, and a descriptor or -1. */
struct sock_parts {
    int sender;
    const void *head, *body;
    size_t head_bytes, body_bytes;
    int fd;
};

struct sock_address sock_address(struct secret secret, int number);

/* SOCK_AGAIN: the address is taken. */
enum sock_result sock_listen(const struct sock_address *address, int *listener);
enum sock_result sock_accept(int listener, int *connection);
enum sock_result sock_connect(const struct sock_address *address, int *connection);

/* accept() reports a lack of descriptors even if nobody calls. Keeps errno. */
bool sock_has_caller(int listener);

/* The pid at the other end, or that of the listener if it has yet to accept; 0 if unknown. */
int sock_peer_process(int connection);

/* The address is that of the listener, whichever way the message goes. */
enum sock_result sock_send(int connection, const struct sock_address *address, const struct sock_parts *parts);
enum sock_result sock_receive(int connection, const struct sock_address *address, struct sock_message *message);

/* One message over a connection of its own. After SOCK_OK it reaches the listener, even if this process ends. */
enum sock_result sock_post(const struct sock_address *address, const struct sock_parts *parts);

/* Makes the other end's later sends fail. What it has sent can still be read. */
void sock_stop_reading(int connection);

/* Hangs up, even if a forked child holds a copy. Keeps errno, and allows -1. */
void sock_close(int connection);

#endif
