/* Builds the JSON that the subcommands print. Each function that is given a value takes it over, and returns it. */
#ifndef TUTTI_CLI_JSON_H
#define TUTTI_CLI_JSON_H

#include <json-c/json.h>

json_object *json_put(json_object *object, const char *key, json_object *value);
json_object *json_append(json_object *list, json_object *value);

/* These add an empty list or object, and return it. */
#define json_put_list(object, key) json_put(object, key, json_object_new_array())
#define json_append_object(list) json_append(list, json_object_new_object())

/* NULL, and a number that is not finite, become null. */
json_object *json_text(const char *text);
#define json_put_text(object, key, text) json_put(object, key, json_text(text))
#define json_put_integer(object, key, value) json_put(object, key, json_object_new_int64(value))
void json_put_number(json_object *object, const char *key, double value);

/* Valid while the object is. */
const char *json_format(json_object *object);

/* As cli_write_file(). */
void json_save(json_object *object, const char *path);

/* A member, or NULL; the length of one that is a list, or 0; and an item of such a list, or NULL past its end. */
#define json_in json_object_object_get
size_t json_length_in(json_object *object, const char *key);
json_object *json_item_in(json_object *object, const char *key, size_t index);

/* A member as text, whatever its type, or ""; and as a number, or 0. */
const char *json_text_in(json_object *object, const char *key);
double json_number_in(json_object *object, const char *key);

#endif
