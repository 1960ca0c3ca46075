#include "plan/document.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

void document_parse(struct document *document, const char *text, size_t bytes)
{
    document->status = json_read(document->plan, text, bytes, &document->tree);
    document->root = document->status == TUTTI_OK ? &document->tree.root : NULL;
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
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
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
