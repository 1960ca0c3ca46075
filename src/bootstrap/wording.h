/* Pieces of messages. */
#ifndef TUTTI_BOOTSTRAP_WORDING_H
#define TUTTI_BOOTSTRAP_WORDING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tutti.h"

/* What more than one party to the rendezvous may find. */
#define DIED_IN_INIT "rank %d exited or was killed during init"
#define GARBLED_IN_INIT "rank %d sent a garbled message during init"
#define OTHER_SIZE "rank %d joined with size %d, but rank %d with size %d"
#define JOINED_TWICE "rank %d joined twice: give each rank its own number, and each live communicator its own id"

enum { RANK_LIST_BYTES = 256, MOST_NAMED = 16 };

struct rank_list {
    int count;
    int first[MOST_NAMED];
};

void rank_list_add(struct rank_list *list, int rank);

/* "rank 1, rank 4 and rank 5"; a long list ends in "and 9 more". Returns `text`. */
const char *word_ranks(const struct rank_list *list, char text[RANK_LIST_BYTES]);

/* The same for the ranks that are not `present`. */
const char *word_absent_ranks(const bool *present, int size, char text[RANK_LIST_BYTES]);

/* Copies text that came from a peer, and may lack its end, into `room` bytes. */
void word_copy(char *text, size_t room, const void *data, size_t bytes);

/* A failure's status as it came from a peer; anything else becomes TUTTI_ERROR_PEER. */
tutti_status word_status(uint32_t number);

#endif
