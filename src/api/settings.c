/* The calls of tutti.h that list and read the settings. */
#include "base/settings.h"

#include "base/sized_struct.h"

const char *tutti_setting_name(int number)
{
    return number >= 0 && number < SETTING_COUNT ? setting_rows[number].name : NULL;
}

tutti_status tutti_setting_query(const char *name, tutti_setting *setting)
{
    const tutti_status status = struct_check(__func__, "setting", setting);
    if (status != TUTTI_OK)
        return status;
    const enum setting found = name ? setting_named(name) : SETTING_COUNT;
    if (found == SETTING_COUNT)
        return fail(TUTTI_ERROR_ARGUMENT, "%s: Tutti has no setting named %.200s", __func__, name ? name : "NULL");
    const struct setting_row *row = &setting_rows[found];
    const struct setting_value *value = setting_find(found);
    const char *usual = row->fallback ? row->fallback : "";
    const tutti_setting own = {.name = row->name,
                               .text = value ? setting_shown(found, value) : usual,
                               .place = value ? value->place : NULL,
                               .number = row->kind == SETTING_IS_TEXT ? 0 : setting_number(found),
                               .is_number = row->kind != SETTING_IS_TEXT};
    struct_fill(setting, &own);
    return TUTTI_OK;
}
