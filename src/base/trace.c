#include "base/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

static uint64_t file_bytes(const struct trace *trace)
{
    return TRACE_HEADER_BYTES + trace_bank_bytes(trace->host) + trace_bank_bytes(trace->teams);
}

/* Whatever goes wrong here shows when the file is opened. */
static void make_parents(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
}

static void describe_host(struct trace_header *header)
{
    gethostname(header->host, sizeof header->host - 1);
    snprintf(header->host_clock, sizeof header->host_clock, "%.47s", header->host);
    /* Containers on one host have names of their own, but one clock. */
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        ssize_t got = read(fd, header->host_clock, sizeof header->host_clock - 1);
        if (got > 0)
            header->host_clock[got - 1] = '\0';
        close(fd);
    }
    if (!header->device_clock[0])
        memcpy(header->device_clock, header->host_clock, sizeof header->device_clock);
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    header->opened = clock_monotonic();
    header->opened_by_wall = (uint64_t)wall.tv_sec * SECOND + (uint64_t)wall.tv_nsec;
    header->process = getpid();
}

/* The disk's room is taken now: later, the lack of it would be a SIGBUS. To ask for more than the limit on a file's
 * size would be a SIGXFSZ. */
static tutti_status map_file(const char *path, uint64_t bytes, char **memory)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        return fail(TUTTI_ERROR_SYSTEM,
                    "%s needs %" PRIu64 " bytes, and a file may have %" PRIu64
                    ": raise ulimit -f, or lower TUTTI_TRACE_EVENTS",
                    path, bytes, (uint64_t)limit.rlim_cur);
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail_system("cannot create %s", path);
    errno = posix_fallocate(fd, 0, (off_t)bytes);
    *memory = errno ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    tutti_status status =
        *memory == MAP_FAILED ? fail_system("cannot give %s its %" PRIu64 " bytes", path, bytes) : TUTTI_OK;
    close(fd);
    if (status != TUTTI_OK)
        unlink(path);
    return status;
}

tutti_status trace_open(const char *folder, struct trace_header header, struct trace **trace)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%016" PRIx64 "-rank%d" TRACE_SUFFIX, folder, header.communicator,
                 header.rank) >= (int)sizeof path)
        return fail(TUTTI_ERROR_ARGUMENT, "the folder's name is too long");
    struct trace *made = malloc(sizeof *made);
    if (!made)
        return fail_system("cannot allocate a trace");
    *made = (struct trace){
        NULL, {NULL, HOST_TRACKS, header.shift}, {NULL, trace_team_tracks(TRACE_VERSION, header.teams), header.shift}};
    make_parents(path);
    char *memory = NULL;
    tutti_status status = map_file(path, file_bytes(made), &memory);
    if (status != TUTTI_OK) {
        free(made);
        return status;
    }
    memcpy(header.magic, TRACE_MAGIC, sizeof header.magic);
    header.version = TRACE_VERSION;
    describe_host(&header);
    made->header = memcpy(memory, &header, sizeof header);
    made->host.memory = memory + TRACE_HEADER_BYTES;
    made->teams.memory = made->host.memory + trace_bank_bytes(made->host);
    *trace = made;
    return TUTTI_OK;
}

void trace_close(struct trace *trace)
{
    if (!trace)
        return;
    trace_note(trace, TRACK_CLOCK, TRACE_END, clock_monotonic(), 0); /* a reader takes any later time for damage */
    trace->header->closed = 1;
    munmap(trace->header, file_bytes(trace));
    free(trace);
}

static uint64_t reserve(struct trace *trace, enum trace_host_track track, uint64_t records)
{
    return __atomic_fetch_add(trace_counter(trace->host, track), records, __ATOMIC_RELAXED);
}

/* The lap goes in last, so a reader can tell a record that was reserved and never written. */
static void put(struct trace *trace, enum trace_host_track track, uint64_t n, enum trace_kind kind, uint64_t wide,
                uint64_t number)
{
    struct trace_record *record = trace_place(trace->host, track, n);
    __atomic_store_n(&record->wide, wide, __ATOMIC_RELAXED);
    __atomic_store_n(&record->packed, trace_pack(trace->host, n, kind, number), __ATOMIC_RELEASE);
}

void trace_note(struct trace *trace, enum trace_host_track track, enum trace_kind kind, uint64_t time, uint64_t number)
{
    put(trace, track, reserve(trace, track, 1), kind, time, number);
}

void trace_note_more(struct trace *trace, enum trace_host_track track, enum trace_kind kind, uint64_t time,
                     uint64_t number, uint64_t more_wide, uint64_t more_number)
{
    uint64_t n = reserve(trace, track, 2);
    put(trace, track, n, kind, time, number);
    put(trace, track, n + 1, TRACE_MORE, more_wide, more_number);
}
