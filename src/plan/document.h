/* A JSON file whose faults are reported with their line. After the first fault, the getters give harmless values, so a
 * reader need only look at `status` before it uses one as an index.
 *
 * The tree takes 16 bytes for each value. json-c's own keeps no lines and takes nearly 800 bytes for an empty object,
 * so it only decodes escapes, words and fractions here. Like json-c, this takes comments, single quotes and a comma
 * before a closing bracket, and of two equal keys the later counts. */
#ifndef TUTTI_PLAN_DOCUMENT_H
#define TUTTI_PLAN_DOCUMENT_H

#include <json-c/json.h>

#include "plan/plan.h"

struct json {
    union {
        uint64_t number; /* an integer's magnitude, which saturates, or a boolean */
        const char *text;
        struct json *items; /* an object's are each key and then its value, in the order of strcmp() */
    };
    uint32_t count;     /* of the items */
    uint32_t line : 28; /* where it begins */
    uint32_t type : 3;  /* a json_type */
    uint32_t is_negative : 1;
};

struct json_tree {
    struct json root; /* an object */
    char *strings;
};

struct document {
    const struct plan *plan; /* names the file */
    struct json_tree tree;   /* the caller frees it */
    const struct json *root; /* NULL if the text is faulty */
    tutti_status status;
};

void document_parse(struct document *document, const char *text, size_t bytes);
void json_free(struct json_tree *tree);

/* Its length, or 0 if the text has none. */
size_t byte_order_mark(const char *text, size_t bytes);

/* Where an object or an array begins. */
uint32_t line_of(const struct json *container);

/* At the line of the object's key, or without one, of the container. */
__attribute__((cold, format(printf, 4, 5))) void
document_fail_at(struct document *document, const struct json *container, const char *key, const char *format, ...);
#define document_fail(document, container, ...) document_fail_at(document, container, NULL, __VA_ARGS__)

bool has_key(const struct json *object, const char *key);

/* Each requires the key. An absent array is NULL, and has no items. */
const struct json *get_value(struct document *document, const struct json *object, const char *key, json_type type);
const char *get_text(struct document *document, const struct json *object, const char *key);
bool get_boolean(struct document *document, const struct json *object, const char *key);
uint64_t get_number(struct document *document, const struct json *object, const char *key, uint64_t low, uint64_t high);

/* These do not. */
const struct json *get_array_if_any(struct document *document, const struct json *object, const char *key);
uint64_t get_number_or(struct document *document, const struct json *object, const char *key, uint64_t high,
                       uint64_t absent);

/* 0 after a fault, which so ends every loop. */
size_t count_items(const struct document *document, const struct json *array);
const struct json *get_item(struct document *document, const struct json *array, size_t index, json_type type);
uint32_t get_index(struct document *document, const struct json *array, size_t index, uint64_t bound, const char *what);

#endif
