#ifndef TUTTI_BASE_XML_TEXT_H
#define TUTTI_BASE_XML_TEXT_H

#include <stddef.h>

/* NCCL and RCCL take any bytes in a comment, such as the "--" of a command line, where XML does not. This turns the
 * comments into spaces, and the declaration too if it does not come first. Lines and columns stay. */
void xml_blank_comments(char *text, size_t bytes);

#endif
