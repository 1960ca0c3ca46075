#include "bootstrap/text.h"

#include <stdio.h>
#include <string.h>

void rank_list_add(struct rank_list *list, int rank)
{
    if (list->count < MOST_NAMED)
        list->first[list->count] = rank;
    list->count++;
}

const char *text_ranks(const struct rank_list *list, char text[RANK_LIST_BYTES])
{
    text[0] = '\0';
    size_t used = 0;
    for (int i = 0; i < list->count && i < MOST_NAMED; i++) {
        const char *before = i + 1 < list->count ? ", " : " and ";
        used += (size_t)snprintf(text + used, RANK_LIST_BYTES - used, "%srank %d", i ? before : "", list->first[i]);
    }
    if (list->count > MOST_NAMED)
        snprintf(text + used, RANK_LIST_BYTES - used, " and %d more", list->count - MOST_NAMED);
    return text;
}

const char *text_of_body(const struct sock_message *message, char text[STATUS_TEXT_BYTES])
{
    const size_t length = message->bytes < STATUS_TEXT_BYTES ? message->bytes : STATUS_TEXT_BYTES - 1;
    memcpy(text, message_body(message), length);
    text[length] = '\0';
    return text;
}

tutti_status received_status(uint32_t number)
{
    bool failure = number != TUTTI_OK && number != TUTTI_IN_PROGRESS && number <= TUTTI_ERROR_UNSUPPORTED;
    return failure ? (tutti_status)number : TUTTI_ERROR_PEER;
}
