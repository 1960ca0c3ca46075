/* Finds the trace files in a folder, and judges their headers. */
#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli.h"
#include "trace/trace.h"

enum { MOST_TEAMS = 1 << 12, MOST_RANKS = 1 << 20 };

#define LONGEST_UPTIME (UINT64_C(1) << 60) /* 36 years */

static int is_trace(const struct dirent *entry)
{
    const size_t length = strlen(entry->d_name), suffix = strlen(TRACE_SUFFIX);
    return entry->d_name[0] != '.' && length > suffix && strcmp(entry->d_name + length - suffix, TRACE_SUFFIX) == 0;
}

static uint64_t whole_size(const struct trace_header *header)
{
    return TRACE_HEADER_BYTES + trace_bank_bytes((struct trace_bank){NULL, tracks_in(header), header->shift});
}

#define END_TEXT(field) ((field)[sizeof(field) - 1] = '\0')

/* Each of these two gives why the file cannot be used, or "". */
static struct string read_header(int fd, size_t size, struct trace_header *header)
{
    if (pread(fd, header, sizeof *header, 0) != (ssize_t)sizeof *header)
        return sprint("%m");
    if (memcmp(header->magic, TRACE_MAGIC, sizeof header->magic) != 0)
        return sprint("it does not begin as a trace does");
    if (header->version < 1 || header->version > TRACE_VERSION)
        return sprint("it is of version %u, and this release reads versions 1 to %d", header->version, TRACE_VERSION);
    if (header->size > MOST_RANKS || header->rank < 0 || header->rank >= header->size || header->teams > MOST_TEAMS ||
        header->shift > TRACE_MAX_SHIFT || header->opened > LONGEST_UPTIME)
        return sprint("its header is damaged");
    if (size > whole_size(header))
        return sprint("it is longer than its header says, as if it had been copied as text");
    END_TEXT(header->backend);
    END_TEXT(header->host);
    END_TEXT(header->host_clock);
    END_TEXT(header->device_clock);
    END_TEXT(header->name);
    END_TEXT(header->failure);
    END_TEXT(header->algorithms);
    return (struct string){""};
}

static struct string open_rank(int folder, const char *name, struct rank *rank)
{
    struct stat file;
    const int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return sprint("%m");
    rank->size = fstat(fd, &file) == 0 ? (size_t)file.st_size : 0;
    const bool has_header = rank->size >= TRACE_HEADER_BYTES;
    struct string refusal =
        has_header ? read_header(fd, rank->size, &rank->header) : sprint("it has only %zu bytes", rank->size);
    if (has_header && !*refusal.text &&
        (rank->bytes = mmap(NULL, rank->size, PROT_READ, MAP_PRIVATE, fd, 0)) == MAP_FAILED)
        refusal = sprint("%m");
    close(fd);
    return refusal;
}

static void close_rank(struct rank *rank)
{
    munmap((void *)rank->bytes, rank->size);
    free(rank->calls.items);
    free(rank->gaps.items);
}

static int by_communicator(const void *first, const void *second)
{
    const struct trace_header *a = first, *b = second;
    if (a->communicator != b->communicator)
        return a->communicator < b->communicator ? -1 : 1;
    return a->rank - b->rank;
}

static void drop_copies(struct job *job)
{
    int kept = 1;
    for (struct rank *rank = job->ranks + 1; rank < job->ranks + job->count; rank++) {
        if (by_communicator(rank, &job->ranks[kept - 1]) != 0) {
            job->ranks[kept++] = *rank;
            continue;
        }
        job_lacks(job, "Two files hold rank %d of communicator %016lx, and one is left out", rank->header.rank,
                  rank->header.communicator);
        close_rank(rank);
    }
    job->count = kept;
}

struct job job_open(const char *folder)
{
    struct dirent **entries = NULL;
    const int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    const int files = fd < 0 ? -1 : scandir(folder, &entries, is_trace, alphasort);
    if (files < 0)
        cli_die(EXIT_FAILURE, "cannot read the folder '%s': %m", folder);
    if (files == 0)
        cli_die(EXIT_FAILURE, "'%s' has no *" TRACE_SUFFIX " file; a job writes them where TUTTI_TRACE says", folder);
    struct job job = {cli_alloc((size_t)files, sizeof *job.ranks), 0, json_object_new_array(), json_object_new_array()};
    for (int i = 0; i < files; i++) {
        struct rank *rank = &job.ranks[job.count];
        const struct string refusal = open_rank(fd, entries[i]->d_name, rank);
        job.count += !*refusal.text;
        if (*refusal.text)
            job_lacks(&job, "%s is left out: %s", entries[i]->d_name, refusal.text);
        else if (rank->size < whole_size(&rank->header))
            job_lacks(&job, "%s is cut short, at %zu of %lu bytes", entries[i]->d_name, rank->size,
                      whole_size(&rank->header));
        free(entries[i]);
    }
    free(entries);
    close(fd);
    if (!job.count)
        cli_die(EXIT_FAILURE, "no trace in '%s' can be read. %s", folder,
                json_object_get_string(json_object_array_get_idx(job.missing, 0)));
    qsort(job.ranks, (size_t)job.count, sizeof *job.ranks, by_communicator);
    drop_copies(&job);
    return job;
}

void job_close(struct job *job)
{
    for (struct rank *rank = job->ranks; rank < job->ranks + job->count; rank++) {
        struct device_clock *clock = rank->on_device.first == rank ? rank->clock : NULL;
        if (clock)
            free(clock->knots.items);
        free(clock);
        close_rank(rank);
    }
    free(job->ranks);
    json_object_put(job->missing);
    json_object_put(job->clocks);
}

struct rank *communicator_end(const struct job *job, const struct rank *first)
{
    struct rank *end = job->ranks + (first - job->ranks);
    while (end < job->ranks + job->count && end->header.communicator == first->header.communicator)
        end++;
    return end;
}
