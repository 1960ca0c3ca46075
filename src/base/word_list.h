/* Lists of words, as in `^a,b`. Words match whatever their letter case and underscores, so AllReduce is all_reduce. */
#ifndef TUTTI_BASE_WORD_LIST_H
#define TUTTI_BASE_WORD_LIST_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct text_span {
    const char *start, *end;
};

/* NULL is empty. */
static inline struct text_span span_of(const char *text)
{
    return (struct text_span){text, text ? text + strlen(text) : NULL};
}

static inline int span_length(struct text_span span)
{
    return (int)(span.end - span.start);
}

struct text_span span_trim(struct text_span span);

/* Takes what comes before the separator, and the separator, off `rest`. */
struct text_span span_take(struct text_span *rest, char separator);

/* `names` has commas between them. */
bool span_is_among(struct text_span span, const char *names);

/* A bit for each of `count` names; and for each that the list allows. Sets `*unknown` to a word that is not among the
 * names, if there is one. */
enum { MAX_LIST_WORDS = 64 };
uint64_t word_list_all(int count);
uint64_t word_list_read(struct text_span list, const char *const *names, int count, bool all_is_a_word,
                        struct text_span *unknown);

#endif
