/* Letters that have arrived and are not yet read, oldest first. The owner of a mailbox guards it. */
#ifndef TUTTI_BOOTSTRAP_MAILBOX_H
#define TUTTI_BOOTSTRAP_MAILBOX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum letter_kind {
    LETTER_MAIL,      /* number: the tag */
    LETTER_GATHER,    /* body: the rank's bytes */
    LETTER_AGREE,     /* number: a status; body: its cause */
    LETTER_FAILURE,   /* number: a status; body: its cause */
    LETTER_NOTICE,    /* round: the key; body: the notice */
    LETTER_BALLOT,    /* round: its version; body: the lost */
    LETTER_SUCCESSOR, /* the sender has shrunk to another communicator */
    LETTER_LEAVE,     /* number: whether the sender may continue in another; body: how */
};

/* The head of every message after init. */
struct letter_head {
    uint64_t session;
    uint64_t round; /* counts the collective calls */
    uint32_t kind, number;
};

struct letter {
    struct letter *next;
    struct letter_head head;
    int sender;
    struct enclosure *enclosure; /* its descriptor, or NULL */
    bool enclosure_lost;
    size_t bytes;
    unsigned char body[];
};

struct mailbox {
    struct letter *first, *last;
};

/* Takes over `fd`, which may be -1, even if it returns NULL for lack of memory. */
struct letter *letter_create(const struct letter_head *head, int sender, const void *body, size_t bytes, int fd);

/* A descriptor that the caller owns, or -1 with errno set. The letter must have an enclosure. */
int letter_copy_descriptor(const struct letter *letter);

/* NULL is allowed. */
void letter_free(struct letter *letter);

void mailbox_add(struct mailbox *mailbox, struct letter *letter);

/* The oldest letter from `sender`, or from anyone if that is negative, of a round up to `round`; or NULL. */
struct letter *mailbox_take(struct mailbox *mailbox, int sender, uint64_t round);

bool mailbox_has(const struct mailbox *mailbox, int sender, uint64_t round);

void mailbox_empty(struct mailbox *mailbox);

#endif
