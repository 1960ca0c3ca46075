#include "bootstrap/queue.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/thread.h"

/* When ranks are threads and each sends its shared memory to all, n * n messages may wait in one process. So those that
 * carry the same memory share one descriptor. */
struct shared_fd {
    struct shared_fd *next;
    int users;
    int fd;
    bool is_memory; /* only then do the fields below tell one file from another */
    dev_t device;
    ino_t inode;
    int flags;
};

static struct shared_fd *shared_fds;

/* A child can never read these messages, and would only keep the peers' memory alive. */
static void forget_in_child(void)
{
    for (; shared_fds; shared_fds = shared_fds->next)
        close(shared_fds->fd);
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);

static bool is_same(const struct shared_fd *a, const struct shared_fd *b)
{
    return a->is_memory && b->is_memory && a->device == b->device && a->inode == b->inode && a->flags == b->flags;
}

static struct shared_fd *share(int fd)
{
    struct shared_fd wanted = {.fd = fd};
    struct stat file;
    if (fcntl(fd, F_GET_SEALS) >= 0 && fstat(fd, &file) == 0)
        wanted = (struct shared_fd){
            .fd = fd, .is_memory = true, .device = file.st_dev, .inode = file.st_ino, .flags = fcntl(fd, F_GETFL)};
    global_lock_take(&lock);
    struct shared_fd *shared = shared_fds;
    while (shared && !is_same(shared, &wanted))
        shared = shared->next;
    if (!shared) {
        shared = malloc(sizeof *shared);
        if (shared) {
            *shared = wanted;
            shared->next = shared_fds;
            shared_fds = shared;
        }
    }
    if (shared)
        shared->users++;
    if (!shared || shared->fd != fd)
        close(fd);
    global_lock_drop(&lock);
    return shared;
}

static void release(struct shared_fd *shared)
{
    global_lock_take(&lock);
    if (--shared->users == 0) {
        struct shared_fd **link = &shared_fds;
        while (*link != shared)
            link = &(*link)->next;
        *link = shared->next;
        close(shared->fd);
        free(shared);
    }
    global_lock_drop(&lock);
}

struct stored_message *stored_message_create(int sender, struct sock_message head, const void *body, int fd)
{
    struct stored_message *message = malloc(sizeof *message + head.bytes);
    if (!message) {
        if (fd >= 0)
            close(fd);
        return NULL;
    }
    *message = (struct stored_message){.sender = sender, .fd = fd >= 0 ? share(fd) : NULL, .head = head};
    message->fd_lost = fd >= 0 && !message->fd;
    memcpy(message->body, body, head.bytes);
    return message;
}

int stored_message_copy_fd(const struct stored_message *message)
{
    return fcntl(message->fd->fd, F_DUPFD_CLOEXEC, 0);
}

void stored_message_free(struct stored_message *message)
{
    if (message && message->fd)
        release(message->fd);
    free(message);
}

void queue_add(struct message_queue *queue, struct stored_message *message)
{
    *(queue->last ? &queue->last->next : &queue->first) = message;
    queue->last = message;
}

struct stored_message *queue_take(struct message_queue *queue, int sender, uint64_t most)
{
    struct stored_message *before = NULL;
    for (struct stored_message *message = queue->first; message; before = message, message = message->next) {
        if ((sender >= 0 && message->sender != sender) || message->head.value > most)
            continue;
        *(before ? &before->next : &queue->first) = message->next;
        if (queue->last == message)
            queue->last = before;
        return message;
    }
    return NULL;
}

void queue_empty(struct message_queue *queue)
{
    while (queue->first)
        stored_message_free(queue_take(queue, -1, UINT64_MAX));
}
