/* Messages that have arrived and are not yet read, oldest first. The owner of a queue guards it. */
#ifndef TUTTI_BOOTSTRAP_QUEUE_H
#define TUTTI_BOOTSTRAP_QUEUE_H

#include <stdbool.h>

#include "sock/message.h"

struct stored_message {
    struct stored_message *next;
    int sender;
    struct shared_fd *fd; /* its descriptor, or NULL */
    bool fd_lost;         /* one was sent, but could not be kept */
    struct sock_message head;
    unsigned char body[];
};

/* It starts zeroed. */
struct message_queue {
    struct stored_message *first, *last;
};

/* Takes over `fd`, which may be -1, even if it returns NULL for lack of memory. */
struct stored_message *stored_message_create(int sender, struct sock_message head, const void *body, int fd);

/* A descriptor that the caller owns, or -1 with errno set. The message must have one. */
int stored_message_copy_fd(const struct stored_message *message);

/* NULL is allowed. */
void stored_message_free(struct stored_message *message);

void queue_add(struct message_queue *queue, struct stored_message *message);

/* The oldest message from `sender`, or from anyone if that is negative, with a value up to `most`; or NULL. */
struct stored_message *queue_take(struct message_queue *queue, int sender, uint64_t most);

void queue_empty(struct message_queue *queue);

#endif
