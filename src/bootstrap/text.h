/* Pieces of error messages: lists of ranks, and what a peer has sent. */
#ifndef TUTTI_BOOTSTRAP_TEXT_H
#define TUTTI_BOOTSTRAP_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "sock/sock.h"

enum { RANK_LIST_BYTES = 256, MOST_NAMED = 16 };

struct rank_list {
    int count;
    int first[MOST_NAMED];
};

void rank_list_add(struct rank_list *list, int rank);

/* "rank 1, rank 4 and rank 5"; a long list ends in "and 9 more". Returns `text`. */
const char *text_ranks(const struct rank_list *list, char text[RANK_LIST_BYTES]);

/* The body of a message that was received, cut to fit. Returns `text`. */
const char *text_of_body(const struct sock_message *message, char text[STATUS_TEXT_BYTES]);

/* A failure's status as it came from a peer; anything else becomes TUTTI_ERROR_PEER. */
tutti_status received_status(uint32_t number);

#endif
