#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/global_lock.h"
#include "base/settings_table.h"
#include "tutti.h"

enum level { LEVEL_NONE, LEVEL_VERSION, LEVEL_WARN, LEVEL_INFO, LEVEL_ABORT, LEVEL_TRACE, LEVEL_COUNT };
enum { SUBSYSTEM_COUNT = 18, UNREAD = 1 << 30, LINE_BYTES = 2 * LOG_TEXT_BYTES };

static const char *const level_names[LEVEL_COUNT] = {"NONE", "VERSION", "WARN", "INFO", "ABORT", "TRACE"};

/* In the order of enum log_subsystem, then those that have no lines here. */
static const char *const subsystem_names[SUBSYSTEM_COUNT] = {
    "INIT", "COLL",  "P2P",  "SHM",       "NET", "GRAPH",   "TUNING", "ENV",     "ALLOC",
    "CALL", "PROXY", "NVLS", "BOOTSTRAP", "REG", "PROFILE", "RAS",    "DESTROY", "ALLOC_HOST",
};

/* The subsystems whose INFO lines are written. It publishes nothing: writers take the lock. */
static atomic_uint wanted = UNREAD;

static struct global_lock lock = GLOBAL_LOCK_INIT(NULL);
static struct {
    enum level level;
    uint32_t stamped_levels;
    const char *stamp_format;
    FILE *file; /* ours to close, or NULL */
    FILE *out;
    char host[HOST_NAME_MAX + 1];
    bool banner_written;
    char last_warning[LOG_TEXT_BYTES];
} state;

static _Thread_local int thread_device;

static bool is_open_as(const struct stat *file, FILE *stream)
{
    struct stat open;
    return stream && fstat(fileno(stream), &open) == 0 && open.st_dev == file->st_dev && open.st_ino == file->st_ino;
}

static void expand_path(const char *pattern, char path[PATH_MAX])
{
    path[0] = '\0';
    for (size_t used = 0; *pattern; pattern++, used += strlen(path + used)) {
        int code = pattern[0] == '%' && pattern[1] && strchr("hp%", pattern[1]) ? *++pattern : 0;
        if (code == 'h')
            snprintf(path + used, PATH_MAX - used, "%s", state.host);
        else if (code == 'p')
            snprintf(path + used, PATH_MAX - used, "%d", getpid());
        else
            snprintf(path + used, PATH_MAX - used, "%c", *pattern);
    }
}

/* A file that is open already is not emptied: not ours on a reload, nor the one behind /dev/stderr. */
static FILE *open_output(const char *pattern)
{
    char path[PATH_MAX];
    expand_path(pattern, path);
    struct stat file;
    FILE *const streams[] = {state.file, stderr, stdout};
    for (int i = 0; i < 3 && stat(path, &file) == 0; i++)
        if (is_open_as(&file, streams[i]))
            return streams[i];
    /* Appending keeps whole the lines of processes that share one file. */
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666);
    FILE *stream = fd < 0 ? NULL : fdopen(fd, "a");
    if (fd >= 0 && !stream)
        close(fd);
    return stream;
}

/* Returns errno if the file cannot be opened. */
static int choose_output(const char *pattern)
{
    FILE *out = pattern ? open_output(pattern) : stdout;
    int error = out ? 0 : errno;
    if (state.file && state.file != out)
        fclose(state.file);
    state.out = out ? out : stdout;
    state.file = state.out == stdout || state.out == stderr ? NULL : out;
    return error;
}

static bool read_level(enum level *level)
{
    const char *text = setting_text(SETTING_DEBUG);
    for (*level = LEVEL_TRACE; *level > LEVEL_NONE; --*level)
        if (text && strcasecmp(text, level_names[*level]) == 0)
            return true;
    return !text || strcasecmp(text, level_names[LEVEL_NONE]) == 0;
}

static void complain(enum setting setting)
{
    char complaint[LOG_TEXT_BYTES];
    if (setting_complaint(setting, complaint, sizeof complaint))
        log_alert("%s", complaint);
}

static void read_settings(bool again)
{
    global_lock_take(&lock);
    if (state.out && !again) {
        global_lock_drop(&lock);
        return;
    }
    gethostname(state.host, sizeof state.host - 1);
    state.host[strcspn(state.host, ".")] = '\0';
    uint32_t subsystems = 0;
    bool level_ok = read_level(&state.level);
    bool subsystems_ok = setting_list(SETTING_DEBUG_SUBSYS, subsystem_names, SUBSYSTEM_COUNT, &subsystems);
    bool stamps_ok = setting_list(SETTING_STAMP_LEVELS, level_names, LEVEL_COUNT, &state.stamped_levels);
    const char *format = setting_text(SETTING_STAMP_FORMAT);
    state.stamp_format = format ? format : setting_rows[SETTING_STAMP_FORMAT].fallback;
    const char *path = state.level >= LEVEL_WARN ? setting_text(SETTING_DEBUG_FILE) : NULL;
    int error = choose_output(path);
    atomic_store_explicit(&wanted, state.level >= LEVEL_INFO ? subsystems : 0, memory_order_relaxed);
    global_lock_drop(&lock);

    if (!level_ok)
        complain(SETTING_DEBUG);
    if (!subsystems_ok)
        complain(SETTING_DEBUG_SUBSYS);
    if (!stamps_ok)
        complain(SETTING_STAMP_LEVELS);
    char reason[128];
    if (error)
        log_alert("Tutti cannot write to NCCL_DEBUG_FILE=%s (%s), and logs to stdout", path,
                  strerror_r(error, reason, sizeof reason));
}

