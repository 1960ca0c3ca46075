#include "bootstrap/job_secret.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/settings.h"
#include "bootstrap/launchers.h"
#include "sock/sock.h"
#include "sock/stream.h"

enum { LEAST_CHARACTERS = 16, MOST_BYTES = 4096, OPEN_TRIES = 50 };

/* So that a symbolic link cannot be planted in a shared folder, and a FIFO cannot block. */
enum { IN_HOME = O_RDONLY | O_CLOEXEC | O_NONBLOCK, IN_TMP = IN_HOME | O_NOFOLLOW };

static struct secret secret_of(const char *text, size_t bytes)
{
    return secret_derive((struct secret){{0}}, text, bytes);
}

/* ---- Making the file ---- */

static bool write_key(int fd)
{
    struct stat file;
    struct secret key;
    if (fstat(fd, &file) != 0 || secret_create(&key) != TUTTI_OK)
        return false;
    /* Some file systems keep no owners or modes. */
    errno = ENOTSUP;
    return file.st_uid == geteuid() && !(file.st_mode & (S_IRWXG | S_IRWXO)) &&
           dprintf(fd, "%016" PRIx64 "%016" PRIx64 "\n", key.words[0], key.words[1]) > 0 && fsync(fd) == 0;
}

/* The file gets its name only when it is whole, and link() lets the first win, on NFS too. True if it exists now. */
static bool create_file(const char *path)
{
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return false;
    bool exists = write_key(fd) && (link(draft, path) == 0 || errno == EEXIST);
    int error = errno;
    close(fd);
    unlink(draft);
    errno = error;
    return exists;
}

/* Returns the descriptor, or -1 with errno set. */
static int open_file(const char *path, int flags, bool may_create)
{
    int fd = open(path, flags);
    if (fd >= 0 || errno != ENOENT || !may_create || !create_file(path))
        return fd;
    /* An NFS client may remember for a moment that the name was missing. */
    for (int i = 0; (fd = open(path, flags)) < 0 && errno == ENOENT && i < OPEN_TRIES; i++)
        clock_sleep(20 * MILLISECOND);
    return fd;
}

/* ---- Reading it ---- */

static tutti_status read_key(int fd, const char *path, struct secret *secret)
{
    struct stat file;
    char text[MOST_BYTES + 1];
    ssize_t bytes = fstat(fd, &file) == 0 ? read(fd, text, sizeof text) : -1;
    if (bytes < 0)
        return fail_system("cannot read the key file %.500s", path);
    if (file.st_uid != geteuid())
        return fail(TUTTI_ERROR_USAGE, "the key file %.500s belongs to user %u: have it removed, or set TUTTI_JOB",
                    path, file.st_uid);
    if (file.st_mode & (S_IRWXG | S_IRWXO))
        return fail(TUTTI_ERROR_USAGE,
                    "the key file %.500s has mode %03o, so others could join this user's jobs: remove it to get a new "
                    "one, or give it mode 600",
                    path, file.st_mode & 0777);
    static const char bom[] = "\xEF\xBB\xBF", blanks[] = " \t\r\n";
    const char *start = text, *end = text + bytes;
    if (bytes >= 3 && memcmp(text, bom, 3) == 0)
        start += 3;
    while (start < end && memchr(blanks, *start, sizeof blanks - 1))
        start++;
    while (start < end && memchr(blanks, end[-1], sizeof blanks - 1))
        end--;
    if (end - start < LEAST_CHARACTERS || bytes > MOST_BYTES)
        return fail(TUTTI_ERROR_USAGE, "the key file %.500s must hold %d to %d characters: remove it to get a new one",
                    path, LEAST_CHARACTERS, MOST_BYTES);
    *secret = secret_of(start, (size_t)(end - start));
    return TUTTI_OK;
}

/* ---- Finding it ---- */

/* Returns the descriptor, or -1. errno is then 0 if this user has no place for a key at home. */
static int open_at_home(char path[PATH_MAX])
{
    const char *home = getenv("HOME");
    struct passwd account, *found = NULL;
    char strings[4096];
    if (!home || !*home)
        home = getpwuid_r(geteuid(), &account, strings, sizeof strings, &found) == 0 && found ? found->pw_dir : NULL;
    struct stat folder, file;
    int fd = -1;
    /* After sudo, HOME may be another user's, who must neither choose root's key nor find it in the way. */
    if (home && stat(home, &folder) == 0 && snprintf(path, PATH_MAX, "%s/" JOB_KEY_NAME, home) < PATH_MAX &&
        (stat(path, &file) != 0 || file.st_uid == geteuid())) {
        fd = open_file(path, IN_HOME, folder.st_uid == geteuid() || folder.st_uid == 0);
        int error = errno;
        if (fd >= 0 || error == EMFILE || error == ENFILE || error == ENOMEM || lstat(path, &file) == 0) {
            errno = error;
            return fd;
        }
    }
    errno = 0;
    return fd;
}

