#include "plan/document.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* json-c takes several hundred bytes for each container, and some 70 for any other value. */
enum { MAX_CONTAINERS = 1 << 21, MAX_COMMAS = 1 << 23 };

/* json-c keeps no lines. But the nth bracket that opens in the text is the nth container of a walk through the tree. */
struct brackets {
    const char *at, *end;
    uint32_t line;
    const char *string; /* the latest, past its quote */
};

static void skip_past(struct brackets *b, const char *ending, bool escapes)
{
    const size_t length = strlen(ending);
    for (; (size_t)(b->end - b->at) >= length && memcmp(b->at, ending, length) != 0; b->at++) {
        b->line += *b->at == '\n';
        b->at += escapes && *b->at == '\\' && b->end - b->at > 1;
    }
    b->at += least(length, b->end - b->at);
    b->line += *ending == '\n';
}

/* Moves past the next of `marks` that is outside strings and comments, and returns it; or 0 at the end. */
static int next_mark(struct brackets *b, const char *marks)
{
    while (b->at < b->end) {
        const int c = (unsigned char)*b->at++;
        b->line += c == '\n';
        if (c == '"') {
            b->string = b->at;
            skip_past(b, "\"", true);
        } else if (c == '/' && b->at < b->end) {
            skip_past(b, *b->at++ == '*' ? "*/" : "\n", false);
        } else if (c > ' ' && strchr(marks, c)) {
            return c;
        }
    }
    return 0;
}

static void note_lines(json_object *value, struct brackets *brackets)
{
    const bool is_array = json_object_is_type(value, json_type_array);
    if (!is_array && !json_object_is_type(value, json_type_object))
        return;
    next_mark(brackets, "{[");
    json_object_set_userdata(value, (void *)((uintptr_t)(brackets->end - brackets->at) << 32 | brackets->line), NULL);
    for (size_t i = 0; is_array && i < json_object_array_length(value); i++)
        note_lines(json_object_array_get_idx(value, i), brackets);
    for (struct lh_entry *entry = is_array ? NULL : lh_table_head(json_object_get_object(value)); entry;
         entry = lh_entry_next(entry))
        note_lines(lh_entry_v(entry), brackets);
}

static uint32_t line_at(const char *text, size_t offset)
{
    uint32_t line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n';
    return line;
}

