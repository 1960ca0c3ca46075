/* A JSON text as a tree with lines, in 16 bytes for each value. json-c's own tree keeps no lines and takes nearly 800
 * bytes for an empty object, so it only decodes escapes, words and fractions here. Like json-c, this takes comments,
 * single quotes and a comma before a closing bracket, and of two equal keys the later counts. */
#ifndef TUTTI_PLAN_JSON_H
#define TUTTI_PLAN_JSON_H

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

/* Its length, or 0 if the text has none. */
size_t byte_order_mark(const char *text, size_t bytes);

/* `named` names the file in messages. Free the tree in any case. */
tutti_status json_read(const struct plan *named, const char *text, size_t bytes, struct json_tree *tree);
void json_free(struct json_tree *tree);

/* The value of that key, or NULL; also if `object` is NULL or of another type. The key comes just before it. */
const struct json *json_member(const struct json *object, const char *key);

#endif
