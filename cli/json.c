#include "json.h"

#include <math.h>
#include <stdlib.h>

#include "cli.h"
#include "text.h"

json_object *json_put(json_object *object, const char *key, json_object *value)
{
    json_object_object_add(object, key, value);
    return value;
}

json_object *json_append(json_object *list, json_object *value)
{
    json_object_array_add(list, value);
    return value;
}

json_object *json_text(const char *text)
{
    return text ? json_object_new_string(sprint("%s", text).text) : NULL;
}

void json_put_number(json_object *object, const char *key, double value)
{
    char text[32];
    snprintf(text, sizeof text, "%.6g", value);
    json_put(object, key, isfinite(value) ? json_object_new_double_s(value, text) : NULL);
}

const char *json_format(json_object *object)
{
    return json_object_to_json_string_ext(object, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED |
                                                      JSON_C_TO_STRING_NOSLASHESCAPE);
}

void json_save(json_object *object, const char *path)
{
    char *line = NULL;
    if (asprintf(&line, "%s\n", json_format(object)) < 0)
        cli_die(EXIT_FAILURE, "out of memory for %s", path);
    cli_write_file(path, line);
    free(line);
}

size_t json_length_in(json_object *object, const char *key)
{
    return json_object_is_type(json_in(object, key), json_type_array) ? json_object_array_length(json_in(object, key))
                                                                      : 0;
}

json_object *json_item_in(json_object *object, const char *key, size_t index)
{
    return index < json_length_in(object, key) ? json_object_array_get_idx(json_in(object, key), index) : NULL;
}

const char *json_text_in(json_object *object, const char *key)
{
    const char *text = json_object_get_string(json_in(object, key));
    return text ? text : "";
}

double json_number_in(json_object *object, const char *key)
{
    return json_object_get_double(json_in(object, key));
}
