/* The CPU back end. Shared memory is anonymous files, and a launch runs before it returns. */
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/thread.h"
#include "device/cpu/thread_pool.h"
#include "device/device.h"

static struct device cpu = {.backend = &cpu_backend, .runtime = "cpu"};

static int count(void)
{
    return 1;
}

static void count_cores(void)
{
    cpu.processors = (int)sysconf(_SC_NPROCESSORS_ONLN);
}

static tutti_status open_device(int ordinal, int fallback, struct device **device)
{
    (void)ordinal;
    (void)fallback;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, count_cores);
    *device = &cpu;
    return TUTTI_OK;
}

/* ---- Memory ---- */

/* The ranks of one process share a view of a file: it saves page tables, and ThreadSanitizer sees one address. */
struct cpu_view {
    struct cpu_view *next;
    struct mapping mapping;
    ino_t inode;
    uint64_t id;
    int users;
    int fd; /* -1 if the file is another process's */
};

static struct global_lock lock = GLOBAL_LOCK_INIT(NULL);
static struct cpu_view *views;
static uint64_t views_made;

/* With the lock held. */
static struct cpu_view **view_at(const void *address)
{
    struct cpu_view **link = &views;
    while (*link && (uintptr_t)address - (uintptr_t)(*link)->mapping.address >= (*link)->mapping.bytes)
        link = &(*link)->next;
    return link;
}

#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreWritesBegin(const char *file, int line);
void AnnotateIgnoreWritesEnd(const char *file, int line);
#else
#define AnnotateIgnoreWritesBegin(file, line)
#define AnnotateIgnoreWritesEnd(file, line)
#endif

/* ThreadSanitizer takes mapping for writing. What orders a registering thread's before a kernel's reads runs through
 * another process, where it cannot follow. */
static char *map_file(int fd, size_t bytes)
{
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
    char *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    return address;
}

static tutti_status add_view(int fd, bool keeps_fd, size_t bytes, struct mapping *mapping)
{
    struct stat file;
    if (fstat(fd, &file) != 0)
        return fail_system("cannot map %zu bytes of shared memory", bytes);
    if ((size_t)file.st_size < bytes)
        return fail(TUTTI_ERROR_INTERNAL, "a descriptor does not stand for %zu bytes of shared memory", bytes);
    global_lock_take(&lock);
    struct cpu_view *view = views;
    while (view && view->inode != file.st_ino)
        view = view->next;
    if (view) {
        view->users++;
    } else if ((view = malloc(sizeof *view))) {
        char *address = map_file(fd, bytes);
        *view = (struct cpu_view){views, {address, bytes}, file.st_ino, ++views_made, 1, keeps_fd ? fd : -1};
        if (address == MAP_FAILED) {
            free(view);
            view = NULL;
        } else {
            views = view;
        }
    }
    if (view)
        *mapping = view->mapping;
    global_lock_drop(&lock);
    return view ? TUTTI_OK : fail_system("cannot map %zu bytes of shared memory", bytes);
}

static tutti_status create(struct device *device, enum memory_use use, size_t bytes, struct mapping *mapping)
{
    (void)use;
    (void)device;
    bytes = round_up(bytes, (uint64_t)sysconf(_SC_PAGESIZE));
    int fd;
    tutti_status status = memory_file(bytes, &fd);
    if (status == TUTTI_OK && (status = add_view(fd, true, bytes, mapping)) != TUTTI_OK)
        close(fd);
    return status;
}

static bool identify(struct device *device, const void *address, struct allocation *allocation)
{
    (void)device;
    global_lock_take(&lock);
    const struct cpu_view *view = *view_at(address);
    if (view)
        *allocation = (struct allocation){view->mapping, view->id};
    global_lock_drop(&lock);
    return view;
}

static bool export(struct device *device, struct mapping whole, int *fd)
{
    (void)device;
    global_lock_take(&lock);
    const struct cpu_view *view = *view_at(whole.address);
    *fd = view ? fcntl(view->fd, F_DUPFD_CLOEXEC, 0) : -1;
    global_lock_drop(&lock);
    return *fd >= 0;
}

static tutti_status import(struct device *device, int fd, size_t bytes, struct mapping *mapping)
{
    (void)device;
    return add_view(fd, false, bytes, mapping);
}

static void unmap(struct device *device, struct mapping mapping)
{
    (void)device;
    global_lock_take(&lock);
    struct cpu_view **link = view_at(mapping.address), *view = *link;
    bool last = view && --view->users == 0;
    if (last)
        *link = view->next;
    global_lock_drop(&lock);
    if (!last)
        return;
    munmap(mapping.address, mapping.bytes);
    if (view->fd >= 0)
        close(view->fd);
    free(view);
}

static void vacate(struct device *device, struct mapping mapping)
{
    (void)device;
    if (madvise(mapping.address, mapping.bytes, MADV_REMOVE) != 0)
        log_alert("%zu bytes of shared memory stay in use, since the system will not drop their pages: %m",
                  mapping.bytes);
}

static void open_to_peers(struct device *device, struct mapping mapping)
{
    (void)device;
    (void)mapping;
}

static tutti_status copy(struct device *device, void *to, const void *from, size_t bytes)
{
    (void)device;
    memcpy(to, from, bytes);
    return TUTTI_OK;
}

static tutti_status fill(struct device *device, void *to, uint8_t value, size_t bytes)
{
    (void)device;
    memset(to, value, bytes);
    return TUTTI_OK;
}

/* ---- Launching ---- */

struct cpu_queue {
    struct queue queue;
    const struct image *image;
};

static tutti_status open_queue(struct device *device, const struct image *image, size_t state_bytes,
                               size_t status_bytes, struct queue **queue)
{
    const size_t line = 64, state = round_up(sizeof(struct cpu_queue), line),
                 status_page = state + round_up(state_bytes, line);
    const size_t bytes = status_page + round_up(status_bytes, line);
    char *memory = aligned_alloc(line, bytes);
    if (!memory)
        return fail_system("cannot allocate %zu bytes for a communicator", bytes);
    memset(memory, 0, bytes);
    *(struct cpu_queue *)memory =
        (struct cpu_queue){{device, memory + state, memory + status_page, memory + status_page, 0}, image};
    *queue = (struct queue *)memory;
    return TUTTI_OK;
}

static void close_queue(struct queue *queue)
{
    free(queue);
}

static tutti_status launch(struct queue *queue, void *stream, int kernel, struct grid grid, const void *arguments)
{
    (void)stream;
    return thread_pool_run(((struct cpu_queue *)queue)->image->entries[kernel].cpu, arguments, grid.blocks);
}

const struct backend cpu_backend = {
    .kind = TUTTI_BACKEND_CPU,
    .count = count,
    .open = open_device,
    .create = create,
    .identify = identify,
    .export = export,
    .import = import,
    .unmap = unmap,
    .vacate = vacate,
    .open_to_peers = open_to_peers,
    .copy = copy,
    .fill = fill,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .launch = launch,
};
