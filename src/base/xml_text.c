#include "base/xml_text.h"

#include <string.h>

static void blank_each(char *text, const char *end, const char *opening, const char *closing)
{
    const size_t skip = strlen(opening), tail = strlen(closing);
    for (char *last; (text = memmem(text, end - text, opening, skip)) &&
                     (last = memmem(text + skip, end - text - skip, closing, tail));)
        for (; text < last + tail; text++)
            *text = *text == '\n' || *text == '\r' ? *text : ' ';
}

void xml_blank_comments(char *text, size_t bytes)
{
    blank_each(text, text + bytes, "<!--", "-->");
    if (bytes)
        blank_each(text + 1, text + bytes, "<?xml ", "?>");
}
