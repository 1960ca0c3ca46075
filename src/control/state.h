/* A control after init, for control.c (its life and its thread), mail.c and collective.c. Each letter travels over a
 * connection of its own to the peer's door, so an idle rank holds one socket. */
#ifndef TUTTI_CONTROL_STATE_H
#define TUTTI_CONTROL_STATE_H

#include <pthread.h>
#include <sys/types.h>

#include "base/status.h"
#include "control/control.h"
#include "control/mailbox.h"
#include "control/process.h"
#include "sock/door.h"

enum { HOW_BYTES = 96, KEYS_KEPT = 256 };

struct peer {
    struct sock_address address;
    struct process *process;
    int pid, host;
    char host_name[32];
    /* Under the lock. */
    bool refused; /* its door was found shut */
    bool owed;    /* our failure has yet to reach it */
    bool gone, said_goodbye;
    char how[HOW_BYTES];
    char *failure; /* what it announced, or NULL */
};

struct derivation;

struct control {
    int rank, size, host_count;
    pid_t owner; /* in a forked child, the control is a copy with no thread */
    struct secret secret;
    uint64_t session;
    struct control_events events;
    struct door *door;
    pthread_t thread;
    atomic_bool leaving;

    pthread_mutex_t lock; /* never held during an event */
    pthread_cond_t news;
    struct mailbox mail[CONTROL_TAGS], collective_mail;
    uint64_t round;
    struct derivation *derivations;
    tutti_status failure; /* ours, once announced; it and the cause never change after that */
    char cause[STATUS_TEXT_BYTES];
    uint64_t keys[KEYS_KEPT], keys_heard; /* of the latest notices */
    int deaf_error; /* errno, while letters cannot be taken in */

    struct peer peers[];
};

struct derivation {
    struct derivation *next;
    struct secret members;
    uint64_t calls;
};

/* False in a forked child, where the second refuses the call. */
bool control_is_ours(const struct control *control);
tutti_status control_check_owner(const struct control *control);

/* One try at sending; it words nothing. Without the lock. */
enum sock_result mail_try(struct control *control, int peer, struct letter_head head, const void *body, size_t bytes,
                          int fd);

/* Tries until the letter is sent, the peer is gone (SOCK_CLOSED) or the deadline ends (SOCK_AGAIN). */
enum sock_result mail_post(struct control *control, int peer, struct letter_head head, const void *body, size_t bytes,
                           int fd, struct deadline deadline);

/* Words what mail_post() returned. */
tutti_status mail_post_failed(struct control *control, int peer, enum sock_result result, struct deadline deadline);

/* With the lock: words that a peer which is needed is gone. */
tutti_status mail_peer_gone(struct control *control, int peer);

/* With the lock: sleeps until there is news, for a slice of the deadline at most. Fails once the deadline has ended,
 * and warns once of a long wait, naming the ranks that are not `present` (any rank, for NULL). */
tutti_status mail_wait(struct control *control, const bool *present, struct deadline deadline, bool *warned);

#endif
