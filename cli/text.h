/* Text that came from users or files, made fit to print. */
#ifndef TUTTI_CLI_TEXT_H
#define TUTTI_CLI_TEXT_H

#include <stdint.h>
#include <stdio.h>

/* Valid UTF-8 without control characters, whatever a file or its name held. */
struct string {
    char text[4096];
};

__attribute__((format(printf, 1, 2))) struct string sprint(const char *format, ...);

/* Adds a word to a list with commas. */
void list_add(struct string *list, const char *word);

/* An SVG text element of the class `style`. */
void print_svg_text(FILE *out, double x, double y, const char *style, const char *text);

/* A small file's content as it is, without the last newline; "" if it cannot be read. */
struct string file_text(const char *path);

/* As in "4 KiB", "12.5 us", and "2.28.9" for 22809. */
struct string format_bytes(double bytes);
struct string format_time(double nanoseconds);
struct string format_version(int version);

#endif
