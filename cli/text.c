#include "text.h"

#include <stdarg.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

struct words words(const char *format, ...)
{
    struct words result;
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

void list_add(struct words *list, const char *word)
{
    *list = words("%s%s%s", list->text, *list->text ? ", " : "", word);
}

void print_as_xml(FILE *out, const char *text)
{
    for (const char *at = text; *at; at++) {
        if (strchr("&<>", *at))
            fprintf(out, "&#%d;", *at);
        else
            fputc(*at, out);
    }
}

struct words word_bytes(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < 4; unit++)
        bytes /= 1024;
    return words("%.4g %s", bytes, units[unit]);
}

struct words word_time(double nanoseconds)
{
    return nanoseconds >= 1e9   ? words("%.2f s", nanoseconds / 1e9)
           : nanoseconds >= 1e6 ? words("%.2f ms", nanoseconds / 1e6)
                                : words("%.1f us", nanoseconds / 1e3);
}
