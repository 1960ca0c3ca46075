#include "bootstrap/pmi.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "bootstrap/pmix_abi.h"

#define KEY "tutti.invitation"
#define REMEDY "NCCL_COMM_ID lets the hosts meet without PMIx"

enum { UNANSWERED = 1 };

#define DECLARE(name, result, parameters) result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
static struct {
    PX_FUNCTIONS(DECLARE)
} px;

static pid_t client; /* the process that has called PMIx_Init, or 0 */

/* PMIx's thread may answer after we have given up, so these outlast the call. */
static struct px_process root;
static struct id_info fetched;
static atomic_int answer;

static tutti_status load(int rank)
{
    /* It is never closed: it leaves handlers behind. */
    void *library = dlopen("libpmix.so.2", RTLD_NOW);
    bool whole = library;
#define FIND(name, result, parameters) whole = whole && (*(void **)&px.name = dlsym(library, "PMIx_" #name));
    PX_FUNCTIONS(FIND)
    if (!whole)
        return fail(TUTTI_ERROR_UNSUPPORTED,
                    "rank %d cannot load PMIx (%s): put the launcher's libpmix.so.2 on LD_LIBRARY_PATH; " REMEDY, rank,
                    dlerror());
    return TUTTI_OK;
}

static tutti_status check(int rank, const char *call, int result)
{
    if (result == PX_SUCCESS)
        return TUTTI_OK;
    return fail(TUTTI_ERROR_SYSTEM, "PMIx_%s failed on rank %d (%s); " REMEDY, call, rank, px.Error_string(result));
}

static tutti_status publish(struct id_info *info)
{
    struct px_value value = {PX_BYTE_OBJECT, .data.object = {(char *)info, sizeof *info}};
    tutti_status status = check(0, "Put", px.Put(PX_GLOBAL, KEY, &value));
    return status == TUTTI_OK ? check(0, "Commit", px.Commit()) : status;
}

static void note_answer(int status, struct px_value *value, void *unused)
{
    (void)unused;
    bool fits =
        status == PX_SUCCESS && value && value->type == PX_BYTE_OBJECT && value->data.object.size == sizeof fetched;
    if (fits)
        memcpy(&fetched, value->data.object.bytes, sizeof fetched);
    /* Pairs with the load in fetch(). */
    atomic_store(&answer, fits || status != PX_SUCCESS ? status : PX_NOT_FOUND);
}

/* With no fence, a rank waits for rank 0 alone, and the rendezvous server can then name the others that are missing.
 * What PMIx has cached of rank 0, as it has after MPI_Init, may be older than the id. */
static tutti_status fetch(int rank, struct id_info *info, struct deadline deadline)
{
    static const struct px_info afresh = {PX_REFRESH_CACHE, .value = {PX_BOOL, .data.flag = true}};
    bool warned = false;
    int result = PX_NOT_FOUND;
    for (int tries = 0; result == UNANSWERED || result == PX_NOT_FOUND || result == PX_TIMEOUT;) {
        if (deadline_passed(deadline))
            return fail(TUTTI_ERROR_TIMEOUT,
                        "rank 0 did not join within the %.1f s that rank %d waited for its address from PMIx",
                        deadline_waited(deadline), rank);
        if (!warned && clock_now() - deadline.start >= LATE_AFTER) {
            log_alert("rank %d has waited %.0f s for rank 0 to join", rank, deadline_waited(deadline));
            warned = true;
        }
        if (result != UNANSWERED) {
            clock_sleep(tries ? 50 * MILLISECOND : 0);
            atomic_store(&answer, UNANSWERED);
            result = px.Get_nb(&root, KEY, tries ? &afresh : NULL, tries > 0, note_answer, NULL);
            if (result != PX_SUCCESS)
                atomic_store(&answer, result);
            tries++;
        }
        clock_sleep(2 * MILLISECOND);
        result = atomic_load(&answer);
    }
    *info = fetched;
    return check(rank, "Get", result);
}

static void finalize(void)
{
    if (client == getpid())
        px.Finalize(NULL, 0);
}

/* mpirun fails a job whose ranks exit without finalizing, and MPI_Init fails after that; so it waits for the exit. */
static tutti_status become_client(int rank)
{
    tutti_status status = load(rank);
    if (status == TUTTI_OK)
        status = check(rank, "Init", px.Init(&root, NULL, 0));
    if (status == TUTTI_OK) {
        root.rank = 0;
        client = getpid();
        atexit(finalize);
    }
    return status;
}

tutti_status pmix_broadcast(int rank, struct id_info *info, struct deadline deadline)
{
    /* A child has PMIx's locks as they were, and not its thread. */
    if (client && client != getpid())
        return fail(TUTTI_ERROR_USAGE, "a forked child of rank %d cannot use its parent's PMIx; " REMEDY, rank);
    tutti_status status = client ? TUTTI_OK : become_client(rank);
    if (status != TUTTI_OK)
        return status;
    return rank == 0 ? publish(info) : fetch(rank, info, deadline);
}
