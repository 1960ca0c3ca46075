#include "sock/line.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "sock/tcp.h"

enum { USUAL_ROOM = 2048 };

/* Frames are padded, so that each is aligned where it lies. */
static size_t length_of(const struct frame *frame)
{
    return sizeof *frame + (frame->bytes + 7) / 8 * 8;
}

static bool make_room(struct spool *spool, size_t bytes)
{
    if (spool->room - spool->end >= bytes)
        return true;
    if (spool->start)
        memmove(spool->data, spool->data + spool->start, spool->end - spool->start);
    spool->end -= spool->start;
    spool->start = 0;
    if (spool->room - spool->end >= bytes)
        return true;
    size_t room = 2 * spool->end + (bytes < USUAL_ROOM ? USUAL_ROOM : bytes);
    unsigned char *grown = realloc(spool->data, room);
    if (!grown)
        return false;
    spool->data = grown;
    spool->room = room;
    return true;
}

static void tidy(struct spool *spool)
{
    if (spool->start != spool->end)
        return;
    spool->start = spool->end = 0;
    if (spool->room > USUAL_ROOM) {
        free(spool->data);
        *spool = (struct spool){0};
    }
}

bool line_put(struct line *line, struct frame frame, const void *body)
{
    size_t length = length_of(&frame);
    if (!make_room(&line->out, length))
        return false;
    unsigned char *at = line->out.data + line->out.end;
    memset(at + length - 8, 0, 8);
    memcpy(at, &frame, sizeof frame);
    if (body)
        memcpy(at + sizeof frame, body, frame.bytes);
    line->out.end += length;
    return true;
}

bool line_put_text(struct line *line, struct frame frame, const char *text)
{
    frame.bytes = strlen(text);
    return line_put(line, frame, text);
}

bool line_put_backlog(struct line *line, const struct line *queue)
{
    size_t bytes = line_backlog(queue);
    if (!make_room(&line->out, bytes))
        return false;
    if (bytes)
        memcpy(line->out.data + line->out.end, queue->out.data + queue->out.start, bytes);
    line->out.end += bytes;
    return true;
}

void line_drop_first(struct line *queue)
{
    queue->out.start += length_of((const struct frame *)(queue->out.data + queue->out.start));
    tidy(&queue->out);
}

void line_flush(struct line *line)
{
    if (line->connection < 0 || !line_backlog(line))
        return;
    ssize_t sent = send(line->connection, line->out.data + line->out.start, line_backlog(line), MSG_NOSIGNAL);
    if (sent >= 0)
        line->out.start += (size_t)sent;
    else if (errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM)
        line->out.start = line->out.end;
    tidy(&line->out);
}

static const struct frame *end_line(struct line *line, int error)
{
    line->ended = true;
    line->error = error;
    return NULL;
}

const struct frame *line_next(struct line *line, size_t most)
{
    struct spool *in = &line->in;
    for (tidy(in); !line->ended;) {
        size_t held = in->end - in->start, needed = sizeof(struct frame);
        if (held >= needed) {
            const struct frame *frame = (const struct frame *)(in->data + in->start);
            if (frame->bytes > most)
                return end_line(line, EMSGSIZE);
            needed = length_of(frame);
            if (held >= needed) {
                in->start += needed;
                return frame;
            }
        }
        if (!make_room(in, needed - held))
            return end_line(line, ENOMEM);
        ssize_t got = recv(line->connection, in->data + in->end, in->room - in->end, 0);
        if (got < 0 && (errno == EAGAIN || errno == EINTR))
            break;
        if (got <= 0)
            return end_line(line, got == 0 || errno == ECONNRESET ? 0 : errno);
        in->end += (size_t)got;
    }
    return NULL;
}

struct pollfd line_poll(const struct line *line)
{
    return (struct pollfd){.fd = line->connection, .events = line_backlog(line) ? POLLIN | POLLOUT : POLLIN};
}

void line_finish(struct line *line)
{
    shutdown(line->connection, SHUT_WR);
}

void line_close(struct line *line)
{
    tcp_close(line->connection);
    free(line->in.data);
    free(line->out.data);
    *line = (struct line){.connection = -1, .ended = true};
}
