/* The one format of all that ranks say to each other, over local sockets and over TCP. */
#ifndef TUTTI_SOCK_MESSAGE_H
#define TUTTI_SOCK_MESSAGE_H

#include <stdint.h>
#include <string.h>

/* `bytes` of body follow it. The kind says what the other fields mean. */
struct sock_message {
    uint32_t kind, number;
    uint64_t value, bytes;
};

/* Of a message that was received. */
static inline const void *message_body(const struct sock_message *message)
{
    return message + 1;
}

/* The head of a message whose body is `text`. */
static inline struct sock_message message_of_text(uint32_t kind, uint32_t number, uint64_t value, const char *text)
{
    return (struct sock_message){kind, number, value, strlen(text)};
}

#endif
