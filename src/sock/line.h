/* Frames over a TCP connection, buffered both ways, so that no call blocks. The owner guards a line; its two directions
 * may have different guards. A zeroed line with connection -1 can be written to before it is connected. */
#ifndef TUTTI_SOCK_LINE_H
#define TUTTI_SOCK_LINE_H

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* `bytes` of body follow it. The other fields are the user's. */
struct frame {
    uint32_t kind, number;
    uint64_t value, bytes;
};

struct spool {
    unsigned char *data;
    size_t start, end, room;
};

struct line {
    int connection;
    struct spool in, out;
    bool ended; /* no more frames will come */
    int error;  /* why: errno, or 0 if the other end hung up */
};

/* False, with nothing written, if there is no memory. */
bool line_put(struct line *line, struct frame frame, const void *body);
bool line_put_text(struct line *line, struct frame frame, const char *text);

/* For a line that is never connected, and so serves as a queue: the first copies all its frames to another, and the
 * second drops its oldest. */
bool line_put_backlog(struct line *line, const struct line *queue);
void line_drop_first(struct line *queue);

/* Sends what the kernel has room for. If the connection is broken, it drops the rest; reading then finds the end. */
void line_flush(struct line *line);

static inline size_t line_backlog(const struct line *line)
{
    return line->out.end - line->out.start;
}

/* The next whole frame, which lasts until the next call; or NULL. One with more than `most` bytes ends the line. */
const struct frame *line_next(struct line *line, size_t most);

static inline const void *frame_body(const struct frame *frame)
{
    return frame + 1;
}

struct pollfd line_poll(const struct line *line);

/* Tells the other end that no more will come. A connection that is closed with something unread loses what it had yet
 * to send, so read on until the end. */
void line_finish(struct line *line);

void line_close(struct line *line);

#endif
