#include "sock/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { USUAL_ROOM = 2048 };

/* Messages are padded, so that each is aligned where it lies. */
static size_t length_of(const struct sock_message *message)
{
    return sizeof *message + (message->bytes + 7) / 8 * 8;
}

static bool make_room(struct byte_queue *byte_queue, size_t bytes)
{
    if (byte_queue->room - byte_queue->end >= bytes)
        return true;
    if (byte_queue->start)
        memmove(byte_queue->data, byte_queue->data + byte_queue->start, byte_queue->end - byte_queue->start);
    byte_queue->end -= byte_queue->start;
    byte_queue->start = 0;
    if (byte_queue->room - byte_queue->end >= bytes)
        return true;
    size_t room = 2 * byte_queue->end + (bytes < USUAL_ROOM ? USUAL_ROOM : bytes);
    unsigned char *grown = realloc(byte_queue->data, room);
    if (!grown)
        return false;
    byte_queue->data = grown;
    byte_queue->room = room;
    return true;
}

static void tidy(struct byte_queue *byte_queue)
{
    if (byte_queue->start != byte_queue->end)
        return;
    byte_queue->start = byte_queue->end = 0;
    if (byte_queue->room > USUAL_ROOM) {
        free(byte_queue->data);
        *byte_queue = (struct byte_queue){0};
    }
}

bool connection_put(struct connection *connection, struct sock_message message, const void *body)
{
    size_t length = length_of(&message);
    if (!make_room(&connection->out, length))
        return false;
    unsigned char *at = connection->out.data + connection->out.end;
    memset(at + length - 8, 0, 8);
    memcpy(at, &message, sizeof message);
    if (body)
        memcpy(at + sizeof message, body, message.bytes);
    connection->out.end += length;
    return true;
}

bool connection_put_backlog(struct connection *connection, const struct connection *queue)
{
    size_t bytes = connection_backlog(queue);
    if (!make_room(&connection->out, bytes))
        return false;
    if (bytes)
        memcpy(connection->out.data + connection->out.end, queue->out.data + queue->out.start, bytes);
    connection->out.end += bytes;
    return true;
}

void connection_drop_first(struct connection *queue)
{
    queue->out.start += length_of((const struct sock_message *)(queue->out.data + queue->out.start));
    tidy(&queue->out);
}

void connection_flush(struct connection *connection)
{
    if (connection->fd < 0 || !connection_backlog(connection))
        return;
    ssize_t sent = send(connection->fd, connection->out.data + connection->out.start, connection_backlog(connection),
                        MSG_NOSIGNAL);
    if (sent >= 0)
        connection->out.start += (size_t)sent;
    else if (errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM)
        connection->out.start = connection->out.end;
    tidy(&connection->out);
}

static const struct sock_message *end_connection(struct connection *connection, int error)
{
    connection->ended = true;
    connection->error = error;
    return NULL;
}

const struct sock_message *connection_next(struct connection *connection, size_t most)
{
    struct byte_queue *in = &connection->in;
    for (tidy(in); !connection->ended;) {
        size_t held = in->end - in->start, needed = sizeof(struct sock_message);
        if (held >= needed) {
            const struct sock_message *message = (const struct sock_message *)(in->data + in->start);
            if (message->bytes > most)
                return end_connection(connection, EMSGSIZE);
            needed = length_of(message);
            if (held >= needed) {
                in->start += needed;
                return message;
            }
        }
        if (!make_room(in, needed - held))
            return end_connection(connection, ENOMEM);
        ssize_t got = recv(connection->fd, in->data + in->end, in->room - in->end, 0);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            break;
        if (got <= 0)
            return end_connection(connection, got == 0 || errno == ECONNRESET ? 0 : errno);
        in->end += (size_t)got;
    }
    return NULL;
}

struct pollfd connection_poll(const struct connection *connection)
{
    return (struct pollfd){.fd = connection->fd, .events = connection_backlog(connection) ? POLLIN | POLLOUT : POLLIN};
}

void connection_finish(struct connection *connection)
{
    shutdown(connection->fd, SHUT_WR);
}

void connection_close(struct connection *connection)
{
    sock_close(connection->fd);
    free(connection->in.data);
    free(connection->out.data);
    *connection = (struct connection){.fd = -1, .ended = true};
}
