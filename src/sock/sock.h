/* What both kinds of socket share: results, messages, and descriptors that a forked child does not inherit. A child's
 * copy would keep an address taken, and hide its parent's death from the other end. Any thread may call. */
#ifndef TUTTI_SOCK_SOCK_H
#define TUTTI_SOCK_SOCK_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* It covers everything that ranks say to each other. */
enum { WIRE_VERSION = 3 };

enum sock_result {
    SOCK_OK,
    SOCK_AGAIN,    /* nothing to read yet, or no room to write */
    SOCK_CLOSED,   /* nobody listens, or the other end hung up */
    SOCK_STRANGER, /* another user, no proof of the secret, or no message of ours */
    SOCK_ERROR,    /* see errno */
};

/* The one format of all that ranks say to each other. `bytes` of body follow it. The kind says what the other fields
 * mean. */
struct sock_message {
    uint32_t kind, number;
    uint64_t value, bytes;
};

/* Of a message that was received. */
static inline const void *message_body(const struct sock_message *message)
{
    return message + 1;
}

/* The head of a message whose body is `text`. */
static inline struct sock_message message_of_text(uint32_t kind, uint32_t number, uint64_t value, const char *text)
{
    return (struct sock_message){kind, number, value, strlen(text)};
}

/* As socket(), accept() and epoll_create(). The sockets are non-blocking and, over TCP, have TCP_NODELAY. Give each
 * descriptor back with sock_close(), never close(). */
int sock_open(int family, int type);
int sock_accept(int listener);
int sock_epoll(void);

/* Keeps errno, and allows -1. */
void sock_close(int fd);

/* For a connection that may be idle for hours, which firewalls would forget. */
void sock_keep_alive(int fd);

/* However the connection is closed, the other end then gets a reset. */
void sock_reset_on_close(int fd);

/* accept() reports a lack of descriptors even if nobody calls. Keeps errno. */
bool sock_has_caller(int listener);

#endif
