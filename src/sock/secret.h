/* The secret that the ranks of a communicator share, and what is derived from it. */
#ifndef TUTTI_SOCK_SECRET_H
#define TUTTI_SOCK_SECRET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tutti.h"

struct secret {
    uint64_t words[2];
};

tutti_status secret_create(struct secret *secret);

/* Its time does not tell how much is the same. */
bool secret_equals(struct secret a, struct secret b);

/* SipHash-2-4 of the data under the secret: the result tells nothing about the secret. */
uint64_t secret_hash(struct secret secret, const void *data, size_t bytes);

/* The same with SipHash's 128-bit output: a new secret, which tells nothing about the old one or its hashes. */
struct secret secret_derive(struct secret secret, const void *data, size_t bytes);
struct secret secret_derive_text(struct secret secret, const char *text);

#endif
