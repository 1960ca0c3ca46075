#include "plan/store.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#define GPU_PAGE_BYTES (2 * MIB)
#define LEAST_LOADED_BYTES (512 * KIB)

/* Of those with the same code, only the first has a copy of it, after this struct. */
struct stored_program {
    uint64_t key;
    struct program program;
    const void *code;
};

struct program_store {
    void *by_key, *by_code; /* trees of search.h; the first owns the entries */
    uint32_t end;
    uint64_t room[2], used[2]; /* of built-in plans, and of loaded ones */
};

uint64_t store_bytes(uint64_t built_in)
{
    return round_up(built_in + LEAST_LOADED_BYTES, GPU_PAGE_BYTES);
}

tutti_status store_create(uint32_t offset, uint64_t built_in, struct program_store **store)
{
    if (!(*store = malloc(sizeof **store)))
        return fail_system("cannot allocate a store of programs");
    **store = (struct program_store){.end = offset, .room = {built_in, store_bytes(built_in) - built_in}};
    return TUTTI_OK;
}

static void keep_entry(void *entry)
{
    (void)entry;
}

void store_destroy(struct program_store *store)
{
    if (!store)
        return;
    tdestroy(store->by_code, keep_entry);
    tdestroy(store->by_key, free);
    free(store);
}

static int compare_keys(const void *left, const void *right)
{
    const struct stored_program *a = left, *b = right;
    return (a->key > b->key) - (a->key < b->key);
}

static int compare_code(const void *left, const void *right)
{
    const struct stored_program *a = left, *b = right;
    const uint32_t shapes[2][3] = {{a->program.blocks, a->program.instructions, a->program.terms},
                                   {b->program.blocks, b->program.instructions, b->program.terms}};
    const int order = memcmp(shapes[0], shapes[1], sizeof *shapes);
    return order ? order : memcmp(a->code, b->code, program_bytes(a->program));
}

const struct program *store_find(const struct program_store *store, uint64_t key)
{
    struct stored_program *const *found = tfind(&(struct stored_program){.key = key}, &store->by_key, compare_keys);
    return found ? &(*found)->program : NULL;
}

/* A failure leaves the store as it was: code that it lists must be in the heap. */
tutti_status store_add(struct program_store *store, uint64_t key, bool is_loaded, struct program *program,
                       const void *code, bool *is_new)
{
    struct stored_program *const *same =
        tfind(&(struct stored_program){.program = *program, .code = code}, &store->by_code, compare_code);
    const uint64_t bytes = same ? 0 : program_bytes(*program), room = round_up(bytes, PROGRAM_ALIGNMENT);
    if (store->used[is_loaded] + room > store->room[is_loaded])
        return fail(is_loaded ? TUTTI_ERROR_UNSUPPORTED : TUTTI_ERROR_INTERNAL,
                    "the plans in use need more than the %" PRIu64 " KiB that %s ones have for their programs",
                    store->room[is_loaded] / KIB, is_loaded ? "loaded" : "built-in");
    struct stored_program *entry = malloc(sizeof *entry + bytes);
    if (!entry)
        return fail_system("cannot allocate a program");
    program->offset = same ? (*same)->program.offset : store->end;
    *entry = (struct stored_program){key, *program, memcpy(entry + 1, code, bytes)};
    if (!tsearch(entry, &store->by_key, compare_keys) || (!same && !tsearch(entry, &store->by_code, compare_code))) {
        tdelete(entry, &store->by_key, compare_keys);
        free(entry);
        return fail_system("cannot allocate a program");
    }
    store->end += room;
    store->used[is_loaded] += room;
    *is_new = !same;
    return TUTTI_OK; // NOLINT(clang-analyzer-unix.Malloc): the tree has it
}
