#include <stdarg.h>
#include <stdlib.h>

#include "doctor/doctor.h"

struct string root_path(const char *format, ...)
{
    struct string path;
    const int used = snprintf(path.text, sizeof path.text, "%.2048s", doctor.root);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text + used, sizeof path.text - (size_t)used, format, arguments);
    va_end(arguments);
    return path;
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

struct folder folder_at(const char *path)
{
    struct folder folder = {0};
    folder.count = scandir(path, &folder.entries, is_visible, alphasort);
    return folder;
}

bool folder_next(struct folder *folder)
{
    if (folder->next > 0)
        free(folder->entries[folder->next - 1]);
    if (folder->next >= folder->count) {
        free(folder->entries);
        return false;
    }
    folder->name = folder->entries[folder->next++]->d_name;
    return true;
}

bool folder_is_empty(struct folder folder)
{
    while (folder_next(&folder))
        continue;
    return folder.count <= 0;
}
