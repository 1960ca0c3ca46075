#include "bootstrap/id.h"

#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "sock/handshake.h"

enum { ID_VERSION = 3 };

/* The magic, the version and the checksum keep their places in every version. */
struct id {
    char magic[6];
    uint16_t version;
    struct id_info info;
    uint64_t checksum;
};

_Static_assert(sizeof(struct id) == sizeof(tutti_id), "an id is 128 bytes");

static const char magic[] = "Tutti";
static const struct secret no_secret;

static uint64_t checksum(const struct id *id)
{
    return secret_hash(no_secret, id, offsetof(struct id, checksum));
}

uint64_t id_machine(void)
{
    char kernel[HOST_NAME_MAX + 1] = "";
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, kernel, sizeof kernel - 1) <= 0)
        gethostname(kernel, sizeof kernel - 1);
    if (fd >= 0)
        close(fd);
    struct stat network;
    uint64_t space = stat("/proc/self/ns/net", &network) == 0 ? network.st_ino : 0;
    return secret_hash((struct secret){{space}}, kernel, strlen(kernel)) | 1;
}

struct secret id_secret(const struct id_info *info)
{
    return info->server == SERVER_FIXED ? handshake_key(info->key, info->ticket) : info->key;
}

void id_write(const struct id_info *info, tutti_id *id)
{
    struct id made = {.version = ID_VERSION, .info = *info};
    memcpy(made.magic, magic, sizeof magic);
    made.checksum = checksum(&made);
    memcpy(id, &made, sizeof made);
}

bool id_peek(const tutti_id *id, struct id_info *info)
{
    struct id given = {0};
    if (id)
        memcpy(&given, id, sizeof given);
    *info = given.info;
    return given.checksum == checksum(&given);
}

tutti_status id_read(const tutti_id *id, int rank, struct id_info *info)
{
    static const tutti_id zeroed;
    if (!id || memcmp(id, &zeroed, sizeof zeroed) == 0)
        return fail(TUTTI_ERROR_ARGUMENT, "the id of rank %d is %s: make it on one rank, and copy it to the others",
                    rank, id ? "all zeros" : "NULL");
    struct id given;
    memcpy(&given, id, sizeof given);
    if (memcmp(given.magic, magic, sizeof magic) != 0)
        return fail(
            TUTTI_ERROR_ARGUMENT,
            "the id of rank %d was not made by Tutti: check that it was copied, and that the rank which made it "
            "loads Tutti too",
            rank);
    if (given.checksum != checksum(&given))
        return fail(TUTTI_ERROR_ARGUMENT, "the id of rank %d is damaged: copy all 128 bytes, and not as a string",
                    rank);
    if (given.version != ID_VERSION)
        return fail(TUTTI_ERROR_MISMATCH,
                    "the id of rank %d has version %d, but its library reads version %d: use one release of Tutti on "
                    "all ranks",
                    rank, given.version, ID_VERSION);
    *info = given.info;
    if (info->server == SERVER_NONE && info->machine && info->machine != id_machine())
        return fail(TUTTI_ERROR_SYSTEM,
                    "rank %d is on another host than the process that made its id, which " COULD_NOT_LISTEN, rank);
    return TUTTI_OK;
}