size_t byte_order_mark(const char *text, size_t bytes)
{
    return bytes >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

void document_parse(struct document *document, const char *text, size_t bytes)
{
    const size_t mark = byte_order_mark(text, bytes);
    text += mark;
    bytes -= mark;
    document->end = text + bytes;
    struct brackets brackets = {text, text + bytes, 1, NULL};
    for (uint32_t containers = 0, commas = 0, found; (found = next_mark(&brackets, "{[,"));) {
        if (found == ',' ? ++commas > MAX_COMMAS : ++containers > MAX_CONTAINERS) {
            document->status =
                plan_fail(document->plan, brackets.line, "it is past the limit of %d %s",
                          found == ',' ? MAX_COMMAS : MAX_CONTAINERS, found == ',' ? "values" : "objects and arrays");
            return;
        }
    }
    json_tokener *tokener = json_tokener_new_ex(PLAN_MAX_NESTING);
    if (!tokener) {
        document->status = fail_system("cannot allocate a JSON parser");
        return;
    }
    document->root = json_tokener_parse_ex(tokener, text, (int)bytes);
    enum json_tokener_error error = json_tokener_get_error(tokener);
    const size_t end = least(json_tokener_get_parse_end(tokener), bytes);
    /* A comment on the last line ends only with that line. */
    if (error == json_tokener_continue && (document->root = json_tokener_parse_ex(tokener, "\n", 1)))
        error = json_tokener_success;
    json_tokener_free(tokener);
    const char *cause = error == json_tokener_continue                           ? "it ends too early"
                        : error != json_tokener_success                          ? json_tokener_error_desc(error)
                        : end < bytes                                            ? "there is more after its end"
                        : !json_object_is_type(document->root, json_type_object) ? "it is not an object"
                                                                                 : NULL;
    if (cause)
        document->status = plan_fail(document->plan, line_at(text, end), "bad JSON: %s", cause);
    else
        note_lines(document->root, &(struct brackets){text, text + bytes, 1, NULL});
}

uint32_t line_of(json_object *container)
{
    return (uint32_t)(uintptr_t)json_object_get_userdata(container);
}

static uint32_t line_of_key(const struct document *document, json_object *object, const char *key)
{
    const size_t left = (uintptr_t)json_object_get_userdata(object) >> 32, length = strlen(key);
    struct brackets b = {document->end - left, document->end, line_of(object), NULL};
    for (int depth = 1, found; depth && (found = next_mark(&b, "{[:]}"));) {
        if (found != ':')
            depth += found == '{' || found == '[' ? 1 : -1;
        else if (depth == 1 && b.string && (size_t)(b.at - b.string) > length && memcmp(b.string, key, length) == 0 &&
                 b.string[length] == '"')
            return b.line;
    }
    return line_of(object);
}

void document_fail_at(struct document *document, json_object *container, const char *key, const char *format, ...)
{
    if (document->status != TUTTI_OK)
        return;
    char cause[STATUS_TEXT_BYTES / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    document->status =
        plan_fail(document->plan, key ? line_of_key(document, container, key) : line_of(container), "%s", cause);
}

bool has_key(json_object *object, const char *key)
{
    return json_object_object_get_ex(object, key, NULL);
}

json_object *get_value(struct document *document, json_object *object, const char *key, json_type type)
{
    json_object *value = NULL;
    if (!json_object_object_get_ex(object, key, &value))
        document_fail(document, object, "\"%s\" is missing", key);
    else if (!json_object_is_type(value, type))
        document_fail_at(document, object, key, "\"%s\" has the type %s, not %s", key,
                         json_type_to_name(json_object_get_type(value)), json_type_to_name(type));
    return document->status == TUTTI_OK ? value : NULL;
}

const char *get_text(struct document *document, json_object *object, const char *key)
{
    json_object *value = get_value(document, object, key, json_type_string);
    return value ? json_object_get_string(value) : "";
}

uint64_t get_number(struct document *document, json_object *object, const char *key, uint64_t low, uint64_t high)
{
    json_object *value = get_value(document, object, key, json_type_int);
    const uint64_t number = json_object_get_uint64(value);
    if (value && (json_object_get_int64(value) < 0 || number < low || number > high))
        document_fail_at(document, object, key, "\"%s\" is %s; it must be from %" PRIu64 " to %" PRIu64, key,
                         json_object_get_string(value), low, high);
    return document->status == TUTTI_OK ? number : low;
}

json_object *get_array_if_any(struct document *document, json_object *object, const char *key)
{
    return json_object_object_get(object, key) ? get_value(document, object, key, json_type_array) : NULL;
}

uint64_t get_number_or(struct document *document, json_object *object, const char *key, uint64_t high, uint64_t absent)
{
    return has_key(object, key) ? get_number(document, object, key, 0, high) : absent;
}

size_t count_items(const struct document *document, json_object *array)
{
    return array && document->status == TUTTI_OK ? json_object_array_length(array) : 0;
}

json_object *get_item(struct document *document, json_object *array, size_t index, json_type type)
{
    json_object *item = index < count_items(document, array) ? json_object_array_get_idx(array, index) : NULL;
    if (!json_object_is_type(item, type))
        document_fail(document, array, "item %zu of this list must have the type %s", index, json_type_to_name(type));
    return document->status == TUTTI_OK ? item : NULL;
}

uint32_t get_index(struct document *document, json_object *array, size_t index, uint64_t bound, const char *what)
{
    const int64_t number = json_object_get_int64(get_item(document, array, index, json_type_int));
    if (number < 0 || (uint64_t)number >= bound)
        document_fail(document, array, "there is no %s %" PRId64 ": there are %" PRIu64, what, number, bound);
    return document->status == TUTTI_OK ? (uint32_t)number : 0;
}
