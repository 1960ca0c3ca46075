#include "text.h"

#include <stdarg.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

struct string sprint(const char *format, ...)
{
    struct string result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    for (char *at = result.text; *at;) {
        wchar_t letter;
        size_t length = mbrtowc(&letter, at, strnlen(at, 4), &(mbstate_t){0});
        if (length > 4 || !iswprint(letter))
            *at++ = '?';
        else
            at += length;
    }
    return result;
}

void list_add(struct string *list, const char *word)
{
    *list = sprint("%s%s%s", list->text, *list->text ? ", " : "", word);
}

void print_svg_text(FILE *out, double x, double y, const char *style, const char *text)
{
    fprintf(out, "<text x=\"%.1f\" y=\"%.1f\" class=\"%s\">", x, y, style);
    for (; *text; text++)
        fprintf(out, strchr("&<>", *text) ? "&#%d;" : "%c", *text);
    fputs("</text>\n", out);
}

struct string file_text(const char *path)
{
    struct string content = {""};
    FILE *file = fopen(path, "re");
    if (!file)
        return content;
    const size_t length = fread(content.text, 1, sizeof content.text - 1, file);
    fclose(file);
    if (length && content.text[length - 1] == '\n')
        content.text[length - 1] = '\0';
    return content;
}

struct string format_bytes(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < 4; unit++)
        bytes /= 1024;
    return sprint("%.4g %s", bytes, units[unit]);
}

struct string format_time(double nanoseconds)
{
    return nanoseconds >= 1e9   ? sprint("%.2f s", nanoseconds / 1e9)
           : nanoseconds >= 1e6 ? sprint("%.2f ms", nanoseconds / 1e6)
                                : sprint("%.1f us", nanoseconds / 1e3);
}

struct string format_version(int version)
{
    return sprint("%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}