/* Containers often have no home that can be written. This key serves the ranks of one host. */
static int open_in_tmp(char path[PATH_MAX])
{
    const char *folder = getenv("TMPDIR");
    snprintf(path, PATH_MAX, "%s/" JOB_KEY_NAME "-%u", folder && *folder ? folder : "/tmp", geteuid());
    return open_file(path, IN_TMP, true);
}

static tutti_status read_key_file(struct secret *secret)
{
    char path[PATH_MAX];
    int fd = open_at_home(path);
    if (fd < 0 && !errno)
        fd = open_in_tmp(path);
    if (fd < 0)
        return fail_system("the job needs a secret, from a TUTTI_JOB of at least %d characters or else from a key file "
                           "in HOME or TMPDIR, but cannot open or make %.500s",
                           LEAST_CHARACTERS, path);
    tutti_status status = read_key(fd, path, secret);
    close(fd);
    return status;
}

bool job_secret_is_given(void)
{
    const char *job = setting_text(SETTING_JOB);
    return job && strlen(job) >= LEAST_CHARACTERS;
}

tutti_status job_secret(struct secret *secret)
{
    const char *job = setting_text(SETTING_JOB);
    if (job_secret_is_given()) {
        *secret = secret_of(job, strlen(job));
        return TUTTI_OK;
    }
    tutti_status status = read_key_file(secret);
    if (status == TUTTI_OK && job)
        *secret = secret_derive_text(*secret, job);
    return status;
}

/* ---- torchrun's key-value store ---- */

#define STORE_KEY "/tutti/secret"

/* Of c10d's TCPStore. Numbers are in the host's byte order, and a string follows its 64-bit length. */
enum { QUERY_VALIDATE = 0, QUERY_COMPARE_SET = 2, VALIDATION_MAGIC = 0x3C85F7CE };

struct __attribute__((packed)) store_request {
    uint8_t validate;
    uint32_t magic;
    uint8_t compare_set;
    uint64_t key_bytes;
    char key[sizeof STORE_KEY - 1];
    uint64_t expected_bytes; /* none: the value is set only if the key is new */
    uint64_t value_bytes;
    struct secret value;
};

bool torch_store_is_offered(void)
{
    /* torchrun has set the second since the release in which the store's queries got their present numbers. */
    const char *shared = launcher_variable("TORCHELASTIC_USE_AGENT_STORE");
    return shared && strcmp(shared, "True") == 0 && launcher_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING");
}

/* Every rank offers a value, and the store answers with the first that it got. So no rank waits for another. */
static bool agree_in_store(int connection, struct secret *secret, struct deadline deadline)
{
    struct store_request request = {
        QUERY_VALIDATE,  VALIDATION_MAGIC, QUERY_COMPARE_SET, sizeof request.key, .value_bytes = sizeof *secret,
        .value = *secret};
    memcpy(request.key, STORE_KEY, sizeof request.key);
    uint64_t bytes = 0;
    if (!stream_send(connection, &request, sizeof request, deadline) ||
        !stream_receive(connection, &bytes, sizeof bytes, deadline))
        return false;
    errno = EPROTO;
    return bytes == sizeof *secret && stream_receive(connection, secret, sizeof *secret, deadline);
}

tutti_status torch_store_secret(const char *host, int port, int rank, struct deadline deadline, struct secret *secret)
{
    struct endpoint endpoint;
    tutti_status status = endpoint_resolve("MASTER_ADDR", host, port, &endpoint);
    if (status == TUTTI_OK)
        status = secret_create(secret);
    if (status != TUTTI_OK)
        return status;
    int connection = stream_connect(&endpoint, deadline);
    if (connection < 0 || !agree_in_store(connection, secret, deadline))
        status = fail_system("rank %d cannot get the job's secret from torchrun's store at %.255s:%d (a TUTTI_JOB of "
                             "at least 16 characters does without it)",
                             rank, host, port);
    sock_close(connection);
    return status;
}
