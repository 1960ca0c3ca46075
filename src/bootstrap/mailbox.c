#include "bootstrap/mailbox.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/thread.h"

/* When ranks are threads and each sends its shared memory to all, n * n letters may wait in one process. So those that
 * enclose the same memory share one descriptor. */
struct enclosure {
    struct enclosure *next;
    int users;
    int fd;
    bool is_memory; /* only then do the fields below tell one file from another */
    dev_t device;
    ino_t inode;
    int flags;
};

static struct enclosure *enclosures;

/* A child can never read these letters, and would only keep the peers' memory alive. */
static void forget_in_child(void)
{
    for (; enclosures; enclosures = enclosures->next)
        close(enclosures->fd);
}

static struct global_lock lock = GLOBAL_LOCK_INIT(forget_in_child);

static bool is_same(const struct enclosure *a, const struct enclosure *b)
{
    return a->is_memory && b->is_memory && a->device == b->device && a->inode == b->inode && a->flags == b->flags;
}

static struct enclosure *enclose(int fd)
{
    struct enclosure wanted = {.fd = fd};
    struct stat file;
    if (fcntl(fd, F_GET_SEALS) >= 0 && fstat(fd, &file) == 0)
        wanted = (struct enclosure){
            .fd = fd, .is_memory = true, .device = file.st_dev, .inode = file.st_ino, .flags = fcntl(fd, F_GETFL)};
    global_lock_take(&lock);
    struct enclosure *enclosure = enclosures;
    while (enclosure && !is_same(enclosure, &wanted))
        enclosure = enclosure->next;
    if (!enclosure) {
        enclosure = malloc(sizeof *enclosure);
        if (enclosure) {
            *enclosure = wanted;
            enclosure->next = enclosures;
            enclosures = enclosure;
        }
    }
    if (enclosure)
        enclosure->users++;
    if (!enclosure || enclosure->fd != fd)
        close(fd);
    global_lock_drop(&lock);
    return enclosure;
}

static void release(struct enclosure *enclosure)
{
    global_lock_take(&lock);
    if (--enclosure->users == 0) {
        struct enclosure **link = &enclosures;
        while (*link != enclosure)
            link = &(*link)->next;
        *link = enclosure->next;
        close(enclosure->fd);
        free(enclosure);
    }
    global_lock_drop(&lock);
}

struct letter *letter_create(const struct letter_head *head, int sender, const void *body, size_t bytes, int fd)
{
    struct letter *letter = malloc(sizeof *letter + bytes);
    if (!letter) {
        if (fd >= 0)
            close(fd);
        return NULL;
    }
    *letter =
        (struct letter){.head = *head, .sender = sender, .enclosure = fd >= 0 ? enclose(fd) : NULL, .bytes = bytes};
    letter->enclosure_lost = fd >= 0 && !letter->enclosure;
    memcpy(letter->body, body, bytes);
    return letter;
}

int letter_copy_descriptor(const struct letter *letter)
{
    return fcntl(letter->enclosure->fd, F_DUPFD_CLOEXEC, 0);
}

void letter_free(struct letter *letter)
{
    if (letter && letter->enclosure)
        release(letter->enclosure);
    free(letter);
}

void mailbox_add(struct mailbox *mailbox, struct letter *letter)
{
    *(mailbox->last ? &mailbox->last->next : &mailbox->first) = letter;
    mailbox->last = letter;
}

struct letter *mailbox_take(struct mailbox *mailbox, int sender, uint64_t round)
{
    struct letter *before = NULL;
    for (struct letter *letter = mailbox->first; letter; before = letter, letter = letter->next) {
        if ((sender >= 0 && letter->sender != sender) || letter->head.round > round)
            continue;
        *(before ? &before->next : &mailbox->first) = letter->next;
        if (mailbox->last == letter)
            mailbox->last = before;
        return letter;
    }
    return NULL;
}

bool mailbox_has(const struct mailbox *mailbox, int sender, uint64_t round)
{
    for (const struct letter *letter = mailbox->first; letter; letter = letter->next)
        if (letter->sender == sender && letter->head.round == round)
            return true;
    return false;
}

void mailbox_empty(struct mailbox *mailbox)
{
    while (mailbox->first)
        letter_free(mailbox_take(mailbox, -1, UINT64_MAX));
}