void tutti_log_reload(void)
{
    read_settings(true);
}

static unsigned wanted_subsystems(void)
{
    unsigned subsystems = atomic_load_explicit(&wanted, memory_order_relaxed);
    if (subsystems != UNREAD)
        return subsystems;
    int error = errno;
    read_settings(false);
    errno = error;
    return atomic_load_explicit(&wanted, memory_order_relaxed);
}

bool log_wanted(unsigned subsystems)
{
    return wanted_subsystems() & subsystems;
}

void log_set_device(int device)
{
    thread_device = device;
}

static void write_stamp(char *stamp, size_t bytes)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char fraction[24];
    snprintf(fraction, sizeof fraction, "%09ld", now.tv_nsec);
    char format[256];
    size_t used = 0;
    for (const char *at = state.stamp_format; *at && used + 10 < sizeof format; at++) {
        if (at[0] == '%' && at[1] >= '1' && at[1] <= '9' && at[2] == 'f') {
            memcpy(format + used, fraction, (size_t)(at[1] - '0'));
            used += (size_t)(at[1] - '0');
            at += 2;
        } else if (at[0] == '%' && at[1]) {
            format[used++] = *at++;
            format[used++] = *at;
        } else {
            format[used++] = (char)(*at == '_' ? ' ' : *at);
        }
    }
    format[used] = '\0';
    struct tm local;
    if (!strftime(stamp, bytes, format, localtime_r(&now.tv_sec, &local)))
        stamp[0] = '\0';
}

/* One write for a line, so that those of several processes do not mix. */
static void write_line(FILE *out, enum level level, const char *place, const char *text)
{
    char stamp[256] = "";
    if (state.stamped_levels >> level & 1)
        write_stamp(stamp, sizeof stamp);
    char line[LINE_BYTES];
    snprintf(line, sizeof line, "%s%s%s:%d:%ld [%d] %sNCCL %s %s\n", level == LEVEL_WARN ? "\n" : "", stamp, state.host,
             getpid(), syscall(SYS_gettid), thread_device, place, level_names[level], text);
    fputs(line, out);
    fflush(out);
}

void log_write_info(const char *format, ...)
{
    int error = errno;
    char text[LOG_TEXT_BYTES];
    FORMAT_ARGUMENTS(text, format);
    wanted_subsystems();
    global_lock_take(&lock);
    write_line(state.out, LEVEL_INFO, "", text);
    global_lock_drop(&lock);
    errno = error;
}

void log_write_warning(const char *file, int line, bool alert, const char *format, ...)
{
    int error = errno;
    char text[LOG_TEXT_BYTES];
    FORMAT_ARGUMENTS(text, format);
    char place[256];
    snprintf(place, sizeof place, "%s:%d ", file, line);

    wanted_subsystems();
    global_lock_take(&lock);
    memcpy(state.last_warning, text, strlen(text) + 1);
    bool logged = state.level >= LEVEL_WARN;
    if (logged)
        write_line(state.out, LEVEL_WARN, place, text);
    struct stat output;
    if (alert && !(logged && fstat(fileno(state.out), &output) == 0 && is_open_as(&output, stderr)))
        write_line(stderr, LEVEL_WARN, place, text);
    global_lock_drop(&lock);
    errno = error;
}

const char *tutti_last_warning(void)
{
    static _Thread_local char copy[LOG_TEXT_BYTES];
    global_lock_take(&lock);
    memcpy(copy, state.last_warning, sizeof copy);
    global_lock_drop(&lock);
    return copy;
}

void log_relay(int level, unsigned long subsystems, const char *file, int line, const char *format, ...)
{
    char text[LOG_TEXT_BYTES];
    FORMAT_ARGUMENTS(text, format);
    if (level == LEVEL_WARN)
        log_write_warning(file, line, false, "%s", text);
    else if (level == LEVEL_INFO)
        log_info((unsigned)subsystems, "%s", text);
}

void log_banner(const char *backend)
{
    char text[128];
    snprintf(text, sizeof text, "NCCL version 2.28.9+%s (Tutti %d.%d.%d)", backend, TUTTI_VERSION_MAJOR,
             TUTTI_VERSION_MINOR, TUTTI_VERSION_PATCH);
    wanted_subsystems();
    global_lock_take(&lock);
    if (!state.banner_written && state.level >= LEVEL_INFO) {
        write_line(state.out, LEVEL_INFO, "", text);
    } else if (!state.banner_written && state.level >= LEVEL_VERSION) {
        fprintf(state.out, "%s\n", text);
        fflush(state.out);
    }
    state.banner_written |= state.level >= LEVEL_VERSION;
    global_lock_drop(&lock);
}
