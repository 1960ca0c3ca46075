#include "plan/document.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CONTAINERS = 1 << 21, MAX_COMMAS = 1 << 23, SAFE_DIGITS = 19 };

struct parser {
    const struct plan *named;
    const char *at, *end;
    char *strings; /* where the next goes. None takes more room there than it has in the text */
    json_tokener *tokener;
    uint32_t line;
};

size_t byte_order_mark(const char *text, size_t bytes)
{
    return bytes >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

static void move_to(struct parser *p, const char *to)
{
    for (; p->at < to; p->at++)
        p->line += *p->at == '\n';
}

/* The next character outside spaces and comments, or EOF. */
static int peek(struct parser *p)
{
    for (; p->at < p->end; move_to(p, p->at + 1)) {
        const size_t left = p->end - p->at;
        const char *last = NULL;
        if (left >= 2 && memcmp(p->at, "//", 2) == 0)
            move_to(p, (last = memchr(p->at, '\n', left)) ? last : p->end - 1);
        else if (left >= 2 && memcmp(p->at, "/*", 2) == 0 && (last = memmem(p->at + 2, left - 2, "*/", 2)))
            move_to(p, last + 1);
        else if (!isspace((unsigned char)*p->at))
            return (unsigned char)*p->at;
    }
    return EOF;
}

static tutti_status refuse(const struct parser *p, enum json_tokener_error error)
{
    return plan_fail(p->named, p->line, "bad JSON: %s",
                     p->at == p->end ? "it ends too early" : json_tokener_error_desc(error));
}

static bool is_quote(int character)
{
    return character == '"' || character == '\'';
}

/* Of the string that begins here; or the end of the text. */
static const char *closing_quote(const struct parser *p)
{
    const char *end = p->at + 1;
    while (end < p->end && *end != *p->at)
        end += 1 + (*end == '\\' && end + 1 < p->end);
    return end;
}

/* A pass of its own, so that a text that is past a limit takes no memory and little time. */
static tutti_status check_size(struct parser p)
{
    uint32_t containers = 0, commas = 0;
    for (int next; (next = peek(&p)) != EOF; p.at += p.at < p.end) {
        if (is_quote(next))
            move_to(&p, closing_quote(&p));
        else if (next == ',' && ++commas > MAX_COMMAS)
            return plan_fail(p.named, p.line, "it is past the limit of %d values", MAX_COMMAS);
        else if ((next == '{' || next == '[') && ++containers > MAX_CONTAINERS)
            return plan_fail(p.named, p.line, "it is past the limit of %d objects and arrays", MAX_CONTAINERS);
    }
    return TUTTI_OK;
}

/* ---- Single values ---- */

static const char *keep(struct parser *p, const char *text, size_t length)
{
    char *kept = memcpy(p->strings, text, length);
    kept[length] = 0;
    p->strings += length + 1;
    return kept;
}

/* Has json-c decode the text up to `end`. */
static tutti_status decode(struct parser *p, const char *end, struct json *value)
{
    const size_t length = end - p->at;
    json_tokener_reset(p->tokener);
    json_object *decoded = json_tokener_parse_ex(p->tokener, keep(p, p->at, length), (int)length + 1);
    const enum json_tokener_error error = json_tokener_get_error(p->tokener);
    const bool whole = error == json_tokener_success && json_tokener_get_parse_end(p->tokener) >= length;
    p->strings -= length + 1;
    value->type = json_object_get_type(decoded);
    if (value->type == json_type_string) {
        value->text = keep(p, json_object_get_string(decoded), json_object_get_string_len(decoded));
    } else {
        const int64_t number = json_object_get_int64(decoded);
        value->is_negative = number < 0;
        value->number = number < 0 ? -(uint64_t)number : json_object_get_uint64(decoded);
        /* A script may write a size as 1e6. */
        if (value->type == json_type_double && json_object_get_double(decoded) == (double)number)
            value->type = json_type_int;
    }
    json_object_put(decoded);
    if (whole || end == p->end)
        move_to(p, end);
    return whole ? TUTTI_OK : refuse(p, error == json_tokener_success ? json_tokener_error_parse_unexpected : error);
}

static tutti_status read_string(struct parser *p, struct json *value)
{
    const char *end = closing_quote(p);
    if (end == p->end || memchr(p->at, '\\', end - p->at))
        return decode(p, end + (end < p->end), value);
    value->type = json_type_string;
    value->text = keep(p, p->at + 1, end - p->at - 1);
    move_to(p, end + 1);
    return TUTTI_OK;
}

static tutti_status read_word(struct parser *p, struct json *value)
{
    const char *end = p->at;
    bool is_plain = true;
    for (; end < p->end && (isalnum((unsigned char)*end) || *end == '-' || *end == '+' || *end == '.'); end++) {
        is_plain &= isdigit((unsigned char)*end) != 0;
        value->number = 10 * value->number + (*end - '0');
    }
    if (end == p->at)
        return refuse(p, json_tokener_error_parse_unexpected);
    if (!is_plain || end - p->at > SAFE_DIGITS)
        return decode(p, end, value);
    value->type = json_type_int;
    p->at = end;
    return TUTTI_OK;
}

/* ---- Objects and arrays ---- */

static tutti_status read_value(struct parser *p, int depth, struct json *value);

/* The capacity is the power of two at or above the count. */
static tutti_status read_item(struct parser *p, int depth, struct json *container)
{
    const uint32_t count = container->count;
    if (!(count & (count - 1))) {
        struct json *items = reallocarray(container->items, greatest(2 * (uint64_t)count, 1), sizeof *items);
        if (!items)
            return fail_system("cannot allocate the memory to read %.400s", p->named->path);
        container->items = items;
    }
    return read_value(p, depth + 1, &container->items[container->count++]);
}

static tutti_status read_key(struct parser *p, int depth, struct json *object)
{
    const tutti_status status =
        is_quote(peek(p)) ? read_item(p, depth, object) : refuse(p, json_tokener_error_parse_object_key_name);
    if (status != TUTTI_OK)
        return status;
    if (peek(p) != ':')
        return refuse(p, json_tokener_error_parse_object_key_sep);
    p->at++;
    return TUTTI_OK;
}

/* Equal keys stay in the order of the text. */
static int compare_keys(const void *left, const void *right)
{
    const struct json *a = left, *b = right;
    const int order = strcmp(a->text, b->text);
    return order ? order : (a->text > b->text) - (a->text < b->text);
}

static tutti_status read_container(struct parser *p, int depth, struct json *value)
{
    const bool is_object = *p->at == '{';
    const int closing = is_object ? '}' : ']';
    if (depth >= PLAN_MAX_NESTING)
        return refuse(p, json_tokener_error_depth);
    value->type = is_object ? json_type_object : json_type_array;
    for (p->at++; peek(p) != closing; p->at++) {
        tutti_status status = is_object ? read_key(p, depth, value) : TUTTI_OK;
        if (status != TUTTI_OK || (status = read_item(p, depth, value)) != TUTTI_OK)
            return status;
        if (peek(p) == closing)
            break;
        if (peek(p) != ',')
            return refuse(p, is_object ? json_tokener_error_parse_object_value_sep : json_tokener_error_parse_array);
    }
    p->at++;
    if (is_object && value->count)
        qsort(value->items, value->count / 2, 2 * sizeof *value->items, compare_keys);
    return TUTTI_OK;
}

static tutti_status read_value(struct parser *p, int depth, struct json *value)
{
    const int first = peek(p);
    *value = (struct json){.line = p->line};
    if (first == '{' || first == '[')
        return read_container(p, depth, value);
    return is_quote(first) ? read_string(p, value) : read_word(p, value);
}

/* ---- The whole ---- */

static tutti_status read_tree(const struct plan *named, const char *text, size_t bytes, struct json_tree *tree)
{
    *tree = (struct json_tree){0};
    struct parser p = {named, text + byte_order_mark(text, bytes), text + bytes, .line = 1};
    tutti_status status = check_size(p);
    if (status != TUTTI_OK)
        return status;
    p.strings = tree->strings = malloc(bytes + 1);
    p.tokener = json_tokener_new();
    status = p.strings && p.tokener ? read_value(&p, 0, &tree->root)
                                    : fail_system("cannot allocate the memory to read %.400s", named->path);
    if (p.tokener)
        json_tokener_free(p.tokener);
    if (status == TUTTI_OK && peek(&p) != EOF)
        return plan_fail(named, p.line, "bad JSON: there is more after its end");
    if (status == TUTTI_OK && tree->root.type != json_type_object)
        return plan_fail(named, tree->root.line, "bad JSON: it is not an object");
    return status;
}

void document_parse(struct document *document, const char *text, size_t bytes)
{
    document->status = read_tree(document->plan, text, bytes, &document->tree);
    document->root = document->status == TUTTI_OK ? &document->tree.root : NULL;
}

static void free_items(struct json *value)
{
    for (uint32_t i = 0; i < value->count; i++)
        free_items(&value->items[i]);
    if (value->count)
        free(value->items);
}

void json_free(struct json_tree *tree)
{
    free_items(&tree->root);
    free(tree->strings);
}

/* ---- Getters ---- */

/* The value of that key, or NULL; also if `object` is NULL or of another type. The key comes just before it. */
static const struct json *json_member(const struct json *object, const char *key)
{
    size_t after = 0; /* the keys before this one are no greater */
    for (size_t end = object && object->type == json_type_object ? object->count / 2 : 0; after < end;) {
        const size_t middle = (after + end) / 2;
        if (strcmp(object->items[2 * middle].text, key) <= 0)
            after = middle + 1;
        else
            end = middle;
    }
    return after && strcmp(object->items[2 * after - 2].text, key) == 0 ? &object->items[2 * after - 1] : NULL;
}

uint32_t line_of(const struct json *container)
{
    return container ? container->line : 0;
}

void document_fail_at(struct document *document, const struct json *container, const char *key, const char *format, ...)
{
    if (document->status != TUTTI_OK)
        return;
    char cause[STATUS_TEXT_BYTES / 2];
    FORMAT_ARGUMENTS(cause, format);
    const struct json *value = key ? json_member(container, key) : NULL;
    document->status = plan_fail(document->plan, line_of(value ? value - 1 : container), "%s", cause);
}

bool has_key(const struct json *object, const char *key)
{
    return json_member(object, key);
}

const struct json *get_value(struct document *document, const struct json *object, const char *key, json_type type)
{
    const struct json *value = json_member(object, key);
    if (!value)
        document_fail(document, object, "\"%s\" is missing", key);
    else if (value->type != type)
        document_fail_at(document, object, key, "\"%s\" has the type %s, not %s", key, json_type_to_name(value->type),
                         json_type_to_name(type));
    return document->status == TUTTI_OK ? value : NULL;
}

const char *get_text(struct document *document, const struct json *object, const char *key)
{
    const struct json *value = get_value(document, object, key, json_type_string);
    return value ? value->text : "";
}

bool get_boolean(struct document *document, const struct json *object, const char *key)
{
    const struct json *value = get_value(document, object, key, json_type_boolean);
    return value && value->number;
}

uint64_t get_number(struct document *document, const struct json *object, const char *key, uint64_t low, uint64_t high)
{
    const struct json *value = get_value(document, object, key, json_type_int);
    if (value && (value->is_negative || value->number < low || value->number > high))
        document_fail_at(document, object, key, "\"%s\" is %s%" PRIu64 "; it must be from %" PRIu64 " to %" PRIu64, key,
                         value->is_negative ? "-" : "", value->number, low, high);
    return value && document->status == TUTTI_OK ? value->number : low;
}

const struct json *get_array_if_any(struct document *document, const struct json *object, const char *key)
{
    const struct json *value = json_member(object, key);
    return value && value->type != json_type_null ? get_value(document, object, key, json_type_array) : NULL;
}

uint64_t get_number_or(struct document *document, const struct json *object, const char *key, uint64_t high,
                       uint64_t absent)
{
    return has_key(object, key) ? get_number(document, object, key, 0, high) : absent;
}

size_t count_items(const struct document *document, const struct json *array)
{
    return array && document->status == TUTTI_OK ? array->count : 0;
}

const struct json *get_item(struct document *document, const struct json *array, size_t index, json_type type)
{
    const struct json *item = index < count_items(document, array) ? &array->items[index] : NULL;
    if (!item || item->type != type)
        document_fail(document, array, "item %zu of this list must have the type %s", index, json_type_to_name(type));
    return document->status == TUTTI_OK ? item : NULL;
}

uint32_t get_index(struct document *document, const struct json *array, size_t index, uint64_t bound, const char *what)
{
    const struct json *item = get_item(document, array, index, json_type_int);
    if (item && (item->is_negative || item->number >= bound))
        document_fail(document, array, "there is no %s %s%" PRIu64 ": there are %" PRIu64, what,
                      item->is_negative ? "-" : "", item->number, bound);
    return item && document->status == TUTTI_OK ? (uint32_t)item->number : 0;
}
