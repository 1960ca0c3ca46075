#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doctor/doctor.h"

__attribute__((format(printf, 1, 0))) static struct words under_root(const char *format, va_list arguments)
{
    struct words path;
    int used = snprintf(path.text, sizeof path.text, "%.2048s", doctor.root);
    vsnprintf(path.text + used, sizeof path.text - (size_t)used, format, arguments);
    return path;
}

struct words file_text(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    FILE *file = fopen(under_root(format, arguments).text, "re");
    va_end(arguments);
    struct words content = {""};
    if (!file)
        return content;
    size_t length = fread(content.text, 1, sizeof content.text - 1, file);
    fclose(file);
    if (length && content.text[length - 1] == '\n')
        content.text[length - 1] = '\0';
    return content;
}

bool file_allows(int mode, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    bool allows = access(under_root(format, arguments).text, mode) == 0;
    va_end(arguments);
    return allows;
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

struct folder folder_open(const char *format, ...)
{
    struct folder folder = {0};
    va_list arguments;
    va_start(arguments, format);
    folder.count = scandir(under_root(format, arguments).text, &folder.entries, is_visible, alphasort);
    va_end(arguments);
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
