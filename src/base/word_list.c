#include "base/word_list.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

struct text_span span_trim(struct text_span span)
{
    while (span.start < span.end && isspace((unsigned char)*span.start))
        span.start++;
    while (span.start < span.end && isspace((unsigned char)span.end[-1]))
        span.end--;
    return span;
}

struct text_span span_take(struct text_span *rest, char separator)
{
    const char *found = memchr(rest->start, separator, (size_t)span_length(*rest));
    struct text_span taken = {rest->start, found ? found : rest->end};
    rest->start = found ? found + 1 : rest->end;
    return span_trim(taken);
}

static bool spans_match(struct text_span a, struct text_span b)
{
    for (;; a.start++, b.start++) {
        while (a.start < a.end && *a.start == '_')
            a.start++;
        while (b.start < b.end && *b.start == '_')
            b.start++;
        if (a.start == a.end || b.start == b.end)
            return a.start == a.end && b.start == b.end;
        if (strncasecmp(a.start, b.start, 1) != 0)
            return false;
    }
}

bool span_is_among(struct text_span span, const char *names)
{
    for (struct text_span rest = span_of(names); rest.start < rest.end;)
        if (spans_match(span, span_take(&rest, ',')))
            return true;
    return false;
}

uint64_t word_list_all(int count)
{
    return count ? UINT64_MAX >> (MAX_LIST_WORDS - count) : 0;
}

uint64_t word_list_read(struct text_span list, const char *const *names, int count, bool all_is_a_word,
                        struct text_span *unknown)
{
    list = span_trim(list);
    bool inverted = list.start < list.end && *list.start == '^';
    list.start += inverted;
    uint64_t bits = 0;
    while (list.start < list.end) {
        struct text_span word = span_take(&list, ',');
        uint64_t found = all_is_a_word && span_is_among(word, "all") ? word_list_all(count) : 0;
        for (int i = 0; i < count; i++)
            found |= (uint64_t)span_is_among(word, names[i]) << i;
        if (!found && span_length(word))
            *unknown = word;
        bits |= found;
    }
    return inverted ? word_list_all(count) & ~bits : bits;
}
