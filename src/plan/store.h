/* Where a rank's programs lie in its heap. A graph may hold on to one, so none is ever moved or dropped; and allocating
 * could wait for a running kernel, so the store never grows. Instead it has room from the start for every program of
 * the built-in plans, which loaded plans cannot take. Calls whose code is the same share one copy. */
#ifndef TUTTI_PLAN_STORE_H
#define TUTTI_PLAN_STORE_H

#include "plan/plan.h"

struct program_store;

/* The size of a store that keeps `built_in` bytes for the built-in plans. */
uint64_t store_bytes(uint64_t built_in);

/* `offset` is its place in the heap. Destroying NULL is allowed. */
tutti_status store_create(uint32_t offset, uint64_t built_in, struct program_store **store);
void store_destroy(struct program_store *store);

/* NULL, or a program that is valid as long as the store. */
const struct program *store_find(const struct program_store *store, uint64_t key);

/* Gives the program its offset, and records it under a key that is not in use. The caller copies the code to the
 * heap if `*is_new`. Only a loaded plan can find the store full, which is TUTTI_ERROR_UNSUPPORTED. */
tutti_status store_add(struct program_store *store, uint64_t key, bool is_loaded, struct program *program,
                       const void *code, bool *is_new);

#endif
