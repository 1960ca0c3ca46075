/* ncclParam*, which read Tutti's settings. A handle is the library's own string for a setting's name. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "front.h"

static ncclResult_t query(const char *call, const void *name, bool has_outputs, tutti_setting *setting)
{
    *setting = (tutti_setting)TUTTI_SETTING_INIT;
    setting->text = "";
    if (!name || !has_outputs)
        return front_null(call, name ? "an output" : "the key or handle");
    return front_result(tutti_setting_query(name, setting));
}

ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *key)
{
    tutti_setting setting;
    const ncclResult_t result = query(__func__, key, handle, &setting);
    if (handle)
        *handle = (ncclParamHandle_t)setting.name;
    return result;
}
FRONT_TWIN(ncclParamBind);

/* No setting's range passes that of an int64_t. */
static bool is_integer(const tutti_setting *setting)
{
    return setting->is_number && setting->number == (double)(int64_t)setting->number;
}

static ncclResult_t read_integer(const char *call, ncclParamHandle_t handle, bool has_output, int64_t min, int64_t max,
                                 int64_t *integer)
{
    tutti_setting setting;
    const ncclResult_t result = query(call, handle, has_output, &setting);
    *integer = (int64_t)setting.number;
    if (result != ncclSuccess || (is_integer(&setting) && *integer >= min && *integer <= max))
        return result;
    return front_fail(TUTTI_ERROR_ARGUMENT, "%s: %s is \"%s\", which is no integer of that type", call, setting.name,
                      setting.text);
}

#define DEFINE_GETTER(suffix, type, min, max)                                                  \
    ncclResult_t ncclParamGet##suffix(ncclParamHandle_t handle, __typeof__(type) *value)       \
    {                                                                                          \
        int64_t integer;                                                                       \
        const ncclResult_t result = read_integer(__func__, handle, value, min, max, &integer); \
        if (value && result == ncclSuccess)                                                    \
            *value = (type)integer;                                                            \
        return result;                                                                         \
    }                                                                                          \
    FRONT_TWIN(ncclParamGet##suffix)

DEFINE_GETTER(I8, int8_t, INT8_MIN, INT8_MAX);
DEFINE_GETTER(I16, int16_t, INT16_MIN, INT16_MAX);
DEFINE_GETTER(I32, int32_t, INT32_MIN, INT32_MAX);
DEFINE_GETTER(I64, int64_t, INT64_MIN, INT64_MAX);
DEFINE_GETTER(U8, uint8_t, 0, UINT8_MAX);
DEFINE_GETTER(U16, uint16_t, 0, UINT16_MAX);
DEFINE_GETTER(U32, uint32_t, 0, UINT32_MAX);
DEFINE_GETTER(U64, uint64_t, 0, INT64_MAX);

ncclResult_t ncclParamGetStr(ncclParamHandle_t handle, const char **value)
{
    tutti_setting setting;
    const ncclResult_t result = query(__func__, handle, value, &setting);
    if (value)
        *value = result == ncclSuccess ? setting.text : NULL;
    return result;
}
FRONT_TWIN(ncclParamGetStr);

ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *length)
{
    tutti_setting setting;
    const ncclResult_t result = query(__func__, key, value && length, &setting);
    if (value && length) {
        *value = result == ncclSuccess ? setting.text : NULL;
        *length = (int)strlen(setting.text);
    }
    return result;
}
FRONT_TWIN(ncclParamGetParameter);

ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int room, int *bytes)
{
    tutti_setting setting;
    const ncclResult_t result = query(__func__, handle, value && bytes, &setting);
    if (!value || !bytes || result != ncclSuccess)
        return result;
    const int64_t integer = (int64_t)setting.number;
    const int needed = (int)(is_integer(&setting) ? sizeof integer : strlen(setting.text) + 1);
    *bytes = needed <= room ? needed : 0;
    if (needed > room)
        return front_fail(TUTTI_ERROR_ARGUMENT, "%s: %s takes %d bytes, but there is room for %d", __func__,
                          setting.name, needed, room);
    memcpy(value, is_integer(&setting) ? (const void *)&integer : setting.text, needed);
    return ncclSuccess;
}
FRONT_TWIN(ncclParamGet);

static const char **names;
static int name_count;

static void list_names(void)
{
    while (tutti_setting_name(name_count))
        name_count++;
    names = (const char **)calloc(name_count + 1, sizeof *names);
    for (int i = 0; names && i < name_count; i++)
        names[i] = tutti_setting_name(i);
}

ncclResult_t ncclParamGetAllParameterKeys(const char ***keys, int *count)
{
    if (!keys || !count)
        return front_null(__func__, "an output");
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_names);
    *keys = names;
    *count = names ? name_count : 0;
    return names ? ncclSuccess : front_fail(TUTTI_ERROR_SYSTEM, "%s: out of memory", __func__);
}
FRONT_TWIN(ncclParamGetAllParameterKeys);

void ncclParamDumpAll(void)
{
    tutti_setting setting;
    for (int i = 0; tutti_setting_name(i); i++)
        if (query(__func__, tutti_setting_name(i), true, &setting) == ncclSuccess)
            (void)printf("%s=%s (%s)\n", setting.name, setting.text, setting.place ? setting.place : "default");
    (void)fflush(stdout);
}
FRONT_TWIN(ncclParamDumpAll);
