#include "bootstrap/torch_store.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"
#include "bootstrap/launchers.h"
#include "sock/sock.h"
#include "sock/stream.h"

#define KEY "/tutti/secret"

/* Of c10d's TCPStore. Numbers are in the host's byte order, and a string follows its 64-bit length. */
enum { QUERY_VALIDATE = 0, QUERY_COMPARE_SET = 2, VALIDATION_MAGIC = 0x3C85F7CE };

struct __attribute__((packed)) request {
    uint8_t validate;
    uint32_t magic;
    uint8_t compare_set;
    uint64_t key_bytes;
    char key[sizeof KEY - 1];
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
static bool agree(int connection, struct secret *secret, struct deadline deadline)
{
    struct request request = {
        QUERY_VALIDATE,  VALIDATION_MAGIC, QUERY_COMPARE_SET, sizeof request.key, .value_bytes = sizeof *secret,
        .value = *secret};
    memcpy(request.key, KEY, sizeof request.key);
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
    if (connection < 0 || !agree(connection, secret, deadline))
        status = fail_system("rank %d cannot get the job's secret from torchrun's store at %.255s:%d (a TUTTI_JOB of "
                             "at least 16 characters does without it)",
                             rank, host, port);
    sock_close(connection);
    return status;
}
