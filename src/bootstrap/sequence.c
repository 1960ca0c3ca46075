#include "bootstrap/sequence.h"

#include <sys/socket.h>

#include "bootstrap/protocol.h"

/* A message that is left out would shift the numbers of the rest, so the next connection starts over. */
static void break_connection(const struct link_sequence *sequence)
{
    shutdown(sequence->connection.fd, SHUT_RDWR);
}

void sequence_attach(struct link_sequence *sequence, int fd)
{
    sequence_detach(sequence);
    sequence->connection.fd = fd;
    sequence->reported = 0;
    if (!connection_put(&sequence->connection, (struct sock_message){MESSAGE_RESUME, .value = sequence->released},
                        NULL) ||
        !connection_put_backlog(&sequence->connection, &sequence->unacknowledged))
        break_connection(sequence);
}

void sequence_detach(struct link_sequence *sequence)
{
    connection_close(&sequence->connection);
    sequence->connection.ended = false;
}

void sequence_free(struct link_sequence *sequence)
{
    connection_close(&sequence->connection);
    connection_close(&sequence->unacknowledged);
}

bool sequence_send(struct link_sequence *sequence, struct sock_message head, const void *body)
{
    if (!connection_put(&sequence->unacknowledged, head, body))
        return false;
    sequence->sent++;
    if (sequence->connection.fd >= 0 && !connection_put(&sequence->connection, head, body))
        break_connection(sequence);
    return true;
}

const struct sock_message *sequence_receive(struct link_sequence *sequence, size_t most)
{
    for (const struct sock_message *message; (message = connection_next(&sequence->connection, most));) {
        if (message->kind == MESSAGE_RESUME) {
            sequence->next_incoming = message->value;
        } else if (message->kind == MESSAGE_ACK) {
            sequence->delivered = message->value;
        } else if (message->kind == MESSAGE_NO_LINK || message->kind == MESSAGE_NO_SESSION) {
            return message;
        } else if (sequence->next_incoming++ == sequence->received) {
            sequence->received++;
            return message;
        }
    }
    return NULL;
}

bool sequence_acknowledge(struct link_sequence *sequence, bool at_once)
{
    for (; sequence->released < sequence->delivered && sequence->released < sequence->sent; sequence->released++)
        connection_drop_first(&sequence->unacknowledged);
    if (!at_once || sequence->reported == sequence->received || sequence->connection.fd < 0 ||
        !connection_put(&sequence->connection, (struct sock_message){MESSAGE_ACK, .value = sequence->received}, NULL))
        return false;
    sequence->reported = sequence->received;
    return true;
}
