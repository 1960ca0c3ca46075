/* Text that came from users or files, made fit to print. */
#ifndef TUTTI_CLI_TEXT_H
#define TUTTI_CLI_TEXT_H

#include <stdint.h>
#include <stdio.h>

/* Valid UTF-8 without control characters, whatever a file or its name held. */
struct words {
    char text[4096];
};

__attribute__((format(printf, 1, 2))) struct words words(const char *format, ...);

/* Adds a word to a list with commas. */
void list_add(struct words *list, const char *word);

/* As the content of an XML element. */
void print_as_xml(FILE *out, const char *text);

/* As in "4 KiB", and "12.5 us". */
struct words word_bytes(double bytes);
struct words word_time(double nanoseconds);

#endif
