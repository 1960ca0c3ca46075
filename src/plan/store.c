#include "plan/store.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#define GPU_PAGE_BYTES (2 * MIB)
#define LEAST_LOADED_BYTES (512 * KIB)

struct keyed_program {
    uint64_t key;
    struct program program;
};

struct stored_code {
    struct program program;
    char code[];
};

struct program_store {
    void *by_key, *by_code; /* trees of search.h */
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

void store_destroy(struct program_store *store)
{
    if (!store)
        return;
    tdestroy(store->by_key, free);
    tdestroy(store->by_code, free);
    free(store);
}

static int compare_keys(const void *left, const void *right)
{
    const struct keyed_program *a = left, *b = right;
    return (a->key > b->key) - (a->key < b->key);
}

static int compare_code(const void *left, const void *right)
{
    const struct stored_code *a = left, *b = right;
    const uint32_t shapes[2][3] = {{a->program.blocks, a->program.instructions, a->program.terms},
                                   {b->program.blocks, b->program.instructions, b->program.terms}};
    const int order = memcmp(shapes[0], shapes[1], sizeof *shapes);
    return order ? order : memcmp(a->code, b->code, program_bytes(a->program));
}

const struct program *store_find(const struct program_store *store, uint64_t key)
{
    struct keyed_program *const *found = tfind(&(struct keyed_program){.key = key}, &store->by_key, compare_keys);
    return found ? &(*found)->program : NULL;
}

static tutti_status take_room(struct program_store *store, bool is_loaded, struct program *program)
{
    const uint64_t bytes = round_up(program_bytes(*program), PROGRAM_ALIGNMENT);
    if (store->used[is_loaded] + bytes > store->room[is_loaded])
        return fail(is_loaded ? TUTTI_ERROR_UNSUPPORTED : TUTTI_ERROR_INTERNAL,
                    "the plans in use need more than the %" PRIu64 " KiB that %s ones have for their programs",
                    store->room[is_loaded] / KIB, is_loaded ? "loaded" : "built-in");
    program->offset = store->end;
    store->end += bytes;
    store->used[is_loaded] += bytes;
    return TUTTI_OK;
}

static tutti_status place(struct program_store *store, bool is_loaded, struct program *program, const void *code,
                          bool *is_new)
{
    struct stored_code *copy = malloc(sizeof *copy + program_bytes(*program));
    if (!copy)
        return fail_system("cannot allocate a program");
    copy->program = *program;
    memcpy(copy->code, code, program_bytes(*program));
    struct stored_code *const *same = tfind(copy, &store->by_code, compare_code);
    tutti_status status = same ? TUTTI_OK : take_room(store, is_loaded, &copy->program);
    if (status == TUTTI_OK && !same && !tsearch(copy, &store->by_code, compare_code))
        status = fail_system("cannot allocate a program");
    program->offset = (same ? *same : copy)->program.offset;
    if (!(*is_new = status == TUTTI_OK && !same))
        free(copy);
    return status; // NOLINT(clang-analyzer-unix.Malloc): the tree has it
}

tutti_status store_add(struct program_store *store, uint64_t key, bool is_loaded, struct program *program,
                       const void *code, bool *is_new)
{
    const tutti_status status = place(store, is_loaded, program, code, is_new);
    if (status != TUTTI_OK)
        return status;
    struct keyed_program *keyed = malloc(sizeof *keyed);
    if (keyed) {
        *keyed = (struct keyed_program){key, *program};
        if (tsearch(keyed, &store->by_key, compare_keys))
            return TUTTI_OK; // NOLINT(clang-analyzer-unix.Malloc): the tree has it
    }
    free(keyed);
    return fail_system("cannot allocate a program");
}
